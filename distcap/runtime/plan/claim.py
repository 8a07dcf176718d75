"""Settles which job a folder belongs to: the first to write its plan there."""

import logging
from os.path import basename
from typing import Any

from distcap.data.sources.listed_files import every_file
from distcap.errors import DistcapError, FailureError
from distcap.format.names import DATASETS_PATH, LOGS, MANIFEST_PATH, PLAN_PATH, RECEIPTS, SHARDS
from distcap.format.output.datasets_config import mark_unfinished
from distcap.format.output.growth import grow, takes_a_grown_source
from distcap.format.output.inventory import list_tars
from distcap.format.output.rank_record import SILENCE_SECONDS, read_rank_records
from distcap.format.plan.budgets import lane_sizes
from distcap.format.plan.data_plan import DataPlan
from distcap.format.plan.job_plan import Plan, find_plan, read_plan
from distcap.format.records import DamageError, find_record
from distcap.job.fingerprint import differences, is_job_of, stored_settings, with_budget_of
from distcap.job.quantities import first_few, format_size
from distcap.job.schema import Job, parse_job
from distcap.runtime.plan.inputs import require_same_inputs
from distcap.storage.folder import Folder
from distcap.storage.opening import open_folder

_log = logging.getLogger(__name__)

_ESTIMATE_MARGIN = 0.95


def output_folder(job: Job) -> Folder:
    if job.adapt is not None:
        raise DistcapError(
            "this job has an adapt section, so run it with `distcap adapt`. To check its model, SAE and data "
            "first, give `distcap plan` the overrides adapt=null capture.hooks=kl."
        )
    return open_folder(job.output, job.run.output_options, job.run.retry_seconds)


def has_shards(folder: Folder) -> bool:
    return bool(folder.names(SHARDS)) or folder.exists(MANIFEST_PATH)


def has_running_ranks(folder: Folder) -> bool:
    return any(launch.running for launch in read_rank_records(folder))


def require_job(folder: Folder, plan: Plan, job: Job) -> None:
    """Refuse any job but the plan's."""
    if is_job_of(plan.latest_fingerprint, job):
        return
    keys = "; ".join(differences(_with_todays_defaults(plan.job), stored_settings(job)))
    replace = (
        "" if has_shards(folder) else ", or, as it has no shard yet, replace it with `distcap plan --write`"
    )
    if _differs_only_in_budget(plan, job) and not raises_the_budget(plan, job):
        raise DistcapError(
            f"{folder.name} holds this job with another budget ({keys}), which can only be raised or removed",
            remedy=f"Choose a new output{replace}.",
        )
    raise DistcapError(f"{folder.name} holds another job ({keys}). Choose a new output{replace}.")


def _differs_only_in_budget(plan: Plan, job: Job) -> bool:
    return is_job_of(plan.latest_fingerprint, with_budget_of(job, plan.job))


def raises_the_budget(plan: Plan, job: Job) -> bool:
    latest = plan.rounds[-1]
    if latest.budget is None or not _differs_only_in_budget(plan, job):
        return False
    same_unit = job.data.max_docs if latest.in_docs else job.data.max_tokens
    return job.data.budget is None or (same_unit or 0) > latest.budget


def adopt(folder: Folder, plan: Plan, job: Job) -> Plan:
    """The folder's plan, grown if the job has a larger budget. Any other job is refused."""
    larger = None
    while raises_the_budget(plan, job) or _may_take_more(plan, job):
        if larger is None:
            from distcap.runtime.plan.planner import make_plan  # Slow to import.

            # In full on every rank, since a round cannot be taken back.
            require_same_inputs(folder, plan, with_budget_of(job, plan.job))
            larger, _ = make_plan(job)
            if plan.rounds[-1].budget is None and not takes_a_grown_source(plan, larger):
                break
            _require_every_file(folder, plan, larger)
            _require_the_sequences(folder, plan, larger)
            require_room(folder, larger)
            _warn_of_other_lanes(folder, plan, larger)
        else:
            folder.remove(MANIFEST_PATH)
            mark_unfinished(folder, again=True)
            grow(folder, plan, larger)
        plan = read_plan(folder)
    require_job(folder, plan, job)
    return plan


def repeat_warnings(plan: Plan, job: Job) -> None:
    """Whoever runs a stored plan may not have seen it made. A larger budget is planned anew."""
    if plan.data is None or not is_job_of(plan.latest_fingerprint, job):
        return
    if any(data.shuffle == "growing_windows" for data in plan.data.part_plans or [plan.data]):
        from distcap.data.plan.layout import warn_of_narrow_samples  # Slow to import.

        warn_of_narrow_samples(job, plan.data)


def _may_take_more(plan: Plan, job: Job) -> bool:
    """A job that took all of another's output names a budget to take all of it again, once that has grown."""
    latest = plan.rounds[-1]
    same_unit = job.data.max_docs if plan.rounds[0].in_docs else job.data.max_tokens
    return bool(latest.source and latest.budget is None and same_unit) and _differs_only_in_budget(plan, job)


def _require_the_sequences(folder: Folder, plan: Plan, larger: Plan) -> None:
    """A part of a source that has grown is drawn from the sequences that the job was planned with."""
    latest, wanted = plan.rounds[-1], larger.rounds[0]
    if wanted.source == latest.source or takes_a_grown_source(plan, larger):
        return
    assert plan.data is not None
    if None in latest.budgets or (wanted.budget or 0) > sum(lane_sizes(plan.data)):
        raise DistcapError(
            f"{folder.name} cannot take just a part of what its source has gained",
            remedy="Remove the budget to take all of it, or choose a new output.",
        )


def _warn_of_other_lanes(folder: Folder, plan: Plan, larger: Plan) -> None:
    def layout(data: DataPlan | None) -> object:
        return data and (data.shuffle, [lane.pieces for lane in data.lanes])

    if larger.rounds[0].budget is None and layout(plan.data) != layout(larger.data):
        _log.warning(
            "%s will hold every document once, but in the order of the sample that it began as. A new job "
            "with no budget has other keys, and in pack mode other sequences: for those, choose a new output",
            folder.name,
        )


def _require_every_file(folder: Folder, plan: Plan, larger: Plan) -> None:
    """A complete output may outlive its source's files, but cannot grow without them."""
    assert plan.data is not None and larger.data is not None
    pairs = zip(plan.data.part_plans or [plan.data], larger.data.part_plans or [larger.data], strict=True)
    for planned, today in pairs:
        # Names are relative to the files' common folder, which a new file can change.
        names = {basename(file.name) for file in every_file(today.source)}
        gone = [file.name for file in every_file(planned.source) if basename(file.name) not in names]
        # A Hub commit keeps its files, and a sample of files is drawn anew from today's.
        if gone and not planned.source.repository and planned.kind != "bytes":
            raise DistcapError(
                f"{folder.name} cannot grow, as its source no longer has {first_few(gone, 3)}",
                remedy="Put that back, or choose a new output.",
            )


def _with_todays_defaults(settings: dict[str, Any]) -> dict[str, Any]:
    """Keys that were added since the plan was written are no difference."""
    try:
        return stored_settings(parse_job(settings | {"output": "."}))
    except DistcapError:
        return settings


def require_room(folder: Folder, plan: Plan) -> None:
    free = folder.free_bytes()
    needed = (plan.estimate.bytes + plan.estimate.record_bytes) * _ESTIMATE_MARGIN
    if free is None or needed <= free:
        return
    written = sum(entry.size for tars in list_tars(folder).values() for entry in tars.values())
    remaining = needed * (1 - written / max(plan.estimate.bytes, 1))
    if remaining > free:
        raise DistcapError(
            f"the remaining shards need about {format_size(remaining / _ESTIMATE_MARGIN)}, but "
            f"{folder.name} has {format_size(free)} free. Make room, or capture less (data.max_tokens, "
            "capture.store)."
        )


def claim(folder: Folder, plan: Plan) -> Plan:
    """The plan to obey: this one, or that of a quicker process, which may be of another job."""
    folder.probe()
    if not folder.create(PLAN_PATH, plan.to_bytes(indent=1)):
        return read_plan(folder)
    mark_unfinished(folder)
    return plan


def hold(folder: Folder, plan: Plan) -> None:
    """From now on, this object writes only while the folder at its path has this plan."""
    seen = None

    def require_plan() -> None:
        nonlocal seen
        now = folder.entries("", PLAN_PATH).get(PLAN_PATH)
        if now is not None and now == seen:
            return
        try:
            found = find_record(Plan, folder, PLAN_PATH)
        except DamageError:
            found = None
        if found is None or found.model_dump(exclude={"algorithm"}) != plan.first.model_dump(
            exclude={"algorithm"}
        ):
            raise FailureError(
                f"{folder.name} was moved, removed or given another plan while this rank was writing to it",
                remedy="The rank has stopped. To go on, run the job again with its output where that is now.",
            )
        seen = now

    folder.before_writing = require_plan


def withdraw(folder: Folder) -> None:
    """Remove a plan that has no shard. It goes last: without it, its records would be a stranger's files."""
    assert not has_shards(folder)
    folder.remove_tree(RECEIPTS)
    folder.remove_tree(LOGS)
    folder.remove_tree(SHARDS)
    folder.remove(DATASETS_PATH)
    folder.remove(PLAN_PATH)


def preview_plan(job: Job, *, write: bool) -> Plan:
    """A plan that has shards or running ranks stands. Any other is made anew, and with `write` replaced."""
    folder = output_folder(job)
    found = find_plan(folder)
    if found is not None and has_shards(folder) and (write or is_job_of(found.latest_fingerprint, job)):
        repeat_warnings(found, job)
        found = adopt(folder, found, job)
        require_same_inputs(folder, found, job)
        return found
    from distcap.runtime.plan.planner import make_plan  # Slow to import.

    plan, _ = make_plan(job)
    if not write or plan == found:
        return plan
    require_room(folder, plan)
    if found is not None and has_running_ranks(folder):
        # They obey the plan that they read. Under two plans, lanes would lose and repeat documents.
        busy = f"ranks of the plan in {folder.name} reported in the last {SILENCE_SECONDS // 60} minutes"
        if found.latest_fingerprint != plan.fingerprint:
            raise DistcapError(f"{busy}. Stop them, or wait that long if they were killed, and try again.")
        _log.warning("%s, so that plan stands, although the source, the model or distcap has changed", busy)
        return found
    # Looked at again: planning takes a while, and a rank may have published its first shard meanwhile.
    if found is not None and not has_shards(folder):
        withdraw(folder)
    plan = claim(folder, plan)
    require_job(folder, plan, job)
    return plan
