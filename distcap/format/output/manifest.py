"""manifest.json: the whole of a complete output, in one record."""

from typing import Literal, Self

from pydantic import Field, model_validator

from distcap.format.names import MANIFEST_PATH
from distcap.format.plan.data_plan import TokenPlan
from distcap.format.plan.hooks import Hooks
from distcap.format.plan.job_plan import StoredJob
from distcap.format.plan.model_plan import Modality, ModelPlan
from distcap.format.plan.selections import Selections
from distcap.format.records import Natural, OutputRecord, Split, VersionedRecord, find_record, when_set
from distcap.format.row_selection import RowSelection
from distcap.format.shard.receipt import ShardEntry
from distcap.job.keys.rows import Pool, Positions
from distcap.storage.folder import Folder


class Totals(OutputRecord):
    docs: Natural
    sequences: Natural
    tokens: Natural
    rows: dict[str, Natural]
    bytes: Natural
    source_bytes: Natural


class Shortfall(OutputRecord):
    unit: Literal["tokens", "docs"]
    asked: Natural
    got: Natural
    source_exhausted: bool
    """False if other lanes had data left."""
    parts: list[str] = Field(default_factory=list, exclude_if=lambda parts: not parts)
    """Those of a mixture that fell short. No part makes up for another."""


class PartTotals(OutputRecord):
    weight: float
    mode: str | None
    totals: dict[Split, Totals]


class LatentCounts(OutputRecord):
    """Of a hook with an SAE. `l0` and `dead` leave out special tokens' rows, unless there are no others."""

    l0: float
    """The mean number of latents above zero, stored or not."""
    dead: Natural
    """Latents that are zero in every stored row."""
    rows_over_k: Natural
    """Rows that had more latents than the store's K, and kept the largest."""


class Manifest(VersionedRecord):
    fingerprint: str
    job: StoredJob
    model: ModelPlan | None
    tokens: TokenPlan | None
    positions: Positions
    pool: Pool | None = when_set()
    mask: Positions | None = when_set()
    hooks: Hooks
    totals: dict[Split, Totals]
    parts: dict[str, PartTotals] = Field(default_factory=dict)
    """Of a mixture, by name."""
    dropped: dict[str, Natural]
    truncated: Natural
    shortfall: dict[Split, Shortfall]
    """Only the splits that fell short of their budget."""
    measures: dict[Split, dict[str, float]]
    latents: dict[Split, dict[str, LatentCounts]] = Field(default_factory=dict)
    shards: list[ShardEntry]

    @property
    def rows(self) -> RowSelection:
        return RowSelection(self.positions, self.pool)

    @property
    def selections(self) -> Selections:
        return Selections(self.hooks, self.rows, None if self.mask is None else RowSelection(self.mask))

    @property
    def media(self) -> Modality | None:
        """`images` or `audio`, if the documents are."""
        is_media = any(hook.geometry for hook in self.hooks.values())
        return self.model.takes if self.model and is_media else None

    @model_validator(mode="after")
    def _shards_are_plausible(self) -> Self:
        # Readers size their buffers by these counts, so none may claim more than its bytes can hold.
        row_bytes = {name: hook.row_bytes for name, hook in self.hooks.items()}
        all_hooks = sum(row_bytes.values())
        for entry in self.shards:
            if isinstance(entry.rows, int):
                least = entry.rows * all_hooks
            else:
                least = sum(entry.rows_of(name) * size for name, size in row_bytes.items())
            if max(least, 512 * entry.sequences, 4 * entry.tokens, entry.special_rows) > entry.bytes:
                raise ValueError(f"{entry.path} is too small for its counts")
        if len({entry.path for entry in self.shards}) < len(self.shards):
            raise ValueError("a shard is listed twice")
        return self


def find_manifest(folder: Folder) -> Manifest | None:
    return find_record(Manifest, folder, MANIFEST_PATH)
