"""Reads the headers of .npy and .safetensors files from any stream, without reading their tensors."""

import json
from typing import IO, Any, NamedTuple

import numpy as np

_MAX_SAFETENSORS_HEADER = 100_000_000


class NpyHeader(NamedTuple):
    shape: tuple[int, ...]
    is_fortran: bool
    dtype: np.dtype[Any]
    data_start: int


def read_npy_header(file: IO[bytes]) -> NpyHeader:
    npy = np.lib.format
    read = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    return NpyHeader(*read(file), data_start=file.tell())


def read_safetensors_header(file: IO[bytes]) -> Any:
    """Leaves the file at the start of the data. The library reads a header only from a local path."""
    length = int.from_bytes(file.read(8), "little")
    return json.loads(file.read(min(length, _MAX_SAFETENSORS_HEADER)))
