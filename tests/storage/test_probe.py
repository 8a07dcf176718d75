"""Stores that lack something which distcap uses are found out before the weights load."""

import errno
import os

import pytest
from s3fs import S3FileSystem

from distcap.errors import DistcapError
from distcap.storage.opening import open_folder
from tests.support.commands import distcap
from tests.support.steps import LEAST_PART_BYTES


def generate(case, place):
    return distcap("generate", case.file, f"output={place.url}")


def change_requests(monkeypatch, change):
    """As the server would see them. A proxy cannot, since the headers are signed."""
    call = S3FileSystem.call_s3

    def changed(self, method, **request):
        change(method, request)
        return call(self, method, **request)

    monkeypatch.setattr(S3FileSystem, "call_s3", changed)


def test_a_sound_store_passes_in_silence(on_s3, caplog):
    folder = open_folder(on_s3.url)
    folder.probe()
    assert (folder.exclusive, caplog.text, on_s3.sizes(""), on_s3.staged_shards()) == (True, "", {}, [])


@pytest.mark.parametrize("ignored_in", ["put_object", "complete_multipart_upload"])
def test_a_store_that_ignores_if_none_match_still_keeps_the_first_file(ignored_in, on_s3, monkeypatch):
    change_requests(
        monkeypatch, lambda method, request: method == ignored_in and request.pop("IfNoneMatch", 0)
    )
    folder = open_folder(on_s3.url)
    folder.probe()
    assert not folder.exclusive
    assert (folder.create("a", b"first"), folder.create("a", b"second")) == (True, False)
    assert folder.read("a") == b"first"


@pytest.mark.parametrize(
    ("header", "warning"),
    [("if-none-match", "no exclusive create"), ("x-amz-checksum-crc", "checksum headers")],
)
def test_a_store_that_refuses_a_header_is_written_without_it(header, warning, cases, on_s3, proxy):
    proxy.refused_header = header
    done = generate(cases("tokens"), on_s3)
    assert (done.returncode, warning in done.stderr, done.stderr.count("warning")) == (0, True, 1)
    on_s3.assert_holds(cases("tokens"))


def test_a_store_that_garbles_files_is_refused(on_s3, monkeypatch):
    change_requests(monkeypatch, lambda method, request: "Body" in request and request.update(Body=b"2f\r\n"))
    with pytest.raises(DistcapError, match="gave back other bytes"):
        open_folder(on_s3.url).probe()
    assert on_s3.sizes("") == {}


def test_a_mount_with_neither_link_nor_rename_is_refused_first(cases, on_disk, no_weights, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    case = cases("small")
    no_weights()
    monkeypatch.setattr(os, "link", unsupported)
    monkeypatch.setattr(os, "rename", unsupported)
    done = generate(case, on_disk)
    assert (done.returncode, "neither link nor rename" in done.stderr, on_disk.sizes("")) == (2, True, {})


@pytest.mark.slow
def test_an_upload_that_met_a_conflict_is_begun_again(cases, on_s3, proxy, monkeypatch):
    case, spoilt = cases("multipart"), []
    monkeypatch.setattr("distcap.storage.s3.folder._PART_BYTES", LEAST_PART_BYTES)

    def conflict(method, path):
        if method == "POST" and "/shards/" in path and "uploadId" in path and spoilt in ([], [path]):
            spoilt[:] = [path]
            return 409
        return None

    proxy.fault = conflict
    done = generate(case, on_s3)
    assert (done.returncode, "computing that shard again" in done.stderr) == (0, True)
    assert sum(one.fault == 409 for one in proxy.exchanges) == 1
    on_s3.assert_holds(case)
    assert not on_s3.staged_shards()


def test_losing_a_claim_that_its_winner_has_already_withdrawn_is_no_error(on_s3, monkeypatch):
    winner, loser, path = open_folder(on_s3.url), open_folder(on_s3.url), ".staging/a.claim-0.part"
    assert winner.create(path, b"first")
    exists = loser.exists
    monkeypatch.setattr(loser, "exists", lambda path: winner.remove(path) or exists(path))
    assert loser.create(path, b"second") is False
    assert not winner.exists(path)
