"""Work that a pass can skip on any device."""

from collections.abc import Callable
from contextlib import ExitStack

from torch import Tensor
from transformers import PreTrainedModel, masking_utils

from distcap.model.capture.hooked_model import HookedModel
from distcap.model.capture.inputs.media import MediaBatch
from distcap.model.capture.inputs.tokens import TokenBatch
from distcap.model.kernels.patching import forward_of, loaded_blocks, patch, patch_forward, patch_library
from distcap.model.sites.points import is_within
from distcap.model.sites.structure import is_causal


def drop_mask(hooked: HookedModel, undo: ExitStack) -> bool:
    """No token of a causal model sees the padding on its right, and attention is fastest with no mask."""
    if not (hooked.adapter.can_pad and is_causal(hooked.model)):
        return False
    patch(undo, hooked.adapter, "masks_padding", False)
    # Given no mask, transformers searches the input for padding and for restarting positions. On a GPU each
    # search waits for the batch before, and neither concerns us.
    for module in hooked.model.modules():
        if isinstance(module, PreTrainedModel):
            patch(undo, module, "warn_if_padding_and_no_attention_mask", lambda *_: None)
    if search := getattr(masking_utils, "find_packed_sequence_indices", None):
        ours = lambda positions: None if hooked.batch else search(positions)  # noqa: E731
        patch_library(undo, masking_utils, "find_packed_sequence_indices", ours)
    return True


def narrow_last_mlp(hooked: HookedModel, undo: ExitStack) -> bool:
    """No attention follows the last MLP, so it need only see the rows that are stored."""
    blocks = loaded_blocks(hooked)
    path = blocks[-1][0].mlp if blocks else None
    if path is None or hooked.structure is None or any(h.rows.covers_the_text for h in hooked.hooks.values()):
        return False
    if hooked.splice or hooked.edits:
        return False  # They may rewrite any token's row, and `kl` needs the row before each stored one.
    for hook in hooked.hooks.values():
        inside = is_within(hook.point.module, path) and hook.point.module != path
        # `loss` needs the row before each stored one, and a module of any other kind may mix rows.
        if inside or hook.site in ("loss", None):
            return False
    mlp = hooked.model.get_submodule(path)
    whole: Callable[[Tensor], Tensor] = forward_of(mlp)

    def narrowed(x: Tensor) -> Tensor:
        if not isinstance(hooked.batch, TokenBatch | MediaBatch):
            return whole(x)
        chosen = hooked.batch.stored_cells
        rows = whole(x.flatten(end_dim=-2).index_select(0, chosen.on(x.device))[None])[0]
        full = rows.new_zeros(x.shape[:-1].numel(), rows.shape[-1]).index_copy_(
            0, chosen.on(rows.device), rows
        )
        return full.view(*x.shape[:-1], -1)

    patch_forward(undo, mlp, narrowed)
    return True
