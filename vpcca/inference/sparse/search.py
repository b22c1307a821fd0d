"""The closed-form solver: sweeps, and the search for the number of factors.

Dropping, merging and adding factors are proposals. Each is kept only if the bound ends higher.
A `Search` holds all that the solver knows after a sweep, so it can go on from any of them.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np

from vpcca.inference.sparse import moves
from vpcca.inference.sparse.blocks import Blocks
from vpcca.inference.sparse.start import with_new_factors, with_rows, without_factors
from vpcca.inference.sparse.variational import Settings, State, sweep, update_noise

SWEEPS, TOLERANCE = 1000, 3e-3  # the closed form's defaults, and always those of a start
FIRST_LIMIT = 20
MAX_FACTORS = 320  # when the user sets no limit
OFFER_CELLS, MIN_OFFER = 2**23, 8  # rows × factors added at once, since most may prove spare
FULL = 0.75  # the share of the last new factors that must be in use for more to be offered
WORTH = 0.45  # the share of its cost that a factor must repay: the bound undervalues weak ones
FORESIGHT = 4  # sweeps over which the trend in that share is extended
MIN_GAIN = 1e-5  # nats a cell
FAST = 2  # while each gain is this much less than the last, the end is near and worth reaching


class Limits(NamedTuple):
    n_factors: int | None
    n_private: int
    tolerance: float


class Climb(NamedTuple):
    """The sweeps that follow one proposal."""

    move: Literal["offer", "merge", "silence"]
    state: State
    gain: float = np.inf  # of the last sweep
    demand: float = WORTH
    worth: np.ndarray | None = None
    keep: np.ndarray | None = None  # the factors that the next sweep takes
    is_over: bool = False


class Search(NamedTuple):
    """Each round climbs from an offer of factors, then from any merges of copies among them."""

    best: State
    climb: Climb
    seed: int
    floor: float  # the bound before this round
    n_old: int  # the free factors before this round's offer, with it, and after its climb
    n_offered: int
    n_kept: int = 0
    has_gained: bool = False  # whether ``best`` is from this climb


def begin(
    data: Blocks, settings: Settings, limits: Limits, seed: int, start: State | None = None
) -> Search:
    """A search from ``start``, or else from principal components."""
    if start is not None:  # it was no offer for these rows, so one follows whatever it loses
        return Search(start, Climb("offer", start), seed, -np.inf, 0, 0)
    if limits.n_private:
        # Private columns from the start would copy a shared factor, and never give it up.
        total = limits.n_factors and limits.n_factors + len(data.counts) * limits.n_private
        all_free = Limits(total, 0, limits.tolerance)
        (last,) = deque(solve(data, settings, all_free, begin(data, settings, all_free, seed)), 1)
        n_free = limits.n_factors or MAX_FACTORS
        start = moves.with_private_columns(data, last.best, settings, n_free, limits.n_private)
    else:
        size = min(limits.n_factors or FIRST_LIMIT, _most(data, limits))
        start = with_new_factors(data, without_factors(data, settings), size, settings, seed)
    return Search(start, Climb("offer", start), seed, -np.inf, 0, _n_free(start))


def solve(data: Blocks, settings: Settings, limits: Limits, search: Search) -> Iterator[Search]:
    """The search after each further sweep."""
    baseline = _baseline(data, settings)
    while True:
        if search.climb.is_over:
            if (following := _next_move(data, settings, limits, search)) is None:
                return
            search = following
            del following  # or its rows would stay in memory
        search = search._replace(climb=_climbed(data, settings, search.climb, limits, baseline))
        if search.climb.state.bound > search.best.bound:
            search = search._replace(best=search.climb.state, has_gained=True)
        yield search


def settled(data: Blocks, search: Search) -> Search:
    """The search with the rows that its loadings imply."""
    best, state = search.best, with_rows(data, search.climb.state)
    best = state if best.bound == state.bound else with_rows(data, best)
    return search._replace(best=best, climb=search.climb._replace(state=state))


def found_nothing(state: State) -> bool:
    """Whether the last factor, which is never dropped, does not repay its cost."""
    return state.n_factors == 1 and moves.worth_of(state)[0] < WORTH


def _climbed(
    data: Blocks, settings: Settings, climb: Climb, limits: Limits, baseline: float
) -> Climb:
    """One sweep. It is the last if it adds under the tolerance of all that factors have gained.

    New axes, hasty variances and dropped factors nearly always raise the bound, but need not. A
    sweep in which they did not is taken again without them, and less is then demanded of a factor.
    """
    move, state, last_gain, demand, last_worth, keep, _ = climb
    proposal = state._replace(prior=state.prior * state.haste)
    if keep is not None and not keep.all():
        proposal = moves.with_factors(proposal, keep)
    after = sweep(data, proposal, settings)
    if not np.isfinite(after.bound):
        raise FloatingPointError("The bound is not finite. Check the priors' parameters.")
    if after.bound < state.bound:
        del proposal, after
        after = sweep(data, state, settings, keep_axes=True)
        demand, last_worth = demand / 2, None

    gain = after.bound - state.bound
    enough = np.inf if move == "silence" else limits.tolerance * (after.bound - baseline)
    levelled = gain <= MIN_GAIN * data.n_cells or last_gain / FAST < gain <= enough
    worth = moves.worth_of(after)
    trend = worth / FORESIGHT if last_worth is None else worth - last_worth
    keep = (worth > 1) | (worth + FORESIGHT * trend > demand)
    keep[worth.argmax()] = True
    is_steady = (keep.all() or demand < WORTH / 4) and after.n_factors == state.n_factors
    return Climb(move, after, gain, demand, worth[keep], keep, bool(levelled and is_steady))


def _next_move(data: Blocks, settings: Settings, limits: Limits, search: Search) -> Search | None:
    """Merge copies while that helps. Then offer more factors, if the last were of use."""
    best, move, n_free = search.best, search.climb.move, _n_free(search.best)
    if move == "silence":
        return None
    if move == "offer":
        search = search._replace(n_kept=n_free)
    may_merge = move == "offer" or search.has_gained
    if may_merge and (merged := moves.with_copies_merged(data, best, settings)):
        return search._replace(climb=Climb("merge", merged), has_gained=False)
    if found_nothing(best):
        return search._replace(climb=Climb("silence", moves.silenced(data, best, settings)))

    most, (_, _, seed, floor, n_old, n_offered, n_kept, _) = _most(data, limits), search
    all_in_use = n_kept - n_old >= FULL * (n_offered - n_old)
    no_room = n_free >= most or (n_offered >= most and n_free == n_kept)
    gained = best.bound - floor > limits.tolerance * (best.bound - _baseline(data, settings))
    if no_room or not (all_in_use and gained) or n_free <= n_old:
        return None
    room = min(max(2 * n_free, FIRST_LIMIT), most) - n_free
    room = min(room, max(OFFER_CELLS // data.n_rows, MIN_OFFER))
    start = with_new_factors(data, best, room, settings, seed + n_free)
    return Search(best, Climb("offer", start), seed, best.bound, n_free, _n_free(start))


def _baseline(data: Blocks, settings: Settings) -> float:
    """The bound of noise alone."""
    return sum(update_noise(data, v, x, settings)[1] for v, x in enumerate(data.squares))


def _most(data: Blocks, limits: Limits) -> int:
    return max(1, min(limits.n_factors or MAX_FACTORS, data.n_rows - 1, int(data.widths.sum())))


def _n_free(state: State) -> int:
    """How many factors every view may use."""
    return int(state.allowed.all(0).sum())
