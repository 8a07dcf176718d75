"""What a budget costs: planning a sampled source, reading a huge one, and tokenising on several shares."""

import csv
import gzip
import json
import os
import time
from collections import Counter
from pathlib import Path
from unittest.mock import patch

import distcap
from benchmarks.capture import GPT2
from benchmarks.race import judge
from benchmarks.scale import command, peak_memory, saved
from benchmarks.texts import write_texts
from distcap.data.sources.files import RangeFile
from distcap.data.stream.tokens.tokenizer import Tokenizer
from distcap.job.overrides import overridden
from tests.support.jobs import read_manifest

_FIRST_RELEASE_MB = 25.6  # What it read for the job of `reads`. With validation, it read twice that.
_READ_JOBS = {
    "alone": "tokens.mode=pack",
    "validated": "data.validation_tokens=100k",
    "truncated": "tokens.mode=truncate",
}


def tokenising(source, output, **data):
    return {"output": str(output), "data": {"source": str(source)} | data, "tokens": {"tokenizer": GPT2}}


def planning(folder):
    print("\nA million tokens, sampled uniformly from a local JSONL file of 1 GB")
    block = Path(write_texts(folder, 20_000)).read_bytes()
    with open(folder / "large.jsonl", "wb") as file:
        file.writelines([block] * (10**9 // len(block)))
    path = saved(folder, tokenising(folder / "large.jsonl", "", max_tokens="1M", validation_tokens="100k"))
    began, memory = time.perf_counter(), peak_memory("plan", path)
    judge("planning", time.perf_counter() - began, 60, "{:.1f} s", at_most=True)
    judge("its peak memory", memory / 1e6, 1000, "{:,.0f} MB", at_most=True)
    began, memory = time.perf_counter(), peak_memory("generate", path)
    print(f"  the whole job: {time.perf_counter() - began:.1f} s, {memory / 1e6:,.0f} MB at the peak")


def reads(folder):
    print("\nA million tokens of 1,024 gzip files with 20 MB of text each, planning included")
    block = Path(write_texts(folder, 20_000)).read_bytes()
    (folder / "first").write_bytes(gzip.compress(block * -(-20 * 10**6 // len(block)), 1))
    for number in range(1024):
        os.link(folder / "first", folder / f"{number}.jsonl.gz")
    counts, read = Counter(), RangeFile.read

    def counting(file, start, end):
        counts[name] += len(raw := read(file, start, end))
        return raw

    job = tokenising(folder / "*.jsonl.gz", "", max_tokens="1M")
    with patch.object(RangeFile, "read", counting):
        for name, key in _READ_JOBS.items():
            distcap.run(overridden(job, [f"output={folder / name}", key]))
    judge("read", counts["alone"] / 1e6, _FIRST_RELEASE_MB, "{:.1f} MB", at_most=True)
    judge("in truncate mode", counts["truncated"] / 1e6, _FIRST_RELEASE_MB, "{:.1f} MB", at_most=True)
    judge("with a validation split of a tenth", counts["validated"] / counts["alone"], 1.1, at_most=True)
    command("plan", "--write", saved(folder, job), "data.max_tokens=4B")
    lanes = json.loads((folder / "out/job.json").read_text())["data"]["lanes"]
    judge("lanes of 4B tokens", sum(lane["budgets"]["train"] > 0 for lane in lanes), 1024, "{:,}")


def shares(folder):
    for mode in ("pack", "chunk"):
        (folder / mode).mkdir()
        _shares_in(folder / mode, mode)


def _shares_in(folder, mode):
    print(f"\nTwo million tokens of one CSV of over 64 MB in {mode} mode, on 8 shares, after `plan --write`")
    texts = [json.loads(line)["text"] for line in Path(write_texts(folder, 20_000)).read_text().splitlines()]
    with open(folder / "one.csv", "w", newline="") as file:
        csv.writer(file).writerows(
            [text] for text in ["text", *texts * (7 * 10**7 // sum(map(len, texts)) + 1)]
        )
    job = tokenising(folder / "one.csv", folder / "out", max_tokens="2M")
    job["tokens"]["mode"] = mode
    command("plan", "--write", saved(folder, job))
    sizes, encode = [], Tokenizer.encode

    def counting(tokenizer, texts):
        sizes.extend(len(text.encode()) for text in texts)
        return encode(tokenizer, texts)

    for rank in range(8):
        with (
            patch.dict(os.environ, RANK=str(rank), WORLD_SIZE="8"),
            patch.object(Tokenizer, "encode", counting),
        ):
            distcap.run(job)
    stored = read_manifest(folder / "out")["totals"]["train"]["source_bytes"]
    judge("text tokenised, over the text stored", sum(sizes) / stored, 1.5, at_most=True)
