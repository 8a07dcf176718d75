"""Serves timed runs of one contender, in a process and an environment of its own.

A run gets an empty folder, and returns how much it did, or a dict with `amount` and its own `seconds`.
"""

import importlib
import json
import os
import sys
import tempfile
import time
from pathlib import Path


def serve(target, settings):
    # Libraries print freely, so replies get standard output to themselves.
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    module, function = target.split(":")
    run = getattr(importlib.import_module(f"benchmarks.contenders.{module}"), function)(**settings)
    print("{}", file=replies)
    for request in sys.stdin:
        with tempfile.TemporaryDirectory(prefix="distcap-bench-") as folder:
            began = time.perf_counter()
            result = run(Path(folder), **json.loads(request))
            seconds = time.perf_counter() - began
        os.sync()  # So that the next contender does not pay for this one's writes.
        print(
            json.dumps(result if isinstance(result, dict) else {"amount": result, "seconds": seconds}),
            file=replies,
        )


if __name__ == "__main__":
    serve(sys.argv[1], json.loads(sys.argv[2]))
