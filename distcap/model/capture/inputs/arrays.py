"""Arrays as input: stacked as they are stored. Each hook has its own number of rows."""

import logging
import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from distcap.errors import DistcapError
from distcap.format.job_rows import JobRows
from distcap.format.row_selection import Reduction, RowSelection
from distcap.format.shard.sample import Sample
from distcap.job.schema import Job
from distcap.model.capture.batching import Limits, Size
from distcap.model.capture.inputs.adapter import HookRows, InputAdapter, InputBatch
from distcap.model.capture.inputs.layout import upload
from distcap.model.loading.meta_model import DTYPES
from distcap.model.loading.traced_model import TracedModel, model_keys
from distcap.model.sites.choosing import Hook, refuse
from distcap.model.sites.forward import call_model, model_failure
from distcap.model.sites.geometry import has_channels_first
from distcap.model.sites.trace import Trace

_log = logging.getLogger(__name__)


class ArrayBatch(InputBatch):
    def __init__(
        self,
        samples: Sequence[Sample],
        dtype: torch.dtype | None,
        pool: Reduction | None = None,
        hook_rows: Mapping[str, RowSelection] | None = None,
    ) -> None:
        """`dtype` is for arrays of floats; None leaves those as stored too."""
        self.samples, self._dtype = samples, dtype
        self.pool, self.groups = pool, {"content": None}
        self._pools = {name: rows.pool for name, rows in (hook_rows or {}).items() if rows.pool != pool}
        self._views = {own: ArrayBatch(samples, dtype, own) for own in self._pools.values()}

    def for_hook(self, name: str) -> "ArrayBatch":
        return self._views[self._pools[name]] if name in self._pools else self

    def inputs(self, device: torch.device) -> dict[str, Tensor]:
        arrays = [sample.input for sample in self.samples]
        batch = torch.from_numpy(np.stack(arrays, dtype=arrays[0].dtype.newbyteorder("=")))
        return {"input": upload(batch.to(self._dtype) if batch.is_floating_point() else batch, device)}

    def before_pooling(self, name: str, tensor: Tensor, width: int) -> tuple[Tensor, list[int]]:
        if tensor.shape[0] != len(self.samples) or (tensor.shape[-1] if tensor.ndim > 1 else 1) != width:
            raise DistcapError(
                f"capture.hooks: {name!r} has shape {list(tensor.shape)} for {len(self.samples)} from "
                f"{self.samples[0].origin()}, but its rows were {width} wide in the first sample. "
                "If its channels come before its positions, set channels_first."
            )
        rows = tensor.reshape(-1, width)
        return rows, self.counts(len(rows))

    def rows(self, name: str, tensor: Tensor, width: int) -> HookRows:
        rows, _ = self.before_pooling(name, tensor, width)
        if not self.pool:
            return HookRows(rows)
        rows = rows.reshape(len(self.samples), -1, width)
        return HookRows(rows.mean(1, dtype=torch.float32) if self.pool == "mean" else rows.amax(1).float())

    def counts(self, rows: int) -> list[int]:
        return [rows // len(self.samples)] * len(self.samples)


class ArrayAdapter(InputAdapter):
    def __init__(self, job: Job, traced: TracedModel) -> None:
        super().__init__(job, traced)
        for rows in JobRows.of(job).every:
            is_whole = rows.covers_the_text if rows.pool else rows.is_every_token and not rows.is_own
            if not is_whole:
                raise DistcapError(
                    f"{rows} needs tokens, and arrays have no positions to choose among",
                    key="capture.positions",
                    remedy="Leave it out. A pool of mean or max, for the job or a hook, takes all the rows.",
                )
        keys = model_keys(job)
        # A loader's module gets arrays as they are stored, unless the job has cast that module.
        self._dtype = None if keys.loader is not None and keys.dtype == "auto" else DTYPES[traced.plan.dtype]

    def trace(self, traced: TracedModel, example: Sample) -> Trace:
        # wav2vec2 makes its first weight on the CPU, even in a meta model.
        weight = max(traced.module.parameters(), key=lambda weight: weight.is_meta, default=torch.empty(0))
        # A meta model computes in float32, whatever the job's dtype.
        batch = ArrayBatch([example, example], torch.float32 if weight.is_meta else self._dtype)
        inputs = batch.inputs(torch.device("cpu") if weight.is_meta else weight.device)
        try:
            return Trace.of(traced.module, lambda: call_model(traced.module, inputs))
        except Exception as error:
            given = f"a batch of {example.input.dtype} arrays of shape {list(example.input.shape)}"
            advice = "Arrays are passed as stored; convert them in the module's forward."
            raise DistcapError(f"{model_failure(traced.name, given, error)} {advice}") from error

    def hook_shape(self, name: str, hook: Hook, trace: Trace) -> tuple[int, int]:
        shape = trace.view_at(hook.point).shape
        if shape[:1] != (2,) or 0 in shape or (hook.point.channels_first and len(shape) < 2):
            refuse(
                f"{name!r} has shape {list(shape)} for a batch of 2. Its first axis must count the samples."
            )
        if not hook.point.channels_first and has_channels_first(trace.view_at(hook.point), trace):
            _log.warning(
                "capture.hooks: %r is a convolution's map of shape %s, with its %d channels first, but its "
                "rows are taken along the last axis. Set channels_first on the hook for a row a position.",
                name,
                list(shape[1:]),
                shape[1],
            )
        width = 1 if len(shape) == 1 else shape[1 if hook.point.channels_first else -1]
        return 1 if hook.rows.pool else math.prod(shape[1:]) // width, width

    def probes(self, samples: Sequence[Sample]) -> tuple[list[Sample], list[Sample]]:
        alike = [
            s for s in (samples[0], samples[1 % len(samples)]) if s.input.shape == samples[0].input.shape
        ]
        return alike, alike

    def size(self, sample: Sample, captured_bytes: int) -> Size:
        return Size(sample.length, captured_bytes, f"{sample.input.dtype}{sample.input.shape}")

    def batch(self, samples: Sequence[Sample], limits: Limits | None = None) -> ArrayBatch:
        return ArrayBatch(samples, self._dtype, self.rows.pool, self.hook_rows)
