"""Arrays, for models that are not language models."""

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.hub import running_hub

DNA = np.eye(4, dtype=np.float16)[np.random.default_rng(0).integers(0, 4, (90, 12))].transpose(0, 2, 1).copy()


@pytest.fixture
def folder(tmp_path):
    np.save(tmp_path / "a.npy", DNA.astype(">f2"))
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("inputs/x", data=DNA, compression="gzip")
        file["label"] = np.arange(90) % 3
        file["name"] = [f"peak {index}" for index in range(90)]
        file["other"] = np.zeros((5, 2))
    column = pa.array([list(array) for array in DNA], pa.list_(pa.list_(pa.float16())))
    pq.write_table(pa.table({"x": column, "label": range(90)}), tmp_path / "a.parquet", row_group_size=10)
    return tmp_path


@pytest.mark.parametrize(("name", "column"), [("a.npy", None), ("a.h5", "/inputs/x"), ("a.parquet", None)])
def test_each_sample_is_passed_as_stored(planned, folder, small_scale, name, column):
    job = planned(folder / name, kind="arrays", column=column, shuffle=True, lanes=3)
    samples = job.samples()
    assert sorted(sample.json["docs"][0]["row"] for sample in samples) == list(range(90))
    for sample in samples:
        np.testing.assert_array_equal(sample.input, DNA[sample.json["docs"][0]["row"]], strict=True)
    assert job.plan.tokens is None
    assert samples[0].tokens is None
    assert (job.plan.volumes["train"].sequences, len(job.plan.lanes)) == (90, 3)
    job.assert_resumes(places=3)


def test_hdf5_datasets_are_columns_also_over_http(planned, folder):
    with running_hub() as server:
        server.files["a.h5"] = (folder / "a.h5").read_bytes()
        keys = {"column": "inputs/x", "keep": ["name"], "where": {"label": 1}, "max_docs": 2}
        samples = planned(f"{server.url}/files/a.h5", kind="arrays", **keys).samples()
    assert [sample.json["docs"][0]["columns"] for sample in samples] == [
        {"name": "peak 1"},
        {"name": "peak 4"},
    ]


def test_json_numbers_become_float32_or_int64(planned, save):
    samples = planned(save("a.jsonl", [{"x": [[1, 0.5]]}, {"x": [1, 2, 3]}]), kind="arrays").samples()
    assert [(sample.input.dtype, sample.input.shape) for sample in samples] == [
        ("float32", (1, 2)),
        ("int64", (3,)),
    ]


def test_refusals(refusal, folder, save):
    def message(source, tokens=None, **keys):
        return refusal(folder / source, tokens, kind="arrays", **keys)

    np.save(folder / "fortran.npy", np.asfortranarray(DNA))
    assert "tokens.length does not apply" in message("a.npy", {"length": 8})
    assert "data.max_tokens does not apply" in message("a.npy", max_tokens=8)
    assert "capture.positions does not apply" in message("a.npy", positions="last")
    assert "Name one in data.column" in message("a.h5")
    assert "Did you mean 'inputs/x'?" in message("a.h5", column="input/x")
    assert "differ in rows" in message("a.h5", column="inputs/x", keep="other")
    assert "Fortran" in message("fortran.npy")
    assert "shorter than its header" in message(save("cut.npy", (folder / "a.npy").read_bytes()[:-1]))
    assert "not a whole HDF5 file" in message(save("bad.h5", b"not HDF5"))
    assert "differ in length" in message(save("ragged.jsonl", [{"x": [[1], [1, 2]]}]))
    assert "data.kind=arrays" in refusal(folder / "a.npy")
