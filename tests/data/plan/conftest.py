from pathlib import Path

import pytest

import distcap
from distcap.data.plan import partition, source
from tests.support.jobs import read_samples

LENGTH = 64


@pytest.fixture
def run(tmp_path, byte_tokenizer, tokenizers_loaded_once, small_scale, monkeypatch):
    """Runs some of a world's ranks, one after another, so that any that waited would never end."""
    monkeypatch.setattr(source, "TOKENISED_BYTES", 0)  # Or planning would find every dry lane itself.
    monkeypatch.setattr(partition, "_WAVE_BYTES", 40_000)

    def run(name, data, tokens=None, world=1, ranks=None, **keys):
        job = {
            "output": str(tmp_path / name),
            "data": data,
            "tokens": {"tokenizer": byte_tokenizer, "length": LENGTH} | (tokens or {}),
            "shards": {"size": "25kB"},
            "run": keys,
        }
        for number in range(world) if ranks is None else ranks:
            with monkeypatch.context() as launcher:
                launcher.setenv("RANK", str(number))
                launcher.setenv("WORLD_SIZE", str(world))
                distcap.run(job)
        return tmp_path / name

    return run


def samples(output, split="train"):
    if not list(Path(output, "shards").glob(f"{split}-*")):
        return {}
    return {s["__key__"]: (s["tokens.npy"].tolist(), s["json"]["docs"]) for s in read_samples(output, split)}


def documents(found):
    return {(doc["file"], doc["byte"], doc["row"]) for _, docs in found.values() for doc in docs}
