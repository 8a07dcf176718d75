"""Imported by the fork server alone: does once what would otherwise cost each forked rank seconds."""

import gc
import tempfile

import s3fs  # noqa: F401
import torch

import distcap
from distcap.cli.app import build_app
from tests.support.jobs import save_tiny_model

torch.set_num_threads(1)  # A pool of threads would not survive the fork.
build_app()
with tempfile.TemporaryDirectory() as folder:
    job = {
        "output": f"{folder}/out",
        "model": {"name": str(save_tiny_model(f"{folder}/model"))},
        "data": {"source": f"{folder}/text.txt"},
        "capture": {"hooks": ["resid_post.1"]},
        "run": {"device": "cpu", "threads": 1},
    }
    with open(job["data"]["source"], "w") as source:
        source.write("A line of text.\n")
    distcap.run(job)
gc.freeze()
