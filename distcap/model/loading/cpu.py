"""Which library multiplies matrices on this CPU. By rule: a choice by timing would change a rerun's bytes."""

from contextlib import suppress
from functools import cache
from pathlib import Path

import torch


def is_onednn_faster(vendor: str, instructions: str) -> bool:
    """In float32, against torch's own choice, which on x86 is MKL.

    MKL keeps its AVX-512 kernels for Intel's CPUs, so on AMD's oneDNN wins with AVX-512; with AVX2 it loses.
    Intel and ARM are unmeasured, and keep torch's choice.
    """
    return vendor == "AuthenticAMD" and instructions == "AVX512"


def has_kernels(dtype: torch.dtype) -> bool:
    """Whether oneDNN can multiply in this dtype here."""
    if not torch.backends.mkldnn.is_available():
        return False
    if dtype == torch.bfloat16:
        return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    return dtype == torch.float32 or bool(torch.ops.mkldnn._is_mkldnn_fp16_supported())


def uses_onednn(dtype: torch.dtype) -> bool:
    """In 16 bits torch calls oneDNN itself, but packs the weights anew for each product."""
    if dtype == torch.float32 and not is_onednn_faster(_vendor(), torch.backends.cpu.get_cpu_capability()):
        return False
    return has_kernels(dtype)


def instruction_sets() -> str:
    """As Linux lists them on x86 or on ARM."""
    return _described("flags") or _described("Features")


def _vendor() -> str:
    return _described("vendor_id")


@cache
def _described(field: str) -> str:
    with suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        return next((line.partition(":")[2].strip() for line in lines if line.startswith(field)), "")
    return ""
