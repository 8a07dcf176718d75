"""The plan that a job would run by, for `distcap plan`."""

from distcap.job.fingerprint import fingerprint
from distcap.job.schema import Job
from distcap.runtime import claim
from distcap.store.plan import Plan, find_plan


def preview_plan(job: Job, *, write: bool) -> Plan:
    """A plan that has shards stands. One that has none is made anew, and with `write` replaced."""
    folder = claim.output_folder(job)
    found = find_plan(folder)
    if found is not None and claim.has_shards(folder) and (write or found.fingerprint == fingerprint(job)):
        claim.require_job(folder, found, job)
        return found
    from distcap.runtime.planning import make_plan  # Slow to import.

    plan, _ = make_plan(job)
    if not write or plan == found:
        return plan
    claim.require_room(folder, plan)
    # Looked at again: planning takes a while, and a rank may have published its first shard meanwhile.
    if found is not None and not claim.has_shards(folder):
        claim.withdraw(folder)
    return claim.claim(folder, plan, job)
