"""distcap with its default settings, timed by the record that its rank leaves in the output."""

import itertools
import json
import statistics
import subprocess
import sys
import time
import uuid
from pathlib import Path

import distcap
from distcap.format.output.rank_record import read_rank_records
from distcap.job.overrides import overridden
from distcap.storage.opening import open_folder


def _timed(output, per_token):
    """From the first sequence read to the manifest, on the slowest rank."""
    records = read_rank_records(open_folder(str(output)))
    start_ups = [record.started + record.seconds["start_up"] for record in records]
    tokens, padding = sum(record.tokens for record in records), sum(record.padding for record in records)
    return {
        "amount": tokens * per_token,
        "seconds": max(sum(record.seconds.values()) - record.seconds["start_up"] for record in records),
        "start_up": max(start_ups) - min(record.started for record in records),
        "padding": padding / (tokens + padding),
    }


def capture(job, budget="data.max_tokens", bucket=None, per_token=1):
    """`per_token` turns tokens into the race's unit."""
    import distcap.model.capturer  # Part of start-up, which the first run would otherwise hide.
    import distcap.runtime.plan.planner

    def run(folder, amount):
        output = f"{bucket}/{uuid.uuid4().hex}" if bucket else folder / "out"
        distcap.run(overridden(job, [f"output={output}", f"{budget}={round(amount / per_token)}"]))
        result = _timed(output, per_token)
        open_folder(str(output)).remove_tree("shards")
        return result

    return run


def images(job):
    by_document = capture(job, "data.max_docs")
    return lambda folder, amount: by_document(folder, amount) | {"amount": amount}


def launched(job, ranks):
    def run(folder, amount):
        path = folder / "job.yaml"
        path.write_text(json.dumps(overridden(job, [f"output={folder}/out", f"data.max_tokens={amount}"])))
        launcher = [Path(sys.executable).with_name("torchrun"), "--standalone", f"--nproc-per-node={ranks}"]
        subprocess.run([*launcher, "-m", "distcap.generate", path], check=True)
        return _timed(folder / "out", 1)

    return run


def stream(job, **options):
    """From when the weights are loaded, as `capture` is timed. Channel 0 is given each row's sequence."""
    from distcap.live import filling, shuffle_buffer

    load, add = filling.load_engine, shuffle_buffer.ShuffleBuffer.add
    loaded, sequences = [], itertools.count()

    def timed_load(*arguments):
        engine = load(*arguments)
        loaded.append(time.perf_counter())
        return engine

    def numbered_add(buffer, members, which):
        next(iter(members.values()))[:, 0] = next(sequences)
        add(buffer, members, which)

    filling.load_engine, shuffle_buffer.ShuffleBuffer.add = timed_load, numbered_add

    def run(folder, amount):
        began = time.perf_counter()
        batches = distcap.stream(overridden(job, [f"data.max_tokens={amount}"]), **options)
        mixed = [len(batch[:, 0].unique()) for batch in batches]
        times = {"seconds": time.perf_counter() - loaded[-1], "start_up": loaded[-1] - began}
        return {"amount": amount, "mixed": statistics.mean(mixed)} | times

    return run
