"""Reads any file as chunks of bytes, each written out as text."""

import collections
import math
from collections.abc import Iterator

from distcap.data.formats.blocks import as_stream, skip_bytes
from distcap.data.formats.preprocess import FLOATS, Preprocessed, quantised_bits
from distcap.data.formats.reader import PLAIN_COLUMN, PieceReader, RawRecord, warn_once
from distcap.data.formats.tensors import FileTensor, tensors_of
from distcap.errors import DistcapError
from distcap.job.keys.data import BytesKeys

_BLOCK_BYTES = 1 << 18
_SEVEN_BITS = bytes(range(128)) * 2


def bytes_to_text(chunk: bytes, keys: BytesKeys, group: int) -> str:
    chunk = chunk.translate(_SEVEN_BITS) if keys.ascii else chunk
    text, width = (chunk.hex(), 2 * group) if keys.codec == "hex" else (chunk.decode("latin1"), group)
    if keys.separator in ("", "none"):
        return text
    return keys.separator.join([text[start : start + width] for start in range(0, len(text), width)])


class ChunkReader(PieceReader):
    _size = 0

    def records(self) -> Iterator[RawRecord]:
        keys = self.options.data.bytes
        tensors = tensors_of(self.file)
        try:
            itemsize, blocks = self._preprocessed(tensors) if keys.preprocess else self._unchanged(tensors)
            stream = as_stream(blocks)
            while chunk := stream.read(keys.chunk):
                self.row += 1
                yield {PLAIN_COLUMN: bytes_to_text(chunk, keys, keys.group or itemsize)}, len(chunk)
        except FloatingPointError:
            raise DistcapError(
                f"data.bytes.preprocess: {self.file.location} has values that are NaN or infinite, or "
                "become so in their dtype. Mend the file, or clip before quantising."
            ) from None

    def _unchanged(self, tensors: list[FileTensor]) -> tuple[int, Iterator[bytes]]:
        self._size = sum(tensor.size for tensor in tensors)
        return _usual_itemsize(tensors), _blocks(tensors, self.row * self.options.data.bytes.chunk)

    def _preprocessed(self, tensors: list[FileTensor]) -> tuple[int, Iterator[bytes]]:
        keys, location = self.options.data.bytes, self.file.location
        floats = [tensor for tensor in tensors if tensor.dtype in FLOATS]
        if not floats:
            raise DistcapError(
                f"data.bytes.preprocess: {location} holds no floating-point tensor. "
                "Use .safetensors, .npy or .pt files, or remove the key."
            )
        if len(floats) < len(tensors):
            warn_once(f"{location}: data.bytes.preprocess leaves out tensors that are not floating-point.")
        bits = quantised_bits(keys.preprocess)
        self._size = sum(
            tensor.size * (bits or 8 * tensor.itemsize) // (8 * tensor.itemsize) for tensor in floats
        )
        blocks = Preprocessed(floats, keys.preprocess, (self.options.seed, self.file.name)).blocks()
        return math.ceil(bits / 8) if bits else _usual_itemsize(floats), skip_bytes(
            blocks, self.row * keys.chunk
        )

    def progress(self) -> float:
        return self.row * self.options.data.bytes.chunk / max(1, self._size)


def _usual_itemsize(tensors: list[FileTensor]) -> int:
    """That of most of the bytes: a checkpoint of floats may have a few counters too."""
    sizes: collections.Counter[int] = collections.Counter()
    for tensor in tensors:
        sizes[tensor.itemsize] += tensor.size
    return max(sizes, key=sizes.__getitem__, default=1)


def _blocks(tensors: list[FileTensor], skip: int) -> Iterator[bytes]:
    for tensor in tensors:
        for start in range(skip - skip % tensor.itemsize, tensor.size, _BLOCK_BYTES):
            yield tensor.read(start, min(start + _BLOCK_BYTES, tensor.size))[max(0, skip - start) :]
        skip = max(0, skip - tensor.size)
