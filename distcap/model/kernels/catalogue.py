"""The optimisations, by the names that the log gives them."""

from collections.abc import Callable
from contextlib import ExitStack

from distcap.job.keys.run import RunKeys
from distcap.model.capture.hooked_model import HookedModel
from distcap.model.kernels import attention
from distcap.model.kernels.compiling import compile_blocks
from distcap.model.kernels.linear import multiply_in_float32, pack_linear_layers
from distcap.model.kernels.pointwise import fuse_activations, fuse_norms
from distcap.model.kernels.rotary import fuse_rotations
from distcap.model.kernels.shortcuts import drop_mask, narrow_last_mlp

Optimisation = Callable[[HookedModel, ExitStack], bool]
"""Changes the model, leaves on the stack what undoes that, and says whether it found anything to change."""

OPTIMISATIONS: dict[str, Optimisation] = {
    "maskless padding": drop_mask,
    "tiled attention": attention.use_tiles,
    "variable-length attention": attention.use_varlen_kernels,
    "unpadded batches": attention.unpad_batches,
    "shared prefixes": attention.share_prefixes,
    "steered SDPA": attention.steer_sdpa,
    "fused activations": fuse_activations,
    "fused norms": fuse_norms,
    "fused rotations": fuse_rotations,
    "packed weights": pack_linear_layers,
    "float32 matmul fallback": multiply_in_float32,
    "a narrowed last MLP": narrow_last_mlp,
}


def optimisations_for(run: RunKeys) -> dict[str, Optimisation]:
    """Compiling comes last, so that it takes in the others."""
    return (OPTIMISATIONS if run.optimize else {}) | (
        {"compiled blocks": compile_blocks} if run.compile else {}
    )
