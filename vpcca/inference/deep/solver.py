"""The course of a deep fit: where it starts, which rows are held out, and its stages of SVI."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from vpcca.guides.deep.base import DeepGuide
from vpcca.inference import svi
from vpcca.inference.deep import priors
from vpcca.inference.deep.recipe import Recipe, Settings, for_going_on
from vpcca.inference.monitor import Monitor
from vpcca.inference.objectives import Elbo, Objective
from vpcca.model.batch import Batch, Reader, total_outputs

Guide = TypeVar("Guide", bound=DeepGuide)

MIN_SAMPLE_ROWS, SAMPLE_CELLS = 256, 2**25
SWAP_SHARE = 1 / 8  # of the first fit's epochs


@dataclass
class Solver(ABC, Generic[Guide]):
    """Fits one kind of guide, and its model, to some rows."""

    settings: Settings
    reader: Reader
    device: torch.device

    @abstractmethod
    def assemble(self, recipe: Recipe, state: Mapping[str, Tensor]) -> Guide:
        """A guide with random weights, in the shapes that ``state`` has."""

    @abstractmethod
    def plan(self, n_rows: int, n_shared: int) -> Recipe:
        """The recipe of a fit with networks, as far as these sizes decide it."""

    @abstractmethod
    def start(self, rows: svi.Rows) -> Guide:
        """An untrained guide, with its recipe and weights taken from the data."""

    @abstractmethod
    def standard_phi(self, guide: Guide, batch: Batch) -> Tensor:
        """The rows' φ with unit variance, whatever its prior."""

    @abstractmethod
    def finish(self, guide: Guide, rows: svi.Rows) -> None:
        """Measure what the trained guide reports about itself."""

    def can_go_on(self, earlier: Guide) -> bool:
        """Whether ``earlier`` has weights that a fit with these settings can start from."""
        return True

    def prepare(self, guide: Guide, rows: svi.Rows, monitor: Monitor) -> None:
        """Any training that comes before the ELBO's."""

    def fit(self, rows: svi.Rows, monitor: Monitor) -> tuple[Guide, bool]:
        """A trained guide, which holds its model, and whether the training converged."""
        guide = self.start(rows)
        self.prepare(guide, rows, monitor)
        self._start_clusters(guide, guide, rows)
        recipe, n_before = guide.recipe, len(monitor.records)
        epochs = max(recipe.epochs - recipe.agreement_epochs, 1)
        outcome = self.train(guide, Elbo, rows, monitor, epochs)
        if outcome.stopped_early:  # the best epoch came at a high rate, so it has yet to settle
            n_run = len(monitor.records) - n_before
            self.train(guide, Elbo, rows, monitor, min(n_run // 4, epochs - n_run), settling=True)
        guide.epochs_run += len(monitor.records)
        return self._finished(guide, rows), outcome.converged

    def go_on(
        self, earlier: Guide, rows: svi.Rows, monitor: Monitor, brief: bool
    ) -> tuple[Guide, bool]:
        """Train on from ``earlier``, which stays as it is. A swap of priors is ``brief``."""
        fresh = self.plan(rows.size, earlier.model.n_shared)
        most = max(int(SWAP_SHARE * (int(earlier.epochs_run) or fresh.epochs)), 1)
        recipe = for_going_on(earlier.recipe, fresh, self.settings, most if brief else None)
        guide = self.assemble(recipe, earlier.with_model().state_dict())
        guide.with_model().to(self.device).eval()
        if "phi" in priors.carry_over(earlier, guide):
            self._start_clusters(guide, earlier, rows)
        outcome = self.train(guide, Elbo, rows, monitor, recipe.epochs, adapting=brief)
        return self._finished(guide, rows), outcome.converged

    def train(
        self,
        guide: Guide,
        kind: type[Objective],
        rows: svi.Rows,
        monitor: Monitor,
        epochs: int,
        settling: bool = False,
        adapting: bool = False,
    ) -> svi.Outcome:
        if monitor.interrupted or not epochs:
            return svi.Outcome(converged=False, stopped_early=False)
        recipe: Recipe = guide.recipe
        training, held_out = self.split(rows, recipe.held_out)
        annealing = 1.0 if settling else recipe.annealing
        objective = kind(guide, training.size, self.settings.num_particles, annealing)
        rate = recipe.learning_rate / (4 if settling else 1)
        pace = rate, recipe.muon, recipe.weight_decay, recipe.clip
        schedule = svi.Schedule(
            epochs, self.settings.batch_size, *pace, adapting or not recipe.curved
        )
        return svi.train(objective, training, held_out, schedule, monitor)

    def held_out_first(self, n_rows: int) -> Tensor:
        """The rows, in the order in which to hold them out."""
        return torch.from_numpy(np.random.default_rng(0).permutation(n_rows))

    def split(self, rows: svi.Rows, n_held: int) -> tuple[svi.Rows, Batch | None]:
        """Training and held-out rows. The split has no seed, so a fit that goes on has the same."""
        if not n_held:
            return rows, None
        if n_held > rows.size - 2:
            raise ValueError(f"{n_held:,} of {rows.size:,} rows cannot be held out.")
        order = self.held_out_first(rows.size)
        kept, held = order[n_held:].sort().values, order[:n_held].sort().values
        training = svi.Rows(len(kept), lambda positions: rows.fetch(kept[positions]))
        return training, rows.fetch(held).to(self.device)

    def sample(self, rows: svi.Rows, most: int) -> Batch:
        """Random rows, on the CPU: the wider they are, the fewer."""
        affordable = max(SAMPLE_CELLS // total_outputs(self.reader.layouts), MIN_SAMPLE_ROWS)
        return rows.fetch(torch.randperm(rows.size)[: min(most, affordable)])

    @torch.no_grad()
    def _start_clusters(self, guide: Guide, source: Guide, rows: svi.Rows) -> None:
        if priors.has_clusters(guide):
            phi = self.standard_phi(source, self.sample(rows, 4000).to(source.device))
            priors.start_clusters(guide, phi.to(guide.device))

    def _finished(self, guide: Guide, rows: svi.Rows) -> Guide:
        self.finish(guide, rows)
        if any(guide.model.priors[site].hyperpriors for site in guide.model.row_sites):
            priors.infer_own_sites(guide, self.sample(rows, 10_000).to(self.device), rows.size)
        return guide
