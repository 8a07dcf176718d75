"""What an export refuses, and that it leaves nothing behind and touches nothing of the user's."""

import errno
import json
import os
import shutil
import tracemalloc

import numpy as np
import pytest

from distcap import extras
from distcap.convert.export import arrow_folder, hdf5, npz
from tests.support.commands import distcap
from tests.support.outputs import write_output

HOOKS = {"mlp_in.0": 4, "mlp_gate.0": 8}
DESTINATIONS = {"saelens": "out", "hdf5": "out", "npz": "out", "datasets": "out", "tokens": "out.npy"}
every_format = pytest.mark.parametrize(("format", "name"), DESTINATIONS.items())


@pytest.fixture
def run(tmp_path, monkeypatch):
    """An output, with an empty working folder beside it."""
    write_output(tmp_path / "run", hooks=HOOKS)
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    return tmp_path / "run"


@pytest.mark.parametrize(
    ("output", "arguments", "message"),
    [
        ("ragged", "hdf5 --to out --hook mlp_in.0", "Use --format datasets"),
        ("ragged", "hdf5 --to out", "logits is stored as values and indices"),
        ("ragged", "saelens --to out", "has positions: content"),
        ("packed", "hdf5 --to out.h5", "Choose one with --hook"),
        ("packed", "hdf5 --to out --hook resid_pots.1", "Did you mean 'resid_post.1'"),
        ("packed", "hdf5 --to out --split test", "only train and validation"),
        ("packed", "hdf5 --to s3://bucket/out", "local disk"),
        ("packed", "npz --to out --hook mlp_in.1", "needs mlp_gate.1 beside mlp_in.1"),
        ("packed", "npz --to out --hook resid_post.1", "holds only mlp_in and mlp_gate"),
        ("packed", "tokens --to out.txt", ".npy (int32) or .bin"),
        ("packed", "tokens --to out.npy --hook mlp_in.0", "--hook is for activations"),
        ("packed", "tokens --to out.npy --dtype float16", "--dtype is for activations"),
        ("tokenised", "saelens --to out", "Use --format tokens or datasets"),
    ],
)
def test_refusal_names_the_remedy(request, output, arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = distcap("export", request.getfixturevalue(output), "--format", *arguments.split())
    assert (result.returncode, os.listdir()) == (2, [])
    assert message in result.stderr


def test_npz_needs_its_two_sites(tmp_path):
    write_output(tmp_path / "run")
    result = distcap("export", tmp_path / "run", "--format", "npz", "--to", tmp_path / "out")
    assert result.returncode == 2 and "mlp_gate.*" in result.stderr


def test_float16_overflow_is_refused(tmp_path):
    write_output(
        tmp_path / "run", values=lambda _, first, n, width: np.full((n, width), -400.0 * first, "f4")
    )
    result = distcap(
        "export", tmp_path / "run", "--format", "hdf5", "--to", tmp_path / "a.h5", "--dtype", "float16"
    )
    assert result.returncode == 2
    assert "reaches 70,400" in result.stderr and "--dtype float32" in result.stderr
    assert os.listdir(tmp_path) == ["run"]


def test_unfinished_output_is_refused(tmp_path):
    write_output(tmp_path / "run", finish=False)
    result = distcap("export", tmp_path / "run", "--format", "datasets", "--to", tmp_path / "out")
    assert result.returncode == 2 and "distcap merge" in result.stderr


@every_format
def test_nobodys_files_are_written_over(run, format, name, tmp_path):
    (tmp_path / "work" / name).write_text("mine")
    assert distcap("export", run, "--format", format, "--to", name).returncode == 2
    assert distcap("export", run, "--format", format, "--to", ".").returncode == 2
    assert os.listdir() == [name] and (tmp_path / "work" / name).read_text() == "mine"


def test_empty_folder_is_filled_in_place(run):
    assert distcap("export", run, "--format", "npz", "--to", ".").returncode == 0
    assert sorted(os.listdir()) == ["arrays", "dataset.csv", "metadata.json"]


@every_format
def test_manifest_that_lost_a_shard_is_refused(run, format, name):
    manifest = json.loads((run / "manifest.json").read_text())
    del manifest["shards"][1]
    (run / "manifest.json").write_text(json.dumps(manifest))
    result = distcap("export", run, "--format", format, "--to", name)
    assert (result.returncode, os.listdir()) == (1, [])
    assert "do not add up" in result.stderr


@every_format
def test_cut_shard_leaves_no_destination(run, format, name):
    last = max((run / "shards").iterdir())
    os.truncate(last, last.stat().st_size // 2)
    result = distcap("export", run, "--format", format, "--to", name)
    assert (result.returncode, os.listdir()) == (1, [])
    assert f"{last.name} is cut short" in result.stderr


def test_what_a_killed_export_left_is_named_and_kept(run):
    os.makedirs("out.part/arrays")
    result = distcap("export", run, "--format", "npz", "--to", "out")
    assert result.returncode == 2 and "out.part exists" in result.stderr
    assert os.listdir() == ["out.part"] and os.listdir("out.part") == ["arrays"]


def test_export_that_cannot_fit_is_refused_first(run, monkeypatch):
    usage = shutil.disk_usage(".")._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    result = distcap("export", run, "--format", "hdf5", "--to", "out")
    assert (result.returncode, os.listdir()) == (2, [])
    assert "needs about 9.22 kB" in result.stderr  # 12 sequences of 16 rows of 4 + 8 floats.


def test_sequences_that_are_left_out_need_no_room(tmp_path, monkeypatch):
    write_output(tmp_path / "run", [16] + [15] * 40)
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    result = distcap("export", tmp_path / "run", "--format", "saelens", "--to", tmp_path / "out")
    assert "Wrote 1 sequence " in result.stdout and "Left out 40 sequences" in result.stdout


def test_disk_that_fills_is_a_failure_with_nothing_left(run, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    result = distcap("export", run, "--format", "datasets", "--to", "out")
    assert (result.returncode, os.listdir()) == (1, [])
    assert "No space left" in result.stderr


@pytest.mark.parametrize(
    "command", ["export RUN --format hdf5 --to out", "import a.h5 --to out", "report RUN"]
)
def test_missing_extra_gives_the_install_command(run, command, monkeypatch):
    monkeypatch.setattr(extras, "find_spec", lambda module: None)
    result = distcap(*[run if word == "RUN" else word for word in command.split()])
    assert result.returncode == 2 and "pip install" in result.stderr


@pytest.fixture(scope="module")
def one_large_shard(tmp_path_factory):
    """Of 20 MB."""
    folder = tmp_path_factory.mktemp("large") / "run"
    return write_output(folder, [32] * 160, {"mlp_in.0": 512, "mlp_gate.0": 512}, per_shard=160).url


@pytest.mark.parametrize("format", ["saelens", "hdf5", "npz", "datasets"])
def test_export_holds_a_batch_in_memory_not_a_shard(one_large_shard, format, tmp_path, monkeypatch):
    import h5py  # noqa: F401  Its import is not the export's memory.

    monkeypatch.setattr("distcap.read.split.SCAN_BYTES", 500_000)
    for module in (arrow_folder, hdf5, npz):
        monkeypatch.setattr(module, "BATCH_BYTES", 500_000)
    tracemalloc.start()
    try:
        result = distcap("export", one_large_shard, "--format", format, "--to", tmp_path / "out")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert result.returncode == 0 and peak < 6_000_000
