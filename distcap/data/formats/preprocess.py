"""Clips, perturbs, sparsifies and quantises a file's tensors, block by block, as if they were one vector."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from distcap.data.formats.tensors import FileTensor
from distcap.hashing import uniform

FLOATS = {"float64": "<f8", "float32": "<f4", "float16": "<f2", "bfloat16": "<u2"}

_BLOCK_VALUES = 1 << 16

Values = NDArray[np.float64]
Step = Callable[[Values, int], Values]
"""Takes values, and the place of the first among all of the file's."""


def quantised_bits(steps: Sequence[str]) -> int | None:
    return int(steps[-1].partition(":")[2]) if steps and steps[-1].startswith("quantize") else None


class Preprocessed:
    def __init__(self, tensors: Sequence[FileTensor], steps: Sequence[str], key: tuple[int, str]) -> None:
        """`key` is the seed and the file's name. Raises FloatingPointError where a scale is not finite."""
        self._tensors = tensors
        self._bits = quantised_bits(steps)
        self._steps: list[Step] = []
        for number, step in enumerate(steps):
            name, _, amount = step.partition(":")
            if name == "clip":
                norm = _finite(math.sqrt(math.fsum(np.square(values).sum() for _, values in self._values())))
                self._steps.append(functools.partial(_scale, min(1.0, float(amount) / norm) if norm else 1.0))
            elif name == "quantize" and self._bits == 8:
                largest = _finite(np.max([np.abs(values).max() for _, values in self._values()], initial=0))
                self._steps.append(functools.partial(_scale, 127 / largest if largest else 1.0))
            elif name != "quantize":
                random = _add_noise if name == "gaussian" else _sparsify
                self._steps.append(functools.partial(random, float(amount), (*key, number)))

    def _values(self) -> Iterator[tuple[FileTensor, Values]]:
        place = 0
        for tensor in self._tensors:
            size = _BLOCK_VALUES * tensor.itemsize
            for start in range(0, tensor.size, size):
                values = _decoded(tensor.read(start, min(start + size, tensor.size)), tensor.dtype)
                for step in self._steps:
                    values = step(values, place)
                place += len(values)
                yield tensor, values

    def blocks(self) -> Iterator[bytes]:
        signs = np.empty(0, bool)
        for tensor, values in self._values():
            if self._bits == 1:
                signs = np.concatenate([signs, values > 0])
                whole, signs = np.split(signs, [len(signs) // 8 * 8])
                yield np.packbits(whole).tobytes()
            elif self._bits == 8:
                yield np.rint(values).astype(np.int8).tobytes()
            else:
                yield _encoded(values, "float16" if self._bits else tensor.dtype)
        yield np.packbits(signs).tobytes()


def _finite(scale: float) -> float:
    if not math.isfinite(scale):
        raise FloatingPointError
    return scale


def _scale(factor: float, values: Values, place: int) -> Values:
    return values * factor


def _add_noise(deviation: float, key: tuple[int | str, ...], values: Values, place: int) -> Values:
    radius, turn = (uniform(len(values), *key, part, start=place) for part in ("radius", "turn"))
    noise: Values = np.sqrt(-2 * np.log(radius)) * np.cos(2 * np.pi * turn)  # Box and Muller's transform.
    return values + deviation * noise


def _sparsify(percent: float, key: tuple[int | str, ...], values: Values, place: int) -> Values:
    return np.where(uniform(len(values), *key, start=place) * 100 < percent, values, 0.0)


def _decoded(raw: bytes, dtype: str) -> Values:
    values = np.frombuffer(raw, FLOATS[dtype])
    if dtype == "bfloat16":
        values = (values.astype(np.uint32) << 16).view(np.float32)
    return values.astype(np.float64)


def _encoded(values: Values, dtype: str) -> bytes:
    if dtype != "bfloat16":
        with np.errstate(over="raise"):
            return values.astype(FLOATS[dtype]).tobytes()
    bits = values.astype(np.float32).view(np.uint32)
    rounded = bits + 0x7FFF + ((bits >> 16) & 1)  # To nearest, ties to even.
    return bytes((rounded >> 16).astype("<u2").tobytes())
