"""What every guide of the deep model can do."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import pyro
import torch
from torch import Tensor, nn
from torch.distributions import Distribution, biject_to

from vpcca.guides.hyper import HyperGuide
from vpcca.guides.mean_field import MeanField, check_support
from vpcca.guides.noise import Noise
from vpcca.model.batch import Batch
from vpcca.model.deep.story import DeepModel, Latents
from vpcca.model.program import ModulesByName, Program


class DeepGuide(Program):
    """A Pyro guide, and the same distribution as plain tensors for any number of draws."""

    model: DeepModel
    recipe: Any  # of the fit that made it
    epochs_run: Tensor  # by the first fit
    score_draws = 64  # by default

    def __init__(self, model: DeepModel, agreement_weight: float) -> None:
        super().__init__(model.reader)
        vars(self)["model"] = model  # not a submodule: its weights are the model's alone
        self.hyper = ModulesByName({s: HyperGuide(prior) for s, prior in model.priors.items()})
        supports = {site: check_support(site, self.prior(site)) for site in model.loading_sites}
        self.loadings = ModulesByName(
            {site: MeanField(model.priors[site].shape, on) for site, on in supports.items()}
        )
        self.agreement_weight = agreement_weight
        self.register_buffer("epochs_run", torch.zeros((), dtype=torch.int64))

    @property
    def is_exact(self) -> bool:
        """Whether this is the posterior itself."""
        return False

    @property
    def correlations(self) -> Tensor:
        """ρ, (views, n_shared)."""
        raise NotImplementedError

    def phi_mean(self, batch: Batch) -> Tensor:
        """E[φ | x], (rows, n_shared)."""
        raise NotImplementedError

    def means(self, batch: Batch) -> Latents:
        """The centre of each site of the rows."""
        raise NotImplementedError

    def draw(self, batch: Batch, noise: Noise, views: Sequence[str]) -> Latents:
        """φ and these views' ε_m, each (draws, rows or 1, coordinates).

        The ε_m of a view that a row lacks, and the φ of a row with no cell, keep their priors.
        """
        raise NotImplementedError

    def propose(self, batch: Batch, noise: Noise) -> tuple[Latents, Tensor]:
        """Draws for importance sampling, and their log density on what the model counts."""
        raise NotImplementedError

    def held_out_penalty(self, batch: Batch) -> Tensor:
        """The agreement term of one row, on rows that training has not seen."""
        raise NotImplementedError

    def shared_posteriors(self) -> dict[str, Distribution]:
        """Of every site that all rows share."""
        own = {name: q for hyper in self.hyper for name, q in hyper.posteriors().items()}
        return own | {site: posterior() for site, posterior in self.loadings.items()}

    def loading_moments(self) -> dict[str, tuple[Tensor, Tensor]]:
        return {site: posterior.moments() for site, posterior in self.loadings.items()}

    def loading_means(self) -> Latents:
        return {site: mean for site, (mean, _) in self.loading_moments().items()}

    def draw_loadings(self, site: str, n_draws: int) -> Tensor:
        """(draws, 1, n_shared, n_shared), in opposite pairs so that their mean is the right one."""
        posterior = self.loadings[site]
        half = torch.randn(-(-n_draws // 2), 1, *posterior.loc.shape, device=self.device)
        free = posterior.loc + posterior.log_scale.exp() * torch.cat([half, -half])[:n_draws]
        return biject_to(posterior.support)(free)

    def move_loadings(self, site: str, mean: Tensor, variance: Tensor) -> None:
        """Give a W_m these moments, and the sites of its prior the values that go with them."""
        self.loadings[site].move_to(mean, variance.sqrt())
        self.hyper[site].start_at(self.model.priors[site], *self.loadings[site].moments())

    def with_model(self) -> nn.ModuleDict:
        """Both programs as one module, whose state is the whole fit."""
        return nn.ModuleDict({"model": self.model, "guide": self})

    def prior(self, site: str) -> Distribution:
        return self.hyper[site].typical(self.model.priors[site])

    def sample_shared(self) -> None:
        for site, posterior in self.shared_posteriors().items():
            pyro.sample(site, posterior)

    def penalise(self, penalty: Tensor, n_rows: float) -> None:
        """Add the agreement term to the loss, as a factor in a guide does."""
        self.last_penalty = penalty.detach()
        pyro.factor("agreement", n_rows * penalty, has_rsample=True)
