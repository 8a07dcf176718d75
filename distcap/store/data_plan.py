"""The part of a plan that says which sequences a job reads, and what a lane reports at its end."""

from typing import Literal

from pydantic import Field

from distcap.store.records import Natural, Record, Split


class TokenPlan(Record):
    """The `tokens` section with every `auto` settled."""

    tokenizer: str
    """A Hub id, or an absolute path."""
    revision: str | None
    vocabulary: str
    """A digest of the tokenizer's vocabulary."""
    vocab_size: Natural
    special_ids: list[Natural]
    length: Natural
    mode: Literal["pack", "truncate", "chunk"]


class Volume(Record):
    """How much one split is expected to hold, over all lanes."""

    sequences: Natural
    tokens: Natural
    """The sum of the samples' lengths."""
    rows: Natural
    """Rows a hook, given `capture.positions`."""
    json_bytes: Natural
    exact: bool
    """False where the figures are extrapolated from a sample of the source."""


class Lane(Record):
    pass


class DataPlan(Record):
    lanes: list[Lane] = Field(min_length=1)
    tokens: TokenPlan | None
    """None where the input is not tokens."""
    volumes: dict[Split, Volume]
    """One entry for each split that the job writes."""


class LaneCounts(Record):
    """What reading one split of one lane, from its start to its end, came to."""

    docs: Natural = 0
    """Documents with a token in a stored sequence."""
    dropped: dict[str, Natural] = Field(default_factory=dict)
    truncated: Natural = 0
    source_bytes: Natural = 0
    """The bytes of the source that the stored sequences stand for."""
    lost_bits: Natural = 0
    """Bits of those bytes that the tokens do not carry."""
    budget_used: Natural = 0
    """In the budget's unit: documents under `max_docs` for the training split, else tokens."""
    exhausted: bool = False
    """The lane has no data left."""
