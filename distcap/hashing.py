"""Random numbers that depend on their arguments alone, since NumPy does not promise to keep its streams."""

import numpy as np
import xxhash
from numpy.typing import NDArray


def hashes(count: int, *key: int | str, start: int = 0) -> NDArray[np.uint64]:
    """Numbers `start` to `start + count` of the SplitMix64 stream that the key names."""
    seed = np.uint64(xxhash.xxh3_64_intdigest(" ".join(map(str, key)).encode()))
    mixed = np.arange(start + 1, start + count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15) + seed
    mixed = (mixed ^ (mixed >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.asarray(mixed ^ (mixed >> np.uint64(31)), np.uint64)


def uniform(count: int, *key: int | str, start: int = 0) -> NDArray[np.float64]:
    """Strictly between 0 and 1."""
    return ((hashes(count, *key, start=start) >> np.uint64(12)).astype(np.float64) + 0.5) / 2**52


def permutation(count: int, *key: int | str) -> list[int]:
    order: list[int] = np.argsort(hashes(count, *key), kind="stable").tolist()
    return order
