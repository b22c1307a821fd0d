"""Many Bayesian regressions at once, each on its own subset of one uncertain design.

Both halves of a sweep are this problem: every row on the loadings of the cells it has, and every
feature on the factors of the rows that have it. Target i has the posterior precision

    Λ_i = weight_i G_i + diag(1 / prior),    G_i = Σ_j mask_ij E[v_j v_jᵀ].

The posteriors share their axes and each has its own variances along them. Without holes that
family holds the exact answer. With holes it costs O(cells · K) where full covariances would cost
O(cells · K²), and no K × K matrix is ever stored for a row or a feature.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np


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


class Grams:
    """The matrices G_i = Σ_j mask_ij E[v_j v_jᵀ], as operations that never form them.

    ``parts`` pairs each piece of the design with its (targets, n) mask, or None for all ones.
    """

    def __init__(self, parts: list[tuple[np.ndarray | None, Gaussians]]) -> None:
        design = parts[0][1].mean
        self.common = np.zeros((design.shape[1],) * 2, design.dtype)
        self.masked = []
        for mask, source in parts:
            if mask is None:
                self.common += source.second_moment
            else:
                self.masked.append((mask, source, mask @ source.variances))

    def times(self, vectors: np.ndarray) -> np.ndarray:
        """G_i vectors_i, (targets, D)."""
        total = vectors @ self.common
        for mask, source, spread in self.masked:
            cells = np.matmul(vectors, source.mean.T, out=np.empty_like(mask))
            cells *= mask
            total += cells @ source.mean
            total += (vectors @ source.axes * spread) @ source.axes.T
        return total

    def along(self, axes: np.ndarray) -> np.ndarray:
        """diag(axesᵀ G_i axes), (targets, r), or (r,) when it is the same for all."""
        total = np.maximum((self.common @ axes * axes).sum(0), 0)
        for mask, source, spread in self.masked:
            total = total + mask @ (source.mean @ axes) ** 2 + spread @ (source.axes.T @ axes) ** 2
        return total

    def average(self) -> np.ndarray:
        """The mean of G_i over the targets, (D, D)."""
        total = self.common
        for mask, source, spread in self.masked:
            share = np.full(len(mask), 1 / len(mask), mask.dtype)
            total = total + (source.mean.T * (share @ mask)) @ source.mean
            total = total + (source.axes * (share @ spread)) @ source.axes.T
        return total


class Regression(NamedTuple):
    posterior: Gaussians
    explained: np.ndarray  # (targets,) the sum of squares less the expected squared residual


def regress(
    start: Gaussians,
    linear: np.ndarray,
    grams: Grams,
    weight: np.ndarray,
    prior: np.ndarray,
    keep_axes: bool,
) -> Regression:
    """Improve each target's posterior, from ``start``.

    ``linear`` is (targets, D) with rows Σ_j x_ij E[v_j], and ``weight`` (targets,) or (1,) the
    noise precision. ``prior`` is (D,) variances, where 0 fixes a coordinate at its start.

    The variances are the best for the axes, and the mean takes the best step towards its optimum,
    so with ``keep_axes`` the bound cannot fall. Without holes, new axes give the exact posterior.
    """
    dtype = linear.dtype
    weight = weight.astype(dtype)
    precision = np.divide(1, prior, out=np.zeros(len(prior)), where=prior > 0).astype(dtype)
    axes = start.axes if keep_axes else common_axes(grams.average(), prior).astype(dtype)
    curvature = grams.along(axes)
    variances = np.empty((len(linear), axes.shape[1]), dtype)
    variances[:] = 1 / (weight[:, None] * curvature + precision @ axes**2)

    residual = linear - grams.times(start.mean)
    gradient = weight[:, None] * residual - start.mean * precision
    direction = (gradient @ axes * variances) @ axes.T
    bend = np.vecdot(direction, grams.times(direction))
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
