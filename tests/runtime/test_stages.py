"""A rank's three stages: what they hold does not grow with the job, and they fail together."""

import json
import threading
import time
import weakref

import pytest

import distcap
from distcap.format.shard.writer import ShardWriter
from distcap.job.overrides import overridden
from distcap.runtime import feed, stages
from distcap.runtime.stages import Channel

QUEUE_BYTES, SHARD_BYTES = 200_000, 100_000


class Held:
    """The bytes of those arrays, among the ones shown to it, that are still alive."""

    def __init__(self):
        self.peak = self.total = 0
        self._alive = []

    def add(self, arrays):
        new = [(weakref.ref(array), array.nbytes) for array in arrays]
        self._alive = [(array, size) for array, size in self._alive if array() is not None] + new
        self.total += sum(size for _, size in new)
        self.peak = max(self.peak, sum(size for _, size in self._alive))


@pytest.mark.slow
@pytest.mark.parametrize("tokens", [4_000, 40_000])
def test_rows_and_tokens_do_not_pile_up_behind_a_slow_disk(tokens, cases, tmp_path, monkeypatch):
    from distcap.model.capturer import Capturer

    job = json.loads(cases("small").file.read_text())
    overrides = [f"output={tmp_path}", "data={source: demo}", "data.validation_tokens=0", "data.lanes=1"]
    rows, inputs = Held(), Held()
    capture, commit, cut_shards = Capturer.capture, ShardWriter.commit, feed.cut_shards

    def counted_capture(capturer, samples):
        for batch in capture(capturer, samples):
            rows.add(array for members in batch.wait()[0] for array in members.values())
            yield batch

    def counted_cuts(*arguments):
        for cut in cut_shards(*arguments):
            inputs.add(sample.input for sample in cut.samples)
            yield cut

    def slow_commit(writer, statistics):
        time.sleep(0.15)
        return commit(writer, statistics)

    monkeypatch.setattr(Capturer, "capture", counted_capture)
    monkeypatch.setattr(feed, "cut_shards", counted_cuts)
    monkeypatch.setattr(ShardWriter, "commit", slow_commit)
    monkeypatch.setattr(stages, "_WRITE_BEHIND_BYTES", QUEUE_BYTES)
    monkeypatch.setattr(stages, "_READ_AHEAD_BYTES", 20_000)
    assert distcap.run(overridden(job, [*overrides, f"data.max_tokens={tokens}"]))
    assert rows.total >= tokens * 32 * 4
    # The queue, the shard that is being put in order, and the batch in the model's hands.
    assert rows.peak <= QUEUE_BYTES + 2 * SHARD_BYTES
    # A shard has under 800 tokens of 4 bytes. Two are read ahead, three queued, and five being written.
    assert inputs.peak <= 12 * 800 * 4


def test_a_channel_is_bounded_in_bytes_but_admits_one_item_of_any_size():
    def full():
        raise BlockingIOError

    channel = Channel(10)
    channel.put("huge", 1000, full)
    with pytest.raises(BlockingIOError):
        channel.put("tiny", 1, full)
    taken = channel.take_all(lambda: None)
    assert next(taken) == "huge"
    for item in "ab":
        channel.put(item, 5, full)
    with pytest.raises(BlockingIOError):
        channel.put("c", 1, full)
    channel.close()
    assert list(taken) == ["a", "b"]


@pytest.mark.parametrize(
    "stage",
    [
        "runtime.feed.cut_shards",
        "runtime.engine.TokensOnly.capture",
        "format.shard.writer.ShardWriter.add",
        "format.shard.writer.ShardWriter.commit",
    ],
)
def test_an_error_in_any_stage_stops_all_three(stage, cases, on_disk, monkeypatch):
    job = overridden(json.loads(cases("tokens").file.read_text()), [f"output={on_disk.url}"])
    threads = set(threading.enumerate())

    def broken(*arguments):
        raise ZeroDivisionError("broken")

    monkeypatch.setattr(f"distcap.{stage}", broken)
    with pytest.raises(ZeroDivisionError):
        distcap.run(job)
    for thread in set(threading.enumerate()) - threads:
        thread.join(30)
        assert not thread.is_alive()
    assert not on_disk.staged_shards()
    assert "ZeroDivisionError: broken" in on_disk.logs(".log")[0]
