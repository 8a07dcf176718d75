"""Train a low-rank predictor of which MLP neurons fire, from the MLP's input.

python examples/sparsity_predictor.py configs/sparsity.yaml [key.path=value ...]
"""

import argparse

import torch
from torch.nn.functional import binary_cross_entropy_with_logits

import distcap


def train(acts, inputs, gate, options):
    predictor = torch.nn.Sequential(
        torch.nn.Linear(acts.hooks[inputs], options.rank, bias=False),
        torch.nn.Linear(options.rank, acts.hooks[gate]),
    )
    # Starting from each neuron's own odds leaves only what depends on the input to be learnt.
    predictor[1].bias.data = acts.stats(gate).share_positive.logit(eps=1e-4)
    optimizer = torch.optim.Adam(predictor.parameters(), lr=options.lr)
    for batch in acts.batches([inputs, gate], batch_size=512, epochs=options.epochs):
        loss = binary_cross_entropy_with_logits(predictor(batch[inputs]), batch[gate].float())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return predictor


@torch.no_grad()
def scores(predict, acts, inputs, gate):
    """Precision, recall and F1 of "this neuron fires", over all neurons and rows."""
    hits = predicted = fired = 0
    for batch in acts.batches([inputs, gate], shuffle=False):
        guess = predict(batch[inputs])
        hits += int((guess & batch[gate]).sum())
        predicted += int(guess.sum())
        fired += int(batch[gate].sum())
    return hits / max(predicted, 1), hits / max(fired, 1), 2 * hits / max(predicted + fired, 1)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("job", help="a job that captures mlp_in and mlp_gate of one layer, in that order")
    parser.add_argument("overrides", nargs="*", metavar="key.path=value")
    parser.add_argument("--rank", type=int, default=64)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--lr", type=float, default=3e-3)
    options = parser.parse_args(arguments)

    job = distcap.Job.from_file(options.job, options.overrides)
    distcap.run(job)
    training, validation = distcap.load(job.output), distcap.load(job.output, "validation")
    inputs, gate = training.hooks

    torch.manual_seed(job.seed)
    predictor = train(training, inputs, gate, options)
    commonest = training.stats(gate).share_positive > 0.5
    print(f"{'on the validation split':32}precision  recall      F1")
    for name, predict in {
        f"predictor of rank {options.rank}": lambda rows: predictor(rows) > 0,
        "each neuron's commonest sign": lambda rows: commonest.expand(len(rows), -1),
    }.items():
        precision, recall, f1 = scores(predict, validation, inputs, gate)
        print(f"{name:32}{precision:9.3f}{recall:8.3f}{f1:8.3f}")


if __name__ == "__main__":
    main()
