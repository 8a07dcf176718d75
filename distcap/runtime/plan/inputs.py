"""Finds a plan's inputs where the job names them today, and says which are no longer what was planned."""

import contextlib
import logging
import os
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Protocol, Self, TypeVar

from distcap.data.sources.changes import changed_files, warn_of_new_files
from distcap.data.stream.processors import processor_digests
from distcap.errors import DistcapError
from distcap.format.names import ADAPT_PLAN_PATH, PLAN_PATH
from distcap.format.output.manifest import find_manifest
from distcap.format.output.revisions import manifest_at, sequences_digest
from distcap.format.plan.data_plan import DataPlan, Source
from distcap.format.plan.job_plan import Plan
from distcap.format.plan.model_plan import ModelPlan, Pinned
from distcap.job.fingerprint import is_job_of
from distcap.job.quantities import first_few
from distcap.job.schema import LENT_PREFIX, Job, parse_job, part_jobs
from distcap.model.loading import digests
from distcap.storage.folder import Folder
from distcap.storage.opening import open_folder


class PlannedInputs(Protocol):
    """What the plans of a capture and of `adapt` have in common."""

    @property
    def model(self) -> ModelPlan | None: ...
    @property
    def data(self) -> DataPlan | None: ...
    @property
    def tokenizer_files(self) -> dict[str, str]: ...
    def model_copy(self, *, update: Mapping[str, Any]) -> Self: ...


P = TypeVar("P", bound=Pinned)
AnyPlan = TypeVar("AnyPlan", bound=PlannedInputs)

_log = logging.getLogger(__name__)

_NAMED = 5


def tokenizer_files(data: DataPlan) -> dict[str, str]:
    if data.tokens is None or data.kind == "sequences" or not Path(data.tokens.tokenizer).is_absolute():
        return {}
    return digests.of_tokenizer(Path(data.tokens.tokenizer))


def relocated(job: Job, plan: AnyPlan, *, only_if_gone: bool = False) -> AnyPlan:
    """With today's folders for the recorded ones, which may have moved. To load from, never to store."""

    def today(planned: str, given: str | None) -> str:
        path = os.path.expanduser(given or "")
        if not os.path.isabs(planned) or (only_if_gone and os.path.exists(planned)):
            return planned
        if not os.path.exists(path):
            return planned  # The job may just be run from another folder.
        return os.path.realpath(path if os.path.isdir(path) else os.path.dirname(path))

    def moved(pinned: P, given: str | None) -> P:
        return pinned.model_copy(update={"name": today(pinned.name, given)})

    model, data, keys = plan.model, plan.data, job.model
    if model is not None and keys is not None:
        adapter = model.adapter and moved(model.adapter, keys.adapter)
        splice = model.splice and keys.splice and moved(model.splice, keys.splice.sae)
        saes = {given: moved(pinned, given) for given, pinned in model.saes.items()}
        vectors = {given: moved(pinned, given) for given, pinned in model.vectors.items()}
        model = moved(model, keys.name).model_copy(
            update={"adapter": adapter, "splice": splice, "saes": saes, "vectors": vectors}
        )
    if data is not None and data.kind == "sequences":
        folders = [today(data.source.folders[0], job.data.source[0].removeprefix("file://"))]
        data = data.model_copy(update={"source": data.source.model_copy(update={"folders": folders})})
    elif data is not None and data.tokens is not None:
        name = today(data.tokens.tokenizer, job.tokens.tokenizer or (keys.name if keys else None))
        data = data.model_copy(update={"tokens": data.tokens.model_copy(update={"tokenizer": name})})
    return plan.model_copy(update={"model": model, "data": data})


def require_same_inputs(folder: Folder, plan: Plan, job: Job | None, *, thorough: bool = True) -> None:
    refuse_changed(folder, changed_inputs(folder, plan, job, thorough=thorough))


def refuse_changed(folder: Folder, changes: list[str]) -> None:
    if changes:
        problem = f"{folder.name} was made from other inputs than today's. {'; '.join(changes)}"
        raise DistcapError(problem, remedy="Choose a new output, or restore what has changed.")


def changed_inputs(folder: Folder, plan: Plan, job: Job | None, *, thorough: bool = True) -> list[str]:
    """A phrase for each. What is gone or only touched has not changed, and what cannot be told is warned of.

    Only local files are read without `thorough`, which is not for a thousand ranks to do, and without a
    `job`, since an output is not trusted to name code or servers.
    """
    is_given = job is not None and is_job_of(plan.latest_fingerprint, job)
    if job is not None and not is_given:
        _log.warning("%s holds another job than the one given, and this is about that one", folder.name)
    job = job if is_given else _stored_job(plan)
    if job is None or plan.data is None:
        return []
    return changes_since(folder, plan, job, is_given=is_given, thorough=thorough)


def changes_since(
    folder: Folder, plan: PlannedInputs, job: Job, *, is_given: bool = True, thorough: bool = True
) -> list[str]:
    """As `changed_inputs`, for a job that is known to be the plan's."""
    plan = relocated(job, plan, only_if_gone=not is_given)
    changed = [
        *_changed_source(plan, job, is_given=is_given, thorough=thorough and is_given),
        *_changed_folders(folder, plan, job, warn=thorough),
    ]
    changes = [
        f"{key}: {where} has changed since the job was planned ({first_few(names, _NAMED)})"
        for key, where, names in changed
        if names
    ]
    for key, pinned, kwargs in _loaders(plan, job) if thorough else ():
        if not is_given:
            _log.warning("%s: only a command that is given the job checks what %s returns", key, pinned.name)
        elif _returns_other_weights(key, pinned, kwargs, job.seed):
            changes.append(f"{key}: {pinned.name} returned other weights than when the job was planned")
    return changes


def _stored_job(plan: Plan) -> Job | None:
    try:
        return parse_job(plan.job | {"output": "."})
    except DistcapError:
        return None  # An import, which pins nothing, or the job of a later version.


_Changed = tuple[str, str, list[str]]
"""A job key, what it names, and the files in that which have changed."""


def _changed_source(plan: PlannedInputs, job: Job, *, is_given: bool, thorough: bool) -> Iterator[_Changed]:
    assert plan.data is not None
    source = plan.data.source
    if plan.data.kind != "sequences":
        parts = zip(part_jobs(job), plan.data.parts, strict=False)
        sources = [("data.mix", f"part {part.name!r}", own, part.data.source) for own, part in parts]
        for key, what, own, files in sources or [("data.source", "the source", job, source)]:
            yield key, what, changed_files(own, files, is_given=is_given, remote=thorough)
            if thorough:
                warn_of_new_files(own, files)
    elif thorough or "://" not in source.folders[0]:
        try:
            folder = _source_folder(job, source)
            latest = find_manifest(folder)
            if latest is not None and manifest_at(folder, latest, source.revision) is None:
                yield "data.source", source.folders[0], ["it holds other sequences now"]
        except DistcapError as error:
            _log.warning("data.source was not checked for changes: %s", error)


def _source_folder(job: Job, source: Source) -> Folder:
    url = job.data.source[0] if "://" in source.folders[0] else source.folders[0]
    return open_folder(url, job.run.source_options, 0)


def warn_of_a_grown_source(plan: Plan, job: Job) -> None:
    """For a plan whose inputs have been checked, so that another revision is a later one."""
    data = relocated(job, plan).data
    if data is None or data.kind != "sequences" or job.data.split != "train":
        return
    with contextlib.suppress(DistcapError):  # The check has warned of that.
        latest = find_manifest(_source_folder(job, data.source))
        if latest is not None and sequences_digest(latest) != data.source.revision:
            totals, in_docs = latest.totals["train"], plan.rounds[0].in_docs
            _log.warning(
                "%s has grown since this job was planned, and the job keeps to the sequences that it had "
                "then. To take all of today's, run it with %s",
                data.source.folders[0],
                f"data.max_docs={totals.docs}" if in_docs else f"data.max_tokens={totals.tokens}",
            )


def _changed_folders(folder: Folder, plan: PlannedInputs, job: Job, *, warn: bool) -> Iterator[_Changed]:
    path = PLAN_PATH if job.adapt is None else ADAPT_PLAN_PATH
    planned = folder.entries("", path).get(path)
    for key, place, pinned, digests_of in _folders(plan, job):
        if not os.path.isabs(place):
            continue  # A loader, or a commit on the Hub.
        try:
            now = digests_of(Path(place))
        except OSError as error:
            _log.warning("%s was not checked for changes: %s", key, error)
            continue
        changed = [name for name, digest in now.items() if pinned.get(name) != digest]
        yield key, place, changed
        if warn and planned and planned.modified and not changed:
            doubtful = [name for name in now if digests.may_differ(Path(place, name), planned.modified)]
            if doubtful:
                _log.warning(
                    "%s: %s in %s was written after the job was planned. It is taken to be a copy, since 64 "
                    "MiB from all over it are the same. If a few weights were edited, choose a new output",
                    key,
                    first_few(doubtful, _NAMED),
                    place,
                )


def _folders(
    plan: PlannedInputs, job: Job
) -> Iterator[tuple[str, str, Mapping[str, str], Callable[[Path], dict[str, str]]]]:
    """Each with its key, its planned digests, and what gives today's."""
    if (model := plan.model) is not None and job.model is not None:
        inside = os.path.join(model.name, str(job.model.kwargs.get("subfolder", ""))).rstrip("/")
        yield "model.name", inside, model.files, digests.of_weights
        if model.adapter is not None:
            yield "model.adapter", model.adapter.name, model.adapter.files, digests.of_weights
        others = [("model.splice.sae", model.splice)] if model.splice else []
        others += [("capture.hooks", sae) for sae in model.saes.values()]
        others += [("model.edits", vector) for vector in model.vectors.values()]
        for key, pinned in others:
            yield key, pinned.name, pinned.files, partial(digests.of_files, names=pinned.files)
    if plan.data is not None and plan.data.media is not None and (origin := plan.data.media.origin):
        yield (
            "tokens.tokenizer" if job.tokens.tokenizer else "model.name",
            origin.name,
            origin.files,
            processor_digests,
        )
    if plan.tokenizer_files and plan.data is not None and plan.data.tokens is not None:
        yield "tokens.tokenizer", plan.data.tokens.tokenizer, plan.tokenizer_files, digests.of_tokenizer


def _loaders(plan: PlannedInputs, job: Job) -> Iterator[tuple[str, Pinned, Mapping[str, Any]]]:
    """Named by the job, never by the plan."""
    if plan.model is not None and (keys := job.model) is not None:
        for key, pinned, part in (
            ("model", plan.model, keys),
            ("model.splice", plan.model.splice, keys.splice),
        ):
            if pinned is None or part is None or part.loader is None:
                continue
            if not part.loader.startswith(LENT_PREFIX):  # A lent module's digest is in the fingerprint.
                yield f"{key}.loader", pinned.model_copy(update={"name": part.loader}), part.kwargs


def _returns_other_weights(key: str, pinned: Pinned, kwargs: Mapping[str, Any], seed: int) -> bool:
    from distcap.model.loading.loader import call_loader, restoring_modules, weights_digest  # Imports torch.

    try:
        with restoring_modules():
            return weights_digest(call_loader(key, pinned.name, kwargs, seed)) != pinned.files
    except DistcapError as error:
        _log.warning("%s Its weights were not checked for changes", error)
        return False
