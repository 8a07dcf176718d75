"""Reads the header of a .npy file, without ever unpickling."""

import io
import math
from typing import Any, NamedTuple

import numpy as np

from distcap.data.sources.files import RangeFile
from distcap.errors import DistcapError

_LONGEST_HEADER = 1 << 14


class NpyLayout(NamedTuple):
    shape: tuple[int, ...]
    is_fortran: bool
    dtype: np.dtype[Any]
    start: int


def npy_layout(file: RangeFile) -> NpyLayout:
    head = io.BytesIO(file.read(0, _LONGEST_HEADER))
    try:
        is_first_version = np.lib.format.read_magic(head) == (1, 0)
        read = (
            np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
        )
        layout = NpyLayout(*read(head), start=head.tell())
    except Exception as error:  # The header is parsed as Python, which fails in many ways.
        raise DistcapError(f"{file.location} is not a .npy file ({error}). Save it with np.save.") from None
    if layout.dtype.kind not in "biufc":
        raise DistcapError(f"{file.location} holds {layout.dtype}, not numbers. Save an array of numbers.")
    if layout.start + math.prod(layout.shape) * layout.dtype.itemsize > file.size:
        raise DistcapError(f"{file.location} is shorter than its header says. Save or download it again.")
    return layout
