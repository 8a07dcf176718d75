"""The part of a plan that pins the model."""

from typing import Literal

from distcap.store.records import Natural, Record


class ModelPlan(Record):
    name: str
    """A Hub id, an absolute path, or the loader."""
    revision: str | None
    dtype: Literal["float32", "float16", "bfloat16"]
    """The compute dtype."""
    context: Natural | None
    """The most tokens that the model takes."""
    vocab_size: Natural | None
