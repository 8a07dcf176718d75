"""100,000 shards and 1,024 ranks. These count requests; benchmarks/scale.py takes the times."""

import json
import shutil
from collections import Counter

import pytest

from distcap.storage.local import LocalFolder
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


@pytest.mark.slow
def test_no_step_but_the_first_merge_reads_every_receipt(settings, tmp_path, reads):
    small, output = tmp_path / "small", tmp_path / "huge"
    (tmp_path / "job.yaml").write_text(json.dumps(settings(small, *ONE_SEQUENCE_A_SHARD)))

    def exit_code(*command):
        reads.clear()
        return commands.distcap(*command, tmp_path / "job.yaml", f"output={output}").returncode

    assert commands.distcap("generate", tmp_path / "job.yaml").returncode == 0
    lay_out_huge_job(small, output, LANES, SHARDS_A_LANE)
    # Lane 0 is the small job's own lane, so a rank can compute its shards.
    lost = "shards/train-00000-000001.tar"
    (output / lost).unlink()

    reads.clear()
    status = json.loads(commands.distcap("status", output, "--json").stdout)
    assert (status["shards"], status["missing"]) == (LANES * SHARDS_A_LANE - 1, [lost])
    assert reads["receipts"] == reads["shards"] == 0

    # A rank with nothing to write sums up its own lane, from each shard's receipt and statistics.
    assert exit_code("generate", "--task", f"699/{LANES}") == 0
    assert (reads["receipts"], reads["shards"]) == (2 * SHARDS_A_LANE, 0)
    assert not (output / lost).exists()

    assert exit_code("merge") == 1
    assert exit_code("generate", "--task", f"0/{LANES}") == 0
    assert (output / lost).read_bytes() == (small / lost).read_bytes()
    assert reads["receipts"] <= 2 * SHARDS_A_LANE + 2
    assert len(read_manifest(output)["shards"]) == LANES * SHARDS_A_LANE

    (output / "manifest.json").unlink()
    assert exit_code("merge") == 0
    assert reads["receipts"] == reads["shards"] == 0
    shutil.rmtree(output)
