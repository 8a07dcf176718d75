"""The part of a plan that pins the model."""

from typing import Literal

from pydantic import Field

from distcap.format.records import Natural, OutputRecord, when_set

ComputeDtype = Literal["float32", "float16", "bfloat16"]
Modality = Literal["tokens", "images", "audio"]


class Pinned(OutputRecord):
    """A Hub repository at one commit, or a folder with the files that it held."""

    name: str
    """A Hub id, an absolute path, or the loader."""
    revision: str | None
    files: dict[str, str] = Field(default_factory=dict)
    """A digest of each local file that decides the weights; for a loader, one of the weights themselves."""


class Decoding(OutputRecord):
    """What `generation` takes from the checkpoint's own settings."""

    end_ids: list[Natural]
    repetition_penalty: float = Field(gt=0, allow_inf_nan=False)
    suppressed_ids: list[Natural]


class ModelPlan(Pinned):
    dtype: ComputeDtype
    """The compute dtype."""
    context: Natural | None
    """The most tokens that the model takes."""
    vocab_size: Natural | None
    blocks: Natural | None = None
    """Those of the whole language model, loaded or not, where its configuration says."""
    bidirectional: bool = False
    """The model is known not to be causal."""
    takes: Modality = "tokens"
    """What it is made for. Any model can be given arrays."""
    patch: Natural | None = when_set()
    """The side of an image's patches, in pixels."""
    adapter: Pinned | None = None
    splice: Pinned | None = None
    """An SAE's `files` are its weights and then any settings, also where it is on the Hub."""
    saes: dict[str, Pinned] = Field(default_factory=dict)
    """Those of the hooks, by the job's name for each."""
    vectors: dict[str, Pinned] = Field(default_factory=dict)
    """Likewise, those of the edits."""
    decoding: Decoding | None = None
