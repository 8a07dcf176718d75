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
from distcap.model.capture.batch import Batch, Captured
from distcap.model.capture.batching import (
    GPU_PADDING,
    Limits,
    Size,
    batch_bytes,
    batches,
    cpu_batch_tokens,
    gpu_batch_tokens,
)
from distcap.model.capture.hooked_model import HookedModel
from distcap.model.capture.inputs.layout import prefix_key
from distcap.model.capture.stacks import StackEncoder
from distcap.model.capture.transfer import CopyStream, Transfer
from distcap.model.checks.trial import Trial
from distcap.model.kernels.catalogue import optimisations_for
from distcap.model.kernels.heap import keep_large_blocks
from distcap.model.loading.devices import place, threads_asked, usable_cores
from distcap.model.loading.meta_model import DTYPES, text_config
from distcap.model.loading.placement import LocalRank, beside_the_writer
from distcap.model.sites.forward import model_failure

__all__ = ["Batch", "Captured", "Capturer"]

_log = logging.getLogger(__name__)

_CPU_STACK_ELEMENTS = 2**25


class Capturer:
    def __init__(self, job: Job, model: ModelPlan, hooks: Mapping[str, HookRecord], local: LocalRank) -> None:
        self._job, self._hooks = job, hooks
        self._streams: dict[torch.device, CopyStream] = {}
        self._optimisations: list[str] = []
        self._threads = threads_asked(job.run) or usable_cores(local)
        placement = place(job.run, local)
        with ExitStack() as undo:
            undo.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(self._threads)
            if placement.device.type == "cuda":
                # Or this rank would open a context on GPU 0 as well.
                undo.enter_context(torch.cuda.device(placement.device))
            self.hooked = HookedModel(job, model, hooks, placement)
            if not threads_asked(job.run) and job.capture.positions not in ("last", "mean"):
                weights = sum(weight.numel() for weight in self.hooked.model.parameters())
                self._threads = beside_the_writer(self._threads, weights, self._row_bytes)
                torch.set_num_threads(self._threads)
            self.hooked.batch_tokens = self._batch_tokens()
            self._undo = undo.pop_all()

    @property
    def description(self) -> str:
        threads = f"{self._threads} thread{'s' if self._threads > 1 else ''}"
        spread = dict.fromkeys(map(str, getattr(self.hooked.model, "hf_device_map", {}).values()))
        devices = " + ".join(f"cuda:{to}" if to.isdigit() else to for to in spread) or str(self.hooked.device)
        text = f"{devices}, {self.hooked.plan.dtype}, {threads}, {self.hooked.batch_tokens:,} tokens a batch"
        return f"{text}; {', '.join(self._optimisations)}" if self._optimisations else text

    def trial(self, samples: Sequence[Sample]) -> None:
        """Check the hooks on the job's first samples, and switch on the optimisations that change no row."""
        with self.hooked.splice.smoothed() if self.hooked.splice else nullcontext():
            self._check_and_optimise(samples)
        next(self.capture(samples)).wait()

    def _check_and_optimise(self, samples: Sequence[Sample]) -> None:
        try:
            trial = Trial(self.hooked, samples)
            trial.check_sums()
        except DistcapError:
            raise
        except Exception as error:
            raise self._failure(samples[0], error) from error
        self.hooked.can_pad = trial.batching == "padded"
        if trial.batching == "single":
            self.hooked.batch_tokens = 1
        if self._job.run.optimize:
            keep_large_blocks(self._undo)
        self._optimisations = trial.keep_correct(optimisations_for(self._job.run), self._undo)

    def _limits(self) -> Limits:
        hooked = self.hooked
        tokens, captured = hooked.batch_tokens, batch_bytes(self._row_bytes)
        if hooked.unpadded:
            # A shared prefix's rows are gathered for each sequence, in memory that is sized by `tokens`.
            return Limits(tokens, min(captured, 4 * tokens * self._row_bytes), padding=None)
        if not hooked.can_pad:
            return Limits(tokens, captured, padding=0)
        if hooked.device.type != "cuda":
            return Limits(tokens, captured)
        longest = self._rotary_switch or hooked.plan.context or tokens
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
            tokens = min(self.hooked.batch_tokens, sum(sizes[index].tokens for index in indices))
            self.hooked.batch_tokens = max(1, tokens // 2)
            _log.warning("Out of memory: going on with %d tokens a batch.", self.hooked.batch_tokens)
            left = sorted([*indices, *(index for rest in pending for index in rest)])
            smaller = batches([sizes[index] for index in left], self._limits())
            pending = deque([left[number] for number in numbers] for numbers in smaller)

    def close(self) -> None:
        self._undo.close()
        hooked = vars(self).pop("hooked", None)
        if hooked is not None and (hooked.device.type != "cpu" or self._job.run.device_map):
            del hooked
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
            model_failure(self.hooked.name, f"a batch that starts with {first.origin()}", error)
        )

    def _forward(self, indices: list[int], samples: list[Sample]) -> Batch:
        hooked, transfer = self.hooked, Transfer(self._streams)
        length = 0 if hooked.unpadded else self._limits().padded_length(max(s.length for s in samples))
        selection = hooked.select(samples, length)
        # Off the CPU, as much as one layer's widest activation, which the batch leaves room for.
        elements = _CPU_STACK_ELEMENTS if hooked.device.type == "cpu" else hooked.batch_tokens * self._widest
        encoder = StackEncoder(self._hooks, selection, transfer, elements)
        hooked.run(selection, encoder.add)
        return Batch(indices, selection, self._hooks, encoder.finish(), transfer, hooked.plan.dtype)

    def _size(self, sample: Sample) -> Size:
        if not sample.has_tokens:
            captured = sum((hook.rows or 1) * hook.row_bytes for hook in self._hooks.values())
            return Size(sample.length, captured, f"{sample.input.dtype}{sample.input.shape}")
        rows = 1 if self._job.capture.positions == "mean" else sample.length
        rows = rows if sample.positions is None else len(sample.positions)
        kind = "long" if 0 < self._rotary_switch < sample.length else ""
        key = prefix_key(sample) if self.hooked.shares_prefixes else None
        return Size(sample.length, rows * self._row_bytes, kind, key)

    @cached_property
    def _row_bytes(self) -> int:
        return sum(hook.row_bytes for hook in self._hooks.values())

    @cached_property
    def _rotary_switch(self) -> int:
        """LongRoPE rotates a whole batch differently once its longest sequence is longer than this."""
        rotary = getattr(text_config(self.hooked.model), "rope_parameters", None) or {}
        return int(rotary["original_max_position_embeddings"]) if rotary.get("rope_type") == "longrope" else 0

    @cached_property
    def _widest(self) -> int:
        structure = self.hooked.structure
        widths = [hook.width for hook in self._hooks.values() if hook.site != "logits"]
        if structure is not None and structure.blocks:
            points = structure.blocks[0].sites.values()
            widths += [structure.width(point) or 1 for point in points if not isinstance(point, str)]
        return max(widths, default=1)

    def _batch_tokens(self) -> int:
        if self._job.run.batch_tokens != "auto":
            return self._job.run.batch_tokens
        hooked, widest = self.hooked, self._widest
        if hooked.device.type != "cuda":
            return cpu_batch_tokens(widest, self._threads)
        weights: Counter[torch.device] = Counter({hooked.device: 0})
        for weight in hooked.model.parameters():
            weights[weight.device] += weight.nbytes
        weights[hooked.device] += hooked.splice.nbytes if hooked.splice else 0
        gpus = [device for device in weights if device.type == "cuda"]
        room = min(torch.cuda.get_device_properties(gpu).total_memory - weights[gpu] for gpu in gpus)
        return gpu_batch_tokens(widest, DTYPES[hooked.plan.dtype].itemsize, room)


def is_out_of_memory(error: BaseException) -> bool:
    signs = ("out of memory", "can't allocate memory", "CUBLAS_STATUS_ALLOC_FAILED")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(
        sign in str(error) for sign in signs
    )


def _free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
