"""What a deep fit says about any rows: their latents, forecasts and evidence."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.distributions import Distribution

from vpcca.guides.deep.base import DeepGuide
from vpcca.guides.deep.shared import is_mixture
from vpcca.guides.noise import Noise
from vpcca.inference.draws import Forecast
from vpcca.model.batch import Batch
from vpcca.model.deep.published import NO_LOADING, PublishedModel
from vpcca.model.deep.story import Latents

KEY_BITS, CLUSTER_DRAWS = 32, 64


@dataclass(frozen=True)
class DeepPosterior:
    """Reads a guide and its model without Pyro's handlers, so that many draws are quick."""

    guide: DeepGuide

    def means(self, batch: Batch) -> Tensor:
        """E[φ | x]."""
        return self.guide.phi_mean(batch)

    def private_means(self, batch: Batch, view: str) -> Tensor:
        model, latents = self.guide.model, self.guide.means(batch) | self.guide.loading_means()
        return model.mix(view, latents)[:, model.n_shared :]

    def cluster_probabilities(self, batch: Batch) -> Tensor:
        """Under a mixture prior on φ: each component's share of the posterior."""
        if not is_mixture(prior := self.guide.prior("phi")):
            raise ValueError(
                "Clusters need a mixture prior on phi, such as vpcca.priors.GaussianMixture(5)."
            )
        noise = Noise(CLUSTER_DRAWS, len(batch), self.guide.device, common=True)
        phi = self.guide.draw(batch, noise, [])["phi"].unsqueeze(-2)
        logits = prior.component_distribution.log_prob(phi) + prior.mixture_distribution.logits
        return logits.softmax(-1).mean(0)

    def row_draws(self, batch: Batch, n_draws: int) -> Latents:
        """Independent draws of φ and each ε_m, (draws, rows, coordinates)."""
        model = self.guide.model
        latents = self.guide.draw(batch, Noise(n_draws, len(batch), model.device), model.views)
        return {site: latents[site] for site in model.row_sites}

    def shared_draws(self, n_draws: int) -> Latents:
        """Of the sites that all rows share."""
        return {site: q.sample((n_draws,)) for site, q in self.guide.shared_posteriors().items()}

    def forecaster(
        self, n_draws: int, common: bool
    ) -> Callable[[Batch, Sequence[str]], dict[str, Forecast]]:
        """Draws the loadings once, and gives a function that forecasts views of a batch."""
        guide, model = self.guide, self.guide.model
        loadings: Latents = {}

        def forecast(batch: Batch, views: Sequence[str]) -> dict[str, Forecast]:
            latents = guide.draw(batch, Noise(n_draws, len(batch), guide.device, common), views)
            forecasts = {}
            for view in views:
                if self._is_published and not torch.as_tensor(batch.present(view)).all():
                    raise NotImplementedError(
                        NO_LOADING.format(f"predict the absent view {view!r}")
                    )
                if (site := f"loadings_{view}") in model.loading_sites and site not in loadings:
                    loadings[site] = guide.draw_loadings(site, n_draws)
                z = model.mix(view, latents | loadings)
                predictor, noise = model.decode(view, z, batch.covariates)
                forecasts[view] = Forecast(predictor, noise.expand_as(predictor))
            return forecasts

        return forecast

    def log_evidence(self, batch: Batch, n_draws: int) -> Tensor:
        """log p(observed cells) of each row, at the mean of what the rows share."""
        weights = self.weighed(batch, 1 if self.guide.is_exact else n_draws)[1]
        return (weights.logsumexp(0) - math.log(len(weights))) * batch.has_cells

    def log_weights(self, batch: Batch, n_draws: int) -> Tensor | None:
        """The importance weights behind `log_evidence`, if it has any."""
        return (
            None if self.guide.is_exact or self._is_published else self.weighed(batch, n_draws)[1]
        )

    def weighed(self, batch: Batch, n_draws: int) -> tuple[Latents, Tensor]:
        """Draws from the guide, and log p(x, φ, ε) − log q(φ, ε) of each, (draws, rows)."""
        if self._is_published:
            raise NotImplementedError(NO_LOADING.format("give a likelihood"))
        guide, model = self.guide, self.guide.model
        noise = Noise(n_draws, len(batch), guide.device, common=True, keys=self._keys(batch))
        latents, log_q = guide.propose(batch, noise)
        log_p = sum(self.log_prior(site, guide.prior(site), latents, batch) for site in latents)
        for view, observed in batch.views.items():
            z = model.mix(view, latents | guide.loading_means())
            given = model.decode(view, z, batch.covariates)
            cells = model.layouts[view].likelihood.log_prob(*given, observed)
            log_p = log_p + cells * observed.present
        return latents, log_p - log_q

    def log_prior(self, site: str, prior: Distribution, latents: Latents, batch: Batch) -> Tensor:
        """Of a site of the rows, as the model counts it."""
        counts = site == "phi" or batch.present(site.removeprefix("eps_"))
        return self.guide.model.counted(site, prior).log_prob(latents[site]) * counts

    @property
    def _is_published(self) -> bool:
        return isinstance(self.guide.model, PublishedModel)

    def _keys(self, batch: Batch) -> Tensor:
        """A hash of which of a row's cells are positive.

        Rows with the very same noise would make the same Monte Carlo error, and it would not
        average out of the score. Noise of the row's own still gives it one score in any batch.
        """
        parity = batch.covariates.new_zeros(len(batch), KEY_BITS)
        for view, layout in self.guide.model.layouts.items():
            key = torch.randint(2, (layout.n_features, KEY_BITS), device=parity.device).float()
            if view in batch.views:
                parity += (batch.views[view].values > 0).float() @ key
        return parity % 2
