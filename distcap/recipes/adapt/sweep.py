"""Loads an adapt job's model once, and trains one adapter after another on it."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from distcap.errors import DistcapError, FailureError
from distcap.job.schema import Job
from distcap.model.capturer import is_out_of_memory
from distcap.model.loading.devices import place, threads_asked, usable_cores
from distcap.model.loading.placement import LocalRank
from distcap.model.loading.traced_model import trace_model
from distcap.model.loading.weights import load_model
from distcap.model.sae.splice import Splice
from distcap.recipes.adapt.batches import TrainingBatches
from distcap.recipes.adapt.lora import Lora, choose_targets
from distcap.recipes.adapt.output import AdaptOutput, adapter_folder
from distcap.recipes.adapt.ranks import RankGroup, check_launch
from distcap.recipes.adapt.records import AdaptPlan
from distcap.recipes.adapt.student import Student
from distcap.recipes.adapt.training import Announce, Training
from distcap.runtime.signals import StopSignal

_log = logging.getLogger(__name__)


class Sweep:
    """Making one checks all that can be checked, and writes nothing."""

    def __init__(self, job: Job, plan: AdaptPlan, output: AdaptOutput, local: LocalRank) -> None:
        assert job.adapt is not None
        self._job, self._keys, self._plan, self._output = job, job.adapt, plan, output
        check_launch(job, output.folder, local, os.environ)
        placement, traced = place(job.run, local), trace_model(job, plan.model)
        if traced.structure is None or traced.structure.head is None:
            raise DistcapError(f"model.name: adapt needs a causal language model, and {traced.name} is none.")
        self._device, self._head = placement.device, traced.structure.head
        self._threads = threads_asked(job.run) or usable_cores(local)
        self._targets = choose_targets(job.adapt, traced)
        self._batches = TrainingBatches(job, plan.data, makes_up=plan.algorithm > 1)
        self._batches.require_sequences("validation")
        self._batches.require_sequences("train")
        self.splice = Splice(job, traced, self._device)
        self.splice.warn_of_other_rows()
        self.model = load_model(job, traced, placement)

    def train(self, lora_ranks: Sequence[int], stop: StopSignal, announce: Announce) -> None:
        ranks = RankGroup(self._device, stop)
        if ranks.is_first and ranks.count > self._keys.batch_size:
            _log.warning("adapt.batch_size is below the number of ranks, so some of them are idle")
        # From here on, ranks act on a signal together, between steps.
        with stop.deferred(), self._threads_and_memory_errors():
            for lora_rank in lora_ranks:
                self._train_one(lora_rank, ranks, announce)
        # Not after an error, when it could wait for ever for a rank that is inside a step.
        ranks.accelerator.end_training()

    def _train_one(self, lora_rank: int, ranks: RankGroup, announce: Announce) -> None:
        keys, output = self._keys, self._output
        lora = Lora(self.model, self._targets, lora_rank, self._job.seed, self._plan.model.revision)
        student = Student(self.model, self._head, self.splice, lora, self._device)
        with ranks.tracking(keys.trackers, output.folder, adapter_folder(lora_rank), self._plan.job):
            state = Training(keys, lora_rank, student, self._batches, ranks, output).run(announce)
        if ranks.is_first:
            output.save_adapter(lora_rank, lora.files(), state)
            output.save_results(self._plan)
        ranks.accelerator.free_memory()
        lora.remove()

    @contextmanager
    def _threads_and_memory_errors(self) -> Iterator[None]:
        threads = torch.get_num_threads()
        torch.set_num_threads(self._threads)
        try:
            yield
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            raise FailureError(
                "out of memory. Lower run.batch_tokens, which leaves adapt.batch_size as it is, and run the "
                "command again."
            ) from None
        finally:
            torch.set_num_threads(threads)
