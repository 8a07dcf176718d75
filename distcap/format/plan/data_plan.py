"""The part of a plan that says which sequences a job reads, and what a lane reports at its end."""

import itertools
import json
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import xxhash
from pydantic import Field, SerializerFunctionWrapHandler, model_serializer, model_validator

from distcap.format.plan.model_plan import Pinned
from distcap.format.records import Natural, OutputRecord, Split, when_set

Kind = Literal["text", "chat", "ids", "bytes", "arrays", "images", "audio", "sequences"]
"""What a document is. `sequences` are those of another job's output."""
MediaKind = Literal["images", "audio"]

Format = Literal[
    "json", "csv", "tsv", "text", "fasta", "xlsx", "parquet", "arrow", "npy", "hdf5", "uint16", "uint32",
    "bytes", "webdataset", "files",
]  # fmt: skip
"""`files` is no file itself, but many images or sound files: see `SourceFile.listing`."""
_RELEASED_FORMATS = ("json", "csv", "tsv", "text", "parquet", "arrow", "npy", "hdf5", "bytes")
TEXT_FORMATS = frozenset({"json", "csv", "tsv", "text", "fasta"})

Layout = Literal["wrapped", "table", "flat"]
"""Records in an array inside one JSON object; a table as one JSON object; token ids with no documents."""


class TokenPlan(OutputRecord):
    """The `tokens` section with every `auto` settled."""

    tokenizer: str
    """A Hub id, or an absolute path. Empty for ids that are run without one."""
    revision: str | None
    vocabulary: str
    """A digest of the tokenizer's vocabulary."""
    vocab_size: Natural
    special_ids: list[Natural]
    length: Natural
    mode: Literal["pack", "truncate", "chunk"]
    overflow: Literal["keep_start", "keep_end", "drop", "error"] = "keep_start"
    prefix: list[Natural] = Field(default_factory=list)
    """The tokens that every sequence starts with."""
    suffix: list[Natural] = Field(default_factory=list)
    """The tokens that every sequence ends with."""
    separator: Natural | None = None
    """The token between packed documents."""
    reading: Natural = 1
    """The version of the rules by which records become documents, which an output keeps for good.

    1 is verbatim. 2 applies masks, reads tools and lists saved as text, and fits chats to templates.
    """


class MediaPlan(OutputRecord):
    """How images or sound become the model's input."""

    processor: str
    """The name of a class of transformers."""
    settings: dict[str, Any]
    """All that it is built from, so that no rank loads it from anywhere else."""
    origin: Pinned | None = None
    length: int = Field(ge=1)
    """What budgets and cuts count as tokens: an image's patches, or the most steps of 20 ms in a clip."""
    mode: Literal["truncate", "chunk"] = "truncate"
    overflow: Literal["keep_start", "keep_end", "drop", "error"] = "keep_start"
    rate: Natural = 0
    """The model's samples a second."""
    window: Natural | None = None
    """The samples that the processor pads every clip to."""
    input_bytes: Natural = 0
    """Of the model's input for a sample of full length."""


def vocabulary_digest(vocabulary: Mapping[str, int]) -> str:
    entries = sorted((index, token) for token, index in vocabulary.items())
    return xxhash.xxh3_128_hexdigest(json.dumps(entries).encode())


class Volume(OutputRecord):
    """How much one split is expected to hold, over all lanes."""

    sequences: Natural
    tokens: Natural
    """The sum of the samples' lengths."""
    rows: Natural
    """Rows a hook, given `capture.positions`."""
    json_bytes: Natural
    exact: bool
    """False where the figures are extrapolated from a sample of the source."""


class SourceFile(OutputRecord):
    name: str
    """Relative to its folder, so the same wherever the job runs."""
    folder: Natural = 0
    """An index into `Source.folders`."""
    format: Format
    layout: Layout | None = when_set()
    """None is the format's usual one."""
    size: Natural
    version: str | None = None
    """An ETag or a modification time."""
    digest: str | None = None
    """Of a small local file's content, by which a copy with another modification time is recognised."""
    listing: str | None = Field(default=None, exclude_if=lambda listing: listing is None, repr=False)
    """Of the format `files`: their names, pins and kept columns, compressed. `name` is the first one's."""
    count: Natural = Field(default=1, exclude_if=lambda count: count == 1)
    """How many the listing has."""

    @model_serializer(mode="wrap")
    def _for_released_readers(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """They call a plan damaged if it has a format that they do not know, but ignore an unknown field."""
        fields: dict[str, Any] = serialize(self)
        is_known = self.format in _RELEASED_FORMATS
        return fields if is_known else fields | {"format": "text", "read_as": self.format}

    @model_validator(mode="before")
    @classmethod
    def _with_its_own_format(cls, fields: Any) -> Any:
        is_newer = isinstance(fields, dict) and "read_as" in fields
        return fields | {"format": fields["read_as"]} if is_newer else fields


class Source(OutputRecord):
    """The files that `data.source` named when the job was planned."""

    folders: list[str] = Field(default_factory=list)
    """Absolute paths or URLs, without credentials. A file's location is its folder followed by its name."""
    files: list[SourceFile] = Field(default_factory=list)
    repository: str | None = None
    """The Hub dataset that holds the files."""
    revision: str | None = None
    """Its commit, or a digest of the sequences of the output that is the source."""
    metadata: list[SourceFile] = Field(default_factory=list, exclude_if=lambda files: not files)
    """The tables that gave columns to listed files."""

    @property
    def is_remote(self) -> bool:
        return bool(self.repository) or any("://" in folder for folder in self.folders)


class Piece(NamedTuple):
    file: Natural
    """An index into `Source.files`."""
    size: Natural
    """In stored bytes."""
    start: Natural = 0
    """In bytes of a text file, row groups of a Parquet file, or rows of an array."""
    end: Natural | None = None
    """None is the end of the file."""


class Lane(OutputRecord):
    pieces: list[Piece] = Field(default_factory=list)
    budgets: dict[Split, Natural] = Field(default_factory=dict)
    """In the unit of `LaneCounts.budget_used`. A split without one takes the rest of the lane."""
    size: Natural = 0
    """Relative to the other lanes, where it has no pieces to tell that."""
    wave: Natural = 0
    """A small budget reaches only the lanes of the first waves."""
    load: Natural = 1
    """Its work, relative to the other lanes, by which ranks are spread over them."""


class SourceSize(OutputRecord):
    """An estimate of what the whole source gives."""

    tokens: Natural = 0
    docs: Natural = 0


class Part(OutputRecord):
    """One source of a mixture. The budgets of its lanes are those of the mixture's own."""

    name: str
    weight: float = Field(gt=0, allow_inf_nan=False)
    data: "DataPlan"


class DataPlan(OutputRecord):
    source: Source = Field(default_factory=Source)
    kind: Kind = "text"
    column: str | None = None
    seven_bit: bool = False
    """The tokens carry only 7 bits of each source byte."""
    shuffle: Literal["windows", "growing_windows", "records"] = "windows"
    """Lanes shuffle their own pieces in windows, or each takes the records that a hash deals to it."""
    window: Natural = 0
    """The bytes of documents that are shuffled together."""
    lanes: list[Lane] = Field(min_length=1)
    whole: SourceSize = Field(default_factory=SourceSize)
    wave_depth: Natural = 0
    """The millionths of their lanes that a wave gives before the next one begins."""
    carries_over: bool = False
    """A lane's validation budget is less by what the lanes before it took beyond theirs."""
    parts: list[Part] = Field(default_factory=list)
    """Of a mixture, whose lanes are theirs, one part after another."""
    tokens: TokenPlan | None
    """None where the input is not tokens."""
    media: MediaPlan | None = when_set()
    volumes: dict[Split, Volume]
    """One entry for each split that the job writes."""

    @property
    def part_lanes(self) -> list[range]:
        ends = itertools.accumulate((len(part.data.lanes) for part in self.parts), initial=0)
        return [range(start, end) for start, end in itertools.pairwise(ends)]

    @property
    def part_plans(self) -> "list[DataPlan]":
        """Each part as a plan of its own, with the mixture's budgets."""
        plans = []
        for part, numbers in zip(self.parts, self.part_lanes, strict=True):
            lanes = [
                own.model_copy(update=self.lanes[number].model_dump(include={"budgets", "load"}))
                for own, number in zip(part.data.lanes, numbers, strict=True)
            ]
            tokens = part.data.tokens
            if tokens and tokens.tokenizer and self.tokens:  # Its folder may have moved.
                tokens = tokens.model_copy(update={"tokenizer": self.tokens.tokenizer})
            plans.append(part.data.model_copy(update={"lanes": lanes, "tokens": tokens}))
        return plans

    def with_loads(self, loads: Sequence[int]) -> "DataPlan":
        lanes = [lane.model_copy(update={"load": load}) for lane, load in zip(self.lanes, loads, strict=True)]
        return self.model_copy(update={"lanes": lanes})

    def with_revision(self, revision: str | None) -> "DataPlan":
        source = self.source.model_copy(update={"revision": revision or self.source.revision})
        return self.model_copy(update={"source": source})

    def with_budgets(self, split: Split, budgets: Sequence[int | None]) -> "DataPlan":
        lanes = []
        for lane, budget in zip(self.lanes, budgets, strict=True):
            others = {name: amount for name, amount in lane.budgets.items() if name != split}
            lanes.append(
                lane.model_copy(update={"budgets": others | ({} if budget is None else {split: budget})})
            )
        return self.model_copy(update={"lanes": lanes})


class LaneCounts(OutputRecord):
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
