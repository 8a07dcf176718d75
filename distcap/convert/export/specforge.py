"""The folder of offline features that SpecForge trains an EAGLE-3 draft model from."""

import io
from pathlib import Path

import torch

from distcap.convert.export.destination import staged_folder
from distcap.convert.export.drafts import draft_bytes, draft_layers, draft_notes, draft_samples
from distcap.convert.export.source import Exported, ExportSource
from distcap.errors import DistcapError

_FILES_A_FOLDER = 2000


def export(source: ExportSource, target: Path) -> Exported:
    if source.dtype:
        raise DistcapError("SpecForge's head takes only bfloat16", key="--dtype", remedy="Leave it out.")
    written = 0
    with staged_folder(target, draft_bytes(source, torch.bfloat16)) as folder:
        for ids, mask, states in draft_samples(source, torch.bfloat16):
            # Copies, since torch saves the whole storage of a view.
            features = {
                "input_ids": ids,
                "loss_mask": mask,
                "aux_hidden_state": states[None, :, :-1].flatten(2).clone(),
                "hidden_state": states[None, :, -1].clone(),
            }
            first = written - written % _FILES_A_FOLDER
            path = folder / f"rows_{first}-{first + _FILES_A_FOLDER}" / f"data_{written}.ckpt"
            path.parent.mkdir(exist_ok=True)
            # torch would turn a full disk's OSError into a RuntimeError.
            torch.save(features, content := io.BytesIO())
            path.write_bytes(content.getbuffer())
            written += 1
    notes = draft_notes(source, written)
    if any(source.split.hooks[hook].store != "bfloat16" for hook in source.hooks):
        notes.append("The rows were rounded to bfloat16, which SpecForge's head needs.")
    keys = (
        f"data.hidden_states_path to {target} and model.aux_hidden_state_layer_ids to {draft_layers(source)}"
    )
    return Exported(written, [*notes, f"In SpecForge, set {keys}."])
