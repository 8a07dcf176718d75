"""How far a row may be from the plain model's before it counts as another tensor."""

from typing import NamedTuple

import torch
from torch import Tensor


class Tolerance(NamedTuple):
    """Of a row's relative error. A wrong tensor spoils most rows, and rounding only a few."""

    median: float
    worst: float


TOLERANCES = {
    "float32": Tolerance(2e-3, 3e-2),
    "float16": Tolerance(2e-2, 0.5),
    "bfloat16": Tolerance(5e-2, 0.7),
}


def row_errors(gaps: Tensor, expected: Tensor) -> Tensor:
    """Each row's gap over its own size. A row near zero is held to the size of the others."""
    sizes = expected.double().norm(dim=1)
    floor = 1.0 if expected.shape[1] == 1 else max(0.1 * float(sizes.median()), 1e-30)
    return torch.div(gaps.double().norm(dim=1), sizes.clamp_min(floor))


def excess(errors: Tensor, dtype: str, allowance: float = 0, *, outliers: float = 0) -> str | None:
    """A phrase if the errors are more than the compute dtype's rounding and a store's `allowance`.

    `outliers` is the fraction of the rows that may be off by any amount, as long as the median is not.
    """
    tolerance = TOLERANCES[dtype]
    errors = torch.nan_to_num(errors, nan=torch.inf, posinf=torch.inf)
    far = int((errors > tolerance.worst + allowance).sum())
    if errors.median() <= tolerance.median + allowance and far <= outliers * len(errors):
        return None
    return f"rows are off by {errors.median():.2%}, and row {int(errors.argmax())} by {errors.max():.2%}"
