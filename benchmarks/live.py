"""`capture` beside the passes that people write, and `stream` beside the disk and SAELens's live store."""

import json
import re
import statistics
import time
from functools import partial

import torch
import transformers

import distcap
from benchmarks.capture import PERCENT, job
from benchmarks.race import ROUNDS, Contender, judge, race
from benchmarks.texts import write_texts
from distcap.data.sources.demo import demo_content

NAME = "distilbert/distilgpt2"


def median_seconds(calls, rounds):
    """Of each, taking turns."""
    seconds = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            began = time.perf_counter()
            call()
            seconds[name].append(time.perf_counter() - began)
    for name, times in seconds.items():
        print(f"  {name:<28}{statistics.median(times):8.3f} s ({min(times):.3f} to {max(times):.3f})")
    return [statistics.median(times) for times in seconds.values()]


def notebook(folder):
    """At the last block, and with no head in the loop, so that stopping early gives distcap nothing."""
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME)
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME, pad_token="<|endoftext|>")
    text = " ".join(word for line in demo_content().splitlines() for word in json.loads(line)["text"].split())
    sentences = re.findall(r"(?<=\. )[A-Z][a-zA-Z ,]{15,200}\.", text)[:1000]
    assert len(sentences) == 1000

    def ours(texts):
        return distcap.capture(model, texts, "resid_post.5").arrays("resid_post.5")

    @torch.inference_mode()
    def loop(texts, batch):
        rows = []
        for first in range(0, len(texts), batch):
            inputs = tokenizer(texts[first : first + batch], padding=True, return_tensors="pt")
            hidden = model.transformer(**inputs, use_cache=False).last_hidden_state
            rows.append(hidden[inputs["attention_mask"].bool()])
        return torch.cat(rows)

    few = sentences[:8]
    print(f"\ncapture on a loaded distilgpt2: 8 sentences, {len(loop(few, 8))} tokens")
    median_seconds({"the first call": partial(ours, few)}, 1)
    call, plain = median_seconds({"capture": partial(ours, few), "a plain pass": partial(loop, few, 8)}, 9)
    judge("more than the plain pass", call - plain, 0.3, "{:.2f} s", at_most=True)
    print("The same on 1,000 sentences")
    loops = {f"a padded loop, batch {size}": partial(loop, sentences, size) for size in (8, 32)}
    call, *others = median_seconds({"capture": partial(ours, sentences)} | loops, ROUNDS)
    judge("against the faster loop", min(others) / call, 1)


def stream(folder):
    source = write_texts(folder)
    settings = job(source, NAME, "float32", "resid_post.2", length=128)
    ours = Contender("stream, buffer 80 MB", "ours:stream", job=settings, buffer="80MB", batch_size=1024)
    disk = Contender("distcap to disk", "ours:capture", job=settings)
    peer = Contender(
        "SAELens's live store, 184 sequences",
        "peers:saelens_live",
        peer=True,
        choices=[{"batch": 8, "via": via} for via in ("AutoModelForCausalLM", "TransformerBridge")],
        name=NAME,
        layer=2,
        source=source,
        length=128,
        sequences=184,
        batch_size=1024,
    )
    race("distilgpt2 resid_post.2, packed, length 128, float32", [ours, disk, peer], 32_768, 1024)
    judge("of the rate to disk", ours.rate / disk.rate, 0.95, PERCENT)
    judge("against SAELens", ours.rate / peer.rate, 1)
    judge("sequences in a batch, against SAELens", ours.median("mixed") / peer.median("mixed"), 1)
