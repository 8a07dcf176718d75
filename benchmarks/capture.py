"""The capture races: distcap beside its peers, the loops that people write, and the hardware's limits."""

import os
import tempfile

import numpy as np
import torch

from benchmarks.race import Contender, judge, race
from benchmarks.texts import write_texts
from distcap.job.overrides import overridden
from distcap.model.loading.cpu import has_kernels, instruction_sets
from tests.support.minio import HOW_TO_GET, find_minio, running_minio

GPT2, SMOL = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"
# Each block's linear layers, as (inputs, outputs), with those that share an input joined.
GPT2_SHAPES = [(768, 2304), (768, 768), (768, 3072), (3072, 768)]
SMOL_SHAPES = [(576, 960), (576, 576), (576, 3072), (1536, 576)]
PERCENT = "{:.0%}"


def batches(*sizes):
    return [{"batch": size} for size in sizes]


def job(source, name, dtype, hooks, positions="all", **tokens):
    # Unshuffled, so that distcap takes the documents that the others take.
    return {
        "model": {"name": name, "dtype": dtype},
        "data": {"source": source, "shuffle": False},
        "tokens": tokens,
        "capture": {"hooks": hooks, "positions": positions},
    }


def tuned_and_plain(settings, target="ours:capture", name="distcap", **more):
    plain = overridden(settings, ["run.optimize=false"])
    return (
        Contender(name, target, job=settings, **more),
        Contender(f"{name}, run.optimize: false", target, job=plain, **more),
    )


def judge_tuning(ours, plain, lead=1):
    judge("against run.optimize: false", ours.rate / plain.rate, lead)


def limit(dtype, shapes, blocks):
    ways = ("oneDNN", "torch") if has_kernels(getattr(torch, dtype)) else ("torch",)
    return Contender(
        "matrix products",
        "limits:matrix_products",
        choices=[{"rows": rows, "by": by} for by in ways for rows in (512, 1024, 2048, 4096)],
        dtype=dtype,
        shapes=shapes,
        blocks=blocks,
    )


def can_race(dtype):
    """Emulated, bfloat16 takes many times as long, and is nobody's choice."""
    if not (possible := dtype == "float32" or "bf16" in instruction_sets()):
        print(f"\nThe same in {dtype}: skipped; this CPU has no instructions for it")
    return possible


def gpt2(folder):
    source = write_texts(folder)
    for dtype, share, lead, gain in (("float32", 0.85, 1.3, 1.05), ("bfloat16", 0.65, 1.5, 1)):
        if not can_race(dtype):
            continue
        same = {"dtype": dtype, "source": source, "length": 128}
        routes = [
            size | {"via": via}
            for via in ("AutoModelForCausalLM", "TransformerBridge")
            for size in batches(2, 8, 32)
        ]
        ours, plain = tuned_and_plain(job(source, GPT2, dtype, "resid_post.6", length=128))
        loop = Contender(
            "plain early-stop loop",
            "loops:early_stop",
            choices=batches(2, 8, 32),
            name=GPT2,
            block="transformer.h.6",
            **same,
        )
        peers = [
            Contender("SAELens", "peers:saelens", peer=True, choices=routes, layer=6, **same),
            Contender("nnsight", "peers:nnsight", peer=True, choices=batches(2, 8, 32), layer=6, **same),
        ]
        products = limit(dtype, GPT2_SHAPES, 7)
        title = f"GPT-2 resid_post.6, packed, length 128, {dtype}"
        race(title, [ours, plain, loop, *peers, products], 16_384, 4096)
        judge_tuning(ours, plain, gain)
        judge("against the plain loop", ours.rate / loop.rate, 1)
        judge("against the faster peer", ours.rate / max(peer.rate for peer in peers), lead)
        judge("of the limit", ours.rate / products.rate, share, PERCENT)


def smollm(folder):
    source = write_texts(folder)
    for dtype, share in (("float32", 0.75), ("bfloat16", 0.65)):
        if not can_race(dtype):
            continue
        ours, plain = tuned_and_plain(job(source, SMOL, dtype, "resid_post.14", length=512))
        products = limit(dtype, SMOL_SHAPES, 15)
        title = f"SmolLM2-135M resid_post.14, packed, length 512, {dtype}"
        race(title, [ours, plain, products], 16_384, 2048)
        judge_tuning(ours, plain)
        judge("of the limit", ours.rate / products.rate, share, PERCENT)


def every_layer(folder):
    source = write_texts(folder)
    settings = job(source, SMOL, "float32", ["mlp_in.*", "mlp_gate.*"], mode="truncate", length=512)
    ours, plain = tuned_and_plain(settings, budget="data.max_docs")
    script = Contender("the usual script", "loops:usual_script", name=SMOL, source=source, length=512)
    race("SmolLM2-135M, every mlp_in and mlp_gate, 40 documents, float32", [ours, plain, script], 40, 1)
    judge_tuning(ours, plain)
    # With narrower vectors, the matrix products alone rule out ten times.
    lead = 10 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 6
    judge("against the usual script", ours.rate / script.rate, lead)


def last_token(folder):
    source = write_texts(folder)
    settings = job(source, GPT2, "float32", "resid_post.6", "last", length=512, overflow="keep_start")
    ours, plain = tuned_and_plain(settings, budget="data.max_docs")
    loop = Contender(
        "padded loop",
        "loops:padded_last_token",
        choices=batches(1, 2, 8),
        name=GPT2,
        source=source,
        layer=6,
        length=512,
    )
    race("GPT-2 resid_post.6, last token of 96 documents, float32", [ours, plain, loop], 96, 16)
    judge_tuning(ours, plain)
    judge("against the padded loop", ours.rate / loop.rate, 3)
    judge("padding", ours.median("padding"), 0.05, "{:.1%}", at_most=True)


def shared_prefix(folder, documents=96):
    ids = np.random.default_rng(0).integers(100, 40_000, (documents, 250 + 15))
    ids[:, :250] = ids[0, :250]
    np.save(source := str(folder / "ids.npy"), ids)
    settings = job(source, SMOL, "float32", "resid_post.14", "last", length=512, bos=False)
    ours, plain = tuned_and_plain(settings, budget="data.max_docs")
    title = f"SmolLM2-135M resid_post.14, last token of {documents} documents that share 250 of 265, float32"
    race(title, [ours, plain], documents, 2)
    judge_tuning(ours, plain, 6)


def _write_path(source, dtype, **settings):
    width, length = 4096, 128
    row_bytes = width * (4 if dtype == "float32" else 2)
    free = job(source, None, dtype, [{"module": "table"}], tokenizer=GPT2, length=length)
    free["model"] |= {"loader": "benchmarks.contenders.limits:lookup", "kwargs": {"width": width}}
    ours, plain = tuned_and_plain(free, per_token=row_bytes / 1e6, **settings)
    return ours, plain, {"array_bytes": row_bytes * length, "file_bytes": 2**28}


def write_disk(folder):
    source = write_texts(folder)
    for dtype, share in (("float32", 0.7), ("bfloat16", 0.5)):
        ours, plain, sizes = _write_path(source, dtype)
        raw = [
            Contender("raw writes with fsync", "limits:raw_writes", choices=[{"cache": cache}], **sizes)
            for cache in ("kept", "released")
        ]
        race(f"The write path to disk, width 4,096, {dtype}", [ours, plain, *raw], 4295, 268, "MB")
        judge_tuning(ours, plain)
        judge("of raw writes", ours.rate / raw[0].rate, share, PERCENT)
        judge("of raw writes that release the cache", ours.rate / raw[1].rate, share, PERCENT)


def write_s3(folder):
    if not find_minio():
        print(f"\nThe write path to S3: skipped; it {HOW_TO_GET}")
        return
    with tempfile.TemporaryDirectory() as data, running_minio(data) as minio:
        os.environ.update(minio.environment)
        bucket = minio.new_bucket()
        ours, plain, sizes = _write_path(write_texts(folder), "float32", bucket=bucket)
        ways = [{"by": "pipe_file"}, {"by": "open"}]
        s3fs = Contender("s3fs", "limits:s3fs_writes", choices=ways, bucket=bucket, **sizes)
        race(
            "The write path to MinIO on loopback, width 4,096, float32", [ours, plain, s3fs], 2147, 537, "MB"
        )
    judge_tuning(ours, plain)
    judge("of s3fs", ours.rate / s3fs.rate, 0.85, PERCENT)


def tokenise(folder):
    source = write_texts(folder, documents=60_000)
    ours = Contender(
        "distcap",
        "ours:capture",
        job={"data": {"source": source}, "tokens": {"tokenizer": GPT2}},
        budget="data.max_docs",
    )
    call = Contender(
        "the tokenizer's batch call",
        "loops:batch_call",
        choices=batches(256, 1024, 8192),
        name=GPT2,
        source=source,
    )
    race("Tokenise only, GPT-2, 60,000 documents", [ours, call], 60_000, 8192)
    judge("of the batch call", ours.rate / call.rate, 0.8, PERCENT)


def two_ranks(folder):
    settings = job(write_texts(folder), GPT2, "float32", "resid_post.6", length=128) | {"run": {"threads": 1}}
    two, plain = tuned_and_plain(settings, "ours:launched", "2 of one thread", ranks=2)
    one = Contender("1 of one thread", "ours:launched", job=settings, ranks=1)
    race("Ranks: GPT-2 resid_post.6, float32", [two, plain, one], 16_384, 128)
    judge_tuning(two, plain)
    judge("two ranks against one", two.rate / one.rate, 1.8)
