"""`capture`: one rank of an ordinary job, whose output is a folder in memory."""

import os
import threading
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from distcap.data.plan.replay import output_location
from distcap.errors import DistcapError
from distcap.format.output.manifest import find_manifest
from distcap.format.output.reader import Output
from distcap.format.plan.job_plan import Plan
from distcap.job.quantities import format_size
from distcap.job.schema import LENT_PREFIX, Job, lent_to, parse_job
from distcap.live.bar import progress_bar
from distcap.live.borrowing import apart_from_the_caller, borrowed, home_of, name_of, own_tokenizer, unwrapped
from distcap.live.documents import as_source, names_a_source, require_every_document
from distcap.live.media import is_a_processor, name_of_processor
from distcap.model.loading.devices import free_host_memory
from distcap.model.loading.loader import weights_digest
from distcap.model.sites.modalities import modality_of
from distcap.read.activations import Activations, load
from distcap.read.split import StoredSplit
from distcap.runtime.identity import Identity, identify
from distcap.runtime.rank import Rank
from distcap.runtime.signals import StopSignal, stop_on_signals
from distcap.storage.memory import Files, MemoryFolder

Settings = dict[str, Any]

_FOR_LOADING = ("name", "revision", "adapter", "attention", "kwargs", "loader")
_USABLE_MEMORY = 0.8  # The rest is for the passes, and for an estimate that falls short.
_one_at_a_time = threading.RLock()  # A call patches the model, and parts of transformers.


def capture(
    model: "str | os.PathLike[str] | nn.Module",
    documents: Any,
    hooks: Any,
    /,
    *,
    tokenizer: Any = None,
    positions: Any = "all",
    pool: str | None = None,
    **job: Any,
) -> Activations:
    """A model's activations for some documents, held in memory unless `output=` is given.

    `model` is a Hub id, a folder or a module, which is left as it was. `documents` is an iterable of strings,
    chats, dicts, token ids or images, a DataFrame, or a source as in a job. `job` takes the job file's
    sections. By default each document is one sequence, in the order given. See docs/python.md.
    """
    settings = {name: dict(keys) if isinstance(keys, Mapping) else keys for name, keys in job.items()}
    in_memory = settings.get("output") is None
    settings["output"] = "memory" if in_memory else settings["output"]
    _give(settings, "capture", hooks=hooks, positions=None if positions == "all" else positions, pool=pool)
    with _one_at_a_time, stop_on_signals() as stop:
        # Ctrl-C stops the work, but waits while everything is put back.
        with stop.deferred(), ExitStack() as undo, stop.deferred(False):
            undo.enter_context(apart_from_the_caller())
            module = _give_model(settings, model, pinned=not in_memory)
            _give_documents(settings, documents, undo)
            tokenizer = _give_tokenizer(settings, tokenizer, module)
            whole = undo.enter_context(borrowed(parse_job(settings), module, tokenizer))
            acts = _in_memory(whole, stop) if in_memory else _in_output(whole, stop)
        stop.check()
    return acts


def _section(settings: Settings, name: str) -> Settings:
    settings[name] = {} if settings.get(name) is None else settings[name]
    if not isinstance(keys := settings[name], dict):
        raise DistcapError("expected a dict of its keys, as in a job file.", key=name)
    return keys


def _give(settings: Settings, section: str, **values: Any) -> None:
    keys = _section(settings, section)
    for key, value in values.items():
        if value is not None and keys.setdefault(key, value) is not value:
            raise DistcapError(
                "an argument of capture says that too", key=f"{section}.{key}", remedy="Keep one."
            )


def _default(settings: Settings, section: str, **values: Any) -> None:
    settings[section] = values | _section(settings, section)


def _give_model(settings: Settings, model: object, *, pinned: bool) -> nn.Module | None:
    """`pinned` makes the weights part of the job, so that an output is never finished with others."""
    if isinstance(model, str | os.PathLike):
        _give(settings, "model", name=model)
        return None
    if not isinstance(model, nn.Module):
        raise DistcapError(
            f"a {type(model).__name__} is not a model",
            key="model",
            remedy="Pass a Hub id, a folder or a torch.nn.Module.",
        )
    for section, keys in {"model": _FOR_LOADING, "run": ("device_map",)}.items():
        if key := next((key for key in keys if _section(settings, section).get(key)), None):
            raise DistcapError(
                "this is for loading a model, and this one is loaded",
                key=f"{section}.{key}",
                remedy="Remove it, or pass the model's name.",
            )
    module = unwrapped(model)
    loader = LENT_PREFIX + (name_of(module) or type(module).__name__)
    _give(settings, "model", loader=loader, kwargs=weights_digest(module) if pinned else None)
    _default(settings, "run", device=home_of(module))
    return module


def _give_documents(settings: Settings, documents: object, undo: ExitStack) -> None:
    is_named = names_a_source(documents)
    _give(settings, "data", source=documents if is_named else "documents")
    if is_named and documents is not None and output_location(parse_job(settings)):
        return  # Another job's sequences are taken as they are.
    _default(settings, "data", shuffle=False, lanes=1)
    if parse_job(settings).data.kind != "arrays":
        _default(settings, "tokens", mode="truncate")
        if settings["tokens"]["mode"] == "truncate":
            _default(settings, "tokens", overflow="error")
    if not is_named:
        settings["data"]["source"] = undo.enter_context(as_source(documents, parse_job(settings).data))


def _give_tokenizer(settings: Settings, tokenizer: Any, module: nn.Module | None) -> Any:
    """The tokenizer as an object, unless the job is to load it."""
    if isinstance(tokenizer, str | os.PathLike):
        _give(settings, "tokens", tokenizer=tokenizer)
        return None
    if tokenizer is not None and is_a_processor(tokenizer):
        _give(settings, "tokens", tokenizer=name_of_processor(tokenizer))
        return tokenizer
    job = parse_job(settings)
    if tokenizer is None and module is not None and modality_of(module) != "tokens":
        return None  # Planning finds its processor.
    if tokenizer is None and module is not None and job.data.kind != "arrays" and not job.tokens.tokenizer:
        tokenizer = own_tokenizer(module, job)
        if tokenizer is None:
            _default(settings, "tokens", bos=False)  # Then ids need none.
    if tokenizer is not None:
        _give(
            settings, "tokens", tokenizer=getattr(tokenizer, "name_or_path", "") or f"{LENT_PREFIX}tokenizer"
        )
    return tokenizer


def _run(job: Job, stop: StopSignal, files: Files | None) -> None:
    """Into `files`, or else into the job's output."""
    # All of the job, also under a launcher: the caller expects a row for each of its documents.
    rank = Rank(job, Identity(local=identify(os.environ, task="0/1").local), stop)
    if files is not None:
        rank.folder = MemoryFolder(files)

    def check(plan: Plan) -> None:
        assert plan.data is not None
        if files is not None:
            _require_memory(job, plan)
        require_every_document(job, plan.data, plan.selections.with_rows, stop.check)

    with progress_bar(rank.progress):
        rank.run(check)


def _in_output(job: Job, stop: StopSignal) -> Activations:
    _run(job, stop, None)
    return load(job.output, storage_options=job.run.output_options)


def _in_memory(job: Job, stop: StopSignal) -> Activations:
    if job.data.validation_tokens:
        raise DistcapError("only an output has splits", key="data.validation_tokens", remedy="Pass output=.")
    files: Files = {}
    try:
        _run(job, stop, files)
        folder = MemoryFolder(files.copy())
    finally:
        files.clear()  # A notebook keeps the frames of its last error, and with them the rank's folder.
    manifest = find_manifest(folder)
    assert manifest is not None, "the only rank finishes the job"
    return Activations({"": StoredSplit(Output(folder, manifest), "train")})


def _require_memory(job: Job, plan: Plan) -> None:
    estimate, free = plan.estimate, free_host_memory()
    on_a_gpu = job.run.device != "cpu" and torch.cuda.is_available()
    loads_here = lent_to(job).module is None and job.run.device_map is None and not on_a_gpu
    loads_here &= job.run.layerwise is not True and estimate.weight_bytes <= free  # Or a layer at a time.
    rows, weights = estimate.bytes + estimate.record_bytes, estimate.weight_bytes * loads_here
    if rows + weights > free * _USABLE_MEMORY:
        beside = f" beside {format_size(weights)} of weights" if weights else ""
        raise DistcapError(
            f"the rows of {estimate.tokens:,} tokens would take about {format_size(rows)}{beside}, and "
            f"{format_size(free)} of memory is free",
            remedy="Pass output= to write them to disk, use distcap.stream, or capture less: fewer hooks, "
            "positions='last' or capture={'store': 'float16'}.",
        )
