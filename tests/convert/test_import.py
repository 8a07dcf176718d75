"""HDF5 files become an ordinary output."""

import os

import datasets
import h5py
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from distcap import load
from distcap.convert import importing
from tests.support.commands import distcap
from tests.support.jobs import read_manifest, read_samples, shard_bytes


@pytest.fixture(autouse=True)
def small_shards(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(importing, "SHARD_BYTES", 10_000)
    monkeypatch.setattr(importing, "BLOCK_VALUES", 100)


def save(path, shape, dtype="f4", name="acts", **options):
    values = np.random.default_rng([*str(path).encode()]).normal(0, 3, shape).astype(dtype)
    with h5py.File(path, "a") as file:
        file.create_dataset(name, data=values, **options)
    return values


def change(path, index, value):
    with h5py.File(path, "a") as file:
        file["acts"][index] = value


def test_files_of_different_lengths_become_one_output_with_statistics():
    parts = [
        save("part_1.h5", (9, 5, 6)),
        save("part_2.h5", (1, 300, 6), ">f4"),
        save("part_3.h5", (0, 5, 6)),
        save("part_10.h5", (7, 2, 6), "f2", name="group/layer", compression="gzip", chunks=(3, 2, 6)),
    ]
    result = distcap("import", "part_*.h5", "part_1.h5", "--to", "run", "--hook", "conv.3")
    assert "17 samples with 359 rows of conv.3, from 4 files" in result.stdout
    assert "part_3.h5 has no samples" in result.stderr
    samples = read_samples("run")
    for sample, rows in zip(samples, [rows for part in parts for rows in part], strict=True):
        assert_array_equal(sample["conv.3.npy"], rows.astype(np.float32), strict=True)
    assert [sample["__key__"] for sample in samples] == [f"train-00000-{i:09d}" for i in range(17)]
    (doc,) = samples[-1]["json"]["docs"]
    assert (doc["file"], doc["row"]) == (os.path.abspath("part_10.h5"), 6)
    assert len(read_manifest("run")["shards"]) > 3

    rows = np.concatenate([part.reshape(-1, 6) for part in parts], dtype=np.float64)
    acts = load("run")
    statistics = acts.stats("conv.3")
    assert statistics.count == len(rows)
    for field in ("mean", "std", "min", "max"):
        assert_allclose(getattr(statistics, field), getattr(rows, field)(axis=0), rtol=1e-5)
    assert_array_equal(np.concatenate(list(acts.batches("conv.3", batch_size=50, shuffle=False))), rows)


@pytest.mark.parametrize("command", ["verify", "status", "stats", "merge", "show", "report"])
def test_other_commands_take_an_imported_output(command):
    save("a.h5", (4, 5, 6))
    distcap("import", "a.h5", "--to", "run")
    result = distcap(command, "run")
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize(("dtype", "store"), [("f2", "float16"), ("f4", "float32"), ("?", "sign")])
def test_import_and_export_give_back_the_file(dtype, store):
    os.mkdir("files")
    values = np.random.default_rng(0).integers(0, 2, (8, 3, 11)).astype(dtype)
    with h5py.File("files/A.HDF5", "w") as file:
        file["x"] = values
    assert distcap("import", "files", "--to", "run").returncode == 0
    assert read_manifest("run")["hooks"]["activations"]["store"] == store
    assert distcap("export", "run", "--format", "hdf5", "--to", "back.h5").returncode == 0
    with h5py.File("back.h5") as file:
        assert_array_equal(file["activations"][:], values, strict=True)


def test_samples_without_tokens_export_at_any_length_only_to_datasets():
    parts = [*save("a.h5", (2, 5, 6)), *save("b.h5", (1, 3, 6))]
    distcap("import", "*.h5", "--to", "run")
    for format in ("saelens", "tokens"):
        assert "has no tokens" in distcap("export", "run", "--format", format, "--to", "out.npy").stderr
    assert "from 3 to 5 rows" in distcap("export", "run", "--format", "hdf5", "--to", "out").stderr
    assert distcap("export", "run", "--format", "datasets", "--to", "out").returncode == 0
    assert datasets.load_from_disk("out")[:]["activations"] == [rows.tolist() for rows in parts]


def test_named_dataset_of_two_axes_gives_one_row_a_sample_and_says_that_it_rounds():
    values = save("a.h5", (5, 6), "f8")
    save("a.h5", (5,), name="labels")
    assert (
        "float64 values are rounded" in distcap("import", "a.h5", "--to", "run", "--dataset", "acts").stderr
    )
    assert_array_equal([s["activations.npy"] for s in read_samples("run")], values.astype("f4")[:, None])


@pytest.mark.parametrize(("dtype", "bad"), [("f4", np.nan), ("f4", -np.inf), ("f8", 1e300)])
def test_value_that_is_not_finite_is_refused_and_the_mended_file_resumes(dtype, bad):
    save("a.h5", (20, 5, 6), dtype)
    change("a.h5", (17, 2, 4), bad)
    result = distcap("import", "a.h5", "--to", "run")
    assert result.returncode == 2 and "a.h5, sample 17, position 2, channel 4" in result.stderr
    assert not os.path.exists("run/manifest.json") and not os.listdir("run/.staging")
    first = os.stat("run/shards/train-00000-000000.tar")
    change("a.h5", (17, 2, 4), 0)
    for output in ("run", "run", "fresh"):
        assert distcap("import", "a.h5", "--to", output).returncode == 0
    assert os.stat("run/shards/train-00000-000000.tar").st_mtime_ns == first.st_mtime_ns
    assert shard_bytes("run") == shard_bytes("fresh") and read_manifest("run") == read_manifest("fresh")


def test_mistake_before_the_first_shard_does_not_claim_the_folder():
    save("a.h5", (2, 5, 6))
    save("b.h5", (2, 5, 6))
    change("b.h5", 0, np.nan)
    assert distcap("import", "*.h5", "--to", "run").returncode == 2
    assert distcap("import", "a.h5", "--to", "run").returncode == 0


def test_rerun_on_changed_or_other_files_is_refused():
    save("a.h5", (9, 5, 6))
    save("b.h5", (9, 5, 6))
    distcap("import", "a.h5", "--to", "run")
    before = shard_bytes("run")
    assert "an import of other files" in distcap("import", "b.h5", "--to", "run").stderr
    change("a.h5", (8, 0, 0), 1.5)
    assert "have changed" in distcap("import", "a.h5", "--to", "run").stderr
    assert shard_bytes("run") == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("good.h5 none*.h5", "none*.h5 matches no HDF5 file"),
        ("good.h5 wide.h5", "wide.h5 has 7 channels"),
        ("two.h5", "Name one with --dataset: acts, more"),
        ("good.h5 --dataset other", "has no dataset 'other'"),
        ("flat.h5", "float32 of shape [5]"),
        ("text.h5", "text.h5 cannot be read as HDF5"),
        ("empty.h5", "no sample"),
        ("good.h5 --hook Layer/3", "lower-case"),
        ("good.h5 --hook tokens", "other than tokens"),
        ("s3://bucket/a.h5", "local files"),
        ("good.h5 --to .", "not distcap's"),
    ],
)
def test_refusal_names_the_cause(arguments, message, tmp_path):
    for name, shape in {
        "good": (2, 5, 6),
        "wide": (2, 5, 7),
        "two": (2, 6),
        "flat": (5,),
        "empty": (0, 6),
    }.items():
        save(f"{name}.h5", shape)
    save("two.h5", (2, 6), name="more")
    (tmp_path / "text.h5").write_text("not HDF5")
    result = distcap("import", "--to", "run", *arguments.split())
    assert result.returncode == 2 and message in result.stderr
    assert not os.path.exists("run")


def test_import_writes_to_s3(bucket):
    values = save("a.h5", (9, 5, 6))
    assert distcap("import", "a.h5", "--to", f"{bucket}/run").returncode == 0
    assert_array_equal(load(f"{bucket}/run")[8]["activations"], values[8])
