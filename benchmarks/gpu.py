"""distcap on one GPU, beside a bare forward loop that stores nothing. The model has random weights."""

import torch
import transformers

from benchmarks.capture import PERCENT, batches, job
from benchmarks.race import Contender, judge, race
from benchmarks.texts import write_texts
from tests.support.jobs import save_tiny_model

LAYER, LENGTH = 15, 1024
# Llama 3 8B's blocks, up to one past the hook: neither contender runs the later ones.
SHAPE = {
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}


def gpu(folder, shape=SHAPE, device="cuda", tokens=2**20):
    if device == "cuda" and not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a CUDA device.")
    name = str(save_tiny_model(folder / "model"))  # For its tokenizer; the weights are replaced.
    config = transformers.LlamaConfig(
        **shape, num_hidden_layers=LAYER + 2, vocab_size=128_256, max_position_embeddings=8192
    )
    with torch.device(device):
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(name)
    torch.cuda.empty_cache()
    settings = job(write_texts(folder, 20_000), name, "bfloat16", f"resid_post.{LAYER}", length=LENGTH)
    ours = Contender("distcap", "ours:capture", job=settings)
    same = {"name": name, "block": f"model.layers.{LAYER}", "length": LENGTH, "device": device}
    bare = Contender("bare early-stop loop", "loops:bare_forward", choices=batches(4, 16, 32), **same)
    title = torch.cuda.get_device_name() if device == "cuda" else device
    race(f"Llama of 8B shape, resid_post.{LAYER}, bfloat16, on {title}", [ours, bare], tokens, tokens // 16)
    judge("of the bare loop", ours.rate / bare.rate, 0.95, PERCENT)
