"""Pins the files that hold the edits' vectors, and reads them."""

from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor

from distcap.errors import DistcapError
from distcap.format.plan.model_plan import Pinned
from distcap.job.keys.model import ModelKeys
from distcap.job.quantities import first_few
from distcap.job.secrets import one_line, redacted
from distcap.model.loading.digests import file_digest
from distcap.model.loading.pinning import pinned_files

EDITS_KEY = "model.edits"

_SAVE = "Save one vector with numpy.save or safetensors' save_file."


def pin_vectors(keys: ModelKeys) -> dict[str, Pinned]:
    return {edit.vector: _pin(edit.vector) for edit in keys.edits if edit.vector is not None}


def _pin(given: str) -> Pinned:
    file = Path(given).expanduser()
    if not file.is_file():
        remedy = "Give the path of a .npy or .safetensors file on this machine."
        raise DistcapError(f"there is no file {redacted(given)}", key=EDITS_KEY, remedy=remedy)
    if file.suffix.lower() not in (".npy", ".safetensors"):
        raise DistcapError(f"{given} is not a .npy or .safetensors file", key=EDITS_KEY, remedy=_SAVE)
    try:
        return Pinned(name=str(file.parent.resolve()), revision=None, files={file.name: file_digest(file)})
    except OSError as error:
        raise DistcapError(f"cannot read {given} ({one_line(error)}).", key=EDITS_KEY) from None


def load_vector(pinned: Pinned) -> Tensor:
    """float32 `[width]`, from a file that is still the planned one."""
    [file] = pinned_files(pinned, 0, EDITS_KEY)
    try:
        tensors = {"": _from_npy(file)} if file.suffix.lower() == ".npy" else load_file(file)
    except Exception as error:  # Each library has several kinds for a damaged file.
        raise DistcapError(f"cannot read {file} ({one_line(error)})", key=EDITS_KEY, remedy=_SAVE) from None
    if problem := _problem(tensors):
        raise DistcapError(f"{file} {problem}", key=EDITS_KEY, remedy=_SAVE)
    return next(iter(tensors.values())).float().flatten().clone()


def _from_npy(file: Path) -> Tensor:
    array = np.lib.format.open_memmap(file, "r")  # Never a pickle, and never more than the file holds.
    return torch.tensor(array.astype(np.float64, casting="same_kind"))


def _problem(tensors: dict[str, Tensor]) -> str | None:
    if len(tensors) != 1:
        return f"holds {len(tensors)} tensors ({first_few([repr(name) for name in tensors], 4) or 'none'})"
    [tensor] = tensors.values()
    if tensor.squeeze().ndim > 1 or not tensor.numel():
        return f"has the shape {list(tensor.shape)}"
    if tensor.is_complex() or not tensor.float().isfinite().all():
        return "holds values that are not finite real numbers"
    return None
