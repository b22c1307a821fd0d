"""Many Bayesian regressions at once, each on its own subset of one uncertain design.

Both halves of a sweep are this problem: every row on the loadings of the cells it has, and every
feature on the factors of the rows that have it. Target i has the posterior precision

    Λ_i = weight_i G_i + diag(1 / prior),    G_i = Σ_j mask_ij E[v_j v_jᵀ].

The posteriors share their axes and each has its own variances along them. Without holes that
family holds the exact answer. With holes it costs O(cells · K) where full covariances would cost
O(cells · K²), and no K × K matrix is ever stored for a row or a feature.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

KEPT_SPREADS = 16  # between the two passes: one for every piece would grow with the data


@dataclass(frozen=True)
class Gaussians:
    """Independent vectors v_i ~ N(mean_i, axes diag(variances_i) axesᵀ).

    ``mean`` is (n, D), ``axes`` (D, r) and ``variances`` (n, r). A coordinate whose row of
    ``axes`` is zero is fixed at its mean.
    """

    mean: np.ndarray
    axes: np.ndarray
    variances: np.ndarray

    @classmethod
    def at(cls, mean: np.ndarray) -> Gaussians:
        """Points with no spread."""
        n, width = mean.shape
        return cls(mean, np.empty((width, 0), mean.dtype), np.empty((n, 0), mean.dtype))

    @cached_property
    def second_moment(self) -> np.ndarray:
        """Σ_i E[v_i v_iᵀ], (D, D)."""
        total = np.ones(len(self.mean), self.mean.dtype) @ self.variances
        return self.mean.T @ self.mean + (self.axes * total) @ self.axes.T

    @property
    def marginal_variances(self) -> np.ndarray:
        return self.variances @ (self.axes**2).T

    def entropy(self) -> float:
        """Of all the vectors together, over their free coordinates."""
        _, log_volume = np.linalg.slogdet(self.axes[self.axes.any(1)].astype(float))
        log_variances = np.log(self.variances).sum(dtype=float)
        constant = self.variances.size * np.log(2 * np.pi * np.e)
        return len(self.mean) * log_volume + (log_variances + constant) / 2

    def times(self, matrix: np.ndarray) -> Gaussians:
        """The law of each row vector v_i times ``matrix``."""
        matrix = matrix.astype(self.mean.dtype)
        return Gaussians(self.mean @ matrix, matrix.T @ self.axes, self.variances)

    def scaled(self, variance_ratio: np.ndarray) -> Gaussians:
        """The law of √ratio_i v_i."""
        ratio = variance_ratio.astype(self.mean.dtype)[:, None]
        return Gaussians(self.mean * np.sqrt(ratio), self.axes, self.variances * ratio)


class Piece(NamedTuple):
    """Some n vectors of the design, and the targets' cells for them."""

    read: Callable[[], Any]  # the cells, (targets, n)
    shares: np.ndarray | None  # (n,) of the targets that have each cell, or None if all do
    design: Gaussians
    pull: np.ndarray  # (n, D) what the cells multiply: E[v_j], times any weight that G gives it


class Sums:
    """What a regression needs of its cells, from two passes that never form the G_i.

    ``total`` adds the sums over the pieces that other processes have.
    """

    def __init__(
        self, pieces: list[Piece], like: np.ndarray, total: Callable[[Any], Any] = lambda x: x
    ) -> None:
        self.pieces, self.total = pieces, total
        self.masked = [piece for piece in pieces if piece.shares is not None]
        self.spreads: dict[int, np.ndarray] = {}  # by piece: Σ_j mask_ij variances_j
        self.common = np.zeros((like.shape[1],) * 2, like.dtype)
        for piece in pieces:
            if piece.shares is None:
                self.common += piece.design.second_moment

    def average(self) -> np.ndarray:
        """The mean of G_i over the targets, (D, D)."""
        gram = self.common
        for _, shares, design, _ in self.masked:
            gram = gram + (design.mean.T * shares) @ design.mean
            gram = gram + (design.axes * (shares @ design.variances)) @ design.axes.T
        return self.total(gram)

    def at(self, means: np.ndarray, axes: np.ndarray) -> tuple[np.ndarray, ...]:
        """Σ_j x_ij E[v_j] and G_i means_i, (targets, D), and diag(axesᵀ G_i axes), (targets, r)."""
        linear, product = np.zeros_like(means), means @ self.common
        curvature = np.maximum((self.common @ axes * axes).sum(0), 0)
        for number, (read, shares, design, pull) in enumerate(self.pieces):
            cells = read()
            linear += cells.times(pull)
            if shares is not None:
                both = cells.mask_times(np.hstack([(design.mean @ axes) ** 2, design.variances]))
                along, spread = np.split(both, [axes.shape[1]], axis=1)
                product += cells.fitted(means, design.mean).times(design.mean)
                product += (means @ design.axes * spread) @ design.axes.T
                curvature = curvature + along + spread @ (design.axes.T @ axes) ** 2
                if number < KEPT_SPREADS:
                    self.spreads[number] = spread
        curvature = np.broadcast_to(curvature, (len(means), axes.shape[1]))
        return self.total(linear), self.total(product), self.total(curvature)

    def bend(self, directions: np.ndarray) -> np.ndarray:
        """directions_iᵀ G_i directions_i, (targets,)."""
        bend = np.vecdot(directions, directions @ self.common)
        for number, (read, shares, design, _) in enumerate(self.pieces):
            if shares is not None:
                cells, spread = read(), self.spreads.pop(number, None)
                spread = cells.mask_times(design.variances) if spread is None else spread
                bend += cells.fitted(directions, design.mean).squares()
                bend += np.vecdot((directions @ design.axes) ** 2, spread)
        return self.total(bend)


class Regression(NamedTuple):
    posterior: Gaussians
    explained: np.ndarray  # (targets,) the sum of squares less the expected squared residual


def regress(
    start: Gaussians, sums: Sums, weight: np.ndarray, prior: np.ndarray, keep_axes: bool
) -> Regression:
    """Improve each target's posterior, from ``start``.

    ``weight`` is the noise precision, (targets,) or (1,). ``prior`` is (D,) variances, where 0
    fixes a coordinate at its start.

    The variances are the best for the axes, and the mean takes the best step towards its optimum,
    so with ``keep_axes`` the bound cannot fall. Without holes, new axes give the exact posterior.
    """
    dtype = start.mean.dtype
    weight = weight.astype(dtype)
    precision = np.divide(1, prior, out=np.zeros(len(prior)), where=prior > 0).astype(dtype)
    axes = start.axes if keep_axes else common_axes(sums.average(), prior).astype(dtype)
    linear, product, curvature = sums.at(start.mean, axes)
    variances = 1 / (weight[:, None] * curvature + precision @ axes**2)

    residual = linear - product
    gradient = weight[:, None] * residual - start.mean * precision
    direction = (gradient @ axes * variances) @ axes.T
    bend = sums.bend(direction)
    step = np.vecdot(gradient, direction) / (
        weight * bend + direction**2 @ precision + np.finfo(dtype).tiny
    )
    explained = (
        np.vecdot(start.mean, linear + residual)
        + step * (2 * np.vecdot(direction, residual) - step * bend)
        - np.vecdot(variances, curvature)
    )
    return Regression(Gaussians(start.mean + step[:, None] * direction, axes, variances), explained)


def common_axes(gram: np.ndarray, prior: np.ndarray) -> np.ndarray:
    """Axes (D, r) along which both ``gram`` and the prior are diagonal."""
    whiten = np.diag(np.sqrt(prior))[:, prior > 0]
    return whiten @ np.linalg.eigh(whiten.T @ gram @ whiten)[1]
