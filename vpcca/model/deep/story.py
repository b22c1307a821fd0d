"""Deep probabilistic CCA as a generative story. The kinds of model differ in W_m alone."""

from __future__ import annotations

from collections.abc import Mapping

import pyro
import torch
import torch.nn.functional as F
from pyro import poutine
from torch import Tensor, nn
from torch.distributions import Distribution

from vpcca.model.batch import Batch, Reader
from vpcca.model.deep.decoders import Decoder
from vpcca.model.priors import SitePrior
from vpcca.model.program import ModulesByName, Program

Latents = dict[str, Tensor]  # by site


class DeepModel(Program):
    """φ ~ p(φ), ε_m ~ p(ε_m), z_m = W_m φ + Ψ_m^½ ε_m, x_m ~ likelihood(g_m(z_m)).

    φ and ε_m enter z_m standardised by their priors' centres and spreads, so that a new prior
    changes their shape and leaves the scale that the decoders know.
    """

    def __init__(
        self, reader: Reader, decoders: Mapping[str, Decoder], priors: Mapping[str, SitePrior]
    ) -> None:
        super().__init__(reader)
        self.layouts = reader.layouts
        self.views = list(decoders)
        self.row_sites = ["phi", *(f"eps_{view}" for view in self.views)]
        self.loading_sites = [site for site in priors if site not in self.row_sites]
        self.decoders = ModulesByName(dict(decoders))
        self.priors = ModulesByName(dict(priors))
        self.rulers = ModulesByName({site: Ruler(priors[site]) for site in self.row_sites})
        self.n_shared = priors["phi"].shape[0]
        self.n_private = priors[f"eps_{self.views[0]}"].shape[0] - self.n_shared

    def run(self, batch: Batch, weight: float = 1.0) -> None:
        priors = {site: prior() for site, prior in self.priors.items()}
        latents = {site: pyro.sample(site, priors[site]) for site in self.loading_sites}
        with pyro.plate("rows", len(batch), dim=-1), poutine.scale(scale=weight):
            latents["phi"] = pyro.sample("phi", priors["phi"])
            for view in self.views:
                # A view that a row lacks integrates to 1, so its sites are masked there.
                with poutine.mask(mask=batch.present(view)):
                    site = f"eps_{view}"
                    latents[site] = pyro.sample(site, self.counted(site, priors[site]))
                    self.observe(view, self.mix(view, latents), batch)

    def mix(self, view: str, latents: Latents) -> Tensor:
        """z_m, (..., rows, n_shared + n_private)."""
        raise NotImplementedError

    def decode(self, view: str, z: Tensor, covariates: Tensor) -> tuple[Tensor, Tensor]:
        """g_m(z_m): the likelihood's predictor and noise."""
        return self.decoders[view](z, covariates)

    def observe(self, view: str, z: Tensor, batch: Batch) -> Tensor:
        """x_m given z_m: observed if the batch has the view, and else drawn."""
        likelihood, observed = self.layouts[view].likelihood, batch.views.get(view)
        predictor, noise = self.decode(view, z, batch.covariates)
        if observed is None:
            return pyro.sample(f"x_{view}", likelihood.rows(predictor, noise))
        rows = likelihood.rows(predictor, noise, observed.mask)
        return pyro.sample(f"x_{view}", rows, obs=likelihood.fill(observed))

    def counted(self, site: str, prior: Distribution) -> Distribution:
        """The prior, with a density that leaves out any coordinate that reaches no decoder."""
        return prior

    def standardised(self, view: str, latents: Latents) -> tuple[Tensor, Tensor]:
        """φ and ε_m, each with centre 0 and spread 1 under its prior."""
        phi, eps = (self.rulers[s].standardise(latents[s]) for s in ("phi", f"eps_{view}"))
        return phi, eps

    def padded(self, shared: Tensor) -> Tensor:
        """Values on the shared coordinates, followed by zeros on the private ones."""
        return F.pad(shared, (0, self.n_private))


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
        return torch.addcmul(self.center, self.spread, value)
