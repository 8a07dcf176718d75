"""Plans one source: pins it and the tokenizer, lays out the lanes, and estimates the volume."""

import collections
import logging
import math

from distcap.data.formats.sniffing import detect_formats
from distcap.data.plan import partition
from distcap.data.plan.conflicts import check_kind, check_source
from distcap.data.plan.detection import find_column
from distcap.data.plan.estimate import (
    TOKENISED_BYTES,
    Amounts,
    SourceProfile,
    estimate_media,
    estimate_source,
    measure,
)
from distcap.data.plan.layout import lay_out, warn_of_a_narrow_sample
from distcap.data.plan.listed import find_media_source, lay_out_listings
from distcap.data.plan.media import media_kind, plan_media
from distcap.data.plan.tokens import plan_tokens, suited_to, warn_of_padding
from distcap.data.plan.validation import lanes_have_their_parts
from distcap.data.sources.listed_files import is_listed
from distcap.data.sources.listing import find_source, shown
from distcap.data.sources.opening import SourceFiles
from distcap.data.stream.documents import RecordParser, read_options
from distcap.data.stream.lanes import Lanes
from distcap.data.stream.media import MediaDecoder
from distcap.data.stream.shuffle import INTERLEAVE
from distcap.data.stream.tokens.tokenizer import Tokenizer
from distcap.errors import DistcapError
from distcap.format.job_rows import JobRows
from distcap.format.plan.budgets import lane_budgets, lane_loads, overrun_of
from distcap.format.plan.data_plan import DataPlan, Lane, LaneCounts, SourceSize
from distcap.format.plan.model_plan import ModelPlan
from distcap.format.records import Split
from distcap.job.schema import Job, with_data

_NEARLY_ALL = 0.7
_ESTIMATES_ERR_BY = 3
_TOO_SHORT = "Data is never repeated: lower its weight or the budget, or give it more data."

_log = logging.getLogger(__name__)


class SourcePlanner:
    """Looks at one source, and lays out its lanes. Only then does it hear of the budgets."""

    def __init__(self, job: Job, model: ModelPlan | None) -> None:
        media = None
        if model and (settled := media_kind(job, model)):
            job, media = with_data(job, kind=settled), plan_media(job, model, settled)
        self._job, self._in_docs = job, job.data.max_docs is not None
        found = find_media_source(job) if media else find_source(job)
        source = detect_formats(SourceFiles(job, found), read_options(job, job.data.column))
        check_source(job, source)
        files = SourceFiles(job, source)
        column, kind = find_column(job, files)
        check_kind(job, kind, column)
        self._tokenizer: Tokenizer | None
        self._tokenizer, tokens = (
            (None, None) if kind == "arrays" or media else plan_tokens(suited_to(source, job), model, kind)
        )
        self.profile = SourceProfile(job, files, RecordParser(job, kind, column, tokens))
        if kind == "ids":
            warn_of_padding(self.profile.docs, self._tokenizer)
        if media:
            self._whole = whole = estimate_media(self.profile, MediaDecoder(job, media, files))
        else:
            self._whole = whole = estimate_source(job, self.profile, kind, tokens, self._tokenizer)
        plan = DataPlan(
            source=source,
            kind=kind,
            column=column,
            seven_bit=job.data.bytes.ascii,
            lanes=[Lane()],
            whole=SourceSize(tokens=round(whole.tokens), docs=round(whole.docs)),
            tokens=tokens,
            media=media,
            volumes={},
        )
        self.layout = (
            lay_out_listings(job, plan) if is_listed(source) else lay_out(job, plan, files, self.profile)
        )

    def plan(self, budget: int | None, validation_tokens: int) -> DataPlan:
        job, plan, profile = self._job, self.layout, self.profile
        if validation_tokens:
            plan = self._with_validation(plan, validation_tokens)
        if budget is not None:
            plan = plan.with_budgets("train", lane_budgets(plan, budget, self._in_docs))
        fractions = self._fractions(budget, validation_tokens)
        volumes = {split: self._whole.volume(exact=False, fraction=part) for split, part in fractions.items()}
        plan = plan.model_copy(update={"volumes": volumes})
        needed = sum(doc.size for doc in profile.docs) * sum(fractions.values())
        is_doubtful = budget != 0 and not volumes["train"].sequences
        # What one part of a mixture lacks, no other can make up.
        demand = self._demand(budget, validation_tokens) if job.data.mix else 0
        is_tight = demand > _NEARLY_ALL and profile.size < partition.SMALL_SOURCE
        if demand > 1 and not is_tight:
            self._report_excess(demand)
        if (
            is_tight
            or (profile.is_whole and needed <= TOKENISED_BYTES)
            or (is_doubtful and profile.size < partition.SMALL_SOURCE)
        ):
            plan = self._counted(plan, budget)
        elif is_doubtful:
            _log.warning(
                "a sample of %s gave no training sequence, so the job's size is unknown.", shown(job.data)
            )
        warn_of_a_narrow_sample(job, plan, budget)
        if budget is None and not validation_tokens:
            return plan
        return plan.with_loads(lane_loads(plan, self._in_docs))

    def _fractions(self, budget: int | None, validation_tokens: int) -> dict[Split, float]:
        """What part of the source each split takes."""

        def part(budget: int, in_docs: bool) -> float:
            available = self._whole.docs if in_docs else self._whole.tokens
            tokens = self.layout.tokens
            unit = tokens.length if tokens and tokens.mode == "pack" and not in_docs else 1
            return min(1.0, math.ceil(budget / unit) * unit / available) if available else 0.0

        held_out = part(validation_tokens, in_docs=False)
        wanted = 1.0 if budget is None else part(budget, self._in_docs)
        train: dict[Split, float] = {"train": min(wanted, 1 - held_out)}
        return train | {"validation": held_out} if validation_tokens else train

    def _demand(self, budget: int | None, validation_tokens: int) -> float:
        """How many times the source the budgets are."""
        whole = self.layout.whole
        train = (budget or 0) / max(1, whole.docs if self._in_docs else whole.tokens)
        return train + validation_tokens / max(1, whole.tokens)

    def _report_excess(self, demand: float) -> None:
        data = self._job.data
        problem = f"its share of the budget is an estimated {demand:.3g} times what {shown(data)} holds"
        if demand > _ESTIMATES_ERR_BY and not data.where:
            raise DistcapError(problem, remedy=_TOO_SHORT)
        _log.warning("data.mix: a part may fall short: %s. %s", problem, _TOO_SHORT)

    def _with_validation(self, plan: DataPlan, total: int) -> DataPlan:
        """Its budgets are final, since training starts where validation ends."""
        budgets = lane_budgets(plan, total, in_docs=False, at_once=True)
        count, guessed = sum(map(bool, budgets)), plan.with_budgets("validation", budgets)
        carries_over = count > 1 and overrun_of(plan, in_docs=False) > 0
        # To carry over, a rank reads the earlier lanes' parts too, which is cheap only if they are few.
        is_cheap = not plan.media and (not carries_over or count <= INTERLEAVE)
        if len(plan.lanes) == 1 or (is_cheap and lanes_have_their_parts(self._job, guessed, self._tokenizer)):
            return guessed.model_copy(update={"carries_over": carries_over})
        plan = plan.with_budgets("validation", lane_budgets(plan, total, in_docs=False))
        return self._read(plan, "validation", total)[0]

    def _read(
        self, plan: DataPlan, split: Split, total: int | None
    ) -> tuple[DataPlan, Amounts, list[LaneCounts]]:
        """The plan under which a split has its total, or all that there is; and what it then holds."""
        lanes, rows = Lanes(self._job, plan, self._tokenizer), JobRows.of(self._job).main
        budgets = [lane.budgets.get(split) for lane in plan.lanes]
        read: dict[int, tuple[int | None, Amounts, LaneCounts]] = {}
        while stale := [n for n, budget in enumerate(budgets) if n not in read or read[n][0] != budget]:
            for lane in stale:
                reader = lanes.open(split, lane, None, budgets[lane])
                read[lane] = budgets[lane], measure(reader, rows), reader.counts
            if total is not None:
                ends = {lane: counts for lane, (_, _, counts) in read.items()}
                earlier = [budget or 0 for budget in budgets]
                budgets = [*lane_budgets(plan, total, self._in_docs and split == "train", earlier, ends)]
        _, amounts, counts = zip(*read.values(), strict=True)
        return plan.with_budgets(split, budgets), Amounts(*map(sum, zip(*amounts, strict=True))), list(counts)

    def _counted(self, plan: DataPlan, budget: int | None) -> DataPlan:
        """With exact volumes, from reading every lane to its end."""
        job, volumes = self._job, {}
        dropped: collections.Counter[str] = collections.Counter()
        for split in plan.volumes:
            plan, amounts, lanes = self._read(plan, split, budget if split == "train" else None)
            volumes[split] = amounts.volume(exact=True)
            got = sum(counts.budget_used for counts in lanes)
            if (
                job.data.mix
                and split == "train"
                and budget
                and got < budget
                and all(c.exhausted for c in lanes)
            ):
                unit = "documents" if self._in_docs else "tokens"
                problem = f"its share of the budget is {budget:,} {unit}, and {shown(job.data)} has {got:,}"
                raise DistcapError(problem, remedy=_TOO_SHORT)
            for counts in lanes:
                dropped.update(counts.dropped)
        if volumes["train"].sequences or budget == 0:
            return plan.model_copy(update={"volumes": volumes})
        if any(volume.sequences for volume in volumes.values()):
            raise DistcapError(
                f"data.validation_tokens leaves no training sequence in {shown(job.data)}. Lower it."
            )
        raise DistcapError(
            f"data.source: {shown(job.data)} yields no sequence{_why(dropped, job, self.profile)}"
        )


def _why(dropped: collections.Counter[str], job: Job, profile: SourceProfile) -> str:
    if not dropped:
        return ": it is empty. Name a source that holds documents."
    reasons = ", ".join(f"{count:,} {reason}" for reason, count in dropped.most_common())
    seen = "; ".join(
        f"{name} has values such as {', '.join(map(repr, profile.values[name]))}" for name in job.data.where
    )
    kinds = " and ".join(dict.fromkeys(repr(str(rows)) for rows in JobRows.of(job).captured))
    remedies = {
        "filtered": f"Check data.where: {seen}",
        "short": "Lower tokens.min_length",
        "too_long": "Raise tokens.length, or change tokens.overflow",
        "no_positions": f"None has a position of the kind {kinds}; check capture.positions"
        + " (a match must be in the same case)" * ("{match: " in kinds),
        "malformed": "Run without data.on_bad_row=skip to see what is wrong",
    }
    return f" (dropped: {reasons}). {remedies.get(dropped.most_common(1)[0][0], 'Check data.column')}."
