"""What each kind of input provides: from samples to the model's keyword inputs, and from tensors to rows."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

import torch
from torch import Tensor, nn

from distcap.format.plan.data_plan import MediaPlan
from distcap.format.plan.geometry import Geometry
from distcap.format.plan.hooks import HookRecord
from distcap.format.row_selection import Reduction, RowSelection
from distcap.format.shard.sample import Sample
from distcap.format.shard.statistics import Group
from distcap.job.schema import Job
from distcap.model.capture.batching import Limits, Size, batch_bytes
from distcap.model.capture.inputs.layout import OnDevices
from distcap.model.edits.editing import Edits
from distcap.model.loading.traced_model import TracedModel
from distcap.model.sae.splice import Splice
from distcap.model.sites.choosing import Hook
from distcap.model.sites.trace import Trace


class HookRows(NamedTuple):
    """One hook's rows for a batch. They are gathered late, so that they are copied only once."""

    source: Tensor
    """`[n, width]`, or `[n, k]` beside `ids`. It may be the model's own memory, which it can overwrite."""
    chosen: Tensor | None = None
    """Which of those are the rows. None for all."""
    ids: Tensor | None = None
    """For `logits` and an SAE's latents."""
    active: Tensor | None = None
    """For latents: how many each row has, stored or not."""

    @property
    def length(self) -> int:
        return len(self.source if self.chosen is None else self.chosen)

    @property
    def values(self) -> Tensor:
        return self.source if self.chosen is None else self.source.index_select(0, self.chosen)

    def copy_to(self, out: Tensor) -> None:
        if self.chosen is not None and out.dtype == self.source.dtype:
            torch.index_select(self.source, 0, self.chosen, out=out)
        else:
            out.copy_(self.values)


class InputBatch(ABC):
    """One batch's input, and which of its positions become rows. Worked out on the host, before the pass."""

    samples: Sequence[Sample]
    padding = 0
    """Computed positions that are padding."""
    groups: dict[Group, OnDevices | None]
    """The rows of each group that has any. None stands for all of them."""
    pool: Reduction | None

    def for_hook(self, name: str) -> "InputBatch":
        """The same input, with the rows that this hook takes. Hooks with the same rows get one object."""
        return self

    def edited(self, model: nn.Module, edits: Edits) -> AbstractContextManager[object]:
        """Meanwhile the edits are on the model. Arrays have no sites, and so no edits or splice."""
        raise NotImplementedError

    def spliced(self, model: nn.Module, splice: Splice) -> AbstractContextManager[object]:
        raise NotImplementedError

    @abstractmethod
    def inputs(self, device: torch.device) -> dict[str, Tensor]: ...

    @abstractmethod
    def rows(self, name: str, tensor: Tensor, width: int) -> HookRows: ...

    @abstractmethod
    def before_pooling(self, name: str, tensor: Tensor, width: int) -> tuple[Tensor, list[int]]:
        """The rows of the chosen positions, and how many each sample has."""

    @abstractmethod
    def counts(self, rows: int) -> list[int]:
        """How a hook's rows divide among the samples."""


class InputAdapter(ABC):
    can_pad = False

    def __init__(self, job: Job, traced: TracedModel) -> None:
        self.rows = RowSelection(job.capture.positions, job.capture.pool)
        self.hook_rows: dict[str, RowSelection] = {}
        """Each hook's selection, once the hooks are chosen."""
        self._name, self._plan = traced.name, traced.plan

    @abstractmethod
    def trace(self, traced: TracedModel, example: Sample) -> Trace:
        """For planning: a pass over a batch of this kind, without weights."""

    @abstractmethod
    def hook_shape(self, name: str, hook: Hook, trace: Trace) -> tuple[int | None, int]:
        """Rows a sample, unless they follow from `rows`, and their width."""

    def geometry(self, name: str, hook: Hook, media: MediaPlan | None) -> Geometry | None:
        """For planning: where the hook's positions lie in an image or a clip."""
        return None

    def bind(self, hooks: Mapping[str, Hook], records: Mapping[str, HookRecord]) -> None:
        """Before any batch."""
        self.hook_rows = {name: hook.rows for name, hook in hooks.items()}

    @abstractmethod
    def probes(self, samples: Sequence[Sample]) -> tuple[list[Sample], list[Sample]]:
        """For the trial: a few small samples of mixed size, and a few that need no padding."""

    @abstractmethod
    def size(self, sample: Sample, captured_bytes: int) -> Size: ...

    def limits(self, tokens: int, row_bytes: int, device: torch.device) -> Limits:
        return Limits(tokens, batch_bytes(row_bytes), padding=0)

    @abstractmethod
    def batch(self, samples: Sequence[Sample], limits: Limits | None = None) -> InputBatch: ...
