"""The folder that speculators trains a draft model from, as its `--data-path`."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import datasets
import torch
from safetensors.torch import save

from distcap.convert.export.arrow_folder import write_arrow_folder
from distcap.convert.export.destination import staged_folder
from distcap.convert.export.drafts import draft_bytes, draft_layers, draft_notes, draft_samples
from distcap.convert.export.source import Exported, ExportSource


def export(source: ExportSource, target: Path) -> Exported:
    stores = {source.split.hooks[hook].store for hook in source.hooks}
    lossless = stores.pop() if stores in ({"bfloat16"}, {"float16"}) else "float32"
    dtype = getattr(torch, source.dtype or lossless)
    number = datasets.Value("int64")
    features = datasets.Features(
        {"input_ids": datasets.List(number), "loss_mask": datasets.List(number), "seq_len": number}
    )
    frequencies: Counter[int] = Counter()
    written = 0

    def records(states_folder: Path) -> Iterator[dict[str, Any]]:
        nonlocal written
        states_folder.mkdir()
        for ids, mask, states in draft_samples(source, dtype):
            content = save({"hidden_states": states, "token_ids": ids})
            (states_folder / f"hs_{written}.safetensors").write_bytes(content)
            frequencies.update(ids[mask.bool()].tolist())
            written += 1
            yield {"input_ids": ids.numpy(), "loss_mask": mask.numpy(), "seq_len": len(ids)}

    with staged_folder(target, draft_bytes(source, dtype)) as folder:
        # Its reader takes for granted that the dataset gives tensors.
        write_arrow_folder(folder, source, features, records(folder / "hidden_states"), format_type="torch")
        with open(folder / "token_freq.pt", "wb") as file:
            torch.save(dict(frequencies), file)
    # It numbers a residual by the block that reads it.
    layers = " ".join(str(layer + 1) for layer in draft_layers(source))
    flags = f"--data-path {target} --target-layer-ids {layers} --on-missing raise"
    return Exported(written, [*draft_notes(source, written), f"In speculators, train with {flags}."])
