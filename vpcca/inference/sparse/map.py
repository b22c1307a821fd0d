"""The paper's estimator: eq. 6 with eq. 7, minimised by majorisation–minimisation.

Eq. 6 has no minimum as printed: trading a constant c between a factor and its loadings changes it
by (Σ P_v − N) log c. So each factor is held at ‖Z_i‖² = N, which makes its own term a constant.
Holes are filled with their present predictions, which is one more majorisation.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from vpcca.inference.sparse.blocks import Blocks


class Penalties(NamedTuple):
    a: float
    b: np.ndarray  # (views,)
    alpha: float


class Point(NamedTuple):
    rows: np.ndarray  # (rows, K + known) the factors, then the known columns, group after group
    loadings: list[np.ndarray]  # by view: (features, K + known)
    variances: np.ndarray  # (views,) the paper's σ
    allowed: np.ndarray  # (views, K)


def objective(data: Blocks, point: Point, errors: np.ndarray, penalties: Penalties) -> float:
    """Eq. 6 with eq. 7, given each view's sum of squared residuals."""
    (a, b, alpha), n_factors = penalties, point.allowed.shape[1]
    noise = (_cells(data) / 2 + a - 1) * np.log(point.variances) + (
        errors / 2 + b
    ) / point.variances
    factor_norms = np.linalg.norm(point.rows[:, :n_factors], axis=0)
    column_norms = np.array([np.linalg.norm(c[:, :n_factors], axis=0) for c in point.loadings])
    factors = data.n_rows * np.log(factor_norms + alpha)
    columns = data.widths[:, None] * np.log(column_norms + alpha) * point.allowed
    return noise.sum() + factors.sum() + columns.sum()


def solve(
    data: Blocks, start: Point, penalties: Penalties, tolerance: float
) -> Iterator[tuple[Point, float]]:
    """Each sweep's point and objective, until C Z changes by under ``tolerance`` of its size."""
    point = start._replace(rows=_pinned(start.rows, start.allowed.shape[1]))
    residuals, value = _residuals(data, point), np.inf
    while True:
        after = point._replace(loadings=update_loadings(residuals, point, penalties.alpha))
        after = after._replace(rows=update_factors(_residuals(data, after), after))
        residuals = _residuals(data, after)
        errors = np.zeros(len(point.loadings))
        for block in residuals.blocks:
            errors[block.view] += np.einsum("nj,nj->", block.values, block.values, dtype=float)
        a, b, _ = penalties
        after = after._replace(variances=(errors / 2 + b) / (_cells(data) / 2 + a - 1))
        before, value = value, objective(data, after, errors, penalties)
        if value > before:  # only rounding is left
            return
        yield after, value
        if _change(point, after) < tolerance:
            return
        point = after


def update_loadings(residuals: Blocks, point: Point, alpha: float) -> list[np.ndarray]:
    """Minimise eq. 9 over each column of C in turn, by a group soft threshold."""
    gram, n_factors = point.rows.T @ point.rows, point.allowed.shape[1]
    rows = residuals.split(point.rows.astype(residuals.dtype))
    updated = []
    for view, old in enumerate(point.loadings):
        new, pull = old.copy(), residuals.project(rows, view).astype(float)
        weights = len(old) / (np.linalg.norm(old, axis=0) + alpha)  # the tangent of eq. 8
        for k in np.flatnonzero(point.allowed[view]):
            free = old[:, k] + (pull[:, k] - (new - old) @ gram[k]) / gram[k, k]
            threshold = weights[k] * point.variances[view] / gram[k, k]
            new[:, k] = free * (1 - threshold / max(np.linalg.norm(free), threshold))
        known = np.s_[n_factors:]
        left = pull[:, known] - (new - old) @ gram[:, known]
        new[:, known] += left @ np.linalg.pinv(gram[known, known], rcond=1e-6, hermitian=True)
        updated.append(new)
    return updated


def update_factors(residuals: Blocks, point: Point) -> np.ndarray:
    """Minimise eq. 9 over each factor in turn, on the sphere ‖Z_i‖² = N."""
    weighted = [c / sigma for c, sigma in zip(point.loadings, point.variances, strict=True)]
    gram = np.sum([w.T @ c for w, c in zip(weighted, point.loadings, strict=True)], 0)
    weighted = [w.astype(residuals.dtype) for w in weighted]
    pull = np.vstack([residuals.combine(weighted, g) for g in range(len(residuals.rows))])
    old, new = point.rows, point.rows.copy()
    for k in range(point.allowed.shape[1]):
        best = pull[:, k] - (new - old) @ gram[k] + gram[k, k] * old[:, k]
        if best.any():
            new[:, k] = best * np.sqrt(len(best) / (best @ best))
    return new


def _pinned(rows: np.ndarray, n_factors: int) -> np.ndarray:
    rows = rows.astype(float)
    rows[:, np.flatnonzero(~rows[:, :n_factors].any(0))] = 1
    rows[:, :n_factors] /= np.sqrt((rows[:, :n_factors] ** 2).mean(0))
    return rows


def _residuals(data: Blocks, point: Point) -> Blocks:
    loadings = [c.astype(data.dtype) for c in point.loadings]
    return data.less(data.split(point.rows.astype(data.dtype)), loadings)


def _cells(data: Blocks) -> np.ndarray:
    """P_v N, less the holes."""
    return np.array([counts.sum() for counts in data.counts])


def _change(old: Point, new: Point) -> float:
    """‖C Z − C' Z'‖ / ‖C' Z'‖, without forming either."""

    def inner(first: Point, second: Point) -> float:
        pairs = zip(first.loadings, second.loadings, strict=True)
        return np.vdot(first.rows.T @ second.rows, np.sum([c.T @ d for c, d in pairs], 0))

    size = inner(new, new)
    return np.sqrt(abs(size - 2 * inner(old, new) + inner(old, old)) / max(size, 1e-300))
