"""Makes glibc keep large blocks. By default it unmaps each, and the next pass faults it in again."""

import ctypes
import platform
from contextlib import ExitStack
from functools import cache

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_MIB = 2**20

_keeps_large_blocks = False


@cache
def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def release_free_blocks() -> None:
    """What a loading thread allocated is never reused by another, so it has to be given back."""
    if libc := _glibc():
        libc.malloc_trim(0)


def keep_large_blocks(undo: ExitStack) -> None:
    undo.callback(release_free_blocks)
    undo.callback(set_large_blocks, keeps_large_blocks())
    set_large_blocks(True)


def keeps_large_blocks() -> bool:
    return _keeps_large_blocks


def set_large_blocks(keep: bool) -> None:
    global _keeps_large_blocks
    _keeps_large_blocks = keep
    if not (libc := _glibc()):
        return
    # The old values cannot be read. The small ones are where glibc's own adjustment ends up.
    if not (keep and libc.mallopt(_M_MMAP_THRESHOLD, 256 * _MIB)):
        libc.mallopt(_M_MMAP_THRESHOLD, 32 * _MIB)  # Also the most that older versions allow.
    libc.mallopt(_M_TRIM_THRESHOLD, (1024 if keep else 64) * _MIB)
