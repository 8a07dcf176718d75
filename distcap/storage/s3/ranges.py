"""Reads ranges of S3 objects from the socket straight into the caller's memory, through presigned URLs.

s3fs passes every byte through one thread and several copies, which more than halves a shuffled read's rate.
This path neither retries nor explains: whatever it fails to read is read again through s3fs.
"""

import functools
import http.client
import os
import ssl
import threading
import time
import urllib.request
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import SplitResult, urlsplit

from distcap.storage.filesystems import filesystem

# Any other option may set a proxy, a certificate or a header, which only s3fs would honour.
_PLAIN_OPTIONS = {"key", "secret", "token", "profile", "anon", "endpoint_url", "region_name", "use_ssl"}
_SIGNED_SECONDS = 300
_URLS_KEPT = 1024
_TIMEOUT_SECONDS = 15
_MAX_FAILURES = 64  # In a row. More than the connections that a server may have closed while they were idle.


class RangeReader:
    """For one process, and any number of its threads."""

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self._url, self._options = url, options
        given = {*options, *(options.get("client_kwargs") or ())} - {"client_kwargs"}
        self._failures = 0 if given <= _PLAIN_OPTIONS else _MAX_FAILURES
        self._idle: deque[http.client.HTTPConnection] = deque()
        self._signer: Any = None
        self._first_use = threading.Lock()  # Each thread would otherwise set up a client of its own.
        self._signed = functools.lru_cache(_URLS_KEPT)(self._sign)

    def read_into(self, path: str, start: int, end: int, targets: Sequence[tuple[int, memoryview]]) -> bool:
        """Fill each target from its offset. They rise, from `start` to `end`. False if that did not work."""
        if self._failures >= _MAX_FAILURES:
            return False
        connection = None
        try:
            if (url := self._signed(path, time.monotonic() // _SIGNED_SECONDS)) is None:
                return False
            connection = self._connection(url)
            connection.request(
                "GET", f"{url.path}?{url.query}", headers={"Range": f"bytes={start}-{end - 1}"}
            )
            _receive(connection.getresponse(), start, end, targets)
        except Exception:
            self._failures += 1
            if connection:
                connection.close()
            return False
        self._failures = 0
        self._idle.append(connection)
        return True

    def _sign(self, path: str, period: float) -> SplitResult | None:
        """`period` makes the cache forget a URL well before it expires. None where a proxy is to be used."""
        with self._first_use:
            if self._signer is None:
                version = (
                    {} if self._options.get("anon") else {"config_kwargs": {"signature_version": "s3v4"}}
                )
                signer = filesystem(self._url, {**self._options, **version})[0]
                signer.info(path)  # The client learns the bucket's region from a request.
                self._signer = signer
        url = urlsplit(self._signer.url(path, expires=3 * _SIGNED_SECONDS))
        has_proxy = url.scheme in urllib.request.getproxies() and not urllib.request.proxy_bypass(url.netloc)
        return None if has_proxy else url

    def _connection(self, url: SplitResult) -> http.client.HTTPConnection:
        try:
            return self._idle.pop()
        except IndexError:
            if url.scheme == "http":
                return http.client.HTTPConnection(url.netloc, timeout=_TIMEOUT_SECONDS)
            context = _tls_context(os.environ.get("AWS_CA_BUNDLE"))
            return http.client.HTTPSConnection(url.netloc, timeout=_TIMEOUT_SECONDS, context=context)


@functools.cache
def _tls_context(certificates: str | None) -> ssl.SSLContext:
    return ssl.create_default_context(cafile=certificates)


def _receive(
    reply: http.client.HTTPResponse, start: int, end: int, targets: Sequence[tuple[int, memoryview]]
) -> None:
    if reply.status != 206 or not reply.getheader("Content-Range", "").startswith(
        f"bytes {start}-{end - 1}/"
    ):
        raise http.client.HTTPException("not the range that was asked for")
    for offset, target in targets:
        if len(reply.read(offset - start)) + reply.readinto(target) != offset - start + len(target):
            raise http.client.IncompleteRead(b"")
        start = offset + len(target)
    reply.read()  # Only a reply that has ended frees its connection.
