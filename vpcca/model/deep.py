"""Deep probabilistic CCA as a generative story."""

from __future__ import annotations

from collections.abc import Mapping

import pyro
import torch
import torch.nn.functional as F
from pyro import poutine
from torch import Tensor, nn

from vpcca.model.batch import Batch, Reader
from vpcca.model.decoders import Decoder
from vpcca.model.priors import SitePrior
from vpcca.model.program import ModulesByName, Program

MIN_CORRELATION, MAX_CORRELATION = 1e-4, 0.98


class DeepModel(Program):
    """φ ~ p(φ), ε_m ~ p(ε_m), z_m = √ρ_m φ + √(1 − ρ_m) ε_m, x_m ~ likelihood(g_m(z_m)).

    ρ_m is 0 on a view's private coordinates. φ and ε_m enter z_m standardised by their priors'
    centres and spreads, so z_m has unit scale and ρ_m is a correlation whatever the priors.
    """

    def __init__(
        self,
        reader: Reader,
        decoders: Mapping[str, Decoder],
        priors: Mapping[str, SitePrior],
        tie_correlations: bool,
    ) -> None:
        super().__init__(reader)
        self.layouts = reader.layouts
        self.views = list(decoders)
        self.decoders = ModulesByName(dict(decoders))
        self.priors = ModulesByName(dict(priors))
        self.rulers = ModulesByName({site: Ruler(prior) for site, prior in priors.items()})
        self.n_shared = priors["phi"].shape[0]
        self.n_private = priors[f"eps_{self.views[0]}"].shape[0] - self.n_shared
        halves = torch.zeros(len(self.views), self.n_shared)
        self.correlation_logits = nn.Parameter(halves, requires_grad=not tie_correlations)

    def run(self, batch: Batch, weight: float = 1.0) -> None:
        priors = {site: prior() for site, prior in self.priors.items()}
        with pyro.plate("rows", len(batch), dim=-1), poutine.scale(scale=weight):
            phi = pyro.sample("phi", priors["phi"])
            for view in self.views:
                # A view that a row lacks integrates to 1, so its sites are masked there.
                with poutine.mask(mask=batch.present(view)):
                    eps = pyro.sample(f"eps_{view}", priors[f"eps_{view}"])
                    z = self.mix(view, phi, eps)
                    self.observe(view, z, batch)

    def mix(self, view: str, phi: Tensor, eps: Tensor) -> Tensor:
        """z_m = W_m φ + ε_m, with the model's own loadings W_m = √ρ_m."""
        rho = self.correlations[self.views.index(view)]
        phi, eps = self.rulers["phi"].standardise(phi), self.rulers[f"eps_{view}"].standardise(eps)
        z = self.padded(rho.sqrt() * phi) + (1 - self.padded(rho)).sqrt() * eps
        is_shaken = self.training and self.layouts[view].is_image
        return _shaken(z, self.padded(rho.detach())) if is_shaken else z

    def observe(self, view: str, z: Tensor, batch: Batch) -> Tensor:
        """x_m given z_m: observed if the batch has the view, and else drawn."""
        likelihood, observed = self.layouts[view].likelihood, batch.views.get(view)
        predictor, noise = self.decoders[view](z, batch.covariates)
        if observed is None:
            return pyro.sample(f"x_{view}", likelihood.rows(predictor, noise))
        rows = likelihood.rows(predictor, noise, observed.mask)
        return pyro.sample(f"x_{view}", rows, obs=likelihood.fill(observed))

    @property
    def correlations(self) -> Tensor:
        """ρ, (views, n_shared)."""
        return self.correlation_logits.sigmoid().clamp(MIN_CORRELATION, MAX_CORRELATION)

    def set_correlations(self, rho: Tensor) -> None:
        self.correlation_logits.copy_(rho.logit(eps=MIN_CORRELATION))

    def padded(self, shared: Tensor) -> Tensor:
        """Values on the shared coordinates, followed by zeros on the private ones."""
        return F.pad(shared, (0, self.n_private))


def _shaken(z: Tensor, rho: Tensor) -> Tensor:
    """Training noise on what is strongly shared, about as large as a draw across views has.

    An image decoder would otherwise read meaning into deviations that those draws make up.
    """
    return z + rho**2 * (2 * (1 - rho**2)).sqrt() * torch.randn_like(z)


class Ruler(nn.Module):
    """The centre and spread that a site's prior had when the model was built."""

    center: Tensor
    spread: Tensor

    def __init__(self, prior: SitePrior) -> None:
        super().__init__()
        center, spread = prior.center_and_spread()
        self.register_buffer("center", center.clone())
        self.register_buffer("spread", spread.clone())

    def standardise(self, value: Tensor) -> Tensor:
        return (value - self.center) / self.spread

    def restore(self, value: Tensor) -> Tensor:
        return self.center + self.spread * value
