"""A job's peak memory: against the weights that it loads, and with one long document."""

import torch
import transformers

from benchmarks import scale
from benchmarks.capture import GPT2, SMOL, job
from benchmarks.race import judge
from benchmarks.texts import write_texts
from distcap.data.sources.demo import demo_content
from tests.support.jobs import write_jsonl


def loaded_bytes(name, blocks):
    """In float32, of the embeddings and the first blocks."""
    config = transformers.AutoConfig.from_pretrained(name, num_hidden_layers=blocks)
    with torch.device("meta"):
        return 4 * transformers.AutoModel.from_config(config).num_parameters()


def peak_memory(folder):
    source = write_texts(folder, 500)

    def peak(name, layer, output, **tokens):
        path = scale.saved(folder, job(source, name, "float32", f"resid_post.{layer}", length=128, **tokens))
        return scale.peak_memory("generate", path, f"output={folder / output}", "data.max_tokens=8192")

    # GPT-2's checkpoint is in float32, and SmolLM2's is converted from bfloat16.
    for name, layer in ((GPT2, 6), (SMOL, 14)):
        print(f"\nPeak memory: {name} resid_post.{layer}, float32", flush=True)
        config = transformers.GPT2Config(n_embd=8, n_layer=2, n_head=2)
        transformers.GPT2LMHeadModel(config).save_pretrained(folder / "tiny")
        tiny, real = (
            peak(str(folder / "tiny"), 0, f"tiny-{layer}", tokenizer=name),
            peak(name, layer, f"{layer}"),
        )
        weights = loaded_bytes(name, layer + 1)
        print(f"  {real / 1e6:,.0f} MB; a tiny model's {tiny / 1e6:,.0f} MB; weights {weights / 1e6:,.0f} MB")
        judge("beyond a tiny model's, against the weights", (real - tiny) / weights, 1.3, at_most=True)


def long_document(folder):
    """The emoji makes Python hold four bytes for every character."""
    words = "\N{HERB} " + demo_content().decode("ascii", "ignore").replace("\\", " ").replace('"', " ")

    def peak(size):
        source = write_jsonl(folder / f"{size}.jsonl", [(words * (size // len(words) + 1))[:size]])
        keys = f"tokens.tokenizer={GPT2}", "tokens.mode=truncate", "tokens.length=128"
        return scale.peak_memory("generate", f"output={folder / str(size)}", f"data.source={source}", *keys)

    print(f"\nPeak memory: one document of 63 MB, tokenised for {GPT2}", flush=True)
    short, long = peak(10_000), peak(63_000_000)
    print(f"  {long / 1e6:,.0f} MB; with one of 10 kB, {short / 1e6:,.0f} MB")
    judge("beyond the short one's, against 1 GB", (long - short) / 1e9, 1, at_most=True)
