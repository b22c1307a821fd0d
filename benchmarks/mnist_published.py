"""Noisy MNIST under the paper's own objective, networks and training recipe.

    python benchmarks/mnist_published.py [--minutes 45]

The recipe needs a KL warm-up and a constant rate, so the pair from `build` is trained by hand.
"""

import argparse
import itertools
import time

import pyro
import torch
from mnist_protocol import HEADINGS, ONE_VIEW, dense_decoder, dense_encoder, representation
from pyro.infer import Trace_ELBO
from pyro.poutine.messenger import Messenger
from reporting import print_row, print_table_head

from vpcca import DeepPCCA, datasets

BATCH, PARTICLES, RATE, WEIGHT_DECAY, WARM_UP_EPOCHS = 200, 5, 2e-4, 1e-4, 100
REPORTS = 3


class WeightedKL(Messenger):
    """Scales every site but the observed ones, which scales the ELBO's KL terms."""

    def __init__(self, weight):
        self.weight = weight

    def _pyro_sample(self, message):
        if not message["is_observed"]:
            message["scale"] = message["scale"] * self.weight


def training(model, guide, views):
    """Takes one step each time it is asked, and gives the epochs done."""
    weights = [*model.parameters(), *guide.parameters()]
    optimiser = torch.optim.Adam(weights, RATE, weight_decay=WEIGHT_DECAY, fused=True)
    objective = Trace_ELBO(PARTICLES, max_plate_nesting=1, vectorize_particles=True)
    epochs = (torch.randperm(len(views)).split(BATCH) for _ in itertools.count())
    for step, rows in enumerate(itertools.chain.from_iterable(epochs), 1):
        done = step * BATCH / len(views)
        with WeightedKL(min(done / WARM_UP_EPOCHS, 1)), pyro.validation_enabled(False):
            loss = objective.differentiable_loss(model, guide, views[rows.numpy()])
        optimiser.zero_grad()
        (loss / BATCH).backward()
        optimiser.step()
        yield done


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=45, help="of training, by processor time")
    minutes = parser.parse_args().minutes

    torch.manual_seed(0)
    torch.set_num_threads(1)
    splits = datasets.noisy_mnist()
    model, guide = DeepPCCA.as_published(
        n_shared=30,
        n_private=30,
        likelihoods={"rotated": "bernoulli"},
        encoders={"rotated": dense_encoder(0.2), "noisy": dense_encoder(0.2)},
        decoders={"rotated": dense_decoder(0.2), "noisy": dense_decoder(0.2, copies=2)},
        primary_view="rotated",
        progress=False,
        random_state=0,
    ).build(splits.train.views)

    steps = training(model, guide, splits.train.views)
    print_table_head("Minutes", "Epochs", *HEADINGS)
    for report in range(1, REPORTS + 1):
        until = time.process_time() + 60 * minutes / REPORTS
        while time.process_time() < until:
            epochs = next(steps)
        fit = DeepPCCA.from_pyro(model, guide)
        scores = representation(fit.transform, splits, ONE_VIEW)
        print_row(f"{minutes * report / REPORTS:g}", f"{epochs:.0f}", *scores)
