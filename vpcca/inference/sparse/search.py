"""The closed-form solver: sweeps, and the moves that find the number of factors.

Dropping, merging and adding factors are proposals. Each is kept only if the bound ends higher.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Generator, Iterator
from itertools import combinations
from typing import NamedTuple

import numpy as np

from vpcca.inference.sparse.blocks import Blocks
from vpcca.inference.sparse.regression import Gaussians
from vpcca.inference.sparse.start import from_loadings, with_new_factors, without_factors
from vpcca.inference.sparse.variational import Settings, State, sweep, update_noise

FIRST_LIMIT = 20
MAX_FACTORS = 320  # when the user sets no limit
FULL = 0.75  # the share of the last new factors that must be in use for more to be offered
WORTH = 0.45  # the share of its cost that a factor must repay: the bound undervalues weak ones
FORESIGHT = 4  # sweeps over which the trend in that share is extended
ACTIVE = 0.01  # of the variance that a view's strongest factor explains
MIN_GAIN = 1e-5  # nats a cell
FAST = 2  # while each gain is this much less than the last, the end is near and worth reaching


class Limits(NamedTuple):
    n_factors: int | None
    n_private: int
    tolerance: float


def solve(
    data: Blocks,
    settings: Settings,
    limits: Limits,
    rng: np.random.Generator,
    start: State | None = None,
) -> Iterator[State]:
    """The best state so far, after each sweep."""
    most = max(1, min(limits.n_factors or MAX_FACTORS, data.n_rows - 1, data.widths.sum()))
    if start is None and limits.n_private:
        start = _with_private_columns(data, settings, limits, rng)
    elif start is None:
        size = most if limits.n_factors else min(FIRST_LIMIT, most)
        start = with_new_factors(data, without_factors(data, settings), size, settings, rng)

    # Each round climbs from a start, merges copies, and offers more factors if the last were used.
    best, n_old = start, 0
    while True:
        best = yield from _ascend(data, start, best, settings, limits.tolerance)
        n_offered, n_kept = _n_free(start), _n_free(best)
        while (merged := _with_copies_merged(data, best, settings)) is not None:
            before = best
            best = yield from _ascend(data, merged, best, settings, limits.tolerance)
            if best is before:
                break
        all_in_use = n_kept - n_old >= FULL * (n_offered - n_old)
        no_room = n_offered >= most and _n_free(best) == n_kept
        if best.n_factors == 1 and worth_of(best)[0] < WORTH:
            # The last factor is never dropped, so in pure noise it is offered zero loadings.
            yield from _ascend(data, _silenced(data, best, settings), best, settings, np.inf)
            return
        if no_room or not all_in_use or _n_free(best) <= n_old:
            return
        n_old = _n_free(best)
        room = min(max(2 * n_old, FIRST_LIMIT), most) - n_old
        start = with_new_factors(data, best, room, settings, rng)


def _ascend(
    data: Blocks, state: State, best: State, settings: Settings, tolerance: float
) -> Generator[State, None, State]:
    """Sweep until a sweep adds under ``tolerance`` of all that the factors have gained.

    New axes, hasty variances and dropped factors nearly always raise the bound, but need not. A
    sweep in which they did not is taken again without them, and less is then demanded of a factor.
    """
    baseline = sum(update_noise(data, v, x, settings)[1] for v, x in enumerate(data.squares))
    least = MIN_GAIN * data.n_cells
    proposal, gain, demand, last_worth = state, np.inf, WORTH, None
    while True:
        after = sweep(data, proposal, settings)
        if not np.isfinite(after.bound):
            raise FloatingPointError("The bound is not finite. Check the priors' parameters.")
        if after.bound < state.bound:
            after = sweep(data, state, settings, keep_axes=True)
            demand, last_worth = demand / 2, None
        best = after if after.bound > best.bound else best
        yield best
        last_gain, gain = gain, after.bound - state.bound
        levelled = gain <= least or last_gain / FAST < gain <= tolerance * (after.bound - baseline)
        worth = worth_of(after)
        trend = worth / FORESIGHT if last_worth is None else worth - last_worth
        keep = (worth > 1) | (worth + FORESIGHT * trend > demand)
        keep[worth.argmax()] = True
        if levelled and (keep.all() or demand < WORTH / 4) and after.n_factors == state.n_factors:
            return best
        state, last_worth = after, worth[keep]
        hasty = state._replace(prior=state.prior * state.haste)
        proposal = hasty if keep.all() else _with_factors(hasty, keep)


def worth_of(state: State) -> np.ndarray:
    """The evidence for each factor's loadings over the cost of its values.

    The evidence is the Savage–Dickey ratio against zero loadings, in each view that favours them.
    The noise is integrated out and the best feature left out, so a factor earns nothing by standing
    in for one feature's noise. The cost is the KL of the values from their prior.
    """
    n_factors = state.n_factors
    evidence, best_feature, cost = np.zeros(n_factors), np.zeros(n_factors), np.ones(n_factors)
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
    return (evidence - best_feature) / cost


def _with_factors(state: State, keep: np.ndarray) -> State:
    columns = np.pad(keep, (0, state.prior.shape[1] - len(keep)), constant_values=True)
    select = np.eye(len(columns))[:, columns]
    return state._replace(
        rows=[q.times(select) for q in state.rows],
        loadings=[q.times(select) for q in state.loadings],
        prior=state.prior[:, columns],
        allowed=state.allowed[:, keep],
    )


def _silenced(data: Blocks, state: State, settings: Settings) -> State:
    known = np.arange(state.prior.shape[1]) >= state.n_factors
    loadings = [Gaussians.at(q.mean * known) for q in state.loadings]
    return from_loadings(data, loadings, [1 / q.mean for q in state.noise], state.allowed, settings)


def _with_private_columns(
    data: Blocks, settings: Settings, limits: Limits, rng: np.random.Generator
) -> State:
    """Fit with every column free, and then hand the private ones to their views.

    Private columns from the start would copy a shared factor, and never give it up.
    """
    n_views, n_free = len(data.counts), limits.n_factors or MAX_FACTORS
    total = limits.n_factors and limits.n_factors + n_views * limits.n_private
    (state,) = deque(solve(data, settings, Limits(total, 0, limits.tolerance), rng), maxlen=1)
    strength = np.array([(q.mean[:, : state.n_factors] ** 2).mean(0) for q in state.loadings])
    is_shared = (strength > ACTIVE * strength.max(1, keepdims=True)).sum(0) > 1
    allowed, room = np.zeros_like(state.allowed), np.full(n_views, limits.n_private)
    for k in np.lexsort([-strength.sum(0), ~is_shared]):
        owner = strength[:, k].argmax()
        if n_free and (is_shared[k] or not room[owner]):
            allowed[:, k], n_free = True, n_free - 1
        elif room[owner]:
            allowed[owner, k] = True
            room[owner] -= 1
    state = _with_factors(state._replace(allowed=allowed), allowed.sum(0) > 0)
    columns = np.pad(state.allowed, [(0, 0), (0, data.n_known)], constant_values=True)
    loadings = [
        Gaussians.at(q.mean * uses) for q, uses in zip(state.loadings, columns, strict=True)
    ]
    noise = [1 / q.mean for q in state.noise]
    return from_loadings(data, loadings, noise, state.allowed, settings)


def _with_copies_merged(data: Blocks, state: State, settings: Settings) -> State | None:
    """Take out the directions in which factors are copies of each other, if there are any.

    When rows lack views, a shared factor can start as one copy for each view. Sweeps never join
    them, and the fit then fails to predict one view from the other. The sign of it is a direction
    with almost no variance among the rows that have both views.
    """
    free = np.flatnonzero(state.allowed.all(0))
    if len(data.rows) == 1 or len(free) < 2:
        return None
    copies, kept = 0, np.eye(len(free))
    groups = [{block.group for block in data.of_view(view)} for view in range(len(data.counts))]
    for both in {frozenset(first & second) for first, second in combinations(groups, 2)}:
        n_rows = sum(len(data.rows[group]) for group in both)
        if n_rows > len(free):
            moment = np.sum([state.rows[group].second_moment for group in sorted(both)], 0)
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


def _n_free(state: State) -> int:
    """How many factors every view may use."""
    return int(state.allowed.all(0).sum())
