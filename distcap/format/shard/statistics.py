"""Per-channel statistics of stored rows: gathered in parts, and merged in a fixed, stable way."""

import io
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self, cast

import numpy as np
import safetensors.numpy
import xxhash
from numpy.typing import NDArray

from distcap.format.records import VERIFY, DamageError, Split, read_required
from distcap.storage.folder import Folder

STATISTICS_PATH = "stats.npz"

Group = Literal["content", "special"]


@dataclass(frozen=True, slots=True)
class Moments:
    """Of one or more rows. Squares are taken about the mean, so a large mean costs no precision."""

    count: int
    mean: NDArray[np.float64]
    squares: NDArray[np.float64]
    """The sum of squared distances from the mean."""
    min: NDArray[np.float32]
    max: NDArray[np.float32]
    positive: NDArray[np.int64]
    """How many rows are above zero."""
    norm_sum: float
    rows_over_k: int = 0
    """Rows that had more of an SAE's latents than their store keeps."""
    unstored_latents: int = 0

    @classmethod
    def of(cls, rows: NDArray[Any]) -> Self:
        wide = rows.astype(np.float64)
        mean = wide.mean(axis=0)
        return cls(
            count=len(rows),
            mean=mean,
            squares=np.square(wide - mean).sum(axis=0),
            min=wide.min(axis=0).astype(np.float32),
            max=wide.max(axis=0).astype(np.float32),
            positive=(wide > 0).sum(axis=0),
            norm_sum=float(np.linalg.norm(wide, axis=1).sum()),
        )

    def __add__(self, other: "Moments") -> "Moments":
        # Chan, Golub and LeVeque's pairwise update.
        count = self.count + other.count
        gap = other.mean - self.mean
        return Moments(
            count=count,
            mean=self.mean + gap * (other.count / count),
            squares=self.squares + other.squares + gap * gap * (self.count * other.count / count),
            min=np.minimum(self.min, other.min),
            max=np.maximum(self.max, other.max),
            positive=self.positive + other.positive,
            norm_sum=self.norm_sum + other.norm_sum,
            rows_over_k=self.rows_over_k + other.rows_over_k,
            unstored_latents=self.unstored_latents + other.unstored_latents,
        )


Statistics = dict[tuple[str, Group], Moments]
"""By hook and group. A group with no row is absent; rows that are not a token's count as content."""


def combined(parts: Iterable[Statistics]) -> Statistics:
    """Floating-point sums depend on their order, so callers pass parts in the order of the output."""
    total: Statistics = {}
    for part in parts:
        for key, moments in part.items():
            total[key] = total[key] + moments if key in total else moments
    return total


def all_rows(statistics: Statistics, hook: str) -> Moments | None:
    content, special = statistics.get((hook, "content")), statistics.get((hook, "special"))
    return content + special if content and special else content or special


def pack_statistics(statistics: Statistics) -> bytes:
    """As safetensors, which loads several times faster than .npz: a merge reads one file for each shard."""
    arrays: dict[str, NDArray[Any]] = {}
    for (hook, group), m in statistics.items():
        sums: list[NDArray[Any]] = [np.array([m.count, m.norm_sum]), m.mean, m.squares, m.positive]
        arrays[f"{hook}/{group}/sums"] = np.concatenate(sums, dtype=np.float64)
        arrays[f"{hook}/{group}/range"] = np.stack([m.min, m.max], dtype=np.float32)
        if m.rows_over_k:
            arrays[f"{hook}/{group}/over_k"] = np.array([m.rows_over_k, m.unstored_latents], np.int64)
    return safetensors.numpy.save(arrays | {"checksum": _checksum(arrays)})


def _checksum(arrays: Mapping[str, NDArray[Any]]) -> NDArray[np.uint8]:
    checksum = xxhash.xxh3_64()
    for name in sorted(arrays):
        checksum.update(name.encode() + arrays[name].tobytes())
    return np.frombuffer(checksum.digest(), np.uint8)


def read_statistics(folder: Folder, path: str) -> Statistics:
    raw = read_required(folder, path)
    statistics: Statistics = {}
    try:
        arrays = safetensors.numpy.load(raw)
        if arrays.pop("checksum").tobytes() != _checksum(arrays).tobytes():
            raise ValueError("it does not match its checksum")
        for key in sorted(name.removesuffix("/sums") for name in arrays if name.endswith("/sums")):
            hook, group = key.split("/")
            sums, (low, high) = arrays[f"{key}/sums"], arrays[f"{key}/range"]
            mean, squares, positive = sums[2:].reshape(3, len(low))
            over_k = map(int, arrays.get(f"{key}/over_k", ()))
            moments = Moments(
                int(sums[0]), mean, squares, low, high, positive.astype(np.int64), float(sums[1]), *over_k
            )
            statistics[hook, cast(Group, group)] = moments
    except (safetensors.SafetensorError, LookupError, ValueError) as error:
        raise DamageError(f"is damaged ({error})", key=folder.where(path), remedy=VERIFY) from None
    return statistics


def statistics_archive(by_split: Mapping[Split, Statistics]) -> bytes:
    """stats.npz, whose keys are `SPLIT/HOOK/all|content/FIELD`."""
    arrays: dict[str, Any] = {}
    for split, statistics in by_split.items():
        for hook in sorted({hook for hook, _ in statistics}):
            for rows, m in (
                ("all", all_rows(statistics, hook)),
                ("content", statistics.get((hook, "content"))),
            ):
                if m is not None:
                    arrays |= {
                        f"{split}/{hook}/{rows}/{name}": value for name, value in summarised(m).items()
                    }
    archive = io.BytesIO()
    np.savez(archive, **arrays)
    return archive.getvalue()


def summarised(m: Moments) -> dict[str, Any]:
    return {
        "count": m.count,
        "mean": m.mean,
        "std": np.sqrt(m.squares / m.count),
        "min": m.min,
        "max": m.max,
        "share_positive": m.positive / m.count,
        "mean_norm": m.norm_sum / m.count,
    }
