"""Tiny models whose responses end at mixed lengths, and what transformers itself makes of them."""

from contextlib import ExitStack, contextmanager

import torch
import transformers

from tests.support.models import save_family

END_IDS = list(range(0, 384, 13))
WIDTH = 24


def save_writer(family, folder, tokenizer_folder, decoding=(), **changes):
    """The model, loaded as a user would, and its tokenizer."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_folder)
    save_family(family, folder, vocab_size=len(tokenizer), **changes)
    settings = {"eos_token_id": END_IDS, "pad_token_id": 0, **dict(decoding)}
    transformers.GenerationConfig(**settings).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    attention = {"attn_implementation": "eager"} if family == "Gemma 2" else {}
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **attention), tokenizer


def generated(model, prompt, max_new_tokens, **options):
    """Prompt and greedy response, by transformers' own loop."""
    ids = torch.as_tensor(prompt, dtype=torch.long)[None]
    options |= {"attention_mask": torch.ones_like(ids), "do_sample": False}
    return model.generate(ids, max_new_tokens=max_new_tokens, **options)[0].tolist()


@contextmanager
def changing(changes):
    """Plain forward hooks: `changes` pairs a module with a function of its output."""
    with ExitStack() as hooks:
        for module, change in changes:

            def hook(_, __, output, change=change):
                return (change(output[0]), *output[1:]) if isinstance(output, tuple) else change(output)

            hooks.enter_context(module.register_forward_hook(hook))
        yield


@torch.no_grad()
def output_of(model, module, tokens):
    """`[tokens, width]` from one plain pass."""
    seen = []
    with changing([(module, lambda rows: seen.append(rows.clone()) or rows)]):
        model(torch.as_tensor(tokens, dtype=torch.long)[None])
    return seen[0][0]
