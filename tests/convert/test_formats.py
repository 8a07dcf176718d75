"""Each format, read back by its own reader, against what stock webdataset finds in the shards."""

import csv
import json

import datasets
import h5py
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from distcap import run
from distcap.convert.export import arrow_folder, npz
from tests.support.commands import distcap
from tests.support.jobs import read_samples
from tests.support.outputs import make_samples, write_output


def export(output, format, to, *flags):
    result = distcap("export", output, "--format", format, "--to", to, *flags)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def samples(packed):
    return read_samples(packed)


@pytest.fixture(scope="module")
def full(samples):
    assert len(samples[-1]["tokens.npy"]) < 16
    return [sample for sample in samples if len(sample["tokens.npy"]) == 16]


def stacked(samples, member):
    return np.stack([sample[f"{member}.npy"] for sample in samples])


def test_saelens_folder_holds_the_full_sequences_under_saelens_names(packed, full, tmp_path, monkeypatch):
    monkeypatch.setattr(arrow_folder, "BATCH_BYTES", 100_000)
    monkeypatch.setattr(arrow_folder, "BATCHES_A_FILE", 3)
    said = export(packed, "saelens", tmp_path / "cache", "--hook", "resid_post.1", "--hook", "mlp_in.0")
    cache = datasets.load_from_disk(tmp_path / "cache")
    assert cache.features == {
        "blocks.1.hook_resid_post": datasets.Array2D((16, 32), "float32"),
        "mlp_in.0": datasets.Array2D((16, 32), "float32"),
        "token_ids": datasets.List(datasets.Value("int32"), length=16),
    }
    found = cache.with_format("numpy")[:]
    assert_array_equal(found["blocks.1.hook_resid_post"], stacked(full, "resid_post.1"))
    assert_array_equal(found["mlp_in.0"], stacked(full, "mlp_in.0"))
    assert_array_equal(found["token_ids"], stacked(full, "tokens"))
    assert len(cache.cache_files) > 1
    assert "Left out 1 sequence shorter than 16" in said
    assert "--split validation" in said
    assert "hook_name='blocks.1.hook_resid_post', context_size=16 and d_in=32" in said


def test_saelens_folder_of_another_split_in_float16(packed, tmp_path):
    flags = ["--hook", "blocks.1.hook_resid_post", "--split", "validation", "--dtype", "float16"]
    export(packed, "saelens", tmp_path / "cache", *flags)
    cache = datasets.load_from_disk(tmp_path / "cache")
    assert cache.features["blocks.1.hook_resid_post"].dtype == "float16"
    expected = stacked(read_samples(packed, "validation"), "resid_post.1").astype(np.float16)
    assert_array_equal(cache.with_format("numpy")[:]["blocks.1.hook_resid_post"], expected)


def test_exports_of_different_rows_do_not_share_a_datasets_cache(packed, tmp_path):
    for split in ("train", "validation"):
        export(packed, "saelens", tmp_path / split, "--split", split, "--hook", "mlp_in.0")
    assert len({datasets.load_from_disk(folder)._fingerprint for folder in tmp_path.iterdir()}) == 2


def test_hdf5_is_a_file_for_each_hook_with_one_dataset(packed, full, tmp_path):
    said = export(packed, "hdf5", tmp_path / "h5")
    hooks = ["mlp_gate.0", "mlp_gate.1", "mlp_in.0", "mlp_in.1", "resid_post.1"]
    assert sorted(path.stem for path in (tmp_path / "h5").iterdir()) == hooks
    for hook in hooks:
        with h5py.File(tmp_path / "h5" / f"{hook}.h5") as file:
            assert list(file) == ["activations"]
            assert_array_equal(file["activations"][:], stacked(full, hook), strict=True)
    assert "Left out 1 sequence" in said


@pytest.mark.parametrize("store", ["float16", "sign"])
def test_hdf5_of_last_tokens_goes_to_one_named_file_in_its_stored_type(tmp_path, store):
    written = write_output(tmp_path / "run", [3, 9, 5], {"resid_post.2": (12, store)}, positions="last")
    assert "Left out" not in export(written.url, "hdf5", tmp_path / "last.h5")
    rows = np.stack(written.rows["resid_post.2"])
    with h5py.File(tmp_path / "last.h5") as file:
        expected = rows > 0 if store == "sign" else rows.astype(np.float16)
        assert_array_equal(file["activations"][:], expected, strict=True)


def test_npz_index_leads_to_every_row_in_order(packed, samples, tiny_model, corpus, tmp_path, monkeypatch):
    monkeypatch.setattr(npz, "BATCH_ROWS", 700)
    said = export(packed, "npz", tmp_path / "npz")
    with open(tmp_path / "npz" / "dataset.csv", newline="") as file:
        index = list(csv.DictReader(file))
    batches = {path.name: dict(np.load(path)) for path in (tmp_path / "npz" / "arrays").glob("batch_*.npz")}
    assert len(batches) > 2
    for layer in (0, 1):
        for array, site in (("hidden_states", "mlp_in"), ("mlp_activations", "mlp_gate")):
            found = [batches[r["batch_file"]][f"{array}_layer_{layer}"][int(r["batch_index"])] for r in index]
            expected = np.concatenate([sample[f"{site}.{layer}.npy"] for sample in samples])
            assert_array_equal(np.stack(found), expected, strict=True)
    assert json.loads((tmp_path / "npz" / "metadata.json").read_text()) == {
        "model_name": str(tiny_model),
        "dataset_name": str(corpus),
        "dataset_config": None,
        "num_samples": len(index),
        "num_layers": 2,
        "hidden_dim": 32,
        "intermediate_dim": 128,
    }
    assert "Left out resid_post.1" in said


def test_npz_gives_signs_as_ones_and_zeros(ragged, tmp_path):
    assert "stored as signs" in export(ragged, "npz", tmp_path / "npz")
    found = np.load(tmp_path / "npz" / "arrays" / "batch_000000.npz")["mlp_activations_layer_0"]
    bits = np.concatenate([sample["mlp_gate.0.sign.npy"] for sample in read_samples(ragged)])
    assert found.dtype.kind == "f"
    assert_array_equal(found, np.unpackbits(bits, axis=1))


def test_datasets_folder_holds_every_sample_decoded(ragged, tmp_path):
    export(ragged, "datasets", tmp_path / "set")
    exported = datasets.load_from_disk(tmp_path / "set")
    assert exported.features["resid_post.1"].dtype == "float16"
    for found, sample in zip(exported.with_format("numpy"), read_samples(ragged), strict=True):
        assert found["__key__"] == sample["__key__"]
        assert json.loads(found["json"]) == sample["json"]
        expected = {
            "input_ids": sample["tokens.npy"],
            "positions": sample["positions.npy"],
            "resid_post.0": (sample["resid_post.0.bf16.npy"].astype(np.uint32) * 65536).view(np.float32),
            "resid_post.1": sample["resid_post.1.npy"],
            "resid_post.2": sample["resid_post.2.int8.npy"] * sample["resid_post.2.scale.npy"],
            "mlp_gate.0": np.unpackbits(sample["mlp_gate.0.sign.npy"], axis=1),
            "logits.values": sample["logits.values.npy"],
            "logits.indices": sample["logits.indices.npy"],
        }
        for column, values in expected.items():
            assert_array_equal(found[column], values, column)


def test_datasets_folder_of_a_job_that_only_tokenises(tokenised, tmp_path):
    export(tokenised, "datasets", tmp_path / "set")
    exported = datasets.load_from_disk(tmp_path / "set")
    assert exported.column_names == ["__key__", "json", "input_ids"]
    assert exported[:]["input_ids"] == [sample["tokens.npy"].tolist() for sample in read_samples(tokenised)]


def test_datasets_folder_keeps_the_positions_of_a_job_that_only_tokenises(tiny_model, corpus, tmp_path):
    job = {"output": tmp_path / "run", "data": {"source": corpus, "max_docs": 5}}
    run(job | {"tokens": {"tokenizer": tiny_model, "length": 32}, "capture": {"positions": "content"}})
    export(tmp_path / "run", "datasets", tmp_path / "set")
    expected = [sample["positions.npy"].tolist() for sample in read_samples(tmp_path / "run")]
    assert datasets.load_from_disk(tmp_path / "set")[:]["positions"] == expected


def test_tokens_are_one_flat_array(packed, samples, tmp_path):
    expected = np.concatenate([sample["tokens.npy"] for sample in samples])
    export(packed, "tokens", tmp_path / "tokens.npy")
    export(packed, "tokens", tmp_path / "tokens.bin")
    assert_array_equal(np.load(tmp_path / "tokens.npy", mmap_mode="r"), expected, strict=True)
    assert_array_equal(np.fromfile(tmp_path / "tokens.bin", "<u2"), expected)


@pytest.mark.parametrize(("token", "code"), [(65_535, 0), (65_536, 2)])
def test_bin_takes_only_ids_that_fit_uint16(tmp_path, token, code):
    samples = make_samples([4] * 8)
    samples[-1].input[-1] = token
    write_output(tmp_path / "run", samples=samples)
    result = distcap("export", tmp_path / "run", "--format", "tokens", "--to", tmp_path / "t.bin")
    assert result.returncode == code
    if code:
        assert "Export to .npy" in result.stderr
        assert [path.name for path in tmp_path.iterdir()] == ["run"]
    else:
        assert np.fromfile(tmp_path / "t.bin", "<u2")[-1] == token


def test_export_reads_from_s3_with_the_job_files_options(minio, tmp_path):
    hooks = {"resid_post.1": 4, "resid_post.2": 8}
    written = write_output(f"{minio.new_bucket()}/run", hooks=hooks, lanes=2, options=minio.options)
    job = {"output": written.url, "data": {"source": "demo"}, "tokens": {"tokenizer": "unused"}}
    (tmp_path / "job.yaml").write_text(json.dumps(job | {"run": {"output_options": minio.options}}))
    export(tmp_path / "job.yaml", "hdf5", tmp_path / "a.h5", "--hook", "resid_post.2")
    with h5py.File(tmp_path / "a.h5") as file:
        assert_array_equal(file["activations"][:], np.stack(written.rows["resid_post.2"]))
