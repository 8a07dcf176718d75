"""How close `run.take_over` comes to an even split of the work, when one of four ranks dies or lags."""

import json
import os
import sys
import tempfile
from functools import partial

import fsspec

import distcap
from benchmarks.race import judge
from benchmarks.texts import write_texts
from tests.support.cluster_fixtures import Place
from tests.support.jobs import save_tiny_model
from tests.support.minio import HOW_TO_GET, find_minio, running_minio
from tests.support.ranks import ForkedRank
from tests.support.sleeping import beginnings, sleep_over_each_shard

SHARDS, SECONDS, DIES_IN = 120, 0.4, 5


def dead_or_slow(folder):
    print(f"\nTaking over: 4 ranks, {SHARDS} shards in 4 lanes, a model that sleeps {SECONDS} s a shard")
    job = {
        "output": str(folder / "alone"),
        "model": {"name": str(save_tiny_model(folder / "model"))},
        "data": {"source": write_texts(folder, 2000), "lanes": 4, "max_tokens": SHARDS * 64},
        "tokens": {"length": 64},
        "capture": {"hooks": ["resid_post.0"]},
        "shards": {"size": 1},
        "run": {"device": "cpu", "threads": 1, "take_over": True},
    }
    distcap.run(job)
    (folder / "job.yaml").write_text(json.dumps(job))
    disk = fsspec.filesystem("file")
    expected = Place(job["output"], disk).files()
    for fault in ("killed", "slow"):
        _race(folder, "disk", Place(str(folder / fault), disk), fault, expected)
    if not find_minio():
        print(f"  On S3: skipped; it {HOW_TO_GET}")
        return
    with tempfile.TemporaryDirectory() as data, running_minio(data) as minio:
        os.environ.update(minio.environment)
        for fault in ("killed", "slow"):
            _race(folder, "MinIO", Place(f"{minio.new_bucket()}/out", minio.fs), fault, expected)


def _race(folder, storage, place, fault, expected):
    """Timed from the first shard's beginning to the manifest."""
    tallies = [folder / f"{storage}-{fault}-{number}" for number in range(4)]
    paces = [partial(sleep_over_each_shard, SECONDS, tally) for tally in tallies]
    shards = sum(path.startswith("shards/") for path in expected)
    if fault == "killed":
        paces[0] = partial(sleep_over_each_shard, SECONDS, tallies[0], DIES_IN)
        even = (shards - DIES_IN) * SECONDS / 3
    else:
        paces[0] = partial(sleep_over_each_shard, 4 * SECONDS, tallies[0])
        even = shards * SECONDS / 3.25
    arguments = [folder / "job.yaml", f"output={place.url}"]
    ranks = [
        ForkedRank(arguments, tally.with_suffix(".log"), {"RANK": str(number), "WORLD_SIZE": "4"}, pace)
        for number, (tally, pace) in enumerate(zip(tallies, paces, strict=True))
    ]
    for rank in ranks:
        rank.wait()
    if place.files() != expected:
        sys.exit("The output differs from a single rank's.\n" + "".join(rank.said for rank in ranks))
    began = [moment for tally in tallies for moment in beginnings(tally)]
    seconds = place.fs.modified(f"{place.root}/manifest.json").timestamp() - min(began)
    print(f"  {storage}, one rank {fault}: {seconds:.1f} s, where an even split takes {even:.1f} s")
    judge("of an even split's time", seconds / even, 1.25, at_most=True)
    judge("shards computed twice", len(began) / shards - 1, 0.1, "{:.1%}", at_most=True)
