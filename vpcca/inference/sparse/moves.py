"""What a factor is worth, and the ways to drop, merge or confine factors."""

from __future__ import annotations

from itertools import combinations

import numpy as np

from vpcca.inference.sparse.blocks import Blocks
from vpcca.inference.sparse.regression import Gaussians
from vpcca.inference.sparse.start import from_loadings
from vpcca.inference.sparse.variational import Settings, State, second_moment
from vpcca.model.ranks import total_array

ACTIVE = 0.01  # of the variance that a view's strongest factor explains


def worth_of(state: State) -> np.ndarray:
    """The evidence for each factor's loadings over the cost of its values.

    The evidence is the Savage–Dickey ratio against zero loadings, in each view that favours them.
    The noise is integrated out and the best feature left out, so a factor earns nothing by standing
    in for one feature's noise. The cost is the KL of the values from their prior.
    """
    n_factors = state.n_factors
    evidence, best_feature, cost = np.zeros(n_factors), np.zeros(n_factors), np.zeros(n_factors)
    for view, q in enumerate(state.loadings):
        used, dof = np.flatnonzero(state.allowed[view]), 2 * state.noise[view].shape[:, None]
        variances, dof = q.marginal_variances[:, used], dof.astype(q.mean.dtype)
        fit = dof * np.log1p(q.mean[:, used] ** 2 / (variances * dof))
        occam = len(variances) * np.log(state.prior[view, used]) - np.log(variances).sum(0)
        evidence[used] += np.maximum(fit.sum(0) - occam, 0) / 2
        best_feature[used] = np.maximum(best_feature[used], fit.max(0, initial=0) / 2)
    for q in state.rows:
        variances = q.marginal_variances[:, :n_factors]
        cost += (q.mean[:, :n_factors] ** 2 + variances - np.log(variances) - 1).sum(0) / 2
    return (evidence - best_feature) / (1 + total_array(cost))


def with_factors(state: State, keep: np.ndarray) -> State:
    columns = np.pad(keep, (0, state.prior.shape[1] - len(keep)), constant_values=True)
    select = np.eye(len(columns))[:, columns]
    return state._replace(
        rows=[q.times(select) for q in state.rows],
        loadings=[q.times(select) for q in state.loadings],
        prior=state.prior[:, columns],
        allowed=state.allowed[:, keep],
    )


def silenced(data: Blocks, state: State, settings: Settings) -> State:
    known = np.arange(state.prior.shape[1]) >= state.n_factors
    loadings = [Gaussians.at(q.mean * known) for q in state.loadings]
    return from_loadings(data, loadings, [1 / q.mean for q in state.noise], state.allowed, settings)


def with_private_columns(
    data: Blocks, state: State, settings: Settings, n_free: int, n_private: int
) -> State:
    """Keep up to ``n_free`` columns for all views, and hand up to ``n_private`` to each alone."""
    strength = np.array([(q.mean[:, : state.n_factors] ** 2).mean(0) for q in state.loadings])
    is_shared = (strength > ACTIVE * strength.max(1, keepdims=True)).sum(0) > 1
    allowed, room = np.zeros_like(state.allowed), np.full(len(strength), n_private)
    for k in np.lexsort([-strength.sum(0), ~is_shared]):
        owner = strength[:, k].argmax()
        if n_free and (is_shared[k] or not room[owner]):
            allowed[:, k], n_free = True, n_free - 1
        elif room[owner]:
            allowed[owner, k] = True
            room[owner] -= 1
    state = with_factors(state._replace(allowed=allowed), allowed.sum(0) > 0)
    columns = np.pad(state.allowed, [(0, 0), (0, data.n_known)], constant_values=True)
    loadings = [
        Gaussians.at(q.mean * uses) for q, uses in zip(state.loadings, columns, strict=True)
    ]
    noise = [1 / q.mean for q in state.noise]
    return from_loadings(data, loadings, noise, state.allowed, settings)


def with_copies_merged(data: Blocks, state: State, settings: Settings) -> State | None:
    """Take out the directions in which factors are copies of each other, if there are any.

    When rows lack views, a shared factor can start as one copy for each view. Sweeps never join
    them, and the fit then fails to predict one view from the other. The sign of it is a direction
    with almost no variance among the rows that have both views.
    """
    free = np.flatnonzero(state.allowed.all(0))
    if data.present.all() or len(free) < 2:
        return None
    copies, kept = 0, np.eye(len(free))
    views = [{block.view for block in group} for group in data.groups]
    for pair in combinations(range(len(data.counts)), 2):
        both = [q for q, has in zip(state.rows, views, strict=True) if has.issuperset(pair)]
        n_rows = total_array(sum(len(q.mean) for q in both))
        if len(free) < n_rows < data.n_rows:
            moment = second_moment(both, state.prior.shape[1])
            variances, directions = np.linalg.eigh(moment[np.ix_(free, free)] / n_rows)
            # A fifth of the least variance that chance would give (Marchenko and Pastur).
            n_null = (variances < (1 - np.sqrt(len(free) / n_rows)) ** 2 / 5).sum()
            if copies < n_null < len(free):
                copies, kept = n_null, directions[:, n_null:]
    if not copies:
        return None
    identity = np.eye(state.prior.shape[1])
    basis = np.hstack([identity[:, free] @ kept, np.delete(identity, free, axis=1)])
    loadings = [Gaussians.at(q.times(basis).mean) for q in state.loadings]
    allowed = np.hstack([state.allowed[:, free[copies:]], np.delete(state.allowed, free, axis=1)])
    return from_loadings(data, loadings, [1 / q.mean for q in state.noise], allowed, settings)
