"""Shuffled reading: warm beside SAELens, and cold and from S3 beside a plain sequential read.

Run `python -m benchmarks.reading` in the repository's root, with DISTCAP_PEERS_PYTHON naming the Python that
has SAELens. It needs 5 GB in the temporary folder.
"""

import contextlib
import itertools
import multiprocessing
import os
import statistics
import subprocess
import tempfile
import time
from functools import partial
from pathlib import Path

import psutil

import distcap
from benchmarks.race import judge
from tests.support.minio import HOW_TO_GET, find_minio, running_minio
from tests.support.outputs import noise, write_output

HOOK = "resid_post.6"
SEQUENCES, LENGTH, WIDTH, BATCH_SIZE = 4096, 128, 768, 4096
OUTPUT_BYTES = SEQUENCES * LENGTH * WIDTH * 4
TENTH = OUTPUT_BYTES // 10
READ_BYTES = 16 * 2**20
# Rows in its buffer, and sequences in each read. Below two batches, its buffer mixes nothing.
PEER_SETTINGS = [(8192, 32), (16_384, 32), (16_384, 64), (65_536, 256), (131_072, 512)]
WELL_MIXED = 1000


def medians(measures, repeats):
    """Interleaved, so that a busy moment falls on all alike."""
    rounds = [{name: measure() for name, measure in measures.items()} for _ in range(repeats)]
    return {name: statistics.median(taken[name] for taken in rounds) for name in measures}


def show(title, rates):
    print(f"\n{title}")
    for name, rate in rates.items():
        print(f"  {name:<52}{rate / 1e6:>8,.0f} MB/s")


def rate_of(sizes):
    start = time.perf_counter()
    return sum(sizes()) / (time.perf_counter() - start)


def shuffled(url, buffer, options=None):
    """A whole epoch, with opening the output and the first fill."""

    def sizes():
        acts = distcap.load(str(url), storage_options=options)
        return (batch.nbytes for batch in acts.batches(HOOK, BATCH_SIZE, buffer=buffer))

    return rate_of(sizes)


def shuffled_steadily(url, buffer):
    """The second epoch of many. As with SAELens, touching the buffer for the first time is not timed."""
    batches = distcap.load(str(url)).batches(HOOK, BATCH_SIZE, buffer=buffer, epochs=None)

    def sizes():
        return (batch.nbytes for batch in itertools.islice(batches, SEQUENCES * LENGTH // BATCH_SIZE))

    sum(sizes())
    return rate_of(sizes)


def on_disk(reader, url):
    return {
        f"distcap, shuffled, {TENTH / 1e6:.0f} MB buffer": partial(reader, url, TENTH),
        "distcap, shuffled, 2 GB buffer": partial(reader, url, "2GB"),
        "plain sequential read": partial(sequential, shards_of(url)),
    }


def shards_of(url):
    return sorted((url / "shards").iterdir())


def sequential(shards):
    def sizes():
        block = bytearray(READ_BYTES)
        for shard in shards:
            with open(shard, "rb", buffering=0) as file:
                yield from iter(partial(file.readinto, block), 0)

    return rate_of(sizes)


def evicted(shards, measure):
    for shard in shards:
        with open(shard, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return measure()


def mixing_and_memory(url):
    """In a new process, whose heap holds no freed memory that would hide the reader's."""
    acts, process = distcap.load(url), psutil.Process()
    before, peak, sequences = process.memory_info().rss, 0, []
    for _, rows in acts.batches(HOOK, BATCH_SIZE, buffer=TENTH, with_rows=True):
        sequences.append(len(set((rows.numpy() // LENGTH).tolist())))
        peak = max(peak, process.memory_info().rss - before)
    return min(sequences), peak


@contextlib.contextmanager
def peer_measures(folder, mixing):
    """SAELens at each setting. A measure also notes in `mixing` how many sequences a batch drew on."""
    if not (python := os.environ.get("DISTCAP_PEERS_PYTHON")):
        print("\nSAELens is left out: DISTCAP_PEERS_PYTHON is not set.")
        yield {}
        return
    shape = map(str, (SEQUENCES, LENGTH, WIDTH, BATCH_SIZE))
    command = [python, str(Path(__file__).with_name("reading_saelens.py")), str(folder), *shape]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as peer:
        if peer.stdout.readline() != "ready\n":
            raise SystemExit("SAELens did not start.")
        os.sync()

        def ask(name, setting):
            print(*setting, file=peer.stdin, flush=True)
            rate, mixing[name] = map(float, peer.stdout.readline().split())
            return rate

        named = {f"SAELens, {s[0]:,}-row buffer, {s[1]} sequences a read": s for s in PEER_SETTINGS}
        yield {name: partial(ask, name, setting) for name, setting in named.items()}


def compare_warm(ours, scratch):
    mixing = {}
    with peer_measures(scratch / "saelens", mixing) as peer:
        rates = medians(ours | peer, 3)
    show("Warm, median of 3", rates)
    if not peer:
        return
    print("\ndistcap with the small buffer, against each of these")
    ratios = {name: next(iter(rates.values())) / rates[name] for name in peer}
    for name, ratio in ratios.items():
        print(f"  {name:<52}{ratio:>8.1f} times; its batches draw on {mixing[name]:,.0f} sequences")
    judge("against SAELens at its fastest", min(ratios.values()), 8)
    judge("against SAELens at equal mixing", min(ratios[n] for n in peer if mixing[n] >= WELL_MIXED), 8)


def compare_on_s3(url, scratch):
    if not find_minio():
        print(f"\nS3 is left out: it {HOW_TO_GET}.")
        return
    (scratch / "minio").mkdir()
    with running_minio(scratch / "minio") as minio:
        remote, fs = f"{minio.new_bucket()}/run", minio.fs
        fs.put(str(url), remote, recursive=True)
        blocks = [
            (shard["name"], start, start + READ_BYTES)
            for shard in fs.ls(f"{remote}/shards", detail=True)
            for start in range(0, shard["size"], READ_BYTES)
        ]
        measures = {
            "distcap, shuffled, 2 GB buffer": partial(shuffled, remote, "2GB", minio.options),
            "plain sequential read": partial(
                rate_of, lambda: (len(fs.cat_file(p, start=a, end=b)) for p, a, b in blocks)
            ),
        }
        rates = medians(measures, 3)
        show("S3 (MinIO on loopback, sharing these cores), median of 3", rates)
        ours, plain = rates.values()
        judge("shuffled against sequential, from S3", ours / plain, 0.5, "{:.0%}")


def main():
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    with tempfile.TemporaryDirectory(prefix="distcap-bench-") as name:
        scratch = Path(name)
        url, rows = scratch / "run", noise(HOOK, 0, LENGTH, WIDTH)
        write_output(url, [LENGTH] * SEQUENCES, {HOOK: WIDTH}, per_shard=256, values=lambda *_: rows)
        shards = shards_of(url)
        print(
            f"{SEQUENCES:,} sequences of {LENGTH} float32 rows of width {WIDTH}: {OUTPUT_BYTES / 1e9:.1f} GB "
            f"in {len(shards)} shards. Batches of {BATCH_SIZE:,} rows, on {os.cpu_count()} cores."
        )
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            least, peak = pool.apply(mixing_and_memory, [str(url)])
        print(f"\nWith a buffer of {TENTH / 1e6:.0f} MB, a tenth of the output")
        judge("fewest sequences in a batch", least, WELL_MIXED, "{:,}")
        judge("peak memory added", peak / 1e6, TENTH / 1e6, "{:.0f} MB", at_most=True)
        compare_warm(on_disk(shuffled_steadily, url), scratch)
        if hasattr(os, "posix_fadvise"):
            cold = {
                name: partial(evicted, shards, measure) for name, measure in on_disk(shuffled, url).items()
            }
            show("Cold (dropped from the page cache), median of 3", medians(cold, 3))
        compare_on_s3(url, scratch)


if __name__ == "__main__":
    main()
