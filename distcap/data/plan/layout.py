"""Chooses how a source is laid out in lanes: the same way for every budget, so that samples nest."""

import contextlib
import logging
import math

from distcap.data.formats.registry import split_files
from distcap.data.plan import partition
from distcap.data.plan.estimate import SourceProfile
from distcap.data.sources.listing import shown
from distcap.data.sources.names import is_named_compressed
from distcap.data.sources.opening import SourceFiles
from distcap.data.stream.documents import RecordParser
from distcap.data.stream.shuffle import INTERLEAVE, LaneShuffler
from distcap.format.plan.budgets import lane_sizes, part_shares
from distcap.format.plan.data_plan import DataPlan, Lane, Piece
from distcap.hashing import permutation
from distcap.job.quantities import counted
from distcap.job.schema import Job, part_jobs

_log = logging.getLogger(__name__)


def lay_out(job: Job, plan: DataPlan, files: SourceFiles, profile: SourceProfile) -> DataPlan:
    """The plan with lanes that have no budgets yet."""
    data, total = job.data, profile.size
    unpacked = max(1, profile.extrapolate(lambda part: part.read))
    is_small, is_sampled = total < partition.SMALL_SOURCE, bool(data.budget or data.validation_tokens)
    is_scanned = is_small or (not plan.source.is_remote and total <= partition.SCANNED_SOURCE)
    wanted = partition.wanted_lanes(total, unpacked) if data.lanes == "auto" else data.lanes
    size, window = partition.piece_bytes(total, wanted), partition.window_bytes(total, data.shuffle)
    options = RecordParser(job, plan.kind, plan.column, plan.tokens).options

    def pieces(size: int, by_name: bool = False) -> list[list[Piece]]:
        if by_name and all(is_named_compressed(file.name) for file in files.source.files):
            size = total  # None can be split, so none need be opened to find that out.
        return _lane_pieces(job, split_files(files, size, options), wanted)

    def laid_out(lanes: list[Lane], depth: float = 0, **fields: object) -> DataPlan:
        # Whoever names the number of lanes wants every one of them drawn on.
        depth = math.ceil(depth * 10**6) if data.lanes == "auto" else 0
        return plan.model_copy(update={"lanes": lanes, "wave_depth": depth, "window": window} | fields)

    if not is_sampled:
        return laid_out([Lane(pieces=lane) for lane in pieces(size)])
    if not data.shuffle:
        lanes = [Lane(pieces=lane, wave=wave) for wave, lane in enumerate(pieces(size))]
        return laid_out(lanes, min(1, 2 * partition.WINDOW * len(lanes) / unpacked))
    if is_small and wanted == 1:
        whole = laid_out([Lane(pieces=lane) for lane in pieces(size)])
        with contextlib.closing(LaneShuffler(job, whole, 0, files)) as shuffler:
            if (profile.is_whole and unpacked < window) or shuffler.fits_one_window():
                return whole
        unpacked = max(unpacked, window)
    if is_scanned:
        count = partition.scanned_lanes(unpacked) if data.lanes == "auto" else data.lanes
        lanes = [Lane(size=1, wave=number // INTERLEAVE) for number in range(count)]
        return laid_out(lanes, 0.5, shuffle="records", window=math.ceil(unpacked / count))
    # Splitting a file costs a request, so a source that has a file for each lane is left as it is.
    balanced = pieces(max(size, total // partition.MAX_LANES) if data.lanes == "auto" else size, by_name=True)
    mixed = [balanced[index] for index in permutation(len(balanced), job.seed, "lanes")]
    waves = partition.waves(mixed)
    lanes = [Lane(pieces=lane, wave=wave) for lane, wave in zip(mixed, waves, strict=True)]
    return laid_out(lanes, min(0.5, window * (waves[-1] + 1) / unpacked), shuffle="growing_windows")


def _lane_pieces(job: Job, pieces: list[Piece], wanted: int) -> list[list[Piece]]:
    count = min(wanted, len(pieces))
    if job.data.lanes != "auto" and count < wanted:
        _log.warning(
            "data.lanes is %d, but the source can be cut into only %s, so there are that many lanes. "
            "Only Parquet row groups, arrays, and uncompressed JSONL and text can be read from the middle.",
            wanted,
            counted(len(pieces), "piece"),
        )
    if job.data.shuffle:
        return partition.balanced_lanes(pieces, count, job.seed)
    return partition.consecutive_lanes(pieces, count)


def for_a_first_look(plan: DataPlan) -> DataPlan:
    """A plan with sequences of the same kind, whose first ones cost no pass over the source."""
    if plan.shuffle != "records":
        return plan
    lane = Lane(pieces=[Piece(index, file.size) for index, file in enumerate(plan.source.files)])
    fields = {"shuffle": "growing_windows", "window": partition.WINDOW, "carries_over": False}
    return plan.model_copy(update=fields | {"lanes": [lane]})


def warn_of_narrow_samples(job: Job, plan: DataPlan) -> None:
    """Of a stored plan, as when it was made."""
    shares = part_shares(plan, job.data.budget or 0, job.data.max_docs is not None)
    for own, part, share in zip(part_jobs(job) or [job], plan.part_plans or [plan], shares, strict=True):
        warn_of_a_narrow_sample(own, part, share)


def warn_of_a_narrow_sample(job: Job, plan: DataPlan, total: int | None) -> None:
    """A lane that shuffles in windows sees only the starts of the pieces that it has opened."""
    if plan.shuffle != "growing_windows" or not total or "train" not in plan.lanes[0].budgets:
        return
    sizes, expected = lane_sizes(plan), max(1, plan.whole.docs if job.data.max_docs else plan.whole.tokens)
    pieces, seen, share = sum(len(lane.pieces) for lane in plan.lanes), 0, total / expected
    per_byte = expected / sum(sizes)
    for lane, size in zip(plan.lanes, sizes, strict=True):
        if budget := lane.budgets["train"]:
            count = len(lane.pieces)
            seen += min(count, max(INTERLEAVE, math.ceil(count * budget / (size * per_byte))))
    if pieces < INTERLEAVE and share < 0.9:
        _log.warning(
            "the budget sees only about the first %.2g%% of %s, which %s from the middle. If it is sorted, "
            "the sample is biased: convert it to Parquet or uncompressed JSONL.",
            100 * share,
            shown(job.data) if pieces == 1 else f"each file of {shown(job.data)}",
            "is not read" if pieces == 1 else "are not read",
        )
    elif seen * 10 < pieces:
        _log.warning(
            "the budget sees the starts of %s of the %s in %s. That is fair if the source is shuffled "
            "already. If its files differ by topic or label, data.lanes=%d draws on all of them.",
            f"{seen:,}",
            counted(pieces, "piece"),
            shown(job.data),
            math.ceil(pieces / INTERLEAVE),
        )
