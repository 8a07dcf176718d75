"""Plans a job's data, whether that is one source, a mixture, or another job's output."""

from distcap.data.plan.conflicts import check_keys
from distcap.data.plan.media import check_media_keys, media_kind
from distcap.data.plan.mixture import plan_mixture
from distcap.data.plan.replay import output_location, plan_replay
from distcap.data.plan.source import SourcePlanner
from distcap.errors import DistcapError
from distcap.format.plan.data_plan import DataPlan
from distcap.format.plan.model_plan import ModelPlan
from distcap.job.schema import Job, part_jobs


def plan_data(job: Job, model: ModelPlan | None) -> DataPlan:
    """A pure function of the job and its source. It refuses whatever can be known to be wrong."""
    for own in part_jobs(job) or [job]:
        if kind := media_kind(own, model):
            check_media_keys(own, kind)
        check_keys(own)
    if job.data.mix:
        return plan_mixture(job, model)
    if location := output_location(job):
        if media_kind(job, model):
            raise DistcapError(
                "it is an output, which holds no images or sound",
                key="data.source",
                remedy="Name their files.",
            )
        return plan_replay(job, model, location)
    return SourcePlanner(job, model).plan(job.data.budget, job.data.validation_tokens)
