"""Changes the rows of sites as `model.edits` says, for as long as a pass lasts."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from distcap.errors import DistcapError
from distcap.format.row_selection import RowSelection
from distcap.job.keys.model import EditKeys
from distcap.job.schema import Job
from distcap.model.edits.vectors import EDITS_KEY, load_vector
from distcap.model.loading.traced_model import TracedModel, model_keys, sites_named
from distcap.model.sites.choosing import Hook
from distcap.model.sites.points import Point, attach
from distcap.model.sites.structure import HEAD_SITES

Change = Callable[[Tensor], Tensor]
"""From `[n, width]` to new rows of that shape."""
Where = Callable[[torch.device], Tensor]
"""bool `[n]` on a device: which of a pass's rows an edit changes."""


class Edit(NamedTuple):
    selection: RowSelection
    change: Change
    widths: dict[Point, int]
    """Of the places where it applies."""


class Edits:
    """It leaves nothing on the model between passes, and needs no weights."""

    def __init__(self, job: Job, traced: TracedModel, hooks: Mapping[str, Hook]) -> None:
        self._traced = traced
        stops = None if job.generation else [hook.point for hook in hooks.values()]
        self.each = [self._edit(keys, stops) for keys in model_keys(job).edits]

    @property
    def points(self) -> list[Point]:
        return [point for edit in self.each for point in edit.widths]

    @contextmanager
    def applied(self, model: nn.Module, places: Sequence[Where | None]) -> Iterator[None]:
        """With each edit's rows, or None for all. A hook at an edit's site sees the result."""
        with ExitStack() as hooks:
            # Each goes ahead of those that are there, so the last is attached first.
            for edit, where in reversed(list(zip(self.each, places, strict=True))):
                for point, width in edit.widths.items():
                    visit = partial(_changed, edit.change, where, width)
                    hooks.enter_context(attach(model, point, visit, first=True))
            yield

    def _edit(self, keys: EditKeys, hooks: Sequence[Point] | None) -> Edit:
        """Without `hooks` the pass goes through the whole model. Otherwise it ends at the last of them."""
        sites, structure = sites_named(EDITS_KEY, keys.site, self._traced), self._traced.structure
        assert structure is not None
        vector = None if keys.vector is None else load_vector(self._traced.plan.vectors[keys.vector])
        step_of, widths = structure.trace.step_of, {}
        for name, site in sites.items():
            width = None if site.site in (*HEAD_SITES, "router") else structure.width(site.point)
            if width is None:
                remedy = "Name an activation, such as resid_post.6."
                raise DistcapError(f"{name} can be captured, but not edited", key=EDITS_KEY, remedy=remedy)
            if vector is not None and len(vector) != width:
                raise DistcapError(
                    f"{keys.vector} is {len(vector):,} wide, but {name} of {self._traced.name} is "
                    f"{width:,} wide",
                    key=EDITS_KEY,
                    remedy="Check the site, and the model that the vector came from.",
                )
            if hooks is None or step_of(site.point) <= max(map(step_of, hooks)):
                widths[site.point] = width
        if not widths:
            raise DistcapError(
                f"every hook comes before {keys.site}, so the edit would change nothing",
                key=EDITS_KEY,
                remedy="Add a later hook, such as kl, or remove the edit.",
            )
        return Edit(RowSelection(keys.positions), _change(keys, vector), widths)


def _change(keys: EditKeys, vector: Tensor | None) -> Change:
    """In float32, so that a row is rounded once."""
    if vector is None:
        return torch.zeros_like
    if keys.add is not None:
        return partial(_added, cache((vector * keys.scale).to))
    if not vector.any():
        problem = f"{keys.vector} is all zeros, so it has no direction to project out"
        raise DistcapError(problem, key=EDITS_KEY, remedy="Check how it was made.")
    return partial(_projected_out, cache((vector.double() / vector.double().norm()).float().to))


def _added(vector: Callable[[torch.device], Tensor], rows: Tensor) -> Tensor:
    return rows + vector(rows.device)


def _projected_out(unit: Callable[[torch.device], Tensor], rows: Tensor) -> Tensor:
    wide, direction = rows.float(), unit(rows.device)
    return torch.addr(wide, wide @ direction, direction, alpha=-1)


def _changed(change: Change, where: Where | None, width: int, tensor: Tensor) -> Tensor:
    rows = tensor.reshape(-1, width)
    new = change(rows).to(rows.dtype)
    if where is not None:
        new = torch.where(where(rows.device)[:, None], new, rows)
    return new.reshape(tensor.shape)
