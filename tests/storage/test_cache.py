import multiprocessing
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from distcap.storage.cache import open_cache

CONTENT = np.random.default_rng(0).bytes(150_000) + bytes(20_000) + b"the end"
SIZE = len(CONTENT)

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


@pytest.fixture(autouse=True)
def small_segments(monkeypatch):
    monkeypatch.setattr("distcap.storage.cache._SEGMENT_BLOCKS", 16)


def fetch(start, end):
    return CONTENT[start:end]


def test_racing_processes_and_threads_fetch_each_byte_once(tmp_path):
    cache, log = open_cache(tmp_path / "cache"), tmp_path / "log"

    def logged(start, end):
        with log.open("a") as file:
            print(start, end, file=file)
        time.sleep(0.005)
        return fetch(start, end)

    def read(bounds):
        start, end = bounds
        assert cache.read("shard", SIZE, start, end, logged) == CONTENT[start:end]

    def rank(seed):
        with ThreadPoolExecutor(4) as pool:
            starts = np.random.default_rng(seed).integers(0, SIZE, 40).tolist()
            list(pool.map(read, [*((at, min(SIZE, at + 9000)) for at in starts), (0, SIZE)]))

    ranks = [multiprocessing.get_context("fork").Process(target=rank, args=[seed]) for seed in range(3)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(100)
    assert [process.exitcode for process in ranks] == [0] * 3
    starts, ends = zip(*sorted(np.loadtxt(log, int).tolist()), strict=True)
    assert (*starts, SIZE) == (0, *ends)


def test_a_reader_that_is_killed_in_a_fetch_blocks_no_other(tmp_path):
    cache = open_cache(tmp_path)

    def dying(start, end):
        return os.kill(os.getpid(), signal.SIGKILL) if start else fetch(start, end)

    process = multiprocessing.get_context("fork").Process(target=cache.read, args=["s", SIZE, 0, SIZE, dying])
    process.start()
    process.join(100)
    assert process.exitcode == -signal.SIGKILL
    starts = []
    assert cache.read("s", SIZE, 0, SIZE, lambda a, b: starts.append(a) or fetch(a, b)) == CONTENT
    assert starts == [65_536, 131_072]


@pytest.mark.parametrize("damage", [lambda raw: raw[:-5], lambda raw: raw[:-9] + b"\1" * 9, lambda raw: b""])
def test_what_was_written_only_in_part_is_fetched_again(tmp_path, damage):
    cache = open_cache(tmp_path)
    for _ in range(2):
        assert cache.read("s", SIZE, 0, SIZE, fetch) == CONTENT
        assert cache.whole("s/small", lambda: CONTENT[:100]) == CONTENT[:100]
        for file in tmp_path.glob("s/*"):
            file.write_bytes(damage(file.read_bytes()))
