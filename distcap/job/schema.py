"""The job as a whole, and the messages for a job that is not valid."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from pydantic import Field, ValidationError, model_validator
from pydantic_core import ErrorDetails

from distcap.errors import DistcapError
from distcap.job.keys.adapt import AdaptKeys
from distcap.job.keys.data import DataKeys, TokenKeys
from distcap.job.keys.fields import Count, Location, Section, Size, UnknownKeyError
from distcap.job.keys.generation import GenerationKeys
from distcap.job.keys.model import CaptureKeys, ModelKeys
from distcap.job.keys.run import RunKeys
from distcap.job.overrides import overridden
from distcap.job.secrets import redacted
from distcap.job.yaml_text import read_yaml

_SECTIONS: dict[str, type[Section]] = {
    "model": ModelKeys,
    "data": DataKeys,
    "tokens": TokenKeys,
    "generation": GenerationKeys,
    "capture": CaptureKeys,
    "run": RunKeys,
}
LENT_PREFIX = "in-memory "
"""Of `model.loader` where the module is lent. Nothing can load that one again."""


@dataclass(eq=False)
class Lent:
    """The caller's own objects, which `distcap.capture` attaches to a job in place of names to load."""

    module: Any = None
    tokenizer: Any = None
    structure: Any = None
    """The module's sites, once it has been traced."""
    verdict: Any = None
    """What the trial found. It is not repeated while this is set."""


class ShardKeys(Section):
    size: Size = 512_000_000
    """An upper target. A shard holds at least one sequence, and a small job's shards are smaller."""


class Job(Section):
    """What to capture, from which data, and where to put it. docs/job-file.md lists the keys."""

    output: Location
    """A folder, or any fsspec URL."""
    seed: Count = 42
    """Decides the lanes and the shuffle."""
    model: ModelKeys | None = None
    """Leave it out for a job that only tokenises."""
    data: DataKeys
    """Where documents come from."""
    tokens: TokenKeys = Field(default_factory=TokenKeys)
    """How documents become sequences."""
    generation: GenerationKeys | None = None
    """Let the model write a response to each document, and capture prompt and response."""
    capture: CaptureKeys = Field(default_factory=CaptureKeys)
    """Which rows are stored, and how."""
    shards: ShardKeys = Field(default_factory=ShardKeys)
    """How the output is cut."""
    run: RunKeys = Field(default_factory=RunKeys)
    """May change between restarts. All else but `output` is fingerprinted."""
    adapt: AdaptKeys | None = None
    """For `distcap adapt` only."""
    _lent: Lent | None = None

    @classmethod
    def from_file(cls, path: str | os.PathLike[str], overrides: Iterable[str] = ()) -> "Job":
        """Read a YAML job file, and apply `key.path=value` overrides."""
        return parse_job(overridden(read_settings(Path(path)), overrides))

    @property
    def new_tokens(self) -> int:
        """The most that the model adds to a sequence."""
        return self.generation.max_new_tokens if self.generation else 0

    @model_validator(mode="after")
    def _has_work(self) -> Self:
        if not self.data.source and not self.data.mix:
            raise ValueError("data.source is missing. Add it to the job")
        if self.model is None and self.capture.hooks:
            raise ValueError("capture.hooks needs a model. Set model.name")
        if self.model is None and self.tokens.tokenizer is None:
            raise ValueError(
                "the job needs model.name and capture.hooks, or tokens.tokenizer to only tokenise"
            )
        if self.model is not None and not self.capture.hooks and self.adapt is None:
            raise ValueError("capture.hooks is missing. Name a site, as in capture.hooks=[resid_post.0]")
        if self.generation is not None and self.model is None:
            raise ValueError("generation needs a model. Set model.name and capture.hooks")
        if self.adapt is not None and (self.generation or (self.model and self.model.edits)):
            raise ValueError("adapt trains on given text, with no generation or model.edits. Remove them")
        return self


def part_jobs(job: Job) -> list[Job]:
    """Each part of `data.mix` as the job's only source. `data.mix` stays, to show that it is a part."""
    jobs = []
    for part in job.data.mix:
        own = part.model_dump(exclude_defaults=True, exclude={"name", "weight"})
        data = job.data.model_copy(update={key: getattr(part, key) for key in own})
        # Turns are built from columns only for a part that does not say what its documents are.
        turns = {"user": None, "assistant": None} if data.column or data.kind != "auto" else {}
        tokens = job.tokens.model_copy(update={"chat": job.tokens.chat.model_copy(update=turns)})
        jobs.append(job.model_copy(update={"data": data, "tokens": tokens}))
    return jobs


def with_data(job: Job, **keys: object) -> Job:
    """The job with other values for these `data` keys, which are not validated."""
    return job.model_copy(update={"data": job.data.model_copy(update=keys)})


def is_lent(job: Job) -> bool:
    """Whether it runs for `distcap.capture`, which leaves the caller's process as it was."""
    return job._lent is not None


def lent_to(job: Job) -> Lent:
    """For any other job an empty one, which remembers nothing."""
    return job._lent or Lent()


def with_lent(job: Job, lent: Lent) -> Job:
    job = job.model_copy()
    job._lent = lent
    return job


def read_settings(path: Path) -> dict[str, Any]:
    settings = read_yaml(path)
    if not isinstance(settings, dict):
        raise DistcapError(f"{path} holds no job. It needs keys such as output, model, data and capture.")
    return settings


def parse_job(settings: Job | Mapping[str, Any]) -> Job:
    if isinstance(settings, Job):
        return settings
    try:
        return Job.model_validate(settings)
    except ValidationError as error:
        # The first problem only: a union reports one mistake once for each of its members.
        raise _refusal(error.errors()) from None


def _refusal(problems: list[ErrorDetails]) -> DistcapError:
    problem = problems[0]
    key = redacted(_key(problem))
    cause = problem.get("ctx", {}).get("error")
    if isinstance(cause, UnknownKeyError):
        homes = [name for name, section in _SECTIONS.items() if not key and cause.key in section.model_fields]
        remedy = f"It belongs under {' or '.join(homes)}." if homes else str(cause)
        return DistcapError("unknown key", key=redacted(f"{key}.{cause.key}".lstrip(".")), remedy=remedy)
    if problem["type"] == "missing":
        missing = "data.source" if key == "data" else key
        return DistcapError(f"{missing} is missing", remedy="Add it to the job.")
    if problem["type"] in ("model_type", "dict_type"):
        return DistcapError("expected keys under it, as in {key: value}.", key=key or "the job")
    of_this_key = [other for other in problems if _key(other) == _key(problem)]
    if cause is not None and len(of_this_key) == 1:
        return DistcapError(redacted(f"{cause}."), key=key)
    remedy = f"It should be {', or '.join(dict.fromkeys(map(_expected, of_this_key)))}."
    return DistcapError(redacted(f"{problem['input']!r} is not allowed"), key=key, remedy=remedy)


def _key(problem: ErrorDetails) -> str:
    # Besides keys, a location names the member of a union that was tried.
    parts = [str(part) for part in problem["loc"]]
    return ".".join(p for p in parts if "[" not in p and p not in ("bool", "int", "str", "constrained-int"))


def _expected(problem: ErrorDetails) -> str:
    if problem["type"] == "value_error":
        return "a whole number"
    if problem["type"].startswith("bool"):
        return "true or false"
    if problem["type"].endswith("too_short"):
        return "something, not empty"
    return problem["msg"].removeprefix("Input should be ").split(", unable")[0]
