"""Measures how far rounding alone moves a model's rows: in bfloat16, 1% on GPT-2 and 22% on Pythia."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor

from distcap.format.shard.sample import Sample
from distcap.model.capture.hooked_model import HookedModel
from distcap.model.capture.inputs.adapter import HookRows
from distcap.model.kernels.patching import loaded_blocks
from distcap.model.sites.points import Point, attach
from distcap.model.tolerance import row_errors

_MARGIN = 1.5


def rounding_allowances(hooked: HookedModel, samples: Sequence[Sample]) -> dict[str, float]:
    """For each hook, from a second pass in which every block's input is off in its last bit."""
    if hooked.plan.dtype == "float32":
        return dict.fromkeys(hooked.hooks, 0.0)
    exact, nudged = hooked.together(
        [partial(hooked.float_rows, samples), partial(_nudged_rows, hooked, samples)]
    )
    return {name: _allowance(nudged[name].values, rows.values) for name, rows in exact.items()}


def _nudged_rows(hooked: HookedModel, samples: Sequence[Sample]) -> dict[str, HookRows]:
    with _nudging(hooked):
        return hooked.float_rows(samples)


def allowance_of(hooked: HookedModel, rows: Callable[[], Tensor]) -> float:
    """The same measure for any rows, such as the logits that generation chooses from."""
    if hooked.plan.dtype == "float32":
        return 0.0
    exact = rows()
    with _nudging(hooked):
        return _allowance(rows(), exact)


def _allowance(nudged: Tensor, exact: Tensor) -> float:
    return _MARGIN * float(row_errors(nudged - exact, exact).nan_to_num(0, 0).median())


@contextmanager
def _nudging(hooked: HookedModel) -> Iterator[None]:
    with ExitStack() as hooks:
        for block, _ in loaded_blocks(hooked):
            hooks.enter_context(attach(hooked.model, Point(block.path, "input"), _nudged))
        yield


def _nudged(tensor: Tensor) -> Tensor:
    steps = torch.randint(-1, 2, tensor.shape, generator=torch.Generator().manual_seed(0), device="cpu")
    return (tensor * (1 + steps.to(tensor.device) * torch.finfo(tensor.dtype).eps)).to(tensor.dtype)
