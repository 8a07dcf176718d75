"""Makes glibc keep large blocks. By default it unmaps each, and the next pass faults it in again."""

import ctypes
import platform
from contextlib import ExitStack
from functools import cache

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_MIB = 2**20


@cache
def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def release_free_blocks() -> None:
    """What a loading thread allocated is never reused by another, so it has to be given back."""
    if libc := _glibc():
        libc.malloc_trim(0)


def keep_large_blocks(undo: ExitStack) -> None:
    if not (libc := _glibc()):
        return
    # The old values cannot be read. These are where glibc's own adjustment ends up after a few large blocks.
    undo.callback(release_free_blocks)
    undo.callback(libc.mallopt, _M_MMAP_THRESHOLD, 32 * _MIB)
    undo.callback(libc.mallopt, _M_TRIM_THRESHOLD, 64 * _MIB)
    if not libc.mallopt(_M_MMAP_THRESHOLD, 256 * _MIB):
        libc.mallopt(_M_MMAP_THRESHOLD, 32 * _MIB)  # The most that older versions allow.
    libc.mallopt(_M_TRIM_THRESHOLD, 1024 * _MIB)
