"""Turns a shard's samples into batches of stored rows."""

import gc
import logging
from collections import Counter, deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from functools import cached_property

import torch

from distcap.errors import DistcapError, FailureError
from distcap.format.plan.hooks import HookRecord
from distcap.format.plan.model_plan import ModelPlan
from distcap.format.shard.sample import Sample
from distcap.job.schema import Job
from distcap.model.batching import (
    GPU_PADDING,
    Limits,
    Size,
    batch_bytes,
    batches,
    cpu_batch_tokens,
    gpu_batch_tokens,
)
from distcap.model.devices import place, threads_asked, usable_cores
from distcap.model.forward import model_failure
from distcap.model.placement import LocalRank, beside_the_writer
from distcap.model.rows.batch import Batch, Captured
from distcap.model.rows.layout import prefix_key
from distcap.model.rows.stacks import StackEncoder
from distcap.model.rows.transfer import CopyStream, Transfer
from distcap.model.subject import Subject
from distcap.model.trial import Trial
from distcap.model.tuning.catalogue import tunings_for
from distcap.model.tuning.heap import keep_large_blocks
from distcap.model.weights.skeleton import DTYPES, text_config

__all__ = ["Batch", "Captured", "Capturer"]

_log = logging.getLogger(__name__)

_CPU_STACK_ELEMENTS = 2**25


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
            self.subject.batch_tokens = self._batch_tokens()
            self._undo = undo.pop_all()

    @property
    def description(self) -> str:
        threads = f"{self._threads} thread{'s' if self._threads > 1 else ''}"
        spread = dict.fromkeys(map(str, getattr(self.subject.model, "hf_device_map", {}).values()))
        devices = " + ".join(f"cuda:{to}" if to.isdigit() else to for to in spread) or str(
            self.subject.device
        )
        text = (
            f"{devices}, {self.subject.plan.dtype}, {threads}, {self.subject.batch_tokens:,} tokens a batch"
        )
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
        self.subject.can_pad = trial.batching == "padded"
        if trial.batching == "single":
            self.subject.batch_tokens = 1
        if self._job.run.optimize:
            keep_large_blocks(self._undo)
        self._tunings = trial.keep_sound(tunings_for(self._job.run), self._undo)

    def _limits(self) -> Limits:
        subject = self.subject
        tokens, captured = subject.batch_tokens, batch_bytes(self._row_bytes)
        if subject.unpadded:
            # A shared prefix's rows are gathered for each sequence, in memory that is sized by `tokens`.
            return Limits(tokens, min(captured, 4 * tokens * self._row_bytes), padding=None)
        if not subject.can_pad:
            return Limits(tokens, captured, padding=0)
        if subject.device.type != "cuda":
            return Limits(tokens, captured)
        longest = self._rotary_switch or subject.plan.context or tokens
        return Limits(tokens, captured, GPU_PADDING, round_up_to=longest)

    def capture(self, samples: Sequence[Sample]) -> Iterator[Batch]:
        sizes = [self._size(sample) for sample in samples]
        pending = deque(batches(sizes, self._limits()))
        while pending:
            indices = pending.popleft()
            if batch := self._attempt(indices, [samples[index] for index in indices]):
                yield batch
                del batch  # The writer frees its memory, not the next pass.
                continue
            tokens = min(self.subject.batch_tokens, sum(sizes[index].tokens for index in indices))
            self.subject.batch_tokens = max(1, tokens // 2)
            _log.warning("Out of memory: going on with %d tokens a batch.", self.subject.batch_tokens)
            left = sorted([*indices, *(index for rest in pending for index in rest)])
            smaller = batches([sizes[index] for index in left], self._limits())
            pending = deque([left[number] for number in numbers] for numbers in smaller)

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
        subject, transfer = self.subject, Transfer(self._streams)
        length = 0 if subject.unpadded else self._limits().padded_length(max(s.length for s in samples))
        selection = subject.select(samples, length)
        # Off the CPU, as much as one layer's widest activation, which the batch leaves room for.
        elements = (
            _CPU_STACK_ELEMENTS if subject.device.type == "cpu" else subject.batch_tokens * self._widest
        )
        encoder = StackEncoder(self._hooks, selection, transfer, elements)
        subject.run(selection, encoder.add)
        return Batch(indices, selection, self._hooks, encoder.finish(), transfer, subject.plan.dtype)

    def _size(self, sample: Sample) -> Size:
        if not sample.has_tokens:
            captured = sum((hook.rows or 1) * hook.row_bytes for hook in self._hooks.values())
            return Size(sample.length, captured, f"{sample.input.dtype}{sample.input.shape}")
        rows = 1 if self._job.capture.positions == "mean" else sample.length
        rows = rows if sample.positions is None else len(sample.positions)
        kind = "long" if 0 < self._rotary_switch < sample.length else ""
        key = prefix_key(sample) if self.subject.shares_prefixes else None
        return Size(sample.length, rows * self._row_bytes, kind, key)

    @cached_property
    def _row_bytes(self) -> int:
        return sum(hook.row_bytes for hook in self._hooks.values())

    @cached_property
    def _rotary_switch(self) -> int:
        """LongRoPE rotates a whole batch differently once its longest sequence is longer than this."""
        rotary = getattr(text_config(self.subject.model), "rope_parameters", None) or {}
        return int(rotary["original_max_position_embeddings"]) if rotary.get("rope_type") == "longrope" else 0

    @cached_property
    def _widest(self) -> int:
        structure = self.subject.structure
        widths = [hook.width for hook in self._hooks.values() if hook.site != "logits"]
        if structure is not None and structure.blocks:
            points = structure.blocks[0].sites.values()
            widths += [structure.width(point) or 1 for point in points if not isinstance(point, str)]
        return max(widths, default=1)

    def _batch_tokens(self) -> int:
        if self._job.run.batch_tokens != "auto":
            return self._job.run.batch_tokens
        subject, widest = self.subject, self._widest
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
