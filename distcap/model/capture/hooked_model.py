"""A loaded model with a job's hooks on it: a batch goes in, and each hook's rows come out."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import TypeVar

import torch
from torch import Tensor

from distcap.errors import DistcapError
from distcap.format.plan.hooks import HookRecord, input_shape
from distcap.format.plan.model_plan import ModelPlan
from distcap.format.shard.sample import Sample
from distcap.job.schema import Job
from distcap.model.capture.batching import Limits
from distcap.model.capture.inputs.adapter import HookRows, InputAdapter, InputBatch
from distcap.model.capture.inputs.arrays import ArrayAdapter
from distcap.model.capture.inputs.layout import Layout
from distcap.model.capture.inputs.media import MediaAdapter
from distcap.model.capture.inputs.tokens import TokenAdapter, TokenBatch
from distcap.model.capture.latents import LatentHooks
from distcap.model.capture.predictions import COMPARED_SITES, comparisons, likeliest, losses, predicting_rows
from distcap.model.edits.editing import Edits
from distcap.model.layerwise.blocks import Step, StreamedBlocks
from distcap.model.layerwise.rule import layerwise_budget
from distcap.model.loading.devices import Placement
from distcap.model.loading.traced_model import TracedModel, model_keys, trace_model
from distcap.model.loading.weights import input_device, load_model
from distcap.model.sae.encoders import load_encoders
from distcap.model.sae.splice import Splice
from distcap.model.sites.choosing import Hook, choose_hooks
from distcap.model.sites.forward import run_to_hooks
from distcap.model.sites.points import Point
from distcap.model.sites.structure import HEAD_SITES, SPLICE_SITES

T = TypeVar("T")


def input_adapter(job: Job, traced: TracedModel) -> InputAdapter:
    if traced.takes_media:
        return MediaAdapter(job, traced)
    return (ArrayAdapter if traced.structure is None else TokenAdapter)(job, traced)


def runs_head(job: Job, hooks: Mapping[str, Hook]) -> bool:
    return job.generation is not None or any(hook.site in HEAD_SITES for hook in hooks.values())


def unneeded_modules(job: Job, traced: TracedModel, hooks: Mapping[str, Hook]) -> list[str]:
    if traced.structure is None or model_keys(job).loader is not None:
        return []
    return traced.structure.unneeded((hook.point for hook in hooks.values()), with_head=runs_head(job, hooks))


class HookedModel:
    def __init__(
        self, job: Job, plan: ModelPlan, records: Mapping[str, HookRecord], placement: Placement
    ) -> None:
        traced = trace_model(job, plan, input_shape(records))
        self.job, self.plan, self.records = job, plan, records
        self.name, self.structure = traced.name, traced.structure
        self.hooks = choose_hooks(job.capture, traced.module, self.structure, self.name)
        planned = {name: (record.module, record.side) for name, record in records.items()}
        for name, hook in self.hooks.items():
            # Where a model rescales between blocks, a plan may have the block's own output. It goes on so.
            if self.structure and hook.site == "resid_post" and hook.layer is not None:
                path = self.structure.blocks[hook.layer].path
                if hook.point.module != path and planned.get(name) == (path, "output"):
                    self.hooks[name] = hook._replace(point=Point(path, "output"))
        if planned != {name: (hook.point.module, hook.point.side) for name, hook in self.hooks.items()}:
            raise DistcapError(
                f"capture.hooks: the modules of {self.name} are not those that the job was planned with. "
                "Use the same version of transformers on every rank, or choose a new output."
            )
        self.splice = None if plan.splice is None else Splice(job, traced, placement.device)
        self.edits = Edits(job, traced, self.hooks) if model_keys(job).edits else None
        self.latents = LatentHooks(load_encoders(job, plan, placement.device), records)
        self.sae_bytes = self.latents.nbytes + (self.splice.nbytes if self.splice else 0)
        unneeded = unneeded_modules(job, traced, self.hooks)
        budget = layerwise_budget(job, traced, unneeded, placement, self.sae_bytes)
        self.streamed = None if budget is None else StreamedBlocks(job, traced, unneeded, budget)
        self.model = self.streamed.model if self.streamed else load_model(job, traced, placement, unneeded)
        self.device = input_device(self.model, placement)
        self.points = {name: hook.point for name, hook in self.hooks.items()}
        self.adapter = input_adapter(job, traced)
        self.adapter.bind(self.hooks, records)
        self.batch_tokens = 1
        self.batch: InputBatch | None = None
        """That of the pass under way."""
        self.attending: Callable[[Layout], AbstractContextManager[None]] | None = None
        """Set by the optimisation that replaces the model's attention."""

    @property
    def chooses(self) -> bool:
        """Whether rounding can change which experts or SAE latents a token gets, and so move its row far."""
        blocks = self.structure.blocks if self.structure else []
        return self.splice is not None or any(isinstance(block.sites["router"], Point) for block in blocks)

    @property
    def passes(self) -> int:
        """For each batch: as the job has the model, untouched, and with zeros in the splice's place."""
        sites = {hook.site for hook in self.hooks.values()}
        return bool(sites - {"ablated_loss"}) + bool(sites & {"base_loss", "kl"}) + ("ablated_loss" in sites)

    def together(self, runs: Sequence[Callable[[], T]], step: Step = lambda _: None) -> list[T]:
        """The results of functions that each make their own passes. Streamed blocks load once for all."""
        if self.streamed is None or self.streamed.is_sweeping:
            return [run() for run in runs]
        return self.streamed.sweep(runs, [(self, "batch")], step)

    def close(self) -> None:
        if self.streamed is not None:
            self.streamed.close()

    @torch.inference_mode()
    def run(self, batch: InputBatch, take: Callable[[str, HookRows], None]) -> None:
        """One pass. `take` gets each hook's rows as soon as there are any, and must copy what it keeps."""
        hidden: dict[str, Tensor] = {}

        def visit(name: str, tensor: Tensor) -> None:
            if self.hooks[name].site in HEAD_SITES:
                hidden[name] = tensor
            elif self.hooks[name].sae:
                take(name, self.latents.rows(name, tensor, batch.for_hook(name)))
            else:
                take(name, batch.for_hook(name).rows(name, tensor, self.records[name].width))

        ablated = {name: at for name, at in self.points.items() if self.hooks[name].site == "ablated_loss"}
        if points := {name: at for name, at in self.points.items() if name not in ablated}:
            self.forward(batch, points, visit, self.splice, self.edits)
        if ablated:
            assert self.splice is not None
            self.forward(batch, ablated, visit, self.splice.ablated(), self.edits)
        if hidden:
            assert isinstance(batch, TokenBatch)
            compared = self._compare(hidden, batch)
            for name, tensor in hidden.items():
                take(name, compared.get(name) or self._predict(name, tensor, batch.for_hook(name)))

    def forward(
        self,
        batch: InputBatch,
        points: Mapping[str, Point],
        visit: Callable[[str, Tensor], None],
        splice: Splice | None = None,
        edits: Edits | None = None,
    ) -> None:
        inputs = batch.inputs(self.device)
        with ExitStack() as stack:
            self.batch = batch
            stack.callback(setattr, self, "batch", None)
            if edits is not None:
                stack.enter_context(batch.edited(self.model, edits))
            if isinstance(batch, TokenBatch) and self.attending is not None:
                stack.enter_context(self.attending(batch.layout))
            if splice is not None:  # Ahead of the edits, or an SAE would undo those at its site.
                stack.enter_context(batch.spliced(self.model, splice))
            run_to_hooks(self.model, inputs, points, visit)

    def _compare(self, hidden: Mapping[str, Tensor], batch: TokenBatch) -> dict[str, HookRows]:
        """If a hook calls for a second pass, of the untouched model: the rows of all that compare the two."""
        sites = {name: site for name in hidden if (site := self.hooks[name].site) in COMPARED_SITES}
        name = next((name for name, site in sites.items() if site in SPLICE_SITES), None)
        if name is None:
            return {}
        assert self.structure is not None and self.structure.head is not None
        untouched: dict[str, Tensor] = {}
        self.forward(batch, {name: self.points[name]}, untouched.__setitem__)
        found: dict[str, HookRows] = {}
        for view in dict.fromkeys(map(batch.for_hook, sites)):
            names = [each for each in sites if batch.for_hook(each) is view]
            base, spliced = (predicting_rows(name, seen[name], view) for seen in (untouched, hidden))
            pieces = comparisons(self.model, self.structure.head, base, spliced, view)
            rows = view.from_distinct(torch.cat(list(pieces)), skip_first=self.records[names[0]].skips_first)
            columns = rows.values.split(1, dim=1)
            found |= {each: HookRows(columns[COMPARED_SITES.index(sites[each])]) for each in names}
        return found

    def _predict(self, name: str, hidden: Tensor, batch: TokenBatch) -> HookRows:
        assert self.structure is not None and self.structure.head is not None
        head, flat = self.structure.head, batch.flat(name, hidden)
        if self.hooks[name].site != "logits":
            scores = losses(self.model, head, flat, batch)
            return batch.from_distinct(scores, skip_first=self.records[name].skips_first)
        distinct = flat.index_select(0, batch.distinct.on(flat.device))
        top = likeliest(self.model, head, distinct, self.records[name].layout[0].columns)
        values, ids = (batch.from_distinct(part).values for part in top)
        return HookRows(values, ids=ids)

    def float_rows(self, samples: Sequence[Sample], limits: Limits | None = None) -> dict[str, HookRows]:
        """One batch's rows before any encoding, as float32 on the host."""
        found: dict[str, HookRows] = {}

        def keep(name: str, rows: HookRows) -> None:
            ids = None if rows.ids is None else rows.ids.cpu()
            found[name] = HookRows(rows.values.to("cpu", torch.float32, copy=True), ids=ids)

        self.run(self.adapter.batch(samples, limits), keep)
        return found
