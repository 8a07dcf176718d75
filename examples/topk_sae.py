"""Train a TopK sparse autoencoder straight from the model, then see what it costs and what it has learnt.

python examples/topk_sae.py configs/sae.yaml [key.path=value ...] --to runs/sae
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch.nn.functional import embedding_bag, normalize
from transformers import AutoTokenizer

import distcap


class TopKSae(torch.nn.Module):
    """Its parameters have the names and shapes that sparsify gives them."""

    def __init__(self, mean, latents, k):
        super().__init__()
        self.k = k
        self.encoder = torch.nn.Linear(len(mean), latents)
        torch.nn.init.zeros_(self.encoder.bias)
        self.W_dec = torch.nn.Parameter(normalize(self.encoder.weight.detach(), dim=1))
        self.b_dec = torch.nn.Parameter(mean.clone())

    def forward(self, rows):
        return self.decode(*self.encoder(rows - self.b_dec).topk(self.k, sorted=False))

    def decode(self, values, indices):
        return embedding_bag(indices, self.W_dec, per_sample_weights=values.relu(), mode="sum") + self.b_dec

    def save(self, folder):
        folder.mkdir(parents=True, exist_ok=True)
        save_file(self.state_dict(), folder / "sae.safetensors")
        latents, width = self.W_dec.shape
        (folder / "cfg.json").write_text(json.dumps({"d_in": width, "num_latents": latents, "k": self.k}))


def train(job, options):
    sae, step = None, 0
    print("The first batch waits for the model to fill the stream's buffer.", file=sys.stderr)
    for epoch in range(options.epochs):
        for rows in distcap.stream(job, options.batch_size, seed=epoch, dtype=torch.float32):
            if sae is None:
                torch.manual_seed(job.seed)
                sae = TopKSae(rows.mean(0), options.expansion * rows.shape[1], options.k)
                optimizer = torch.optim.Adam(sae.parameters(), lr=options.lr, fused=True)
            loss = (sae(rows) - rows).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            sae.W_dec.data = normalize(sae.W_dec.data, dim=1)
            if step % 100 == 0:
                print(f"step {step:,}: mean squared error {loss.item():.4g}", file=sys.stderr)
            step += 1
    return sae


def held_out(options, output, *overrides):
    """Runs the job with other hooks, for its validation split."""
    least_training = "data.max_docs=null", "data.max_tokens=1"  # The split is the same under any budget.
    overrides = [*options.overrides, f"output={output}", *least_training, *overrides]
    distcap.run(distcap.Job.from_file(options.job, overrides))
    return distcap.load(output, "validation")


def loss_recovered(acts):
    spliced, base, zeroed = (float(acts.stats(name).mean) for name in ("loss", "base_loss", "ablated_loss"))
    return (zeroed - spliced) / (zeroed - base)


@torch.no_grad()
def variance_explained(sae, acts):
    batches = acts.batches(["rows", "latents"], shuffle=False, dtype=torch.float32, sparse=True)
    error = sum(float((sae.decode(*batch["latents"]) - batch["rows"]).square().sum()) for batch in batches)
    stats = acts.stats("rows")
    return 1 - error / (stats.count * float(stats.std.square().sum()))


def print_top_contexts(acts, tokenizer, latents=3, contexts=3):
    """Of the latents that are strongest among those which fire in several places."""
    values, rows = acts.top("latents", contexts)
    for latent in values[:, -1].topk(latents).indices.tolist():
        print(f"latent {latent}")
        for value, row in zip(values[latent].tolist(), rows[latent].tolist(), strict=True):
            at = acts.locate(row, context=8)
            before, token, after = map(tokenizer.decode, (at.before, [at.token], at.after))
            print(f"{value:8.2f}  {f'{before}«{token}»{after}'!r}")


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("job", help="a job that captures one site, with a validation split")
    parser.add_argument("overrides", nargs="*", metavar="key.path=value")
    parser.add_argument("--to", type=Path, default="runs/sae", help="the folder to save the SAE in")
    parser.add_argument("--expansion", type=int, default=4, help="latents for each channel")
    parser.add_argument("--k", type=int, default=32)
    parser.add_argument("--batch-size", type=int, default=256)
    parser.add_argument("--epochs", type=int, default=1, help="each runs the model again")
    parser.add_argument("--lr", type=float, default=1e-3)
    options = parser.parse_args(arguments)

    job = distcap.Job.from_file(options.job, options.overrides)
    hook, *others = job.capture.hooks
    if others or hook.site is None or not job.data.validation_tokens:
        parser.error("the job needs one site in capture.hooks, and data.validation_tokens")
    sae = train(job, options)
    sae.save(options.to)
    print(f"Saved it in {options.to}. Judging it takes two short jobs.", file=sys.stderr)

    site = {"site": hook.site}
    with_sae = site | {"sae": str(options.to)}
    with tempfile.TemporaryDirectory() as scratch:
        splice, losses = (
            f"model.splice={json.dumps(with_sae)}",
            "capture.hooks=[loss, base_loss, ablated_loss]",
        )
        acts = held_out(options, f"{scratch}/losses", splice, losses, "capture.positions=all")
        print(f"loss recovered on the validation split: {loss_recovered(acts):.3f}")

        hooks = [site | {"name": "rows"}, with_sae | {"name": "latents"}]
        acts = held_out(options, f"{scratch}/latents", f"capture.hooks={json.dumps(hooks)}")
        print(f"variance explained on the validation split: {variance_explained(sae, acts):.3f}")
        print_top_contexts(acts, AutoTokenizer.from_pretrained(job.tokens.tokenizer or job.model.name))
    print(f"Splice it in with model.splice.site={hook.site} model.splice.sae={options.to}")


if __name__ == "__main__":
    main()
