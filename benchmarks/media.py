"""The data side of images and sound: planning a million files, and how many one core decodes."""

import os
import time

import numpy as np
import soundfile

from benchmarks.images import NAME, write_photos
from benchmarks.race import judge
from benchmarks.scale import peak_memory, saved
from distcap.data.plan.planner import plan_data
from distcap.data.stream.lanes import Lanes
from distcap.job.schema import parse_job
from distcap.model.planning import pin_model

_WHISPER = "openai/whisper-tiny"
_FILES_A_FOLDER = 1000


def _settings(model, source):
    return {
        "model": {"name": model},
        "data": {"source": str(source), "keep": "label"},
        "capture": {"hooks": "resid_post.1", "positions": "first"},
    }


def _linked_photos(folder, photo, count):
    """Hard links, which cost no space. A file can have only so many, so each folder has its own."""
    for label in range(count // _FILES_A_FOLDER):
        (inner := folder / f"n{label:08}").mkdir(parents=True)
        (first := inner / f"n{label:08}_0.JPEG").write_bytes(photo)
        for number in range(1, _FILES_A_FOLDER):
            os.link(first, inner / f"n{label:08}_{number}.JPEG")
    return folder


def million_files(folder, count=1_000_000):
    print(f"\n`plan --write` for DINOv2 on local JPEGs, in folders of {_FILES_A_FOLDER:,}")
    write_photos(folder / "one", 1)
    photo, figures = next((folder / "one").iterdir()).read_bytes(), []
    for files in (_FILES_A_FOLDER, count):
        source = _linked_photos(folder / str(files) / "photos", photo, files)
        began = time.perf_counter()
        memory = peak_memory("plan", "--write", saved(source.parent, _settings(NAME, source))) / 1e6
        seconds, size = time.perf_counter() - began, (source.parent / "out/job.json").stat().st_size / 1e6
        print(
            f"  {files:,} files: {seconds:.1f} s, {memory:,.0f} MB at the peak, a job.json of {size:.1f} MB"
        )
        figures.append((seconds, memory))
    judge("time added by the files", figures[1][0] - figures[0][0], 60, "{:.1f} s", at_most=True)
    judge("memory added", figures[1][1] - figures[0][1], 200, "{:,.0f} MB", at_most=True)


def _decoded_a_second(model, source):
    """By the CPU time of all threads, so that it is one core's."""
    job = parse_job(_settings(model, source) | {"output": "unused"})
    lanes = Lanes(job, plan_data(job, pin_model(job)))
    began = time.process_time()
    count = sum(sample.media.decode(sample) is not None for sample in lanes.open("train", 0))
    return count / (time.process_time() - began)


def decoding(folder, count=200):
    print("\nFrom a file to the model's input, on one core")
    rate = _decoded_a_second(NAME, write_photos(folder / "photos", count))
    print(f"  JPEGs of 500 by 375, for DINOv2: {rate:,.0f} images a second a core")
    print(f"  so a GPU needs {1000 / rate:.1f} cores for each 1,000 images a second")
    noise = np.random.default_rng(0).normal(0, 0.1, (30 * 44_100, 2))
    for ending in ("flac", "mp3"):
        (folder / ending).mkdir()
        soundfile.write(first := folder / ending / f"0.{ending}", noise, 44_100)
        for number in range(1, count // 10):
            os.link(first, folder / ending / f"{number}.{ending}")
        rate = _decoded_a_second(_WHISPER, folder / ending)
        print(
            f"  stereo {ending} at 44.1 kHz, for Whisper: {30 * rate:,.0f} seconds of sound a second a core"
        )
