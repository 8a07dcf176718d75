"""Makes glibc keep large blocks. By default it unmaps each, and the next pass faults it in again."""

import ctypes
import platform
from contextlib import ExitStack

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_MIB = 2**20


def keep_large_blocks(undo: ExitStack) -> None:
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    # The old values cannot be read. These are where glibc's own adjustment ends up after a few large blocks.
    undo.callback(libc.malloc_trim, 0)
    undo.callback(libc.mallopt, _M_MMAP_THRESHOLD, 32 * _MIB)
    undo.callback(libc.mallopt, _M_TRIM_THRESHOLD, 64 * _MIB)
    if not libc.mallopt(_M_MMAP_THRESHOLD, 256 * _MIB):
        libc.mallopt(_M_MMAP_THRESHOLD, 32 * _MIB)  # The most that older versions allow.
    libc.mallopt(_M_TRIM_THRESHOLD, 1024 * _MIB)
