import shutil

import datasets
import numpy as np
import pytest

from tests.support.commands import distcap
from tests.support.jobs import read_samples


@pytest.mark.parametrize("streaming", [True, False])
def test_datasets_gives_the_shards(streaming, job_file, tmp_path):
    job = ["data.max_tokens=400", "data.validation_tokens=100", "capture.hooks=resid_post.1"]
    assert distcap("generate", job_file, *job).returncode == 0
    opened = datasets.load_dataset(str(tmp_path / "out"), streaming=streaming, cache_dir=tmp_path / "cache")
    for split in ("train", "validation"):
        for theirs, ours in zip(opened[split], read_samples(tmp_path / "out", split), strict=True):
            assert (theirs["__key__"], theirs["json"]) == (ours["__key__"], ours["json"])
            np.testing.assert_array_equal(theirs["resid_post.1.npy"], ours["resid_post.1.npy"])


def test_datasets_fails_on_an_unfinished_output(job_file, tmp_path):
    assert distcap("generate", job_file, "--task", "0/8").returncode == 0
    with pytest.raises(FileNotFoundError, match="job-is-not-complete"):
        datasets.load_dataset(str(tmp_path / "out"), cache_dir=tmp_path / "cache")


def test_merge_adds_the_file_to_an_output_that_has_none(reference, tmp_path):
    output = shutil.copytree(reference, tmp_path / "out", ignore=shutil.ignore_patterns(".huggingface.yaml"))
    assert distcap("merge", output).returncode == 0
    opened = datasets.load_dataset(str(output), split="train", streaming=True, cache_dir=tmp_path / "cache")
    assert next(iter(opened))["__key__"] == "train-00000-000000000"
