"""Reads an SAE's tensors from .safetensors or .npz, and accounts for every one of them."""

import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from distcap.errors import DistcapError
from distcap.format.tensor_headers import read_npy_header


class Weights:
    """With `shapes_only`, only the file's headers are read, and the tensors are on the meta device."""

    def __init__(self, path: Path, *, shapes_only: bool) -> None:
        self._path, self._shapes_only = path, shapes_only
        self._is_npz = path.suffix == ".npz"
        with self._readable():
            self._left = _npz_shapes(path) if self._is_npz else _safetensors_shapes(path)

    def __contains__(self, name: str) -> bool:
        return name in self._left

    def matrix_shape(self, name: str) -> tuple[int, int]:
        shape = self._shape(name)
        if len(shape) != 2 or 0 in shape:
            raise self._refusal(f"{name} has the shape {list(shape)}, where a matrix should be")
        return shape[0], shape[1]

    def take(self, name: str, *shape: int) -> Tensor:
        if self._shapes_only:
            self._mark_taken(name, shape)
            return torch.empty(shape, device="meta")
        return self.take_values(name, *shape)

    def take_values(self, name: str, *shape: int) -> Tensor:
        """In float32, whatever the model computes in: its rounding is no part of what an SAE costs."""
        self._mark_taken(name, shape)
        with self._readable():
            if self._is_npz:
                with np.load(self._path) as arrays:
                    return torch.from_numpy(arrays[name].astype(np.float32, order="C", copy=False))
            with safe_open(self._path, "pt") as tensors:
                stored: Tensor = tensors.get_tensor(name)
                return stored.float()

    def require_all_taken(self) -> None:
        if self._left:
            raise self._refusal(f"it holds {', '.join(sorted(self._left))}, which distcap would not use")

    def _shape(self, name: str) -> tuple[int, ...]:
        if name not in self._left:
            raise self._refusal(f"it has no tensor {name}")
        return self._left[name]

    def _mark_taken(self, name: str, shape: tuple[int, ...]) -> None:
        if (found := self._shape(name)) != shape:
            raise self._refusal(f"{name} has the shape {list(found)}, and the others call for {list(shape)}")
        del self._left[name]

    def _refusal(self, problem: str) -> DistcapError:
        return DistcapError(
            f"{self._path} is not an SAE that distcap reads: {problem}. "
            "A splice can load it with model.splice.loader."
        )

    @contextmanager
    def _readable(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, EOFError, zipfile.BadZipFile, SafetensorError) as error:
            raise DistcapError(f"cannot read {self._path} ({error}). Save or download it again.") from None


def _safetensors_shapes(path: Path) -> dict[str, tuple[int, ...]]:
    with safe_open(path, "pt") as tensors:
        names = tensors.keys()
        return {name: tuple(tensors.get_slice(name).get_shape()) for name in names}


def _npz_shapes(path: Path) -> dict[str, tuple[int, ...]]:
    shapes = {}
    with zipfile.ZipFile(path) as archive:
        for name in archive.namelist():
            with archive.open(name) as member:
                shapes[name.removesuffix(".npy")] = read_npy_header(member).shape
    return shapes
