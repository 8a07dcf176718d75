"""Every kind of folder, held to the same behaviours."""

import errno
import multiprocessing
import os
import pickle
import random
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from distcap.errors import DistcapError, FailureError
from distcap.storage.opening import open_folder

PART = 5 * 2**20  # The least that S3 takes.
SIZES = {"small": 1000, "multipart": 2 * PART + 17}
EXCLUSIVE = pytest.mark.parametrize("folder", ["local", "s3"], indirect=True)


@pytest.fixture(params=["local", "s3", "memory"])
def folder(request, tmp_path, monkeypatch):
    monkeypatch.setattr("distcap.storage.s3.folder._PART_BYTES", PART)
    if request.param == "s3":
        root = request.getfixturevalue("bucket")
    else:
        root = tmp_path if request.param == "local" else f"memory://{uuid.uuid4().hex}"
    return open_folder(f"{root}/run [1] é*")


def staged(folder, path, content):
    file = folder.stage(path, len(content))
    file.write([content[:7], b"", memoryview(content)[7:]])
    file.sync()
    return file


def test_reads_give_the_range_or_as_much_of_it_as_there_is(folder):
    folder.create("a/b", b"0123456789")
    spans = [(0, None), (3, None), (2, 5), (8, 50), (10, 12), (40, 50), (4, 4)]
    assert [folder.read("a/b", *span) for span in spans] == [b"0123456789"[slice(*span)] for span in spans]


def test_what_is_not_there_is_not_an_error_to_ask_about(folder):
    assert (folder.exists("a"), folder.read_if_present("a")) == (False, None)
    assert (folder.names(""), folder.entries("a")) == ([], {})
    folder.remove("a")
    folder.remove_tree("a")
    assert folder.clear_staging(["shards"]) == 0
    with pytest.raises(FileNotFoundError):
        folder.read("a")


def test_a_listing_shows_one_level_and_what_another_client_has_just_written(folder):
    folder.create("d/one", b"1")
    folder.create("d/sub/deep", b"1")
    folder.create("d2/beside", b"1")
    assert sorted(folder.names("d")) == ["one", "sub"]
    assert not folder.exists("d/other")
    pickle.loads(pickle.dumps(folder)).create("d/other", b"22")
    assert folder.exists("d/other")
    assert {name: entry.size for name, entry in folder.entries("d", "o").items()} == {"one": 1, "other": 2}


def test_checking_that_it_can_be_written_leaves_nothing(folder):
    folder.probe()
    assert (folder.names("shards"), folder.clear_staging(["shards"])) == ([], 0)


@pytest.mark.parametrize("second", [b"second", b""])
def test_create_never_overwrites_and_replace_does(folder, second):
    assert folder.create("a", b"first")
    assert not folder.create("a", second)
    assert folder.read("a") == b"first"
    folder.replace("a", second)
    assert folder.read("a") == second


def test_moving_and_removing_touch_only_what_they_name(folder):
    for path in ("d/a", "d/sub/b", "d2/c"):
        folder.create(path, path.encode())
    folder.move("d/a", "e/f/a")
    assert (folder.read("e/f/a"), folder.exists("d/a")) == (b"d/a", False)
    folder.remove_tree("d")
    assert (folder.exists("d/sub/b"), folder.exists("d2/c")) == (False, True)


@pytest.mark.parametrize("size", SIZES)
def test_a_staged_file_is_out_of_sight_until_it_is_published_whole(folder, size):
    content = random.Random(0).randbytes(SIZES[size])
    file = staged(folder, "shards/a.tar", content)
    assert folder.names("shards") == []
    assert file.publish()
    file.discard()
    assert folder.read("shards/a.tar") == content
    assert folder.clear_staging(["shards"]) == 0


def test_more_buffers_than_one_system_call_takes_are_written_in_order(folder):
    buffers = [str(number).encode() for number in range(3000)]
    file = folder.stage("a", 0)
    file.write(buffers)
    file.sync()
    file.publish()
    assert folder.read("a") == b"".join(buffers)


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("steps_done", [1, 2])
def test_a_discarded_file_is_never_published_by_a_thread_that_goes_on(folder, size, steps_done):
    file = folder.stage("shards/a.tar", SIZES[size])
    steps = [lambda: file.write([bytes(SIZES[size])]), file.sync, file.publish]
    for step in steps[:steps_done]:
        step()
    file.discard()
    with pytest.raises((DistcapError, FileNotFoundError)):
        for step in steps[steps_done:]:
            step()
    file.discard()
    assert folder.names("shards") == []
    assert folder.clear_staging(["shards"]) == 0


def test_a_rank_whose_staging_the_merge_has_cleared_just_loses_the_race(folder):
    late = staged(folder, "shards/a.tar", bytes(SIZES["multipart"]))
    folder.create("shards/a.tar", b"first")
    assert folder.clear_staging(["shards"]) == 1
    assert not late.publish()
    assert folder.read("shards/a.tar") == b"first"


@EXCLUSIVE
def test_a_rank_whose_staging_a_repair_has_cleared_says_so(folder):
    file = staged(folder, "shards/a.tar", bytes(SIZES["multipart"]))
    folder.clear_staging(["shards"])
    with pytest.raises(FailureError, match="removed while it was being written"):
        file.publish()


@pytest.mark.slow
@EXCLUSIVE
@pytest.mark.parametrize(("size", "races"), [("small", 25), ("multipart", 2)])
def test_of_racing_publishers_exactly_one_wins(folder, size, races):
    contents = [bytes([racer]) * SIZES[size] for racer in range(3)]
    start = threading.Barrier(len(contents))

    def race(path, content):
        file = staged(folder, path, content)
        start.wait(60)
        won = file.publish()
        file.discard()
        return won

    with ThreadPoolExecutor(len(contents)) as pool:
        for path in (f"shards/{number}.tar" for number in range(races)):
            won = list(pool.map(race, [path] * len(contents), contents))
            assert won.count(True) == 1
            assert folder.read(path) == contents[won.index(True)]
    assert folder.exclusive
    assert folder.clear_staging(["shards"]) == 0


@EXCLUSIVE
def test_a_folder_works_after_a_fork(folder):
    folder.create("parent", b"1")
    child = multiprocessing.get_context("fork").Process(
        target=folder.create, args=("child", b"2"), daemon=True
    )
    child.start()
    child.join(60)
    assert folder.read("child") == b"2"


def test_an_s3_listing_goes_past_its_first_page(bucket, minio, monkeypatch):
    folder = open_folder(f"{bucket}/out")
    for number in range(5):
        folder.create(f"d/{number}", b"x")
    call = folder.fs.call_s3
    monkeypatch.setattr(
        folder.fs, "call_s3", lambda method, **arguments: call(method, MaxKeys=2, **arguments)
    )
    assert folder.names("d") == list("01234")


def failing(number, times=10**9, then=None):
    def call(*arguments):
        nonlocal times
        times -= 1
        if times >= 0:
            raise OSError(number, os.strerror(number))
        return then(*arguments)

    return call


def test_a_failed_fsync_is_not_tried_again_since_the_bytes_may_be_lost(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", failing(errno.ETIMEDOUT, 1, os.fsync))
    with pytest.raises(FailureError, match=r"writing .*/a: .*timed out"):
        open_folder(str(tmp_path)).create("a", b"1")
    assert not (tmp_path / "a").exists()


def test_short_writes_lose_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "writev", lambda descriptor, buffers: os.write(descriptor, b"".join(buffers)[:5]))
    staged(open_folder(str(tmp_path)), "a", b"0123456789" * 3).publish()
    assert (tmp_path / "a").read_bytes() == b"0123456789" * 3


def test_a_stale_nfs_handle_is_tried_again(tmp_path, monkeypatch):
    (tmp_path / "a").touch()
    with monkeypatch.context() as patch:
        patch.setattr(os, "listdir", failing(errno.ESTALE, 1, os.listdir))
        assert open_folder(str(tmp_path)).names("") == ["a"]


def test_a_disk_without_hard_links_works_with_a_warning(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(os, "link", failing(errno.EPERM))
    folder = open_folder(str(tmp_path))
    assert folder.create("a", b"first")
    assert not folder.create("a", b"second")
    assert folder.read("a") == b"first"
    assert "no hard links" in caplog.text
