"""Lists a Hub dataset at a pinned commit, once, and fetches its files without listing it again."""

import contextlib
import re
from collections.abc import Callable, Mapping
from typing import TypeVar
from urllib.parse import unquote

import aiohttp
from fsspec.utils import glob_translate
from huggingface_hub import HfApi, RepoFile, constants, errors, hf_hub_url
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from distcap.data.sources.names import METADATA_NAMES, format_of
from distcap.data.sources.web import WebFile, describe_url
from distcap.errors import DistcapError
from distcap.format.plan.data_plan import Source, SourceFile
from distcap.job.keys.run import RunKeys
from distcap.job.schema import Job
from distcap.storage.globs import escape_folders
from distcap.storage.retry import describe, retrying

T = TypeVar("T")

_URL = re.compile(r"hf://datasets/([^/@]+/[^/@]+)(?:@(refs/\w+/\w+|[^/]+))?/?(.*)")


def _token(run: RunKeys) -> str | None:
    return run.source_options.get("token")


def _gated(repository: str) -> DistcapError:
    return DistcapError(
        f"data.source: {repository} is a gated or private dataset. Accept its terms at "
        f"{constants.ENDPOINT}/datasets/{repository}, then run `hf auth login` or set HF_TOKEN."
    )


class HubFile(WebFile):
    """Each range is asked of the Hub, which redirects to a newly signed URL; so no signature is kept."""

    def __init__(self, source: Source, file: SourceFile, run: RunKeys) -> None:
        assert source.repository is not None
        self._repository = source.repository
        url = hf_hub_url(source.repository, file.name, repo_type="dataset", revision=source.revision)
        super().__init__(url, file, run.model_copy(update={"source_options": {}}))
        self._token = _token(run)
        self.location = f"hf://datasets/{source.repository}/{file.name}"

    def _headers(self) -> Mapping[str, str]:
        return build_hf_headers(token=self._token, library_name="distcap")

    def _refusal(self, error: aiohttp.ClientError) -> Exception:
        if not isinstance(error, aiohttp.ClientResponseError) or error.status not in (401, 403):
            return super()._refusal(error)
        if error.history and "X-Error-Code" not in (
            error.headers or {}
        ):  # The Hub explains its own refusals.
            return ConnectionError(f"the Hub's file server answered {error.status} to a signed request")
        return _gated(self._repository)


def open_hub_file(source: Source, name: str, run: RunKeys) -> HubFile | None:
    """One that the plan does not list. None if the repository has no such file."""
    assert source.repository is not None
    url = hf_hub_url(source.repository, name, repo_type="dataset", revision=source.revision)
    headers = build_hf_headers(token=_token(run), library_name="distcap")
    found = describe_url(url, run.model_copy(update={"source_options": {"headers": headers}}))
    return found and HubFile(source, SourceFile(name=name, format="bytes", size=found[0]), run)


class _Repository:
    def __init__(self, name: str, revision: str | None, run: RunKeys) -> None:
        self.name = name
        self._run = run
        self._api = HfApi(token=_token(run), library_name="distcap")
        self._listings: dict[tuple[str, bool], dict[str, int]] = {}
        self.sizes: dict[str, int] = {}
        """Of every file that has been listed, by path."""
        self.commit = revision
        info = self._ask(lambda: self._api.dataset_info(name, revision=revision, expand=["sha"], timeout=60))
        self.name, self.commit = info.id, info.sha

    def _ask(self, request: Callable[[], T]) -> T:
        if constants.HF_HUB_OFFLINE:
            raise DistcapError(
                f"data.source: {self.name} does not exist here, and HF_HUB_OFFLINE keeps distcap from "
                "looking on the Hub. Check the path, or unset it."
            )
        try:
            return retrying(f"listing the Hub dataset {self.name}", request, self._run.retry_seconds)
        except errors.GatedRepoError:
            raise _gated(self.name) from None
        except errors.RevisionNotFoundError:
            raise DistcapError(
                f"data.revision: {self.name} has no revision {self.commit!r}. Check it."
            ) from None
        except (errors.HfHubHTTPError, errors.HFValidationError) as error:
            is_plain = isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError)
            raise DistcapError(
                f"data.source: {self.name} does not exist, as a path or as a dataset on the Hub"
                f"{'' if is_plain else f' ({describe(error)})'}. Check the name; for a private dataset, "
                "run `hf auth login` or set HF_TOKEN."
            ) from None

    def files(self, folder: str, recursive: bool) -> dict[str, int]:
        """Sizes by path."""

        def listing() -> dict[str, int]:
            entries = self._api.list_repo_tree(
                self.name, folder or None, recursive=recursive, revision=self.commit, repo_type="dataset"
            )
            try:
                return {entry.path: entry.size for entry in entries if isinstance(entry, RepoFile)}
            except errors.EntryNotFoundError:
                return {}

        if (folder, recursive) not in self._listings:
            self._listings[folder, recursive] = self._ask(listing)
            self.sizes |= self._listings[folder, recursive]
        return self._listings[folder, recursive]

    def matching(self, pattern: str) -> dict[str, int]:
        """Only the folder that a glob fixes is listed: a repository may have 100,000 files elsewhere."""
        folder = re.split(r"[*?\[]", pattern)[0].rpartition("/")[0]
        rest = pattern.removeprefix(folder).lstrip("/")
        found = self.files(folder, recursive="/" in rest or "**" in rest)
        escaped = escape_folders(pattern, lambda name: any(path.startswith(f"{name}/") for path in found))
        is_match = re.compile(glob_translate(re.sub(r"\*\*(?=[^/])", "**/*", escaped))).match
        return {path: size for path, size in found.items() if path == pattern or is_match(path)}

    def source(self, files: list[SourceFile]) -> Source:
        return Source(folders=[""], files=files, repository=self.name, revision=self.commit)

    def text(self, name: str) -> str:
        """A file at the repository's top; empty if there is none."""
        file = SourceFile(name=name, format="text", size=self.files("", False).get(name, 0))
        with contextlib.closing(HubFile(self.source([]), file, self._run)) as opened:
            return opened.read(0, file.size).decode(errors="replace")


def hub_source(job: Job) -> Source:
    data = job.data
    name, revision, patterns = data.source[0], data.revision, data.files
    if url := _URL.fullmatch(name):
        name, revision = url[1], unquote(url[2]) if url[2] else revision
        patterns = [url[3], *patterns] if url[3] else patterns
    if patterns and (data.config or data.split != "train"):
        raise DistcapError("data.files names the files itself. Remove data.config and data.split.")
    repository = _Repository(name, revision, job.run)

    def pinned(path: str) -> SourceFile:
        return SourceFile(name=path, format=format_of(path, data) or "text", size=repository.sizes[path])

    source = repository.source([pinned(path) for path in _paths(repository, patterns, job)])
    if data.kind not in ("images", "audio") or data.format != "auto":
        return source
    tables = [pinned(path) for path in sorted(repository.sizes) if path.rpartition("/")[2] in METADATA_NAMES]
    return source.model_copy(update={"metadata": tables})


def _paths(repository: _Repository, patterns: list[str], job: Job) -> list[str]:
    # `datasets` is slow to import, and ranks that only fetch files do not need it.
    from distcap.data.sources.hub_patterns import card_configs, named_paths, split_paths

    if patterns:
        return named_paths(patterns, repository.matching, repository.name)
    configs = card_configs(
        repository.text("README.md"), repository.text(".huggingface.yaml"), repository.name
    )
    script = f"{repository.name.rpartition('/')[2]}.py"
    if script in repository.files("", False) and not any(
        "data_files" in config for config in configs.values()
    ):
        raise DistcapError(
            f"data.source: {repository.name} is a loading script ({script}), and scripts are never run. Name "
            "its raw files, as in data.files='data/*.jsonl.gz', or the Hub's converted Parquet files, with "
            "data.revision=refs/convert/parquet "
            f"data.files='{job.data.config or 'default'}/{job.data.split}/*.parquet'."
        )
    return split_paths(configs, repository.matching, job.data, repository.name)
