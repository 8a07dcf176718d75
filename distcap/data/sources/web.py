"""Fetches files over HTTP, also from servers that cut connections or ignore ranges.

fsspec's own HTTP files cannot go on after a cut, and do not notice that a file changed between two ranges.
"""

import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

import aiohttp
from fsspec.asyn import sync
from fsspec.implementations.http import HTTPFileSystem

from distcap.data.sources.files import RangeFile, unreadable
from distcap.data.sources.remote import stall_seconds
from distcap.format.plan.data_plan import SourceFile
from distcap.job.keys.run import RunKeys
from distcap.job.secrets import redacted
from distcap.storage.retry import is_transient, retrying

_SKIP_BYTES = 1 << 20


class _Reply:
    """The answer to one request for a range. A server that ignores ranges answers from byte 0."""

    def __init__(self, url: str, start: int, end: int, headers: Mapping[str, str], run: RunKeys) -> None:
        options = dict(run.source_options)
        # Signed URLs, also those redirected to, must be sent exactly as they are written.
        client = {"trust_env": True, "requote_redirect_url": False, "auto_decompress": False}
        self._filesystem = HTTPFileSystem(
            encoded=True, client_kwargs=client | options.pop("client_kwargs", {})
        )
        wait = stall_seconds(run)
        options["timeout"] = aiohttp.ClientTimeout(total=None, sock_connect=wait, sock_read=wait)
        asked = {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
        options["headers"] = {**options.get("headers", {}), **headers, **asked}
        self._response = sync(
            self._filesystem.loop, self._get, quote(url, safe="%/:=&?~+!$,;'@()*[]"), options
        )
        reply = self._response.headers
        self.version: str | None = reply.get("ETag", "").removeprefix("W/") or reply.get("Last-Modified")
        self.is_whole: bool = self._response.status == 200
        self.at = 0 if self.is_whole else start
        total = reply.get("Content-Length" if self.is_whole else "Content-Range", "")
        self.size = int(match[0]) if (match := re.search(r"\d+$", total)) else None

    async def _get(self, url: str, options: dict[str, Any]) -> Any:
        session = await self._filesystem.set_session()
        response = await session.get(self._filesystem.encode_url(url), **options)
        if response.status != 416:  # A range beyond the end, which is how an empty file answers.
            response.raise_for_status()
        return response

    def take(self, count: int) -> bytes:
        """The next bytes; fewer only at the end of the reply."""

        async def read() -> bytes:
            parts, left = [], count
            while left and (part := await self._response.content.read(left)):
                parts.append(part)
                left -= len(part)
            return b"".join(parts)

        raw: bytes = sync(self._filesystem.loop, read)
        self.at += len(raw)
        return raw

    def close(self) -> None:
        self._filesystem.loop.call_soon_threadsafe(self._response.release)


def describe_url(url: str, run: RunKeys) -> tuple[int, str | None] | None:
    """A file's size and version, or None if there is no such file. Signed URLs often forbid HEAD."""

    def ask() -> tuple[int, str | None]:
        reply = _Reply(url, 0, 1, {}, run)
        try:
            if reply.size is None and reply.is_whole:
                while reply.take(_SKIP_BYTES):
                    pass
            return reply.at if reply.size is None else reply.size, reply.version
        finally:
            reply.close()

    try:
        return retrying(f"asking for {url}", ask, run.retry_seconds)
    except (aiohttp.ClientError, TypeError, ValueError) as error:
        if getattr(error, "status", None) in (404, 410):
            return None
        raise unreadable(redacted(url), error) from None


class WebFile(RangeFile):
    def __init__(self, url: str, file: SourceFile, run: RunKeys) -> None:
        super().__init__(redacted(url), file, run.retry_seconds)
        self._url = url
        self._run = run
        self._reply: _Reply | None = None

    def _headers(self) -> Mapping[str, str]:
        return {}

    def _refusal(self, error: aiohttp.ClientError) -> Exception:
        """What to raise for an error that is not transient."""
        gone = getattr(error, "status", None) in (404, 410)
        return self.changed("it is gone") if gone else unreadable(self.location, error)

    def _fetch(self, start: int, end: int) -> bytes:
        try:
            return self._range(start, end)
        except BaseException as error:
            self.close()
            if isinstance(error, aiohttp.ClientError) and not is_transient(error):
                raise self._refusal(error) from None
            raise

    def _range(self, start: int, end: int) -> bytes:
        if self._reply is None or self._reply.at > start:
            self.close()
            self._reply = _Reply(self._url, start, end, self._headers(), self._run)
            self.check(self._reply.size, self._reply.version)
        reply = self._reply
        while reply.at < start and reply.take(min(_SKIP_BYTES, start - reply.at)):
            pass
        raw = reply.take(end - start)
        if len(raw) < end - start:
            raise ConnectionError("the reply ended early")
        if not reply.is_whole:
            self.close()
        return raw

    def close(self) -> None:
        if self._reply is not None:
            self._reply.close()
            self._reply = None
