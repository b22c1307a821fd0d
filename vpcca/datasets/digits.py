"""Two noisy views of handwritten digits, which share the digit and nothing else."""

from __future__ import annotations

import os

import numpy as np
from scipy import ndimage
from sklearn.datasets import fetch_openml, load_digits

from vpcca.data import Views
from vpcca.datasets.common import Labelled, Splits, data_folder

MNIST_PARTS = np.split(np.arange(70_000), [50_000, 60_000])
USPS_PARTS = np.split(np.arange(9298), [6291, 7291])


def noisy_mnist(random_state: int = 0) -> Splits:
    """Two-view MNIST after Wang et al. (2015): 50,000, 10,000 and 10,000 rows of 28 × 28 images.

    ``"rotated"`` is a digit turned by up to 45°. ``"noisy"`` is another image of the same digit,
    from the same split, plus U(0, 1) noise and clipped to 1. The images are read from
    ``$VPCCA_DATA/mnist.npz`` if that variable is set, and else fetched from OpenML.
    """
    return _noisy_splits(*_mnist(), MNIST_PARTS, 45.0, 1.0, random_state)


def mnist_usps(random_state: int = 0) -> Splits:
    """Each ``"mnist"`` image (28 × 28) with a ``"usps"`` image (16 × 16) of the same digit.

    There are 50,000, 10,000 and 10,000 rows. The splits draw on 6,291, 1,000 and 2,007 USPS images
    of their own, the last being its test set. It needs ``$VPCCA_DATA/usps.npz``.
    """
    (mnist, mnist_labels), (usps, usps_labels) = _mnist(), _read("usps")
    rng, splits = np.random.default_rng(random_state), []
    for rows, pool in zip(MNIST_PARTS, USPS_PARTS, strict=True):
        labels, partners = mnist_labels[rows], np.empty_like(rows)
        for digit in range(10):
            candidates = pool[usps_labels[pool] == digit]
            partners[labels == digit] = rng.choice(candidates, np.sum(labels == digit))
        splits.append(Labelled(Views({"mnist": mnist[rows], "usps": usps[partners]}), labels))
    return Splits(*splits)


def noisy_digits(random_state: int = 0) -> Splits:
    """The same recipe, made gentler, on scikit-learn's 8 × 8 digits: 1,200, 200 and 397 rows."""
    digits = load_digits()
    order = np.random.default_rng(random_state).permutation(len(digits.images))
    images = digits.images.astype(np.float32) / 16
    parts = np.split(order, [1200, 1400])
    return _noisy_splits(images, digits.target, parts, 25.0, 0.5, random_state)


def same_label_partners(labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """For each row, another row with its label. Every row is a partner exactly once."""
    partners = np.empty(len(labels), dtype=int)
    for label in np.unique(labels):
        rows = rng.permutation(np.flatnonzero(labels == label))
        partners[rows] = np.roll(rows, 1)
    return partners


def _mnist() -> tuple[np.ndarray, np.ndarray]:
    if os.environ.get("VPCCA_DATA"):
        return _read("mnist")
    images, labels = fetch_openml("mnist_784", version=1, return_X_y=True, as_frame=False)
    return images.reshape(-1, 28, 28).astype(np.float32) / 255, labels.astype(int)


def _read(name: str) -> tuple[np.ndarray, np.ndarray]:
    """The images of MNIST or USPS, in [0, 1], and their digits. The test set comes last."""
    with np.load(data_folder() / f"{name}.npz") as file:
        images = np.concatenate([file["x_train"], file["x_test"]])
        labels = np.concatenate([file["y_train"], file["y_test"]])
    return images.astype(np.float32) / 255, labels.astype(int)


def _noisy_splits(
    images: np.ndarray,
    labels: np.ndarray,
    parts: list[np.ndarray],
    max_angle: float,
    max_noise: float,
    random_state: int,
) -> Splits:
    # Pairs are made once: pairing anew each epoch would feed the labels to the model.
    rng = np.random.default_rng(random_state)
    splits = []
    for rows in parts:
        angles = rng.uniform(-max_angle, max_angle, len(rows))
        rotated = [
            ndimage.rotate(image, angle, reshape=False, order=1)
            for image, angle in zip(images[rows], angles, strict=True)
        ]
        others = images[rows[same_label_partners(labels[rows], rng)]]
        noisy = others + max_noise * rng.random(others.shape, dtype=np.float32)
        views = Views({"rotated": np.stack(rotated).clip(0, 1), "noisy": noisy.clip(0, 1)})
        splits.append(Labelled(views, labels[rows]))
    return Splits(*splits)
