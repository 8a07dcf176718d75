"""Captures a 1-D convolutional network over one-hot DNA, and finds the filter that has learnt a motif.

Run `python -m examples.dna` from distcap's folder. For your own network, point configs/dna.yaml's
`model.loader` at a function that returns it, and `data.source` at your arrays.
"""

import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn

import distcap

BASES = "ACGT"
MOTIF = "TATAAAAG"
CONFIG = Path(__file__).parents[1] / "configs" / "dna.yaml"


class MotifNetwork(nn.Module):
    def __init__(self, filters):
        super().__init__()
        self.motifs = nn.Conv1d(len(BASES), filters, len(MOTIF))
        self.pool = nn.Sequential(nn.ReLU(inplace=True), nn.MaxPool1d(8))
        self.context = nn.Conv1d(filters, filters, 3)
        self.head = nn.Linear(filters, 1)

    def forward(self, one_hot):  # uint8 [batch, bases, positions]
        features = self.context(self.pool(self.motifs(one_hot.float())))
        return self.head(features.amax(-1))[:, 0]


def make_sequences(count, seed, length=200):
    """Random DNA. Every other sequence has the motif somewhere."""
    rng = np.random.default_rng(seed)
    bases = rng.integers(len(BASES), size=(count, length))
    for sequence in bases[::2]:
        start = rng.integers(length - len(MOTIF))
        sequence[start : start + len(MOTIF)] = [BASES.index(base) for base in MOTIF]
    return np.eye(len(BASES), dtype=np.uint8)[bases].transpose(0, 2, 1).copy()


def train(path, filters=16, steps=400):
    torch.manual_seed(0)
    network = MotifNetwork(filters)
    optimizer = torch.optim.Adam(network.parameters(), lr=0.01)
    labels = (torch.arange(64) % 2 == 0).float()
    for step in range(steps):
        scores = network(torch.from_numpy(make_sequences(64, seed=1 + step)))
        optimizer.zero_grad()
        nn.functional.binary_cross_entropy_with_logits(scores, labels).backward()
        optimizer.step()
    torch.save(network.state_dict(), path)


def load_network(weights):
    """The job's `model.loader`."""
    state = torch.load(weights)
    network = MotifNetwork(filters=len(state["motifs.weight"]))
    network.load_state_dict(state)
    return network


def main(overrides):
    job = distcap.Job.from_file(CONFIG, overrides)
    source, weights = Path(job.data.source[0]), Path(job.model.kwargs["weights"])
    if not weights.exists():
        for folder in (source.parent, weights.parent):
            folder.mkdir(parents=True, exist_ok=True)
        np.save(source, make_sequences(512, seed=0))
        train(weights)
    distcap.run(job)

    acts, sequences = distcap.load(job.output), np.load(source)
    rows = torch.stack([acts[i]["motifs"] for i in range(len(acts))])  # [sequences, positions, filters]
    peaks, places = rows.max(dim=1)
    best = int((peaks[::2].mean(0) - peaks[1::2].mean(0)).argmax())
    windows = [sequences[i, :, p : p + len(MOTIF)] for i, p in enumerate(places[:, best]) if i % 2 == 0]
    consensus = "".join(BASES[base] for base in np.sum(windows, axis=0).argmax(0))
    print(f"Filter {best} fires hardest on {consensus}. The planted motif is {MOTIF}.")


if __name__ == "__main__":
    main(sys.argv[1:])
