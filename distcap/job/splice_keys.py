"""The `model.splice` section of a job."""

from typing import Self

from pydantic import Field, model_validator

from distcap.job.fields import Location, Options, Section


class SpliceKeys(Section):
    site: str
    """The activation to replace, such as `resid_post.6`."""
    sae: Location | None = None
    """A SAELens or sparsify folder or Gemma Scope .npz: a path, or the Hub's `OWNER/REPOSITORY[/PATH]`."""
    revision: str | None = None
    """A Hub SAE's branch, tag or commit. The plan pins its commit."""
    loader: str | None = None
    """`package.module:function` that returns any module from rows to rows, in place of `sae`."""
    kwargs: Options = Field(default_factory=dict)
    """Passed to the loader."""
    special: bool = False
    """Replace special tokens' rows too."""

    @model_validator(mode="after")
    def _named_once(self) -> Self:
        if (self.sae is None) == (self.loader is None):
            raise ValueError("give either sae (a path or a Hub id) or loader (package.module:function)")
        if self.kwargs and self.loader is None:
            raise ValueError("kwargs are passed to a loader, and there is none. Remove them")
        if self.revision and self.sae is None:
            raise ValueError("revision is for an SAE on the Hub, and a loader is given. Remove it")
        return self
