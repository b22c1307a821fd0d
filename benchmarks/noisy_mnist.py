"""Noisy two-view MNIST: how well φ classifies and clusters, from one view and from both.

python benchmarks/noisy_mnist.py {default,augmented,dense} [--seeds 0 1 2]
    [--tsne tsne.png] [--draws draws.png]
"""

import argparse

import numpy as np
import torch
from matplotlib.figure import Figure
from mnist_draws import generation, save_figure
from mnist_protocol import (
    BOTH_VIEWS,
    HEADINGS,
    ONE_VIEW,
    dense_decoder,
    dense_encoder,
    representation,
)
from reporting import SEEDS, print_row, print_table_head, timed
from sklearn.manifold import TSNE

from vpcca import DeepPCCA, datasets

TSNE_ROWS = 3000


def dense():
    return {
        "encoders": {view: dense_encoder(dropout=0) for view in BOTH_VIEWS},
        "decoders": {view: dense_decoder(dropout=0) for view in BOTH_VIEWS},
        "augment": 0.1,
        "batch_size": 400,
        "learning_rate": 2e-3,
        "max_epochs": 20,
    }


SETTINGS = {"default": dict, "augmented": lambda: {"augment": True}, "dense": dense}


def save_tsne(fit, test, path):
    views, labels = test.views[:TSNE_ROWS], test.labels[:TSNE_ROWS]
    panels = {
        "Pixels of the rotated view": views["rotated"].reshape(TSNE_ROWS, -1),
        "φ from the rotated view": fit.transform(views.select(ONE_VIEW)),
        "φ from both views": fit.transform(views),
    }
    figure = Figure(figsize=(10.5, 3.6), layout="constrained")
    for axes, (title, features) in zip(figure.subplots(1, 3), panels.items(), strict=True):
        places = TSNE(random_state=0).fit_transform(features)
        dots = axes.scatter(*places.T, s=3, c=labels, cmap="tab10", vmin=-0.5, vmax=9.5, lw=0)
        axes.set(title=title, xticks=[], yticks=[])
    figure.legend(*dots.legend_elements(), title="Digit", loc="outside right", frameon=False)
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", choices=SETTINGS)
    parser.add_argument("--seeds", type=int, nargs="+", default=SEEDS)
    parser.add_argument("--tsne", help="write the first seed's t-SNE figure to this file")
    parser.add_argument("--draws", help="judge the last seed's draws, and write some to this file")
    arguments = parser.parse_args()

    splits, results = datasets.noisy_mnist(), []
    print_table_head("Seed", "Fit", *HEADINGS, *(f"{name}, both views" for name in HEADINGS))
    for seed in arguments.seeds:
        torch.manual_seed(seed)  # for the weights of networks that are passed in
        fit = DeepPCCA(**SETTINGS[arguments.settings](), progress=False, random_state=seed)
        seconds = timed(fit.fit, splits.train.views)
        scores = [representation(fit.transform, splits, views) for views in (ONE_VIEW, BOTH_VIEWS)]
        results.append(np.ravel(scores))
        print_row(str(seed), f"{seconds:.0f} s, {len(fit.history_)} epochs", *results[-1])
        if arguments.tsne and len(results) == 1:
            save_tsne(fit, splits.test, arguments.tsne)
    print_row("All", "", *np.transpose(results))
    if arguments.draws:
        generation(fit, splits.train, splits.test)
        save_figure(fit, splits.test, arguments.draws)
