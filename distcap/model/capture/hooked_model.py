"""A loaded model with a job's hooks on it: a batch goes in, and each hook's rows come out."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack

import torch
from torch import Tensor

from distcap.errors import DistcapError
from distcap.format.plan.hooks import HookRecord
from distcap.format.plan.model_plan import ModelPlan
from distcap.format.shard.sample import Sample
from distcap.job.schema import Job
from distcap.model.capture.inputs.adapter import ArraySelection, HookRows, Selection, TokenSelection
from distcap.model.capture.inputs.layout import Layout, PaddedLayout, UnpaddedLayout
from distcap.model.capture.predictions import likeliest, losses
from distcap.model.loading.devices import Placement
from distcap.model.loading.meta_model import DTYPES
from distcap.model.loading.traced_model import TracedModel, model_keys, trace_model
from distcap.model.loading.weights import input_device, load_model
from distcap.model.sae.comparison import COMPARED, comparisons, predicting_rows
from distcap.model.sae.splice import Splice
from distcap.model.sites.choosing import Hook, choose_hooks
from distcap.model.sites.forward import run_to_hooks, takes_mask
from distcap.model.sites.points import Point
from distcap.model.sites.structure import HEAD_SITES, SPLICE_SITES


def array_dtype(job: Job, plan: ModelPlan) -> torch.dtype | None:
    """Arrays go to a loader's module as stored, unless the job has cast that module."""
    keys = model_keys(job)
    return None if keys.loader is not None and keys.dtype == "auto" else DTYPES[plan.dtype]


def unneeded_modules(job: Job, traced: TracedModel, hooks: Mapping[str, Hook]) -> list[str]:
    if traced.structure is None or model_keys(job).loader is not None:
        return []
    predicts = any(hook.site in HEAD_SITES for hook in hooks.values())
    return traced.structure.unneeded((hook.point for hook in hooks.values()), with_head=predicts)


class HookedModel:
    def __init__(
        self, job: Job, plan: ModelPlan, records: Mapping[str, HookRecord], placement: Placement
    ) -> None:
        traced = trace_model(job, plan)
        self.job, self.plan, self.records = job, plan, records
        self.name, self.structure = traced.name, traced.structure
        self.hooks = choose_hooks(job.capture, traced.module, self.structure, self.name)
        planned = {name: (record.module, record.side) for name, record in records.items()}
        if planned != {name: (hook.point.module, hook.point.side) for name, hook in self.hooks.items()}:
            raise DistcapError(
                f"capture.hooks: the modules of {self.name} are not those that the job was planned with. "
                "Use the same version of transformers on every rank, or choose a new output."
            )
        self.splice = None if plan.splice is None else Splice(job, traced, placement.device)
        self.model = load_model(job, traced, placement, unneeded_modules(job, traced, self.hooks))
        self.device = input_device(self.model, placement)
        self.points = {name: hook.point for name, hook in self.hooks.items()}
        self.can_pad = self.takes_mask = self.structure is not None and takes_mask(self.model)
        self.batch_tokens = 1
        self.selection: Selection | None = None
        """That of the pass under way."""
        # The optimisations change these.
        self.masks_padding, self.unpadded, self.shares_prefixes = True, False, False
        self.attending: Callable[[Layout], AbstractContextManager[None]] | None = None

    @property
    def chooses(self) -> bool:
        """Whether rounding can change which experts or SAE latents a token gets, and so move its row far."""
        blocks = self.structure.blocks if self.structure else []
        return self.splice is not None or any(isinstance(block.sites["router"], Point) for block in blocks)

    def select(self, samples: Sequence[Sample], padded_to: int = 0) -> Selection:
        """With `padded_to`, in padded rows of at least that length."""
        mean = self.job.capture.positions == "mean"
        if self.structure is None:
            return ArraySelection(samples, mean=mean, dtype=array_dtype(self.job, self.plan))
        for sample in samples:
            self._check_tokens(sample)
        if self.unpadded and not padded_to:
            layout = UnpaddedLayout(samples, share=self.shares_prefixes)
            # Attention is faster on whole sequences of one length when each has a row.
            if any(sample.length * len(samples) != layout.tokens.size for sample in samples):
                return TokenSelection(samples, layout, mean=mean)
        return TokenSelection(samples, PaddedLayout(samples, padded_to), mean=mean)

    def _check_tokens(self, sample: Sample) -> None:
        """On a GPU, either mistake would end in a device-side assert that names nothing."""
        vocabulary, context = self.plan.vocab_size, self.plan.context
        if vocabulary is not None and sample.input.max() >= vocabulary:
            position = int(sample.input.argmax())
            raise DistcapError(
                f"{sample.origin(position)}: token id {sample.input[position]} is beyond the {vocabulary:,} "
                f"that {self.name} knows. Use the model's own tokenizer."
            )
        if context is not None and len(sample.input) > context:
            raise DistcapError(
                f"{sample.origin()}: {len(sample.input):,} tokens are more than the {context:,} that "
                f"{self.name} takes. Lower tokens.length."
            )

    @torch.inference_mode()
    def run(self, selection: Selection, take: Callable[[str, HookRows], None]) -> None:
        """One pass. `take` gets each hook's rows as soon as there are any, and must copy what it keeps."""
        hidden: dict[str, Tensor] = {}

        def visit(name: str, tensor: Tensor) -> None:
            if self.hooks[name].site in HEAD_SITES:
                hidden[name] = tensor
            else:
                take(name, selection.rows(name, tensor, self.records[name].width))

        self.forward(selection, self.points, visit, self.splice)
        if hidden:
            assert isinstance(selection, TokenSelection)
            compared = self._compare(hidden, selection)
            for name, tensor in hidden.items():
                take(name, compared.get(name) or self._predict(name, tensor, selection))

    def forward(
        self,
        selection: Selection,
        points: Mapping[str, Point],
        visit: Callable[[str, Tensor], None],
        splice: Splice | None = None,
    ) -> None:
        inputs = selection.inputs(self.device, masked=self.masks_padding)
        with ExitStack() as stack:
            self.selection = selection
            stack.callback(setattr, self, "selection", None)
            if isinstance(selection, TokenSelection):
                if self.attending is not None:
                    stack.enter_context(self.attending(selection.layout))
                if splice is not None:
                    stack.enter_context(splice.applied(self.model, selection))
            run_to_hooks(self.model, inputs, points, visit)

    def _compare(self, hidden: Mapping[str, Tensor], selection: TokenSelection) -> dict[str, HookRows]:
        """If a hook calls for a second pass, without the splice: the rows of all that compare the two."""
        sites = {name: site for name in hidden if (site := self.hooks[name].site) in COMPARED}
        name = next((name for name, site in sites.items() if site in SPLICE_SITES), None)
        if name is None:
            return {}
        assert self.structure is not None and self.structure.head is not None
        untouched: dict[str, Tensor] = {}
        self.forward(selection, {name: self.points[name]}, untouched.__setitem__)
        base, spliced = (predicting_rows(name, seen[name], selection) for seen in (untouched, hidden))
        pieces = comparisons(self.model, self.structure.head, base, spliced, selection)
        columns = selection.from_distinct(torch.cat(list(pieces))).values.split(1, dim=1)
        return {name: HookRows(columns[COMPARED.index(site)]) for name, site in sites.items()}

    def _predict(self, name: str, hidden: Tensor, selection: TokenSelection) -> HookRows:
        assert self.structure is not None and self.structure.head is not None
        head, flat = self.structure.head, selection.flat(name, hidden)
        if self.hooks[name].site == "loss":
            return selection.from_distinct(losses(self.model, head, flat, selection))
        distinct = flat.index_select(0, selection.distinct.on(flat.device))
        top = likeliest(self.model, head, distinct, self.records[name].layout[0].columns)
        values, ids = (selection.from_distinct(part).values for part in top)
        return HookRows(values, ids=ids)

    def float_rows(self, samples: Sequence[Sample], padded_to: int = 0) -> dict[str, HookRows]:
        """One batch's rows before any encoding, as float32 on the host."""
        found: dict[str, HookRows] = {}

        def keep(name: str, rows: HookRows) -> None:
            ids = None if rows.ids is None else rows.ids.cpu()
            found[name] = HookRows(rows.values.to("cpu", torch.float32, copy=True), ids=ids)

        self.run(self.select(samples, padded_to), keep)
        return found
