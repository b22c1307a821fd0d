"""Where the closed-form solver starts: from no factor, an earlier fit, or added factors."""

from __future__ import annotations

import numpy as np

from vpcca.inference.sparse.blocks import Blocks
from vpcca.inference.sparse.regression import Gaussians
from vpcca.inference.sparse.variational import (
    Gamma,
    Settings,
    State,
    update_loadings,
    update_noise,
    update_rows,
)
from vpcca.model.ranks import total_array

OVERSAMPLING = 5
POWER_ITERATIONS = 3
SETTLING_STEPS = 4  # with holes, one step from zero leaves a regression short of its answer


def without_factors(data: Blocks, settings: Settings) -> State:
    """Each feature regressed on the covariates."""
    views = range(len(data.counts))
    state = State(
        rows=[Gaussians.at(known) for known in data.known],
        loadings=[Gaussians.at(np.zeros((p, data.n_known), data.dtype)) for p in data.widths],
        noise=[update_noise(data, view, data.squares[view], settings)[0] for view in views],
        prior=np.full((len(views), data.n_known), settings.offset_variance),
        allowed=np.empty((len(views), 0), bool),
    )
    if data.n_known > 1:
        for view in [*views] * SETTLING_STEPS:
            state.loadings[view], errors = update_loadings(data, state, view, keep_axes=False)
            state.noise[view] = update_noise(data, view, errors, settings)[0]
    return state


def from_loadings(
    data: Blocks,
    loadings: list[Gaussians],
    noise_variances: list[np.ndarray],
    allowed: np.ndarray,
    settings: Settings,
) -> State:
    """A state with these loadings, (features, D) by view, and the rows that they imply."""
    noise = []
    for view, variances in enumerate(noise_variances):
        noise.append(update_noise(data, view, variances * data.counts[view], settings)[0])
    prior = np.array([_column_variances(q, settings) for q in loadings])
    prior[:, : allowed.shape[1]] *= allowed
    prior[:, allowed.shape[1] :] = settings.offset_variance
    return with_rows(data, State([], loadings, noise, prior, allowed))


def with_rows(data: Blocks, state: State) -> State:
    """The state with the rows that its loadings and noise imply."""
    zeros = [Gaussians.at(np.pad(known, [(0, 0), (state.n_factors, 0)])) for known in data.known]
    rows = update_rows(data, state._replace(rows=zeros), keep_axes=False, n_steps=SETTLING_STEPS)
    return state._replace(rows=rows)


def with_new_factors(
    data: Blocks, state: State, n_new: int, settings: Settings, seed: int
) -> State:
    """Add up to ``n_new`` principal components of the residuals.

    As in probabilistic PCA, a component gets only what it has beyond the noise. With few features,
    whole components would take the noise for signal, and sweeps would never give it back.
    """
    left = data
    if any(q.mean.any() for q in state.loadings):
        left = data.less([q.mean for q in state.rows], [q.mean for q in state.loadings])
    precision = [noise.mean for noise in state.noise]
    scores = principal_rows(left, precision, n_new, np.random.default_rng(seed))
    slopes, strength = [], np.zeros(n_new)
    for view, tau in enumerate(precision):
        n_seen = float(data.counts[view].mean())
        slopes.append(left.project(scores, view) / n_seen)
        strength += np.maximum(
            (tau[:, None] * slopes[-1] ** 2).sum(0) - len(slopes[-1]) / n_seen, 0
        )
    keep = (strength > 1) | (np.arange(n_new) == strength.argmax())
    shrinkage = np.sqrt(1 - 1 / np.maximum(strength[keep], 1.1)).astype(data.dtype)

    loadings, noise, prior = [], [], []
    for view, (shape, rate) in enumerate(state.noise):
        new = slopes[view][:, keep] * shrinkage
        explained = np.vecdot(new, new) * data.counts[view].mean() ** 2 / data.n_rows
        explained = explained.sum() if settings.noise_by_view else explained
        loadings.append(Gaussians.at(np.hstack([new, state.loadings[view].mean])))
        noise.append(Gamma(shape, np.maximum(rate - explained / 2, rate / 20)))
        prior.append(_column_variances(Gaussians.at(new), settings))
    pairs = zip(scores, state.rows, strict=True)
    rows = [Gaussians.at(np.hstack([z[:, keep], q.mean])) for z, q in pairs]
    allowed = np.hstack([np.ones((len(prior), keep.sum()), bool), state.allowed])
    return State(rows, loadings, noise, np.hstack([prior, state.prior]), allowed)


def principal_rows(
    data: Blocks, precision: list[np.ndarray], n_factors: int, rng: np.random.Generator
) -> list[np.ndarray]:
    """The leading left singular vectors of the views side by side, by group, with unit variance.

    Each view is weighted so that its noise alone would have the same top singular value. A small
    view's factors would otherwise be lost in a large view's noise.
    """
    weights = []
    for counts, tau in zip(data.counts, precision, strict=True):
        edge = np.sqrt(counts.mean()) + np.sqrt(counts.sum() / data.n_rows)
        weights.append((tau / edge**2).astype(data.dtype)[:, None])
    basis = rng.standard_normal((len(data.present), n_factors + OVERSAMPLING), dtype=data.dtype)
    rows = [basis[numbers] for numbers in data.rows]
    del basis
    for _ in range(POWER_ITERATIONS):
        features = [weight * data.project(rows, view) for view, weight in enumerate(weights)]
        rows = _orthonormal(data.combine(features))
    return [group[:, :n_factors] * data.n_rows**0.5 for group in rows]


def _orthonormal(groups: list[np.ndarray]) -> list[np.ndarray]:
    """The left singular vectors of the stacked groups, strongest first, and zeros past the rank."""
    precise = (group.astype(float) for group in groups)
    squares, turn = np.linalg.eigh(total_array(sum(x.T @ x for x in precise)))
    real = squares > 1e-13 * squares[-1]
    turn *= real / np.sqrt(np.where(real, squares, 1))
    return [(group @ turn[:, ::-1]).astype(group.dtype) for group in groups]


def _column_variances(loadings: Gaussians, settings: Settings) -> np.ndarray:
    squares = loadings.second_moment.diagonal().astype(float)
    return (squares + 2 * settings.relevance_rate) / len(loadings.mean)
