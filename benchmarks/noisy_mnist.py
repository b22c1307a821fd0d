"""Noisy two-view MNIST with default settings: φ for classes and clusters, and cross-view draws.

    python benchmarks/noisy_mnist.py [--seed 0] [--augment] [--figure draws.png]

Labels judge the fit and never enter it. The SVM's cost and the graph's degree are chosen on the
validation rows, as in the paper.
"""

import argparse
import time

import numpy as np
import torch
from matplotlib.image import imsave
from torch import nn

from vpcca import DeepPCCA, datasets, metrics

SVM_ROWS, DRAWN_ROWS, DRAWS = 10_000, 1000, 8
DEGREES = (5, 10, 20, 30, 50)


def representation(fit, splits, views):
    train, validation, test = (
        (fit.transform(part.views[:rows].select(views)), part.labels[:rows])
        for part, rows in zip(splits, (SVM_ROWS, None, None), strict=True)
    )

    def clustered(part, degree):
        return metrics.clustering_scores(part[1], metrics.spectral_clusters(part[0], 10, degree))

    # A sparse graph can split off a small clump, which costs a whole class. So take the densest
    # graph that is within a standard error of the best.
    accuracy = {degree: clustered(validation, degree).accuracy for degree in DEGREES}
    best = max(accuracy.values())
    margin = np.sqrt(best * (1 - best) / len(validation[1]))
    degree = max(degree for degree in DEGREES if accuracy[degree] >= best - margin)
    scores = clustered(test, degree)
    error = metrics.linear_svm_error(train, test, validation)
    return (
        f"SVM error {error:.2%}, cluster accuracy {scores.accuracy:.2%}, NMI {scores.nmi:.2%} "
        f"({degree} neighbours)"
    )


def train_judge(images, labels):
    """A classifier of noisy images, which shares nothing with the fit. It clips to [0, 1]."""
    torch.manual_seed(0)
    judge = nn.Sequential(
        nn.Unflatten(1, (1, 28)),
        *[nn.Conv2d(1, 16, 5, 2, 2), nn.BatchNorm2d(16), nn.ReLU()],
        *[nn.Conv2d(16, 32, 3, 2, 1), nn.BatchNorm2d(32), nn.ReLU()],
        *[nn.Flatten(), nn.Linear(32 * 7 * 7, 128), nn.ReLU(), nn.Linear(128, 10)],
    )
    images, labels = torch.as_tensor(images), torch.as_tensor(labels)
    batches = [rows for _ in range(2) for rows in torch.randperm(len(labels)).split(100)]
    optimiser = torch.optim.Adam(judge.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 3e-3, total_steps=len(batches))
    for rows in batches:
        optimiser.zero_grad()
        nn.functional.cross_entropy(judge(images[rows]), labels[rows]).backward()
        optimiser.step()
        schedule.step()
    judge.eval()
    return torch.no_grad()(
        lambda x: judge(torch.as_tensor(x).float().clamp(0, 1)).argmax(1).numpy()
    )


def generation(fit, splits, figure):
    judge = train_judge(splits.train.views["noisy"], splits.train.labels)
    test, labels = splits.test.views[:DRAWN_ROWS], splits.test.labels[:DRAWN_ROWS]
    given = test.select(["rotated"])
    noisy, clean = (
        fit.sample_predictive(given, DRAWS, noise=noise)["noisy"][0].to_numpy()
        for noise in (True, False)
    )
    right, right_clean = (np.mean([judge(x) == labels for x in draws]) for draws in (noisy, clean))
    real = np.mean(judge(test["noisy"]) == labels)

    # Style is what is left of an image without its pixel noise, given its digit.
    styles = fit.predict(test, "noisy")
    real_spread = np.sqrt(np.mean([styles[labels == d].var(0, ddof=1) for d in range(10)]))
    drawn_spread = np.sqrt(clean.var(0, ddof=1).mean())
    if figure:
        rows = np.unique(labels, return_index=True)[1]
        grid = np.stack([given["rotated"][rows], *clean[:, rows], *noisy[:2, rows]], 1)
        imsave(figure, np.block([list(row) for row in grid]), cmap="gray", vmin=0, vmax=1)
    return (
        f"{right:.1%} show the right digit ({right_clean:.1%} before pixel noise; real images "
        f"{real:.1%}); the draws for one image vary "
        f"{drawn_spread / real_spread:.0%} as much as reconstructed images of one digit"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--augment", action="store_true")
    parser.add_argument("--figure", help="write given images and their draws to this file")
    arguments = parser.parse_args()

    splits = datasets.noisy_mnist()
    began = time.perf_counter()
    fit = DeepPCCA(augment=arguments.augment, random_state=arguments.seed).fit(splits.train.views)
    print(f"fit: {time.perf_counter() - began:.0f} s, {len(fit.history_)} epochs", flush=True)
    print("view 1 alone:", representation(fit, splits, ["rotated"]), flush=True)
    print("both views:  ", representation(fit, splits, ["rotated", "noisy"]), flush=True)
    print("view 2 drawn given view 1:", generation(fit, splits, arguments.figure))
