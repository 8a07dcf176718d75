"""The loops that people write with transformers alone."""

import json

import numpy as np
import torch
import transformers


def read_texts(source):
    with open(source) as lines:
        return [json.loads(line)["text"] for line in lines]


def packed(tokenizer, texts, tokens, length):
    """`[sequences, length]`, with BOS between documents. It tokenises little more than it needs."""
    ids = []
    for start in range(0, len(texts), 16):
        for document in tokenizer(texts[start : start + 16], verbose=False)["input_ids"]:
            ids += [tokenizer.bos_token_id, *document]
        if len(ids) >= tokens:
            return torch.tensor(ids[: tokens // length * length]).view(-1, length)
    raise ValueError("the source is too short")


def save(path, rows):
    np.save(path, (rows.view(torch.int16) if rows.dtype == torch.bfloat16 else rows).numpy())


class Captured(Exception):
    """Ends a forward pass at the hook."""


def stopping_at(block):
    """A function that runs a model up to this block of it, and returns the block's output."""

    def stop(module, inputs, output):
        raise Captured(output[0] if isinstance(output, tuple) else output)

    def forward(model, ids):
        with torch.inference_mode():
            try:
                model(input_ids=ids, use_cache=False)
            except Captured as captured:
                return captured.args[0]
        raise AssertionError("the hook did not fire")

    block.register_forward_hook(stop)
    return forward


def early_stop(name, dtype, source, block, length):
    tokenizer, texts = transformers.AutoTokenizer.from_pretrained(name), read_texts(source)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    forward = stopping_at(model.get_submodule(block))

    def run(folder, amount, batch):
        sequences = packed(tokenizer, texts, amount, length)
        for number, ids in enumerate(sequences.split(batch)):
            save(folder / f"{number}.npy", forward(model, ids))
        return sequences.numel()

    return run


def bare_forward(name, block, length, device):
    """Nothing is tokenised, copied or stored."""
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="bfloat16").to(device)
    forward = stopping_at(model.get_submodule(block))

    def run(folder, amount, batch):
        for ids in torch.randint(256, (amount // length, length), device=device).split(batch):
            rows = forward(model, ids)
        rows.sum().item()  # Waits for the device.
        return amount

    return run


def usual_script(name, source, length):
    """One document a pass through the whole model, and each MLP's input and gate in a compressed file."""
    tokenizer, texts = transformers.AutoTokenizer.from_pretrained(name), read_texts(source)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    arrays = {}

    def keep(layer):
        def hook(module, inputs, output):
            arrays[f"mlp_in_{layer}"], arrays[f"mlp_gate_{layer}"] = inputs[0][0].numpy(), output[0].numpy()

        return hook

    for layer, block in enumerate(model.model.layers):
        block.mlp.gate_proj.register_forward_hook(keep(layer))

    def run(folder, amount):
        tokens = 0
        for number, text in enumerate(texts[:amount]):
            ids = tokenizer(text, truncation=True, max_length=length, return_tensors="pt")["input_ids"]
            with torch.inference_mode():
                model(input_ids=ids, use_cache=False)
            np.savez_compressed(folder / f"{number}.npz", **arrays)
            tokens += ids.numel()
        return tokens

    return run


def padded_last_token(name, source, layer, length):
    """Without the LM head, which a careful user leaves out."""
    tokenizer, texts = transformers.AutoTokenizer.from_pretrained(name), read_texts(source)
    tokenizer.pad_token = tokenizer.eos_token
    model = transformers.AutoModel.from_pretrained(name, dtype="float32")

    def run(folder, amount, batch):
        rows, tokens = [], 0
        for start in range(0, amount, batch):
            part = texts[start : min(start + batch, amount)]
            inputs = tokenizer(part, padding=True, truncation=True, max_length=length, return_tensors="pt")
            with torch.inference_mode():
                states = model(**inputs, output_hidden_states=True, use_cache=False).hidden_states
            lengths = inputs["attention_mask"].sum(dim=1)
            rows.append(states[layer + 1][torch.arange(len(part)), lengths - 1])
            tokens += int(lengths.sum())
        save(folder / "rows.npy", torch.cat(rows))
        return tokens

    return run


def batch_call(name, source):
    """The tokenizer alone, on texts that are in memory already. Nothing is packed or written."""
    tokenizer, texts = transformers.AutoTokenizer.from_pretrained(name), read_texts(source)

    def run(folder, amount, batch):
        parts = (texts[start : min(start + batch, amount)] for start in range(0, amount, batch))
        encoded = (tokenizer(part, return_attention_mask=False, verbose=False)["input_ids"] for part in parts)
        return sum(len(ids) for part in encoded for ids in part)

    return run
