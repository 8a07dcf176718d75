"""The `model.splice` section of a job."""

from pydantic import Field

from distcap.job.fields import Location, Options, Section


class SpliceKeys(Section):
    site: str
    """The activation to replace, such as `resid_post.6`."""
    sae: Location | None = None
    """The sparse autoencoder: a path or a Hub id."""
    loader: str | None = None
    """`package.module:function` that returns any module, in place of `sae`."""
    kwargs: Options = Field(default_factory=dict)
    """Passed to the loader."""
    special: bool = False
    """Replace special tokens' rows too."""
