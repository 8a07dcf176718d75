"""The optimisations, by the names that the log gives them."""

from collections.abc import Callable
from contextlib import ExitStack

from distcap.job.run_keys import RunKeys
from distcap.model.subject import Subject
from distcap.model.tuning import attention
from distcap.model.tuning.compiling import compile_blocks
from distcap.model.tuning.linear import pack_linear_layers, widen_products
from distcap.model.tuning.pointwise import fuse_activations, fuse_norms
from distcap.model.tuning.rotary import fuse_rotations
from distcap.model.tuning.shortcuts import drop_mask, narrow_last_mlp

Tuning = Callable[[Subject, ExitStack], bool]
"""Changes the model, leaves on the stack what undoes that, and says whether it found anything to change."""

TUNINGS: dict[str, Tuning] = {
    "maskless padding": drop_mask,
    "tiled attention": attention.use_causal_attention,
    "unpadded batches": attention.unpad_batches,
    "shared prefixes": attention.share_prefixes,
    "variable-length kernels": attention.use_varlen_kernels,
    "steered SDPA": attention.steer_sdpa,
    "fused activations": fuse_activations,
    "fused norms": fuse_norms,
    "fused rotations": fuse_rotations,
    "packed weights": pack_linear_layers,
    "widened products": widen_products,
    "a narrowed last MLP": narrow_last_mlp,
}


def tunings_for(run: RunKeys) -> dict[str, Tuning]:
    """Compiling comes last, so that it takes in the others."""
    return (TUNINGS if run.optimize else {}) | ({"compiled blocks": compile_blocks} if run.compile else {})
