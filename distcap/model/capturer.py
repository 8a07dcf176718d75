"""Turns a shard's samples into batches of stored rows."""

import gc
import logging
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import cached_property, partial
from typing import Any, TypeVar

import torch

from distcap.errors import DistcapError, FailureError
from distcap.format.job_rows import JobRows
from distcap.format.plan.hooks import HookRecord
from distcap.format.plan.model_plan import ModelPlan
from distcap.format.plan.selections import Selections
from distcap.format.shard.sample import Sample
from distcap.job.schema import Job, is_lent, lent_to
from distcap.model.capture.batch import CapturedBatch
from distcap.model.capture.batching import Limits, Size, batches, cpu_batch_tokens, gpu_batch_tokens
from distcap.model.capture.hooked_model import HookedModel
from distcap.model.capture.stacks import StackEncoder
from distcap.model.capture.transfer import CopyStream, Transfer
from distcap.model.checks.trial import Trial
from distcap.model.kernels.catalogue import optimisations_for
from distcap.model.kernels.heap import keep_large_blocks
from distcap.model.loading.devices import place, threads_asked, usable_cores
from distcap.model.loading.loader import restoring_modules
from distcap.model.loading.meta_model import DTYPES, text_config
from distcap.model.loading.placement import LocalRank, beside_the_writer
from distcap.model.sites.forward import model_failure

T = TypeVar("T")

_log = logging.getLogger(__name__)

_CPU_STACK_ELEMENTS = 2**25


class Capturer:
    def __init__(self, job: Job, model: ModelPlan, hooks: Mapping[str, HookRecord], local: LocalRank) -> None:
        self._job, self._hooks = job, hooks
        self.selections = Selections(hooks, JobRows.of(job).default)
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
            with restoring_modules() as restore:
                self.hooked = HookedModel(job, model, hooks, placement)
                undo.push(restore.pop_all())
            self._attention = getattr(text_config(self.hooked.model), "_attn_implementation", None)
            undo.callback(self.hooked.close)
            if not threads_asked(job.run) and not all(rows.is_one_row for rows, _ in self.selections.alike):
                weights = sum(weight.numel() for weight in self.hooked.model.parameters())
                self._threads = beside_the_writer(self._threads, weights, self._row_bytes)
                torch.set_num_threads(self._threads)
            self.hooked.batch_tokens = self._batch_tokens()
            self._undo = undo.pop_all()

    @property
    def description(self) -> str:
        threads = f"{self._threads} thread{'s' if self._threads > 1 else ''}"
        devices = " + ".join(self._devices())
        devices += ", a layer at a time" if self.hooked.streamed else ""
        text = f"{devices}, {self.hooked.plan.dtype}, {threads}, {self.hooked.batch_tokens:,} tokens a batch"
        return f"{text}; {', '.join(self._optimisations)}" if self._optimisations else text

    @property
    def setup(self) -> dict[str, Any]:
        named = (f"{d} ({torch.cuda.get_device_name(d)})" if "cuda" in d else d for d in self._devices())
        ours = [name for name in self._optimisations if name.endswith(" attention")]
        return {
            "device": " + ".join(named),
            "attention": ours[-1].removesuffix(" attention") if ours else self._attention,
            "optimisations": self._optimisations,
        }

    def _devices(self) -> list[str]:
        spread = dict.fromkeys(map(str, getattr(self.hooked.model, "hf_device_map", {}).values()))
        return [f"cuda:{to}" if to.isdigit() else to for to in spread] or [str(self.hooked.device)]

    def trial(self, samples: Sequence[Sample]) -> None:
        """Check the hooks on the job's first samples, and switch on the optimisations that change no row."""
        lent = lent_to(self._job)
        if lent.verdict is not None:
            self.hooked.adapter.can_pad, self.hooked.batch_tokens, names = lent.verdict
            known = optimisations_for(self._job.run)
            self._optimisations = [name for name in names if known[name](self.hooked, self._undo)]
            return
        with (
            self.hooked.splice.smoothed() if self.hooked.splice else nullcontext(),
            self.hooked.latents.bypassed(),
        ):
            self._check_and_optimise(samples)
        next(self.capture(samples)).wait()
        lent.verdict = self.hooked.adapter.can_pad, self.hooked.batch_tokens, self._optimisations

    def _check_and_optimise(self, samples: Sequence[Sample]) -> None:
        try:
            trial = Trial(self.hooked, samples)
            trial.check_sums()
        except DistcapError:
            raise
        except Exception as error:
            raise self._failure(samples[0], error) from error
        self.hooked.adapter.can_pad = trial.batching == "padded"
        if trial.batching == "single":
            self.hooked.batch_tokens = 1
        if self._job.run.optimize and not is_lent(self._job):  # glibc's settings cannot be put back exactly.
            keep_large_blocks(self._undo)
        self._optimisations = trial.keep_correct(optimisations_for(self._job.run), self._undo)

    def limits(self) -> Limits:
        return self.hooked.adapter.limits(self.hooked.batch_tokens, self._row_bytes, self.hooked.device)

    def batches(self, samples: Sequence[Sample]) -> Iterator[list[int]]:
        return batches([self.size(sample) for sample in samples], self.limits())

    def capture(self, samples: Sequence[Sample]) -> Iterator[CapturedBatch]:
        return self.in_batches(samples, self.batches, self._forward, self._halve_batch)

    def _halve_batch(self, failed: Sequence[Sample]) -> None:
        tokens = min(self.hooked.batch_tokens, sum(sample.length for sample in failed))
        self.hooked.batch_tokens = max(1, tokens // 2)
        _log.warning("Out of memory: going on with %d tokens a batch.", self.hooked.batch_tokens)

    def in_batches(
        self,
        samples: Sequence[Sample],
        group: Callable[[list[Sample]], Iterator[list[int]]],
        work: Callable[[list[int], list[Sample]], T],
        shrink: Callable[[list[Sample]], None],
    ) -> Iterator[T]:
        """`shrink` hears of a batch that did not fit in memory, and then all that is left is grouped anew."""
        left = set(range(len(samples)))
        while order := sorted(left):
            for numbers in group([samples[index] for index in order]):
                indices = [order[number] for number in numbers]
                batch = [samples[index] for index in indices]
                if (result := self.attempt(partial(work, indices, batch), batch)) is None:
                    shrink(batch)
                    break
                left.difference_update(indices)
                yield result
                del result  # The writer frees its memory, not the next pass.

    def close(self) -> None:
        self._undo.close()
        hooked = vars(self).pop("hooked", None)
        if hooked is not None and (hooked.device.type != "cpu" or self._job.run.device_map):
            del hooked
            free_memory()  # Also removes the offload folder.

    def attempt(self, work: Callable[[], T], samples: Sequence[Sample]) -> T | None:
        """None if these samples did not fit in memory together, and fewer may."""
        with suppress(torch.OutOfMemoryError), self._blaming(samples[0]):
            return work()
        free_memory()  # Only now has the traceback let go of the pass's tensors.
        if len(samples) == 1:
            remedy = "Set run.layerwise=true, or a lower run.max_memory or tokens.length."
            if self._job.generation is not None:  # Which cannot run a layer at a time.
                remedy = "Set run.device_map=auto, or a lower tokens.length or generation.max_new_tokens."
            raise FailureError(f"out of memory on the one sequence from {samples[0].origin()}. {remedy}")
        return None

    @contextmanager
    def _blaming(self, first: Sample) -> Iterator[None]:
        """What the model raises becomes torch's error for a lack of memory, or one that names the batch."""
        try:
            yield
        except DistcapError:
            raise
        except Exception as error:
            if is_out_of_memory(error):
                raise torch.OutOfMemoryError(str(error)) from error
            raise self._failure(first, error) from error

    def _failure(self, first: Sample, error: Exception) -> FailureError:
        return FailureError(
            model_failure(self.hooked.name, f"a batch that starts with {first.origin()}", error)
        )

    @property
    def stack_elements(self) -> int:
        """Off the CPU, as much as one layer's widest activation, which the batch leaves room for."""
        hooked = self.hooked
        return _CPU_STACK_ELEMENTS if hooked.device.type == "cpu" else hooked.batch_tokens * self._widest

    def forward(self, indices: list[int], samples: list[Sample]) -> CapturedBatch:
        """One batch of a sweep, which deals with a lack of memory itself."""
        with self._blaming(samples[0]):
            return self._forward(indices, samples)

    def _forward(self, indices: list[int], samples: list[Sample]) -> CapturedBatch:
        hooked, transfer = self.hooked, Transfer(self._streams)
        batch = hooked.adapter.batch(samples, self.limits())
        encoder = StackEncoder(self._hooks, batch, transfer, self.stack_elements)
        hooked.run(batch, encoder.add)
        return CapturedBatch(indices, batch, self.selections, encoder.finish(), transfer, hooked.plan.dtype)

    def size(self, sample: Sample) -> Size:
        return self.hooked.adapter.size(sample, self.selections.captured_bytes(sample))

    @cached_property
    def _row_bytes(self) -> int:
        return sum(hook.row_bytes for hook in self._hooks.values())

    @cached_property
    def _widest(self) -> int:
        structure = self.hooked.structure
        widths = [hook.width for hook in self._hooks.values() if hook.site != "logits" and not hook.sae]
        if structure is not None and structure.blocks:
            points = structure.blocks[0].sites.values()
            widths += [structure.width(point) or 1 for point in points if not isinstance(point, str)]
        return max(widths, default=1)

    def _batch_tokens(self) -> int:
        if self._job.run.batch_tokens != "auto":
            return self._job.run.batch_tokens
        hooked, widest = self.hooked, self._widest
        if (room := self.gpu_room()) is None:
            return cpu_batch_tokens(widest, self._row_bytes, self._threads)
        return gpu_batch_tokens(widest, DTYPES[hooked.plan.dtype].itemsize, room)

    def gpu_room(self) -> int | None:
        """The bytes that the weights leave on the fullest GPU. None without one."""
        hooked = self.hooked
        if hooked.device.type != "cuda":
            return None
        if hooked.streamed:
            return hooked.streamed.budget.batch_room
        weights: Counter[torch.device] = Counter({hooked.device: 0})
        for weight in hooked.model.parameters():
            weights[weight.device] += weight.nbytes
        weights[hooked.device] += hooked.sae_bytes
        gpus = [device for device in weights if device.type == "cuda"]
        return int(min(torch.cuda.get_device_properties(gpu).total_memory - weights[gpu] for gpu in gpus))


def is_out_of_memory(error: BaseException) -> bool:
    signs = ("out of memory", "can't allocate memory", "CUBLAS_STATUS_ALLOC_FAILED")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(
        sign in str(error) for sign in signs
    )


def free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
