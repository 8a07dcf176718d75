"""Settles which job a folder belongs to: the first to write its plan there."""

from typing import Any

from distcap.errors import DistcapError
from distcap.format.names import LOGS, MANIFEST_PATH, PLAN_PATH, RECEIPTS, SHARDS
from distcap.format.output.inventory import list_tars
from distcap.format.output.rank_record import read_rank_records
from distcap.format.plan.job_plan import Plan, read_plan
from distcap.job.fingerprint import differences, is_job_of, stored_settings
from distcap.job.quantities import format_size
from distcap.job.schema import Job, parse_job
from distcap.storage.folder import Folder
from distcap.storage.opening import open_folder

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
    if is_job_of(plan.fingerprint, job):
        return
    keys = "; ".join(differences(_with_todays_defaults(plan.job), stored_settings(job)))
    replace = (
        "" if has_shards(folder) else ", or, as it has no shard yet, replace it with `distcap plan --write`"
    )
    raise DistcapError(f"{folder.name} holds another job ({keys}). Choose a new output{replace}.")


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
    return plan if folder.create(PLAN_PATH, plan.to_bytes(indent=1)) else read_plan(folder)


def withdraw(folder: Folder) -> None:
    """Remove a plan that has no shard. It goes last: without it, its records would be a stranger's files."""
    assert not has_shards(folder)
    folder.remove_tree(RECEIPTS)
    folder.remove_tree(LOGS)
    folder.remove_tree(SHARDS)
    folder.remove(PLAN_PATH)
