"""Reads one block's matrices at a time through transformers' own loader, which renames, merges and casts.

The files are mapped anew for each block. So the page cache holds whatever fits in host memory, once for all
of a node's ranks, and a rank itself holds none of it.
"""

import copy
import mmap
import os
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from functools import cache, partial
from typing import Any, Self

import torch
from safetensors import safe_open
from torch import Tensor, nn
from transformers import PreTrainedModel, core_model_loading, modeling_utils

from distcap.errors import FailureError
from distcap.model.layerwise.quantised import forget_packed, is_packed
from distcap.model.loading.meta_model import quiet_transformers


class _Deferred:
    """Stands for a checkpoint's tensor, which transformers reads with `tensor[...].to(device, dtype)`."""

    def __init__(self, mapped: Tensor, read: Callable[[Tensor, torch.dtype | None], Tensor]) -> None:
        self._read, self.is_floating_point = partial(read, mapped), mapped.is_floating_point

    def __getitem__(self, _: object) -> Self:
        return self

    def to(self, device: object, dtype: torch.dtype | None) -> Tensor:
        return self._read(dtype)


def _load(model: Any, tensors: Mapping[str, Any], config: Any) -> Any:
    # With no keys to expect, it does not reserve a GPU's memory for the whole model.
    return PreTrainedModel._load_pretrained_model(model, dict(tensors), None, config, [])


def _open(file: str) -> tuple[list[str], Callable[[str], Tensor]]:
    """The file's keys, and a function that maps one's tensor without reading it."""
    if file.endswith(".safetensors"):
        opened = safe_open(file, "pt")
        return opened.keys(), opened.get_tensor
    tensors = modeling_utils.load_state_dict(file)
    return list(tensors), tensors.__getitem__


def _version(file: str) -> tuple[int, int] | None:
    with suppress(OSError):
        status = os.stat(file)
        return status.st_size, status.st_mtime_ns
    return None


def _renaming(model: Any, config: Any) -> Callable[[str], str]:
    """From a checkpoint's key to the model's."""
    own, rules = model.state_dict(), copy.deepcopy(config.weight_mapping or [])  # Rules remember their use.
    renamings = [rule for rule in rules if isinstance(rule, core_model_loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, core_model_loading.WeightConverter)]

    def rename(key: str) -> str:
        new, _ = core_model_loading.rename_source_key(
            key, renamings, converters, model.base_model_prefix, own
        )
        return key if key in own and new not in own else new

    return rename


def is_streamed(weight: Tensor) -> bool:
    """Norms and biases stay on the device: they weigh nothing, and an adapter may change them."""
    return weight.ndim > 1


class BlockReader:
    def __init__(self, blocks: Sequence[str], device: torch.device) -> None:
        self._blocks, self._device = blocks, device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._files: dict[str, dict[str, str]] = defaultdict(dict)
        """By block, the file of each of its keys in the checkpoint."""
        self._versions: dict[str, tuple[int, int] | None] = {}
        self.places: dict[str, dict[str, tuple[nn.Module, str]]] = {}
        """By block, each matrix's module and name there. An adapter changes its path, but not those."""
        self.bytes_read = 0

    def load_the_rest(self, model: Any, _: None, files: Sequence[str], config: Any) -> Any:
        """For transformers' `_load_pretrained_model`. The blocks' matrices are checked, but stay unread."""
        # Blocks load into a twin, so that the model itself never changes under a pass.
        uncopyable = {id(weight): weight for weight in model.parameters() if is_packed(weight)}
        self._twin, self._config = copy.deepcopy(model, uncopyable), config
        tied = {key for pair in model.all_tied_weights_keys.items() for key in pair}
        is_quantised = config.hf_quantizer is not None
        block_of = {
            key: block
            for block in self._blocks
            for key, weight in model.get_submodule(block).named_parameters(block)
            if is_streamed(weight) and key not in tied
            if not (is_quantised and "scale" in key)  # The quantiser may recast those after loading.
        }
        rename, tensors = _renaming(model, config), dict[str, Any]()
        for file in files:
            self._versions[file] = _version(file)
            keys, mapped = _open(file)
            for key in keys:
                if (block := block_of.get(rename(key))) is None:
                    tensors[key] = mapped(key)
                    continue
                self._files[block][key] = file
                if not is_quantised:
                    tensors[key] = _Deferred(mapped(key), lambda tensor, dtype: tensor.to("meta", dtype))
        result = _load(model, tensors, config)
        for block in self._blocks:
            self.places[block] = {
                f"{path}.{name}": (module, name)
                for path, module in model.get_submodule(block).named_modules(prefix=block)
                for name, weight in module.named_parameters(recurse=False)
                if weight.is_meta and f"{path}.{name}" in block_of
            }
            if is_quantised:
                self._take_shapes(block)
                result[0].missing_keys.difference_update(self.places[block])
        return result

    def _take_shapes(self, block: str) -> None:
        """Quantisers do not work on the meta device, so the block is read to see what its matrices become."""
        for key, weight in self.read(block, threading.Event()).items():
            shape: Any = torch.empty(weight.shape, dtype=weight.dtype, device="meta")
            shape = nn.Parameter(shape, requires_grad=False)
            shape._is_hf_initialized = True
            setattr(*self.places[block][key], shape)
            forget_packed(self.places[block][key][0])

    def read(self, block: str, cancelled: threading.Event) -> dict[str, Tensor]:
        """On the device, by the keys of `places`. For one thread at a time, which may run beside a pass."""
        files = cache(self._reopen)

        def fetch(tensor: Tensor, dtype: torch.dtype | None) -> Tensor:
            if cancelled.is_set():
                raise CancelledError
            self.bytes_read += tensor.nbytes
            if self._device.type == "cpu":  # Or the pass would wait for the disk, page by page.
                tensor.reshape(-1).view(torch.uint8).numpy()[:: mmap.PAGESIZE].sum()
            with self._on_own_stream():  # transformers calls this from threads of its own.
                return tensor.to(self._device, dtype)

        sources = {key: _Deferred(files(file)(key), fetch) for key, file in self._files[block].items()}
        with self._on_own_stream():
            weights = self._converted(block, sources)
        if self._stream is not None:
            self._stream.synchronize()
        return weights

    @contextmanager
    def _on_own_stream(self) -> Iterator[None]:
        if self._stream is None:
            yield
            return
        # A new thread is on GPU 0, and going back to its stream would open a context there for every rank.
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            yield

    def _reopen(self, file: str) -> Callable[[str], Tensor]:
        if _version(file) != self._versions[file]:
            raise FailureError(
                f"{file} has changed or gone, and a layer at a time it is read all through the job",
                key="model.name",
                remedy="Put it back, and run the job again.",
            )
        return _open(file)[1]

    def _converted(self, block: str, sources: Mapping[str, Any]) -> dict[str, Tensor]:
        weights: dict[str, Tensor] = {}
        empty = {key: self._twin.get_parameter(key) for key in self.places[block]}
        try:
            with quiet_transformers():
                report, _ = _load(self._twin, sources, self._config)
        finally:  # Or the twin would keep what a read had loaded when it was cancelled or ran out of memory.
            for key in self.places[block]:
                path, _, name = key.rpartition(".")
                weight, layer = self._twin.get_parameter(key), self._twin.get_submodule(path)
                weights[key] = weight if is_packed(weight) else weight.data
                setattr(layer, name, empty[key])
                forget_packed(layer)
        if lacking := [key for key, weight in weights.items() if weight.is_meta]:
            errors = report.conversion_errors.values()  # It keeps a merge's errors for a report.
            why = next(iter(errors), "the checkpoint has no such matrix, or one of another shape")
            raise RuntimeError(f"{lacking[0]} did not load: {why}")
        return weights
