"""Plans a job's data: pins the source and the tokenizer, partitions the lanes, and estimates the volume."""

import collections
import itertools
import logging
import math

from distcap.data.formats.registry import split_files
from distcap.data.formats.sniffing import detect_formats
from distcap.data.plan import partition
from distcap.data.plan.conflicts import check_keys, check_kind, check_source
from distcap.data.plan.detection import find_column
from distcap.data.plan.estimate import TOKENISED_BYTES, Amounts, SourceProfile, estimate_source, measure
from distcap.data.plan.replay import output_location, plan_replay
from distcap.data.plan.tokens import plan_tokens, suited_to
from distcap.data.sources.listing import find_source, shown
from distcap.data.sources.opening import SourceFiles
from distcap.data.stream.documents import RecordParser, read_options
from distcap.data.stream.lanes import Lanes
from distcap.data.stream.tokenizer import Tokenizer
from distcap.errors import DistcapError
from distcap.format.plan.data_plan import DataPlan, Piece, Volume
from distcap.format.plan.model_plan import ModelPlan
from distcap.format.records import Split
from distcap.job.quantities import counted
from distcap.job.schema import Job

_log = logging.getLogger(__name__)


def plan_data(job: Job, model: ModelPlan | None) -> DataPlan:
    """A pure function of the job and its source. It refuses whatever can be known to be wrong."""
    check_keys(job)
    if location := output_location(job):
        return plan_replay(job, model, location)
    source = detect_formats(SourceFiles(job, find_source(job)), read_options(job, job.data.column))
    check_source(job, source)
    files = SourceFiles(job, source)
    column, kind = find_column(job, files)
    check_kind(job, kind, column)
    tokenizer, tokens = (None, None) if kind == "arrays" else plan_tokens(suited_to(source, job), model, kind)
    parser = RecordParser(job, kind, column, tokens)
    profile = SourceProfile(job, files, parser)
    whole = estimate_source(job, profile, kind, tokens, tokenizer)
    unit = partition.token_unit(tokens)
    fractions = _fractions(job, whole, unit)
    needed = sum(fractions.values())
    plan = DataPlan(
        source=source,
        kind=kind,
        column=column,
        seven_bit=job.data.bytes.ascii,
        window=partition.window_bytes(profile.size, job.data.shuffle),
        lanes=partition.with_budgets(_lane_pieces(job, files, parser, profile, needed), job.data, unit),
        tokens=tokens,
        volumes={split: whole.volume(exact=False, fraction=part) for split, part in fractions.items()},
    )
    is_cheap = profile.is_whole and sum(doc.size for doc in profile.docs) * needed <= TOKENISED_BYTES
    is_doubtful = not plan.volumes["train"].sequences
    if is_cheap or (is_doubtful and profile.size < partition.SMALL_SOURCE):
        return plan.model_copy(update={"volumes": _exact_volumes(job, plan, tokenizer, profile)})
    if is_doubtful:
        _log.warning(
            "a sample of %s gave no training sequence, so the job's size is unknown.", shown(job.data)
        )
    return plan


def _fractions(job: Job, whole: Amounts, unit: int) -> dict[Split, float]:
    """What part of the source each split takes."""

    def part(budget: int, available: float, unit: int) -> float:
        return min(1.0, math.ceil(budget / unit) * unit / available) if available else 0.0

    data = job.data
    held_out = part(data.validation_tokens, whole.tokens, unit)
    wanted = part(data.max_tokens, whole.tokens, unit) if data.max_tokens else 1.0
    wanted = part(data.max_docs, whole.docs, 1) if data.max_docs else wanted
    train: dict[Split, float] = {"train": min(wanted, 1 - held_out)}
    return train | {"validation": held_out} if data.validation_tokens else train


def _lane_pieces(
    job: Job, files: SourceFiles, parser: RecordParser, profile: SourceProfile, fraction: float
) -> list[list[Piece]]:
    data, total = job.data, profile.size
    unpacked = profile.extrapolate(lambda part: part.read)
    wanted = partition.wanted_lanes(total, unpacked * fraction) if data.lanes == "auto" else data.lanes
    pieces = split_files(files, partition.piece_bytes(total, wanted), parser.options)
    count = min(wanted, len(pieces))
    if data.lanes == "auto" and profile.may_fall_short(fraction, in_docs=data.max_docs is not None):
        count = min(count, partition.lanes_that_even_out(len(pieces))) if data.shuffle else 1
    if data.lanes != "auto" and count < wanted:
        _log.warning(
            "data.lanes is %d, but the source can be cut into only %s, so there are that many lanes. "
            "Only Parquet row groups, arrays, and uncompressed JSONL and text can be read from the middle.",
            wanted,
            counted(len(pieces), "piece"),
        )
    if data.shuffle:
        return partition.balanced_lanes(pieces, count, job.seed)
    return partition.consecutive_lanes(pieces, count)


def _exact_volumes(
    job: Job, plan: DataPlan, tokenizer: Tokenizer | None, profile: SourceProfile
) -> dict[Split, Volume]:
    """From reading every lane to its end."""
    lanes = Lanes(job, plan, tokenizer)
    volumes: dict[Split, Volume] = {}
    dropped: collections.Counter[str] = collections.Counter()
    for split in plan.volumes:
        readers = [lanes.open(split, lane) for lane in range(len(plan.lanes))]
        volumes[split] = measure(itertools.chain(*readers), job.capture.positions).volume(exact=True)
        for reader in readers:
            dropped.update(reader.counts.dropped)
    if volumes["train"].sequences:
        return volumes
    if any(volume.sequences for volume in volumes.values()):
        raise DistcapError(
            f"data.validation_tokens leaves no training sequence in {shown(job.data)}. Lower it."
        )
    raise DistcapError(f"data.source: {shown(job.data)} yields no sequence{_why(dropped, job, profile)}")


def _why(dropped: collections.Counter[str], job: Job, profile: SourceProfile) -> str:
    if not dropped:
        return ": it is empty. Name a source that holds documents."
    reasons = ", ".join(f"{count:,} {reason}" for reason, count in dropped.most_common())
    seen = "; ".join(
        f"{name} has values such as {', '.join(map(repr, profile.values[name]))}" for name in job.data.where
    )
    remedies = {
        "filtered": f"Check data.where: {seen}",
        "short": "Lower tokens.min_length",
        "too_long": "Raise tokens.length, or change tokens.overflow",
        "no_positions": f"None has a position of the kind {job.capture.positions!r}; check capture.positions",
        "malformed": "Run without data.on_bad_row=skip to see what is wrong",
    }
    return f" (dropped: {reasons}). {remedies.get(dropped.most_common(1)[0][0], 'Check data.column')}."
