"""Train a TopK sparse autoencoder on captured rows, and save it where `model.splice` can load it.

python examples/topk_sae.py configs/sae.yaml [key.path=value ...] --to runs/sae
"""

import argparse
import json
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch.nn.functional import embedding_bag, normalize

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
        values, indices = self.encoder(rows - self.b_dec).topk(self.k, sorted=False)
        return embedding_bag(indices, self.W_dec, per_sample_weights=values.relu(), mode="sum") + self.b_dec

    def save(self, folder):
        folder.mkdir(parents=True, exist_ok=True)
        save_file(self.state_dict(), folder / "sae.safetensors")
        latents, width = self.W_dec.shape
        (folder / "cfg.json").write_text(json.dumps({"d_in": width, "num_latents": latents, "k": self.k}))


def train(acts, hook, options):
    sae = TopKSae(acts.stats(hook).mean, options.expansion * acts.hooks[hook], options.k)
    optimizer = torch.optim.Adam(sae.parameters(), lr=options.lr)
    for rows in acts.batches(hook, batch_size=512, epochs=options.epochs):
        loss = (sae(rows) - rows).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        sae.W_dec.data = normalize(sae.W_dec.data, dim=1)
    return sae


@torch.no_grad()
def variance_explained(sae, acts, hook):
    error = sum(float((sae(rows) - rows).square().sum()) for rows in acts.batches(hook, shuffle=False))
    stats = acts.stats(hook)
    return 1 - error / (stats.count * float(stats.std.square().sum()))


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("job", help="a job that captures one hook, with a validation split")
    parser.add_argument("overrides", nargs="*", metavar="key.path=value")
    parser.add_argument("--to", type=Path, default="runs/sae", help="the folder to save the SAE in")
    parser.add_argument("--expansion", type=int, default=4, help="latents for each channel")
    parser.add_argument("--k", type=int, default=32)
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--lr", type=float, default=1e-3)
    options = parser.parse_args(arguments)

    job = distcap.Job.from_file(options.job, options.overrides)
    distcap.run(job)
    training, validation = distcap.load(job.output), distcap.load(job.output, "validation")
    (hook,) = training.hooks

    torch.manual_seed(job.seed)
    sae = train(training, hook, options)
    sae.save(options.to)
    print(f"variance explained on the validation split: {variance_explained(sae, validation, hook):.3f}")
    print(f"Splice it in with model.splice.site={hook} model.splice.sae={options.to}")


if __name__ == "__main__":
    main()
