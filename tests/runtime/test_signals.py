import json
import os
import signal
import threading
from functools import partial

import pytest

import distcap
from distcap.errors import Stopped
from distcap.job.overrides import overridden
from distcap.runtime.signals import stop_on_signals
from tests.support.steps import allow_for_a_busy_machine, hold_the_model
from tests.support.waiting import wait_until


def stopped_in_its_third_shard(start_rank, case, place, marker, *signals):
    rank = start_rank(case, place, prepare=partial(hold_the_model, 2, marker))
    wait_until(marker.exists, lambda: rank.said)
    for number in signals:
        rank.send(number)
    marker.with_suffix(".sent").touch()
    return rank


@pytest.mark.slow
@pytest.mark.parametrize("name", ["SIGTERM", "SIGUSR1", "SIGINT"])
def test_a_signal_keeps_finished_shards_discards_the_rest_and_exits_75(
    name, cases, on_disk, start_rank, tmp_path
):
    case = cases("multipart")
    rank = stopped_in_its_third_shard(start_rank, case, on_disk, tmp_path / "held", signal.Signals[name])
    assert rank.wait() == 75
    assert f"stopped by {name}" in rank.said
    assert "Traceback" not in rank.said
    assert (len(on_disk.sizes("shards")), on_disk.staged_shards()) == (2, [])
    on_disk.assert_holds_part_of(case)


@pytest.mark.slow
def test_a_second_signal_changes_nothing_and_the_rerun_goes_on(cases, place, start_rank, tmp_path):
    case = cases("multipart")
    rank = stopped_in_its_third_shard(
        start_rank, case, place, tmp_path / "held", signal.SIGUSR1, signal.SIGTERM
    )
    assert rank.wait() == 75
    assert start_rank(case, place).wait() == 0
    place.assert_holds(case)
    records = [json.loads(text) for text in place.logs(".json")]
    assert [(record["outcome"], record["shards"]) for record in records] == [
        ("stopped", 2),
        ("done", len(case.shards) - 2),
    ]


@pytest.mark.slow
def test_a_shard_that_is_computed_but_not_yet_stored_is_still_published(cases, on_s3, proxy, start_rank):
    case, reached, sent = cases("small"), threading.Event(), threading.Event()

    def hold(method, path):
        if method == "PUT" and "/shards/" in path:
            reached.set()
            sent.wait(120)

    proxy.fault = hold
    rank = start_rank(case, on_s3, prepare=allow_for_a_busy_machine)
    wait_until(reached.is_set, lambda: rank.said)
    rank.send(signal.SIGTERM)
    threading.Timer(0.3, sent.set).start()
    assert rank.wait() == 75
    assert json.loads(on_s3.logs(".json")[0])["shards"] == len(on_s3.sizes("shards")) > 0
    on_s3.assert_holds_part_of(case)


@pytest.mark.slow
def test_storage_that_hangs_does_not_hold_up_the_stop_and_keeps_no_upload(cases, on_s3, proxy, start_rank):
    case, reached = cases("multipart"), threading.Event()
    # Far longer than the wait for the rank's exit.
    proxy.stall_seconds = 1000
    proxy.fault = lambda method, path: (reached.set() or "stall") if "partNumber=2" in path else None
    rank = start_rank(
        case, on_s3, "run.retry_seconds=1000", prepare=partial(allow_for_a_busy_machine, publishing=0.2)
    )
    wait_until(reached.is_set, lambda: rank.said)
    rank.send(signal.SIGTERM)
    assert rank.wait() == 75
    assert not on_s3.staged_shards()
    on_s3.assert_holds_part_of(case)


def test_a_rank_that_is_still_waiting_for_its_plan_stops_too(cases, on_s3, proxy, start_rank):
    proxy.fault = lambda method, path: 503
    rank = start_rank(cases("small"), on_s3, "run.retry_seconds=1000")
    wait_until(lambda: proxy.exchanges, lambda: rank.said)
    rank.send(signal.SIGTERM)
    assert rank.wait() == 75


def test_in_python_a_signal_raises_keyboard_interrupt_and_the_handlers_are_put_back(
    cases, on_disk, monkeypatch
):
    from distcap.model.capturer import Capturer

    case, capture, before = cases("small"), Capturer.capture, signal.getsignal(signal.SIGTERM)

    def interrupted(capturer, samples):
        signal.raise_signal(signal.SIGTERM)
        return capture(capturer, samples)

    job = overridden(json.loads(case.file.read_text()), [f"output={on_disk.url}"])
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt, match="SIGTERM"):
        patch.setattr(Capturer, "capture", interrupted)
        distcap.run(job)
    assert signal.getsignal(signal.SIGTERM) is before
    # Only the main thread may set handlers, and a job must run elsewhere too.
    thread = threading.Thread(target=distcap.run, args=(job,))
    thread.start()
    thread.join()
    on_disk.assert_holds(case)


def test_a_stop_that_a_library_turns_into_its_own_error_is_still_a_stop():
    with pytest.raises(Stopped), stop_on_signals():
        try:
            os.kill(os.getpid(), signal.SIGUSR1)
        except BaseException as error:
            raise OSError("could not load the model") from error


def test_a_signal_from_just_before_the_model_loads_is_not_put_off_until_it_has():
    with stop_on_signals() as stop, stop.deferred():
        signal.raise_signal(signal.SIGUSR1)
        with pytest.raises(Stopped), stop.deferred(False):
            pytest.fail("the model was loaded")
