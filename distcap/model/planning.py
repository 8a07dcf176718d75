"""The model's part of a plan: which weights, and which hooks of what width. It loads no checkpoint."""

import logging
from typing import NamedTuple

import torch
from transformers import PreTrainedModel

from distcap.errors import DistcapError
from distcap.extras import require_extra
from distcap.format.job_rows import JobRows
from distcap.format.plan.data_plan import MediaPlan
from distcap.format.plan.hooks import LOSS_SITES, HookRecord
from distcap.format.plan.model_plan import ModelPlan, Pinned
from distcap.format.plan.selections import Selections
from distcap.format.shard.sample import Sample
from distcap.job.keys.model import CaptureKeys
from distcap.job.schema import Job
from distcap.model.capture.hooked_model import input_adapter, unneeded_modules
from distcap.model.edits.editing import Edits
from distcap.model.edits.vectors import pin_vectors
from distcap.model.generation.settings import pin_decoding
from distcap.model.layerwise.rule import refuse_obstacle
from distcap.model.loading.adapters import adapter_config, adapter_options
from distcap.model.loading.loader import restoring_modules
from distcap.model.loading.meta_model import (
    DTYPES,
    blocks_of,
    build_meta_model,
    checkpoint_dtype,
    context_of,
    dtype_name,
    vocab_size_of,
)
from distcap.model.loading.pinning import pin
from distcap.model.loading.traced_model import TracedModel, loaders_module, model_keys, trace_model
from distcap.model.sae.encoders import encoder_bytes, latents_layout, load_encoders, pin_hook_saes
from distcap.model.sae.splice import Splice, pin_splice
from distcap.model.sites.choosing import Hook, choose_hooks, refuse
from distcap.model.sites.modalities import modality_of, tower_of
from distcap.model.sites.points import is_within_any
from distcap.model.sites.quantised import refuse_bypassed
from distcap.model.sites.structure import SPLICE_SITES, is_causal
from distcap.model.sites.trace import Trace

_log = logging.getLogger(__name__)


class HookPlan(NamedTuple):
    hooks: dict[str, HookRecord]
    weight_bytes: int
    """What a rank will load."""


@restoring_modules()
def pin_model(job: Job) -> ModelPlan:
    keys, seconds = model_keys(job), job.run.retry_seconds
    options = keys.hub_options
    if keys.adapter is not None:
        require_extra("peft", "model.adapter")  # Before anything is downloaded.
    if keys.loader is not None:
        module, files = loaders_module(job)
        pinned = Pinned(name=keys.loader, revision=None, files=files)
        own_dtype = dtype_name(next((w.dtype for w in module.parameters() if w.is_floating_point()), None))
        dtype = own_dtype if keys.dtype == "auto" else keys.dtype
    else:
        pinned = pin("model.name", keys.name or "", keys.revision, "config.json", options, seconds)
        module = build_meta_model(keys, pinned)
        dtype = checkpoint_dtype(module, keys, pinned) if keys.dtype == "auto" else keys.dtype
    adapter = None
    if keys.adapter is not None:
        options = adapter_options(keys)
        adapter = pin("model.adapter", keys.adapter, None, "adapter_config.json", options, seconds)
        adapter_config(adapter, options)
    takes = modality_of(module)
    patch = getattr(getattr(tower_of(module), "config", None), "patch_size", None)
    return ModelPlan(
        **pinned.model_dump(),
        dtype=dtype,
        context=context_of(module),
        vocab_size=vocab_size_of(module),
        blocks=blocks_of(module),
        bidirectional=takes != "tokens" or _is_bidirectional(module),
        takes=takes,
        patch=patch if takes == "images" and isinstance(patch, int) else None,
        adapter=adapter,
        splice=None if keys.splice is None else pin_splice(job),
        saes=pin_hook_saes(job),
        vectors=pin_vectors(keys),
        decoding=None if job.generation is None else pin_decoding(job, pinned, module),
    )


def _is_bidirectional(module: torch.nn.Module) -> bool:
    """Only transformers' models tell. A loader's own module is taken to be causal."""
    model = next((inner for inner in module.modules() if isinstance(inner, PreTrainedModel)), None)
    return model is not None and (getattr(model.config, "is_encoder_decoder", False) or not is_causal(model))


@restoring_modules()
def plan_hooks(job: Job, model: ModelPlan, example: Sample, media: MediaPlan | None = None) -> HookPlan:
    traced = trace_model(job, model, example.input.shape)
    hooks = choose_hooks(job.capture, traced.module, traced.structure, traced.name)
    if job.generation is not None:
        _check_generates(traced)
    if model_keys(job).edits:
        Edits(job, traced, hooks)  # It refuses what does not fit.
    adapter = input_adapter(job, traced)
    trace = adapter.trace(traced, example)
    saes = load_encoders(job, model, torch.device("meta"))
    records = {}
    for name, hook in hooks.items():
        _check_fires_once(name, hook, trace)
        refuse_bypassed(name, hook.point, traced.module, traced.name)
        rows, width = adapter.hook_shape(name, hook, trace)
        if hook.sae is not None:
            width, store = latents_layout(name, hook, width, saes[hook.sae])
            hook = hook._replace(store=store, site=None)  # Nothing may take its rows for the site's own.
        records[name] = HookRecord.named(
            name,
            module=hook.point.module,
            side=hook.point.side,
            width=width,
            store=_store(name, hook, width, job.capture, model),
            site=hook.site,
            layer=hook.layer,
            rows=rows,
            sae=hook.sae,
            geometry=adapter.geometry(name, hook, media),
            skips_first=hook.site in LOSS_SITES and hook.rows.pool is not None,
            **dict(zip(("positions", "pool"), hook.rows.keys if hook.rows.is_own else (), strict=False)),
        )
    if scaled := [name for name, hook in hooks.items() if hook.point.gain]:
        _log.warning(
            "%s multiplies each block's sum by a weight, such as %s. %s and its like are stored with that "
            "factor, so resid_post is attn_out + mlp_out + the factor times resid_pre.",
            traced.name,
            hooks[scaled[0]].point.gain,
            scaled[0],
        )
    members = [member for record in records.values() for member in record.members]
    job_rows = JobRows.of(job)
    vectors = Selections(records, job_rows.default, job_rows.mask).vectors
    if taken := [name for name in records if f"{name}.npy" in vectors]:
        refuse(f"{taken[0]!r} names the job's mask, or a hook's positions. Give the hook another `name`.")
    if len(set(members)) < len(members):
        twice = next(member for member in members if members.count(member) > 1)
        refuse(f"two hooks would both be stored as {twice}. Give one of them another `name`.")
    unneeded = unneeded_modules(job, traced, hooks)
    refuse_obstacle(job, traced, unneeded)
    weight_bytes = _weight_bytes(job, traced, unneeded) + encoder_bytes(saes)
    return HookPlan(records, weight_bytes + _checked_splice_bytes(job, traced, hooks))


def _check_generates(traced: TracedModel) -> None:
    if traced.structure is None or traced.structure.head is None:
        problem = f"{traced.name} is not a causal language model with a plain head, so it cannot write"
        raise DistcapError(problem, key="generation", remedy="Remove the section, or use another model.")
    if traced.plan.dtype != "float32":
        _log.warning(
            "generation: in %s, rounding can decide between two tokens that are nearly tied, so a response "
            "may change with the batch size or the hardware. model.dtype=float32 all but rules that out.",
            traced.plan.dtype,
        )


def _checked_splice_bytes(job: Job, traced: TracedModel, hooks: dict[str, Hook]) -> int:
    if traced.plan.splice is not None:
        splice = Splice(job, traced, torch.device("meta"))
        splice.require_effect_on(hooks)
        splice.warn_of_other_rows()
        return splice.nbytes
    for hook in hooks.values():
        if hook.site == "ablated_loss":
            refuse("ablated_loss zeroes the site of an SAE. Set model.splice, or use loss with model.edits.")
        if hook.site in SPLICE_SITES and not model_keys(job).edits:
            refuse(f"{hook.site} compares two models. Set model.splice or model.edits, or use loss.")
    return 0


def _check_fires_once(name: str, hook: Hook, trace: Trace) -> None:
    point = hook.point
    calls = trace.calls_of.get(point.module, [])
    if len(calls) != point.calls:
        often = f"{len(calls)} times" if calls else "never"
        refuse(f"{name!r} cannot be stored: {point.module} runs {often} in a pass. Hook one that runs once.")
    if not (calls[0].inputs if point.side == "input" else calls[0].outputs):
        refuse(f"{name!r} cannot be stored: the {point.side} of {point.module} holds no tensor.")


def _store(name: str, hook: Hook, width: int, capture: CaptureKeys, model: ModelPlan) -> str:
    store = hook.store or capture.store
    if hook.site in LOSS_SITES:
        store = "float32" if hook.store in (None, "auto") else store
        if store not in DTYPES:
            refuse(f"{hook.site} is one number a token, which {store} would ruin. Leave its store out.")
    if hook.site == "logits":
        if not store.startswith("topk"):
            refuse("logits needs a store of topk:K, as in {site: logits, store: 'topk:10'}.")
        if hook.rows.pool:
            pooled = "averaged" if hook.rows.pool == "mean" else "pooled"
            refuse(f"logits cannot be {pooled} over positions. Give that hook pool: last, or use no pool.")
    if store.startswith("topk") and int(store[5:]) > width:
        refuse(f"{name!r} has {width} channels, which is fewer than {store} keeps. Choose a smaller K.")
    return model.dtype if store == "auto" else store


def _weight_bytes(job: Job, traced: TracedModel, unneeded: list[str]) -> int:
    kept = [weight for path, weight in traced.module.named_parameters() if not is_within_any(path, unneeded)]
    if model_keys(job).loader is not None:
        return sum(weight.nbytes for weight in kept)
    return sum(weight.numel() for weight in kept) * DTYPES[traced.plan.dtype].itemsize
