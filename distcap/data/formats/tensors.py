"""Lists the tensors of a checkpoint in file order, each readable in little-endian parts."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from distcap.data.formats.arrays import npy_header
from distcap.data.sources.files import RangeFile
from distcap.data.sources.names import extension, is_named_compressed
from distcap.errors import DistcapError
from distcap.format.tensor_headers import read_safetensors_header

_SAFETENSORS_FLOATS = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}


class FileTensor(NamedTuple):
    dtype: str
    itemsize: int
    size: int
    """In bytes."""
    read: Callable[[int, int], bytes]
    """A range of its bytes that holds whole elements."""


def tensors_of(file: RangeFile) -> list[FileTensor]:
    """A file that is no checkpoint is one tensor of bytes."""
    kind = "" if is_named_compressed(file.name) else extension(file.name)
    if kind == "safetensors":
        return _safetensors(file)
    if kind == "npy":
        return [_npy(file)]
    if kind in ("pt", "pth", "ckpt") or (kind == "bin" and b"/data.pkl" in file.read(0, 512)):
        return list(_flattened(_torch_content(file)))
    return [FileTensor("uint8", 1, file.size, file.read)]


def _reader_from(file: RangeFile, offset: int) -> Callable[[int, int], bytes]:
    return lambda start, end: file.read(offset + start, offset + end)


def _safetensors(file: RangeFile) -> list[FileTensor]:
    stream, tensors = file.open(), []
    try:
        header, start = read_safetensors_header(stream), stream.tell()
        header.pop("__metadata__", None)
        for entry in sorted(header.values(), key=lambda entry: entry["data_offsets"]):
            first, last = entry["data_offsets"]
            if not 0 <= first <= last <= file.size - start:
                raise ValueError("a tensor lies beyond its end")
            itemsize = max(1, (last - first) // max(1, math.prod(entry["shape"])))
            dtype = _SAFETENSORS_FLOATS.get(entry["dtype"], entry["dtype"])
            tensors.append(FileTensor(dtype, itemsize, last - first, _reader_from(file, start + first)))
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise file.damaged("safetensors file", error) from None
    return tensors


def _npy(file: RangeFile) -> FileTensor:
    shape, _, dtype, offset = npy_header(file)
    raw = _reader_from(file, offset)

    def read(start: int, end: int) -> bytes:
        return np.frombuffer(raw(start, end), dtype).astype(dtype.newbyteorder("<"), copy=False).tobytes()

    return FileTensor(dtype.name, dtype.itemsize, math.prod(shape) * dtype.itemsize, read)


def _torch_content(file: RangeFile) -> Any:
    import torch

    can_map = file.read(0, 2) == b"PK" and file.location.startswith("/")
    try:
        source: Any = file.location if can_map else file.open()
        content = torch.load(source, map_location="cpu", weights_only=True, mmap=can_map)
    except DistcapError:
        raise
    except Exception as error:  # Unpickling raises whatever the file leads it to.
        raise DistcapError(
            f"{file.location} cannot be loaded with weights_only ({type(error).__name__}): it is damaged, "
            "or holds objects other than tensors. Save a state_dict, or use safetensors."
        ) from None
    if isinstance(content, Mapping):  # A training checkpoint has the optimiser's state beside the model's.
        return content.get("state_dict", content.get("model_state_dict", content))
    return content


def _flattened(content: Any) -> Iterator[FileTensor]:
    import torch

    if isinstance(content, Mapping | list | tuple):
        for item in content.values() if isinstance(content, Mapping) else content:
            yield from _flattened(item)
    elif isinstance(content, torch.Tensor) and content.numel():
        dense = content.int_repr() if content.is_quantized else content.detach().to_dense()
        raw = dense.contiguous().flatten().view(torch.uint8).numpy()
        dtype = str(dense.dtype).removeprefix("torch.")
        yield FileTensor(dtype, dense.element_size(), len(raw), lambda start, end: raw[start:end].tobytes())
