"""What a record holds of an image or a clip: its bytes, or where they are."""

import base64
import binascii
import contextlib
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash

from distcap.data.formats.reader import Malformed
from distcap.data.sources.files import RangeFile
from distcap.data.sources.listed_files import ListedFile
from distcap.data.sources.named_files import named_location, open_named
from distcap.data.sources.opening import SourceFiles
from distcap.extras import require_extra

_DATA_URL = re.compile(r"data:[\w/.+-]*;base64,")


@dataclass(frozen=True, slots=True)
class MediaFile:
    content: bytes | ListedFile | str
    """Its bytes, a file that the plan pins, or the location of one that a table names."""
    path: str | None = None
    """As the table or the tar spells it."""

    @property
    def size(self) -> int:
        """Its bytes, as far as they are known without a request."""
        content = self.content
        return len(content) if isinstance(content, bytes) else 0 if isinstance(content, str) else content.size

    def digest(self) -> bytes:
        """The same wherever the source is copied to."""
        if isinstance(self.content, bytes):
            return xxhash.xxh3_128_digest(self.content)
        name = self.content.name if isinstance(self.content, ListedFile) else self.path
        return xxhash.xxh3_128_digest(ascii((name, self.size)).encode())

    def is_remote(self, files: SourceFiles) -> bool:
        if isinstance(self.content, ListedFile):
            return bool(files.source.repository) or "://" in files.source.folders[self.content.folder]
        return isinstance(self.content, str) and "://" in self.content

    @contextlib.contextmanager
    def opened(self, files: SourceFiles) -> Iterator[bytes | RangeFile]:
        content = self.content
        if isinstance(content, bytes):
            yield content
            return
        file = open_named(files, content) if isinstance(content, str) else files.open_file(content.pinned())
        if file is None:
            raise Malformed(f"there is no file {content}; a path is relative to its table's folder")
        with contextlib.closing(file):
            yield file


def media_file(value: Any, table: str) -> MediaFile | None:
    """Of a cell, in the ways that `datasets` has them. None for an empty one."""
    if isinstance(value, ListedFile):
        return MediaFile(value)
    path = None
    if isinstance(value, dict) and value.get("array") is not None:
        value = as_sound_file(value["array"], value.get("sampling_rate"))
    elif isinstance(value, dict) and value.keys() & {"bytes", "path"}:
        path = value.get("path") if isinstance(value.get("path"), str) else None
        value = value.get("bytes") or path or b""
    if isinstance(value, str) and (scheme := _DATA_URL.match(value)):
        try:
            value = base64.b64decode(value[scheme.end() :])
        except (binascii.Error, ValueError):
            raise Malformed("the data URL is not valid base64") from None
    if isinstance(value, bytes):
        return MediaFile(value, path) if value else None
    if not isinstance(value, str):
        raise Malformed(
            "neither a file's bytes nor its path; a waveform goes in {'array': ..., 'sampling_rate': ...}"
        )
    if not (path := value.strip()):
        return None
    if (location := named_location(path, table)) is None:
        raise Malformed(
            f"{path[:200]!r} is not fetched: a local table may name local files and buckets, and a remote "
            "one only files of its own bucket, host or repository"
        )
    return MediaFile(location, path)


def holds_bytes(value: Any) -> bool:
    if isinstance(value, dict):
        return holds_bytes(value.get("bytes")) or {"array", "sampling_rate"} <= value.keys()
    return isinstance(value, bytes) or (isinstance(value, str) and bool(_DATA_URL.match(value)))


def as_sound_file(array: Any, rate: Any) -> bytes:
    require_extra("audio", "reading sound")
    import soundfile

    file = io.BytesIO()
    try:
        samples = np.asarray(array, np.float32)
        # Channels come first in `datasets`, and last in soundfile.
        samples = samples.T if samples.ndim == 2 and len(samples) < samples.shape[1] else samples
        # Unlike a WAV of floats, this has no time of writing in its header.
        soundfile.write(file, samples, int(rate), "FLOAT", format="AU")
    except (ValueError, TypeError, IndexError, OverflowError, soundfile.LibsndfileError):
        raise Malformed("`array` needs numbers, and a `sampling_rate` beside it") from None
    return file.getvalue()
