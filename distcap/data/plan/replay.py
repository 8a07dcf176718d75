"""Plans a job whose source is another job's output."""

import itertools
import os
from typing import Any

from distcap.data.plan.conflicts import given_keys
from distcap.data.plan.estimate import Amounts, measure
from distcap.data.plan.tokens import choose_tokenizer, fit_to_model, with_responses
from distcap.data.sources.names import extension
from distcap.data.stream.replay import Replay, open_source, source_splits
from distcap.data.stream.tokens.tokenizer import Tokenizer
from distcap.errors import DistcapError, FailureError
from distcap.format.job_rows import JobRows
from distcap.format.names import PLAN_PATH
from distcap.format.output.manifest import Manifest, Totals
from distcap.format.output.reader import Output
from distcap.format.output.revisions import sequences_digest
from distcap.format.plan.budgets import lane_budgets
from distcap.format.plan.data_plan import DataPlan, Lane, LaneCounts, Source, TokenPlan, Volume
from distcap.format.plan.job_plan import read_plan
from distcap.format.plan.model_plan import ModelPlan
from distcap.format.records import Split
from distcap.format.row_selection import RowSelection
from distcap.format.shard.receipt import ShardEntry
from distcap.job.fingerprint import stored_settings
from distcap.job.schema import Job
from distcap.job.secrets import redacted
from distcap.storage.opening import open_folder

_MEASURED_SAMPLES = 256
_OWN_KEYS = {"source", "split", "max_tokens", "max_docs", "shuffle", "tokenizer", "gzip_ratio"}


def output_location(job: Job) -> str | None:
    """Where the source is, without credentials, if it is a distcap output."""
    given = job.data.source[0].removeprefix("file://")
    if len(job.data.source) > 1 or given.startswith("hf://"):
        return None
    if "://" not in given:
        folder = os.path.abspath(os.path.expanduser(given))
        return folder if os.path.isfile(os.path.join(folder, PLAN_PATH)) else None
    if extension(given.rstrip("/")).isalpha() or "*" in given or "?" in given:
        return None
    try:
        is_an_output = open_folder(given, job.run.source_options, job.run.retry_seconds).exists(PLAN_PATH)
    except FailureError:
        raise
    except DistcapError:
        return None  # Listing it as files tells what is wrong, in a source's terms.
    return redacted(given) if is_an_output else None


def plan_replay(job: Job, model: ModelPlan | None, location: str) -> DataPlan:
    output = open_source(job, location)
    manifest, theirs = output.manifest, read_plan(output.folder)
    if manifest.tokens is None or theirs.data is None:
        raise DistcapError(
            f"data.source: {location} holds no tokenised sequences. Name that job's own source."
        )
    _check_settings(job, manifest, manifest.tokens, location)
    _check_positions(job, output, manifest.tokens, location)
    chosen = choose_tokenizer(job, model) if manifest.tokens.tokenizer else None
    if chosen and Tokenizer(*chosen, job).vocabulary != manifest.tokens.vocabulary:
        raise DistcapError(
            f"data.source: {location} was tokenised with {manifest.tokens.tokenizer}, and {chosen[0]} has "
            "another vocabulary. Tokenise the original source again for it."
        )
    length = with_responses(manifest.tokens.length, job, model)
    plan = DataPlan(
        source=Source(folders=[location], revision=sequences_digest(manifest)),
        kind="sequences",
        seven_bit=theirs.data.seven_bit,
        lanes=[Lane()] * theirs.lane_count,
        tokens=fit_to_model(manifest.tokens.model_copy(update={"length": length}), model),
        volumes={},
    )
    plan = _with_budget(job, manifest, plan)
    replay = Replay(job, plan)
    volumes = {split: _volume(job, manifest, plan, replay, split) for split in source_splits(job, manifest)}
    return plan.model_copy(update={"volumes": volumes})


def _check_settings(job: Job, manifest: Manifest, tokens: TokenPlan, location: str) -> None:
    """A key may repeat what the source was made with, so that one job file serves both jobs."""
    separator = "none" if tokens.separator is None else tokens.separator
    settled: dict[str, Any] = tokens.model_dump() | {"separator": separator, "bos": bool(tokens.prefix)}
    settings = stored_settings(job)
    for name, section in (("data", job.data), ("tokens", job.tokens)):
        for key in sorted(given_keys(section).keys() - _OWN_KEYS):
            here, there = settings[name][key], manifest.job.get(name, {}).get(key)
            if here not in (there, settled.get(key, there)):
                raise DistcapError(
                    f"{name}.{key} is {here}, but {location} holds finished sequences, made with "
                    f"{settled.get(key, there)}. Remove the key, or start from that job's own source."
                )
    docs = manifest.totals[source_splits(job, manifest)["train"]].docs
    if job.data.max_docs and job.data.max_docs < docs and tokens.mode != "truncate":
        raise DistcapError(
            f"data.max_docs: the sequences of {location} do not end where documents do. Use data.max_tokens."
        )


def _check_positions(job: Job, output: Output, tokens: TokenPlan, location: str) -> None:
    rows, manifest = JobRows.of(job), output.manifest
    (first,) = output.samples(manifest.shards[0], which=[0])
    if rows.generates and ("response" in first.json or tokens.mode != "truncate"):
        why = "already have responses" if "response" in first.json else f"were made in {tokens.mode} mode"
        remedy = "Name that job's own source, or remove the section."
        raise DistcapError(f"the sequences of {location} {why}", key="generation", remedy=remedy)
    recorded = {*first.json.get("marks", ()), *({"response"} & first.json.keys())}
    recorded |= {"assistant"} if manifest.rows == RowSelection("assistant") else set()
    for mark, asking in rows.marks.items():
        if mark not in recorded:
            what = "the assistant's turns" if mark == "assistant" else f"which tokens are {mark}"
            raise DistcapError(
                f"capture.positions: {location} does not record {what}. "
                f"Make it with capture.positions={asking.positions} too, or with that as capture.mask."
            )
    if (alone := rows.stands_alone) and tokens.mode != "truncate" and job.tokens.mode is None:
        raise DistcapError(
            f"capture.positions={alone} is meant for one document a sequence, and {location} was made "
            f"in {tokens.mode} mode. Make it with truncate, or set tokens.mode={tokens.mode} to go on."
        )
    cut = tokens.overflow
    if rows.generates and manifest.truncated and cut == "keep_start" and job.tokens.overflow == "auto":
        raise DistcapError(
            f"{manifest.truncated:,} prompts of {location} lost their end",
            key="generation",
            remedy="Make it with another tokens.overflow, or set tokens.overflow=keep_start to go on.",
        )
    if manifest.truncated and (moved := rows.moved_by(cut)) and job.tokens.overflow == "auto":
        raise DistcapError(
            f"capture.positions={moved}: {manifest.truncated:,} documents of {location} lost their "
            f"{'last' if cut == 'keep_start' else 'first'} token. Make it with another tokens.overflow, "
            f"or set tokens.overflow={cut} to go on."
        )


def _with_budget(job: Job, manifest: Manifest, plan: DataPlan) -> DataPlan:
    data, split = job.data, source_splits(job, manifest)["train"]
    totals, in_docs = manifest.totals[split], data.max_docs is not None
    budget = data.max_docs or data.max_tokens
    repeats_theirs = split == "train" and not in_docs and budget == manifest.job["data"].get("max_tokens")
    sizes = [0] * len(plan.lanes)
    for entry in manifest.shards:
        if entry.split == split:
            sizes[entry.shard.lane.number] += entry.sequences if in_docs else _tokens_of(entry, job)
    plan = plan.model_copy(update={"lanes": [Lane(size=size, load=size) for size in sizes]})
    if budget is None or repeats_theirs or budget >= (totals.docs if in_docs else _tokens_of(totals, job)):
        return plan
    ends = {lane: LaneCounts(exhausted=True) for lane, size in enumerate(sizes) if not size}
    return plan.with_budgets("train", lane_budgets(plan, budget, in_docs, ends=ends))


def _tokens_of(stored: ShardEntry | Totals, job: Job) -> int:
    return stored.tokens + stored.sequences * job.new_tokens


def _volume(job: Job, manifest: Manifest, plan: DataPlan, replay: Replay, split: Split) -> Volume:
    totals = manifest.totals[source_splits(job, manifest)[split]]
    samples = itertools.chain.from_iterable(replay.read(split, lane, None) for lane in range(len(plan.lanes)))
    part = measure(itertools.islice(samples, _MEASURED_SAMPLES), JobRows.of(job).main)
    is_limited = any(split in lane.budgets for lane in plan.lanes)
    budget = (job.data.budget or 0) if is_limited else 0
    if split == "train" and not part.sequences:
        raise DistcapError(
            f"data.source: {plan.source.folders[0]} yields no sequence. Check capture.positions."
        )
    # What the lanes' budgets hold back, later rounds give.
    if (
        part.sequences < _MEASURED_SAMPLES
        and sum(lane.budgets.get(split, 0) for lane in plan.lanes) >= budget
    ):
        return part.volume(exact=True)
    tokens: float = _tokens_of(totals, job)
    fraction = min(1.0, budget / (totals.docs if job.data.max_docs else tokens)) if budget else 1.0
    sequences, tokens = totals.sequences * fraction, tokens * fraction
    selection = JobRows.of(job).main
    rows = part.rows * (tokens / part.tokens if selection.grows_with_length else sequences / part.sequences)
    whole = Amounts(0, sequences, tokens, rows, sequences * part.json_bytes / part.sequences)
    return whole.volume(exact=not budget and selection in (RowSelection("all"), RowSelection("last")))
