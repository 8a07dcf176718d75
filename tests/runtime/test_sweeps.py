"""A rank that runs a layer at a time: its sweeps, its shards, its progress and its stop."""

import json
import signal
import threading
import time
from types import SimpleNamespace

import pytest

import distcap
from distcap.errors import FailureError
from distcap.model.layerwise.blocks import StreamedBlocks
from distcap.model.sweeper import Sweeper
from distcap.runtime import stages, sweeps
from distcap.runtime.feed import Feed
from distcap.runtime.progress import Progress
from distcap.runtime.writing import Writing
from tests.support import commands
from tests.support.jobs import shard_bytes
from tests.support.waiting import wait_until

LAYERWISE = "run.layerwise=true"


@pytest.mark.parametrize(
    ("thousands", "memory", "expected"),
    [
        ([100, 100, 100, 100], 1000, [[100, 100, 100], [100]]),
        ([100, 100, 100, 100], 250, [[100, 100], [100, 100]]),
        ([10, 900, 10], 50, [[10], [900], [10]]),
        ([10, None, None, 10, 10], 1000, [[10], [10, 10]]),
    ],
)
def test_a_sweep_is_whole_shards_up_to_its_tokens_or_its_memory(thousands, memory, expected):
    shards = [
        count and SimpleNamespace(samples=[SimpleNamespace(length=1000 * count)]) for count in thousands
    ]
    found = sweeps.sweeps(shards, lambda samples: samples[0].length / 1000 / memory)
    assert [[work.samples[0].length // 1000 for work in sweep] for sweep in found] == expected


def test_a_signal_costs_one_sweep_and_the_shards_are_the_resident_ones(
    settings, reference, tmp_path, monkeypatch
):
    monkeypatch.setattr(sweeps, "SWEEP_TOKENS", 1000)
    progress = Progress()
    monkeypatch.setattr("distcap.runtime.rank.Progress", lambda: progress)
    sweep, sizes, shown = Sweeper.sweep, [], []

    def interrupted(sweeper, shards, advanced):
        def step(tokens):
            advanced(tokens)
            if tokens and len(sizes) == 2:
                wait_until(lambda: len(progress.published) == sizes[0])
                shown.append(progress.done - progress.tokens)
                signal.raise_signal(signal.SIGTERM)

        sizes.append(len(shards))
        return sweep(sweeper, shards, step)

    monkeypatch.setattr(Sweeper, "sweep", interrupted)
    job = settings(tmp_path / "out", LAYERWISE)
    with pytest.raises(KeyboardInterrupt):
        distcap.run(job)
    assert len(shard_bytes(tmp_path / "out")) == sizes[0] > 1
    assert len(shown) == 1, "it stops at the next block of the next batch"
    assert shown[0] > 0, "progress moves before any row is written"
    assert distcap.run(job)
    assert shard_bytes(tmp_path / "out") == shard_bytes(reference)


def test_a_slow_writer_never_leaves_two_sweeps_to_a_kill(settings, tmp_path, monkeypatch):
    monkeypatch.setattr(sweeps, "SWEEP_TOKENS", 1000)
    progress = Progress()
    monkeypatch.setattr("distcap.runtime.rank.Progress", lambda: progress)
    sweep, commit, sizes, at_risk = Sweeper.sweep, Writing._commit, [], []

    def watched(sweeper, shards, advanced):
        def step(tokens):
            advanced(tokens)
            at_risk.append(progress.swept - sum(count for count, _ in progress.published))

        sizes.append(sum(sample.length for samples in shards for sample in samples))
        return sweep(sweeper, shards, step)

    def only_when_waited_for(writing, shard):
        wait_until(lambda: progress._activity[0] == "waiting_for_writer")
        time.sleep(0.05)
        commit(writing, shard)

    monkeypatch.setattr(Sweeper, "sweep", watched)
    monkeypatch.setattr(Writing, "_commit", only_when_waited_for)
    assert distcap.run(settings(tmp_path, LAYERWISE, "run.batch_tokens=64"))
    assert len(sizes) > 2
    assert max(sizes) < max(at_risk) <= 1.125 * max(sizes), "the next sweep starts, and then keeps step"


def test_a_source_that_waits_for_earlier_shards_does_not_hold_up_a_sweep(settings, tmp_path, monkeypatch):
    shards = Feed.shards

    def waiting(feed, *arguments):
        for number, work in enumerate(shards(feed, *arguments)):
            if number == 2:
                wait_until(lambda: len(list(tmp_path.glob("shards/*.tar"))) == 2)
            yield work

    monkeypatch.setattr(Feed, "shards", waiting)
    monkeypatch.setattr(stages, "_SECONDS_TO_FILL_A_SWEEP", 0.1)
    assert distcap.run(settings(tmp_path, LAYERWISE))


def test_another_stages_error_in_a_sweep_is_not_taken_for_the_models(settings, tmp_path, monkeypatch):
    shards, began = Feed.shards, threading.Event()

    def breaking(feed, *arguments):
        yield next(shards(feed, *arguments))
        began.wait(60)
        raise ZeroDivisionError("broken")

    def blaming(sweeper, samples, advanced):
        began.set()
        try:
            wait_until(lambda: advanced(0))
        except Exception as error:
            raise FailureError("the model failed") from error

    monkeypatch.setattr(sweeps, "SWEEP_TOKENS", 1)
    monkeypatch.setattr(Feed, "shards", breaking)
    monkeypatch.setattr(Sweeper, "sweep", blaming)
    with pytest.raises(ZeroDivisionError, match="broken"):
        distcap.run(settings(tmp_path, LAYERWISE))


def test_plan_says_which_way_a_job_runs_and_in_what_memory(job_file, no_weights):
    no_weights()
    assert "with the whole model on cpu" in commands.distcap("plan", job_file, "run.device=cpu").stdout
    assert "would not run on this machine" in commands.distcap("plan", job_file, "run.device=cuda:99").stdout
    limited = [job_file, LAYERWISE, "run.device=cpu", "run.max_memory={cpu: 2MB}"]
    assert "a layer at a time on cpu" in commands.distcap("plan", *limited).stdout
    memory = json.loads(commands.distcap("plan", "--json", *limited).stdout)["memory"]
    needed = memory["weight_bytes"] + memory["residual_bytes"] + memory["row_bytes"]
    assert needed == pytest.approx(2_000_000, rel=0.01)


def test_verify_recomputes_a_layer_at_a_time(job_file, reference, monkeypatch):
    sweep, sizes = StreamedBlocks.sweep, []

    def counted(blocks, runs, *others):
        sizes.append(len(runs))
        return sweep(blocks, runs, *others)

    monkeypatch.setattr(StreamedBlocks, "sweep", counted)
    done = commands.distcap("verify", job_file, f"output={reference}", LAYERWISE, "--recompute", 5)
    assert (done.returncode, sizes) == (0, [5])
