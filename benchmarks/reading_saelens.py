"""Times SAELens's shuffled reading of its own cache. benchmarks/reading.py runs it in the peers' environment.

Arguments: FOLDER SEQUENCES LENGTH WIDTH BATCH_SIZE. Each input line is `BUFFER_ROWS SEQUENCES_A_READ`, and is
answered by a line with the bytes a second and the number of sequences in a batch.
"""

import sys
import time
import warnings

import datasets
import numpy as np
import torch
from sae_lens import ActivationsStore

HOOK = "blocks.6.hook_resid_post"
SEQUENCES_A_PART = 256
SECONDS = 1.0


def write_cache(folder, sequences, length, width):
    """As its cache runner does: a dataset for each buffer, joined on disk."""
    features = datasets.Features(
        {
            HOOK: datasets.Array2D((length, width), "float32"),
            "token_ids": datasets.List(datasets.Value("int32"), length),
        }
    )
    rng = np.random.default_rng(0)
    rows = rng.standard_normal((SEQUENCES_A_PART, length, width), np.float32)
    tokens = rng.integers(50_000, size=(SEQUENCES_A_PART, length), dtype=np.int32)
    parts = []
    for first in range(0, sequences, SEQUENCES_A_PART):
        rows[:, :, 0] = np.arange(first, first + SEQUENCES_A_PART)[:, None]
        parts.append(datasets.Dataset.from_dict({HOOK: rows.copy(), "token_ids": tokens}, features))
    datasets.concatenate_datasets(parts).save_to_disk(folder)


def open_store(folder, length, width, batch_size, buffer_rows, sequences_a_read):
    return ActivationsStore(
        model=None,
        dataset=None,
        streaming=False,
        hook_name=HOOK,
        hook_head_index=None,
        context_size=length,
        d_in=width,
        n_sequences_in_buffer=buffer_rows // length,
        total_training_tokens=10**9,
        store_batch_size_prompts=sequences_a_read,
        train_batch_size_tokens=batch_size,
        prepend_bos=False,
        normalize_activations="none",
        device=torch.device("cpu"),
        dtype="float32",
        cached_activations_path=folder,
    )


def measure(store, batches_a_refill):
    """Over whole refills of its buffer, after the first, which is the slowest."""

    def refill():
        return sum(next(store).nbytes for _ in range(batches_a_refill))

    refill()
    moved, start = 0, time.perf_counter()
    while time.perf_counter() - start < SECONDS:
        moved += refill()
    return moved / (time.perf_counter() - start), len(next(store)[:, 0].unique())


def main():
    folder, (sequences, length, width, batch_size) = sys.argv[1], map(int, sys.argv[2:])
    warnings.simplefilter("ignore")
    datasets.disable_progress_bars()
    write_cache(folder, sequences, length, width)
    print("ready", flush=True)
    for line in sys.stdin:
        buffer_rows, sequences_a_read = map(int, line.split())
        store = open_store(folder, length, width, batch_size, buffer_rows, sequences_a_read)
        print(*measure(store, buffer_rows // 2 // batch_size), flush=True)


if __name__ == "__main__":
    main()
