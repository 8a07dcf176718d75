"""Finds the HDF5 files of an import, and reads their samples in blocks."""

import contextlib
import glob
import math
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import h5py
import numpy as np
from numpy.typing import NDArray

from distcap.errors import DistcapError
from distcap.job.quantities import first_few

BLOCK_VALUES = 2_000_000


class ActivationFile(NamedTuple):
    path: str
    dataset: str
    samples: int
    positions: int
    channels: int
    dtype: str

    def blocks(self) -> Iterator[tuple[int, NDArray[Any]]]:
        """`[samples, positions, channels]` as stored, each with the number of its first sample."""
        with _opened(self.path) as file:
            dataset = file[self.dataset]
            step = max(1, BLOCK_VALUES // (self.positions * self.channels))
            # Whole chunks where they are small, since each read of a compressed one unpacks all of it.
            chunk = dataset.chunks[0] if dataset.chunks else 1
            step = math.ceil(step / chunk) * chunk if chunk <= 8 * step else step
            for first in range(0, self.samples, step):
                yield first, dataset[first : first + step].reshape(-1, self.positions, self.channels)


def find_files(patterns: Sequence[str], dataset: str | None) -> list[ActivationFile]:
    """In the order of their names, with 2 before 10, whether the shell or we expanded the glob."""
    paths = {os.path.abspath(path) for pattern in patterns for path in _matches(pattern)}
    files = [_described(path, dataset) for path in sorted(paths, key=_numerically)]
    for file in files:
        if file.channels != files[0].channels:
            raise DistcapError(
                f"{file.path} has {file.channels:,} channels, and {files[0].path} has {files[0].channels:,}. "
                "Import one layer at a time; the channels must be the last axis."
            )
    return files


def _matches(pattern: str) -> list[str]:
    if "://" in pattern:
        raise DistcapError(f"{pattern}: import reads local files. Copy them to a disk first.")
    path = os.path.expanduser(pattern)
    if os.path.isdir(path):
        found = [os.path.join(path, n) for n in os.listdir(path) if n.lower().endswith((".h5", ".hdf5"))]
    else:
        found = [path] if os.path.exists(path) else glob.glob(path, recursive=True)
    if not found:
        raise DistcapError(f"{pattern} matches no HDF5 file. Check the path.")
    return found


def _numerically(path: str) -> tuple[list[int | str], str]:
    parts = re.split(r"([0-9]+)", path)
    return [int(part) if place % 2 else part for place, part in enumerate(parts)], path


@contextlib.contextmanager
def _opened(path: str) -> Iterator[h5py.File]:
    try:
        with h5py.File(path, "r") as file:
            yield file
    except OSError as error:
        raise DistcapError(f"{path} cannot be read as HDF5 ({error}). Mend it, or leave it out.") from None


def _described(path: str, asked: str | None) -> ActivationFile:
    with _opened(path) as file:
        found: list[str] = []
        file.visit(lambda name: found.append(name) if isinstance(file[name], h5py.Dataset) else None)
        name = asked if asked is not None else found[0] if len(found) == 1 else None
        dataset = file.get(name) if name else None
        if name is None or not isinstance(dataset, h5py.Dataset):
            problem = f"has no dataset {asked!r}" if asked is not None else f"has {len(found)} datasets"
            remedy = f"Name one with --dataset: {first_few(found, 10)}." if found else "Leave it out."
            raise DistcapError(f"{path} {problem}. {remedy}")
        shape, dtype = tuple(dataset.shape or ()), np.dtype(dataset.dtype)
    if len(shape) not in (2, 3) or 0 in shape[1:] or dtype.kind not in "fiub":
        raise DistcapError(
            f"{path}: {name} is {dtype.name} of shape {list(shape)}. Import takes numbers of shape "
            "[samples, positions, channels] or [samples, channels]."
        )
    return ActivationFile(path, name, shape[0], shape[1] if len(shape) == 3 else 1, shape[-1], dtype.name)
