"""The capture races: distcap beside its peers, the loops that people write, and the hardware's limits."""

import os
import tempfile

from benchmarks.race import Contender, judge, race
from benchmarks.texts import write_texts
from tests.support.minio import HOW_TO_GET, find_minio, running_minio

GPT2, SMOL = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"
# Each block's linear layers, as (inputs, outputs), with those that share an input joined.
GPT2_SHAPES = [(768, 2304), (768, 768), (768, 3072), (3072, 768)]
SMOL_SHAPES = [(576, 960), (576, 576), (576, 3072), (1536, 576)]
SHARE_OF_LIMIT = {"float32": 0.75, "bfloat16": 0.65}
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


def limit(dtype, shapes, blocks):
    choices = [{"rows": rows, "by": by} for by in ("oneDNN", "torch") for rows in (512, 1024, 2048, 4096)]
    return Contender(
        "matrix products",
        "limits:matrix_products",
        choices=choices,
        dtype=dtype,
        shapes=shapes,
        blocks=blocks,
    )


def gpt2(folder):
    source = write_texts(folder)
    for dtype, lead in (("float32", 2.0), ("bfloat16", 1.5)):
        same = {"dtype": dtype, "source": source, "length": 128}
        routes = [
            size | {"via": via}
            for via in ("AutoModelForCausalLM", "TransformerBridge")
            for size in batches(2, 8, 32)
        ]
        ours = Contender("distcap", "ours:capture", job=job(source, GPT2, dtype, "resid_post.6", length=128))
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
        race(f"GPT-2 resid_post.6, packed, length 128, {dtype}", [ours, loop, *peers, products], 24_576, 4096)
        judge("against the plain loop", ours.rate / loop.rate, 1)
        judge("against the faster peer", ours.rate / max(peer.rate for peer in peers), lead)
        judge("of the limit", ours.rate / products.rate, SHARE_OF_LIMIT[dtype], PERCENT)


def smollm(folder):
    source = write_texts(folder)
    for dtype, share in SHARE_OF_LIMIT.items():
        ours = Contender("distcap", "ours:capture", job=job(source, SMOL, dtype, "resid_post.14", length=512))
        products = limit(dtype, SMOL_SHAPES, 15)
        race(f"SmolLM2-135M resid_post.14, packed, length 512, {dtype}", [ours, products], 32_768, 4096)
        judge("of the limit", ours.rate / products.rate, share, PERCENT)


def every_layer(folder):
    source = write_texts(folder)
    settings = job(source, SMOL, "float32", ["mlp_in.*", "mlp_gate.*"], mode="truncate", length=512)
    ours = Contender("distcap", "ours:capture", job=settings, budget="data.max_docs")
    script = Contender("the usual script", "loops:usual_script", name=SMOL, source=source, length=512)
    race("SmolLM2-135M, every mlp_in and mlp_gate, 40 documents, float32", [ours, script], 40, 1)
    judge("against the usual script", ours.rate / script.rate, 10)


def last_token(folder):
    source = write_texts(folder)
    settings = job(source, GPT2, "float32", "resid_post.6", "last", length=512, overflow="keep_start")
    ours = Contender("distcap", "ours:capture", job=settings, budget="data.max_docs")
    loop = Contender(
        "padded loop",
        "loops:padded_last_token",
        choices=batches(1, 2, 8),
        name=GPT2,
        source=source,
        layer=6,
        length=512,
    )
    race("GPT-2 resid_post.6, last token of 96 documents, float32", [ours, loop], 96, 16)
    judge("against the padded loop", ours.rate / loop.rate, 3)
    judge("padding", ours.median("padding"), 0.05, "{:.1%}", at_most=True)


def _write_path(source, dtype, **settings):
    width, length = 4096, 128
    row_bytes = width * (4 if dtype == "float32" else 2)
    free = job(source, None, dtype, [{"module": "table"}], tokenizer=GPT2, length=length)
    free["model"] |= {"loader": "benchmarks.contenders.limits:lookup", "kwargs": {"width": width}}
    ours = Contender("distcap", "ours:capture", job=free, per_token=row_bytes / 1e6, **settings)
    return ours, {"array_bytes": row_bytes * length, "file_bytes": 2**28}


def write_disk(folder):
    source = write_texts(folder)
    for dtype, share in (("float32", 0.7), ("bfloat16", 0.5)):
        ours, sizes = _write_path(source, dtype)
        raw = [
            Contender("raw writes with fsync", "limits:raw_writes", choices=[{"cache": cache}], **sizes)
            for cache in ("kept", "released")
        ]
        race(f"The write path to disk, width 4,096, {dtype}", [ours, *raw], 4295, 268, "MB")
        judge("of raw writes", ours.rate / raw[0].rate, share, PERCENT)
        judge("of raw writes that release the cache", ours.rate / raw[1].rate, share, PERCENT)


def write_s3(folder):
    if not find_minio():
        print(f"\nThe write path to S3: skipped; it {HOW_TO_GET}")
        return
    with tempfile.TemporaryDirectory() as data, running_minio(data) as minio:
        os.environ.update(minio.environment)
        bucket = minio.new_bucket()
        ours, sizes = _write_path(write_texts(folder), "float32", bucket=bucket)
        ways = [{"by": "pipe_file"}, {"by": "open"}]
        plain = Contender("s3fs", "limits:s3fs_writes", choices=ways, bucket=bucket, **sizes)
        race("The write path to MinIO on loopback, width 4,096, float32", [ours, plain], 2147, 537, "MB")
    judge("of s3fs", ours.rate / plain.rate, 0.85, PERCENT)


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
    two, one = (
        Contender(f"{ranks} of one thread", "ours:launched", job=settings, ranks=ranks) for ranks in (2, 1)
    )
    race("Ranks: GPT-2 resid_post.6, float32", [two, one], 16_384, 128)
    judge("two ranks against one", two.rate / one.rate, 1.8)
