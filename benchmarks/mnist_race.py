"""Noisy MNIST: the time to 1.9% error, beside cca-zoo's DCCA on the same encoders.

    /tmp/peers/bin/python benchmarks/mnist_race.py    # mnist_peers.py sets this environment up

The error is that of a linear SVM on the validation rows, from the rotated view, and scoring is off
the clock. DCCA runs with its own loss and optimiser, until the first epoch that reaches the goal.
"""

from functools import partial

import numpy as np
import torch
from mnist_contenders import Training, dcca
from mnist_protocol import validation_error
from reporting import SEEDS, print_row, print_table_head, timed

from vpcca import DeepPCCA, datasets
from vpcca.model.networks import has_bfloat16

GOAL, MOST_EPOCHS, COMPONENTS = 0.019, 12, 10
PEER_RATE, PEER_BATCH = 1e-2, 500  # the quickest of rates from 0.001 to 0.03 and 100 to 1,000 rows


def ours(splits, seed):
    """Fits that are stopped after a first stage of one epoch, two and so on."""
    for epochs in range(1, MOST_EPOCHS + 1):
        fit = DeepPCCA(recipe={"agreement_epochs": epochs}, progress=False, random_state=seed)
        left = list(range(epochs))

        def stop_at_the_end(record, total, left=left):
            if not left.pop():
                raise KeyboardInterrupt

        yield timed(partial(fit.fit, callback=stop_at_the_end), splits.train.views), fit.transform


def peer(splits, seed, precise):
    """The seconds so far and the transform, after each epoch."""
    torch.manual_seed(seed)
    model, seconds = dcca(COMPONENTS, PEER_RATE, jitter=False, precise=precise), 0
    training = Training(model, splits.train.views, PEER_BATCH)
    optimiser = model.configure_optimizers()

    def epoch():
        for _ in range(len(splits.train.views) // PEER_BATCH):
            training.step([optimiser], PEER_RATE)

    for _ in range(MOST_EPOCHS):
        seconds += timed(epoch)
        yield seconds, training.transform()


def finish(stages, splits):
    """The epochs, seconds and error of the first stage that reaches the goal."""
    for epochs, (seconds, transform) in enumerate(stages, 1):
        if (error := validation_error(transform, splits)) <= GOAL:
            return epochs, seconds, error
    return np.inf, np.inf, error


def report(name, runs, splits):
    epochs, seconds, errors = np.transpose([finish(run, splits) for run in runs])
    by_seed = (", ".join(f"{x:.0f}" for x in column) for column in (epochs, seconds))
    print_row(name, *by_seed, f"{seconds.mean():.1f}", errors)


if __name__ == "__main__":
    splits = datasets.noisy_mnist()
    print_table_head("Model", "Epochs", "Seconds", "Mean", "Error then")
    report("DeepPCCA", (ours(splits, seed) for seed in SEEDS), splits)
    report("DCCA, float32", (peer(splits, seed, precise=True) for seed in SEEDS), splits)
    if has_bfloat16("cpu"):
        report("DCCA, bfloat16", (peer(splits, seed, precise=False) for seed in SEEDS), splits)
