"""Uploads to S3 use many connections and several threads, and hold a bounded number of parts."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from distcap.errors import FailureError
from distcap.storage.opening import open_folder
from tests.support.commands import distcap
from tests.support.steps import LEAST_PART_BYTES
from tests.support.waiting import wait_until

CONNECTIONS = 9


@pytest.fixture
def held(proxy, monkeypatch):
    """The parts that have reached the proxy, which keeps them until `held.release` is set."""
    monkeypatch.setattr("distcap.storage.s3.folder._PART_BYTES", LEAST_PART_BYTES)
    monkeypatch.setattr("distcap.storage.s3.connections.CONNECTIONS", CONNECTIONS)

    class Held(list):
        release = threading.Event()

    def hold(method, path):
        if "partNumber" in path:
            parts.append(path)
            parts.release.wait(120)

    parts, proxy.fault = Held(), hold
    yield parts
    parts.release.set()


@pytest.mark.slow
def test_one_file_fills_every_connection_from_several_threads_and_arrives_in_order(on_s3, held, monkeypatch):
    from botocore.auth import S3SigV4Auth

    sign, signers = S3SigV4Auth.add_auth, set()
    monkeypatch.setattr(S3SigV4Auth, "add_auth", lambda *a: signers.add(threading.get_ident()) or sign(*a))
    content = random.Random(0).randbytes((CONNECTIONS + 1) * LEAST_PART_BYTES + 17)
    with ThreadPoolExecutor(1) as pool:
        created = pool.submit(open_folder(on_s3.url).create, "shards/a.tar", content)
        wait_until(lambda: len(held) == CONNECTIONS)
        held.release.set()
        assert created.result()
    assert len(signers) == 8
    assert on_s3.files() == {"shards/a.tar": content}


@pytest.mark.slow
def test_a_writer_waits_for_a_connection_and_sends_nothing_once_its_upload_is_given_up(on_s3, held):
    folder = open_folder(on_s3.url)
    first, second = folder.stage("shards/a.tar", 0), folder.stage("shards/b.tar", 0)
    first.write([bytes(CONNECTIONS * LEAST_PART_BYTES + 1)])
    with ThreadPoolExecutor(1) as pool:
        writing = pool.submit(second.write, [bytes(3 * LEAST_PART_BYTES)])
        wait_until(lambda: len(held) == CONNECTIONS and len(on_s3.staged_shards()) == 2)
        assert folder.create("receipts/small.json", b"{}")
        assert not writing.done()
        second.discard()
        first.discard()
        held.release.set()
        with pytest.raises(FailureError, match="given up"):
            writing.result()
    assert len(held) == CONNECTIONS
    assert not on_s3.staged_shards()


@pytest.mark.parametrize("parts", [0.3, 1, 1.5, 2])
def test_a_file_shorter_than_expected_holds_nothing_of_an_earlier_one(on_s3, monkeypatch, parts):
    monkeypatch.setattr("distcap.storage.s3.folder._PART_BYTES", LEAST_PART_BYTES)
    folder, content = open_folder(on_s3.url), random.Random(0).randbytes(int(parts * LEAST_PART_BYTES))
    folder.create("earlier", b"x" * 2 * LEAST_PART_BYTES)
    file = folder.stage("later", 3 * LEAST_PART_BYTES)
    file.write([content[:7], b"", content[7:]])
    file.sync()
    file.publish()
    assert on_s3.files("later") == {"later": content}


@pytest.mark.slow
def test_eight_small_shards_are_uploaded_at_once(cases, on_s3, proxy):
    case, arrived, eight = cases("small"), [], threading.Event()

    def hold(method, path):
        if method == "PUT" and "/shards/" in path:
            arrived.append(path)
            if len(arrived) >= 8:
                eight.set()
            if not eight.wait(60):
                return 403
        return None

    proxy.fault = hold
    result = distcap("generate", case.file, f"output={on_s3.url}")
    assert result.returncode == 0, result.stderr
    on_s3.assert_holds(case)
