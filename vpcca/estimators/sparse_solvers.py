"""From the estimator's settings and data to a fitted guide, by each of the four methods."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.distributions import Distribution

from vpcca.data import Dataset
from vpcca.estimators.sparse_blocks import as_blocks, presence
from vpcca.estimators.sparse_checks import all_normal, obstacle
from vpcca.estimators.sparse_closed_form import ClosedForm, quietly
from vpcca.guides.sparse import SparseGuide
from vpcca.inference.monitor import Monitor
from vpcca.inference.sparse import handover, nuts, predictive, regions, svi
from vpcca.inference.sparse.handover import Estimate
from vpcca.inference.sparse.linearised import with_own_offsets, worth_keeping
from vpcca.inference.sparse.regression import Gaussians
from vpcca.inference.sparse.search import SWEEPS, TOLERANCE
from vpcca.inference.sparse.variational import Settings, second_moment
from vpcca.model import ranks
from vpcca.model.batch import rows_per_chunk, total_outputs
from vpcca.model.priors import PriorChoice
from vpcca.model.sparse import OFFSET_SCALE, SparseModel, view_prior
from vpcca.model.sparse_priors import ARD, GammaPrecision

MAX_ITER = {"variational": SWEEPS, "map": 2000, "svi": 4000, "nuts": 250}
TOL = {"variational": TOLERANCE, "map": 1e-4, "svi": 1e-3, "nuts": 0.0}
SVI_EPOCHS = 3  # the default limit, where that is more steps
START_ROWS, START_CELLS = 4096, 2**24  # enough to measure an intercept
NUTS_START_STEPS = 320
REGION_ROWS = 20_000  # enough to place regions


@dataclass
class Problem:
    """One fit. ``settings`` are the estimator's, and ``earlier`` is the guide to start from."""

    data: Dataset
    settings: Mapping[str, Any]
    method: str
    noise_by_view: bool
    device: torch.device
    monitor: Monitor
    earlier: SparseGuide | None = None

    def solve(self) -> tuple[SparseGuide, bool]:
        """The guide, with its model, and whether the solver converged."""
        methods = {"variational": self._variational, "map": self._map}
        with ranks.sharing():
            guide, converged = methods.get(self.method, self._by_gradients)()
        if self.settings["n_regions"] > 1:
            some = self.data.subset(torch.randperm(len(self.data))[:REGION_ROWS].sort()[0].numpy())
            width = max(guide.model.n_factors**2, self._width)
            batches = some.batches(rows_per_chunk(width))
            guide.regions = ranks.of_first(regions.find(guide, batches, self.settings["n_regions"]))
        return guide, converged

    def untrained(self) -> SparseGuide:
        """A guide at the closed-form fit's loadings, with none of its certainty."""
        estimate = self._first_estimate()
        views = [v._replace(variance=np.maximum(v.variance, 0.1**2)) for v in estimate.views]
        return self._guide(estimate._replace(views=views))

    def _variational(self) -> tuple[SparseGuide, bool]:
        form = self._closed_form(self.earlier)
        state, converged = form.solve(self.monitor, self._limit, self._tolerance)
        estimate = handover.from_state(state)
        turn = handover.canonical_turn(estimate)
        guide = self._guide(estimate.turned(turn))
        means = [Gaussians.at(q.mean[:, : state.n_factors]) for q in state.rows]
        moment = turn.T @ second_moment(means, state.n_factors) @ turn / form.blocks.n_rows
        self._calibrate(guide, torch.from_numpy(moment))
        return guide, converged

    def _map(self) -> tuple[SparseGuide, bool]:
        goes_on = self.earlier is not None and self.earlier.is_point
        point, converged = self._closed_form(self.earlier).solve_map(
            self.monitor, self._limit, self._tolerance, self.settings["alpha"], goes_on
        )
        return self._guide(handover.canonical(handover.from_point(point))), converged

    def _by_gradients(self) -> tuple[SparseGuide, bool]:
        estimate = self._first_estimate()
        guide = self._resumed(estimate) or self._guide(estimate)
        if self.method == "svi":
            guide, converged, factors = self._svi(guide, self._limit, self._tolerance, self.monitor)
            self._calibrate(guide, ranks.total(factors.T @ factors) / ranks.total_length(factors))
            return guide, converged
        if obstacle(self.data.schema, self._priors):
            with quietly(self.monitor) as quiet:
                guide, _, _ = self._svi(guide, NUTS_START_STEPS, TOL["svi"], quiet)
        if self.monitor.interrupted:
            return guide, False
        batch, n_chains = self.data.batch().to(self.device), self.settings["n_chains"]
        return guide, nuts.sample(guide, batch, n_chains, self._limit, self.monitor)

    def _svi(
        self, guide: SparseGuide, max_steps: int, tolerance: float, monitor: Monitor
    ) -> tuple[SparseGuide, bool, torch.Tensor]:
        """Train, and again if the true likelihoods have no use for some of the start's factors."""
        rate, particles = self.settings["learning_rate"], self.settings["num_particles"]
        linearised = not all_normal(self.data.schema)
        schedule = svi.Schedule(max_steps, rate, particles, tolerance)
        if linearised:  # a start further from the optimum, near which gains come more slowly
            schedule = schedule._replace(tolerance=tolerance / 3, reach=4 * schedule.reach)
        while True:
            converged, factors = svi.train(
                guide, self.data.batch, len(self.data), schedule, monitor
            )
            if not (converged and linearised) or self._fixed_width:
                return guide, converged, factors
            estimate = handover.from_guide(guide)
            keep = worth_keeping(estimate, factors.cpu().numpy())
            if keep.all():
                return guide, converged, factors
            guide = self._guide(estimate.turned(np.eye(len(keep))[:, keep]))

    def _closed_form(self, earlier: SparseGuide | None = None) -> ClosedForm:
        """With the user's priors where they are conjugate, and else the defaults."""
        view = next(iter(self.data.schema.views))
        loadings, noise = (view_prior(self._priors, kind, view) for kind in ("loadings", "noise"))
        ard = loadings if isinstance(loadings, ARD) else ARD()
        gamma = noise if isinstance(noise, GammaPrecision) else GammaPrecision()
        priors = Settings(
            ard.shape, ard.rate, gamma.shape, gamma.rate, OFFSET_SCALE**2, self.noise_by_view
        )
        counts = self.settings["n_factors"], self.settings["n_private"]
        start = None if earlier is None else self._earlier_estimate(earlier)
        return ClosedForm(self.data, as_blocks(self.data, self.device), priors, *counts, start)

    def _earlier_estimate(self, earlier: SparseGuide) -> Estimate:
        """The earlier fit, with only its strongest factors if ``n_factors`` is now lower."""
        estimate = handover.canonical(handover.from_guide(earlier))
        free = estimate.allowed.all(0)
        keep = ~free | (free.cumsum() <= (self.settings["n_factors"] or np.inf))
        estimate = estimate.turned(np.eye(len(keep))[:, keep])
        return handover.with_one_noise_level(estimate) if self.noise_by_view else estimate

    def _resumed(self, estimate: Estimate) -> SparseGuide | None:
        """A copy of the earlier guide, if it is a posterior for this very model."""
        if self.earlier is None or self.earlier.is_point:
            return None
        if estimate.allowed.shape != self.earlier.model.allowed.shape:
            return None
        guide = self._new_guide(self.earlier.model.allowed.cpu().numpy())
        pairs = zip(guide.model.priors, self.earlier.model.priors, strict=True)
        if not all(_is_same(new, old) for new, old in pairs):
            return None
        guide.model.load_state_dict(self.earlier.model.state_dict())
        guide.sites, guide.hyper = copy.deepcopy((self.earlier.sites, self.earlier.hyper))
        return guide.to(self.device)

    def _first_estimate(self) -> Estimate:
        """Where gradients start: the earlier fit or the closed form, turned to suit the prior."""
        layouts = self.data.schema.layouts
        state = self._closed_form().solve_quietly(self.monitor)
        size = min(START_ROWS, max(START_CELLS // self._width, svi.MIN_BATCH_ROWS))
        some = self.data.batch(torch.randperm(len(self.data))[:size])
        estimate = handover.canonical(handover.from_state(state))
        estimate = with_own_offsets(estimate, layouts, some, len(self.data))
        if self.earlier is not None and not self.earlier.is_point:
            # Gradients add no factor, so more rows or a higher limit must bring theirs here.
            earlier, most = self._earlier_estimate(self.earlier), self.settings["n_factors"]
            estimate = handover.with_more_factors(earlier, estimate, most)
        choices = [view_prior(self._priors, "loadings", view) for view in layouts]
        if any(type(choice) is not ARD for choice in choices):
            estimate = handover.sparsest(estimate)
        return handover.resized(estimate, self._fixed_width) if self._fixed_width else estimate

    def _guide(self, estimate: Estimate) -> SparseGuide:
        guide = self._new_guide(estimate.allowed)
        handover.into_guide(guide, estimate)
        return guide

    def _new_guide(self, allowed: np.ndarray) -> SparseGuide:
        model = SparseModel(
            self.data.schema, torch.tensor(allowed), self._priors, self.noise_by_view
        )
        guide = SparseGuide(model)
        model.to(self.device)
        return guide.to(self.device)

    def _calibrate(self, guide: SparseGuide, moment: torch.Tensor) -> None:
        at_limit = int(guide.model.allowed.all(0).sum()) == self.settings["n_factors"]
        predictive.calibrate(guide, moment, torch.from_numpy(presence(self.data)), at_limit)

    @property
    def _fixed_width(self) -> int | None:
        """The number of factors, if a prior has a value for each."""
        for site, prior in self._priors.items():
            if isinstance(prior, Distribution) and not site.startswith("noise"):
                shape = prior.batch_shape + prior.event_shape
                if shape and shape[-1] > 1:
                    return shape[-1]
        return None

    @property
    def _priors(self) -> Mapping[str, PriorChoice]:
        return self.settings["priors"] or {}

    @property
    def _limit(self) -> int:
        steps = SVI_EPOCHS * svi.count_batches(len(self.data), self._width)
        least = steps if self.method == "svi" else 0
        return self.settings["max_iter"] or max(MAX_ITER[self.method], least)

    @property
    def _width(self) -> int:
        return total_outputs(self.data.schema.layouts)

    @property
    def _tolerance(self) -> float:
        return TOL[self.method] if self.settings["tol"] is None else self.settings["tol"]


def _is_same(new: Any, old: Any) -> bool:
    """Whether two sites have the same prior. Distributions have no equality of their own."""
    if new.shape != old.shape or type(new.choice) is not type(old.choice):
        return False
    if not new.is_fixed:
        return new.choice == old.choice
    values = old().sample((4,))
    return torch.equal(new().log_prob(values), old().log_prob(values))
