"""A folder on S3, where If-None-Match publishes a file.

It speaks to S3 itself, through s3fs's client: an s3fs file commits a partial object when it is dropped,
sends one part at a time, and creates a mistyped bucket.
"""

import contextlib
import itertools
import logging
import math
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any

from distcap.errors import DistcapError, FailureError
from distcap.storage.folder import (
    PROBE_BYTES,
    STAGING,
    Buffer,
    FileInfo,
    GarbledError,
    StagedFile,
    StagingRemovedError,
    UploadConflictError,
)
from distcap.storage.remote import RemoteFolder
from distcap.storage.retry import http_status, s3_code
from distcap.storage.s3.connections import ConnectionPool
from distcap.storage.s3.ranges import RangeReader

_log = logging.getLogger(__name__)

_PART_BYTES = 8 * 2**20
_MAX_PARTS = 9_000  # S3 allows 10,000, and a shard's size is known only roughly when it begins.
_SMALL_BYTES = 2**20  # A receipt should not queue behind the parts of later shards.
_ABORT_SECONDS = 2
# The client's read timeout starts once a body is sent, which is never if the server has stopped reading.
# This leaves time for a part on every connection over a link of 0.3 MB/s.
_REQUEST_SECONDS = 900


class S3Folder(RemoteFolder):
    exclusive = True
    commits_at_once = 16  # A small shard fills only a connection or two.

    @property
    def connections(self) -> ConnectionPool:
        return self._per_process("connections", lambda: ConnectionPool(self._url, self._options, self.fs))

    @property
    def ranges(self) -> RangeReader:
        return self._per_process("ranges", lambda: RangeReader(self._url, self._options))

    def address(self, path: str) -> dict[str, str]:
        bucket, _, key = self.full(path).partition("/")
        return {"Bucket": bucket, "Key": key}

    def call(self, verb: str, path: str, method: str, fs: Any = None, **arguments: Any) -> Any:
        arguments |= self.address(path) | {"timeout": _REQUEST_SECONDS}
        fs = fs or self.connections.any_client()
        return self.request(verb, path, partial(fs.call_s3, method, **arguments))

    def _fetch(self, full_path: str, bounds: Mapping[str, Any]) -> bytes:
        try:
            return super()._fetch(full_path, bounds)
        except OSError as error:
            if s3_code(error) == "InvalidRange":
                return b""
            raise

    def entries(self, path: str, prefix: str = "") -> dict[str, FileInfo]:
        folder = self._key_prefix(path)
        found = {}
        markers = {"ContinuationToken": "NextContinuationToken"}
        for page in self._pages(path, "list_objects_v2", markers, Prefix=folder + prefix, Delimiter="/"):
            for item in page.get("Contents", []):
                found[item["Key"].removeprefix(folder)] = FileInfo(
                    item["Size"], item["LastModified"].timestamp()
                )
            for item in page.get("CommonPrefixes", []):
                found[item["Prefix"].removeprefix(folder).rstrip("/")] = FileInfo(0, 0.0)
        found.pop("", None)  # The marker that consoles leave for an empty folder.
        return found

    def _key_prefix(self, path: str) -> str:
        key = self.address(path)["Key"]
        return f"{key}/" if key else ""

    def _pages(self, path: str, method: str, markers: Mapping[str, str], **arguments: Any) -> Iterator[Any]:
        arguments["Bucket"] = self.address(path)["Bucket"]
        while True:
            page = self.request("listing", path, partial(self.fs.call_s3, method, **arguments))
            yield page
            if not page.get("IsTruncated"):
                return
            arguments |= {name: page[source] for name, source in markers.items()}

    def exists(self, path: str) -> bool:
        try:
            self.call("reading", path, "head_object")
        except FileNotFoundError:
            return False
        return True

    def stage(self, path: str, expected_bytes: int) -> StagedFile:
        return _Upload(self, path, expected_bytes)

    def _probe(self) -> None:
        """Servers word their refusals of a header in many ways, so each one is left out in turn."""
        own, failures = self._options, []
        config = own.get("config_kwargs", {}) | {"request_checksum_calculation": "when_required"}
        for conditional, options in itertools.product((True, False), (own, own | {"config_kwargs": config})):
            self.exclusive = conditional
            self._use(options)
            try:
                self.exclusive = self._publishes_only_once()
            except DistcapError as error:
                if not isinstance(error, GarbledError) and http_status(error) not in (400, 501):
                    raise
                failures.append(error)
                continue
            if options is not own:
                _log.warning("%s does not take checksum headers, so uploads go without them", self.name)
            return
        raise failures[0]

    def _use(self, options: dict[str, Any]) -> None:
        if options is not self._options:
            self._options, self._by_process = options, {}

    def _publishes_only_once(self) -> bool:
        """Some servers honour If-None-Match on one way to upload, and ignore it on the other."""

        def publish(path: str, *, multipart: bool) -> bool:
            upload = _Upload(self, path, 0, self.begin_upload(path) if multipart else None)
            try:
                upload.write([PROBE_BYTES])
                upload.sync()
                return upload.publish()
            finally:
                upload.discard()

        won_again = False
        for multipart in (True, False):
            with self._probe_path() as path, contextlib.suppress(StagingRemovedError):
                publish(path, multipart=multipart)
                self._require_probe_bytes(path)
                won_again |= publish(path, multipart=multipart)
        return self.exclusive and not won_again

    def begin_upload(self, path: str) -> str:
        return str(self.call("writing", path, "create_multipart_upload")["UploadId"])

    def abort_upload(self, path: str, upload_id: str) -> None:
        """One short try, since a stopping rank is in a hurry. The merge clears what is left."""
        with contextlib.suppress(Exception):
            upload = self.address(path) | {"UploadId": upload_id}
            self.fs.call_s3("abort_multipart_upload", timeout=_ABORT_SECONDS, **upload)

    def replace(self, path: str, content: bytes) -> None:
        self.before_writing()
        self.call("writing", path, "put_object", Body=content)

    def remove(self, path: str) -> None:
        self.before_writing()
        self.call("removing", path, "delete_object")

    def move(self, path: str, target: str) -> None:
        self.request("writing", target, lambda: self.fs.cp_file(self.full(path), self.full(target)))
        self.remove(path)

    def clear_staging(self, subfolders: Sequence[str]) -> int:
        root = self._key_prefix("")
        ours = tuple(f"{root}{name}/" for name in (*subfolders, STAGING))
        markers = {"KeyMarker": "NextKeyMarker", "UploadIdMarker": "NextUploadIdMarker"}
        # The whole bucket's, since MinIO takes a prefix here to be a complete key.
        uploads = [
            u for page in self._pages("", "list_multipart_uploads", markers) for u in page.get("Uploads", [])
        ]
        stale = [u for u in uploads if u["Key"].startswith(ours)]
        for upload in stale:
            with contextlib.suppress(FileNotFoundError):
                path = upload["Key"].removeprefix(root)
                self.call("removing", path, "abort_multipart_upload", UploadId=upload["UploadId"])
        return len(stale) + super().clear_staging(subfolders)


class _Upload(StagedFile):
    """A multipart upload of equal parts, as R2 demands. A file of one part waits in memory instead."""

    def __init__(
        self, folder: S3Folder, path: str, expected_bytes: int, upload_id: str | None = None
    ) -> None:
        self._folder, self._path, self._expected_bytes = folder, path, expected_bytes
        self._part_bytes = max(_PART_BYTES, math.ceil(expected_bytes / _MAX_PARTS))
        self._begin_part(1)
        self._upload_id = upload_id
        self._in_flight: deque[Future[str]] = deque()
        self._etags: list[str] = []
        self._discarded = self._completed = False

    def write(self, buffers: Sequence[Buffer]) -> None:
        for buffer in buffers:
            rest = memoryview(buffer)
            while len(rest) > (room := self._part_bytes - self._filled):
                self._append(rest[:room])
                rest = rest[room:]
                self._send_part()
                self._begin_part(self._number + 1)
            self._append(rest)

    def _begin_part(self, number: int) -> None:
        will_fill = number * self._part_bytes <= self._expected_bytes
        self._part = self._folder.connections.buffer(self._part_bytes) if will_fill else bytearray()
        self._number, self._filled = number, 0

    def _append(self, content: memoryview) -> None:
        start, self._filled = self._filled, self._filled + len(content)
        if start == len(self._part):
            self._part += content
        else:
            memoryview(self._part)[start : self._filled] = content

    def _require_live(self) -> None:
        if self._discarded:
            raise FailureError(f"the upload of {self._folder.where(self._path)} was given up.")

    def _send_part(self) -> None:
        self._require_live()
        if self._upload_id is None:
            self._upload_id = self._folder.begin_upload(self._path)
        while self._in_flight and self._in_flight[0].done():  # Raises a failed part's error early.
            self._etags.append(self._in_flight.popleft().result())
        upload = partial(self._upload_part, self._number, self._part)
        self._in_flight.append(self._folder.connections.submit(upload))

    def _upload_part(self, number: int, body: bytearray, fs: Any) -> str:
        self._require_live()
        part = {"UploadId": self._upload_id, "PartNumber": number, "Body": body}
        try:
            reply = self._folder.call("writing", self._path, "upload_part", fs, **part)
        except FileNotFoundError as error:
            # The job's merge has cleared the upload under a rank that came too late; publish will say so.
            if self._discarded or self._folder.exists(self._path):
                return "cleared"
            raise self._folder.staging_removed(self._path) from error
        if len(body) == self._part_bytes:
            self._folder.connections.recycle(body)
        return str(reply["ETag"])

    def sync(self) -> None:
        if self._filled < len(self._part):
            self._part = self._part[: self._filled]
        if self._upload_id is not None:
            self._send_part()
        while self._in_flight:
            self._etags.append(self._in_flight.popleft().result())

    def _put(self, fs: Any = None) -> None:
        self._require_live()
        self._folder.call("publishing", self._path, "put_object", fs, Body=self._part, **self._condition)

    @property
    def _condition(self) -> dict[str, str]:
        return {"IfNoneMatch": "*"} if self._folder.exclusive else {}

    def _complete(self) -> None:
        folder = self._folder
        parts = [{"PartNumber": n, "ETag": etag} for n, etag in enumerate(self._etags, start=1)]
        whole = {
            "UploadId": self._upload_id,
            "MultipartUpload": {"Parts": parts},
            "timeout": _REQUEST_SECONDS,
        }
        try:
            fs = folder.connections.any_client()
            fs.call_s3("complete_multipart_upload", **folder.address(self._path), **whole, **self._condition)
        except OSError as error:
            if http_status(error) != 409:
                raise
            # S3 never completes such an upload, so asking again would only use up the time for retries.
            raise UploadConflictError(
                f"the upload of {folder.where(self._path)} met another request for that name",
                remedy="Run the same command again.",
            ) from error
        self._completed = True

    def publish(self) -> bool:
        self._require_live()
        self._folder.before_writing()
        if not self._folder.exclusive and self._folder.exists(self._path):
            return False
        try:
            if self._upload_id is None and len(self._part) < _SMALL_BYTES:
                self._put()
            elif self._upload_id is None:
                self._folder.connections.submit(self._put).result()
            else:
                self._folder.request("publishing", self._path, self._complete)
        except Exception as error:
            # Servers differ in how they report a lost race, or a retry whose first try had succeeded.
            lost = s3_code(error) in ("PreconditionFailed", "NoSuchUpload")
            if (lost or isinstance(error, UploadConflictError)) and self._folder.exists(self._path):
                return False
            if s3_code(error) == "PreconditionFailed" and self._path.startswith(f"{STAGING}/"):
                return False  # Such a file, as a rank's claim, may be gone again by now.
            if s3_code(error) == "NoSuchUpload":
                raise self._folder.staging_removed(self._path) from error
            raise
        return True

    def discard(self) -> None:
        # The bytes and the id stay as they are: a thread that is in `publish` must send all or nothing.
        self._discarded = True
        if self._upload_id is not None and not self._completed:
            self._folder.abort_upload(self._path, self._upload_id)
