"""Puts our attention into a causal model, and finds out whether its batches can then go without padding."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig
from transformers.integrations import sdpa_attention

from distcap.errors import DistcapError
from distcap.format.shard.sample import Sample
from distcap.job.secrets import one_line
from distcap.model.capture.hooked_model import HookedModel
from distcap.model.capture.inputs.layout import Layout, PaddedLayout, UnpaddedLayout
from distcap.model.capture.inputs.tokens import TokenAdapter, TokenBatch
from distcap.model.kernels.patching import loaded_blocks, patch, patch_library
from distcap.model.kernels.tiled_attention import Scoring, TiledAttention
from distcap.model.kernels.varlen_attention import VarlenAttention, has_varlen_kernels, kernel_for
from distcap.model.loading.meta_model import DTYPES, configs_of
from distcap.model.loading.traced_model import model_keys
from distcap.model.sites.forward import takes_mask
from distcap.model.sites.points import Point, attach
from distcap.model.sites.structure import is_causal
from distcap.model.sites.trace import TRACED_SHAPE

_log = logging.getLogger(__name__)

AttentionKernel = Callable[[Tensor, Tensor, Tensor, Scoring], Tensor]

_NAME = "distcap"
_PLAIN_TENSORS = {"position_ids", "cache_position"}
_FAR = 2**24
_attention: ContextVar[AttentionKernel] = ContextVar("attention")


class _Unsuited(Exception):
    """The model asks for something that our attention does not do."""


@dataclass(frozen=True)
class _CausalMask:
    """Goes where the model's mask would, and so reaches just the layers that it is meant for."""

    window: int | None
    attention: AttentionKernel

    def __getitem__(self, index: tuple[slice, ...]) -> "_CausalMask":
        """A model that can skip the queries whose logits are not wanted keeps all of them here."""
        if any(part not in (slice(None), slice(0, None)) for part in index):
            raise _Unsuited("it takes a part of its mask")
        return self


def _mask(mask_function: Callable[..., Any], local_size: int | None = None, **_: Any) -> _CausalMask | None:
    attention = _attention.get()
    if isinstance(attention, _OwnValue):
        # Far along a sequence, where chunks and other patterns show what the trial's lengths would not.
        reach = local_size or _FAR
        pairs = [(q, q - distance) for q in (_FAR, _FAR + 1) for distance in (-1, 0, reach - 1, reach)]
        seen = [bool(mask_function(*map(torch.tensor, (0, 0, q, k)))) for q, k in pairs]
        if seen != 2 * [False, True, True, local_size is None]:
            return None  # Some models make masks that no layer uses.
    return _CausalMask(local_size, attention)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    if unknown := {name for name, given in others.items() if isinstance(given, Tensor)} - _PLAIN_TENSORS:
        raise _Unsuited(f"its attention takes {min(unknown)}")
    if not isinstance(attention_mask, _CausalMask) or key.shape[2] != query.shape[2]:
        raise _Unsuited("its attention is neither causal nor a sliding window")
    scoring = Scoring(scaling or query.shape[-1] ** -0.5, attention_mask.window, softcap, s_aux)
    return attention_mask.attention(query, key, value, scoring), None


AttentionInterface.register(_NAME, _attend)
AttentionMaskInterface.register(_NAME, _mask)


@contextmanager
def _attending(
    configs: list[PreTrainedConfig], kind: Callable[[Layout], AttentionKernel], layout: Layout
) -> Iterator[None]:
    with ExitStack() as undo:
        undo.callback(_attention.reset, _attention.set(kind(layout)))
        for config in configs:
            patch(undo, config, "_attn_implementation_internal", _NAME)
        yield


def _use(hooked: HookedModel, kind: Callable[[Layout], AttentionKernel], undo: ExitStack) -> None:
    patch(undo, hooked, "attending", partial(_attending, configs_of(hooked.model), kind))


class _OwnValue:
    """A stand-in under which each token attends only to itself, so that any other mixing shows."""

    def __init__(self) -> None:
        self.layers: list[tuple[Tensor, Tensor, Scoring]] = []
        """Each call's queries, values and scoring."""

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
        self.layers.append((q, v, scoring))
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
        return (v + (0 * q * k).sum(-1, keepdim=True)).transpose(1, 2).contiguous()  # A NaN goes through.


def _probe(tokens: Any) -> Sample:
    return Sample(0, np.asarray(tokens, np.int32), {"docs": []}, np.zeros(len(tokens), bool))


@torch.inference_mode()
def _tensors(hooked: HookedModel, batch: TokenBatch, points: dict[str, Point]) -> dict[str, Tensor]:
    found: dict[str, Tensor] = {}

    def keep(name: str, tensor: Tensor) -> None:
        found[name] = batch.flat(name, tensor).to("cpu", torch.float32, copy=True)

    hooked.forward(batch, points, keep)
    return found


def _suits(hooked: HookedModel, what: str, check: Callable[[], None]) -> bool:
    """Many models are simply of another kind, which is no cause for a warning."""
    try:
        check()
    except Exception as error:
        _log.info("No %s for %s: %s", what, hooked.name, one_line(error))
        return False
    return True


def _attention_layers(hooked: HookedModel) -> list[tuple[Tensor, Tensor, Scoring]]:
    """Empty unless all of the pass's attention is causal, and can be replaced."""
    chosen = model_keys(hooked.job).attention not in (None, "sdpa")
    if chosen or not (hooked.structure and takes_mask(hooked.model) and is_causal(hooked.model)):
        return []
    samples, stand_in = [_probe([0, 0])], _OwnValue()

    def check() -> None:
        with ExitStack() as stack:
            _use(hooked, lambda _: stand_in, stack)
            _tensors(hooked, TokenBatch(samples, PaddedLayout(samples)), hooked.points)

    return stand_in.layers if _suits(hooked, "attention of ours", check) else []


def use_tiles(hooked: HookedModel, undo: ExitStack) -> bool:
    """Off the CPU they beat only eager attention, which is what a soft cap or sinks otherwise need."""
    layers = _attention_layers(hooked)
    if not any(q.is_cpu or scoring.softcap or scoring.sinks is not None for q, _, scoring in layers):
        return False
    _use(hooked, TiledAttention, undo)
    return True


def use_varlen_kernels(hooked: HookedModel, undo: ExitStack) -> bool:
    layers = _attention_layers(hooked) if has_varlen_kernels(hooked.device) else []
    scorings = [scoring for q, v, scoring in layers if kernel_for(q, v, scoring)]
    if not scorings:
        return False
    if any(scoring.window for scoring in scorings):
        _require_right_windows(hooked)
    _use(hooked, VarlenAttention, undo)
    return True


def _require_right_windows(hooked: HookedModel) -> None:
    """The trial's sequences are shorter than a real model's window, so windows have a trial of their own."""
    samples = [_probe(tokens) for tokens in (range(70), [*range(40), 0, 1, 2], [5])]
    layout, generator = UnpaddedLayout(samples, share_prefixes=True), torch.Generator().manual_seed(0)
    like = hooked.device, DTYPES[hooked.plan.dtype]
    q, k, v = (torch.randn(1, n, layout.tokens.size, 64, generator=generator).to(*like) for n in (4, 2, 2))
    found, expected = (kind(layout)(q, k, v, Scoring(0.125, 3)) for kind in (VarlenAttention, TiledAttention))
    if not torch.allclose(found, expected, rtol=0.05, atol=0.05):
        raise DistcapError("in this version of torch it treats a sliding window otherwise")


def unpad_batches(hooked: HookedModel, undo: ExitStack) -> bool:
    """The trial's tolerance could hide a little leakage between sequences, so these checks are exact."""
    if hooked.attending is None or not hooked.adapter.can_pad:
        return False

    def check() -> None:
        _require_given_positions(hooked)
        _require_no_other_mixing(hooked)

    if not _suits(hooked, "unpadded batches", check):
        return False
    patch(undo, hooked.adapter, "unpadded", True)
    return True


def _require_given_positions(hooked: HookedModel) -> None:
    assert hooked.structure is not None
    trace, blocks = hooked.structure.trace, [block for block, _ in loaded_blocks(hooked)]
    calls = [trace.calls_of[block.path][0] for block in blocks]
    counts = [
        value.step for value in trace.values if value.op == "arange" and value.shape == TRACED_SHAPE[1:]
    ]
    if not blocks or any(call.spans(step) for call in calls for step in counts):
        raise _Unsuited("its blocks count positions for themselves")
    samples, entry = [_probe([0, 1])], {"resid_pre.0": blocks[0].entry}
    [alone] = _tensors(hooked, TokenBatch(samples, PaddedLayout(samples)), entry).values()
    # The second row is as long as a batch, which can be more than the model's context.
    for many in (samples * 2, samples * (hooked.batch_tokens // 2 + 1)):
        batch = TokenBatch(many, UnpaddedLayout(many, share_prefixes=False))
        [rows] = _tensors(hooked, batch, entry).values()
        rounding = max(1e-4, 2 * torch.finfo(DTYPES[hooked.plan.dtype]).eps) * float(alone.abs().max())
        if not torch.allclose(rows[-2:], alone, rtol=0, atol=rounding):
            raise _Unsuited("it does not take its positions from position_ids")


def _require_no_other_mixing(hooked: HookedModel) -> None:
    """A NaN in one token's row reaches every row that depends on it."""
    samples = [_probe([0, 1, 0])] * 3
    batch = TokenBatch(samples, UnpaddedLayout(samples, share_prefixes=False))
    poisoned = torch.arange(9) == 4

    def poison(rows: Tensor) -> Tensor:
        flat = batch.flat("resid_pre.0", rows)
        return flat.masked_fill(poisoned.to(rows.device)[:, None], torch.nan).view(rows.shape)

    with ExitStack() as stack:
        _use(hooked, lambda _: _OwnValue(), stack)
        stack.enter_context(attach(hooked.model, loaded_blocks(hooked)[0][0].entry, poison))
        found = _tensors(hooked, batch, hooked.points)
    if any(rows[~poisoned].isnan().any() for rows in found.values()):
        raise _Unsuited("it also mixes tokens outside attention")


def share_prefixes(hooked: HookedModel, undo: ExitStack) -> bool:
    unpadded = isinstance(hooked.adapter, TokenAdapter) and hooked.adapter.unpadded
    if unpadded:
        patch(undo, hooked.adapter, "shares_prefixes", True)
    return unpadded


def steer_sdpa(hooked: HookedModel, undo: ExitStack) -> bool:
    """For a model that keeps its own attention on CUDA, such as an encoder."""
    if hooked.device.type != "cuda" or hooked.attending is not None:
        return False
    # cuDNN builds a plan for each new shape, which can take longer than a whole batch.
    undo.callback(torch.backends.cuda.enable_cudnn_sdp, torch.backends.cuda.cudnn_sdp_enabled())
    torch.backends.cuda.enable_cudnn_sdp(False)
    if hooked.plan.dtype == "float32":
        # In float32 only the quadratic kernel takes shared keys, so transformers must repeat them.
        patch_library(undo, sdpa_attention, "use_gqa_in_sdpa", lambda *_, **__: False)
    return True
