"""Capture a neural network's activations at scale. `__all__` is the whole public interface."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from distcap.errors import DistcapError
    from distcap.job.schema import Job
    from distcap.live.capturing import capture
    from distcap.live.streaming import stream
    from distcap.read.activations import Activations, load
    from distcap.runtime.rank import run

__all__ = ["Activations", "DistcapError", "Job", "capture", "load", "run", "stream"]

# Imported on first use, so that commands which need no torch start at once.
_HOMES = {
    "Activations": "distcap.read.activations",
    "DistcapError": "distcap.errors",
    "Job": "distcap.job.schema",
    "capture": "distcap.live.capturing",
    "load": "distcap.read.activations",
    "run": "distcap.runtime.rank",
    "stream": "distcap.live.streaming",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'distcap' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return list(__all__)
