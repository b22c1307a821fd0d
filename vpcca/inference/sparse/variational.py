"""One sweep of closed-form coordinate ascent on the sparse model's evidence lower bound.

The posterior is q(z) q(C) q(relevance) q(noise). Each row's vector u = (z, 1, covariates) holds
its K factors and then the known columns, so that the offsets are columns of C like any other.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.special import gammaln

from vpcca.inference.sparse.blocks import Block, Blocks
from vpcca.inference.sparse.regression import Gaussians, Piece, Sums, regress
from vpcca.inference.sparse.rotation import Moments, Relevance, best_rotation
from vpcca.model.ranks import total_array

MIN_NOISE = 1e-4  # of a feature's mean square: less is lost in single precision
ROTATION_STEPS, FIRST_ROTATION_STEPS = 2, 10
ROTATION_TOLERANCE = 1e-5  # nats a cell
MAX_HASTE = 5.0
SETTLED = 0.05  # a step of the factors, whose prior has a standard deviation of 1


class Settings(NamedTuple):
    """What the model fixes. With no ``noise_rate``, each view's is the best for the bound."""

    relevance_shape: float
    relevance_rate: float
    noise_shape: float
    noise_rate: float | None
    offset_variance: float
    noise_by_view: bool


class Gamma(NamedTuple):
    shape: np.ndarray
    rate: np.ndarray

    @property
    def mean(self) -> np.ndarray:
        return self.shape / self.rate


class State(NamedTuple):
    rows: list[Gaussians]  # by group: q(u), (rows, D)
    loadings: list[Gaussians]  # by view: q(C), (features, D)
    noise: list[Gamma]  # by view: q(precision), (features,) or (1,)
    prior: np.ndarray  # (views, D) 1 / E[relevance]
    allowed: np.ndarray  # (views, K) which factors each view may use
    bound: float = -np.inf  # until the first sweep
    haste: np.ndarray | float = 1.0  # where ``prior`` is heading, as a multiple of it

    @property
    def n_factors(self) -> int:
        return self.allowed.shape[1]


def sweep(data: Blocks, state: State, settings: Settings, keep_axes: bool = False) -> State:
    """Update every part of the posterior once. With ``keep_axes`` the bound cannot fall."""
    rows = update_rows(data, state, keep_axes)
    state = state._replace(rows=rows)
    loadings, noise, bound = [], [], 0.0
    for view, before in enumerate(state.noise):
        posterior, errors = update_loadings(data, state, view, keep_axes)
        precision, fit = update_noise(data, view, errors, settings, before)
        loadings.append(posterior)
        noise.append(precision)
        bound += fit

    relevance = Relevance(state.allowed, data.widths, *settings[:2], settings.offset_variance)
    moments = Moments(
        second_moment(rows, len(state.prior[0])),
        np.array([q.second_moment for q in loadings], dtype=float),
    )
    haste = _haste(loadings, state.prior, relevance, moments)
    n_steps = ROTATION_STEPS if np.isfinite(state.bound) else FIRST_ROTATION_STEPS
    rotation, moments = best_rotation(
        moments, relevance, data.n_rows, n_steps, ROTATION_TOLERANCE * data.n_cells
    )
    inverse = np.linalg.inv(rotation)
    for group, q in enumerate(rows):  # in place, as the rows' factors may be most of the memory
        rows[group] = q.times(inverse.T)
    loadings = [q.times(rotation) for q in loadings]

    bound += total_array(sum(q.entropy() for q in rows)) + sum(q.entropy() for q in loadings)
    bound += _prior_constant(data, relevance) - relevance.penalty(moments)
    return State(rows, loadings, noise, relevance.variances(moments), state.allowed, bound, haste)


def update_rows(data: Blocks, state: State, keep_axes: bool, n_steps: int = 1) -> list[Gaussians]:
    """q(z) given the rest. Only rows with holes gain from more steps than one."""
    precision = [noise.mean.astype(data.dtype) for noise in state.noise]
    whitened = [q.scaled(tau) for q, tau in zip(state.loadings, precision, strict=True)]
    weighted = [q.mean * tau[:, None] for q, tau in zip(state.loadings, precision, strict=True)]
    prior = np.repeat([1.0, 0.0], [state.n_factors, data.n_known])
    rows = []
    for group, q in zip(data.groups, state.rows, strict=True):
        blocks = map(Block.held, group)
        pieces = [
            Piece(b.read, b.feature_shares, whitened[b.view], weighted[b.view]) for b in blocks
        ]
        sums = Sums(pieces, q.mean)
        for _ in range(n_steps if sums.masked else 1):
            before, q = q, regress(q, sums, np.ones(1), prior, keep_axes).posterior
            if n_steps > 1 and np.square(q.mean - before.mean).mean() < SETTLED**2:
                break
        if not sums.masked:  # all rows have the same variances, so one copy will do
            q = replace(q, variances=np.broadcast_to(q.variances[0].copy(), q.variances.shape))
        rows.append(q)
    return rows


def update_loadings(
    data: Blocks, state: State, view: int, keep_axes: bool
) -> tuple[Gaussians, np.ndarray]:
    """q(C_v) given the rest, and each feature's expected sum of squared residuals."""

    def piece(block: Block) -> Piece:
        q = state.rows[block.group]
        return Piece(lambda: block.read().T, block.row_shares, q, q.mean)

    start, precision = state.loadings[view], state.noise[view].mean
    sums = Sums(list(map(piece, data.of_view(view))), start.mean, total_array)
    fit = regress(start, sums, precision, state.prior[view], keep_axes)
    return fit.posterior, np.maximum(data.squares[view] - fit.explained, 0)


def second_moment(rows: list[Gaussians], width: int) -> np.ndarray:
    """Σ_n E[u_n u_nᵀ] over these groups, and those that the other processes give."""
    return total_array(sum((q.second_moment for q in rows), np.zeros((width, width))))


def update_noise(
    data: Blocks, view: int, errors: np.ndarray, settings: Settings, before: Gamma | None = None
) -> tuple[Gamma, float]:
    """q(precision) given the rest, and E log p(x) less the KL of that posterior from its prior."""
    totals = np.array([data.counts[view], data.squares[view], errors])
    counts, squares, errors = totals.sum(1, keepdims=True) if settings.noise_by_view else totals
    least = MIN_NOISE * (squares + (counts + 1) / 100) / 2
    a = settings.noise_shape
    if before is None:
        before = Gamma(counts.sum(keepdims=True), (errors + least).sum(keepdims=True))
    b = noise_rate(before, settings)
    shape, best = a + counts / 2, b + errors / 2
    rate = np.maximum(best, least)
    terms = gammaln(shape) - shape * (np.log(rate) + best / rate - 1)
    constant = len(terms) * (a * np.log(b) - gammaln(a)) - counts.sum() * np.log(2 * np.pi) / 2
    return Gamma(shape, rate), terms.sum() + constant


def noise_rate(noise: Gamma, settings: Settings) -> float:
    """The rate b of a view's noise prior: the user's, or the best for this posterior."""
    return settings.noise_rate or settings.noise_shape / noise.mean.mean()


def _haste(
    loadings: list[Gaussians], prior: np.ndarray, relevance: Relevance, moments: Moments
) -> np.ndarray:
    """A Fisher-scoring step for each ARD variance, as a multiple of the plain update.

    The plain update takes an unused column to zero like 1 / sweeps. The share γ of a column that
    the data determines tells how much further to go: 1 / γ² times as far.
    """
    allowed, widths, shape, rate, _ = relevance
    factors = np.s_[:, : allowed.shape[1]]
    old = np.where(allowed, prior[factors], 1)
    new = np.where(allowed, relevance.variances(moments)[factors], 1)
    determined = 1 - np.array([q.axes**2 @ q.variances.mean(0) for q in loadings])[factors] / old
    curvature = determined**2 + (2 * shape + 4 * rate / old) / widths[:, None]
    target = old + (new - old) / np.minimum(1.2 * curvature, 1)
    haste = np.ones(prior.shape)
    haste[factors] = np.clip(target / new, 1 / MAX_HASTE, MAX_HASTE)
    return haste


def _prior_constant(data: Blocks, relevance: Relevance) -> float:
    """What `Relevance.penalty` leaves out of E log p(z) + E log p(C) − KL(q(relevance) ‖ p)."""
    allowed, widths, a, b, known_variance = relevance
    column = a * np.log(b) - gammaln(a) + gammaln(a + widths / 2) - widths * np.log(2 * np.pi) / 2
    known = widths.sum() * data.n_known * np.log(2 * np.pi * known_variance)
    factors = data.n_rows * allowed.shape[1] * np.log(2 * np.pi)
    return column @ allowed.sum(1) - (known + factors) / 2
