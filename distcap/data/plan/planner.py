"""Plans a job's data, whether that is one source, a mixture, or another job's output."""

from distcap.data.plan.conflicts import check_keys
from distcap.data.plan.mixture import plan_mixture
from distcap.data.plan.replay import output_location, plan_replay
from distcap.data.plan.source import SourcePlanner
from distcap.format.plan.data_plan import DataPlan
from distcap.format.plan.model_plan import ModelPlan
from distcap.job.schema import Job, part_jobs


def plan_data(job: Job, model: ModelPlan | None) -> DataPlan:
    """A pure function of the job and its source. It refuses whatever can be known to be wrong."""
    for own in part_jobs(job) or [job]:
        check_keys(own)
    if job.data.mix:
        return plan_mixture(job, model)
    if location := output_location(job):
        return plan_replay(job, model, location)
    return SourcePlanner(job, model).plan(job.data.budget, job.data.validation_tokens)
