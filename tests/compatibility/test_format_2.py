"""format-2/ holds outputs as format 2 was first written. Never regenerate or edit them.

`words` is a mixture with hooks' own positions, a pool, a mask, latents, an edit and generated responses. Its
budget was raised once, and its half-finished copy stopped during that raise. `photos` is a folder of images.
Their records name the inputs under /PROJECT, which stands for wherever they are copied to.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml

import distcap
from distcap.job.fingerprint import fingerprint
from tests.combinations.expected import assert_holds_the_plain_rows
from tests.support import commands
from tests.support.jobs import read_manifest, read_samples, shard_bytes

pytestmark = pytest.mark.parametrize(("name", "sequences"), [("words", 12), ("photos", 6)])


@pytest.fixture
def job(name, tmp_path, monkeypatch):
    if name == "photos":  # Written with Pillow 13. 11.1 resizes one of them a grey level apart.
        pytest.importorskip("PIL", minversion="13")
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("format-2"), tmp_path / "project"))
    for record in Path().rglob("*.json"):
        record.write_bytes(record.read_bytes().replace(b"/PROJECT", bytes(Path.cwd())))
    return yaml.safe_load(Path(f"{name}.yaml").read_text())


def test_the_complete_output_opens_whole(job, name, sequences):
    manifest = read_manifest(job["output"])
    assert manifest["format"] == 2
    assert manifest["fingerprint"] == fingerprint(distcap.Job.from_file(f"{name}.yaml"))
    assert len(distcap.load(job["output"])) == sequences
    assert_holds_the_plain_rows(job, "train")
    for command in (["verify", "--recompute", 2], ["merge"], ["export", "--format", "datasets", "--to", "x"]):
        done = commands.distcap(command[0], f"{name}.yaml", *command[1:])
        assert done.returncode == 0, done.stderr


def test_the_half_finished_output_resumes(job, name, sequences):
    complete, half = job["output"], f"half/{name}"
    before = shard_bytes(half)
    assert 0 < len(distcap.load(half, partial=True)) < sequences
    assert distcap.run(job | {"output": half})
    assert before.items() < shard_bytes(half).items()
    assert shard_bytes(half).keys() == shard_bytes(complete).keys()
    for ours, theirs in zip(read_samples(half), read_samples(complete), strict=True):
        assert (ours["__key__"], ours["json"]) == (theirs["__key__"], theirs["json"])
        np.testing.assert_array_equal(ours.get("tokens.npy"), theirs.get("tokens.npy"))
    assert read_manifest(half)["totals"] == read_manifest(complete)["totals"]
    assert_holds_the_plain_rows(job | {"output": half}, "train")
    assert commands.distcap("verify", half).returncode == 0
