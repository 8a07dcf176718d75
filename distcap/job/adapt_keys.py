"""The `adapt` section of a job."""

from distcap.job.fields import Section


class AdaptKeys(Section):
    lr: float = 5e-5
    """AdamW's learning rate."""
