"""Small inputs and jobs, and ways to look at an output that use none of distcap's own readers."""

import io
import json
import random
from pathlib import Path

import numpy as np

SENTENCE = "the a model reads each token and writes one row of numbers into its shard while ranks never wait"
WORDS = SENTENCE.split()


def make_texts(count, seed=0, longest=40):
    """Distinct documents of mixed length."""
    rng = random.Random(seed)
    return [
        f"Note {seed}-{i}: " + " ".join(rng.choices(WORDS, k=rng.randint(1, longest))) for i in range(count)
    ]


def write_jsonl(path, texts):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def save_tiny_model(folder):
    """A random three-block GPT-2 of width 32, with a byte-level tokenizer trained on the spot."""
    import tokenizers
    import torch
    import transformers

    trained = tokenizers.ByteLevelBPETokenizer()
    trained.train_from_iterator(
        make_texts(200), vocab_size=384, special_tokens=["<|end|>"], show_progress=False
    )
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(trained.to_str()),
        bos_token="<|end|>",
        eos_token="<|end|>",
    )
    config = transformers.GPT2Config(
        vocab_size=len(tokenizer),
        n_positions=128,
        n_embd=32,
        n_layer=3,
        n_head=2,
        bos_token_id=0,
        eos_token_id=0,
    )
    torch.manual_seed(0)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return Path(folder)


def shard_bytes(output):
    return {path.name: path.read_bytes() for path in sorted(Path(output, "shards").iterdir())}


def read_manifest(output):
    return json.loads(Path(output, "manifest.json").read_text())


def log_versions(output, **versions):
    """Makes the ranks' logs say that they ran with these."""
    for path in Path(output).glob("logs/*.json"):
        record = json.loads(path.read_text())
        path.write_text(json.dumps(record | {"versions": record["versions"] | versions}))


def read_samples(output, split="train"):
    """Every sample in order, through stock webdataset: `{"__key__", "json", "tokens.npy", ...}`."""
    import webdataset

    urls = [str(path) for path in sorted(Path(output, "shards").glob(f"{split}-*.tar"))]
    return [
        {name: np.load(io.BytesIO(raw)) for name, raw in sample.items() if name.endswith(".npy")}
        | {"__key__": sample["__key__"], "json": json.loads(sample["json"])}
        for sample in webdataset.WebDataset(urls, shardshuffle=False)
    ]
