"""Reads WebDataset tars. A sample is a record, and each of its members a column named by its extension."""

import json
import tarfile
from collections.abc import Iterator
from typing import Any

from webdataset.tariterators import group_by_keys, tar_file_iterator

from distcap.data.formats.blocks import as_stream, decompress, is_compressed, read_blocks
from distcap.data.formats.reader import MEDIA_COLUMNS, Fields, Malformed, PieceReader, RawRecord
from distcap.data.sources.names import media_kind_of

_BLOCK = 1 << 20
_END = bytes(2 * tarfile.BLOCKSIZE)


class WebDatasetReader(PieceReader):
    """A tar has no index, so going on in the middle of one reads it from its start."""

    _stored = 0
    _tail = b""

    def records(self) -> Iterator[RawRecord]:
        stored = as_stream(read_blocks(self.file))
        is_packed = is_compressed(stored.peek())
        blocks = self._watched(decompress(self.file, stored, _BLOCK) if is_packed else read_blocks(self.file))
        stream = as_stream(blocks)
        members = (member | {"__url__": ""} for member in tar_file_iterator(stream, select_files=_is_visible))
        try:
            for row, sample in enumerate(group_by_keys(members)):
                self._stored = (stored if is_packed else stream).tell()
                if row >= self.row:
                    self.row += 1
                    yield _record(sample)
        except (tarfile.TarError, ValueError) as error:
            raise self.file.damaged("WebDataset tar", str(error.args[0]).partition(" @ ")[0]) from None
        # Python's tarfile takes a cut between two members, and a damaged header, for the end.
        rest = iter(lambda: stream.read(_BLOCK), b"")
        if any(block.strip(b"\0") for block in rest) or self._tail != _END:
            raise self.file.damaged("WebDataset tar", "it is cut short, or a header is damaged")

    def _watched(self, blocks: Iterator[bytes]) -> Iterator[bytes]:
        for block in blocks:
            self._tail = (self._tail + block[-len(_END) :])[-len(_END) :]
            yield block

    def progress(self) -> float:
        return self._stored / self.piece.size


def _is_visible(member: str) -> bool:
    """macOS's tar puts a `._` file before each member, which would part an image from its label."""
    return not member.rpartition("/")[2].startswith(".")


def _record(sample: dict[str, Any]) -> RawRecord:
    key = sample["__key__"]
    members = {name: raw for name, raw in sample.items() if isinstance(raw, bytes)}
    fields: Fields = {"__key__": key}
    size = sum(map(len, members.values()))
    try:
        for name, raw in members.items():
            fields[name] = _value(f"{key}.{name}", raw)
    except Malformed as problem:
        return str(problem), size
    # One sample may have a .jpg, and the next a .png. `mask.png` and its like have to be named.
    for kind, column in MEDIA_COLUMNS.items():
        names = [name for name in members if media_kind_of(f".{name}") == kind]
        plain = [name for name in names if "." not in name] or names
        if len(plain) == 1:
            fields.setdefault(column, fields[plain[0]])
    return fields, size


def _value(path: str, raw: bytes) -> Any:
    ending = path.rpartition(".")[2]
    try:
        if ending in ("txt", "text"):
            return raw.decode("utf-8-sig")
        if ending in ("json", "cls"):
            return json.loads(raw) if ending == "json" else int(raw)
    except (ValueError, RecursionError) as error:
        raise Malformed(f"{path[:200]!r} is not valid ({error})") from None
    return {"bytes": raw, "path": path}
