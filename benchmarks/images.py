"""DINOv2 over a folder of photographs, beside the DataLoader loop that people write."""

import numpy as np
from PIL import Image

from benchmarks.race import Contender, judge, race

NAME, LAYER = "facebook/dinov2-small", 5
"""The sixth of its twelve blocks."""


def write_photos(folder, count):
    """JPEGs of ImageNet's usual size, with shapes and grain so that they compress about as photographs do."""
    random = np.random.default_rng(0)
    folder.mkdir()
    for number in range(count):
        shapes = Image.fromarray(random.integers(0, 256, (12, 16, 3), np.uint8)).resize((500, 375))
        grainy = np.asarray(shapes) + random.normal(0, 12, (375, 500, 1))
        Image.fromarray(grainy.clip(0, 255).astype(np.uint8)).save(folder / f"{number:05}.jpg", quality=92)
    return str(folder)


def dinov2(folder, count=48):
    source = write_photos(folder / "photos", count)
    settings = {
        "model": {"name": NAME, "dtype": "float32"},
        "data": {"source": source, "shuffle": False},
        "capture": {"hooks": f"resid_post.{LAYER}"},
    }
    ours = Contender("distcap", "ours:images", job=settings)
    ways = [{"batch": batch, "workers": workers} for batch in (4, 16) for workers in (0, 1)]
    loop = Contender(
        "DataLoader loop", "image_loop:image_loader", choices=ways, name=NAME, source=source, layer=LAYER
    )
    title = f"DINOv2-small resid_post.{LAYER}, every position of {count} JPEGs of 500 by 375, float32"
    race(title, [ours, loop], count, min(count, 16), "images")
    judge("against the DataLoader loop", ours.rate / loop.rate, 1.5)
