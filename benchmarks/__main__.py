"""`python -m benchmarks [NAME ...]` runs the named benchmarks, or all that need no GPU."""

import platform
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

import psutil

from benchmarks import capture, reading, s3, scale
from benchmarks.gpu import gpu

ON_A_CPU = {
    "gpt2": capture.gpt2,
    "smollm": capture.smollm,
    "every-layer": capture.every_layer,
    "last-token": capture.last_token,
    "write-disk": capture.write_disk,
    "write-s3": capture.write_s3,
    "s3-connections": s3.connections,
    "tokenise": capture.tokenise,
    "two-ranks": capture.two_ranks,
    "reading": lambda folder: reading.main(),
    "commands": scale.commands,
    "huge-job": scale.huge_job,
    "source-reads": scale.source_reads,
    "resuming": scale.resuming,
    "growth": scale.growth,
    "source-growth": scale.source_growth,
}
BENCHMARKS = ON_A_CPU | {"gpu": gpu}

if __name__ == "__main__":
    names = sys.argv[1:] or list(ON_A_CPU)
    if unknown := set(names) - set(BENCHMARKS):
        sys.exit(f"No benchmark is called {unknown.pop()}. There are: {', '.join(BENCHMARKS)}.")
    libraries = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers"))
    print(f"{psutil.cpu_count()} cores, {platform.machine()}, {libraries}")
    for name in names:
        with tempfile.TemporaryDirectory(prefix="distcap-bench-") as folder:
            BENCHMARKS[name](Path(folder))
