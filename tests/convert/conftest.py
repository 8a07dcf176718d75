import json

import pytest

import distcap
from tests.support.jobs import make_texts


@pytest.fixture(scope="session")
def packed(tiny_model, corpus, tmp_path_factory):
    """Sequences of 16 tokens in several shards, a shorter one at the end, and a validation split."""
    output = tmp_path_factory.mktemp("exports") / "packed"
    distcap.run(
        {
            "output": output,
            "model": {"name": tiny_model},
            "data": {"source": corpus, "validation_tokens": 64},
            "tokens": {"length": 16},
            "capture": {"hooks": ["resid_post.1", "mlp_in.0-1", "mlp_gate.0-1"]},
            "shards": {"size": "1MB"},
        }
    )
    return output


@pytest.fixture(scope="session")
def ragged(tiny_model, tmp_path_factory):
    """One sequence a document, in every kind of store, with a kept column that changes its type."""
    folder = tmp_path_factory.mktemp("exports")
    labels = [None] * 6 + [1, 2.5, "cat", ["a", 1], {"deep": True}, 0]
    lines = [json.dumps({"text": t, "label": label}) for t, label in zip(make_texts(12), labels, strict=True)]
    (folder / "labelled.jsonl").write_text("\n".join(lines))
    stores = {
        "resid_post.0": "bfloat16",
        "resid_post.1": "float16",
        "resid_post.2": "int8",
        "mlp_in.0": "float32",
        "mlp_gate.0": "sign",
        "logits": "topk:3",
    }
    distcap.run(
        {
            "output": folder / "ragged",
            "model": {"name": tiny_model},
            "data": {"source": folder / "labelled.jsonl", "keep": ["label"], "shuffle": False},
            "tokens": {"mode": "truncate", "bos": True},
            "capture": {
                "hooks": [{"site": s, "store": k} for s, k in stores.items()],
                "positions": "content",
            },
        }
    )
    return folder / "ragged"


@pytest.fixture(scope="session")
def tokenised(tiny_model, corpus, tmp_path_factory):
    output = tmp_path_factory.mktemp("exports") / "tokenised"
    distcap.run(
        {"output": output, "data": {"source": corpus}, "tokens": {"tokenizer": tiny_model, "length": 32}}
    )
    return output
