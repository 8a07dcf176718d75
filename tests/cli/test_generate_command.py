import json
import shutil
from types import SimpleNamespace

import pyarrow
import pyarrow.parquet
import pytest

from distcap.cli.generate import with_flags
from distcap.runtime.progress import Progress, progress_line
from tests.support.commands import distcap, launch
from tests.support.jobs import make_texts, read_manifest, read_samples, shard_bytes, write_jsonl


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("capture.hoks=[resid_post.1]", "Did you mean 'hooks'"),
        ("capture.hooks=resid_psot.1", "resid_post"),
        ("capture.hooks=resid_post.3", "0 to 2"),
        ("data.column=txet", "'text'"),
        ("model.name={folder}/no-model", "no-model"),
        ("data.source={folder}/no-source.jsonl", "no-source.jsonl"),
        ("data.source={folder}/empty.jsonl", "empty"),
        ("output={folder}/empty.jsonl/out", "a file stands where a folder should be"),
        ("output=s3:/bucket/run", "a URL starts with s3://"),
        ("output={folder}/$SCRATCH/run", "does not expand $SCRATCH"),
        ("--task=2/2", "not I/N"),
    ],
)
def test_a_mistake_exits_2_before_weights_load_and_the_corrected_job_runs(
    job_file, tmp_path, no_weights, monkeypatch, mistake, message
):
    (tmp_path / "empty.jsonl").touch()
    no_weights()
    done = distcap("generate", job_file, mistake.format(folder=tmp_path))
    assert done.returncode == 2
    assert done.stderr.startswith("error: ") and done.stderr.count("\n") == 1
    assert message in done.stderr
    monkeypatch.undo()
    assert distcap("generate", job_file, "data.max_docs=3").returncode == 0


def test_a_job_that_fails_before_its_first_shard_leaves_the_folder_to_the_corrected_one(
    job_file, monkeypatch
):
    from distcap.errors import DistcapError

    def refuse(self):
        raise DistcapError("a value overflows float16")

    with monkeypatch.context() as patch:
        patch.setattr("distcap.runtime.writing._OpenShard.add", lambda self, batch: refuse(self))
        assert distcap("generate", job_file, "capture.store=float16").returncode == 2
    assert distcap("generate", job_file, "capture.store=bfloat16").returncode == 0


@pytest.mark.slow
def test_a_budget_on_parquet_exits_0(job_file, tmp_path):
    table = pyarrow.table({"text": make_texts(20_000)})
    pyarrow.parquet.write_table(table, tmp_path / "notes.parquet", row_group_size=500)
    done = launch(
        "python",
        "-m",
        "distcap.generate",
        job_file,
        f"data.source={tmp_path}/notes.parquet",
        "data.max_docs=10",
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert len(read_samples(tmp_path / "out")) == 10


def test_it_begins_with_the_estimate_and_ends_with_python_that_reads_the_output(job_file):
    lines = distcap("generate", job_file, "data.max_docs=5").stdout.splitlines()
    assert lines[0].startswith("Plan: about ")
    names = {}
    exec("\n".join(line.strip() for line in lines[-3:]), names)
    assert names["rows"].shape[1] == 32


def test_a_shortfall_succeeds_and_is_the_last_line(job_file, tmp_path):
    done = distcap("generate", job_file, "data.max_docs=150")
    assert done.returncode == 0
    assert done.stdout.splitlines()[-1] == "The train split is 30 docs short of 150: the source has no more."
    expected = {"train": {"unit": "docs", "asked": 150, "got": 120, "source_exhausted": True}}
    assert read_manifest(tmp_path / "out")["shortfall"] == expected


def test_a_lane_that_runs_dry_beside_full_ones_is_made_up_for(job_file, tmp_path):
    write_jsonl(tmp_path / "a.jsonl", ["word " * 10] * 60)
    write_jsonl(tmp_path / "b.jsonl", [""] * 250 + ["word"] * 2)
    arguments = [job_file, f"data.source={tmp_path}/*.jsonl", "data.max_docs=40", "data.shuffle=false"]
    assert distcap("generate", *arguments, "data.lanes=2").returncode == 0
    assert (len(read_samples(tmp_path / "out")), read_manifest(tmp_path / "out")["shortfall"]) == (40, {})
    distcap("generate", *arguments, "data.lanes=1", f"output={tmp_path}/one")
    assert len(read_samples(tmp_path / "one")) == 40


def test_a_job_that_cannot_fit_the_disk_is_refused_but_its_remainder_is_not(
    job_file, reference, monkeypatch, tmp_path
):
    size = sum(map(len, shard_bytes(reference).values()))
    usage = SimpleNamespace(total=10**12, free=int(0.7 * size))
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda path: usage)
        done = distcap("generate", job_file)
    assert (done.returncode, "remaining shards need about" in done.stderr) == (2, True)
    distcap("generate", job_file, "--task", "0/2")
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    assert distcap("generate", job_file).returncode == 0


def test_the_flags_of_existing_scripts_run_a_job(tiny_model, corpus, tmp_path):
    flags = ["--model_name", tiny_model, "--dataset", corpus, "--output_dir", tmp_path, "--max_samples", 4]
    done = distcap("generate", *flags, "--seed", 3, "--device", "cpu", "--show_stats")
    assert done.returncode == 0, done.stderr
    manifest = read_manifest(tmp_path)
    assert set(manifest["hooks"]) == {
        f"{site}.{layer}" for site in ("mlp_in", "mlp_gate") for layer in range(3)
    }
    assert (manifest["job"]["seed"], len(read_samples(tmp_path))) == (3, 4)
    stats = distcap("stats", tmp_path).stdout
    assert stats in done.stdout
    assert distcap("generate", "--show_stats", "--output_dir", tmp_path).stdout == stats
    other = distcap("generate", *flags, "--show_stats")
    assert (other.stdout, "holds another job" in other.stderr) == (stats, True)


def test_the_scripts_defaults_yield_to_what_is_given():
    assert with_flags({}, {"model_name": "m"}, [])["data"] == {
        "source": "allenai/c4",
        "config": "en",
        "max_docs": 100_000,
    }
    given = with_flags(
        {}, {"model_name": "m", "dataset": "a/b", "dataset_config": "c"}, ["data.max_tokens=1k"]
    )
    assert given["data"] == {"source": "a/b", "config": "c", "max_tokens": "1k"}


def test_overrides_can_stand_in_for_the_job_file(tiny_model, corpus, tmp_path):
    done = distcap(
        "generate", f"output={tmp_path}", f"data.source={corpus}", f"tokens.tokenizer={tiny_model}"
    )
    assert done.returncode == 0, done.stderr
    assert read_manifest(tmp_path)["totals"]["train"]["docs"] == 120


def test_no_secret_reaches_the_output_or_the_terminal(job_file, minio):
    output = f"{minio.new_bucket()}/out"
    options = [f"run.output_options.{key}={value}" for key, value in minio.options.items()]
    done = distcap(
        "generate", job_file, f"output={output}", "data.max_docs=3", "model.kwargs.token=t0ps3cret", *options
    )
    assert done.returncode == 0, done.stderr
    everything = b"".join(minio.fs.cat(minio.fs.find(output)).values()) + (done.stdout + done.stderr).encode()
    assert b"resid_post.1" in everything
    assert minio.options["secret"].encode() not in everything
    assert b"t0ps3cret" not in everything


def test_progress_gives_tokens_rate_bytes_and_time_left():
    progress = Progress(
        expected_tokens=9000, tokens=3000, bytes=4_500_000, capture_began=10.0, capture_ended=12.0
    )
    assert progress_line(progress) == "3,000 of 9,000 tokens, 1,500 a second, 4.5 MB, 4 s left"


def test_stats_needs_only_the_manifest(reference, tmp_path):
    shutil.copy(reference / "manifest.json", tmp_path)
    tokens = sum(len(sample["tokens.npy"]) for sample in read_samples(reference))
    assert f"{tokens:,}" in distcap("stats", tmp_path).stdout
    assert (
        json.loads(distcap("stats", tmp_path, "--json").stdout)["totals"]["train"]["rows"]["mlp_hidden.0"]
        == tokens
    )


def test_help_status_and_stats_import_no_torch(reference):
    code = (
        "import contextlib, sys; from distcap.cli.app import main\n"
        "commands = [[command, sys.argv[1]] for command in ('status', 'stats', 'verify', 'merge')]\n"
        "for arguments in (['--help'], *commands):\n"
        "    with contextlib.suppress(SystemExit): main(arguments)\n"
        "print(sorted({'torch', 'transformers', 'datasets', 'pyarrow'} & set(sys.modules)))"
    )
    done = launch("python", "-c", code, reference)
    assert (done.stdout.splitlines()[-1], done.stderr) == ("[]", "")


def test_the_command_starts_without_numpy_and_fsspec():
    done = launch("python", "-c", "import sys, distcap.cli.app; print({'numpy', 'fsspec'} & {*sys.modules})")
    assert done.stdout == "set()\n"
