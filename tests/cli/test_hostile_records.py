"""Records that were damaged, or made to do harm, get a message and never a traceback or a hang."""

import json
import shutil

import pytest

from distcap.job.overrides import set_key
from tests.support.commands import distcap

END = "receipts/lanes/train-00000.end.json"


@pytest.fixture
def output(reference, tmp_path):
    return shutil.copytree(reference, tmp_path / "out")


def edit(path, key, value):
    record = json.loads(path.read_text())
    set_key(record, key, value)
    path.write_text(json.dumps(record))


def unmerge(output):
    for path in (output / "manifest.json", *output.glob("receipts/lanes/*summary*")):
        path.unlink()


HOOK = {"module": "m", "side": "output", "width": 1, "store": "float32", "members": ["../../x.npy"]}
IN_BOTH = [("job.data", 5), ("job.data.source", 5), ("job.data.max_tokens", "x"), ("hooks", {"x": HOOK})]


@pytest.mark.parametrize(("key", "value"), IN_BOTH)
def test_a_hostile_manifest_is_refused(output, key, value):
    edit(output / "manifest.json", key, value)
    done = distcap("stats", output)
    assert (done.returncode, "manifest.json is damaged" in done.stderr) == (1, True)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *IN_BOTH,
        ("data.source.files", []),
        ("data.source.folders", []),
        ("trial", [{"tokens": "1 x", "positions": None, "docs": []}]),
    ],
)
def test_a_hostile_plan_is_refused(output, job_file, key, value):
    unmerge(output)
    edit(output / "job.json", key, value)
    for command in ("generate", "status", "merge", "verify"):
        done = distcap(command, job_file)
        assert (done.returncode, "job.json is damaged" in done.stderr) == (2, True)


def test_another_jobs_manifest_does_not_make_a_job_complete(output, job_file):
    edit(output / "manifest.json", "fingerprint", "0" * 32)
    for command in ("generate", "status", "merge"):
        done = distcap(command, job_file)
        assert (done.returncode, "written by another job" in done.stderr) == (1, True)


def test_a_plan_by_newer_rules_asks_for_an_upgrade(output, job_file):
    edit(output / "job.json", "algorithm", 3)
    done = distcap("generate", job_file)
    assert (done.returncode, "Upgrade distcap" in done.stderr) == (2, True)


def test_an_absurd_count_of_shards_is_answered_quickly(output):
    unmerge(output)
    edit(output / END, "shards", 2**61)
    done = distcap("merge", output)
    assert (done.returncode, "cannot be merged" in done.stderr) == (1, True)


@pytest.mark.parametrize(("key", "value"), [("tasks", 0), ("tasks", 2**61), ("outcome", [])])
def test_status_does_without_a_bad_log(output, key, value):
    unmerge(output)
    (output / END).unlink()
    edit(next(output.glob("logs/*.json")), key, value)
    done = distcap("status", output)
    assert (done.returncode, "is not complete" in done.stdout) == (0, True)
