"""The models, documents and vectors that the drawn jobs use. Every word is one token."""

import json
import random

import numpy as np
import tokenizers
import torch
import transformers
from PIL import Image

from tests.support.saes import random_weights, save_saelens

WIDTH = 32
SPECIAL = ["<s>", "<user>", "<assistant>", "<end>"]
BOS, USER, ASSISTANT, END = range(len(SPECIAL))
WORDS = [f"w{number:02}" for number in range(60)]
IDS = {token: number for number, token in enumerate([*SPECIAL, *WORDS])}
TEMPLATE = (
    "<s>{% for m in messages %}<{{ m.role }}>{{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
SAE_K = 6
_SIZE = {"hidden_size": WIDTH, "intermediate_size": 40, "num_hidden_layers": 3, "num_attention_heads": 4}


def save_inputs(folder):
    torch.manual_seed(0)
    _save_language_model(folder / "llama")
    config = transformers.ViTConfig(**_SIZE, image_size=12, patch_size=4, initializer_range=0.2)
    transformers.ViTModel(config).save_pretrained(folder / "vit")
    processor = {"image_processor_type": "ViTImageProcessor", "size": {"height": 12, "width": 12}}
    (folder / "vit/preprocessor_config.json").write_text(json.dumps(processor))
    save_saelens(folder / "sae", random_weights(WIDTH, 48), architecture="topk", k=SAE_K)
    np.save(folder / "direction.npy", np.random.default_rng(0).normal(size=WIDTH).astype(np.float32))
    rng = random.Random(0)
    for name, roles in {"text": (), "prompts": ("user",), "chats": ("user", "assistant")}.items():
        lines = [json.dumps(_record(rng, roles)) + "\n" for _ in range(150)]
        (folder / f"{name}.jsonl").write_text("".join(lines))
    for number in range(40):
        path = folder / f"photos/class{number % 3}/{number}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        shape = rng.randint(8, 20), rng.randint(8, 20), 3
        Image.fromarray(np.random.default_rng(number).integers(0, 256, shape, np.uint8)).save(path)
    return folder


def _save_language_model(folder):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(IDS, unk_token="<s>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    words.add_special_tokens(SPECIAL)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, bos_token="<s>", eos_token="<end>", chat_template=TEMPLATE
    ).save_pretrained(folder)
    config = transformers.LlamaConfig(
        **_SIZE,
        vocab_size=len(IDS),
        num_key_value_heads=2,
        max_position_embeddings=64,
        initializer_range=0.2,
        bos_token_id=BOS,
        eos_token_id=END,
    )
    transformers.LlamaForCausalLM(config).save_pretrained(folder)


def _record(rng, roles):
    """`word` stands once in it, in the first turn, between the characters `start` and `end`."""
    words, count = rng.sample(WORDS, 16), rng.randint(3, 9)
    turns = " ".join(words[:count]), " ".join(words[count : count + rng.randint(1, 7)])
    word = rng.choice(words[:count])
    marked = {"word": word, "start": turns[0].index(word), "end": turns[0].index(word) + len(word)}
    messages = [{"role": role, "content": turn} for role, turn in zip(roles, turns, strict=False)]
    return marked | ({"messages": messages} if roles else {"text": turns[0]})
