"""How distcap behaves as jobs grow: the commands' delay, reading, resuming, time and memory."""

import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import psutil

import distcap
from benchmarks.capture import GPT2, job
from benchmarks.race import ROUNDS, judge
from benchmarks.texts import write_texts
from distcap.format.output.rank_record import read_rank_records
from distcap.job.overrides import overridden
from distcap.storage.opening import open_folder
from tests.support.huge_job import lay_out_huge_job
from tests.support.jobs import save_tiny_model

DISTCAP = Path(sys.executable).with_name("distcap")
SECONDS = "{:.2f} s"
REPORT_PEAK = """import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"""


def finished(*arguments):
    process = subprocess.run(list(map(str, arguments)), capture_output=True, text=True, check=False)
    if process.returncode:
        sys.exit(process.stderr)
    return process.stdout


def command(*arguments):
    """Its seconds."""
    began = time.perf_counter()
    finished(DISTCAP, *arguments)
    return time.perf_counter() - began


def peak_memory(*arguments):
    """In bytes. A child's peak starts at its parent's, so a small process stands between us and it."""
    return int(finished(sys.executable, "-c", REPORT_PEAK, DISTCAP, *arguments).split()[-1]) * 1024


def saved(folder, settings):
    path = folder / "job.yaml"
    path.write_text(json.dumps(settings | {"output": str(folder / "out")}))
    return path


def latest_seconds(output):
    return read_rank_records(open_folder(str(output)))[-1].seconds


def capture_seconds(output):
    return sum(seconds for activity, seconds in latest_seconds(output).items() if activity != "start_up")


def tiny_job(folder, source, **tokens):
    return job(source, str(save_tiny_model(folder / "model")), "float32", "resid_post.0", **tokens)


def commands(folder):
    print("\nThe commands' delay")
    command("generate", saved(folder, tiny_job(folder, write_texts(folder, 500))))
    for arguments in (["--help"], ["status", folder / "out"], ["stats", folder / "out"]):
        seconds = statistics.median(command(*arguments) for _ in range(5))
        judge(f"distcap {arguments[0]}", seconds, 1, SECONDS, at_most=True)


def huge_job(folder):
    print("\nA synthetic job of 100,352 shards in 1,024 lanes")
    lines = Path(write_texts(folder, 200)).read_bytes()  # First, since the job's source takes that name.
    settings = tiny_job(folder, write_texts(folder, 1), length=8, mode="truncate")
    command("generate", saved(folder, settings))
    huge = folder / "huge"
    lay_out_huge_job(folder / "out", huge, 1024, 98)
    for number in range(1024):
        (folder / f"big-{number:04d}.jsonl").write_bytes(lines)
    source = [
        f"data.source={folder}/big-*.jsonl",
        "data.lanes=1024",
        "shards.size=1",
        f"output={folder}/planned",
    ]
    steps = {
        "plan, 1,024 files": ["plan", folder / "job.yaml", *source],
        "status, no lane summarised": ["status", huge],
        "a rank whose share is done, which summarises its lane": [
            "generate",
            folder / "job.yaml",
            f"output={huge}",
            "--task",
            "700/1024",
        ],
        "merge, reading every receipt": ["merge", huge],
    }
    for name, arguments in steps.items():
        print(f"  {name:<58}{command(*arguments):>8.1f} s")
    (huge / "manifest.json").unlink()
    for name in ("status", "merge"):
        print(f"  {name + ', every lane summarised':<58}{command(name, huge):>8.1f} s")


def source_reads(folder):
    print("\nReading the source: 4 ranks, 4 lanes, 8 files, after `plan --write`")
    files = [Path(write_texts(folder, 15_000, f"part-{number}.jsonl")) for number in range(8)]
    path = saved(
        folder, {"data": {"source": list(map(str, files)), "lanes": 4}, "tokens": {"tokenizer": GPT2}}
    )
    settings = json.loads(path.read_text())
    distcap.run(overridden(settings, [f"output={folder}/warm", "data.max_docs=4"]))  # Imports read files too.
    command("plan", "--write", path)
    before = psutil.Process().io_counters().read_chars
    for rank in range(4):
        os.environ.update(RANK=str(rank), WORLD_SIZE="4")
        distcap.run(settings)
    del os.environ["RANK"], os.environ["WORLD_SIZE"]
    read = psutil.Process().io_counters().read_chars - before
    size = sum(file.stat().st_size for file in files)
    judge(
        "all bytes read, tokenizer and receipts included, over the source's", read / size, 1.2, at_most=True
    )


def resuming(folder):
    print("\nResuming GPT-2 resid_post.6, 100,000 tokens, 90% done")
    settings = overridden(
        job(write_texts(folder), GPT2, "float32", "resid_post.6", length=128),
        ["data.shuffle=true", "data.max_tokens=100k"],
    )
    path, output = saved(folder, settings), folder / "out"
    command("generate", path)
    whole, shards, shares = capture_seconds(output), sorted((output / "shards").iterdir()), []
    for _ in range(ROUNDS):
        for done in (
            *shards[round(0.9 * len(shards)) :],
            *output.glob("receipts/lanes/*"),
            output / "manifest.json",
        ):
            done.unlink()
        command("generate", path)
        shares.append(latest_seconds(output)["waiting_for_data"] / whole)
    judge("catching up, of the job's capture time", statistics.median(shares), 0.05, "{:.1%}", at_most=True)


def growth(folder):
    print("\nTen times the tokens: a tiny model, so that the pipeline is all there is")
    settings = overridden(
        tiny_job(folder, write_texts(folder, 150_000)), ["data.shuffle=true", "shards.size=16MB"]
    )
    path, figures = saved(folder, settings), []
    for tokens in (300_000, 3_000_000, 30_000_000):
        output = folder / str(tokens)
        memory = peak_memory("generate", path, f"output={output}", f"data.max_tokens={tokens}")
        figures.append((capture_seconds(output), memory))
        print(f"  {tokens:>12,} tokens {figures[-1][0]:>8.1f} s {memory / 1e6:>8,.0f} MB at the peak")
        if len(figures) > 1:
            judge_growth(figures[-2:])


def source_growth(folder):
    print("\nTen times the source: all is read and shuffled, and one document in a hundred is tokenised")
    lines = Path(write_texts(folder, 100_000)).read_text().splitlines()
    block = "".join(f'{{"part": {number % 100}, {line[1:]}\n' for number, line in enumerate(lines))
    figures = []
    for copies in (1, 10):
        source, output = folder / f"{copies}.jsonl", folder / str(copies)
        with source.open("w") as file:
            file.writelines([block] * copies)
        path = saved(
            folder, {"data": {"source": str(source), "where": {"part": 0}}, "tokens": {"tokenizer": GPT2}}
        )
        memory = peak_memory("generate", path, f"output={output}")
        figures.append((capture_seconds(output), memory))
        size = source.stat().st_size / 1e6
        print(f"  {size:>8,.0f} MB {figures[-1][0]:>8.1f} s {memory / 1e6:>8,.0f} MB at the peak")
    judge_growth(figures)


def judge_growth(figures):
    (short, small), (long, large) = figures
    judge("time", long / short, 11, at_most=True)
    judge("memory", large / small, 1.1, at_most=True)
