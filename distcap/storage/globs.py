"""Expands globs, in which a folder that exists stands for itself."""

import glob
import os
from collections.abc import Callable


def escape_folders(pattern: str, is_folder: Callable[[str], bool]) -> str:
    """`run[1]/*.csv` means the files of `run[1]` where there is such a folder, and else those of `run1`."""
    folder = pattern.rpartition("/")[0]
    while glob.has_magic(folder):
        if is_folder(folder):
            return glob.escape(folder) + pattern.removeprefix(folder)
        folder = folder.rpartition("/")[0]
    return pattern


def local_matches(pattern: str) -> list[str]:
    if os.path.exists(pattern):
        return [pattern]
    return glob.glob(escape_folders(pattern, os.path.isdir), recursive=True)
