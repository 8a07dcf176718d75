"""100,000 shards and 1,024 ranks. These count requests; benchmarks/scale.py takes the times."""

import json
import shutil
from collections import Counter

import pytest
from distcap.format.plan.job_plan import read_plan
from distcap.storage.local import LocalFolder
from distcap.storage.opening import open_folder

import distcap
from distcap.job.schema import parse_job
from distcap.runtime.feed import Feed
from distcap.runtime.identity import Identity
from tests.support import commands
from tests.support.huge_job import lay_out_huge_job
from tests.support.jobs import read_manifest

LANES, SHARDS_A_LANE = 1024, 98
ONE_SEQUENCE_A_SHARD = [
    "shards.size=1",
    "capture.hooks=resid_post.0",
    "capture.positions=last",
    "data.max_docs=98",
    "tokens.mode=truncate",
]


@pytest.fixture
def reads(monkeypatch):
    counts, read = Counter(), LocalFolder.read

    def counting(self, path, *span):
        counts[
            "receipts"
            if path.startswith("receipts/train")
            else path.partition("/")[0].replace("receipts", "lanes")
        ] += 1
        return read(self, path, *span)

    monkeypatch.setattr(LocalFolder, "read", counting)
    return counts


def test_no_step_but_the_first_merge_reads_every_receipt(settings, tmp_path, reads):
    job, output = settings(tmp_path / "small", *ONE_SEQUENCE_A_SHARD), tmp_path / "huge"
    distcap.run(job)
    lay_out_huge_job(tmp_path / "small", output, LANES, SHARDS_A_LANE)
    lost = output / "shards/train-00700-000001.tar"
    lost.rename(tmp_path / "lost.tar")

    reads.clear()
    status = json.loads(commands.distcap("status", output, "--json").stdout)
    assert (status["shards"], status["missing"]) == (LANES * SHARDS_A_LANE - 1, [f"shards/{lost.name}"])
    assert reads["receipts"] == reads["shards"] == 0

    folder = open_folder(str(output))
    plan = read_plan(folder)
    for share, expected in ((699, []), (700, ["train-00700-000001"])):
        reads.clear()
        # Every lane here repeats lane 0, so it has to be read as that one.
        feed = Feed(parse_job(job), folder, plan, Identity(share, LANES))
        open_lane = feed._source.open
        feed._source.open = lambda split, lane, cursor, open_lane=open_lane: open_lane(split, 0, cursor)
        assert [str(work.shard) for work in feed.shards(lambda: None)] == expected
        assert reads.total() <= 2

    assert commands.distcap("merge", output).returncode == 1
    (tmp_path / "lost.tar").rename(lost)
    reads.clear()
    assert commands.distcap("merge", output).returncode == 0
    assert (reads["receipts"], reads["shards"]) == (2 * SHARDS_A_LANE, 0)
    assert len(read_manifest(output)["shards"]) == LANES * SHARDS_A_LANE
    shutil.rmtree(output)
