"""Whatever is killed, and whenever, the output ends up as the uninterrupted one."""

import json
import os
import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import fsspec
import pytest

from distcap.runtime.take_over import claims
from tests.support import commands
from tests.support.cluster_fixtures import Place
from tests.support.steps import STEPS, die_after, die_in, use_small_parts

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


def run_together(start, shares, size, deaths, prepare=lambda death: death):
    """Only a rank that was given a death may be killed, and no rank may fail."""
    ranks = [
        start(env={"RANK": str(share), "WORLD_SIZE": str(size)}, prepare=prepare(death))
        for share, death in zip(shares, deaths, strict=True)
    ]
    for rank, death in zip(ranks, deaths, strict=True):
        assert rank.wait() in ((0, KILLED) if death else (0,)), rank.said


@pytest.mark.slow
def test_a_kill_after_each_step_of_commit_and_merge_loses_nothing(place, cases, start_rank):
    case = cases("small")
    for step in STEPS:
        rank = start_rank(case, place, prepare=partial(die_after, step))
        assert rank.wait() == KILLED, f"{step} was not reached\n{rank.said}"
        assert_nothing_is_visible_early(place, case)
        assert place.exists("manifest.json") == (step == "manifest publish")
    place.assert_holds(case)


@pytest.mark.slow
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
            shares, ends = zip(*deaths.items(), *twins, strict=True)
            run_together(partial(start_rank, case, place), shares, size, ends)
            assert_nothing_is_visible_early(place, case)
    place.assert_holds(case)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(ROUNDS))
def test_kills_while_a_budget_grows_rewrite_nothing_and_give_a_new_jobs_samples(
    seed, cases, start_rank, request, tmp_path
):
    rng, case = random.Random(seed), cases("small")
    place = request.getfixturevalue("on_s3" if seed % 2 else "on_disk")
    budgets = [*sorted(rng.sample(range(500, 7000), 2)), rng.choice([7600, "null"])]
    finished = {}
    for attempt, budget in enumerate([*budgets, budgets[-1]]):
        size, last = rng.randint(1, 3), attempt == len(budgets)
        deaths = [None if last or rng.random() < 0.3 else random_death(rng) for _ in range(size)]
        run_together(partial(start_rank, case, place, f"data.max_tokens={budget}"), range(size), size, deaths)
        assert finished.items() <= (finished := place.files("shards")).items()
        if place.exists("manifest.json"):
            assert {entry["path"] for entry in manifest_at(place)["shards"]} == set(finished)
    new = Place(str(tmp_path / "new"), fsspec.filesystem("file"))
    assert start_rank(case, new, f"data.max_tokens={budgets[-1]}").wait() == 0
    grown, fresh = manifest_at(place), manifest_at(new)
    sums = [sum(int(entry["sample_sum"], 16) for entry in m["shards"]) % 2**64 for m in (grown, fresh)]
    assert (grown["fingerprint"], sums[0]) == (fresh["fingerprint"], sums[1])
    assert commands.distcap("verify", place.url).returncode == 0


def impatient(prepare):
    claims._UNMEASURED_SECONDS = claims._LEAST_SECONDS = 0.2
    prepare()


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(ROUNDS))
def test_with_take_over_a_rank_that_outlives_the_others_finishes_the_job(seed, cases, start_rank, request):
    rng = random.Random(seed)
    place = request.getfixturevalue("on_s3" if seed % 2 else "on_disk")
    case = cases("multipart" if seed % 4 == 3 else "small")
    start = partial(start_rank, case, place, "run.take_over=true")
    launch = partial(run_together, start, prepare=lambda death: partial(impatient, death or use_small_parts))
    with watched(place, case):
        launch(range(3), 3, [random_death(rng) for _ in range(3)])
        size = rng.randint(3, 5)
        launch(rng.choices(range(size), k=2), size, [None, None])
    place.assert_holds(case)


def manifest_at(place):
    return json.loads(place.fs.cat_file(f"{place.root}/manifest.json"))
