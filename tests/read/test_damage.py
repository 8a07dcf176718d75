"""A damaged output is an error that names the file, and never a short epoch, a crash or a hang."""

import json
import os
from pathlib import Path

import numpy as np
import pytest

import distcap
from distcap.errors import DistcapError
from tests.support.outputs import noise, write_output

HOOK = "resid_post.2"
SHARD = "shards/train-00000-000001.tar"


@pytest.fixture
def run(tmp_path):
    return Path(
        write_output(tmp_path / "run", [64] * 12, {HOOK: 64, "sparse": (9, "topk:2")}, values=noise).url
    )


def edit(path, change):
    record = json.loads(path.read_text())
    change(record)
    path.write_text(json.dumps(record))


def receipt_of(run):
    return next(run.glob("receipts/train-00000/000001.*.json"))


READS = {
    "batches": lambda acts: list(acts.batches(HOOK, 16, buffer="100kB")),
    "items": list,
    "windows": lambda acts: list(acts.windows(HOOK)),
    "arrays": lambda acts: acts.arrays(HOOK),
    "column": lambda acts: acts.column("label"),
}


@pytest.mark.parametrize("read", READS)
@pytest.mark.parametrize("state", ["missing", "cut short"])
def test_a_cut_or_missing_shard_is_an_error(run, read, state):
    acts = distcap.load(run)
    (run / SHARD).unlink() if state == "missing" else os.truncate(run / SHARD, 20_480)
    with pytest.raises(DistcapError, match=f"{SHARD} is {state}.*distcap verify"):
        READS[read](acts)


def test_a_shard_that_is_cut_in_mid_epoch_is_an_error(run):
    batches = distcap.load(run).batches(HOOK, 16, buffer="50kB")
    next(batches)
    os.truncate(run / SHARD, 0)
    with pytest.raises(DistcapError, match="cut short"):
        list(batches)


def test_a_shard_that_is_cut_while_it_is_open_is_an_error(run, monkeypatch):
    preadv = os.preadv
    monkeypatch.setattr(os, "preadv", lambda *call: os.truncate(run / SHARD, 9_000) or preadv(*call))
    with pytest.raises(DistcapError, match="cut short"):
        distcap.load(run).windows(HOOK, 1)[5]


def move_bytes_between_sequences(receipt):
    sizes = receipt["members"][f"{HOOK}.npy"]["sizes"]
    sizes[0], sizes[1] = sizes[0] + 4, sizes[1] - 4


@pytest.mark.parametrize(
    "change",
    [
        lambda receipt: receipt["members"].pop(f"{HOOK}.npy"),
        lambda receipt: receipt["members"][f"{HOOK}.npy"]["offsets"].__setitem__(0, 2**50),
        lambda receipt: receipt["special_rows"].__setitem__(-1, 2**40),
        lambda receipt: receipt["special_rows"].reverse(),
        lambda receipt: receipt["shard"].update(rows=7),
        move_bytes_between_sequences,
    ],
)
def test_a_receipt_that_does_not_fit_is_refused(run, change):
    edit(receipt_of(run), change)
    with pytest.raises(DistcapError, match=r"000001.*distcap verify"):
        list(distcap.load(run).batches(HOOK, skip_special=True))


def test_a_missing_receipt_is_named(run):
    receipt_of(run).unlink()
    with pytest.raises(DistcapError, match=r"000001\.\w+\.json is missing"):
        list(distcap.load(run).batches(HOOK))


@pytest.mark.parametrize(
    "change",
    [
        lambda manifest: manifest["shards"][1].update(path="../elsewhere.tar"),
        lambda manifest: manifest["shards"][1].update(rows=10**15),
        lambda manifest: manifest["shards"][1].update(rows=10**15, bytes=10**18),
        lambda manifest: manifest["shards"][1].update(special_rows=1000),
        lambda manifest: [shard.update(rows=10**16, bytes=4 * 10**18) for shard in manifest["shards"]],
        lambda manifest: manifest["shards"].pop(1),
        lambda manifest: manifest["hooks"][HOOK].update(width=32),
        lambda manifest: manifest["hooks"][HOOK].update(width=10**12),
    ],
)
@pytest.mark.parametrize(
    "read",
    [
        lambda acts: list(acts.batches(HOOK, skip_special=True)),
        lambda acts: acts.arrays(HOOK, skip_special=True),
    ],
)
def test_an_absurd_manifest_is_refused(run, change, read):
    edit(run / "manifest.json", change)
    with pytest.raises(DistcapError, match=r"distcap verify|not enough memory"):
        read(distcap.load(run))


@pytest.mark.parametrize("word", [b'{"docs"', b'"docs"', b'"end"'])
def test_a_samples_damaged_json_is_refused(run, word):
    (run / SHARD).write_bytes((run / SHARD).read_bytes().replace(word, word[:1] + b"x" + word[2:]))
    with pytest.raises(DistcapError, match=f"{SHARD} is damaged"):
        distcap.load(run).column("label")


def test_a_top_k_index_outside_the_width_is_refused(run):
    offset = json.loads(receipt_of(run).read_text())["members"]["sparse.indices.npy"]["offsets"][0]
    with open(run / SHARD, "r+b") as shard:
        shard.seek(offset)
        shard.write(np.int32(9).tobytes())
    with pytest.raises(DistcapError, match="outside its width"):
        list(distcap.load(run).batches("sparse"))


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: os.truncate(path, 500), np.savez])
def test_damaged_statistics_are_refused(run, damage):
    damage(run / "stats.npz")
    with pytest.raises(DistcapError, match=r"stats\.npz.*distcap verify"):
        distcap.load(run).batches(HOOK, normalize="standard")
