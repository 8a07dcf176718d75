"""What the hardware can do: matrix products, and writes."""

import os
import time
import uuid

import numpy as np
import torch


def matrix_products(dtype, shapes, blocks):
    """Only the linear layers' products. One block's weights stand for all, so they stay in the cache."""
    weights = [torch.randn(outputs, inputs).to(getattr(torch, dtype)) for inputs, outputs in shapes]

    def kernel(name, weight, rows):
        if name == "torch":
            return lambda x: torch.nn.functional.linear(x, weight)
        packed = torch.ops.mkldnn._reorder_linear_weight(weight, rows)
        return lambda x: torch.ops.mkldnn._linear_pointwise(x, packed, None, "none", [], "")

    def run(folder, amount, rows, by):
        layers = [(kernel(by, w, rows), torch.randn(rows, w.shape[1]).to(w.dtype)) for w in weights]
        batches = max(1, amount // rows)
        began = time.perf_counter()
        for _ in range(batches * blocks):
            for product, x in layers:
                product(x)
        return {"amount": batches * rows, "seconds": time.perf_counter() - began}

    return run


def _arrays(array_bytes):
    """As many different ones as fill a batch, which is where distcap's come from too."""
    return [np.random.default_rng(seed).integers(0, 256, array_bytes, np.uint8) for seed in range(8)]


def raw_writes(array_bytes, file_bytes, unit_bytes=1e6):
    """It may release the page cache as it goes, like distcap, which is faster where fresh memory is slow."""
    arrays = _arrays(array_bytes)

    def run(folder, amount, cache):
        files = max(1, round(amount * unit_bytes / file_bytes))
        for number in range(files):
            with open(folder / f"{number}.bin", "wb", buffering=0) as file:
                for place in range(file_bytes // array_bytes):
                    file.write(arrays[place % len(arrays)])
                    if cache == "released" and place % 16 == 0:
                        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
                os.fsync(file.fileno())
                if cache == "released":
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return sum(path.stat().st_size for path in folder.iterdir()) / unit_bytes

    return run


def s3fs_writes(bucket, array_bytes, file_bytes):
    import s3fs

    fs, arrays = s3fs.S3FileSystem(), _arrays(array_bytes)
    whole = b"".join(arrays[place % len(arrays)] for place in range(file_bytes // array_bytes))

    def run(folder, amount, by):
        paths = [f"{bucket}/{uuid.uuid4().hex}" for _ in range(max(1, round(amount * 1e6 / file_bytes)))]
        began = time.perf_counter()
        for path in paths:
            if by == "pipe_file":
                fs.pipe_file(path, whole)
                continue
            with fs.open(path, "wb") as file:
                for place in range(file_bytes // array_bytes):
                    file.write(arrays[place % len(arrays)].data)
        seconds = time.perf_counter() - began
        for path in paths:
            fs.rm_file(path)
        return {"amount": len(paths) * len(whole) / 1e6, "seconds": seconds}

    return run


class Lookup(torch.nn.Module):
    """A model that costs almost nothing: each row is copied from a small table."""

    def __init__(self, width):
        super().__init__()
        self.table = torch.nn.Embedding(64, width)

    def forward(self, ids):
        return self.table(ids % 64)


def lookup(width):
    torch.manual_seed(0)
    return Lookup(width)
