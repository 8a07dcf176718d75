"""`python -m benchmarks [NAME ...]` runs the named benchmarks, or all that need no GPU."""

import platform
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

import psutil
import torch

from benchmarks import (
    budgets,
    capture,
    counts,
    generation,
    gpu,
    images,
    layerwise,
    live,
    media,
    memory,
    reading,
    s3,
    scale,
    table,
    take_over,
)

ON_A_CPU = {
    "gpt2": capture.gpt2,
    "smollm": capture.smollm,
    "every-layer": capture.every_layer,
    "last-token": capture.last_token,
    "shared-prefix": capture.shared_prefix,
    "dinov2": images.dinov2,
    "decoding": media.decoding,
    "million-files": media.million_files,
    "all-layers": counts.all_layers,
    "peak-memory": memory.peak_memory,
    "layerwise": layerwise.speed,
    "layerwise-memory": layerwise.memory,
    "layerwise-moved": layerwise.weights_moved,
    "long-document": memory.long_document,
    "write-disk": capture.write_disk,
    "write-s3": capture.write_s3,
    "s3-connections": s3.connections,
    "tokenise": capture.tokenise,
    "two-ranks": capture.two_ranks,
    "take-over": take_over.dead_or_slow,
    "reading": lambda folder: reading.main(),
    "table": table.million_rows,
    "notebook": live.notebook,
    "stream": live.stream,
    "generation": generation.responses,
    "commands": scale.commands,
    "huge-job": scale.huge_job,
    "source-reads": scale.source_reads,
    "budget-planning": budgets.planning,
    "budget-reads": budgets.reads,
    "budget-shares": budgets.shares,
    "resuming": scale.resuming,
    "growth": scale.growth,
    "source-growth": scale.source_growth,
}
BENCHMARKS = ON_A_CPU | {
    "gpu-llama": gpu.llama,
    "gpu-c4": gpu.c4,
    "gpu-gemma": gpu.gemma,
    "gpu-layerwise": gpu.layerwise,
}


def cpu_name():
    """With its family and model, since a virtual machine may call every generation "AMD EPYC"."""
    path = Path("/proc/cpuinfo")
    lines = path.read_text().splitlines() if path.exists() else []
    facts = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}
    if "model name" not in facts:
        return platform.processor() or platform.machine()
    return f"{facts['model name']} (family {facts.get('cpu family')}, model {facts.get('model')})"


if __name__ == "__main__":
    names = sys.argv[1:] or list(ON_A_CPU)
    if unknown := set(names) - set(BENCHMARKS):
        sys.exit(f"No benchmark is called {unknown.pop()}. There are: {', '.join(BENCHMARKS)}.")
    libraries = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers"))
    print(
        f"{psutil.cpu_count()} cores of {cpu_name()}, {torch.backends.cpu.get_cpu_capability()}, {libraries}"
    )
    for name in names:
        with tempfile.TemporaryDirectory(prefix="distcap-bench-") as folder:
            BENCHMARKS[name](Path(folder))
