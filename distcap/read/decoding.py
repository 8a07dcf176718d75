"""A stored hook's statistics, and how its rows are decoded and normalised into tensors."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
import torch
from numpy.typing import NDArray

from distcap.errors import DistcapError
from distcap.format.plan.hooks import HookRecord, decode
from distcap.format.records import REPAIR, DamageError
from distcap.format.shard.statistics import STATISTICS_PATH, summarised
from distcap.read.losses import scored_moments
from distcap.read.split import StoredSplit, is_pair

Normalize = Literal["max", "standard", "norm", "sample"]

_PLAIN_STORES = ("float32", "float16", "bfloat16")
_PER_CHANNEL = ("mean", "std", "min", "max", "share_positive")


class TopK(NamedTuple):
    """The most likely tokens at each position: their log-probabilities, and their ids."""

    values: torch.Tensor
    indices: torch.Tensor


Decoded = torch.Tensor | TopK


@dataclass(frozen=True)
class Stats:
    """Of a hook's stored rows. The tensors are float32 `[width]`."""

    count: int
    mean: torch.Tensor
    std: torch.Tensor
    min: torch.Tensor
    max: torch.Tensor
    share_positive: torch.Tensor
    mean_norm: float


class StoredHook(NamedTuple):
    split: StoredSplit
    name: str
    """As it is stored."""

    @property
    def record(self) -> HookRecord:
        return self.split.hooks[self.name]

    @property
    def is_pair(self) -> bool:
        return is_pair(self.record)

    def stats(self, skip_special: bool) -> Stats:
        split, group = self.split, "content" if skip_special else "all"
        if self.is_pair:
            raise DistcapError(f"{self.name!r} holds top-k log-probabilities, which have no statistics.")
        if not (count := split.rows(self.name, skip_special)):
            kind = "content rows" if skip_special else "rows"
            raise DistcapError(f"{split.name} has no {kind} of {self.name!r}, and so no statistics of them.")
        if not self.record.is_loss:
            fields = split.output.statistics(split.split, self.name, group)
        elif moments := scored_moments(split, self.name, skip_special):
            fields, count = summarised(moments), moments.count
        else:
            raise DistcapError(f"{split.name} has {self.name!r} only at position 0, which nothing predicts.")
        try:
            channels = [torch.from_numpy(fields[name].astype(np.float32)) for name in _PER_CHANNEL]
            if fields["count"] == count and all(tensor.shape == (self.record.width,) for tensor in channels):
                mean, std, low, high, positive = channels
                return Stats(count, mean, std, low, high, positive, float(fields["mean_norm"]))
        except (KeyError, TypeError, ValueError):
            pass
        where = split.output.folder.where(STATISTICS_PATH)
        raise DamageError(f"{where} does not fit the manifest's {self.name!r}. {REPAIR}")


class RowDecoder:
    """`unpack` uses NumPy alone: a background thread that is inside torch at exit aborts the process."""

    def __init__(
        self,
        hook: StoredHook,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
        normalize: Normalize | None = None,
        skip_special: bool = False,
    ) -> None:
        if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
            raise DistcapError(f"dtype={dtype!r} is not allowed. Use a floating type such as torch.bfloat16.")
        if dtype is not None and normalize is None:
            _refuse_overflow(hook, dtype, skip_special)
        self.hook, self.record, self._normalize = hook, hook.record, normalize
        self._dtype = dtype or (torch.bool if self.record.store == "sign" else torch.float32)
        self._device = _usable(device)
        self._shift, self._scale = _shift_and_scale(hook, normalize, skip_special)

    @property
    def decoded_row_bytes(self) -> int:
        """The memory that decoding a row takes, beyond its stored bytes."""
        if self.record.store == "float32" and self._dtype == torch.float32:
            return 0
        return 2 * self.record.row_bytes if self.hook.is_pair else 4 * self.record.width

    def __call__(self, members: Sequence[NDArray[Any]], item_axes: tuple[int, ...] = (1,)) -> Decoded:
        return self.to_tensor(self.unpack(members), item_axes)

    def unpack(self, members: Sequence[NDArray[Any]]) -> Sequence[NDArray[Any]]:
        if self.record.store in _PLAIN_STORES or self.hook.is_pair:
            return members
        try:
            return [decode(self.record, members)]
        except IndexError:
            raise DamageError(
                f"{self.hook.split.name}: an index of {self.hook.name!r} lies outside its width. {REPAIR}"
            ) from None

    def to_tensor(self, arrays: Sequence[NDArray[Any]], item_axes: tuple[int, ...] = (1,)) -> Decoded:
        """It may overwrite the arrays, and return views of them."""
        rows = torch.from_numpy(arrays[0])
        if self.record.store == "bfloat16":
            rows = rows.view(torch.bfloat16)
        rows = rows.to(self._device)  # Before widening, to copy fewer bytes.
        if self.hook.is_pair:
            return TopK(rows.to(self._dtype), torch.from_numpy(arrays[1]).to(self._device, torch.int64))
        if self._normalize is not None and len(rows):
            rows = self._normalized(rows.float(), item_axes)
        return rows.to(self._dtype)

    def _normalized(self, rows: torch.Tensor, item_axes: tuple[int, ...]) -> torch.Tensor:
        if self._scale is None:
            std, mean = torch.std_mean(rows, item_axes, correction=0, keepdim=True)
            return rows.sub_(mean).div_(_positive(std))
        if self._shift is not None:
            rows -= self._shift.to(rows.device)
        return rows.div_(self._scale.to(rows.device))


def _refuse_overflow(hook: StoredHook, dtype: torch.dtype, skip_special: bool) -> None:
    largest = torch.finfo(dtype).max
    if (
        largest < torch.finfo(torch.bfloat16).max
        and (peak := hook.split.peak(hook.name, skip_special)) > largest
    ):
        raise DistcapError(
            f"{hook.name!r} reaches {peak:,.0f}, and {dtype} ends at {largest:,.0f}. "
            "Use torch.bfloat16 or torch.float32, or set normalize."
        )


def _shift_and_scale(
    hook: StoredHook, normalize: Normalize | None, skip_special: bool
) -> tuple[torch.Tensor | None, torch.Tensor | None]:
    if normalize is not None and normalize not in get_args(Normalize):
        raise DistcapError(f"normalize={normalize!r} is not allowed. Use max, standard, norm or sample.")
    if normalize is not None and (hook.is_pair or hook.record.store == "sign"):
        kind = "top-k log-probabilities" if hook.is_pair else "signs"
        raise DistcapError(f"{hook.name!r} holds {kind}, which cannot be normalised. Leave out normalize.")
    if normalize in (None, "sample"):
        return None, None
    stats = hook.stats(skip_special)
    if normalize == "norm":
        return None, _positive(torch.tensor(stats.mean_norm / math.sqrt(hook.record.width)))
    return (stats.mean, _positive(stats.std)) if normalize == "standard" else (None, _positive(stats.max))


def _positive(scale: torch.Tensor) -> torch.Tensor:
    """Dividing by zero would give NaN, and by a negative would flip a channel's sign."""
    return torch.where(scale > 0, scale, 1.0)


def _usable(device: torch.device | str | None) -> torch.device:
    try:
        return torch.device("cpu") if device is None else torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        reason = str(error).partition("\n")[0][:200]
        raise DistcapError(f"device={device!r} cannot be used ({reason}). Choose another.") from None
