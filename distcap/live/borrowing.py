"""Borrows the caller's model, tokenizer and torch settings, and gives each back as it was."""

import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import nn
from transformers import PreTrainedTokenizerBase

from distcap.data.stream.tokens.tokenizer import load_tokenizer
from distcap.errors import DistcapError
from distcap.job.schema import Job, Lent, with_lent
from distcap.live.media import is_a_processor
from distcap.live.remembering import remembering
from distcap.model.loading.loader import snapshot

# Weak, so that a model which the caller deletes frees its memory.
_tokenizers: WeakKeyDictionary[nn.Module, Any] = WeakKeyDictionary()


@contextmanager
def apart_from_the_caller() -> Iterator[None]:
    """The caller's torch modes and defaults do not reach the model; their random state and threads stay."""
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    with ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        # The context slows every call of torch. In torch 2.6, get_default_device misses the caller's own.
        if torch.empty(0).device.type != "cpu":
            stack.enter_context(torch.device("cpu"))
        stack.enter_context(torch.random.fork_rng(gpus, device_type="cuda"))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        for device in ("cpu", "cuda", "mps"):
            if torch.is_autocast_enabled(device):
                stack.enter_context(torch.autocast(device, enabled=False))
        yield


def unwrapped(model: nn.Module) -> nn.Module:
    """Without DDP, whose pass would wait for other ranks, and `torch.compile`, which skips new hooks."""
    inner: Any = model._modules.get("_orig_mod", model)
    if isinstance(inner, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(inner.module)
    is_a_pair = getattr(getattr(inner, "config", None), "is_encoder_decoder", False)
    module: nn.Module = inner.get_encoder() if is_a_pair else inner
    return module


def home_of(module: nn.Module) -> str:
    """The device that its input goes to."""
    homes = (
        getattr(getattr(part, "_hf_hook", None), "execution_device", None)
        if weight.is_meta
        else weight.device
        for part in module.modules()
        for weight in part.parameters(recurse=False)
    )
    device = torch.device(next((home for home in homes if home is not None), "cpu"))
    return str(device) if device.type == "cuda" else device.type


def name_of(module: nn.Module) -> str:
    return str(getattr(getattr(module, "config", None), "name_or_path", ""))


def own_tokenizer(module: nn.Module, job: Job) -> Any:
    """The one that lies beside the checkpoint which the module was loaded from, if it was."""
    if not (name := name_of(module)):
        return None
    if module not in _tokenizers:
        revision = getattr(module.config, "_commit_hash", None)
        _tokenizers[module] = load_tokenizer(name, revision, job)
    return _tokenizers[module]


@contextmanager
def borrowed(job: Job, module: nn.Module | None, tokenizer: Any) -> Iterator[Job]:
    """The job with these attached."""
    lent = Lent(module, tokenizer)
    with ExitStack() as stack:
        if tokenizer is not None and not is_a_processor(tokenizer):
            stack.enter_context(_restoring_settings(tokenizer))
        if module is not None:
            stack.enter_context(remembering(job, lent))
            stack.callback(snapshot(module))
            _alias_weights(module.eval())
        yield with_lent(job, lent)


def _alias_weights(model: nn.Module) -> None:
    """The same memory in other objects. A cast of the caller's own would cut them off from DDP's hooks."""
    aliases: dict[int, nn.Parameter] = {}
    for module in model.modules():
        # A quantised weight is more than its memory, and an RNN keeps a list of its own.
        for name, weight in () if isinstance(module, nn.RNNBase) else list(module._parameters.items()):
            if type(weight) is nn.Parameter:
                alias = aliases.setdefault(id(weight), nn.Parameter(weight.detach(), requires_grad=False))
                vars(alias).update(vars(weight))
                module._parameters[name] = alias


@contextmanager
def _restoring_settings(tokenizer: Any) -> Iterator[None]:
    if not isinstance(tokenizer, PreTrainedTokenizerBase):
        raise DistcapError(
            f"a {type(tokenizer).__name__} is not a transformers tokenizer",
            key="tokenizer",
            remedy="Pass one, or its name or folder.",
        )
    with ExitStack() as undo:
        undo.callback(setattr, tokenizer, "split_special_tokens", tokenizer.split_special_tokens)
        if (backend := getattr(tokenizer, "backend_tokenizer", None)) is not None:
            undo.callback(setattr, backend, "encode_special_tokens", backend.encode_special_tokens)
            if backend.truncation:
                undo.callback(backend.enable_truncation, **backend.truncation)
            if backend.padding:
                undo.callback(backend.enable_padding, **backend.padding)
        yield
