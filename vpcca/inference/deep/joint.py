"""Fitting tables: a linear start in closed form, which SVI bends if the data is curved."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from vpcca.guides.deep.joint import JointGuide
from vpcca.guides.deep.standardiser import Standardiser
from vpcca.inference import svi
from vpcca.inference.deep import assembly, curvature, recipe, sharing, shrinkage
from vpcca.inference.deep.factors import Factors, Table, ViewStart, arranged, closed_form, joined
from vpcca.inference.deep.recipe import Recipe
from vpcca.inference.deep.solver import Solver
from vpcca.inference.sparse.linearised import linearised_cells
from vpcca.model.batch import Batch
from vpcca.model.networks import Dense
from vpcca.model.priors import is_normal

START_ROWS = 20_000
HELD_OUT_RUNS = 8
MOST_RESIDUALS = 256  # coordinates in use of all the ε_m, once the start is shrunk


class JointSolver(Solver[JointGuide]):
    def assemble(self, recipe: Recipe, state: Mapping[str, Tensor]) -> JointGuide:
        ranks = dict(zip(self.reader.layouts, state["model.ranks"].tolist(), strict=True))
        return assembly.joint(self.settings, recipe, self.reader, ranks)

    def plan(self, n_rows: int, n_shared: int, curved: bool = True) -> Recipe:
        return recipe.for_tables(self.settings, self.reader.layouts, n_rows, curved, n_shared)

    @torch.no_grad()
    def start(self, rows: svi.Rows) -> JointGuide:
        settings, layouts = self.settings, self.reader.layouts
        sample = self.sample(rows, START_ROWS)
        inputs = {
            view: Standardiser(layouts[view], self.reader.n_covariates).learn(x, sample.covariates)
            for view, x in sample.views.items()
        }
        table = self._table(inputs, sample)
        factors = closed_form(table)
        curved = settings.recipe.get("curved", recipe.needs_networks(settings, layouts) or None)
        if curved is None:
            shaped = not all(map(is_normal, (settings.priors[s] for s in self._given_row_sites)))
            curved = curvature.is_curved(factors, table, any_margins=shaped)
        plan = self.plan(rows.size, 0, curved)
        if curved and plan.held_out:  # they could not judge a start that had seen them
            table = self._table(inputs, self.sample(self.split(rows, plan.held_out)[0], START_ROWS))
            factors = closed_form(table)
        starts, blend, caution = self._linear_start(factors, table, plan)
        found: dict[str, Any] = {
            "blend": blend,
            "caution": caution,
            "whole_rows": _are_mostly_whole(table),
        }
        plan = replace(
            self.plan(rows.size, len(starts[0].loadings), curved), **found | {**settings.recipe}
        )

        ranks = {view: s.residual.shape[1] for view, s in zip(layouts, starts, strict=True)}
        guide = assembly.joint(settings, plan, self.reader, self._served(ranks, plan))
        self._take(guide, starts, inputs, factors.offsets, sample)
        guide.with_model().to(self.device).eval()
        sharing.turn_to_canonical_axes(guide)
        if not curved and self._has_independent_phi(guide):
            phi = guide.draw_standard_phi(sample.to(self.device))
            sharing.turn_to_canonical_axes(guide, among=curvature.independent_axes(phi))
        if not curved:  # else W_m starts certain, or its noise would hide what decoders could use
            sharing.measure(guide, rows.size)
        return guide

    def can_go_on(self, earlier: JointGuide) -> bool:
        """A straight fit has no networks to hand on, and its closed form is quick."""
        ranks = dict(zip(earlier.model.views, earlier.model.ranks.tolist(), strict=True))
        return earlier.recipe.curved and self._served(ranks, earlier.recipe) == ranks

    def held_out_first(self, n_rows: int) -> Tensor:
        """Runs of neighbours, as rows in a sequence are alike and would flatter the fit."""
        place_in_part = torch.arange(n_rows) * HELD_OUT_RUNS % n_rows
        return place_in_part.argsort(descending=True, stable=True)

    def standard_phi(self, guide: JointGuide, batch: Batch) -> Tensor:
        return guide.model.rulers["phi"].standardise(guide.phi_mean(batch))

    @torch.no_grad()
    def finish(self, guide: JointGuide, rows: svi.Rows) -> None:
        if guide.is_exact:
            return
        # Only under these priors is a turn of φ no change to the model.
        if is_normal(guide.model.priors["phi"].given) and not recipe.gives_loadings(self.settings):
            sharing.turn_to_canonical_axes(guide)
            sharing.measure(guide, rows.size)
        else:
            sharing.measure_correlations(guide)

    def _linear_start(
        self, factors: Factors, table: Table, plan: Recipe
    ) -> tuple[list[ViewStart], float, float]:
        """Each view's start, the blend and the caution."""
        settings, most_shared = self.settings, len(factors.owners) + shrinkage.MORE_SHARED

        def arrange(factors: Factors, caution: float, blend: float) -> list[ViewStart]:
            n_shared, most = recipe.fixed_n_shared(settings), None
            if blend and not n_shared:
                n_shared = max(min(len(factors.owners), most_shared), 1)
            if blend or caution:
                most = max(MOST_RESIDUALS // len(table.widths), settings.n_private)
            return arranged(factors, table.widths, n_shared, settings.n_private, caution, most)

        blend, caution = plan.blend, plan.caution
        # Held-out logarithms of counts would choose by another likelihood than the model's.
        if self._is_real and recipe.has_few_rows(self.reader.layouts, len(table.cells)):
            blend, caution = shrinkage.choose(table, arrange, settings.recipe)
        if blend:
            factors = shrinkage.blended(factors, shrinkage.components(factors, table), blend)
        elif plan.curved:
            factors = curvature.opened(factors, table)
        return arrange(factors, caution, blend), blend, caution

    def _take(
        self,
        guide: JointGuide,
        starts: list[ViewStart],
        inputs: Mapping[str, Standardiser],
        offsets: Tensor,
        sample: Batch,
    ) -> None:
        """Make the model the linear start, and the guide its exact posterior."""
        model, padded = guide.model, []
        by_view = offsets.split([len(start.noise) for start in starts])
        for view, start, offset in zip(model.views, starts, by_view, strict=True):
            reader, decoder = guide.inputs[view], model.decoders[view]
            likelihood, residual = model.layouts[view].likelihood, model.residuals[f"eps_{view}"]
            reader.load_state_dict(inputs[view].state_dict())
            reader.center += offset * reader.spread
            columns = torch.nn.functional.pad(
                start.residual, (0, residual.rank - start.residual.shape[1])
            )
            residual.root[:, residual.coordinates] = columns
            padded.append(start._replace(residual=columns))
            guide.move_loadings(f"loadings_{view}", start.loadings, 1e-6 + 0 * start.loadings)
            decoder.effects.copy_(reader.effects)
            intercept = likelihood.intercept(sample.views[view])
            decoder.intercept.copy_(reader.center if likelihood.continuous else intercept)
            if isinstance(network := decoder.network.network, Dense):
                weight = start.decoder * reader.spread[:, None]
                network.start_at(weight)
                decoder.set_noise(start.noise * reader.spread)
                # The intercept suits the mean count, which the latents' spread would now raise.
                decoder.intercept -= likelihood.lift(
                    weight.shape[1] ** 0.5 * weight.T, decoder.noise
                )
        linear = joined(padded, offsets)
        guide.linear_loadings.copy_(linear.loadings)
        guide.linear_log_noise.copy_(linear.noise.log())

    def _table(self, inputs: Mapping[str, Standardiser], batch: Batch) -> Table:
        cells = []
        for view, reader in inputs.items():
            x, seen = reader.filled_with_zeros(batch.views[view], batch.covariates)
            x = x.masked_fill(seen == 0, torch.nan)
            if (likelihood := reader.layout.likelihood).continuous:
                x = torch.from_numpy(linearised_cells(likelihood, x.numpy()))
            cells.append(x)
        whole = torch.cat(cells, 1)
        widths = [x.shape[1] for x in cells]
        return Table(whole.nan_to_num(), (~whole.isnan()).float(), widths, not self._is_real)

    def _served(self, ranks: Mapping[str, int], plan: Recipe) -> dict[str, int]:
        """A prior that ties the coordinates of ε_m together needs them all in the guide."""
        priors = assembly.site_priors(self.settings, plan, self.reader.layouts)
        sites = {view: priors[f"eps_{view}"] for view in ranks}
        return {v: p.shape[0] if p.ties_coordinates else ranks[v] for v, p in sites.items()}

    @property
    def _is_real(self) -> bool:
        return all(layout.likelihood.continuous for layout in self.reader.layouts.values())

    @property
    def _given_row_sites(self) -> list[str]:
        return [site for site in self.settings.priors if not site.startswith("loadings")]

    def _has_independent_phi(self, guide: JointGuide) -> bool:
        """Whether the prior, unlike a Normal, tells the independent axes of φ from the others."""
        prior = guide.model.priors["phi"]
        return not (prior.ties_coordinates or is_normal(guide.prior("phi")))


def _are_mostly_whole(table: Table) -> bool:
    return bool(table.seen.all(1).float().mean() > 0.5)
