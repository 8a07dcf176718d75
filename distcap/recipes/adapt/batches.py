"""Reads a split as one stream of batches, which is the same on every rank and at every world size.

Each rank reads all of it and computes its part of each batch, so ranks cannot differ in their number of
steps. Tokenising costs next to nothing beside the three passes that a step makes through the model.
"""

import logging
from collections.abc import Generator, Sequence
from contextlib import closing
from itertools import islice

from distcap.data.stream.lanes import Lanes
from distcap.errors import DistcapError
from distcap.format.plan.budgets import lane_budgets
from distcap.format.plan.data_plan import DataPlan
from distcap.format.records import Split
from distcap.format.shard.sample import Sample
from distcap.job.schema import Job
from distcap.recipes.adapt.records import DataPosition

_log = logging.getLogger(__name__)

_PASS_TOKENS = 2048


class TrainingBatches:
    def __init__(self, job: Job, plan: DataPlan, *, makes_up: bool = True) -> None:
        assert job.adapt is not None
        self._data, self._plan, self._makes_up = job.data, plan, makes_up
        self._lanes, self._size = Lanes(job, plan), job.adapt.batch_size
        self._warned: set[Split] = set()
        self._pass_tokens = _PASS_TOKENS if job.run.batch_tokens == "auto" else job.run.batch_tokens

    def require_sequences(self, split: Split) -> None:
        with closing(self._samples(split, DataPosition())) as samples:
            if next(samples, None) is None:
                raise DistcapError(
                    f"the {split} split has no sequence of two tokens or more, so nothing to predict. "
                    "Check data.source, data.validation_tokens and tokens.length."
                )

    def read(self, split: Split, start: DataPosition) -> Generator[tuple[list[Sample], DataPosition]]:
        """Each batch, with the position at which the next one starts. The last may be smaller."""
        with closing(self._samples(split, start)) as samples:
            while batch := list(islice(samples, self._size)):
                place, last = batch[-1]
                yield [sample for _, sample in batch], place.model_copy(update={"cursor": dict(last.cursor)})

    def passes(self, samples: Sequence[Sample]) -> list[Sequence[Sample]]:
        """Cuts a rank's part of a batch into what goes through the model at once, padding counted."""
        rest = sorted(samples, key=lambda sample: -sample.length)
        passes: list[Sequence[Sample]] = []
        while rest:
            count = max(1, self._pass_tokens // rest[0].length)
            passes.append(rest[:count])
            rest = rest[count:]
        return passes

    def _samples(self, split: Split, place: DataPosition) -> Generator[tuple[DataPosition, Sample]]:
        """Lane after lane, and then the rounds in which a stored job would make up its budget."""
        while True:
            for lane in range(place.lane, len(self._plan.lanes)):
                limit = place.budgets[lane] if place.budgets else None
                _, end = place.ends.get(lane, (None, None))
                with closing(self._lanes.open(split, lane, place.cursor or end, limit)) as reader:
                    # A sequence's first token is not predicted, so a lone token has nothing to teach.
                    yield from ((place, sample) for sample in reader if sample.length > 1)
                ends = place.ends | ({lane: (reader.counts, reader.end)} if reader.end else {})
                place = place.model_copy(update={"lane": lane + 1, "cursor": None, "ends": ends})
            if split != "train" or (budgets := self._raised(place)) is None:
                self._warn_if_short(split, place)
                return
            place = DataPosition(budgets=budgets, ends=place.ends)

    def _raised(self, place: DataPosition) -> list[int] | None:
        planned = [lane.budgets["train"] for lane in self._plan.lanes if "train" in lane.budgets]
        if not (self._makes_up and planned and self._data.budget):
            return None
        before, counts = place.budgets or planned, {lane: end[0] for lane, end in place.ends.items()}
        after = lane_budgets(self._plan, self._data.budget, self._data.max_docs is not None, before, counts)
        return None if after == before else after

    def _warn_if_short(self, split: Split, place: DataPosition) -> None:
        asked = self._data.budget if split == "train" else self._data.validation_tokens
        got = sum(counts.budget_used for counts, _ in place.ends.values())
        # A checkpoint of the first release does not say what the lanes before its own gave.
        is_counted = all(
            n in place.ends or not lane.budgets.get(split) for n, lane in enumerate(self._plan.lanes)
        )
        if asked and got < asked and is_counted and split not in self._warned:
            self._warned.add(split)
            unit = "documents" if split == "train" and self._data.max_docs else "tokens"
            _log.warning("the %s split has only %s of its %s %s", split, f"{got:,}", f"{asked:,}", unit)
