"""The two solvers that work on blocks: the closed form, which also starts the others, and MAP."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch

from vpcca.data import Dataset
from vpcca.estimators.sparse_blocks import as_blocks, some_rows
from vpcca.inference.monitor import Monitor
from vpcca.inference.sparse import handover, search
from vpcca.inference.sparse import map as majorise
from vpcca.inference.sparse.blocks import Blocks
from vpcca.inference.sparse.handover import Estimate
from vpcca.inference.sparse.regression import Gaussians
from vpcca.inference.sparse.start import from_loadings
from vpcca.inference.sparse.sweeps import Solver, follow
from vpcca.inference.sparse.variational import Settings, State, noise_rate


@dataclass(frozen=True)
class ClosedForm:
    """One data set under conjugate priors. ``earlier`` is the fit to start from, if any."""

    data: Dataset
    blocks: Blocks
    priors: Settings
    n_factors: int | None
    n_private: int
    earlier: Estimate | None

    def solve(self, monitor: Monitor, max_sweeps: int, tolerance: float) -> tuple[State, bool]:
        """The posterior, and whether the search ended by itself."""
        problem = self.blocks, self.priors, search.Limits(self.n_factors, self.n_private, tolerance)
        seed, n_rows = int(torch.randint(2**31, ())), len(self.data)
        solver = Solver(
            lambda: search.begin(*problem, seed, self._start(monitor)),
            partial(search.solve, *problem),
            partial(search.settled, self.blocks),
            lambda s: {"elbo": float(s.best.bound) / n_rows, "n_factors": s.best.n_factors},
        )
        last, converged = follow(solver, self.blocks, monitor, max_sweeps)
        return last.best, converged

    def solve_quietly(self, monitor: Monitor) -> State:
        with quietly(monitor) as quiet:
            return self.solve(quiet, search.SWEEPS, search.TOLERANCE)[0]

    def solve_map(
        self, monitor: Monitor, max_sweeps: int, tolerance: float, alpha: float, goes_on: bool
    ) -> tuple[majorise.Point, bool]:
        """The paper's estimate: from the posterior, or if it ``goes_on``, from the earlier one."""
        state = (goes_on and self._start(monitor)) or self.solve_quietly(monitor)
        rates = np.array([noise_rate(noise, self.priors) for noise in state.noise])
        penalties = majorise.Penalties(self.priors.noise_shape, rates, alpha)
        first = majorise.from_state(self.blocks, state)
        del state
        solver = Solver(
            lambda: first,
            partial(majorise.solve, self.blocks, penalties, tolerance),
            partial(majorise.settled, self.blocks, near=first.rows),
            lambda point: {"objective": float(point.objective) / len(self.data)},
        )
        return follow(solver, self.blocks, monitor, max_sweeps)

    def _start(self, monitor: Monitor) -> State | None:
        """The earlier fit. Without one, rows that must be streamed start from a sample's fit."""
        estimate = self.earlier or (None if self.blocks.is_held else self._of_sample(monitor))
        if estimate is None:
            return None
        views, allowed = estimate
        axes = np.eye(views[0].mean.shape[1], dtype=self.blocks.dtype)
        loadings = [Gaussians(view.mean, axes, view.variance) for view in views]
        noise = [view.noise.astype(float) ** 2 for view in views]
        return from_loadings(self.blocks, loadings, noise, allowed, self.priors)

    def _of_sample(self, monitor: Monitor) -> Estimate | None:
        some = some_rows(self.data)
        sample = replace(self, data=some, blocks=as_blocks(some, self.blocks.device))
        with quietly(monitor) as quiet:
            quiet.checkpoints = None  # a fit that resumes has no more use for its start
            state = sample.solve_quietly(quiet)
        return None if search.found_nothing(state) else handover.from_state(state)


@contextmanager
def quietly(monitor: Monitor) -> Iterator[Monitor]:
    """A monitor for a solver that starts another. It passes on all but the records."""
    quiet = Monitor(monitor.progress, checkpoints=monitor.checkpoints)
    quiet.interrupted = monitor.interrupted
    yield quiet
    monitor.interrupted = quiet.interrupted
