"""Refuses keys that a job's kind of data would ignore or contradict."""

from collections.abc import Iterable
from typing import Any

from distcap.errors import DistcapError
from distcap.format.job_rows import JobRows
from distcap.format.plan.data_plan import TEXT_FORMATS, Kind, Source
from distcap.job.keys.fields import Section
from distcap.job.schema import Job


def given_keys(section: Section) -> dict[str, Any]:
    """The keys that are not at their defaults."""
    return section.model_dump(exclude_defaults=True)


def refuse_given(section: Section, prefix: str, keys: Iterable[str], reason: str) -> None:
    given = given_keys(section)
    for key in keys:
        if key in given:
            raise DistcapError(f"{prefix}.{key} does not apply: {reason}. Remove it.")


def check_keys(job: Job) -> None:
    """What can be refused before the source is looked at."""
    data, chat = job.data, job.tokens.chat
    _check_generation(job)
    if data.kind == "bytes":
        keys = ("column", "keep", "templates", "where", "text_unit", "format")
        refuse_given(data, "data", keys, "data.kind=bytes reads files, which have no columns or lines")
    else:
        refuse_given(data, "data", ["bytes"], "it needs data.kind=bytes")
    if data.text_unit == "file" and data.format != "text":
        refuse_given(data, "data", ["format"], "data.text_unit=file reads each file as plain text")
    if data.kind == "arrays":
        reason = "data.kind=arrays has no tokens"
        refuse_given(job.tokens, "tokens", given_keys(job.tokens), reason)
        refuse_given(data, "data", ("max_tokens", "validation_tokens", "text_unit"), reason)
        refuse_given(job.capture, "capture", ["positions", "mask"], reason)
    if data.kind != "auto" and not data.mix:
        refuse_given(job.tokens, "tokens", ["chat"], f"data.kind={data.kind} holds no conversations")
    if chat.assistant and not chat.user:
        raise DistcapError(
            "tokens.chat.assistant needs a turn to answer. Name its column in tokens.chat.user."
        )
    if chat.user:
        refuse_given(data, "data", ["column"], "tokens.chat.user names the column")


def _check_generation(job: Job) -> None:
    if job.generation is None:
        return
    rows = JobRows.of(job)
    if job.tokens.mode not in (None, "truncate"):
        raise DistcapError(
            "with generation, each document is one prompt", key="tokens.mode", remedy="Remove it."
        )
    if "assistant" in rows.marks:
        problem = "positions=assistant marks the turns of a given chat, and not what the model writes"
        raise DistcapError(problem, key="generation", remedy="Use response.")
    for selection in rows.captured:
        if selection.counts_from_the_end and selection.counts_from_the_start:
            problem = f"positions={selection} may hold no token once the response is written"
            raise DistcapError(problem, key="generation", remedy="Count both bounds from the same end.")
    for selection in rows.edited:
        if selection.depends_on_length:
            raise DistcapError(
                f"positions={selection} counts from the end, which moves while the model generates",
                key="model.edits",
                remedy="Use prompt, response, a marked word, or indices from the start.",
            )


def check_source(job: Job, source: Source) -> None:
    formats = {file.format for file in (*source.files, *source.metadata)}
    if not formats & {"csv", "tsv"}:
        refuse_given(job.data, "data", ["delimiter"], "the source has no .csv or .tsv file")
    if not formats & TEXT_FORMATS:
        refuse_given(job.data, "data", ["encoding"], "the source has no text file")


def check_kind(job: Job, kind: Kind, column: str | None) -> None:
    rows = JobRows.of(job)
    if kind not in ("text", "chat") and (asking := next((each for each in rows.every if each.columns), None)):
        raise DistcapError(
            f"capture.positions={asking} is for text, and the source holds {kind}. Use an index or a slice."
        )
    if kind == "chat":
        return
    advice = "Name a column of messages in data.column, or wrap plain columns with tokens.chat.user."
    holds = f"column {column!r} holds {kind}, not conversations"
    if "chat" in given_keys(job.tokens) and not job.data.mix:
        raise DistcapError(f"tokens.chat does not apply: {holds}. {advice}")
    if asking := rows.needs_turns:
        raise DistcapError(f"capture.positions={asking.positions} is for chats, and {holds}. {advice}")
