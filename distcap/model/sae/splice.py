"""Replaces one site's rows by a module's reconstruction of them, for as long as a pass lasts."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import NoReturn

import torch
from torch import Tensor, nn

from distcap.errors import DistcapError
from distcap.format.plan.model_plan import Pinned
from distcap.job.keys.model import SpliceKeys
from distcap.job.schema import Job
from distcap.job.secrets import one_line
from distcap.model.loading.loader import call_loader, weights_digest
from distcap.model.loading.pinning import pinned_files
from distcap.model.loading.traced_model import TracedModel, model_keys, sites_named
from distcap.model.sae.autoencoder import Autoencoder
from distcap.model.sae.files import pin_sae
from distcap.model.sae.formats import SPLICE_KEY, read_autoencoder
from distcap.model.sites.choosing import Hook
from distcap.model.sites.points import Point, attach, output_tensors
from distcap.model.sites.structure import HEAD_SITES
from distcap.model.tolerance import TOLERANCES, row_errors

_LOADER = "model.splice.loader"
_PROBE_ROWS = 9


def _keys(job: Job) -> SpliceKeys:
    keys = model_keys(job).splice
    assert keys is not None
    return keys


def pin_splice(job: Job) -> Pinned:
    keys = _keys(job)
    if keys.loader is None:
        return pin_sae(keys.sae or "", keys.revision, job.run.retry_seconds)
    module = call_loader(_LOADER, keys.loader, keys.kwargs, job.seed)
    return Pinned(name=keys.loader, revision=None, files=weights_digest(module))


class _StandIn(nn.Module):
    def forward(self, rows: Tensor) -> Tensor:
        return rows.lerp(rows.roll(1, dims=-1), 0.25)


class _Zeros(nn.Module):
    def forward(self, rows: Tensor) -> Tensor:
        return torch.zeros_like(rows)


class Splice:
    """It leaves nothing on the model between passes. On the meta device it only checks, without weights."""

    def __init__(self, job: Job, traced: TracedModel, device: torch.device) -> None:
        self._keys, self._traced = _keys(job), traced
        self.site, self.point = self._find_site()
        self.replaces_special = self._keys.special
        assert traced.structure is not None and traced.plan.splice is not None
        self._width = traced.structure.width(self.point) or _refuse_site(f"{self.site} has no rows")
        self.module = (
            self._from_loader(job) if self._keys.loader else self._from_files(job, device.type == "meta")
        )
        # A loader's module has its weights by now, and only running it shows what it takes.
        self._device = torch.device("cpu") if self._keys.loader and device.type == "meta" else device
        self.module.to(self._device).requires_grad_(False)
        weights = [t for t in self.module.state_dict().values() if isinstance(t, Tensor)]
        self._dtype = next((weight.dtype for weight in weights if weight.is_floating_point()), None)
        self.nbytes = sum(weight.nbytes for weight in weights)
        if self._keys.loader:
            self._probe()

    def require_effect_on(self, hooks: Mapping[str, Hook]) -> None:
        assert self._traced.structure is not None
        step_of = self._traced.structure.trace.step_of
        if all(step_of(hook.point) < step_of(self.point) for hook in hooks.values()):
            raise DistcapError(
                f"model.splice: every hook comes before {self.site}, so the splice would change nothing. "
                "Add a later hook, such as kl, or remove the splice."
            )

    def warn_of_other_rows(self) -> None:
        if isinstance(self.module, Autoencoder):
            self.module.warn_of_other_rows(str(self._keys.sae), self.site)

    def ablated(self) -> "Splice":
        """One that puts zeros in place of the same rows. A copy, since other passes may be under way."""
        zeroing = copy.copy(self)
        zeroing.module = _Zeros()
        return zeroing

    @contextmanager
    def smoothed(self) -> Iterator[None]:
        """With a stand-in for the SAE, for comparing two ways of running the model.

        Rounding can change which latents an SAE keeps, and that would pass for a wrong kernel.
        """
        sae, self.module = self.module, _StandIn()
        try:
            yield
        finally:
            self.module = sae

    def applied(
        self, model: nn.Module, chosen: Callable[[torch.device], Tensor]
    ) -> AbstractContextManager[object]:
        """Meanwhile the model goes on with the chosen rows' reconstruction, and a hook there sees that."""

        def replace(tensor: Tensor) -> Tensor | None:
            flat, index = tensor.reshape(-1, self._width), chosen(tensor.device)
            if not len(index):
                return None
            rows = self.reconstruct(flat.index_select(0, index)).to(flat)
            return flat.index_copy(0, index, rows).reshape(tensor.shape)

        return attach(model, self.point, replace, first=True)

    def reconstruct(self, rows: Tensor) -> Tensor:
        # Some libraries' SAEs return their losses too, after the reconstruction.
        given = output_tensors(self.module(rows.to(self._device, self._dtype)))
        if not given or given[0].shape != rows.shape:
            raise DistcapError(
                f"{_LOADER}: for rows of shape {list(rows.shape)} from {self.site}, its module returned "
                f"{list(given[0].shape) if given else 'no tensor'}. It must return the same shape."
            )
        return given[0]

    def _find_site(self) -> tuple[str, Point]:
        hooks = sites_named("model.splice.site", self._keys.site, self._traced)
        name, hook = next(iter(hooks.items()))
        if len(hooks) > 1:
            _refuse_site(f"{self._keys.site!r} names {len(hooks)} layers")
        if hook.site in (*HEAD_SITES, "router"):
            _refuse_site(f"{name} can be captured, but not replaced")
        return name, hook.point

    def _from_files(self, job: Job, shapes_only: bool) -> nn.Module:
        assert self._traced.plan.splice is not None
        files = pinned_files(self._traced.plan.splice, job.run.retry_seconds, SPLICE_KEY)
        sae = read_autoencoder(files, shapes_only=shapes_only)
        if sae.width != self._width:
            raise DistcapError(
                f"model.splice: {self._keys.sae} takes rows that are {sae.width:,} wide, but {self.site} of "
                f"{self._traced.name} is {self._width:,} wide. Check the site and the model."
            )
        return sae

    def _from_loader(self, job: Job) -> nn.Module:
        assert self._traced.plan.splice is not None
        module = call_loader(_LOADER, self._keys.loader or "", self._keys.kwargs, job.seed)
        if weights_digest(module) != self._traced.plan.splice.files:
            raise DistcapError(
                f"{_LOADER}: the weights from {self._keys.loader} are not those that the job was planned "
                "with. Put them back, or choose a new output."
            )
        return module

    @torch.no_grad()
    def _probe(self) -> None:
        rows = torch.randn(_PROBE_ROWS, self._width, generator=torch.Generator().manual_seed(0))
        try:
            together = self.reconstruct(rows.clone())
            alone = torch.cat([self.reconstruct(row[None]) for row in rows])
        except DistcapError:
            raise
        except Exception as error:
            raise DistcapError(
                f"{_LOADER}: its module failed on rows from {self.site}, which are {self._width:,} wide "
                f"({one_line(error)}). Check the site, and the model that it is for."
            ) from error
        if row_errors(together - alone, alone).median() > TOLERANCES["float16"].median:
            raise DistcapError(
                f"{_LOADER}: its module gives a row another result alone than among others, so the output "
                "would depend on the batches. Return a form without batch-wide TopK or noise."
            )


def _refuse_site(problem: str) -> NoReturn:
    raise DistcapError(f"model.splice.site: {problem}. Name one activation, such as resid_post.6.")
