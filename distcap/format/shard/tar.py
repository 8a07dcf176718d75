"""Tar and .npy headers, so that a member's bytes can be written straight from its array.

webdataset's TarWriter copies each array twice, and tarfile takes ten times as long over a header.
"""

import functools
import tarfile
import zlib
from typing import Any

import numpy as np

BLOCK = 512
END_OF_ARCHIVE = bytes(2 * BLOCK)
NPY_HEADER_BYTES = 128
"""For one or two axes, of any size."""

_NAME_BYTES = 100
_MAX_USTAR_SIZE = 8**11 - 1
_MODE_AND_OWNER = b"0000644\0" + b"0000000\0" * 2
_NO_TIME = b"00000000000\0"
_AFTER_CHECKSUM = (b"0" + bytes(100) + b"ustar\x0000").ljust(BLOCK - 156, b"\0")
_FIXED_SUM = sum(_MODE_AND_OWNER + _NO_TIME + b" " * 8 + _AFTER_CHECKSUM)
_LONGEST_KEY = "validation-00000-000000000"


def member_header(name: str, size: int) -> bytes:
    """For an ASCII name. It carries no time or owner, so that equal shards have equal bytes."""
    if len(name) > _NAME_BYTES or size > _MAX_USTAR_SIZE:
        info = tarfile.TarInfo(name)
        info.size = size
        return info.tobuf(tarfile.PAX_FORMAT)
    name_field, size_field = name.encode("ascii").ljust(_NAME_BYTES, b"\0"), b"%011o\0" % size
    # The low half of Adler-32 is one plus the sum of the bytes, which is tar's checksum, taken in C.
    checksum = _FIXED_SUM + (zlib.adler32(name_field + size_field) & 0xFFFF) - 1
    return b"".join(
        (name_field, _MODE_AND_OWNER, size_field, _NO_TIME, b"%06o\0 " % checksum, _AFTER_CHECKSUM)
    )


def padding(size: int) -> bytes:
    return bytes(-size % BLOCK)


@functools.lru_cache(maxsize=16_384)
def npy_header(dtype: np.dtype[Any], shape: tuple[int, ...]) -> bytes:
    """Spelt out here, since NumPy has changed its own padding between versions."""
    fields = f"{{'descr': '{dtype.str}', 'fortran_order': False, 'shape': {shape}, }}"
    text = fields.ljust(NPY_HEADER_BYTES - 11).encode() + b"\n"
    return b"\x93NUMPY\x01\x00" + len(text).to_bytes(2, "little") + text


def stored_bytes(member: str, size: int) -> int:
    """The room that a member of this size takes in a tar, under any key."""
    headers = 1 if len(_LONGEST_KEY) + 1 + len(member) <= _NAME_BYTES else 3
    return headers * BLOCK + size + -size % BLOCK
