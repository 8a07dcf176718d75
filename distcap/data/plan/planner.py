"""Plans a job's data: pins the source and the tokenizer, deals the lanes, and estimates the volume."""

import collections
import contextlib
import itertools
import logging
import math

from distcap.data.formats.columns import no_such_column
from distcap.data.formats.registry import detect_formats, split_files
from distcap.data.plan import partition
from distcap.data.plan.conflicts import check_keys, check_kind, check_source
from distcap.data.plan.estimate import TOKENISED_BYTES, Yield, may_run_dry, measure, weights, whole_yield
from distcap.data.plan.replay import output_location, plan_replay
from distcap.data.plan.source_profile import Survey, find_column, survey
from distcap.data.plan.tokens import choose_tokenizer, plan_tokens
from distcap.data.sources.listing import find_source, shown
from distcap.data.sources.opening import SourceFiles
from distcap.data.stream.documents import Sieve
from distcap.data.stream.forming import ArrayFormer, TokenFormer
from distcap.data.stream.lanes import Lanes
from distcap.data.stream.tokenizer import Tokenizer
from distcap.errors import DistcapError
from distcap.job.quantities import counted
from distcap.job.schema import Job
from distcap.store.data_plan import DataPlan, Lane, Piece, TokenPlan, Volume
from distcap.store.model_plan import ModelPlan
from distcap.store.records import Split

_log = logging.getLogger(__name__)


def plan_data(job: Job, model: ModelPlan | None) -> DataPlan:
    """A pure function of the job and its source. It refuses whatever can be known to be wrong."""
    check_keys(job)
    if location := output_location(job):
        return plan_replay(job, model, location)
    source = detect_formats(find_source(job), job)
    check_source(job, source)
    files = SourceFiles(job, source)
    column, kind = find_column(job, files)
    check_kind(job, kind, column)
    tokenizer, tokens = None, None
    former: TokenFormer | ArrayFormer = ArrayFormer()
    if kind != "arrays":
        name, revision = choose_tokenizer(job, model) or _no_tokenizer()
        tokenizer = Tokenizer(name, revision, job)
        tokens = plan_tokens(job, model, kind, tokenizer, revision)
        former = TokenFormer(job, kind, tokens, tokenizer)
    sieve = Sieve(job, kind, column, tokens.vocab_size if tokens else 0)
    found = survey(job, files, sieve)
    for label in (*job.data.keep, *job.data.where):
        if label not in found.values:
            raise no_such_column(label, found.columns, sieve.options, shown(job.data))
    total = sum(file.size for file in source.files)
    whole = whole_yield(found, total, former, tokens, job.capture.positions)
    fractions = _fractions(job, whole, tokens)
    plan = DataPlan(
        source=source,
        kind=kind,
        column=column,
        seven_bit=job.data.bytes.ascii,
        window=partition.window_bytes(total, job.data.shuffle),
        lanes=_with_budgets(_deal(job, files, sieve, found, sum(fractions.values())), job, tokens),
        tokens=tokens,
        volumes={split: whole.times(fraction).volume(exact=False) for split, fraction in fractions.items()},
    )
    text_bytes = sum(doc.size for probe in found.probes for doc in probe.docs)
    is_cheap = found.is_whole and text_bytes * sum(fractions.values()) <= TOKENISED_BYTES
    is_doubtful = not plan.volumes["train"].sequences
    if is_cheap or (is_doubtful and total < partition.SMALL_SOURCE):
        return plan.model_copy(update={"volumes": _counted(job, plan, tokenizer, found)})
    if is_doubtful:
        _log.warning(
            "a sample of %s gave no training sequence, so the job's size is unknown.", shown(job.data)
        )
    return plan


def _no_tokenizer() -> tuple[str, None]:
    raise DistcapError(
        "tokens.tokenizer is missing, and model.loader brings none. Name one, or set data.kind=arrays."
    )


def _fractions(job: Job, whole: Yield, tokens: TokenPlan | None) -> dict[Split, float]:
    """What part of the source each split takes."""

    def part(budget: int, available: float, unit: int) -> float:
        return min(1.0, math.ceil(budget / unit) * unit / available) if available else 0.0

    data = job.data
    unit = tokens.length if tokens and tokens.mode == "pack" else 1
    held_out = part(data.validation_tokens, whole.tokens, unit)
    wanted = 1.0
    if data.max_tokens or data.max_docs:
        wanted = part(data.max_docs or 0, whole.docs, 1) + part(data.max_tokens or 0, whole.tokens, unit)
    train: dict[Split, float] = {"train": min(wanted, 1 - held_out)}
    return train | {"validation": held_out} if data.validation_tokens else train


def _deal(job: Job, files: SourceFiles, sieve: Sieve, found: Survey, fraction: float) -> list[list[Piece]]:
    data = job.data
    total = sum(file.size for file in files.source.files)
    unpacked = sum(
        weight * probe.read for probe, weight in zip(found.probes, weights(found, total), strict=True)
    )
    wanted = partition.wanted_lanes(total, unpacked * fraction) if data.lanes == "auto" else data.lanes
    pieces = split_files(files, partition.piece_bytes(total, wanted), sieve.options)
    count = min(wanted, len(pieces))
    if data.lanes == "auto" and may_run_dry(found.probes, fraction, in_docs=data.max_docs is not None):
        count = min(count, partition.lanes_that_even_out(len(pieces))) if data.shuffle else 1
    if data.lanes != "auto" and count < wanted:
        _log.warning(
            "data.lanes is %d, but the source can be cut into only %s, so there are that many lanes. "
            "Only Parquet row groups, arrays, and uncompressed JSONL and text can be read from the middle.",
            wanted,
            counted(len(pieces), "piece"),
        )
    return partition.deal(pieces, count, job.seed) if data.shuffle else partition.deal_in_order(pieces, count)


def _with_budgets(hands: list[list[Piece]], job: Job, tokens: TokenPlan | None) -> list[Lane]:
    data = job.data
    sizes = [sum(piece.size for piece in hand) for hand in hands]
    unit = tokens.length if tokens and tokens.mode == "pack" else 1
    shares: dict[Split, list[int]] = {}
    if data.validation_tokens:
        shares["validation"] = partition.token_budgets(data.validation_tokens, unit, sizes)
    if data.max_tokens:
        shares["train"] = partition.token_budgets(data.max_tokens, unit, sizes)
    if data.max_docs:
        shares["train"] = partition.apportion(data.max_docs, sizes)
    return [
        Lane(pieces=hand, budgets={split: budgets[lane] for split, budgets in shares.items()})
        for lane, hand in enumerate(hands)
    ]


def _counted(job: Job, plan: DataPlan, tokenizer: Tokenizer | None, found: Survey) -> dict[Split, Volume]:
    """The exact volumes, from a dry run of every lane."""
    lanes = Lanes(job, plan, tokenizer)
    volumes: dict[Split, Volume] = {}
    dropped: collections.Counter[str] = collections.Counter()
    for split in plan.volumes:
        with contextlib.ExitStack() as stack:
            readers = [
                stack.enter_context(contextlib.closing(lanes.open(split, i))) for i in range(len(plan.lanes))
            ]
            volumes[split] = measure(itertools.chain(*readers), job.capture.positions).volume(exact=True)
        for reader in readers:
            dropped.update(reader.counts.dropped)
    if volumes["train"].sequences:
        return volumes
    if any(volume.sequences for volume in volumes.values()):
        raise DistcapError(
            f"data.validation_tokens leaves no training sequence in {shown(job.data)}. Lower it."
        )
    raise DistcapError(f"data.source: {shown(job.data)} yields no sequence{_why(dropped, job, found)}")


def _why(dropped: collections.Counter[str], job: Job, found: Survey) -> str:
    if not dropped:
        return ": it is empty. Name a source that holds documents."
    reasons = ", ".join(f"{count:,} {reason}" for reason, count in dropped.most_common())
    seen = "; ".join(
        f"{name} has values such as {', '.join(map(repr, found.values[name]))}" for name in job.data.where
    )
    remedies = {
        "filtered": f"Check data.where: {seen}",
        "short": "Lower tokens.min_length",
        "too_long": "Raise tokens.length, or change tokens.overflow",
        "no_positions": f"None has a position of the kind {job.capture.positions!r}; check capture.positions",
        "malformed": "Run without data.on_bad_row=skip to see what is wrong",
    }
    return f" (dropped: {reasons}). {remedies.get(dropped.most_common(1)[0][0], 'Check data.column')}."
