import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import distcap
from distcap.errors import DistcapError
from distcap.format.shard.sample import Sample
from tests.support.commands import launch
from tests.support.jobs import read_samples
from tests.support.outputs import noise, write_output

HOOK = "resid_post.2"


def test_items_equal_what_stock_webdataset_reads(acts, ragged):
    expected = read_samples(ragged.url)
    assert len(acts) == len(expected) == 150
    for item, sample in zip(acts, expected, strict=True):
        assert list(item) == ["tokens", HOOK, "mlp_in.1", "docs"]
        assert (item["tokens"].dtype, item[HOOK].dtype) == (torch.int64, torch.float32)
        assert item["docs"] == sample["json"]["docs"]
        for name in ("tokens", HOOK, "mlp_in.1"):
            np.testing.assert_array_equal(item[name], sample[f"{name}.npy"])


def test_indices_behave_as_a_lists(acts, ragged):
    for index in (-1, np.int64(17), torch.tensor(149)):
        np.testing.assert_array_equal(acts[index][HOOK], ragged.rows[HOOK][index])
    for index in (150, -151):
        with pytest.raises(IndexError, match="there are 150"):
            acts[index]


def test_it_names_its_hooks_and_survives_pickling(acts, ragged):
    acts.locate(0)
    copy = pickle.loads(pickle.dumps(acts))
    assert copy.hooks == {HOOK: 8, "mlp_in.1": 5}
    assert repr(copy) == f"<Activations {ragged.url} (train): 150 sequences, 2 hooks>"
    assert copy.locate(99) == acts.locate(99)


def test_stored_positions_come_with_the_item(tmp_path):
    written = write_output(tmp_path / "run", [10, 5], positions="content")
    assert distcap.load(written.url)[0]["positions"].tolist() == [1, 2, 3, 4, 6, 7, 8, 9]


def test_splits_are_apart_and_a_moved_output_still_reads(tmp_path):
    written = write_output(tmp_path / "run", [4] * 10, validation=3)
    moved = shutil.move(written.url, tmp_path / "elsewhere")
    assert len(distcap.load(moved)) == 7
    validation = distcap.load(Path(moved), split="validation")
    np.testing.assert_array_equal(validation.arrays(HOOK), written.stacked(HOOK)[28:])
    assert validation.stats(HOOK).count == 12
    with pytest.raises(DistcapError, match="no split 'test', only train and validation"):
        distcap.load(moved, split="test")


def test_an_unfinished_output_needs_partial(tmp_path):
    written = write_output(tmp_path / "run", [4] * 15, finish=False)
    Path(written.url, "shards/train-00000-000001.tar").unlink()
    with pytest.raises(DistcapError, match=r"distcap merge .*partial=True"):
        distcap.load(written.url)
    acts = distcap.load(written.url, partial=True)
    finished = [*range(20), *range(40, 60)]
    assert sorted(torch.cat(list(acts.batches(HOOK, 7)))[:, 0].tolist()) == finished
    assert acts.stats(HOOK).mean[0] == np.mean(finished)


def test_an_output_with_no_shard_yet_is_empty_and_serves_no_batch(tmp_path):
    written = write_output(tmp_path / "run", finish=False)
    shutil.rmtree(Path(written.url, "shards"))
    acts = distcap.load(written.url, partial=True)
    assert len(acts) == 0 and acts.arrays(HOOK).shape == (0, 8)
    with pytest.raises(DistcapError, match="no rows"):
        acts.batches(HOOK, epochs=None)
    with pytest.raises(DistcapError, match="no rows"):
        acts.stats(HOOK)


@pytest.mark.parametrize(
    ("output", "message"),
    [
        ("no/such/run", "not a distcap output"),
        (["a", 2], "path or URL"),
        ([], "path or URL"),
        ({}, "path or URL"),
        ({"": "a"}, "name"),
    ],
)
def test_what_is_no_output_is_refused(output, message):
    with pytest.raises(DistcapError, match=message):
        distcap.load(output)


def test_storage_options_for_a_local_folder_warn(ragged, caplog):
    distcap.load(ragged.url, storage_options={"anon": True})
    assert "storage_options are ignored" in caplog.text


def test_hooks_of_an_array_job_may_differ_in_their_rows(tmp_path):
    doc = {"file": "dna.npy", "byte": 0, "offset": 0, "start": 0, "end": 0}
    samples = [
        Sample(i, np.full((4, 20), i), {"docs": [doc | {"row": i, "columns": {"y": i}}]}) for i in range(9)
    ]
    rows = {"conv": 18, "pool": 6}
    written = write_output(
        tmp_path / "run", None, {"conv": 3, "pool": 2}, samples=samples, rows_per_sample=rows
    )
    acts = distcap.load(written.url)
    assert {name: len(value) for name, value in acts[4].items()} == rows | {"docs": 1}
    for hook, count in rows.items():
        assert sorted(torch.cat(list(acts.batches(hook, 5)))[:, 0].tolist()) == list(range(9 * count))
        assert acts.column("y", hook=hook).tolist() == np.repeat(range(9), count).tolist()
    origin = acts.locate(20, hook="pool")
    assert (origin.sequence, origin.position, origin.token, origin.columns) == (3, 2, None, {"y": 3})
    with pytest.raises(DistcapError, match="cannot be aligned"):
        acts.batches(["conv", "pool"])
    with pytest.raises(DistcapError, match="pass hook=NAME"):
        acts.locate(20)


@pytest.mark.slow
def test_reading_imports_no_model_library_and_exits_cleanly_in_mid_epoch(tmp_path):
    written = write_output(tmp_path / "run", [512] * 8, {HOOK: (1024, "bfloat16")}, values=noise)
    script = (
        f"import sys, distcap; acts = distcap.load({written.url!r}); acts[0]\n"
        f"batches = acts.batches({HOOK!r}, 512, epochs=None, buffer='20MB'); next(batches)\n"
        "print({'transformers', 'datasets', 'accelerate', 'pyarrow'} & set(sys.modules))"
    )
    result = launch("python", "-c", script)
    assert (result.returncode, result.stdout, result.stderr) == (0, "set()\n", "")
