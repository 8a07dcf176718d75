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
