"""Noisy MNIST: linear CCA and cca-zoo's deep models, with our encoders and our training time.

    python -m venv /tmp/peers && /tmp/peers/bin/pip install -r benchmarks/peers.txt -e .
    /tmp/peers/bin/python benchmarks/mnist_peers.py

The peers' losses are their own. They also get our jitter, bfloat16 networks, optimisers and
one-cycle rate. Each one's settings are chosen on the validation rows.
"""

import numpy as np
import torch
from mnist_contenders import Training, dcca, dccae, dvcca_private, flat
from mnist_protocol import HEADINGS, ONE_VIEW, SHORT_EPOCHS, representation, validation_error
from reporting import SEEDS, print_row, print_table_head, timed

import vpcca
from vpcca import DeepPCCA, datasets

TRIAL_SHARE = 1 / 4  # of the time, for each setting that is tried

# Each peer's candidates: the learning rate, then the arguments of the function that makes it.
PEERS = {
    "DCCA": (dcca, [(5e-3, 10), (1.5e-3, 10), (5e-3, 30)]),
    "DCCAE": (dccae, [(5e-3, 10, 0.1), (1.5e-3, 10, 0.1), (5e-3, 10, 0.9)]),
    "DVCCAPrivate": (dvcca_private, [(5e-3, 30, 30), (1.5e-3, 30, 30), (5e-3, 10, 30)]),
}


def trained(make, settings, views, seconds, seed):
    """The peer's transform of the rotated view, after ``seconds`` of processor time."""
    torch.manual_seed(seed)
    rate, *arguments = settings
    return Training(make(*arguments), views).by_our_recipe(rate, seconds).transform()


def leading(cca, size):
    return lambda views: cca.transform(flat(views, "rotated"))[:, :size]


if __name__ == "__main__":
    torch.set_num_threads(1)
    splits = datasets.noisy_mnist()
    views = splits.train.views
    print_table_head("Model", "Settings", *HEADINGS)

    fits = [DeepPCCA(max_epochs=SHORT_EPOCHS, progress=False, random_state=seed) for seed in SEEDS]
    seconds = np.mean([timed(fit.fit, views) for fit in fits])
    results = [representation(fit.transform, splits, ONE_VIEW) for fit in fits]
    print_row("DeepPCCA", f"{SHORT_EPOCHS} epochs, {seconds:.0f} s", *np.transpose(results))

    for name, (make, candidates) in PEERS.items():
        trials = [trained(make, s, views, TRIAL_SHARE * seconds, 0) for s in candidates]
        best = candidates[np.argmin([validation_error(trial, splits) for trial in trials])]
        transforms = (trained(make, best, views, seconds, seed) for seed in SEEDS)
        results = [representation(transform, splits, ONE_VIEW) for transform in transforms]
        print_row(name, str(best), *np.transpose(results))

    cca = vpcca.probabilistic_cca(*(flat(views, name) for name in views.names), 30)
    by_size = {size: leading(cca, size) for size in (10, 20, 30)}
    size = min(by_size, key=lambda size: validation_error(by_size[size], splits))
    print_row("Linear CCA", f"{size} components", *representation(by_size[size], splits, ONE_VIEW))
