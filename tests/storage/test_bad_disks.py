"""Disks that really are read-only or full. Permissions would not stop root, so they are small mounts."""

import os
import resource
from functools import partial

import pytest

from tests.support.commands import distcap
from tests.support.mounts import can_mount, on_a_small_disk

needs_mounts = pytest.mark.skipif(not can_mount(), reason="needs `unshare --mount`")


@needs_mounts
def test_a_read_only_disk_is_refused_at_once(cases, tmp_path):
    result = on_a_small_disk(tmp_path, "ro", 'distcap generate "$1" "output=$0/out"', cases("small").file)
    assert result.returncode == 2
    assert "Read-only file system" in result.stderr
    assert "Plan:" not in result.stdout


@pytest.mark.skipif(os.geteuid() == 0, reason="root may write anywhere")
def test_a_folder_without_write_permission_is_refused_at_once(cases, tmp_path):
    tmp_path.chmod(0o555)
    result = distcap("generate", cases("small").file, f"output={tmp_path}")
    assert result.returncode == 2
    assert "Permission denied" in result.stderr


@pytest.mark.slow
@needs_mounts
def test_a_disk_that_fills_up_in_mid_run_is_named_and_the_job_goes_on_elsewhere(cases, on_disk, tmp_path):
    case, disk = cases("tokens"), tmp_path / "disk"
    disk.mkdir()
    # It runs out of inodes, which the estimate made at the start cannot see coming.
    script = 'distcap generate "$1" "output=$0/out"; code=$?; cp -r "$0/out" "$2"; exit $code'
    result = on_a_small_disk(disk, "size=100m,nr_inodes=30", script, case.file, on_disk.url)
    assert result.returncode == 1
    assert "the storage is full" in result.stderr
    assert "trying again" not in result.stderr
    assert on_disk.sizes("shards")
    assert not on_disk.staged_shards()
    on_disk.assert_holds_part_of(case)
    assert distcap("generate", case.file, f"output={on_disk.url}").returncode == 0
    on_disk.assert_holds(case)


def test_a_shard_that_the_disk_cuts_short_is_never_published(cases, on_disk, start_rank):
    case = cases("multipart")
    limit = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (2**20, 2**20))
    rank = start_rank(case, on_disk, prepare=limit)
    assert rank.wait() == 1
    assert "the storage is full" in rank.said
    assert (on_disk.sizes("shards"), on_disk.staged_shards()) == ({}, [])
    assert "the storage is full" in on_disk.logs(".log")[0]


def test_a_file_in_the_outputs_path_is_refused(cases, tmp_path):
    (tmp_path / "file").touch()
    result = distcap("generate", cases("tokens").file, f"output={tmp_path}/file/out")
    assert result.returncode == 2
    assert "a file stands where a folder should be" in result.stderr
