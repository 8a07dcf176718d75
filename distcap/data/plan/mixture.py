"""Plans a mixture: each part as a source of its own, with its share of the budgets."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence

from distcap.data.plan.conflicts import given_keys
from distcap.data.plan.replay import output_location
from distcap.data.plan.source import SourcePlanner
from distcap.data.sources.listed_files import every_file
from distcap.errors import DistcapError
from distcap.format.plan.budgets import part_budgets, unit_of
from distcap.format.plan.data_plan import DataPlan, Lane, Part, TokenPlan, Volume
from distcap.format.plan.model_plan import ModelPlan
from distcap.job.keys.data import DataKeys, PartKeys
from distcap.job.schema import Job, part_jobs

_AMOUNTS = ("sequences", "tokens", "rows", "json_bytes")


def plan_mixture(job: Job, model: ModelPlan | None) -> DataPlan:
    data, jobs, planners = job.data, part_jobs(job), []
    for keys, own in zip(data.mix, jobs, strict=True):
        with _about(keys.name):
            _refuse_a_return_to_the_default(keys, own.data)
            if own.data.kind == "arrays" or output_location(own):
                raise DistcapError("a part holds documents, not arrays or another job's finished sequences.")
            planners.append(SourcePlanner(own, model))
    layouts = [planner.layout for planner in planners]
    _refuse_repeats(job, jobs, layouts)
    if "chat" in given_keys(job.tokens) and all(p.kind != "chat" for p in layouts):
        raise DistcapError("tokens.chat does not apply: no part of data.mix holds conversations. Remove it.")
    weights, parts = [keys.weight for keys in data.mix], []
    train = part_budgets(weights, data.budget or 0, unit_of(layouts[0], data.max_docs is not None))
    validation = part_budgets(weights, data.validation_tokens, unit_of(layouts[0], in_docs=False))
    for keys, planner, budget, held_out in zip(data.mix, planners, train, validation, strict=True):
        with _about(keys.name):
            parts.append(Part(name=keys.name, weight=keys.weight, data=planner.plan(budget, held_out)))
    none_held_out = {"validation": 0} if data.validation_tokens else {}
    splits = {split for part in parts for split in part.data.volumes}
    return DataPlan(
        lanes=[
            Lane(budgets=none_held_out | lane.budgets, load=lane.load)
            for part in parts
            for lane in part.data.lanes
        ],
        parts=parts,
        kind=layouts[0].kind if layouts[0].media else "text",
        media=layouts[0].media,
        tokens=None if layouts[0].media else _tokens([layout.tokens for layout in layouts if layout.tokens]),
        volumes={
            split: _sum([part.data.volumes[split] for part in parts if split in part.data.volumes])
            for split in sorted(splits)
        },
    )


@contextlib.contextmanager
def _about(name: str) -> Iterator[None]:
    try:
        yield
    except DistcapError as error:
        raise type(error)(str(error), key=f"data.mix, part {name!r}") from None


def _refuse_a_return_to_the_default(part: PartKeys, used: DataKeys) -> None:
    """A fingerprint leaves defaults out, so it could not tell such a part from one that inherits."""
    if part.model_fields_set == set(PartKeys.model_fields):  # A manifest's job spells out every key.
        return
    for key in sorted(part.model_fields_set & set(DataKeys.model_fields)):
        if getattr(part, key) != getattr(used, key):
            raise DistcapError(
                f"its {key} is the default, which cannot override data.{key}",
                remedy=f"Move data.{key} into the parts that need it.",
            )


def _refuse_repeats(job: Job, jobs: Sequence[Job], plans: Sequence[DataPlan]) -> None:
    """Parts may share a file if they read different columns of it, or filters keep their rows apart."""
    files = [
        {(p.source.repository, p.source.folders[file.folder] + file.name) for file in every_file(p.source)}
        for p in plans
    ]
    for one, other in itertools.combinations(range(len(plans)), 2):
        ours, theirs = jobs[one].data, jobs[other].data
        apart = any(
            name in theirs.where and not {*theirs.where[name]} & {*v} for name, v in ours.where.items()
        )
        same_text = (plans[one].column, ours.templates) == (plans[other].column, theirs.templates)
        if same_text and not apart and (shared := files[one] & files[other]):
            names = " and ".join(repr(job.data.mix[number].name) for number in (one, other))
            raise DistcapError(
                f"{names} both read {min(name for _, name in shared)}, and data is never repeated",
                key="data.mix",
                remedy="Give them different files, or keep their rows apart with `where`.",
            )


def _tokens(plans: Sequence[TokenPlan]) -> TokenPlan:
    """Of the three modes, only `chunk` promises readers neither full sequences nor whole documents."""
    first = max(plans, key=lambda plan: bool(plan.tokenizer))
    return first if len({plan.mode for plan in plans}) == 1 else first.model_copy(update={"mode": "chunk"})


def _sum(volumes: Sequence[Volume]) -> Volume:
    sums = {name: sum(getattr(volume, name) for volume in volumes) for name in _AMOUNTS}
    return Volume(**sums, exact=all(volume.exact for volume in volumes))
