"""The ranks of an adapt job, which, unlike those of a capture, work in step with one another."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any, TypeVar

import torch
from accelerate import Accelerator, DistributedType
from accelerate.tracking import TensorBoardTracker, WandBTracker

from distcap.errors import DistcapError, Stopped
from distcap.job.launcher import launcher_rank, started_by_launcher
from distcap.job.schema import Job
from distcap.model.loading.placement import LocalRank
from distcap.runtime.signals import StopSignal
from distcap.storage.folder import Folder
from distcap.storage.local import LocalFolder

T = TypeVar("T")

_DATA_PARALLEL = (DistributedType.NO, DistributedType.MULTI_CPU, DistributedType.MULTI_GPU)


def check_launch(job: Job, folder: Folder, local: LocalRank, environ: Mapping[str, str]) -> None:
    """Refuse what accelerate would pass over in silence, or NCCL would end with a traceback."""
    assert job.adapt is not None
    if launcher_rank(environ)[1] > 1 and not started_by_launcher(environ):
        raise DistcapError(
            "srun started several tasks, and each would train the same adapter alone. "
            "Start the ranks with `accelerate launch -m distcap.adapt`, once on each node."
        )
    if launcher_rank(environ)[1] > 1 and job.run.device not in ("auto", "cpu", "cuda"):
        raise DistcapError(f"run.device={job.run.device} would put every rank on one device. Use auto.")
    gpus = torch.cuda.device_count() if job.run.device in ("auto", "cuda") else 0
    if 0 < gpus < local.count:
        raise DistcapError(
            f"this node has {gpus} GPUs for {local.count} ranks, and in adapt each needs its own. "
            f"Start at most {gpus} ranks a node."
        )
    if "tensorboard" in job.adapt.trackers and not isinstance(folder, LocalFolder):
        raise DistcapError(
            "adapt.trackers: tensorboard appends to files in the output, which only a local folder allows. "
            "Use wandb, or a local output."
        )
    for tracker in job.adapt.trackers:
        if find_spec(tracker) is None:
            raise DistcapError(f"adapt.trackers: {tracker} is not installed. Run `pip install {tracker}`.")


class RankGroup:
    def __init__(self, device: torch.device, stop: StopSignal) -> None:
        # Unless it is told that they are on the CPU, every CPU rank takes itself for the only one.
        self.accelerator = Accelerator(cpu=device.type == "cpu", mixed_precision="no", dynamo_backend="no")
        self._stop = stop
        self.count: int = self.accelerator.num_processes
        self.is_first: bool = self.accelerator.is_main_process
        if (kind := self.accelerator.distributed_type) not in _DATA_PARALLEL:
            raise DistcapError(
                f"accelerate is set up for {kind.value}, and adapt uses plain data parallelism. "
                "Launch it with --multi_gpu, and without that part of accelerate's configuration."
            )
        if self.count != (started := launcher_rank(os.environ)[1]):
            raise DistcapError(
                f"{started} ranks were started, but accelerate joined {self.count}, so each would train "
                "alone. Start them with `accelerate launch --multi_gpu -m distcap.adapt`, or with torchrun."
            )

    def part_of(self, batch: Sequence[T]) -> Sequence[T]:
        return batch[self.accelerator.process_index :: self.count]

    def sums(self, *values: float) -> list[float]:
        # Apple's GPUs have no float64, and never run as several ranks.
        if self.count == 1:
            return list(values)
        own = torch.tensor(values, dtype=torch.float64, device=self.accelerator.device)
        return list(self.accelerator.reduce(own, "sum").tolist())

    def agree_on(self, number: int) -> bool:
        """Every rank gets the same answer."""
        is_the_mean = self.sums(number)[0] == number * self.count
        return self.sums(is_the_mean)[0] == self.count

    def check_for_signals(self) -> None:
        """Stops every rank at the same point, whichever of them the signal has reached by now."""
        if self.sums(self._stop.received is not None)[0]:
            raise Stopped(f"stopped by {self._stop.received or 'a signal to another rank'}")

    @contextmanager
    def tracking(
        self, trackers: Sequence[str], folder: Folder, name: str, job: dict[str, Any]
    ) -> Iterator[None]:
        """One tracked run for each adapter. Accelerate's end_training would end the process group too."""
        started: list[Any] = []
        if "tensorboard" in trackers:
            assert isinstance(folder, LocalFolder)
            started.append(TensorBoardTracker(name, folder.root / "tensorboard"))
        if "wandb" in trackers and self.is_first:  # Accelerate would start a run on every rank.
            started.append(WandBTracker(os.environ.get("WANDB_PROJECT", "distcap"), name=name, config=job))
        self.accelerator.log_with = started
        self.accelerator.init_trackers(name)
        try:
            yield
        finally:
            while self.accelerator.trackers:
                self.accelerator.trackers.pop().finish()
