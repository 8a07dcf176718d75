import itertools
import threading
import time
import tracemalloc
from collections.abc import Iterator

import numpy as np
import pytest
import torch

import distcap
from distcap.errors import DistcapError
from distcap.read.rows import RowReader
from tests.support.outputs import write_output

HOOK = "resid_post.2"
SMALL = "50kB"


def numbers(batches):
    return [batch[:, 0].long().tolist() for batch in batches]


def flat(batches):
    return list(itertools.chain.from_iterable(numbers(batches)))


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Sequences of 128 rows of 256 bytes: 82 MB."""
    url = tmp_path_factory.mktemp("large") / "run"
    return distcap.load(write_output(url, [128] * 2500, {HOOK: 64}, per_shard=100).url)


@pytest.mark.parametrize("buffer", [SMALL, "2GB"])
def test_an_epoch_serves_each_stored_row_once(acts, ragged, buffer):
    batches = list(acts.batches(HOOK, 64, buffer=buffer))
    rows = torch.cat(batches).numpy()
    assert {len(batch) for batch in batches[:-1]} == {64}
    np.testing.assert_array_equal(rows[np.argsort(rows[:, 0])], ragged.stacked(HOOK))
    assert abs(np.corrcoef(rows[:, 0], np.arange(len(rows)))[0, 1]) < 0.1


def test_without_shuffling_rows_come_in_the_stored_order(acts, ragged):
    rows = torch.cat(list(acts.batches(HOOK, 50, shuffle=False, buffer=SMALL)))
    np.testing.assert_array_equal(rows, ragged.stacked(HOOK))


def test_the_seed_decides_the_order_and_epochs_differ(acts, ragged):
    total = len(ragged.special)
    both = flat(acts.batches(HOOK, 64, seed=1, epochs=2, buffer=SMALL))
    assert both[:total] == flat(acts.batches(HOOK, 64, seed=1, buffer=SMALL))
    assert sorted(both[total:]) == list(range(total))
    for other in (both[total:], flat(acts.batches(HOOK, 64, seed=2, buffer=SMALL))):
        assert len(set(both[:64]) & set(other[:64])) < 16


def test_no_epochs_limit_is_endless(acts, ragged):
    batches = acts.batches(HOOK, len(ragged.special), epochs=None)
    assert isinstance(batches, Iterator)
    assert len({tuple(batch) for batch in numbers(itertools.islice(batches, 20))}) == 20


@pytest.mark.parametrize("world_size", [2, 7])
@pytest.mark.parametrize("skip_special", [False, True])
@pytest.mark.parametrize("shuffle", [False, True])
def test_ranks_share_an_epoch_in_equally_many_batches(acts, ragged, world_size, skip_special, shuffle):
    options = {"world_size": world_size, "skip_special": skip_special, "shuffle": shuffle, "buffer": SMALL}
    shares = [list(acts.batches(HOOK, 32, rank=rank, **options)) for rank in range(world_size)]
    assert len({len(share) for share in shares}) == 1
    expected = np.flatnonzero(~ragged.special | (not skip_special))
    assert sorted(flat(itertools.chain(*shares))) == expected.tolist()


def test_a_rank_that_is_one_row_short_still_has_a_last_batch(tmp_path):
    acts = distcap.load(write_output(tmp_path / "run", [17]).url)
    sizes = [[len(x) for x in acts.batches(HOOK, 4, rank=rank, world_size=2)] for rank in (0, 1)]
    assert sizes == [[4, 3, 1], [4, 4, 1]]


def test_rank_and_world_size_are_the_launchers_unless_given(acts, ragged, monkeypatch):
    expected = flat(acts.batches(HOOK, 64, rank=1, world_size=3))
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "3")
    assert flat(acts.batches(HOOK, 64)) == expected
    assert len(flat(acts.batches(HOOK, 64, world_size=1))) == len(ragged.special)


def test_drop_last_gives_whole_batches_and_drops_other_rows_each_epoch(acts, ragged):
    total = len(ragged.special)
    shares = [
        numbers(acts.batches(HOOK, 100, drop_last=True, epochs=2, rank=r, world_size=2)) for r in (0, 1)
    ]
    assert np.shape(shares) == (2, 2 * (total // 200), 100)
    first, second = (set(epoch.ravel()) for epoch in np.split(np.array(shares), 2, axis=1))
    assert len(first) == len(second) == total // 200 * 200
    assert first != second


@pytest.mark.parametrize("skip_special", [False, True])
def test_start_resumes_at_any_batch_of_any_epoch(acts, skip_special):
    options = {"epochs": 2, "rank": 1, "world_size": 2, "buffer": SMALL, "skip_special": skip_special}
    whole = numbers(acts.batches(HOOK, 64, **options))
    for start in (1, 5, len(whole) // 2, len(whole) // 2 + 3, len(whole) - 1, len(whole)):
        assert numbers(acts.batches(HOOK, 64, start=start, **options)) == whole[start:]


def test_start_does_not_replay_the_reads(acts, ragged, monkeypatch):
    counts, read = [], RowReader.read
    monkeypatch.setattr(
        RowReader, "read", lambda r, rows, *more: (counts.append(len(rows)), read(r, rows, *more))
    )
    per_epoch = -(-len(ragged.special) // 64)
    assert len(list(acts.batches(HOOK, 64, epochs=1000, start=1000 * per_epoch - 1, buffer=SMALL))) == 1
    assert 0 < sum(counts) < len(ragged.special) / 5


def test_a_list_of_hooks_yields_aligned_rows_and_their_numbers(acts, ragged):
    seen = []
    for batch, rows in acts.batches(
        [HOOK, "mlp_in.1"], 100, skip_special=True, with_rows=True, buffer="90kB"
    ):
        assert list(batch) == [HOOK, "mlp_in.1"]
        for hook, tensor in batch.items():
            np.testing.assert_array_equal(tensor, ragged.stacked(hook)[rows.numpy()])
        seen += rows.tolist()
    assert sorted(seen) == np.flatnonzero(~ragged.special).tolist()


@pytest.mark.parametrize("shuffle", [False, True])
def test_the_caller_may_keep_or_overwrite_a_batch(acts, ragged, shuffle):
    kept = []
    for i, batch in enumerate(acts.batches(HOOK, 64, epochs=2, shuffle=shuffle, buffer=SMALL)):
        kept.append(batch if i % 2 else batch.clone())
        if not i % 2:
            batch.fill_(-1)
    assert sorted(flat(kept)) == sorted(2 * list(range(len(ragged.special))))


@pytest.mark.parametrize("positions", ["last", "mean", "content"])
def test_every_choice_of_positions_is_served_once(tmp_path, positions):
    written = write_output(tmp_path / "run", range(2, 60), {HOOK: 8, "other": 3}, positions=positions)
    batches = distcap.load(written.url).batches(HOOK, 8, skip_special=True, buffer="6kB")
    rows = torch.cat(list(batches)).numpy()
    np.testing.assert_array_equal(rows[np.argsort(rows[:, 0])], written.stacked(HOOK))


def test_long_runs_are_read_by_several_threads_to_the_right_places(tmp_path):
    written = write_output(tmp_path / "run", [700, 1100, 900] * 2, {HOOK: 1024}, per_shard=2)
    acts = distcap.load(written.url)
    np.testing.assert_array_equal(torch.cat(list(acts.batches(HOOK, shuffle=False))), written.stacked(HOOK))


@pytest.mark.parametrize("world_size", [1, 2])
def test_each_batch_draws_on_a_thousand_sequences_from_all_parts(large, world_size):
    batches = numbers(large.batches(HOOK, 4096, buffer="8.1MB", rank=0, world_size=world_size))
    assert len(batches) == -(-2500 * 128 // (4096 * world_size))
    for batch in batches[:-1]:
        sequences = np.array(batch) // 128
        assert len(set(sequences)) >= 1000
        assert np.histogram(sequences, 10, (0, 2500))[0].min() > 4096 / 10 / 2


@pytest.mark.parametrize("skip_special", [False, True])
def test_memory_stays_within_the_buffer(large, skip_special):
    tracemalloc.start()
    try:
        for _ in itertools.islice(large.batches(HOOK, 4096, buffer="20MB", skip_special=skip_special), 25):
            time.sleep(0.002)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert 10e6 < peak <= 20e6


def test_an_abandoned_iterator_frees_its_threads_and_memory(large):
    before = set(threading.enumerate())
    tracemalloc.start()
    try:
        batches = large.batches(HOOK, 4096, epochs=None, buffer="40MB")
        next(batches)
        assert tracemalloc.get_traced_memory()[0] > 10e6
        del batches
        deadline = time.monotonic() + 60
        while set(threading.enumerate()) - before:
            assert time.monotonic() < deadline
            time.sleep(0.01)
        assert tracemalloc.get_traced_memory()[0] < 1e6
    finally:
        tracemalloc.stop()


def test_the_next_rows_are_read_while_the_caller_works(large, monkeypatch):
    fills, read = threading.Semaphore(0), RowReader.read
    monkeypatch.setattr(RowReader, "read", lambda *arguments: (read(*arguments), fills.release()))
    batches = large.batches(HOOK, 4096, buffer="20MB")
    next(batches)
    assert fills.acquire(timeout=30) and fills.acquire(timeout=30)


def test_a_buffer_below_one_batch_warns_and_still_serves_every_row(acts, ragged, caplog):
    assert sorted(flat(acts.batches(HOOK, 500, buffer=1000))) == list(range(len(ragged.special)))
    assert "buffer=1 kB is too small for batches of 500 rows" in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hooks": "resid_post.3"}, "Did you mean 'resid_post.2'"),
        ({"hooks": []}, "at least one hook"),
        ({"batch_size": 0}, "batch_size=0"),
        ({"batch_size": 2.5}, "batch_size=2.5"),
        ({"seed": -1}, "seed=-1"),
        ({"epochs": 0}, "epochs=0"),
        ({"start": 2}, "past the last batch: there are 1"),
        ({"rank": 2, "world_size": 2}, "Ranks count from 0"),
        ({"rank": 1}, "go together"),
        ({"rank": 0, "world_size": 10**5}, "equally many batches"),
        ({"batch_size": 10**5, "drop_last": True}, "cannot fill a batch"),
        ({"buffer": "plenty"}, "buffer: 'plenty' is not a size"),
        ({"dtype": torch.int8}, "floating type"),
        ({"device": "gpu"}, "device='gpu' cannot be used"),
        ({"skip_first": -1}, "skip_first=-1"),
        ({"skip_first": 40}, "no rows to read after skip_first=40"),
        ({"max_norm": 0.5}, "multiple of the median"),
        ({"max_norm": "5"}, "multiple of the median"),
        ({"max_norm": float("nan")}, "multiple of the median"),
        ({"max_norm": 5, "start": 1}, "cannot go with start"),
        ({"max_norm": 5, "rank": 0, "world_size": 2}, "Set epochs=None"),
        ({"sparse": True}, "is for a top-k store"),
        ({"normalize": "unit"}, "max, standard, norm or sample"),
    ],
)
def test_a_bad_argument_is_refused_at_the_call(acts, options, message):
    with pytest.raises(DistcapError, match=message):
        acts.batches(**{"hooks": HOOK} | options)
