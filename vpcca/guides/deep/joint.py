"""The guide of tables: one posterior of φ and all the ε_m together, from any cells."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import ClassVar

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from torch import Tensor, nn
from torch.distributions import Distribution, constraints

from vpcca.guides.deep import hiding
from vpcca.guides.deep.base import DeepGuide
from vpcca.guides.deep.linear import linear_posterior
from vpcca.guides.deep.moved import MOST_SHEARED, MovedGaussian, Mover, Movers
from vpcca.guides.deep.standardiser import Features, Standardiser
from vpcca.guides.noise import Noise
from vpcca.model.batch import Batch, total_outputs
from vpcca.model.deep.matrix import MatrixModel
from vpcca.model.deep.story import Latents
from vpcca.model.program import ModulesByName, frozen

LOG_SCORE_WEIGHT, ENERGY_WEIGHT = 1 / 60, 1 / 10  # for each unit of ``agreement``
PREDICTIVE_EMPHASIS = 10.0


class JointGuide(DeepGuide):
    """The exact posterior of the model's linear start, which a network moves.

    Its vector u holds φ and then the coordinates in use of each ε_m, all standardised. The network
    sees that posterior's mean, what the user's encoders make of their views, and either the cells
    with their mask or the share of each view that is missing.
    """

    model: MatrixModel
    measured_rho: Tensor

    def __init__(
        self,
        model: MatrixModel,
        encoders: Mapping[str, Features],
        mover: Mover | Movers | None,
        agreement_weight: float,
    ) -> None:
        super().__init__(model, agreement_weight)
        self.inputs = ModulesByName(
            {v: Standardiser(model.layouts[v], model.reader.n_covariates) for v in model.views}
        )
        self.encoders = ModulesByName(dict(encoders))
        self.mover = mover
        self.sizes = [model.n_shared, *(residual.rank for residual in model.residuals)]
        n_cells = total_outputs(model.layouts)
        self.linear_loadings = nn.Parameter(torch.zeros(n_cells, sum(self.sizes)))
        self.linear_log_noise = nn.Parameter(torch.zeros(n_cells))
        self.register_buffer("measured_rho", torch.zeros(len(model.views), model.n_shared))

    def run(self, batch: Batch, weight: float = 1.0) -> None:
        self.sample_shared()
        with pyro.plate("rows", len(batch), dim=-1), poutine.scale(scale=weight):
            u = pyro.sample("_joint", self.posterior(batch), infer={"is_auxiliary": True})
            values = self.unpack(u, self.model.views)
            pyro.sample("phi", dist.Delta(values["phi"], self.log_change(u, batch), event_dim=1))
            for view in self.model.views:
                site = f"eps_{view}"
                pyro.sample(
                    site, Partly(self.informed(view, batch), values[site], self.prior(site))
                )
        if self.training:
            given = hiding.at_random(batch, by_row=sum(self.sizes) <= MOST_SHEARED)
            self.penalise(self.disagreement(batch, given, u), weight * len(batch))

    def posterior(self, batch: Batch) -> MovedGaussian:
        """q(u | x)."""
        views = {
            view: reader.filled_with_zeros(batch.views.get(view), batch.covariates)
            for view, reader in self.inputs.items()
        }
        cells, seen = (torch.cat(parts, 1) for parts in zip(*views.values(), strict=True))
        linear = linear_posterior(cells, seen, self.linear_loadings, self.linear_log_noise.exp())
        if self.mover is None:
            return MovedGaussian(linear, None)
        if self.recipe.reads_cells:  # with the holes filled, one function serves most masks
            features = [
                cells.where(seen > 0, (linear.mean @ self.linear_loadings.T).detach()),
                1 - seen,
            ]
        else:
            features = [1 - mask.mean(1, keepdim=True) for _, mask in views.values()]
        features += [self.encoders[view](*views[view]) for view in self.encoders.names]
        moves = self.mover(torch.cat(features, 1), linear, seen.mean(1, keepdim=True))
        return MovedGaussian(linear, moves)

    def unpack(self, u: Tensor, views: Sequence[str]) -> Latents:
        """φ and these views' ε_m, on their priors' scales. Unused coordinates are at the centre."""
        model, (phi, *parts) = self.model, u.split(self.sizes, -1)
        standard = {"phi": phi @ model.axes}
        for view in views:
            residual, part = model.residuals[f"eps_{view}"], parts[model.views.index(view)]
            zeros = part.new_zeros(*part.shape[:-1], len(residual.root))
            standard[f"eps_{view}"] = zeros.index_copy(-1, residual.coordinates, part)
        return {site: model.rulers[site].restore(value) for site, value in standard.items()}

    def log_change(self, u: Tensor, batch: Batch) -> Tensor:
        """What turns the log density of u into that of the sites.

        The part of u that belongs to an absent view reaches no site, and is held to N(0, I).
        """
        model, (_, *parts) = self.model, u.split(self.sizes, -1)
        total = -model.rulers["phi"].spread.log().sum().expand(u.shape[:-1])
        for view, part in zip(model.views, parts, strict=True):
            site, present = f"eps_{view}", batch.present(view)
            change = model.rulers[site].spread[model.residuals[site].coordinates].log().sum()
            if present is not True:
                spare = dist.Normal(0.0, 1.0).log_prob(part).sum(-1)
                change = spare if present is False else change.where(present, spare)
            total = total - change
        return total

    def informed(self, view: str, batch: Batch) -> Tensor:
        """Which coordinates of ε_m come from u, (rows or 1, coordinates)."""
        present = torch.as_tensor(batch.present(view), device=self.device).reshape(-1, 1)
        return present & self.model.residuals[f"eps_{view}"].in_use

    @property
    def is_exact(self) -> bool:
        return not (self.recipe.moved or self.recipe.curved)

    @property
    def correlations(self) -> Tensor:
        return self.measured_rho

    def phi_mean(self, batch: Batch) -> Tensor:
        return self.unpack(self.posterior(batch).mean, [])["phi"]

    def means(self, batch: Batch) -> Latents:
        values = self.unpack(self.posterior(batch).mean, self.model.views)
        for view in self.model.views:
            site = f"eps_{view}"
            center = self.model.rulers[site].center
            values[site] = values[site].where(self.informed(view, batch), center)
        return values

    def draw(self, batch: Batch, noise: Noise, views: Sequence[str]) -> Latents:
        values = self._draw(self.posterior(batch), batch, noise, views)
        from_prior = noise.from_prior(self.prior("phi"))
        return values | {"phi": values["phi"].where(batch.has_cells[:, None], from_prior)}

    def propose(self, batch: Batch, noise: Noise) -> tuple[Latents, Tensor]:
        q = self.posterior(batch)
        u = q.from_noise(noise.uniform(), noise.normal(sum(self.sizes)))
        return self.unpack(u, list(batch.views)), q.log_density(u) + self.log_change(u, batch)

    def draw_standard_phi(self, batch: Batch) -> Tensor:
        return self.posterior(batch).rsample()[:, : self.model.n_shared] @ self.model.axes

    def disagreement(self, batch: Batch, given: Batch, u: Tensor | None = None) -> Tensor:
        """The agreement term of one row: how badly ``given``, a part of the batch, foresees it.

        One part is the energy score of each hidden view, and the other the log score of ``u``, a
        draw given the whole batch. Both are proper, so neither rewards a false spread. They train
        the guide alone, but in a ``predictive`` fit the first leads and trains the decoders too.
        """
        penalty = batch.covariates.new_zeros(())
        if self.mover is None:
            return penalty
        q, emphasis = self.posterior(given), PREDICTIVE_EMPHASIS if self.recipe.predictive else 1.0
        if u is not None:
            penalty = penalty - LOG_SCORE_WEIGHT / emphasis**2 * q.log_density(u.detach()).mean()
        if hidden := [view for view in batch.views if view not in given.views]:
            latents = self._draw(q, given, Noise(2, len(batch), self.device), hidden)
            latents |= {site: mean.detach() for site, mean in self.loading_means().items()}
        for view in hidden:
            with nullcontext() if self.recipe.predictive else frozen(self.model.decoders[view]):
                forecast = self.model.decode(view, self.model.mix(view, latents), batch.covariates)
            loss = hiding.forecast_loss(
                self.model.layouts[view].likelihood, *forecast, batch.views[view]
            )
            penalty = penalty + ENERGY_WEIGHT * emphasis * loss.mean()
        return self.agreement_weight * penalty

    def held_out_penalty(self, batch: Batch) -> Tensor:
        """Without the log score, which depends on how the model uses u and so compares no two."""
        return torch.stack([self.disagreement(batch, batch.without(v)) for v in batch.views]).mean()

    def _draw(self, q: MovedGaussian, batch: Batch, noise: Noise, views: Sequence[str]) -> Latents:
        values = self.unpack(q.from_noise(noise.uniform(), noise.normal(sum(self.sizes))), views)
        for view in views:
            site = f"eps_{view}"
            from_prior = noise.from_prior(self.prior(site))
            values[site] = values[site].where(self.informed(view, batch), from_prior)
        return values


class Partly(dist.TorchDistribution):
    """``value`` where it is ``informed``, and elsewhere the prior, which the model leaves out."""

    arg_constraints: ClassVar[dict[str, constraints.Constraint]] = {}
    support = constraints.real_vector
    has_rsample = True

    def __init__(self, informed: Tensor, value: Tensor, prior: Distribution) -> None:
        self.informed, self.value, self.prior = informed, value, prior
        super().__init__(value.shape[:-1], value.shape[-1:], validate_args=False)

    def rsample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        return self.value.where(self.informed, self.prior.sample(self.shape(sample_shape)[:-1]))

    def log_prob(self, value: Tensor) -> Tensor:
        return value.new_zeros(value.shape[:-1])
