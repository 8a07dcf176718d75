"""The `data` and `tokens` sections of a job."""

import json
import re
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from distcap.job.keys.fields import (
    AUTO_OR_COUNT,
    Count,
    Location,
    Options,
    PositiveCount,
    Section,
    Size,
    listed,
)

TEMPLATE_PART = re.compile(r"\{\{|\}\}|\{([^{}]+)\}")
"""A doubled brace, or a column's name between braces."""


def _template(text: object) -> object:
    if isinstance(text, dict):
        raise ValueError("expected text. Put quotes around a template that starts with a brace")
    if isinstance(text, str) and re.search("[{}]", TEMPLATE_PART.sub("", text)):
        raise ValueError(f"{text!r} has a brace that names no column. Write {{{{ or }}}} for a brace itself")
    return text


def _as_texts(value: object) -> list[str]:
    items = listed(value)
    if any(isinstance(item, dict | list | tuple) for item in items):
        raise ValueError("expected a value or a list of values. Write a nested column as meta.name: VALUE")
    return [json.dumps(item) if isinstance(item, bool | None) else str(item) for item in items]


def _known_steps(steps: list[str]) -> list[str]:
    number = r"(\d+\.?\d*|\.\d+)(e[-+]?\d{1,2})?"
    for step in steps:
        if not re.fullmatch(rf"(clip|gaussian|sparsify):{number}|quantize:(1|8|16)", step):
            raise ValueError(
                f"{step!r} is not a step. Use clip:B, gaussian:S, sparsify:P or quantize:1, 8 or 16"
            )
        if step.startswith("sparsify") and float(step.partition(":")[2]) > 100:
            raise ValueError(f"{step!r} keeps more than everything. Give a percentage from 0 to 100")
    if any(step.startswith("quantize") for step in steps[:-1]):
        raise ValueError("quantize leaves no numbers for a later step. Put it last")
    return steps


def _known_encoding(name: str) -> str:
    try:
        "".encode(name)
    except (LookupError, ValueError):
        raise ValueError(
            f"{name!r} is not a text encoding. Use a name such as utf-8, utf-16 or cp1251"
        ) from None
    return name


def _one_character(delimiter: str) -> str:
    delimiter = "\t" if delimiter.lower() in ("tab", "\\t") else delimiter
    if len(delimiter) != 1 or delimiter in '"\r\n':
        raise ValueError(f"{delimiter!r} is not a delimiter. Give one character, such as ';', or tab")
    return delimiter


class BytesKeys(Section):
    chunk: Size = 512
    """Bytes a document. A short last chunk is not padded."""
    codec: Literal["hex", "latin1"] = "hex"
    """How bytes are spelt as text."""
    group: PositiveCount | None = None
    """Bytes between separators. Default: the element size."""
    separator: str = " "
    """What stands between groups: any string, or `none`."""
    ascii: bool = False
    """Keep 7 bits of each byte, and account for the lost one."""
    sample_files: PositiveCount | None = None
    """Read only this many files, chosen by the seed."""
    preprocess: Annotated[list[str], BeforeValidator(listed), AfterValidator(_known_steps)] = Field(
        default_factory=list
    )
    """Applied in order: `clip:B`, `gaussian:S`, `sparsify:P`, `quantize:BITS`."""


class SourceKeys(Section):
    """What a source is, and how to read it."""

    source: Annotated[list[Location], Field(min_length=1), BeforeValidator(listed)]
    """A Hub id, file, folder, glob, URL, list of files, another job's output, or `demo`."""
    config: str | None = None
    """A Hub dataset's configuration."""
    split: str = "train"
    """Which split of the source to read."""
    files: Annotated[list[str], BeforeValidator(listed)] = Field(default_factory=list)
    """Globs that name files inside a Hub dataset."""
    revision: str | None = None
    """A Hub dataset's branch, tag or commit. The plan pins its commit."""
    format: Literal[
        "auto", "csv", "tsv", "json", "text", "parquet", "arrow", "npy", "hdf5", "xlsx", "fasta",
        "webdataset", "uint16", "uint32",
    ] = "auto"  # fmt: skip
    """`auto` goes by each file's name, or else its content. `uint16` and `uint32` are flat token ids."""
    kind: Literal["auto", "ids", "bytes", "arrays", "images", "audio"] = "auto"
    """`auto` takes images or sound for a model of those, and else text, chats or ids, as the column has."""
    column: str | None = None
    """The column, or HDF5 dataset, to read. Default: the one obvious column."""
    keep: Annotated[list[str], BeforeValidator(listed)] = Field(default_factory=list)
    """Columns copied to each sample's JSON. `"*"` is every column but the document's own."""
    templates: dict[str, Annotated[str, BeforeValidator(_template)]] = Field(default_factory=dict)
    """New columns, made of others: text with `{column}`, and with `{{` and `}}` for braces."""
    where: dict[str, Annotated[list[str], BeforeValidator(_as_texts)]] = Field(default_factory=dict)
    """Keep a document only if each column has the value, or one of the values, compared as text."""
    shuffle: bool = True
    """Shuffle documents by the seed."""
    lanes: Annotated[int | Literal["auto"], AUTO_OR_COUNT] = "auto"
    """How many independent streams the source is divided into."""
    encoding: Annotated[str, AfterValidator(_known_encoding)] | None = None
    """The encoding of text files. Default: detected."""
    delimiter: Annotated[str, AfterValidator(_one_character)] | None = None
    """The delimiter of CSV files. Default: detected."""
    text_unit: Literal["line", "file"] = "line"
    """What one document of plain text is."""
    on_bad_row: Literal["error", "skip"] = "error"
    """Whether a malformed record stops the job, or is dropped and counted."""
    max_doc_bytes: Size = 64_000_000
    """A larger document counts as malformed."""
    bytes: BytesKeys = Field(default_factory=BytesKeys)
    """How `kind: bytes` turns files into text."""

    @property
    def keeps_all(self) -> bool:
        return "*" in self.keep

    @property
    def labels(self) -> tuple[str, ...]:
        """The columns that `keep` and `where` name."""
        return (*(name for name in self.keep if name != "*"), *self.where)


class PartKeys(SourceKeys):
    name: Annotated[str, Field(min_length=1)]
    """What its samples and totals are marked with."""
    weight: Annotated[float, Field(gt=0)]
    """Its share of the budget and of `validation_tokens`, relative to the other parts'."""


class DataKeys(SourceKeys):
    source: Annotated[list[Location], BeforeValidator(listed)] = Field(default_factory=list)
    """A Hub id, file, folder, glob, URL, list of files, another job's output, or `demo`. Or give `mix`."""
    max_tokens: PositiveCount | None = None
    """The training split's budget in input tokens, rounded up to whole sequences."""
    max_docs: PositiveCount | None = None
    """The training split's budget in documents that pass the filters."""
    validation_tokens: Count = 0
    """The size of a validation split that has no document in common with training."""
    mix: list[PartKeys] = Field(default_factory=list)
    """Several sources, in place of `source`. Each takes or inherits the keys above, budgets aside."""

    @property
    def budget(self) -> int | None:
        return self.max_tokens or self.max_docs

    @model_validator(mode="after")
    def _one_budget(self) -> Self:
        if self.max_tokens and self.max_docs:
            raise ValueError("max_tokens and max_docs are both set. Keep one, and set the other to null")
        return self

    @model_validator(mode="after")
    def _source_or_mix(self) -> Self:
        if self.source and self.mix:
            raise ValueError("source and mix are both set. Make the source a part of the mix")
        if self.mix and not self.budget:
            raise ValueError("mix needs a budget for its weights to share out. Set max_tokens or max_docs")
        if len({part.name for part in self.mix}) < len(self.mix):
            raise ValueError("two parts of mix have one name. Rename one")
        return self


class ChatKeys(Section):
    user: str | None = None
    """The column that holds the user's turn."""
    assistant: str | None = None
    """The column that holds the assistant's turn."""
    system: str | None = None
    """A system prompt."""
    generation_prompt: Literal["auto"] | bool = "auto"
    """`auto` adds the generation prompt when the user spoke last."""
    kwargs: Options = Field(default_factory=dict)
    """Passed to the chat template."""


class TokenKeys(Section):
    tokenizer: Location | None = None
    """A Hub id or folder; for images or sound, that of a processor. Default: the model's."""
    length: PositiveCount | None = None
    """Tokens a sequence. Default: the model's context, at most 1024. Of sound, steps of 20 ms."""
    mode: Literal["pack", "truncate", "chunk"] | None = None
    """Default: `pack`, but `truncate` for chats, non-causal models, and rows that stand for a document."""
    min_length: PositiveCount = 1
    """`truncate` and `chunk` drop shorter sequences."""
    overflow: Literal["auto", "keep_start", "keep_end", "drop", "error"] = "auto"
    """For a long document in `truncate`. `auto`: `keep_start`, or `error` if positions count from the end."""
    bos: Literal["auto"] | bool = "auto"
    """Whether sequences start with BOS."""
    separator: Literal["auto", "none"] | Count = "auto"
    """The token between packed documents: `auto` for BOS, `none`, or a token id."""
    chat: ChatKeys = Field(default_factory=ChatKeys)
    """How documents go through the chat template."""
    gzip_ratio: bool = False
    """Record each sequence's gzip size over its raw size."""
