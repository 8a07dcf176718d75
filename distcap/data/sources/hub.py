"""Lists a Hub dataset at a pinned commit, once, and fetches its files without listing it again.

`datasets` would resolve the same files, but with many requests to several services, and is slow to import.
"""

import os
import re
from collections.abc import Callable, Mapping
from typing import TypeVar
from urllib.parse import unquote

import aiohttp
from fsspec.utils import glob_translate
from huggingface_hub import HfApi, RepoFile, constants, errors, hf_hub_url
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from distcap.data.sources.hub_card import card_patterns
from distcap.data.sources.names import data_files, format_of
from distcap.data.sources.web import WebFile
from distcap.errors import DistcapError
from distcap.job.run_keys import RunKeys
from distcap.job.schema import Job
from distcap.store.data_plan import Source, SourceFile
from distcap.store.retry import describe, retrying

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
    def __init__(self, source: Source, file: SourceFile, run: RunKeys) -> None:
        assert source.repository is not None
        self._repository = source.repository
        url = hf_hub_url(source.repository, file.name, repo_type="dataset", revision=source.revision)
        super().__init__(url, file, run.model_copy(update={"source_options": {}}))
        self._token = _token(run)
        self.location = f"hf://datasets/{source.repository}/{file.name}"

    def _headers(self) -> Mapping[str, str]:
        return build_hf_headers(token=self._token, library_name="distcap")

    def _refusal(self, error: aiohttp.ClientError) -> DistcapError:
        is_denied = getattr(error, "status", None) in (401, 403)
        return _gated(self._repository) if is_denied else super()._refusal(error)


class _Repository:
    def __init__(self, name: str, revision: str | None, run: RunKeys) -> None:
        self.name = name
        self._run = run
        self._api = HfApi(token=_token(run), library_name="distcap")
        self._listings: dict[tuple[str, bool], dict[str, int]] = {}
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
        return self._listings[folder, recursive]

    def matching(self, pattern: str) -> dict[str, int]:
        """Only the folder that a glob fixes is listed: a repository may have 100,000 files elsewhere."""
        folder = re.split(r"[*?\[]", pattern)[0].rpartition("/")[0]
        rest = pattern.removeprefix(folder).lstrip("/")
        found = self.files(folder, recursive="/" in rest or "**" in rest)
        is_match = re.compile(glob_translate(re.sub(r"\*\*(?=[^/])", "**/*", pattern))).match
        return {path: size for path, size in found.items() if path == pattern or is_match(path)}

    def source(self, files: list[SourceFile]) -> Source:
        return Source(folders=[""], files=files, repository=self.name, revision=self.commit)

    def readme(self) -> str:
        file = SourceFile(name="README.md", format="text", size=self.files("", False).get("README.md", 0))
        stored = HubFile(self.source([]), file, self._run)
        try:
            return stored.read(0, file.size).decode(errors="replace")
        finally:
            stored.close()


def hub_source(job: Job) -> Source:
    data = job.data
    name, revision, patterns = data.source[0], data.revision, data.files
    if url := _URL.fullmatch(name):
        name, revision = url[1], unquote(url[2]) if url[2] else revision
        patterns = [url[3], *patterns] if url[3] else patterns
    if patterns and (data.config or data.split != "train"):
        raise DistcapError("data.files names the files itself. Remove data.config and data.split.")
    repository = _Repository(name, revision, job.run)
    sizes = _named_files(repository, patterns, "data.files") if patterns else _split_files(repository, job)
    return repository.source(
        [
            SourceFile(name=path, format=format_of(path, data) or "text", size=sizes[path])
            for path in sorted(sizes)
        ]
    )


def _named_files(repository: _Repository, patterns: list[str], key: str) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for pattern in patterns:
        found = repository.matching(pattern) or repository.files(pattern.rstrip("/"), recursive=True)
        if not found:
            raise DistcapError(
                f"{key}: no file of {repository.name} matches {pattern!r}. Check its files on the Hub."
            )
        sizes |= found
    return sizes


def _split_files(repository: _Repository, job: Job) -> dict[str, int]:
    script = f"{repository.name.rpartition('/')[2]}.py"
    readme = repository.readme()
    if script in repository.files("", False) and "data_files" not in readme:
        raise DistcapError(
            f"data.source: {repository.name} is a loading script ({script}), and scripts are never run. Name "
            "its raw files, as in data.files='data/*.jsonl.gz', or the Hub's converted Parquet files, with "
            "data.revision=refs/convert/parquet "
            f"data.files='{job.data.config or 'default'}/{job.data.split}/*.parquet'."
        )
    folder, patterns = card_patterns(readme, job.data, repository.name)
    if patterns is None:
        sizes = repository.files(folder, recursive=True)
        return {path: sizes[path] for path in data_files(list(sizes), job.data, repository.name)}
    sizes = _named_files(
        repository, [os.path.normpath(os.path.join(folder, p)) for p in patterns], "data.config"
    )
    return {path: size for path, size in sizes.items() if format_of(path, job.data)} or sizes
