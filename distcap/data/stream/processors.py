"""Runs a model's own image processor or feature extractor, built from the settings in the plan."""

import functools
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from distcap.errors import DistcapError
from distcap.format.plan.data_plan import MediaPlan

STEPS_A_SECOND = 50
"""Sound's tokens, as Whisper and wav2vec2 have them."""
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")


def processor_digests(folder: Path) -> dict[str, str]:
    files = [folder / name for name in _PROCESSOR_FILES]
    return {file.name: xxhash.xxh3_128_hexdigest(file.read_bytes()) for file in files if file.is_file()}


def processor_class(name: str) -> Any:
    """None unless it is one of transformers' own processors, since a plan is not trusted to name code."""
    import transformers

    found = getattr(transformers, name, None) if name.endswith(("ProcessorPil", "FeatureExtractor")) else None
    return found if isinstance(found, type) and not getattr(found, "is_dummy", False) else None


@functools.cache
def _float32_mode() -> Any:
    """Whisper's window takes torch's default dtype, which another thread changes while it loads a model."""
    import torch

    factories = (torch.hann_window, torch.hamming_window, torch.zeros, torch.ones, torch.linspace)

    class InFloat32(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            default = {"dtype": torch.float32} if func in factories else {}
            return func(*args, **default | (kwargs or {}))

    return InFloat32


class Processor:
    def __init__(self, plan: MediaPlan) -> None:
        if (kind := processor_class(plan.processor)) is None:
            raise DistcapError(
                f"this transformers has no {plan.processor}, which the job was planned with",
                remedy="Install the version that planned it, or choose a new output.",
            )
        self.loaded = kind.from_dict(dict(plan.settings))
        self._options = {"sampling_rate": plan.rate} if plan.rate else {}

    def __call__(self, item: Any, **options: Any) -> NDArray[np.float32]:
        """An image or a clip, always alone, so that nothing is padded to fit another."""
        return np.ascontiguousarray(self.model_inputs(item, **options)[0], np.float32)

    def model_inputs(self, item: Any, **options: Any) -> list[NDArray[Any]]:
        """The pixels or the sound, then whatever goes with them, such as a mask."""
        with _float32_mode()():
            output = self.loaded(item, return_tensors="np", **self._options, **options)
        return [output[name][0] for name in self.loaded.model_input_names if name in output]
