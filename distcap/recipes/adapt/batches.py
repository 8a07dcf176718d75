"""Reads a split as one stream of batches, which is the same on every rank and at every world size.

Each rank reads all of it and computes its part of each batch, so ranks cannot differ in their number of
steps. Tokenising costs next to nothing beside the three passes that a step makes through the model.
"""

from collections.abc import Generator, Sequence
from contextlib import closing
from itertools import islice

from distcap.data.stream.lanes import Lanes
from distcap.errors import DistcapError
from distcap.format.plan.data_plan import DataPlan
from distcap.format.records import Split
from distcap.format.shard.sample import Sample
from distcap.job.schema import Job
from distcap.recipes.adapt.records import DataPosition

_PASS_TOKENS = 2048


class TrainingBatches:
    def __init__(self, job: Job, plan: DataPlan) -> None:
        assert job.adapt is not None
        self._lanes, self._lane_count, self._size = Lanes(job, plan), len(plan.lanes), job.adapt.batch_size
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
                lane, last = batch[-1]
                yield [sample for _, sample in batch], DataPosition(lane=lane, cursor=dict(last.cursor))

    def passes(self, samples: Sequence[Sample]) -> list[Sequence[Sample]]:
        """Cuts a rank's part of a batch into what goes through the model at once, padding counted."""
        rest = sorted(samples, key=lambda sample: -sample.length)
        passes: list[Sequence[Sample]] = []
        while rest:
            count = max(1, self._pass_tokens // rest[0].length)
            passes.append(rest[:count])
            rest = rest[count:]
        return passes

    def _samples(self, split: Split, start: DataPosition) -> Generator[tuple[int, Sample]]:
        for lane in range(start.lane, self._lane_count):
            with closing(
                self._lanes.open(split, lane, start.cursor if lane == start.lane else None)
            ) as reader:
                # A sequence's first token is not predicted, so a lone token has nothing to teach.
                yield from ((lane, sample) for sample in reader if sample.length > 1)
