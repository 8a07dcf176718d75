"""Uploads an output to a dataset repository on the Hub: the plan first, and the manifest last."""

import contextlib
import hashlib
import logging
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import xxhash
from huggingface_hub import CommitOperationAdd, HfApi, get_token
from huggingface_hub.errors import HfHubHTTPError, HFValidationError
from huggingface_hub.hf_api import RepoFile

from distcap.convert.batching import in_batches
from distcap.convert.card import dataset_card
from distcap.errors import DistcapError, FailureError
from distcap.format.names import DATASETS_PATH, MANIFEST_PATH, PLAN_PATH
from distcap.format.output.datasets_config import datasets_config
from distcap.format.output.inventory import list_lane_records, tar_checksum
from distcap.format.output.reader import OnProgress, Output
from distcap.format.plan.job_plan import read_plan
from distcap.format.records import read_required
from distcap.format.shard.receipt import ShardEntry
from distcap.format.shard.statistics import STATISTICS_PATH
from distcap.storage.local import LocalFolder

COMMIT_FILES = 90
"""The Hub advises fewer than 100, and limits the commits an hour."""
COMMIT_BYTES = 5_000_000_000
"""Also the most that waits on the local disk when the output is remote."""
FOLDER_FILES = 10_000

_FILES_A_SHARD = 3  # The tar, its receipt and its statistics.
_CARD_PATH = "README.md"
_log = logging.getLogger(__name__)


class Pushed(NamedTuple):
    url: str
    private: bool
    shards: int
    """Those that this run sent."""


def push_output(output: Output, repo: str, *, public: bool, progress: OnProgress) -> Pushed:
    """A rerun sends what is missing. Nothing that the repository holds is replaced."""
    plan, manifest = read_plan(output.folder), output.manifest
    if len(manifest.shards) > FOLDER_FILES:
        _log.warning(
            "the Hub may refuse a folder of over %s files; a larger shards.size gives fewer", FOLDER_FILES
        )
    if get_token() is None:
        raise DistcapError("push needs a Hub token that may write. Run `hf auth login`, or set HF_TOKEN.")
    api = HfApi()
    with _reporting_errors(repo):
        url = api.create_repo(repo, repo_type="dataset", private=not public, exist_ok=True)
        private = bool(api.dataset_info(url.repo_id).private)
        tree = api.list_repo_tree(url.repo_id, repo_type="dataset", recursive=True)
        there = {file.path: file for file in tree if isinstance(file, RepoFile)}
    _check_visibility(url.repo_id, private=private, public=public)
    _refuse_other_files(output, url.repo_id, there)

    def commit(message: str, files: Mapping[str, bytes | Path]) -> None:
        operations = [
            CommitOperationAdd(path, content) for path, content in files.items() if path not in there
        ]
        if operations:
            with _reporting_errors(repo):
                api.create_commit(url.repo_id, operations, commit_message=message, repo_type="dataset")

    def records(paths: Iterable[str]) -> dict[str, bytes | Path]:
        return {path: read_required(output.folder, path) for path in paths if path not in there}

    card = dataset_card(manifest, plan, url.repo_id).encode()
    config = datasets_config(manifest)
    commit("Add the plan and the card", records([PLAN_PATH]) | {_CARD_PATH: card, DATASETS_PATH: config})
    missing = [entry for entry in manifest.shards if entry.path not in there]
    done = len(manifest.shards) - len(missing)
    for entries in in_batches(
        missing, lambda entry: entry.bytes, COMMIT_BYTES, COMMIT_FILES // _FILES_A_SHARD
    ):
        progress(done, len(manifest.shards))
        with tempfile.TemporaryDirectory(prefix="distcap-") as spool:
            # A shard and its receipt go in one commit, so that a rerun can tell whose shard is there.
            files = records(path for entry in entries for path in _records_of(output, entry))
            files |= {entry.path: _checked_file(output, entry, Path(spool)) for entry in entries}
            commit(f"Add shards {done + 1} to {done + len(entries)} of {len(manifest.shards)}", files)
        done += len(entries)
    lanes = sorted(list_lane_records(output.folder))
    for first in range(0, len(lanes), COMMIT_FILES):
        commit("Add lane records", records(lanes[first : first + COMMIT_FILES]))
    commit("Add the statistics and the manifest", records([STATISTICS_PATH, MANIFEST_PATH]))
    return Pushed(str(url), private, len(missing))


def _check_visibility(repo: str, *, private: bool, public: bool) -> None:
    if not private and not public:
        raise DistcapError(
            f"{repo} exists and is public. Add --public to push there, or choose another name."
        )
    if private and public:
        _log.warning("%s exists and stays private; make it public in its settings on the Hub", repo)


def _refuse_other_files(output: Output, repo: str, there: Mapping[str, RepoFile]) -> None:
    if set(there) <= {".gitattributes", _CARD_PATH}:
        if _CARD_PATH in there:
            _log.warning("%s keeps its own %s, in place of the generated card", repo, _CARD_PATH)
        return
    ours = PLAN_PATH in there and _has_content(there[PLAN_PATH], read_required(output.folder, PLAN_PATH))
    # The same plan on other hardware gives other bytes, and the receipts' names carry the checksums.
    shards = [entry for entry in output.manifest.shards if entry.path in there]
    if not ours or any(_records_of(output, entry)[0] not in there for entry in shards):
        raise DistcapError(f"{repo} holds files that are not from {output.folder.name}. Choose another name.")
    manifest = there.get(MANIFEST_PATH)
    if manifest and not _has_content(manifest, read_required(output.folder, MANIFEST_PATH)):
        raise DistcapError(
            f"{repo} holds {output.folder.name} as it was before it grew. Choose another name."
        )


def _has_content(file: RepoFile, content: bytes) -> bool:
    if file.lfs:
        return file.lfs.sha256 == hashlib.sha256(content).hexdigest()
    git_blob = b"blob %d\0" % len(content) + content
    return file.blob_id in (hashlib.sha1(git_blob).hexdigest(), hashlib.sha256(git_blob).hexdigest())


def _records_of(output: Output, entry: ShardEntry) -> list[str]:
    statistics = [entry.shard.statistics_path(entry.xxh3_128)] if output.manifest.hooks else []
    return [entry.shard.receipt_path(entry.xxh3_128), *statistics]


def _checked_file(output: Output, entry: ShardEntry, spool: Path) -> Path:
    """The shard on a local disk. A damaged one must not be published."""
    folder = output.folder
    if not folder.exists(entry.path):
        raise output.damaged(entry, "is missing")
    if isinstance(folder, LocalFolder):
        path, checksum = folder.root / entry.path, tar_checksum(folder, entry.path)
    else:
        path = spool / f"{entry.shard}.tar"
        checksum = _copy(folder.read_in_chunks(entry.path), path)
    if checksum != entry.xxh3_128:
        raise output.damaged(entry, "does not match its checksum")
    return path


def _copy(chunks: Iterable[bytes], path: Path) -> str:
    checksum = xxhash.xxh3_128()
    try:
        with open(path, "wb") as file:
            for chunk in chunks:
                checksum.update(chunk)
                file.write(chunk)
    except OSError as error:
        raise FailureError(
            f"writing {path}: {error}. Set TMPDIR to a disk with room, and push again."
        ) from error
    return checksum.hexdigest()


@contextlib.contextmanager
def _reporting_errors(repo: str) -> Iterator[None]:
    try:
        yield
    except HFValidationError as error:
        raise DistcapError(f"{repo!r} is not a repository's name ({error}). Write USER/NAME.") from None
    except Exception as error:
        # The client's transports, which differ between its versions, each raise errors of their own.
        cause = " ".join(str(error).split())
        if isinstance(error, HfHubHTTPError) and error.response.status_code in (401, 403):
            raise DistcapError(
                f"the Hub refused to write {repo} ({cause}). "
                "Check the name, and that the token may write there."
            ) from None
        raise FailureError(f"pushing to {repo}: {cause}. Run the command again to send the rest.") from error
