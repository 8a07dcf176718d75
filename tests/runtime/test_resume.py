import json
import shutil
import subprocess
import sys
import time

import pytest

import distcap
from distcap.data.stream.lanes import Lanes
from distcap.model.capturer import Capturer
from tests.support import commands
from tests.support.jobs import make_texts, read_samples, shard_bytes, write_jsonl

# The real entry point, with a model that takes for ever over its fourth shard.
HANGS_IN_MID_RUN = """
import itertools, runpy, time
from distcap.model.capturer import Capturer
capture, calls = Capturer.capture, itertools.count()
def hanging(self, samples):
    hang = bool(samples[0].cursor) and next(calls) == 3  # The trial's samples have no cursor.
    for batch in capture(self, samples):
        yield batch
        time.sleep(600 * hang)
Capturer.capture = hanging
runpy.run_module("distcap.generate", run_name="__main__")
"""


@pytest.fixture
def captured(monkeypatch):
    """The ordinals of the sequences that go through the model, apart from its trial."""
    ordinals, capture = [], Capturer.capture

    def counting(self, samples):
        ordinals.extend(sample.ordinal for sample in samples if sample.cursor)
        return capture(self, samples)

    monkeypatch.setattr(Capturer, "capture", counting)
    return ordinals


@pytest.fixture
def unfinished(reference, tmp_path):
    """The reference output, as it was before its last two shards."""
    output = shutil.copytree(reference, tmp_path / "out")
    shutil.rmtree(output / "receipts/lanes")
    for path in (output / "manifest.json", output / "stats.npz", *sorted((output / "shards").iterdir())[-2:]):
        path.unlink()
    return output


@pytest.mark.slow
def test_a_killed_job_goes_on_and_recomputes_no_finished_shard(job_file, reference, captured, tmp_path):
    output = tmp_path / "out"
    with subprocess.Popen([sys.executable, "-c", HANGS_IN_MID_RUN, job_file, "run.batch_tokens=96"]) as rank:
        deadline = time.monotonic() + 120
        while rank.poll() is None and time.monotonic() < deadline:
            if len(list(output.glob("shards/*"))) == 3 and list(output.glob(".staging/*000003.tar.part")):
                break
            time.sleep(0.05)
        rank.kill()
    finished = len(read_samples(output))
    assert len(shard_bytes(output)) == 3
    assert not (output / "manifest.json").exists()

    assert commands.distcap("generate", job_file, "run.batch_tokens=96").returncode == 0
    assert captured == list(range(finished, len(read_samples(reference))))
    assert not list(output.glob(".staging/*"))
    commands.distcap("generate", job_file, "run.batch_tokens=96", f"output={tmp_path}/unbroken")
    assert shard_bytes(output) == shard_bytes(tmp_path / "unbroken")


def test_a_rerun_opens_the_lane_near_its_first_missing_shard(settings, unfinished, reference, monkeypatch):
    first_ordinals, open_lane = [], Lanes.open

    def watched(self, *where):
        first_ordinals.append(next(open_lane(self, *where)).ordinal)
        return open_lane(self, *where)

    monkeypatch.setattr(Lanes, "open", watched)
    assert distcap.run(settings(unfinished))
    counts = [entry["sequences"] for entry in json.loads((reference / "manifest.json").read_text())["shards"]]
    assert first_ordinals == [sum(counts[:-3])]
    assert shard_bytes(unfinished) == shard_bytes(reference)


def test_a_lane_that_now_gives_other_tokens_is_refused(settings, unfinished):
    for path in unfinished.glob("receipts/train-00000/*.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"input_digest": "0" * 32}))
    before = shard_bytes(unfinished)
    with pytest.raises(distcap.DistcapError, match="no longer gives the tokens that are stored"):
        distcap.run(settings(unfinished))
    assert shard_bytes(unfinished) == before


def test_a_complete_job_returns_without_importing_torch(job_file, reference):
    code = (
        "import sys, distcap\n"
        "print(distcap.run(distcap.Job.from_file(sys.argv[1], sys.argv[2:])), 'torch' in sys.modules)"
    )
    assert commands.launch("python", "-c", code, job_file, f"output={reference}").stdout == "True False\n"


def test_a_rank_whose_share_is_done_loads_no_weights(job_file, no_weights):
    assert commands.distcap("generate", job_file, "--task", "1/2").returncode == 0
    no_weights()
    again = commands.distcap("generate", job_file, "--task", "1/2")
    assert (again.returncode, "Share 1 of 2 is done" in again.stdout) == (0, True)


def test_run_settings_may_change_and_the_folder_may_move(settings, unfinished, reference):
    moved = unfinished.rename(unfinished.with_name("moved"))
    assert distcap.run(settings(moved, "run.batch_tokens=64", "run.optimize=false"))
    assert [s["__key__"] for s in read_samples(moved)] == [s["__key__"] for s in read_samples(reference)]


def test_another_job_is_refused_with_the_keys_that_differ(job_file, unfinished):
    before = shard_bytes(unfinished)
    for command in (["generate"], ["plan", "--write"]):
        done = commands.distcap(*command, job_file, "tokens.length=64", "seed=1", "run.threads=2")
        assert done.returncode == 2
        assert "holds another job (seed: 42 there, 1 here; tokens.length: 96 there, 64 here)" in done.stderr
    assert shard_bytes(unfinished) == before


@pytest.mark.slow
def test_a_job_that_a_bad_row_stopped_goes_on_with_skip(job_file, tmp_path):
    lines = [json.dumps({"text": f"note {number} " * 100}) for number in range(10_000)]
    lines[400] = '{"text": "cut'  # Planning reads only parts of a source of this size, and not this one.
    (tmp_path / "notes.jsonl").write_text("\n".join(lines))
    job = [job_file, f"data.source={tmp_path}/notes.jsonl", "data.shuffle=false", "data.max_docs=500"]
    job += ["tokens.mode=truncate", "tokens.length=8"]
    stopped = commands.distcap("generate", *job)
    assert (stopped.returncode, "line 401" in stopped.stderr) == (2, True)
    kept = shard_bytes(tmp_path / "out")
    for output in ("out", "fresh"):
        done = commands.distcap("generate", *job, "data.on_bad_row=skip", f"output={tmp_path / output}")
        assert done.returncode == 0
        assert json.loads((tmp_path / output / "manifest.json").read_text())["dropped"]["malformed"] == 1
    assert kept and kept.items() < shard_bytes(tmp_path / "out").items()
    assert shard_bytes(tmp_path / "out") == shard_bytes(tmp_path / "fresh")
    assert "holds another job" in commands.distcap("generate", *job, f"output={tmp_path}/fresh").stderr
    shown = commands.distcap("generate", *job, "data.on_bad_row=skip", "--show_stats")
    assert (shown.returncode, shown.stderr) == (0, "")
    assert "holds another job" in commands.distcap("generate", *job, "seed=7", "--show_stats").stderr


def test_a_plan_without_shards_can_be_replaced(job_file):
    assert commands.distcap("plan", "--write", job_file, "seed=1").returncode == 0
    assert "replace it with `distcap plan --write`" in commands.distcap("generate", job_file).stderr
    assert commands.distcap("plan", "--write", job_file).returncode == 0
    assert commands.distcap("generate", job_file).returncode == 0


def test_a_plan_is_not_replaced_under_a_running_rank(job_file, tmp_path):
    output, source = tmp_path / "out", f"data.source={tmp_path}/notes"
    write_jsonl(tmp_path / "notes/a.jsonl", make_texts(3))
    commands.distcap("generate", job_file, source, "--task", "49/50")
    (path,), plan = output.glob("logs/*.json"), (output / "job.json").read_bytes()
    running = json.loads(path.read_text()) | {"outcome": "running"}
    path.write_text(json.dumps(running))
    write_jsonl(tmp_path / "notes/b.jsonl", make_texts(3, seed=1))

    same_job = commands.distcap("plan", "--write", job_file, source)
    assert (same_job.returncode, "that plan stands" in same_job.stderr) == (0, True)
    other_job = commands.distcap("plan", "--write", job_file, source, "seed=1")
    assert (other_job.returncode, "Stop them" in other_job.stderr) == (2, True)
    assert (output / "job.json").read_bytes() == plan

    path.write_text(json.dumps(running | {"updated": time.time() - 200}))
    assert commands.distcap("plan", "--write", job_file, source).returncode == 0
    assert b"b.jsonl" in (output / "job.json").read_bytes()


def test_a_refused_rank_leaves_the_plan_to_another_launch_that_is_running(
    settings, reference, tmp_path, monkeypatch
):
    output, record = tmp_path / "out", json.loads(next(reference.glob("logs/*.json")).read_text())

    def refuse(*_):
        (output / "logs").mkdir(exist_ok=True)
        (output / "logs/other.json").write_text(
            json.dumps(record | {"outcome": "running", "updated": time.time()})
        )
        raise distcap.DistcapError("a value overflows float16")

    monkeypatch.setattr("distcap.runtime.writing._OpenShard.add", refuse)
    with pytest.raises(distcap.DistcapError, match="overflows"):
        distcap.run(settings(output))
    assert (output / "job.json").exists()


@pytest.mark.parametrize("name", ["thesis.tex", "job.json", "manifest.json", "shards/train-00000-000000.tar"])
def test_somebody_elses_files_are_never_written_over(job_file, tmp_path, name, no_weights):
    theirs = tmp_path / "out" / name
    theirs.parent.mkdir(parents=True)
    theirs.write_text('{"mine": true}')
    no_weights()
    for command in (["generate"], ["plan", "--write"]):
        done = commands.distcap(*command, job_file)
        assert (done.returncode, "not distcap's" in done.stderr) == (2, True)
    assert [path for path in (tmp_path / "out").rglob("*") if path.is_file()] == [theirs]
    assert theirs.read_text() == '{"mine": true}'
