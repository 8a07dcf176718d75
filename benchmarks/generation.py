"""`generation` beside the loop that people write: `generate` for one prompt at a time, keeping its rows."""

import csv
from pathlib import Path

import torch
import transformers

import distcap
from benchmarks.live import median_seconds
from benchmarks.race import judge

NAME, BLOCK, PROMPTS, NEW_TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 14, 32, 32


def responses(folder):
    """Both get a loaded model. distcap's time has its planning, its trials and its second pass in it."""
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    with (Path(__file__).parents[1] / "examples/data/statements.csv").open() as file:
        statements = [row["statement"] for row in csv.DictReader(file)][:PROMPTS]
    chats = [[{"role": "user", "content": f"Explain whether this is true: {text}"}] for text in statements]
    tokens = {}

    def ours():
        job = {"positions": "response", "generation": {"max_new_tokens": NEW_TOKENS}}
        acts = distcap.capture(model, chats, f"resid_post.{BLOCK}", **job)
        tokens["ours"] = [item["tokens"].tolist() for item in acts]

    def loop():
        """It takes the rows as it goes, so it needs no second pass, and lacks the last token's."""
        rows, tokens["loop"] = [], []
        with model.model.layers[BLOCK].register_forward_hook(lambda _, __, out: rows.append(out[0, -1])):
            for chat in chats:
                prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
                tokens["loop"] += model.generate(
                    **prompt, max_new_tokens=NEW_TOKENS, do_sample=False
                ).tolist()

    print(f"\nSmolLM2-135M-Instruct in float32: {PROMPTS} greedy responses of up to {NEW_TOKENS} tokens")
    batched, looped = median_seconds(
        {"distcap": ours, "one prompt at a time": loop}, 1
    )  # The loop takes minutes.
    same = sum(one == other for one, other in zip(*tokens.values(), strict=True))
    print(f"  {same} of {PROMPTS} responses are the same")
    judge("against the loop", looped / batched, 3)
