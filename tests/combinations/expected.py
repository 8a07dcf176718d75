"""What a job should store for one sample, from its settings, a plain pass and NumPy."""

import functools
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image
from safetensors.numpy import load_file
from transformers.models.auto.image_processing_auto import AutoImageProcessor

import distcap
from tests.combinations.inputs import ASSISTANT, END, IDS, SAE_K, SPECIAL, USER
from tests.support.jobs import read_samples
from tests.support.saes import latents_of

# As a share of the largest value.
ROUNDING = {"float32": 1e-4, "float16": 1e-3, "bfloat16": 8e-3, "int8": 8e-3}


def assert_holds_the_plain_rows(job, split):
    acts, samples = distcap.load(job["output"], split), read_samples(job["output"], split)
    sequences = [Sequence(job, sample) for sample in samples]
    assert len(acts) == len(sequences) > 0
    for hook in job["capture"]["hooks"]:
        expected = np.concatenate([sequence.rows(hook) for sequence in sequences])
        rounding = ROUNDING[hook.get("store", "float32")] * np.abs(expected).max()
        np.testing.assert_allclose(acts.arrays(hook["name"]), expected, rtol=0, atol=rounding)
        assert len(acts.frame(hook["name"])) == len(expected)
    for sample, sequence in zip(samples, sequences, strict=True):
        if "mask" in job["capture"]:
            assert (
                np.flatnonzero(sample["mask.npy"]).tolist()
                == sequence.chosen(job["capture"]["mask"]).tolist()
            )
        if "generation" in job and not job["generation"]["temperature"]:
            assert sequence.shortfall_from_greedy() < 1e-3


class Sequence:
    """A stored sample, as stock webdataset read it."""

    def __init__(self, job, sample):
        self._job, self._json = job, sample["json"]
        self.tokens = sample.get("tokens.npy")
        self._rows = self._plain_pass()

    def chosen(self, positions):
        if self.tokens is None:
            every = np.arange(1 + 3 * 3)
            named = {"content": every[1:]}
        else:
            every = np.arange(len(self.tokens))
            response = self._turns(ASSISTANT)
            named = {
                "content": every[self.tokens >= len(SPECIAL)],
                "user": every[self._turns(USER) & (self.tokens != END)],
                "response": every[response],
                "prompt": every[~response],
            }
        if isinstance(positions, dict):
            return np.flatnonzero(self.tokens == IDS[self._json["docs"][0]["columns"]["word"]])[:1]
        plain = {"all": every, "first": every[:1], "last": every[-1:], "mean": named["content"]}
        return (named | plain | {-2: every[-2:-1], "-3:": every[-3:], "1:": every[1:]})[positions]

    def rows(self, hook):
        """Before any store's rounding."""
        given = self._job["capture"] | hook
        rows = self._rows[hook["site"]][self.chosen(given.get("positions", "all"))]
        if "sae" in hook:
            rows = latents_of(rows, load_file(Path(hook["sae"], "sae_weights.safetensors")), k=SAE_K)
        pool = "mean" if given.get("positions") == "mean" else given.get("pool")
        pools = {None: rows, "mean": rows.mean(0)[None], "max": rows.max(0)[None], "last": rows[-1:]}
        rows = pools[pool]
        if "sae" in hook:
            # A pool of latents has more of them than the store keeps.
            rows = rows * (rows >= np.sort(rows)[:, -SAE_K, None])
        return rows

    def shortfall_from_greedy(self):
        """How far the least likely token of the response is behind the model's first choice."""
        start = self._json["response"]["start"]
        logits = self._rows["logits"][start - 1 : -1]
        return (logits.max(1) - logits[np.arange(len(logits)), self.tokens[start:]]).max()

    def _turns(self, header):
        """The tokens after that header, with the one that ends the turn."""
        inside, written = np.zeros(len(self.tokens), bool), self._json.get("response", {}).get("start")
        for start in np.flatnonzero(self.tokens[:written] == header) + 1:
            ends = np.flatnonzero(self.tokens[start:] == END)
            inside[start : start + ends[0] + 1 if len(ends) else None] = True
        if written is not None:
            inside[written:] = header == ASSISTANT
        return inside

    @torch.no_grad()
    def _plain_pass(self):
        model, seen = _model(str(Path(self._job["model"]["name"]).resolve())), {}

        def visit(site, module, args, output):
            rows = output[0] if isinstance(output, tuple) else output
            for edit in self._job["model"].get("edits", []):
                if edit["site"] == site:
                    _apply(edit, rows[0], self.chosen(edit.get("positions", "all")))
            seen[site] = rows[0].numpy().copy()

        blocks = [module for module in model.modules() if type(module).__name__.endswith("Layer")]
        modules = {f"resid_post.{layer}": block for layer, block in enumerate(blocks)}
        if self.tokens is not None:
            modules |= {f"mlp_out.{layer}": block.mlp for layer, block in enumerate(blocks)}
        handles = [m.register_forward_hook(functools.partial(visit, site)) for site, m in modules.items()]
        if self.tokens is None:
            image = Image.open(Path(self._job["data"]["source"], self._json["docs"][0]["file"]))
            processor = AutoImageProcessor.from_pretrained(self._job["model"]["name"])
            model(**processor(image, return_tensors="pt"))
        else:
            ids = torch.tensor(self.tokens, dtype=torch.long)
            logits = model(ids[None]).logits[0]
            losses = torch.nn.functional.cross_entropy(logits[:-1], ids[1:], reduction="none")
            seen |= {"logits": logits.numpy(), "loss": np.append(0, losses.numpy())[:, None]}
        for handle in handles:
            handle.remove()
        return seen


def _apply(edit, rows, positions):
    if "add" in edit:
        rows[positions] += edit["scale"] * torch.from_numpy(np.load(edit["add"]))
    elif "project_out" in edit:
        direction = torch.from_numpy(np.load(edit["project_out"]))
        rows[positions] -= (rows[positions] @ direction)[:, None] * direction / (direction @ direction)
    else:
        rows[positions] = 0


@functools.cache
def _model(folder):
    kind = transformers.AutoModel if folder.endswith("vit") else transformers.AutoModelForCausalLM
    return kind.from_pretrained(folder)
