"""A chat model's output as the trainers of draft models need it, and its samples from a plain pass."""

import json
from pathlib import Path
from typing import NamedTuple

import pytest

import distcap
from tests.support.jobs import make_texts

BLOCKS = 10
LENGTH = 48
CONFIG = Path(__file__).parents[2] / "configs/eagle3.yaml"
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}assistant\n{% endif %}"
)


class Plain(NamedTuple):
    ids: list
    mask: list
    states: tuple
    """transformers' `hidden_states`: each block's input, and then the head's."""
    last_block: object
    logits: object


class ForDrafts(NamedTuple):
    output: Path
    model: Path
    samples: list
    """Those that have a response. The output's third sample is cut before its own."""
    job: list


@pytest.fixture(scope="session")
def for_drafts(tiny_model, tmp_path_factory):
    import torch
    import transformers

    folder = tmp_path_factory.mktemp("drafts")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_model)
    tokenizer.chat_template = TEMPLATE
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "initializer_range": 0.2}
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=len(tokenizer), num_hidden_layers=BLOCKS, **sizes)
    ).eval()
    model.model.norm.weight.data += torch.randn(16)
    # In several files, since SpecForge finds the head through their index.
    model.save_pretrained(folder / "model", max_shard_size="50kB")
    tokenizer.save_pretrained(folder / "model")

    pairs = list(zip(make_texts(5, 1, longest=5), make_texts(5, 2, longest=5), strict=True))
    lines = [
        json.dumps({"messages": [{"role": "user", "content": asked}, {"role": "assistant", "content": said}]})
        for asked, said in [*pairs[:2], ("the model " * LENGTH, "waits"), *pairs[2:]]
    ]
    (folder / "chats.jsonl").write_text("\n".join(lines))
    job = [
        f"model.name={folder / 'model'}",
        f"data.source={folder / 'chats.jsonl'}",
        "data.shuffle=false",
        f"tokens.length={LENGTH}",
        "capture.hooks=['resid_post.1,4,-4', resid_post.-1, final_norm]",
    ]
    distcap.run(distcap.Job.from_file(CONFIG, [*job, f"output={folder / 'run'}"]))
    return ForDrafts(folder / "run", folder / "model", [_plain(model, tokenizer, *p) for p in pairs], job)


def _plain(model, tokenizer, asked, said):
    import torch

    prompt, response = tokenizer([f"user\n{asked}<|end|>assistant\n", f"{said}<|end|>"])["input_ids"]
    before_norm = []
    with torch.no_grad(), model.model.norm.register_forward_pre_hook(lambda _, x: before_norm.extend(x)):
        found = model(torch.tensor([prompt + response]), output_hidden_states=True)
    mask = [0] * len(prompt) + [1] * len(response)
    states = tuple(state[0] for state in found.hidden_states)
    return Plain(prompt + response, mask, states, before_norm[0][0], found.logits[0])


def assert_close_in_bfloat16(found, expected):
    import torch

    torch.testing.assert_close(torch.as_tensor(found).float(), expected, rtol=2**-8, atol=1e-4)
