"""With `run.take_over`, ranks finish the shares of those that die, lag or never start."""

import json
import signal
from collections import Counter
from functools import partial

import fsspec
import pytest

import distcap
from distcap.format.names import LaneId, ShardId
from distcap.format.output.merge import merge
from distcap.format.plan.job_plan import read_plan
from distcap.job.overrides import overridden
from distcap.job.schema import parse_job
from distcap.runtime import sweeps
from distcap.runtime.feed import Feed
from distcap.runtime.progress import Progress
from distcap.runtime.signals import StopSignal
from distcap.runtime.take_over import claims, passes
from distcap.runtime.take_over.claims import ShardClaims
from distcap.runtime.take_over.heartbeat import read_heartbeat
from distcap.storage.local import LocalFolder
from distcap.storage.opening import open_folder
from tests.support import commands
from tests.support.cluster_fixtures import Case, Place
from tests.support.huge_job import lay_out_huge_job
from tests.support.sleeping import beginnings, sleep_over_each_shard
from tests.support.steps import hold_the_model
from tests.support.waiting import wait_until

TAKE_OVER = "run.take_over=true"
SHARD = ShardId(LaneId("train", 0), 1)


@pytest.fixture(scope="module")
def many_shards(cases, tmp_path_factory):
    root = tmp_path_factory.mktemp("many")
    job = overridden(json.loads(cases("small").file.read_text()), ["shards.size=1", f"output={root}/out"])
    assert distcap.run(job)
    (root / "job.yaml").write_text(json.dumps(job))
    return Case(root / "job.yaml", Place(job["output"], fsspec.filesystem("file")).files())


@pytest.fixture
def run_share(monkeypatch):
    def run(case, place, share, shares, *overrides):
        monkeypatch.setenv("RANK", str(share))
        monkeypatch.setenv("WORLD_SIZE", str(shares))
        return distcap.run(overridden(json.loads(case.file.read_text()), [f"output={place.url}", *overrides]))

    return run


def claims_in(place):
    return [path for path in place.sizes(".staging") if "claim" in path]


def sleeping(*arguments):
    claims._LEAST_SECONDS = claims._UNMEASURED_SECONDS = 3.0  # A busy machine stalls any rank for a second.
    sweeps.SWEEP_TOKENS = 3 * 64
    sleep_over_each_shard(*arguments)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("where", "fault", "layerwise"),
    [
        ("on_disk", "killed", False),
        ("on_s3", "killed", False),
        ("on_disk", "slow", False),
        ("on_s3", "slow", False),
        ("on_disk", "killed", True),
    ],
)
def test_three_ranks_finish_for_a_fourth_and_repeat_little(
    where, fault, layerwise, many_shards, start_rank, tmp_path, request
):
    place, tallies = request.getfixturevalue(where), [tmp_path / f"tally-{n}" for n in range(4)]
    paces = [partial(sleeping, 0.1, tally) for tally in tallies]
    paces[1] = (
        partial(sleeping, 0.1, tallies[1], 4) if fault == "killed" else partial(sleeping, 1, tallies[1])
    )
    arguments = TAKE_OVER, f"run.layerwise={layerwise}"
    ranks = [
        start_rank(many_shards, place, *arguments, env={"RANK": str(n), "WORLD_SIZE": "4"}, prepare=pace)
        for n, pace in enumerate(paces)
    ]
    for number, rank in enumerate(ranks):
        assert rank.wait() == (-signal.SIGKILL if (number, fault) == (1, "killed") else 0), rank.said
    place.assert_holds(many_shards)
    assert not claims_in(place)
    computed, shards = [len(beginnings(tally)) for tally in tallies], len(many_shards.shards)
    assert shards <= sum(computed) < 1.1 * shards
    assert computed[1] < 0.2 * shards


def test_one_rank_finishes_for_those_that_never_start_and_only_if_asked(place, cases, run_share):
    case = cases("tokens")
    assert not run_share(case, place, 2, 4)
    assert run_share(case, place, 2, 4, TAKE_OVER)
    place.assert_holds(case)
    assert not claims_in(place)


def test_claims_of_dead_ranks_mislead_no_command_and_go_with_the_merge(place, cases, run_share, monkeypatch):
    monkeypatch.setattr(claims, "_UNMEASURED_SECONDS", 0.1)
    monkeypatch.setattr(claims, "_LEAST_SECONDS", 0.1)
    case, folder = cases("tokens"), open_folder(place.url)
    assert not run_share(case, place, 1, 2)

    def seen():
        status = json.loads(commands.distcap("status", place.url, "--json").stdout)
        verified = commands.distcap("verify", place.url)
        return status["shards"], status["missing"], verified.returncode, verified.stdout

    before = seen()
    finished = ShardId(LaneId("train", 2), 0)
    assert place.exists(finished.path) and not place.exists(SHARD.path)
    assert ShardClaims(folder).take(SHARD)
    folder.create(f".staging/{finished}.claim-0.part", b"left by a kill just after publishing")
    assert len(claims_in(place)) == 2 and seen() == before
    assert run_share(case, place, 1, 2, TAKE_OVER)
    place.assert_holds(case)
    assert not claims_in(place)


def test_a_lost_shard_of_another_share_is_written_again(on_disk, cases, run_share):
    case = cases("tokens")
    assert run_share(case, on_disk, 0, 1)
    on_disk.fs.rm(f"{on_disk.root}/{SHARD.path}")
    assert run_share(case, on_disk, 3, 4, TAKE_OVER)
    on_disk.assert_holds(case)


def test_a_raised_budget_is_taken_over_too(cases, run_share, tmp_path):
    case = cases("tokens")
    alone, helped = (Place(str(tmp_path / name), fsspec.filesystem("file")) for name in ("alone", "helped"))
    for share, budget in enumerate(["2000", "7600", "null"]):
        assert run_share(case, alone, 0, 1, f"data.max_tokens={budget}")
        assert run_share(case, helped, share, 3, f"data.max_tokens={budget}", TAKE_OVER)
        assert helped.files() == alone.files()


def test_a_rank_that_others_have_overtaken_does_not_read_all_that_they_wrote(settings, tmp_path, monkeypatch):
    job = settings(tmp_path, "shards.size=1", "data.lanes=1", "data.max_tokens=7680", TAKE_OVER)
    job = {key: value for key, value in job.items() if key not in ("model", "capture")}
    job["tokens"] |= {"tokenizer": str(settings(tmp_path)["model"]["name"])}
    lane_shards, read = Feed.lane_shards, []

    def overtaken(feed, *arguments):
        with monkeypatch.context() as other:
            other.setattr(Feed, "lane_shards", lane_shards)
            other.setenv("WORLD_SIZE", "1")
            assert distcap.run(job)
        for work in lane_shards(feed, *arguments):
            read.append(work.shard)
            yield work

    monkeypatch.setattr(passes, "_MOST_MISSES_IN_A_ROW", 4)
    monkeypatch.setattr(Feed, "lane_shards", overtaken)
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert distcap.run(job)
    assert len(read) == 4 and len(list(tmp_path.glob("shards/*"))) > 20


def test_a_waiting_rank_starts_on_a_claim_as_soon_as_it_is_given_up(on_disk, cases, run_share, monkeypatch):
    case = cases("tokens")
    assert not run_share(case, on_disk, 1, 2)
    stopped, polls = ShardClaims(open_folder(on_disk.url)), []
    assert stopped.take(SHARD)

    def sleep(_):
        polls.append(1)
        assert len(polls) == 1, "it waits for a claim that is gone"
        with stopped.kept_alive():
            pass

    monkeypatch.setattr(claims, "_LEAST_SECONDS", 1000)
    monkeypatch.setattr(passes, "time", type("Timer", (), {"sleep": sleep}))
    assert run_share(case, on_disk, 1, 2, TAKE_OVER) and polls
    on_disk.assert_holds(case)


def test_a_claim_is_respected_twice_as_long_each_time_it_is_taken(tmp_path, monkeypatch):
    now = [0.0]
    monkeypatch.setattr(claims, "time", type("Timer", (), {"monotonic": lambda: now[0]}))
    first, second, third = (ShardClaims(open_folder(str(tmp_path))) for _ in range(3))
    assert [rank.take(SHARD) for rank in (first, second, third)] == [True, False, False]
    now[0] = 16
    assert [rank.take(SHARD) for rank in (second, third)] == [True, False]
    now[0] = 45
    assert not third.take(SHARD)
    now[0] = 47
    assert third.take(SHARD)
    now[0] = 147
    third.published(SHARD)
    assert third.patience == 150
    assert not list(tmp_path.glob(".staging/*"))


def test_a_rank_that_has_written_nothing_overrules_only_the_dead_and_the_hung(place, monkeypatch):
    now = [0.0]
    monkeypatch.setattr(claims, "time", type("Timer", (), {"monotonic": lambda: now[0]}))
    monkeypatch.setattr(claims, "_BEAT_SECONDS", 0.01)
    folder, other, quick = open_folder(place.url), SHARD._replace(number=2), SHARD._replace(number=3)
    owner, idle, measured = (ShardClaims(folder) for _ in range(3))
    assert measured.take(quick)
    measured.published(quick)

    def heartbeat():
        return read_heartbeat(folder, folder.read(f".staging/{SHARD}.claim-0.part"))

    def has_changed(before):
        return heartbeat() != before

    def overrules_later():
        now[0] += 20
        return idle.take(SHARD)

    with owner.kept_alive():
        assert owner.take(SHARD) and owner.take(other)
        assert not idle.take(SHARD) and not measured.take(other)
        for now[0] in (20, 600, 3000):
            wait_until(partial(has_changed, heartbeat()))
            assert not idle.take(SHARD)
        assert measured.take(other), "a rank that knows its own pace overrules a slow one"
        now[0] = 3600
        wait_until(overrules_later)
    wait_until(lambda: not [path for path in place.sizes(".staging") if "heartbeat" in path])


@pytest.mark.slow
def test_a_stopped_rank_gives_up_its_claims(on_disk, cases, start_rank, tmp_path):
    marker, env = tmp_path / "held", {"RANK": "0", "WORLD_SIZE": "2"}
    rank = start_rank(cases("small"), on_disk, TAKE_OVER, env=env, prepare=partial(hold_the_model, 1, marker))
    wait_until(marker.exists, lambda: rank.said)
    wait_until(lambda: on_disk.sizes("shards") and claims_in(on_disk))
    rank.send(signal.SIGTERM)
    marker.with_suffix(".sent").touch()
    assert rank.wait() == 75, rank.said
    assert not claims_in(on_disk)


@pytest.mark.slow
def test_a_thousand_idle_ranks_list_no_shards_and_ask_little(settings, tmp_path, monkeypatch):
    small, output = tmp_path / "small", tmp_path / "huge"
    tiny = ["shards.size=1", "capture.hooks=resid_post.0", "capture.positions=last", "tokens.mode=truncate"]
    job = parse_job(settings(small, *tiny, "data.max_docs=3"))
    assert distcap.run(job)
    lay_out_huge_job(small, output, 128, 3)
    folder = open_folder(str(output))
    plan = read_plan(folder)
    # Each of 48 lanes lacks a shard that a living rank has claimed, and publishes after five polls.
    busy = [ShardId(LaneId("train", number), 0) for number in range(48)]
    for shard in busy:
        (output / shard.path).unlink()
        for receipt in (output / shard.lane.receipts).glob("000000.*"):
            receipt.unlink()
        assert ShardClaims(folder).take(shard)
    assert merge(folder, plan) is None
    asked, names, exists = Counter(), LocalFolder.names, LocalFolder.exists

    def listing(self, path):
        asked[path if path in ("shards", "receipts/lanes") else "small listings"] += 1
        return names(self, path)

    def looking(self, path):
        asked["looks"] += 1
        return asked["polls"] == 5 if path in in_flight else exists(self, path)

    in_flight = {shard.path for shard in busy}
    monkeypatch.setattr(LocalFolder, "names", listing)
    monkeypatch.setattr(LocalFolder, "exists", looking)
    monkeypatch.setattr(passes, "time", type("Timer", (), {"sleep": lambda _: asked.update(["polls"])}))
    for share in range(1024, 2048):
        asked.clear()
        feed = Feed(job, folder, plan, share, 2048)
        assert (
            passes.TakeOver(folder, plan, feed, None, Progress(), StopSignal()).run(lambda note: None) is None
        )
        assert (asked["shards"], asked["polls"]) == (0, 5)
        assert asked["receipts/lanes"] <= 6 and asked["small listings"] <= 16 and asked["looks"] <= 25
