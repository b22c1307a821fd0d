"""Noisy MNIST with default settings: draws of the noisy view, given the rotated one.

python benchmarks/mnist_draws.py [--figure draws.png]
"""

import argparse

import numpy as np
import torch
from matplotlib.image import imsave
from torch import nn

from vpcca import DeepPCCA, datasets

DRAWN_ROWS, DRAWS = 1000, 8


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


def drawn(fit, test, noise=True):
    """Noisy images given the first test rows' rotated ones, (draws, rows, height, width)."""
    given = test.views[:DRAWN_ROWS].select(["rotated"])
    return fit.sample_predictive(given, DRAWS, noise=noise)["noisy"][0].to_numpy()


def right_share(judge, draws, test):
    return np.mean([judge(images) == test.labels[:DRAWN_ROWS] for images in draws])


def generation(fit, splits, figure):
    judge = train_judge(splits.train.views["noisy"], splits.train.labels)
    test, labels = splits.test.views[:DRAWN_ROWS], splits.test.labels[:DRAWN_ROWS]
    noisy, clean = (drawn(fit, splits.test, noise) for noise in (True, False))
    right, right_clean = (right_share(judge, draws, splits.test) for draws in (noisy, clean))
    real = np.mean(judge(test["noisy"]) == labels)

    # Style is what is left of an image without its pixel noise, given its digit.
    styles = fit.predict(test, "noisy")
    real_spread = np.sqrt(np.mean([styles[labels == d].var(0, ddof=1) for d in range(10)]))
    drawn_spread = np.sqrt(clean.var(0, ddof=1).mean())
    if figure:
        rows = np.unique(labels, return_index=True)[1]
        grid = np.stack([test["rotated"][rows], *clean[:, rows], *noisy[:2, rows]], 1)
        imsave(figure, np.block([list(row) for row in grid]), cmap="gray", vmin=0, vmax=1)
    return (
        f"{right:.1%} show the right digit ({right_clean:.1%} before pixel noise; real images "
        f"{real:.1%}); the draws for one image vary "
        f"{drawn_spread / real_spread:.0%} as much as reconstructed images of one digit"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--figure", help="write given images and their draws to this file")
    figure = parser.parse_args().figure

    splits = datasets.noisy_mnist()
    print(generation(DeepPCCA(random_state=0).fit(splits.train.views), splits, figure))
