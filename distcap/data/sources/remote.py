"""Lists and fetches files on S3 and fsspec's other filesystems."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from distcap.data.sources.files import RangeFile, unreadable
from distcap.errors import DistcapError
from distcap.format.plan.data_plan import SourceFile
from distcap.job.keys.run import RunKeys
from distcap.job.secrets import redacted
from distcap.storage.filesystems import S3_SCHEMES, filesystem
from distcap.storage.globs import escape_folders
from distcap.storage.retry import retrying

_PAGE = 1000
_VERSION_KEYS = ("ETag", "etag", "generation", "mtime", "LastModified", "last_modified")


def stall_seconds(run: RunKeys) -> float:
    """How long a silent connection is waited for: short enough to leave time for other tries."""
    return min(30.0, max(1.0, run.retry_seconds / 8))


def _filesystem(url: str, run: RunKeys) -> tuple[Any, str]:
    options: dict[str, Any] = {"use_listings_cache": False} | run.source_options
    if url.startswith(S3_SCHEMES):
        options["config_kwargs"] = {"read_timeout": stall_seconds(run)} | options.get("config_kwargs", {})
    return filesystem(url, options)


def _version(info: Mapping[str, Any]) -> str | None:
    return next((str(info[key]).strip('"') for key in _VERSION_KEYS if info.get(key)), None)


def _listed(url: str, request: Callable[[], dict[str, Any]], run: RunKeys) -> dict[str, Any]:
    """The answer to a request for a listing; empty where there is nothing to list."""
    try:
        return retrying(f"listing {url}", request, run.retry_seconds)
    except FileNotFoundError:
        return {}
    except DistcapError:
        raise
    except Exception as error:  # Each filesystem has errors of its own, as for missing credentials.
        raise unreadable(redacted(url), error) from None


def list_remote(url: str, is_glob: bool, run: RunKeys) -> dict[str, tuple[int, str | None]]:
    """The size and version of each file that a URL names, by URL. A folder names all files below it."""
    fs, path = _filesystem(url, run)

    def listing() -> dict[str, Any]:
        if is_glob and not fs.exists(path):
            return dict(fs.glob(escape_folders(path, fs.isdir), detail=True))
        info = fs.info(path)
        return {path: info} if info["type"] == "file" else dict(fs.find(path, detail=True))

    # What the filesystem strips from a URL: its protocol, and perhaps a host.
    stripped = url.rstrip("/").removesuffix(path.strip("/"))
    return {
        stripped + name.lstrip("/"): (int(info["size"]), _version(info))
        for name, info in _listed(url, listing, run).items()
        if info["type"] == "file"
    }


def list_bucket_folder(url: str, run: RunKeys) -> Iterator[tuple[str, int, str | None]]:
    """Each object below an S3 folder in order, with its size and version. s3fs would hold them all."""
    fs, path = _filesystem(url, run)
    bucket, _, folder = path.strip("/").partition("/")
    top = url.rstrip("/").removesuffix(path.strip("/")) + bucket
    request = {"Bucket": bucket, "Prefix": folder and f"{folder}/", "MaxKeys": _PAGE, **fs.req_kw}
    while True:
        page = _listed(url, lambda: fs.call_s3("list_objects_v2", **request), run)
        for entry in page.get("Contents", ()):
            if not entry["Key"].endswith("/"):
                yield f"{top}/{entry['Key']}", entry["Size"], _version(entry)
        if not page.get("IsTruncated"):
            return
        request["ContinuationToken"] = page["NextContinuationToken"]


class RemoteFile(RangeFile):
    def __init__(self, url: str, file: SourceFile, run: RunKeys) -> None:
        super().__init__(redacted(url), file, run.retry_seconds)
        self._filesystem, self._path = _filesystem(url, run)

    def _fetch(self, start: int, end: int) -> bytes:
        try:
            raw: bytes = self._filesystem.cat_file(self._path, start=start, end=end)
        except OSError:
            self._check_now()  # A file that shrank refuses the range.
            raise
        self._check_now()
        return raw

    def _check_now(self) -> None:
        info = self._filesystem.info(self._path)
        self.check(info["size"], _version(info))
