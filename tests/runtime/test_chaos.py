"""Whatever is killed, and whenever, the output ends up as the uninterrupted one."""

import os
import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import pytest

from tests.support.steps import STEPS, die_after, die_in

ROUNDS = int(os.environ.get("DISTCAP_CHAOS_ROUNDS", "4"))
KILLED = -signal.SIGKILL


def assert_nothing_is_visible_early(place, case):
    # Promises are looked at before what they promise, since ranks are writing meanwhile.
    has_manifest = place.exists("manifest.json")
    tars = place.sizes("shards")
    assert tars == {path: len(case.files[path]) for path in (case.shards if has_manifest else tars)}
    assert not has_manifest or place.exists("stats.npz")
    receipts = [path.split("/")[1:] for path in place.sizes("receipts") if path.endswith(".json")]
    assert set(tars) <= {f"shards/{lane}-{name[:6]}.tar" for lane, name in receipts}


@contextmanager
def watched(place, case):
    over = threading.Event()

    def watch():
        while not over.wait(0.1):
            assert_nothing_is_visible_early(place, case)

    with ThreadPoolExecutor(1) as pool:
        watcher = pool.submit(watch)
        try:
            yield
        finally:
            over.set()
        watcher.result()


def random_death(rng):
    return rng.choice(
        [
            partial(die_in, rng.uniform(0, 1)),
            partial(die_after, rng.choice(STEPS), rng.choice([1, 1, 2])),
            partial(die_after, None, rng.randint(1, 40), rng.uniform(0, 0.02)),
            partial(die_after, None, rng.randint(1, 15), rng.uniform(0, 0.005)),
        ]
    )


@pytest.mark.slow
def test_a_kill_after_each_step_of_commit_and_merge_loses_nothing(place, cases, start_rank):
    case = cases("small")
    for step in STEPS:
        rank = start_rank(case, place, prepare=partial(die_after, step))
        assert rank.wait() == KILLED, f"{step} was not reached\n{rank.said}"
        assert_nothing_is_visible_early(place, case)
        assert place.exists("manifest.json") == (step == "manifest publish")
    place.assert_holds(case)


def test_the_merge_clears_the_uploads_that_kills_left(on_s3, cases, start_rank):
    case = cases("multipart")
    assert start_rank(case, on_s3, prepare=partial(die_after, "tar sync")).wait() == KILLED
    assert on_s3.staged_shards()
    assert start_rank(case, on_s3).wait() == 0
    on_s3.assert_holds(case)
    assert not on_s3.staged_shards()


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(ROUNDS))
def test_random_kills_new_world_sizes_and_doubled_shares_change_nothing(seed, cases, start_rank, request):
    rng = random.Random(seed)
    place = request.getfixturevalue("on_s3" if seed % 2 else "on_disk")
    case = cases("multipart" if seed % 4 == 3 else "small")
    sizes = rng.sample([1, 2, 3, 4], 3)
    with watched(place, case):
        for size in sizes:
            last = size == sizes[-1]
            deaths = {number: None if last else random_death(rng) for number in range(size)}
            twin = rng.randrange(size), random_death(rng) if rng.random() < 0.5 else None
            # An unharmed twin of a lone rank would finish the job before its time.
            twins = [twin] if last or twin[1] or size > 1 else []
            ranks = [
                (start_rank(case, place, env={"RANK": str(n), "WORLD_SIZE": str(size)}, prepare=death), death)
                for n, death in [*deaths.items(), *twins]
            ]
            for rank, death in ranks:
                assert rank.wait() in ((0, KILLED) if death else (0,)), rank.said
            assert_nothing_is_visible_early(place, case)
    place.assert_holds(case)
