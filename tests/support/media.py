"""Small folders of images and sound, and a job's samples of them without a model."""

import io

import numpy as np
import soundfile
from PIL import Image

from distcap.data.plan.planner import plan_data
from distcap.data.stream.decoding import decoded
from distcap.data.stream.lanes import Lanes
from distcap.format.plan.data_plan import DataPlan
from distcap.format.plan.model_plan import ModelPlan
from distcap.job.overrides import overridden
from distcap.job.schema import parse_job


def picture(seed):
    """Its size tells its seed."""
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (20, 24 + seed, 3), np.uint8))


def encoded(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def write_images(folder, count, labels=("cat", "dog")):
    """Gives them by name."""
    images = {f"{labels[seed % len(labels)]}/{seed:03}.png": picture(seed) for seed in range(count)}
    for name, image in images.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        image.save(folder / name)
    return images


def tone(seconds, rate=16_000, hertz=440):
    return (0.5 * np.sin(2 * np.pi * hertz * np.arange(round(seconds * rate)) / rate)).astype(np.float32)


def write_sound(path, samples, rate=16_000, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, samples, rate, **options)
    return path


class MediaJob:
    """`processor` is a folder that holds one. The plan goes through JSON, as it does for a rank."""

    def __init__(self, processor, takes, source, *overrides):
        sources = list(map(str, source)) if isinstance(source, list) else str(source)
        settings = {
            "output": "out",
            "model": {"name": str(processor)},
            "capture": {"hooks": ["resid_post.0"]},
        }
        self.job = parse_job(overridden(settings | {"data": {"source": sources}}, overrides))
        limits = {"dtype": "float32", "context": None, "vocab_size": None, "patch": 8}
        model = ModelPlan(name=str(processor), revision=None, takes=takes, **limits)
        self.plan = DataPlan.model_validate_json(plan_data(self.job, model).to_bytes())

    def undecoded(self, split="train"):
        lanes, samples, self.counts = Lanes(self.job, self.plan), [], []
        for lane in range(len(self.plan.lanes)):
            samples += (reader := lanes.open(split, lane))
            self.counts.append(reader.counts)
        return samples

    def samples(self, split="train"):
        return decoded(self.undecoded(split))

    def docs(self, split="train"):
        return [sample.json["docs"][0] for sample in self.samples(split)]
