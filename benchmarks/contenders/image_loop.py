"""The DataLoader loop over photographs. It is apart from `loops`, as the peers' environment has no Pillow."""

from pathlib import Path

import torch
import transformers
from PIL import Image

from benchmarks.contenders.loops import save


def image_loader(name, source, layer):
    """A DataLoader of the processor's output, and the whole model with `output_hidden_states`."""
    processor = transformers.AutoImageProcessor.from_pretrained(name)
    model = transformers.AutoModel.from_pretrained(name, dtype="float32")
    paths = sorted(Path(source).rglob("*.jpg"))

    def collate(some):
        return processor([Image.open(path).convert("RGB") for path in some], return_tensors="pt")

    def run(folder, amount, batch, workers):
        loader = torch.utils.data.DataLoader(paths[:amount], batch, num_workers=workers, collate_fn=collate)
        for number, inputs in enumerate(loader):
            with torch.inference_mode():
                states = model(**inputs, output_hidden_states=True).hidden_states
            save(folder / f"{number}.npy", states[layer + 1])
        return amount

    return run
