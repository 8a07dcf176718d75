"""Real text of mixed length for the benchmarks: the demo source, shuffled and repeated as needed."""

import itertools
import json
import random

from distcap.data.sources.demo import demo_content
from tests.support.jobs import write_jsonl


def write_texts(folder, documents=6000, name="texts.jsonl"):
    texts = [json.loads(line)["text"] for line in demo_content().splitlines()]
    random.Random(name).shuffle(texts)
    return str(write_jsonl(folder / name, itertools.islice(itertools.cycle(texts), documents)))


def web_lengths(documents):
    """In tokens, roughly as in C4: a median of 250, and a quarter beyond 512."""
    draws = random.Random(0)
    return [max(8, round(draws.lognormvariate(5.5, 1.05))) for _ in range(documents)]


def write_web_texts(folder, tokenizer, documents):
    """The demo's words, cut anew into documents of those lengths."""
    texts = [json.loads(line)["text"] for line in demo_content().splitlines()]
    ids = itertools.cycle(itertools.chain(*tokenizer(texts, verbose=False)["input_ids"]))
    cut = (tokenizer.decode(list(itertools.islice(ids, length))) for length in web_lengths(documents))
    return str(write_jsonl(folder / "web.jsonl", cut))
