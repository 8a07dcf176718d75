"""Token ids as input: padded or end to end, with a row for each chosen token."""

import dataclasses
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from distcap.errors import DistcapError
from distcap.format.job_rows import JobRows
from distcap.format.row_selection import RowSelection
from distcap.format.shard.sample import Sample
from distcap.job.schema import Job
from distcap.model.capture.batching import GPU_PADDING, Limits, Size, batch_bytes
from distcap.model.capture.inputs.adapter import HookRows, InputAdapter
from distcap.model.capture.inputs.chosen import ChosenRows, PositionedBatch, RowPicker
from distcap.model.capture.inputs.layout import Layout, OnDevices, PaddedLayout, UnpaddedLayout, prefix_key
from distcap.model.edits.editing import Edits
from distcap.model.loading.meta_model import rotary_switch_of
from distcap.model.loading.traced_model import TracedModel
from distcap.model.sae.splice import Splice
from distcap.model.sites.choosing import Hook, refuse
from distcap.model.sites.forward import takes_mask
from distcap.model.sites.trace import Trace

_EVERY_TOKEN = RowSelection("all")
_PROBE_LENGTHS = (40, 23, 9)


class TokenBatch(PositionedBatch):
    def __init__(
        self,
        samples: Sequence[Sample],
        layout: Layout,
        rows: RowSelection = _EVERY_TOKEN,
        hook_rows: Mapping[str, RowSelection] | None = None,
    ) -> None:
        self.samples, self.layout, self.pool = samples, layout, rows.pool
        self.padding, self._selection, self._hook_rows = layout.padding, rows, hook_rows or {}
        self._views: dict[RowSelection, TokenBatch] = {}
        positions = [rows.indices(sample) for sample in samples]
        special = [np.asarray(sample.special) for sample in samples]
        self._chosen = ChosenRows(layout.cells, positions, special, rows.pool, layout.tokens.size)
        self.groups = self._chosen.groups

    def for_hook(self, name: str) -> "TokenBatch":
        rows = self._hook_rows.get(name, self._selection)
        if rows == self._selection:
            return self
        if rows not in self._views:
            self._views[rows] = TokenBatch(self.samples, self.layout, rows)
        return self._views[rows]

    @cached_property
    def stored_cells(self) -> OnDevices:
        """Those that any hook takes, each once."""
        views = dict.fromkeys(map(self.for_hook, self._hook_rows)) or [self]
        return OnDevices(np.unique(np.concatenate([view._chosen.cells.host for view in views])))

    def inputs(self, device: torch.device) -> dict[str, Tensor]:
        return self.layout.inputs(device)

    def flat(self, name: str, tensor: Tensor) -> Tensor:
        """`[cells, width]`."""
        tokens = self.layout.tokens
        batched = tensor.ndim > 2 and tensor.shape[:2] == tokens.shape
        if not batched and tensor.shape[:-1] != (tokens.size,):
            raise DistcapError(
                f"capture.hooks: {name!r} does not have one row a token: its shape is {list(tensor.shape)} "
                f"for tokens of shape {list(tokens.shape)}. Hook another module."
            )
        return tensor.reshape(tokens.size, -1)

    def _flat(self, name: str, tensor: Tensor, width: int) -> Tensor:
        flat = self.flat(name, tensor)
        if flat.shape[1] != width:
            raise DistcapError(
                f"capture.hooks: {name!r} is {flat.shape[1]} wide here, not {width} as planned."
            )
        return flat

    def spliced(self, model: nn.Module, splice: Splice) -> AbstractContextManager[object]:
        flags = self._by_cell([splice.replaces_special | ~np.asarray(s.special) for s in self.samples])
        return splice.applied(model, OnDevices(np.flatnonzero(flags)).on)

    def edited(self, model: nn.Module, edits: Edits) -> AbstractContextManager[object]:
        masks = ([edit.selection.mask(sample) for sample in self.samples] for edit in edits.each)
        places = [None if flags.all() else OnDevices(flags).on for flags in map(self._by_cell, masks)]
        return edits.applied(model, places)

    def _by_cell(self, by_position: Sequence[NDArray[np.bool_]]) -> NDArray[np.bool_]:
        flags = np.zeros(self.layout.tokens.size, np.bool_)
        flags[np.concatenate(self.layout.cells)] = np.concatenate(by_position)
        return flags

    @cached_property
    def _unique(self) -> tuple[OnDevices, NDArray[Any], NDArray[Any]]:
        cells, firsts, inverse = np.unique(self._chosen.cells.host, return_index=True, return_inverse=True)
        return OnDevices(cells), firsts, inverse

    @property
    def distinct(self) -> OnDevices:
        """The chosen cells, each once: several sequences may ask for those of a shared prefix."""
        return self._unique[0]

    def from_distinct(self, values: Tensor, *, skip_first: bool = False) -> HookRows:
        """From one row for each distinct cell to those that are stored. A pool can leave out position 0."""
        index, counts = self._unique[2], self._chosen.before_pooling
        if skip_first and self.pool:
            later = [positions > 0 for positions in self._chosen.positions]
            index, counts = index[np.concatenate(later)], [int(mask.sum()) for mask in later]
        return RowPicker(index, counts, self.pool)(values)

    @cached_property
    def targets(self) -> tuple[OnDevices, OnDevices, OnDevices]:
        """For each distinct cell: the one that predicts it, its token, and whether it is a first."""
        cells, firsts, _ = self._unique
        shifted = [np.concatenate([path[:1], path[:-1]]) for path in self.layout.cells]
        before = self._chosen.of(shifted)[firsts]
        tokens = self.layout.tokens.ravel()[cells.host]
        return OnDevices(before), OnDevices(tokens), OnDevices(before == cells.host)


class TokenAdapter(InputAdapter):
    def __init__(self, job: Job, traced: TracedModel) -> None:
        super().__init__(job, traced)
        assert traced.structure is not None
        self._structure, self.can_pad = traced.structure, takes_mask(traced.module)
        self._rotary_switch = rotary_switch_of(traced.module)
        self._prefix_key = partial(prefix_key, edited=JobRows.of(job).edited)
        # The optimisations change these.
        self.masks_padding, self.unpadded, self.shares_prefixes = True, False, False

    def trace(self, traced: TracedModel, example: Sample) -> Trace:
        return self._structure.trace

    def hook_shape(self, name: str, hook: Hook, trace: Trace) -> tuple[None, int]:
        width = self._structure.site_width(hook.site, hook.point)
        if width is None:
            shape, given = trace.view_at(hook.point).shape, trace.calls[0].inputs[0].shape
            refuse(
                f"{name!r} does not have one row a token: its shape is {list(shape)} for tokens of shape "
                f"{list(given)}. Hook another module, or set channels_first if the channels come first."
            )
        return None, width

    def probes(self, samples: Sequence[Sample]) -> tuple[list[Sample], list[Sample]]:
        tokens = [samples[i % len(samples)].input[:length] for i, length in enumerate(_PROBE_LENGTHS)]
        if self.can_pad:  # Short first documents are repeated, or no padding would be tried.
            lengths = [min(length, self._plan.context or length) for length in _PROBE_LENGTHS]
            tokens = [np.resize(ids, length) for ids, length in zip(tokens, lengths, strict=True)]
        # The second starts as the first does, so that they can share a prefix.
        shared, shortest = min(len(tokens[0]), len(tokens[1])) // 2, min(map(len, tokens))
        tokens[1] = np.concatenate([tokens[0][:shared], tokens[1][shared:][::-1]])

        def probe(ids: NDArray[Any]) -> Sample:
            sparse = np.arange(len(ids), dtype=np.int32)[::-3][::-1]
            positions = None if samples[0].positions is None else sparse
            return dataclasses.replace(
                samples[0],
                input=ids,
                special=np.zeros(len(ids), bool),
                positions=positions,
                probe_positions=sparse,
            )

        return [probe(ids) for ids in tokens], [probe(ids[:shortest]) for ids in tokens[::2]]

    def size(self, sample: Sample, captured_bytes: int) -> Size:
        kind = "long" if 0 < self._rotary_switch < sample.length else ""
        return Size(
            sample.length, captured_bytes, kind, self._prefix_key(sample) if self.shares_prefixes else None
        )

    def limits(self, tokens: int, row_bytes: int, device: torch.device) -> Limits:
        captured = batch_bytes(row_bytes)
        if self.unpadded:
            # A shared prefix's rows are gathered for each sequence, in memory that is sized by `tokens`.
            return Limits(tokens, min(captured, 4 * tokens * row_bytes), padding=None)
        if not self.can_pad:
            return super().limits(tokens, row_bytes, device)
        if device.type != "cuda":
            return Limits(tokens, captured)
        return Limits(tokens, captured, GPU_PADDING, self._rotary_switch or self._plan.context or tokens)

    def batch(self, samples: Sequence[Sample], limits: Limits | None = None) -> TokenBatch:
        for sample in samples:
            self._check_tokens(sample)
        longest = max(sample.length for sample in samples)
        if self.unpadded and (limits is None or limits.padding is None):
            layout = UnpaddedLayout(samples, share_prefixes=self.shares_prefixes, key=self._prefix_key)
            # Attention is faster on whole sequences of one length when each has a row.
            if layout.tokens.size != longest * len(samples):
                return TokenBatch(samples, layout, self.rows, self.hook_rows)
        length = limits.padded_length(longest) if limits else longest
        padded = PaddedLayout(samples, length, masked=self.masks_padding)
        return TokenBatch(samples, padded, self.rows, self.hook_rows)

    def _check_tokens(self, sample: Sample) -> None:
        """On a GPU, either mistake would end in a device-side assert that names nothing."""
        vocabulary, context = self._plan.vocab_size, self._plan.context
        if vocabulary is not None and sample.input.max() >= vocabulary:
            position = int(sample.input.argmax())
            raise DistcapError(
                f"{sample.origin(position)}: token id {sample.input[position]} is beyond the {vocabulary:,} "
                f"that {self._name} knows. Use the model's own tokenizer."
            )
        if context is not None and len(sample.input) > context:
            raise DistcapError(
                f"{sample.origin()}: {len(sample.input):,} tokens are more than the {context:,} that "
                f"{self._name} takes. Lower tokens.length."
            )
