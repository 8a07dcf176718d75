"""Fit a linear probe for each kept column on each hook's last-token rows, and cross-validate it.

python examples/linear_probe.py configs/probe.yaml [key.path=value ...]
"""

import argparse

import numpy as np

import distcap


def ridge(rows, labels, unseen, penalty):
    """The labels that a ridge classifier gives to unseen rows."""
    mean, scale = rows.mean(0), rows.std(0) + 1e-6
    rows, unseen = (rows - mean) / scale, (unseen - mean) / scale
    classes = np.unique(labels)
    targets = (labels[:, None] == classes).astype(np.float64)
    left, values, right = np.linalg.svd(rows, full_matrices=False)
    weights = right.T * (values / (values**2 + penalty)) @ (left.T @ (targets - targets.mean(0)))
    return classes[(unseen @ weights + targets.mean(0)).argmax(1)]


def accuracy(rows, labels, folds, penalty):
    """Each row is judged by a probe that never saw its fold."""
    right = 0
    for fold in np.unique(folds):
        held = folds == fold
        right += (ridge(rows[~held], labels[~held], rows[held], penalty) == labels[held]).sum()
    return right / len(labels)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("job", help="a job with capture.positions=last and labels in data.keep")
    parser.add_argument("overrides", nargs="*", metavar="key.path=value")
    parser.add_argument("--folds", type=int, default=6)
    parser.add_argument("--penalty", type=float, default=100.0)
    options = parser.parse_args(arguments)

    job = distcap.Job.from_file(options.job, options.overrides)
    if not job.data.keep or "*" in job.data.keep:
        parser.error("name the columns to probe for, as in data.keep=label")
    distcap.run(job)
    acts = distcap.load(job.output)
    columns = [acts.column(name) for name in job.data.keep]
    # Probing sets come in contrasting pairs, and a probe that saw one half gets the other wrong.
    folds = np.arange(len(acts)) // 2 % options.folds

    def show(name, figures):
        print(f"{name:20}" + "".join(f"{figure:12.3f}" for figure in figures))

    print(f"{'accuracy':20}" + "".join(f"{name:>12}" for name in job.data.keep))
    for hook in acts.hooks:
        rows = acts.arrays(hook)
        show(hook, (accuracy(rows, labels, folds, options.penalty) for labels in columns))
    show("the commonest label", (np.unique(y, return_counts=True)[1].max() / len(y) for y in columns))


if __name__ == "__main__":
    main()
