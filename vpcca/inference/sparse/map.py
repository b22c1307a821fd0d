"""The paper's estimator: eq. 6 with eq. 7, minimised by majorisation–minimisation.

Eq. 6 has no minimum as printed: trading a constant c between a factor and its loadings changes it
by (Σ P_v − N) log c. So each factor is held at ‖Z_i‖² = N, which makes its own term a constant.
Holes are filled with their present predictions, which is one more majorisation.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

import numpy as np

from vpcca.inference.sparse.blocks import Blocks
from vpcca.inference.sparse.start import SETTLING_STEPS
from vpcca.inference.sparse.variational import State
from vpcca.model.ranks import total_array


class Penalties(NamedTuple):
    a: float
    b: np.ndarray  # (views,)
    alpha: float


class Point(NamedTuple):
    rows: np.ndarray  # (rows, K + known) the factors, then the known columns, group after group
    loadings: list[np.ndarray]  # by view: (features, K + known)
    variances: np.ndarray  # (views,) the paper's σ
    allowed: np.ndarray  # (views, K)
    objective: float = np.inf
    change: float = np.inf  # of C Z in the last sweep, as a share of its size


def objective(data: Blocks, point: Point, errors: np.ndarray, penalties: Penalties) -> float:
    """Eq. 6 with eq. 7, given each view's sum of squared residuals."""
    (a, b, alpha), n_factors = penalties, point.allowed.shape[1]
    noise = (_cells(data) / 2 + a - 1) * np.log(point.variances) + (
        errors / 2 + b
    ) / point.variances
    column_norms = np.array([np.linalg.norm(c[:, :n_factors], axis=0) for c in point.loadings])
    factors = n_factors * data.n_rows * np.log(np.sqrt(data.n_rows) + alpha)
    columns = data.widths[:, None] * np.log(column_norms + alpha) * point.allowed
    return noise.sum() + factors + columns.sum()


def from_state(data: Blocks, state: State) -> Point:
    """A closed-form fit's means, with each factor on its sphere."""
    rows = np.vstack([q.mean for q in state.rows], dtype=float)
    factors = rows[:, : state.n_factors]
    factors[:, total_array(np.vecdot(factors.T, factors.T)) == 0] = 1
    factors /= np.sqrt(total_array(np.vecdot(factors.T, factors.T)) / data.n_rows)
    loadings = [q.mean.astype(float) for q in state.loadings]
    variances = np.array([1 / noise.mean.item() for noise in state.noise])
    return Point(rows, loadings, variances, state.allowed)


def settled(data: Blocks, point: Point, near: np.ndarray) -> Point:
    """The point with the factors that its loadings imply, found from some ``near`` them."""
    point = point._replace(rows=near, objective=np.inf)
    for _ in range(SETTLING_STEPS):
        point = point._replace(rows=update_factors(_residuals(data, point), point))
    return point


def solve(data: Blocks, penalties: Penalties, tolerance: float, point: Point) -> Iterator[Point]:
    """Each further sweep's point, until C Z changes by under ``tolerance`` of its size."""
    (a, b, alpha), left = penalties, _residuals(data, point)
    while point.change >= tolerance:
        after = point._replace(loadings=update_loadings(left, point, alpha))
        after = after._replace(rows=update_factors(_residuals(data, after), after))
        left = _residuals(data, after)
        errors = np.zeros(len(point.loadings))
        for block in chain(*left.groups):
            errors[block.view] += block.read().squares().sum(dtype=float)
        errors = total_array(errors)
        after = after._replace(variances=(errors / 2 + b) / (_cells(data) / 2 + a - 1))
        value = objective(data, after, errors, penalties)
        if value > point.objective:  # only rounding is left
            return
        point = after._replace(objective=value, change=_change(point, after))
        yield point


def update_loadings(left: Blocks, point: Point, alpha: float) -> list[np.ndarray]:
    """Minimise eq. 9 over each column of C in turn, by a group soft threshold."""
    gram, n_factors = total_array(point.rows.T @ point.rows), point.allowed.shape[1]
    rows = left.split(point.rows.astype(left.dtype))
    updated = []
    for view, old in enumerate(point.loadings):
        new, pull = old.copy(), left.project(rows, view).astype(float)
        weights = len(old) / (np.linalg.norm(old, axis=0) + alpha)  # the tangent of eq. 8
        for k in np.flatnonzero(point.allowed[view]):
            free = old[:, k] + (pull[:, k] - (new - old) @ gram[k]) / gram[k, k]
            threshold = weights[k] * point.variances[view] / gram[k, k]
            new[:, k] = free * (1 - threshold / max(np.linalg.norm(free), threshold))
        known = np.s_[n_factors:]
        rest = pull[:, known] - (new - old) @ gram[:, known]
        new[:, known] += rest @ np.linalg.pinv(gram[known, known], rcond=1e-6, hermitian=True)
        updated.append(new)
    return updated


def update_factors(left: Blocks, point: Point) -> np.ndarray:
    """Minimise eq. 9 over each factor in turn, on the sphere ‖Z_i‖² = N."""
    weighted = [c / sigma for c, sigma in zip(point.loadings, point.variances, strict=True)]
    gram = np.sum([w.T @ c for w, c in zip(weighted, point.loadings, strict=True)], 0)
    weighted = [w.astype(left.dtype) for w in weighted]
    pull = np.vstack(left.combine(weighted))
    new = point.rows.copy()
    target = pull + point.rows @ gram
    for k in range(point.allowed.shape[1]):
        best = target[:, k] - new @ gram[k] + gram[k, k] * new[:, k]
        if squares := total_array(best @ best):
            new[:, k] = best * np.sqrt(left.n_rows / squares)
    return new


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
        return np.vdot(
            total_array(first.rows.T @ second.rows), np.sum([c.T @ d for c, d in pairs], 0)
        )

    size = inner(new, new)
    return np.sqrt(abs(size - 2 * inner(old, new) + inner(old, old)) / max(size, 1e-300))
