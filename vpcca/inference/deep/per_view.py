"""Fitting images: the encoders first learn what the views share, and then everything trains."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from vpcca.guides.deep import holes
from vpcca.guides.deep.encoders import MAX_AXES, Encoder
from vpcca.guides.deep.per_view import PerViewGuide
from vpcca.inference import svi
from vpcca.inference.deep import assembly, recipe
from vpcca.inference.deep.recipe import Recipe
from vpcca.inference.deep.solver import Solver
from vpcca.inference.monitor import Monitor
from vpcca.inference.objectives import Agreement
from vpcca.model.batch import Batch, Observed

START_ROWS, DOUBT_ROWS = 4000, 256
FILLING_ROUNDS = 3
NOISE_FLOOR = 0.05


class PerViewSolver(Solver[PerViewGuide]):
    def assemble(self, recipe: Recipe, state: Mapping[str, Tensor]) -> PerViewGuide:
        return assembly.per_view(self.settings, recipe, self.reader)

    def plan(self, n_rows: int, n_shared: int) -> Recipe:
        return recipe.for_images(self.settings, self.reader.layouts, n_rows, n_shared)

    @torch.no_grad()
    def start(self, rows: svi.Rows) -> PerViewGuide:
        plan = self.plan(rows.size, recipe.fixed_n_shared(self.settings) or recipe.PAPER_SHARED)
        guide, sample = self.assemble(plan, {}), self.sample(rows, START_ROWS)
        for view, observed in sample.views.items():
            for encoder in guide.encoders_of(view):
                encoder.learn(observed, sample.covariates)
                _start_axes(encoder, encoder.standardised(observed, sample.covariates))
            decoder = guide.model.decoders[view]
            decoder.intercept.copy_(encoder.layout.likelihood.intercept(observed))
            decoder.effects.copy_(encoder.effects)
        guide.with_model().to(self.device).eval()
        self.finish(guide, rows)
        return guide

    def prepare(self, guide: PerViewGuide, rows: svi.Rows, monitor: Monitor) -> None:
        self.train(guide, Agreement, rows, monitor, guide.recipe.agreement_epochs)

    def standard_phi(self, guide: PerViewGuide, batch: Batch) -> Tensor:
        return guide.evidence(guide.encode(batch)).combined(0.0, 1.0)[0]

    @torch.no_grad()
    def finish(self, guide: PerViewGuide, rows: svi.Rows) -> None:
        """Find how much each encoder, as it now is, loses to missing cells."""
        sample = self.sample(rows, START_ROWS).to(self.device)
        for view, observed in sample.views.items():
            if len(some := sample[observed.present][:DOUBT_ROWS]):
                guide.encoders[view].measure_doubt(some.views[view], some.covariates)


def _start_axes(encoder: Encoder, standardised: Observed) -> None:
    """Give the encoder the view's principal axes. They fill the holes, which improves the axes."""
    present, mask = standardised.present, standardised.mask
    complete = standardised.values if mask is None else standardised.values[mask.all(-1)]
    n_rows = max(int(present.sum()), 1)
    for _ in range(1 if mask is None or mask[present].all() else FILLING_ROUNDS):
        rows = encoder.filled(standardised)[present]
        _, singular, axes = torch.svd_lowrank(rows, min(MAX_AXES + 32, *rows.shape))
        axes, variances = axes[:, :MAX_AXES], singular[:MAX_AXES] ** 2 / n_rows + 1e-6
        most = NOISE_FLOOR + rows.square().sum().item() / n_rows**2
        noise, n_axes = holes.noise_level(complete, axes, variances, n_rows, most), len(variances)
        encoder.axes[:, :n_axes] = axes
        encoder.signal[:n_axes] = variances / (variances + noise)
        # Only the strong axes are scaled to unit variance: the weak ones are mostly noise.
        encoder.axis_scales[:n_axes] = (variances + variances.mean()).sqrt()
