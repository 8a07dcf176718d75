"""The plan that a job would run by, for `distcap plan`."""

import logging

from distcap.errors import DistcapError
from distcap.format.output.rank_record import SILENCE_SECONDS
from distcap.format.plan.job_plan import Plan, find_plan
from distcap.job.fingerprint import is_job_of
from distcap.job.schema import Job
from distcap.runtime import claim

_log = logging.getLogger(__name__)


def preview_plan(job: Job, *, write: bool) -> Plan:
    """A plan that has shards or running ranks stands. Any other is made anew, and with `write` replaced."""
    folder = claim.output_folder(job)
    found = find_plan(folder)
    if found is not None and claim.has_shards(folder) and (write or is_job_of(found.fingerprint, job)):
        claim.require_job(folder, found, job)
        return found
    from distcap.runtime.planning import make_plan  # Slow to import.

    plan, _ = make_plan(job)
    if not write or plan == found:
        return plan
    claim.require_room(folder, plan)
    if found is not None and claim.has_running_ranks(folder):
        # They obey the plan that they read. Under two plans, lanes would lose and repeat documents.
        busy = f"ranks of the plan in {folder.name} reported in the last {SILENCE_SECONDS // 60} minutes"
        if found.fingerprint != plan.fingerprint:
            raise DistcapError(f"{busy}. Stop them, or wait that long if they were killed, and try again.")
        _log.warning("%s, so that plan stands, although the source, the model or distcap has changed", busy)
        return found
    # Looked at again: planning takes a while, and a rank may have published its first shard meanwhile.
    if found is not None and not claim.has_shards(folder):
        claim.withdraw(folder)
    plan = claim.claim(folder, plan)
    claim.require_job(folder, plan, job)
    return plan
