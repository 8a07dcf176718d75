"""Faults of the output's storage: those that pass are outlived, and those that last are named at once."""

import json
import re
import threading
from collections import Counter
from urllib.parse import urlsplit

import pytest
import tenacity

from tests.support.commands import distcap
from tests.support.steps import LEAST_PART_BYTES


@pytest.fixture(autouse=True)
def in_a_hurry(monkeypatch):
    monkeypatch.setattr("distcap.storage.retry._BACK_OFF", tenacity.wait_fixed(0.01))
    monkeypatch.setattr("distcap.storage.s3.folder._PART_BYTES", LEAST_PART_BYTES)


def generate(case, place, *arguments):
    return distcap("generate", case.file, f"output={place.url}", *arguments)


def kind_of(method, path):
    """The method, the folder, the file without its numbers, and the names in the query."""
    url = urlsplit(path)
    names = url.path.split("/")[3:] or [""]
    query = tuple(sorted(pair.partition("=")[0] for pair in url.query.split("&")))
    return method, names[0], re.sub(r"[\d.]{5,}[0-9a-f]*", "", names[-1]), query


def first_of_each_kind(fault, times=1):
    seen, lock = Counter(), threading.Lock()

    def inject(method, path):
        with lock:
            seen[kind := kind_of(method, path)] += 1
            return fault if seen[kind] <= times else None

    return inject


@pytest.mark.slow
@pytest.mark.parametrize("fault", [500, 503, "cut", "lost", "stall"])
def test_a_fault_in_every_kind_of_request_changes_nothing(fault, cases, on_s3, proxy):
    case = cases("multipart")
    proxy.fault, proxy.stall_seconds = first_of_each_kind(fault), 0.05
    result = generate(case, on_s3)
    assert result.returncode == 0, result.stderr
    on_s3.assert_holds(case)
    assert not on_s3.staged_shards()
    hit = {kind_of(one.method, one.path)[::3] for one in proxy.exchanges if one.fault}
    assert {("POST", ("uploads",)), ("PUT", ("partNumber", "uploadId")), ("POST", ("uploadId",))} <= hit
    assert "trying again" in result.stderr
    assert "trying again" in on_s3.logs(".log")[0]


@pytest.mark.slow
def test_a_reply_that_never_comes_is_given_up_on_and_asked_for_again(cases, on_s3, proxy, monkeypatch):
    monkeypatch.setattr("distcap.storage.s3.folder._REQUEST_SECONDS", 1.5)
    stalls = iter(["stall"])
    proxy.stall_seconds = 1000
    proxy.fault = lambda method, path: next(stalls, None) if "/shards/train" in path else None
    result = generate(cases("tokens"), on_s3)
    assert result.returncode == 0, result.stderr
    assert "trying again" in result.stderr
    on_s3.assert_holds(cases("tokens"))


def test_storage_that_asks_for_a_pause_gets_it(cases, on_s3, proxy):
    refusals = iter([429])
    proxy.fault = lambda method, path: next(refusals, None)
    result = generate(cases("tokens"), on_s3)
    assert result.returncode == 0, result.stderr
    assert "trying again in 1.0 s" in result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("fault", [503, "cut"])
def test_when_the_storage_stays_down_the_rank_exits_1_and_later_resumes(fault, cases, on_s3, proxy):
    case, down = cases("small"), threading.Event()

    def go_down(method, path):
        if "shards/train-00001" in path and method == "PUT":
            down.set()
        return fault if down.is_set() else None

    proxy.fault = go_down
    result = generate(case, on_s3, "run.retry_seconds=0.3")
    assert result.returncode == 1
    assert on_s3.url in result.stderr.splitlines()[-1]
    assert "still fails after" in result.stderr.splitlines()[-1]
    assert "Traceback" not in result.stderr
    on_s3.assert_holds_part_of(case)
    finished = set(on_s3.sizes("shards"))
    proxy.fault, proxy.exchanges = lambda method, path: None, []
    assert generate(case, on_s3).returncode == 0
    on_s3.assert_holds(case)
    sent = {one.path.split("/out/")[1] for one in proxy.exchanges if one.method == "PUT" and not one.fault}
    assert finished
    assert not finished & sent


@pytest.mark.parametrize("option", ["key", "secret"])
def test_wrong_credentials_fail_on_the_first_request(option, cases, on_s3, proxy, minio):
    options = minio.options | {"endpoint_url": proxy.url, option: "not-the-right-one"}
    result = generate(cases("tokens"), on_s3, f"run.output_options={json.dumps(options)}")
    assert (result.returncode, len(proxy.exchanges)) == (2, 1)
    assert "access is denied" in result.stderr
    assert "not-the-right-one" not in result.stderr


def test_credentials_that_may_only_read_fail_before_the_model_loads(cases, on_s3, proxy, monkeypatch):
    case = cases("small")
    monkeypatch.setattr("distcap.model.capturer.Capturer.__init__", lambda *_: pytest.fail("it was loaded"))
    proxy.fault = lambda method, path: None if method in ("GET", "HEAD") else 403
    result = generate(case, on_s3)
    assert result.returncode == 2
    assert "access is denied" in result.stderr
    assert sum(one.fault == 403 for one in proxy.exchanges) == 1


@pytest.mark.parametrize("command", [["generate"], ["plan", "--write"]])
def test_a_missing_bucket_is_named_and_not_created(command, cases, proxy, minio):
    result = distcap(*command, cases("tokens").file, "output=s3://mistyped/out")
    assert (result.returncode, len(proxy.exchanges)) == (2, 1)
    assert "s3://mistyped/out/job.json: the bucket does not exist" in result.stderr
    assert not minio.fs.exists("mistyped")


@pytest.mark.slow
def test_an_error_names_its_rank_and_is_kept_with_the_timings(cases, on_s3, proxy, monkeypatch):
    case = cases("small")
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    proxy.fault = lambda method, path: 403 if "/shards/train" in path else None
    result = generate(case, on_s3, "--task", "2/3")
    assert result.stderr.splitlines()[-1].startswith("error: task 2 of 3, rank 1 of 2: publishing s3://")
    (log,), (record,) = on_s3.logs(".log"), map(json.loads, on_s3.logs(".json"))
    assert "share 5 of 6" in log
    assert "access is denied" in log
    assert (record["outcome"], record["shards"]) == ("failed", 0)
    assert sorted(record["seconds"]) == ["forward", "start_up", "waiting_for_data", "waiting_for_writer"]
    assert record["seconds"]["forward"] > 0
