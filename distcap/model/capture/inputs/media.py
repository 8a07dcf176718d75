"""Images and sound as input: a processor's output, with each hook's rows laid out by its geometry.

Nothing is padded to fill a batch. A norm over time, as in wav2vec2, would see the padding under any mask.
"""

import dataclasses
import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from distcap.errors import DistcapError
from distcap.format.job_rows import JobRows
from distcap.format.plan.data_plan import MediaPlan
from distcap.format.plan.geometry import Geometry
from distcap.format.plan.hooks import HookRecord
from distcap.format.plan.selections import chosen_in, seconds_of
from distcap.format.row_selection import RowSelection
from distcap.format.shard.sample import Sample
from distcap.job.schema import Job
from distcap.model.capture.batching import Limits, Size
from distcap.model.capture.inputs.adapter import InputAdapter
from distcap.model.capture.inputs.chosen import ChosenRows, PositionedBatch
from distcap.model.capture.inputs.layout import OnDevices, upload
from distcap.model.edits.editing import Edits
from distcap.model.loading.meta_model import DTYPES
from distcap.model.loading.traced_model import TracedModel, model_keys
from distcap.model.sae.splice import Splice
from distcap.model.sites.choosing import Hook, refuse
from distcap.model.sites.geometry import Axes, Sound, axes_at, geometry_at
from distcap.model.sites.modalities import MEDIA_INPUT
from distcap.model.sites.trace import Trace

_log = logging.getLogger(__name__)

_PROBE_SECONDS = 1


class Choice(NamedTuple):
    """Hooks with the same one have the same rows."""

    geometry: Geometry
    rows: RowSelection
    moves_channels: bool = False
    """They come first in the model's tensor, and the hook does not say so."""

    def positions(self, sample: Sample) -> NDArray[np.int32]:
        return chosen_in(self.geometry, self.rows, sample)


class MediaBatch(PositionedBatch):
    def __init__(
        self,
        samples: Sequence[Sample],
        dtype: torch.dtype,
        choice: Choice,
        hooks: Mapping[str, Choice],
        at_sites: Callable[[], Geometry],
    ) -> None:
        """`at_sites` gives the positions that an edit or a splice meets."""
        self._at_sites = at_sites
        self.samples, self._dtype, self._choice, self._hooks = samples, dtype, choice, hooks
        self._views: dict[Choice, MediaBatch] = {}
        special = [choice.geometry.special_at(seconds_of(sample)) for sample in samples]
        self._length, self.pool = len(special[0]), choice.rows.pool
        cells = np.arange(len(samples) * self._length).reshape(len(samples), -1)
        positions = [choice.positions(sample) for sample in samples]
        self._chosen = ChosenRows(list(cells), positions, special, self.pool, cells.size)
        self.groups = self._chosen.groups

    def for_hook(self, name: str) -> "MediaBatch":
        choice = self._hooks.get(name, self._choice)
        if choice == self._choice:
            return self
        if choice not in self._views:
            self._views[choice] = MediaBatch(self.samples, self._dtype, choice, {}, self._at_sites)
        return self._views[choice]

    @cached_property
    def stored_cells(self) -> OnDevices:
        """Those that any hook takes, each once. For hooks that are all sites."""
        views = dict.fromkeys(map(self.for_hook, self._hooks))
        return OnDevices(np.unique(np.concatenate([view._chosen.cells.host for view in views])))

    def inputs(self, device: torch.device) -> dict[str, Tensor]:
        batch = torch.from_numpy(np.stack([sample.input for sample in self.samples]))
        return {MEDIA_INPUT: upload(batch.to(self._dtype), device)}

    def edited(self, model: nn.Module, edits: Edits) -> AbstractContextManager[object]:
        places = [
            None if edit.selection.is_every_token else OnDevices(self._flags(edit.selection)).on
            for edit in edits.each
        ]
        return edits.applied(model, places)

    def spliced(self, model: nn.Module, splice: Splice) -> AbstractContextManager[object]:
        flags = self._flags(RowSelection("all" if splice.replaces_special else "content"))
        return splice.applied(model, OnDevices(np.flatnonzero(flags)).on)

    def _flags(self, rows: RowSelection) -> NDArray[np.bool_]:
        """For each of a site's rows, whether it is chosen."""
        choice = Choice(self._at_sites(), rows)
        length = len(choice.geometry.special_at(seconds_of(self.samples[0])))
        return np.concatenate([np.isin(np.arange(length), choice.positions(s)) for s in self.samples])

    def _flat(self, name: str, tensor: Tensor, width: int) -> Tensor:
        count = len(self.samples)
        if len(tensor) != count or tensor.numel() != count * self._length * width:
            raise DistcapError(
                f"{name!r} has shape {list(tensor.shape)} for {count} from {self.samples[0].origin()}, "
                f"where each should have {self._length} positions of width {width}",
                key="capture.hooks",
                remedy="Hook another module.",
            )
        return (tensor.movedim(1, -1) if self._choice.moves_channels else tensor).reshape(-1, width)


class MediaAdapter(InputAdapter):
    def __init__(self, job: Job, traced: TracedModel) -> None:
        super().__init__(job, traced)
        assert traced.structure is not None
        self._trace, self._takes = traced.structure.trace, traced.plan.takes
        self._blocks = traced.structure.blocks
        self._choices: dict[str, Choice] = {}
        self._warned: set[str] = set()
        if job.capture.mask is not None:
            problem = f"a mask has a flag for each token, and {traced.name} takes {self._takes}"
            raise DistcapError(problem, key="capture.mask", remedy="Give a hook its own positions.")
        for rows in JobRows.of(job).every:
            if rows.mark is not None:
                remedy = "Use all, content, first, last, an index or a slice."
                raise DistcapError(f"{rows} needs text", key="capture.positions", remedy=remedy)
        for rows in JobRows.of(job).edited if self._takes == "images" and self._trace.rows else ():
            if not len(rows.among(np.zeros(self._trace.rows[1], np.bool_))):
                problem = f"{rows} finds nothing among an image's {self._trace.rows[1]:,} positions"
                raise DistcapError(problem, key="model.edits", remedy="Choose some that it has.")
        weight = next(weight for weight in traced.module.parameters() if weight.is_floating_point())
        self._dtype = DTYPES[traced.plan.dtype] if model_keys(job).loader is None else weight.dtype

    def trace(self, traced: TracedModel, example: Sample) -> Trace:
        return self._trace

    def _axes(self, name: str, hook: Hook) -> Axes:
        axes = axes_at(hook.point, self._trace)
        if isinstance(axes, str):
            shape = list(self._trace.view_at(hook.point).shape)
            refuse(f"{name!r} has shape {shape} for a batch of 2, and {axes}. Hook another module.")
        return axes

    def hook_shape(self, name: str, hook: Hook, trace: Trace) -> tuple[None, int]:
        return None, self._axes(name, hook).width

    def geometry(self, name: str, hook: Hook, media: MediaPlan | None) -> Geometry:
        sound = Sound(media.rate, media.window) if media and self._takes == "audio" else None
        geometry = geometry_at(hook.point, self._axes(name, hook), self._trace, sound)
        if isinstance(geometry, str):
            refuse(f"{name!r} cannot be stored: {geometry}. Hook another module.")
        if geometry.length is not None and not len(hook.rows.among(geometry.special_at(None))):
            problem = f"{hook.rows} finds nothing among the {geometry.length:,} positions of {name!r}"
            raise DistcapError(problem, key="capture.positions", remedy="Choose some that it has.")
        if geometry.length == 1:
            return geometry
        is_placed = geometry.grid is not None or geometry.frames is not None
        if hook.rows.positions == "content" and not is_placed:
            self._warn("content", f"{self._name} has a layout of its own, so content is every position", name)
        if hook.rows.positions == "first" and is_placed and not geometry.special:
            corner = "the top left corner" if geometry.grid else "the clip's first frame"
            self._warn("first", f"{self._name} has no class token, so first is {corner}", name)
        return geometry

    def _warn(self, positions: str, problem: str, hook: str) -> None:
        if positions not in self._warned:
            self._warned.add(positions)
            _log.warning("capture.positions: %s, as in %r.", problem, hook)

    def bind(self, hooks: Mapping[str, Hook], records: Mapping[str, HookRecord]) -> None:
        super().bind(hooks, records)
        for name, hook in hooks.items():
            geometry = records[name].geometry
            assert geometry is not None
            moves = geometry.channels_first and not hook.point.channels_first
            self._choices[name] = Choice(geometry, hook.rows, moves)

    @property
    def _first(self) -> Choice:
        return next(iter(self._choices.values()))

    @cached_property
    def _at_sites(self) -> Geometry:
        known = (choice.geometry for choice in self._choices.values())
        sounds = (Sound(g.frames.rate, g.length and g.length * g.frames.stride) for g in known if g.frames)
        sound, entry = next(sounds, None), self._blocks[0].entry
        axes = axes_at(entry, self._trace)
        found = axes if isinstance(axes, str) else geometry_at(entry, axes, self._trace, sound)
        if isinstance(found, str) or (self._takes == "audio" and sound is None):
            refuse(
                "an edit or a splice needs to know a clip's frames, and no hook has any. Add one at a site."
            )
        return found

    def probes(self, samples: Sequence[Sample]) -> tuple[list[Sample], list[Sample]]:
        first = self._shortened(samples[0])
        pair = [first, dataclasses.replace(first, input=first.input[..., ::-1] / 2)]
        return pair, pair

    def _shortened(self, sample: Sample) -> Sample:
        """The start of a long waveform, if every hook finds a row there."""
        seconds = seconds_of(sample) or 0
        if sample.input.ndim > 1 or seconds <= _PROBE_SECONDS:
            return sample
        doc = sample.json["docs"][0].copy()
        doc["seconds"] = _PROBE_SECONDS
        start = sample.input[: round(len(sample.input) / seconds) * _PROBE_SECONDS]
        short = dataclasses.replace(sample, input=start, json={"docs": [doc]})
        return short if all(len(choice.positions(short)) for choice in self._choices.values()) else sample

    def size(self, sample: Sample, captured_bytes: int) -> Size:
        # A clip that its processor pads costs as much as a full one.
        computed = self._trace.rows[1] if self._trace.rows and sample.input.ndim > 1 else sample.length
        return Size(computed, captured_bytes, str(sample.input.shape))

    def batch(self, samples: Sequence[Sample], limits: Limits | None = None) -> MediaBatch:
        planned, given = self._first.geometry.input, samples[0].input.shape
        if planned not in (None, given):
            raise DistcapError(
                f"its processor makes {list(given)} of {samples[0].origin()}, and {list(planned or ())} "
                "of the first sample, but a position must mean the same place in each",
                key="model.name",
                remedy="Save the model to a folder with a processor that resizes or crops to one size.",
            )
        return MediaBatch(samples, self._dtype, self._first, self._choices, lambda: self._at_sites)
