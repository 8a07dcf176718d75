"""Turns a shard's samples into batches of stored rows."""

import gc
import logging
from collections import Counter, deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import cached_property

import torch

from distcap.errors import DistcapError, FailureError
from distcap.format.plan.hooks import HookRecord
from distcap.format.plan.model_plan import ModelPlan
from distcap.format.shard.sample import Sample
from distcap.job.schema import Job
from distcap.model.batching import Limits, Size, batches, cpu_batch_tokens, gpu_batch_tokens
from distcap.model.devices import place, threads_asked, usable_cores
from distcap.model.forward import model_failure
from distcap.model.placement import LocalRank, beside_the_writer
from distcap.model.rows.batch import Batch, Captured, Sent, send
from distcap.model.rows.transfer import CopyStream, Transfer
from distcap.model.subject import Rows, Subject
from distcap.model.trial import Trial
from distcap.model.tuning.catalogue import tunings_for
from distcap.model.tuning.heap import keep_large_blocks
from distcap.model.weights.skeleton import DTYPES, text_config

__all__ = ["Batch", "Captured", "Capturer"]

_log = logging.getLogger(__name__)

_BATCH_BYTES = 256_000_000


class Capturer:
    def __init__(self, job: Job, model: ModelPlan, hooks: Mapping[str, HookRecord], local: LocalRank) -> None:
        self._job, self._hooks = job, hooks
        self._streams: dict[torch.device, CopyStream] = {}
        self._tunings: list[str] = []
        self._threads = threads_asked(job.run) or usable_cores(local)
        placement = place(job.run, local)
        with ExitStack() as undo:
            undo.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(self._threads)
            if placement.device.type == "cuda":
                # Or this rank would open a context on GPU 0 as well.
                undo.enter_context(torch.cuda.device(placement.device))
            self.subject = Subject(job, model, hooks, placement)
            if not threads_asked(job.run) and job.capture.positions not in ("last", "mean"):
                weights = sum(weight.numel() for weight in self.subject.model.parameters())
                self._threads = beside_the_writer(self._threads, weights, self._row_bytes)
                torch.set_num_threads(self._threads)
            self._limits = Limits(self._batch_tokens(), _BATCH_BYTES)
            if not self.subject.can_pad:
                self._limits = replace(self._limits, padding=0)
            self._undo = undo.pop_all()

    @property
    def description(self) -> str:
        threads = f"{self._threads} thread{'s' if self._threads > 1 else ''}"
        spread = dict.fromkeys(map(str, getattr(self.subject.model, "hf_device_map", {}).values()))
        devices = " + ".join(f"cuda:{to}" if to.isdigit() else to for to in spread) or str(
            self.subject.device
        )
        text = f"{devices}, {self.subject.plan.dtype}, {threads}, {self._limits.tokens:,} tokens a batch"
        return f"{text}; {', '.join(self._tunings)}" if self._tunings else text

    def trial(self, samples: Sequence[Sample]) -> None:
        """Check the hooks on the job's first samples, and switch on the optimisations that change no row."""
        with self.subject.splice.smoothed() if self.subject.splice else nullcontext():
            self._check_and_tune(samples)
        next(self.capture(samples)).wait()

    def _check_and_tune(self, samples: Sequence[Sample]) -> None:
        try:
            trial = Trial(self.subject, samples)
            trial.check_sums()
        except DistcapError:
            raise
        except Exception as error:
            raise self._failure(samples[0], error) from error
        if trial.batching != "padded":
            self._limits = replace(self._limits, padding=0)
        if trial.batching == "single":
            self._limits = replace(self._limits, tokens=1)
        if self._job.run.optimize:
            keep_large_blocks(self._undo)
        self._tunings = trial.keep_sound(tunings_for(self._job.run), self._undo)

    def capture(self, samples: Sequence[Sample]) -> Iterator[Batch]:
        sizes = [self._size(sample) for sample in samples]
        pending = deque(batches(sizes, self._limits))
        while pending:
            indices = pending.popleft()
            computed = len(indices) * sizes[indices[0]].tokens
            if len(indices) == 1 or computed <= self._limits.tokens:
                if batch := self._attempt(indices, [samples[index] for index in indices]):
                    yield batch
                    del batch  # The writer frees its memory, not the next pass.
                    continue
                self._limits = replace(self._limits, tokens=computed // 2)
                _log.warning("Out of memory: going on with %d tokens a batch.", self._limits.tokens)
            half = len(indices) // 2
            pending.extendleft([indices[half:], indices[:half]])

    def close(self) -> None:
        self._undo.close()
        subject = vars(self).pop("subject", None)
        if subject is not None and (subject.device.type != "cpu" or self._job.run.device_map):
            del subject
            _free_memory()  # Also removes the offload folder.

    def _attempt(self, indices: list[int], samples: list[Sample]) -> Batch | None:
        """None if the batch did not fit in memory, and can be halved."""
        try:
            return self._forward(indices, samples)
        except DistcapError:
            raise
        except Exception as error:
            if not is_out_of_memory(error):
                raise self._failure(samples[0], error) from error
        _free_memory()  # Only now has the traceback let go of the pass's tensors.
        if len(samples) == 1:
            raise FailureError(
                f"out of memory on the one sequence from {samples[0].origin()}. "
                "Set run.device_map=auto with a lower run.max_memory, or lower tokens.length."
            )
        return None

    def _failure(self, first: Sample, error: Exception) -> FailureError:
        return FailureError(
            model_failure(self.subject.name, f"a batch that starts with {first.origin()}", error)
        )

    def _forward(self, indices: list[int], samples: list[Sample]) -> Batch:
        selection, transfer = self.subject.select(samples), Transfer(self._streams)
        sent: dict[str, Sent] = {}

        def take(name: str, rows: Rows) -> None:
            sent[name] = send(rows, self._hooks[name], selection, transfer)

        self.subject.run(selection, take)
        in_order = {name: sent[name] for name in self._hooks}
        return Batch(indices, selection, in_order, transfer, self.subject.plan.dtype)

    def _size(self, sample: Sample) -> Size:
        if not sample.has_tokens:
            captured = sum((hook.rows or 1) * hook.row_bytes for hook in self._hooks.values())
            return Size(sample.length, captured, f"{sample.input.dtype}{sample.input.shape}")
        rows = 1 if self._job.capture.positions == "mean" else sample.length
        rows = rows if sample.positions is None else len(sample.positions)
        kind = "long" if 0 < self._rotary_switch < sample.length else ""
        return Size(sample.length, rows * self._row_bytes, kind)

    @cached_property
    def _row_bytes(self) -> int:
        return sum(hook.row_bytes for hook in self._hooks.values())

    @cached_property
    def _rotary_switch(self) -> int:
        """LongRoPE rotates a whole batch differently once its longest sequence is longer than this."""
        rotary = getattr(text_config(self.subject.model), "rope_parameters", None) or {}
        return int(rotary["original_max_position_embeddings"]) if rotary.get("rope_type") == "longrope" else 0

    def _batch_tokens(self) -> int:
        if self._job.run.batch_tokens != "auto":
            return self._job.run.batch_tokens
        subject = self.subject
        widths = [hook.width for hook in self._hooks.values() if hook.site != "logits"]
        if subject.structure is not None and subject.structure.blocks:
            points = subject.structure.blocks[0].sites.values()
            widths += [subject.structure.width(point) or 1 for point in points if not isinstance(point, str)]
        widest = max(widths, default=1)
        if subject.device.type != "cuda":
            return cpu_batch_tokens(widest, self._threads)
        weights: Counter[torch.device] = Counter({subject.device: 0})
        for weight in subject.model.parameters():
            weights[weight.device] += weight.nbytes
        weights[subject.device] += subject.splice.nbytes if subject.splice else 0
        gpus = [device for device in weights if device.type == "cuda"]
        room = min(torch.cuda.get_device_properties(gpu).total_memory - weights[gpu] for gpu in gpus)
        return gpu_batch_tokens(widest, DTYPES[subject.plan.dtype].itemsize, room)


def is_out_of_memory(error: BaseException) -> bool:
    signs = ("out of memory", "can't allocate memory", "CUBLAS_STATUS_ALLOC_FAILED")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(
        sign in str(error) for sign in signs
    )


def _free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
