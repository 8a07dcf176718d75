"""A layer at a time, beside the resident model and accelerate's disk offload, on a random Llama."""

import statistics
from contextlib import contextmanager
from unittest import mock

import transformers
from accelerate.utils import OffloadedWeightsLoader

import distcap
from benchmarks import scale
from benchmarks.capture import PERCENT, job
from benchmarks.contenders import ours
from benchmarks.race import ROUNDS, judge
from benchmarks.texts import write_texts
from distcap.model.capturer import Capturer
from distcap.model.layerwise.checkpoint import BlockReader
from tests.support.jobs import save_tiny_model

BLOCKS, WIDTH, NARROW = 24, 1024, 16
TOKENS, BATCH_TOKENS = 4096, 1024
"""So short a sweep hides less of each block's load than a full one. The batch is the wide model's default."""


def _jobs(folder, width):
    """For each way of running it, and the bytes of its weights."""
    name = str(save_tiny_model(folder / f"model-{width}"))  # For its tokenizer; the weights are replaced.
    sizes = {"hidden_size": width, "intermediate_size": width * 29 // 8, "num_hidden_layers": BLOCKS}
    config = transformers.LlamaConfig(vocab_size=384, num_attention_heads=max(1, width // 64), **sizes)
    model = transformers.LlamaForCausalLM(config)
    model.save_pretrained(name)
    weights = 4 * model.model.num_parameters()
    # Offloading keeps as many blocks in memory as a sweep may.
    offload = {"layerwise": False, "device_map": "auto", "max_memory": {"cpu": weights * 7 // (2 * BLOCKS)}}
    ways = {"resident": {}, "a layer at a time": {"layerwise": True}, "accelerate's disk offload": offload}
    settings = job(write_texts(folder), name, "float32", f"resid_post.{BLOCKS - 1}", length=128)
    common = {"device": "cpu", "batch_tokens": BATCH_TOKENS}
    return {way: settings | {"run": common | run} for way, run in ways.items()}, weights


def speed(folder):
    """In this process, with no warm-up but the trial pass: start-up takes nearly as long as a run."""
    jobs, weights = _jobs(folder, WIDTH)
    print(f"\n{BLOCKS} blocks, {weights / 1e9:.1f} GB in float32, one sweep of {TOKENS:,} tokens", flush=True)
    rates = {way: [] for way in jobs}
    for number, way in enumerate(list(jobs) * ROUNDS):
        result = ours.capture(jobs[way])(folder / f"run-{number}", TOKENS)
        rates[way].append(result["amount"] / result["seconds"])
        print(f"  {way:<30}{rates[way][-1]:>8,.0f} tokens/s, start-up {result['start_up']:.1f} s", flush=True)
    resident, layerwise, _ = map(statistics.median, rates.values())
    judge("of the resident model's speed", layerwise / resident, 0.85, PERCENT)


def memory(folder):
    def peak(width):
        jobs, weights = _jobs(folder, width)
        overrides = f"output={folder}/out-{width}", f"data.max_tokens={TOKENS}"
        return scale.peak_memory(
            "generate", scale.saved(folder, jobs["a layer at a time"]), *overrides
        ), weights

    print(f"\nPeak memory a layer at a time, in one sweep of {TOKENS:,} tokens", flush=True)
    (tiny, _), (real, weights) = peak(NARROW), peak(WIDTH)
    print(f"  {real / 1e6:,.0f} MB; a tiny model's {tiny / 1e6:,.0f} MB; weights {weights / 1e6:,.0f} MB")
    judge("beyond a tiny model's, against the weights", (real - tiny) / weights, 0.45, PERCENT, at_most=True)


@contextmanager
def _counting():
    """Gives the bytes of each fetch of weights, and of those that were for the trial pass."""
    fetches, in_trial = [], []
    offloaded, streamed, trial = OffloadedWeightsLoader.__getitem__, BlockReader.read, Capturer.trial

    def fetch_tensor(*arguments):
        fetches.append((tensor := offloaded(*arguments)).nbytes)
        return tensor

    def fetch_block(*arguments):
        block = streamed(*arguments)
        fetches.extend(tensor.nbytes for tensor in block.values())
        return block

    def counted_trial(*arguments):
        trial(*arguments)
        in_trial.extend(fetches)

    with (
        mock.patch.object(OffloadedWeightsLoader, "__getitem__", fetch_tensor),
        mock.patch.object(BlockReader, "read", fetch_block),
        mock.patch.object(Capturer, "trial", counted_trial),
    ):
        yield fetches, in_trial


def weights_moved(folder, tokens=250_000):
    print(f"\nWeights moved for {tokens:,} tokens: counted on a model as deep, but only {NARROW} wide")
    jobs, weights = _jobs(folder, NARROW)
    moved = []
    for way in list(jobs)[1:]:
        data = jobs[way]["data"] | {"max_tokens": tokens}
        with _counting() as (fetches, in_trial):
            distcap.run(jobs[way] | {"output": str(folder / f"out-{len(moved)}"), "data": data})
        moved.append(sum(fetches))
        print(f"  {way}: {sum(fetches) / weights:.1f} times over, {sum(in_trial) / weights:.1f} in the trial")
    judge("of offloading's, with the trial", moved[0] / moved[1], 1 / 16, "{:.2%}", at_most=True)
