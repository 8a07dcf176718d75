"""Decodes a hook's stored rows into tensors, normalised and stacked as the caller asked."""

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
import torch
from numpy.typing import NDArray

from distcap.errors import DistcapError
from distcap.format.plan.hooks import HookRecord, decode
from distcap.format.records import REPAIR, DamageError
from distcap.format.shard.statistics import Moments
from distcap.read.split import is_pair

Normalize = Literal["max", "standard", "norm", "sample", "whiten"]

_PLAIN_STORES = ("float32", "float16", "bfloat16")
_NO_VARIANCE = 1e-10  # Of the largest. A direction with less holds only float32's rounding.


class TopK(NamedTuple):
    """Each row's stored values and their channels. For logits, log-probabilities and token ids."""

    values: torch.Tensor
    indices: torch.Tensor


Decoded = torch.Tensor | TopK


class Scaling(NamedTuple):
    """Rows become `(x - shift) / scale`, or `(x - shift) @ matrix`. With neither, each by its own moments."""

    shift: torch.Tensor | None = None
    scale: torch.Tensor | None = None
    matrix: torch.Tensor | None = None

    @classmethod
    def from_moments(cls, normalize: Normalize, moments: Moments) -> "Scaling":
        width = len(moments.mean)
        if normalize == "standard":
            return cls(_float32(moments.mean), _positive(_float32(np.sqrt(moments.squares / moments.count))))
        norms = np.full(width, moments.norm_sum / moments.count / math.sqrt(width))
        return cls(None, _positive(_float32(moments.max if normalize == "max" else norms)))

    @classmethod
    def whitening(cls, mean: torch.Tensor, covariance: torch.Tensor) -> "Scaling":
        """The symmetric (ZCA) matrix, since it is the one that does not depend on eigenvectors' signs."""
        variances, directions = torch.linalg.eigh(covariance)
        spreads = torch.where(variances > _NO_VARIANCE * variances[-1], variances, 1.0).sqrt()
        return cls(mean.float(), None, (directions / spreads @ directions.T).float())


def check_normalize(normalize: Normalize, name: str, record: HookRecord, sparse: bool) -> None:
    if normalize not in get_args(Normalize):
        raise DistcapError(
            f"normalize={normalize!r} is not allowed", remedy="Use whiten, max, standard, norm or sample."
        )
    if not has_norm(record):
        kind = "top-k log-probabilities" if is_pair(record) else "signs"
        raise DistcapError(f"{name!r} holds {kind}, which cannot be normalised. Leave out normalize.")
    if sparse and record.is_top_k and normalize not in ("max", "norm"):
        raise DistcapError(
            f"normalize={normalize!r} would make the rows of {name!r} dense",
            remedy="Use max or norm, or leave out sparse.",
        )


def check_dtype(dtype: object) -> None:
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise DistcapError(f"dtype={dtype!r} is not allowed. Use a floating type such as torch.bfloat16.")


def is_narrow(dtype: torch.dtype) -> bool:
    """Whether stored rows could lie outside its range."""
    return torch.finfo(dtype).max < torch.finfo(torch.bfloat16).max


def refuse_overflow(name: str, peak: float, dtype: torch.dtype) -> None:
    if peak > (largest := torch.finfo(dtype).max):
        raise DistcapError(
            f"{name!r} reaches {peak:,.0f}, and {dtype} ends at {largest:,.0f}. "
            "Use torch.bfloat16 or torch.float32, or set normalize."
        )


def usable_device(device: torch.device | str | None) -> torch.device:
    try:
        return torch.device("cpu") if device is None else torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        reason = str(error).partition("\n")[0][:200]
        raise DistcapError(f"device={device!r} cannot be used ({reason}). Choose another.") from None


class RowDecoder:
    """`unpack` uses NumPy alone: a background thread that is inside torch at exit aborts the process."""

    def __init__(
        self,
        name: str,
        record: HookRecord,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
        *,
        scaling: Scaling | None = None,
        sparse: bool = False,
        may_overflow: bool = False,
    ) -> None:
        """`sparse` leaves a top-k store as pairs. `may_overflow` checks each batch against `dtype`."""
        check_dtype(dtype)
        self.name, self.record, self._may_overflow = name, record, may_overflow
        self.gives_pairs = is_pair(record) or (sparse and record.is_top_k)
        self.columns = record.layout[0].columns if self.gives_pairs else record.width
        self.dtype = dtype or (torch.bool if record.store == "sign" else torch.float32)
        self._device = usable_device(device)
        self._scaling = scaling and Scaling(*(None if t is None else t.to(self._device) for t in scaling))

    @property
    def decoded_row_bytes(self) -> int:
        """The memory that decoding a row takes, beyond its stored bytes."""
        if self.gives_pairs:
            return 2 * self.record.row_bytes
        is_widened = self.record.store != "float32" or self.dtype != torch.float32
        is_whitened = self._scaling is not None and self._scaling.matrix is not None
        return 4 * self.record.width * (is_widened + is_whitened)

    @property
    def tensor_row_bytes(self) -> int:
        return self.columns * (self.dtype.itemsize + 8 * self.gives_pairs)

    def __call__(self, members: Sequence[NDArray[Any]], item_axes: tuple[int, ...] = (1,)) -> Decoded:
        return self.to_tensor(self.unpack(members), item_axes)

    def unpack(self, members: Sequence[NDArray[Any]]) -> Sequence[NDArray[Any]]:
        if self.record.is_top_k and members[1].view(np.uint32).max(initial=0) >= self.record.width:
            raise DamageError(f"an index of {self.name!r} lies outside its width", remedy=REPAIR)
        if self.record.store in _PLAIN_STORES or self.gives_pairs:
            return members
        return [decode(self.record, members)]

    def to_tensor(self, arrays: Sequence[NDArray[Any]], item_axes: tuple[int, ...] = (1,)) -> Decoded:
        """It may overwrite the arrays, and return views of them."""
        rows = torch.from_numpy(arrays[0])
        if self.record.store == "bfloat16":
            rows = rows.view(torch.bfloat16)
        rows = rows.to(self._device)  # Before widening, to copy fewer bytes.
        if self._may_overflow and len(rows):
            refuse_overflow(self.name, float(rows.abs().max()), self.dtype)
        if self.gives_pairs:
            indices = torch.from_numpy(arrays[1]).to(self._device, torch.int64)
            if self._scaling and self._scaling.scale is not None:
                rows /= self._scaling.scale[indices]
            return TopK(rows.to(self.dtype), indices)
        if self._scaling and len(rows):
            rows = _normalized(rows.float(), self._scaling, item_axes)
        return rows.to(self.dtype)


def _normalized(rows: torch.Tensor, scaling: Scaling, item_axes: tuple[int, ...]) -> torch.Tensor:
    if scaling.shift is not None:
        rows -= scaling.shift
    if scaling.matrix is not None:
        # A training loop's autocast would otherwise run this product in 16 bits.
        with torch.autocast(rows.device.type, enabled=False):
            return rows @ scaling.matrix
    if scaling.scale is not None:
        return rows.div_(scaling.scale)
    std, mean = torch.std_mean(rows, item_axes, correction=0, keepdim=True)
    return rows.sub_(mean).div_(_positive(std))


def has_norm(record: HookRecord) -> bool:
    return not is_pair(record) and record.store != "sign"


def row_norms(record: HookRecord, members: Sequence[NDArray[Any]]) -> NDArray[np.float64]:
    rows = members[0] if record.is_top_k else decode(record, members)
    return np.asarray(np.sqrt(np.einsum("ij,ij->i", rows, rows)), np.float64)


def require_stackable(asked: str, decoders: Sequence[RowDecoder]) -> None:
    first = decoders[0]
    for other in decoders[1:]:
        if (other.gives_pairs, other.dtype) != (first.gives_pairs, first.dtype):
            difference = f"are stored as {first.record.store} and {other.record.store}"
        elif other.columns != first.columns:
            difference = f"have {first.columns:,} and {other.columns:,} values a row"
        else:
            continue
        raise DistcapError(
            f"{asked!r} cannot be stacked: {first.name!r} and {other.name!r} {difference}",
            remedy="Narrow it, or name the hooks one by one.",
        )


def stacked(layers: Sequence[Any]) -> Decoded:
    """`[rows, hooks, width]` from each hook's decoded rows."""
    if isinstance(layers[0], TopK):
        return TopK(*(torch.stack(parts, 1) for parts in zip(*layers, strict=True)))
    return torch.stack(list(layers), 1)


def _float32(array: NDArray[Any]) -> torch.Tensor:
    return torch.from_numpy(array).float()


def _positive(scale: torch.Tensor) -> torch.Tensor:
    """Dividing by zero would give NaN, and by a negative would flip a channel's sign."""
    return torch.where(scale > 0, scale, 1.0)
