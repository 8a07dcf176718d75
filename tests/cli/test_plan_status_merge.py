import json
import shlex
import shutil

import pytest

from tests.support.commands import distcap
from tests.support.jobs import read_manifest, read_samples, shard_bytes


def as_json(*arguments):
    done = distcap(*arguments, "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_plan_foretells_the_output_and_writes_nothing(job_file, reference, no_weights, tmp_path):
    no_weights()
    plan, shards = as_json("plan", job_file), shard_bytes(reference)
    assert {name: hook["width"] for name, hook in plan["hooks"].items()} == {
        "resid_post.1": 32,
        "mlp_hidden.0": 128,
    }
    assert plan["tokens"] == sum(len(sample["tokens.npy"]) for sample in read_samples(reference))
    assert plan["bytes"] == pytest.approx(sum(map(len, shards.values())), rel=0.02)
    assert plan["shards"] == plan["busy_ranks"] == pytest.approx(len(shards), abs=2)
    assert plan["weight_bytes"] > 0
    assert not (tmp_path / "out").exists()


def test_plan_points_out_a_float32_checkpoint(job_file):
    assert "doubles the output" in distcap("plan", job_file).stdout
    assert "doubles the output" not in distcap("plan", job_file, "capture.store=float32").stdout


def test_plan_write_gives_the_plan_that_a_rank_would_make(job_file, reference, tmp_path):
    assert distcap("plan", "--write", job_file).returncode == 0
    assert (tmp_path / "out/job.json").read_bytes() == (reference / "job.json").read_bytes()


def test_status_names_what_is_missing_and_its_command_finishes_the_job(job_file, reference, tmp_path):
    output = tmp_path / "out"
    for task in ("0/3", "2/3"):
        distcap("generate", job_file, "run.batch_tokens=auto", "--task", task)
    status, present = as_json("status", output), shard_bytes(output)
    assert status["missing"] == [f"shards/{name}" for name in shard_bytes(reference) if name not in present]
    assert (status["complete"], status["shards"], status["unfinished_tasks"]) == (False, len(present), [1])
    assert status["tokens"] == pytest.approx(
        sum(len(s["tokens.npy"]) for s in read_samples(output)), rel=0.05
    )
    assert status["tokens_per_second"] > 0 and status["seconds_left"] > 0
    assert status["command"] in distcap("status", output).stdout

    refused = distcap("merge", output)
    assert (refused.returncode, status["missing"][0] in refused.stdout) == (1, True)
    assert not (output / "manifest.json").exists()

    assert distcap(*shlex.split(status["command"])[1:]).returncode == 0
    assert as_json("status", output)["complete"]
    assert shard_bytes(output) == shard_bytes(reference)


def test_merge_finishes_a_job_whose_last_ranks_missed_each_other(reference, tmp_path):
    output = shutil.copytree(reference, tmp_path / "out")
    for path in (output / "manifest.json", output / "stats.npz", *output.glob("receipts/lanes/*summary*")):
        path.unlink()
    assert as_json("status", output)["command"] == f"distcap merge {output}"
    assert "distcap merge" in distcap("stats", output).stderr
    assert distcap("merge", output).returncode == 0
    assert read_manifest(output) == read_manifest(reference)


def test_of_several_receipts_the_tars_hash_decides(reference, tmp_path):
    output = shutil.copytree(reference, tmp_path / "out")
    for path in (output / "manifest.json", *output.glob("receipts/lanes/*summary*")):
        path.unlink()
    (real,) = output.glob("receipts/train-00000/000002.*.json")
    for loser in ("0" * 32, "f" * 32):
        real.with_name(f"000002.{loser}.json").write_text(
            real.read_text().replace(real.name.split(".")[1], loser)
        )
    assert distcap("merge", output).returncode == 0
    assert read_manifest(output) == read_manifest(reference)


@pytest.mark.parametrize("command", ["status", "merge", "verify", "stats"])
def test_a_folder_that_is_no_output_is_refused(command, tmp_path):
    done = distcap(command, tmp_path / "nothing")
    assert (done.returncode, "is not a distcap output" in done.stderr) == (2, True)


def test_an_output_of_adapt_is_named_for_what_it_is(tmp_path):
    (tmp_path / "adapt.json").write_text("{}")
    done = distcap("status", tmp_path)
    assert (done.returncode, "holds adapters, not shards" in done.stderr) == (2, True)


def test_idle_ranks_and_crowded_lanes_are_warned_of(job_file):
    assert "some will be idle" in distcap("generate", job_file, "--task", "0/50").stderr
    assert "tokenise once" in distcap("generate", job_file, "--task", "0/8").stderr
