"""The model exactly as Karami and Schuurmans publish it."""

from __future__ import annotations

import pyro
import pyro.distributions as dist
from torch import Tensor

from vpcca.model.batch import Batch
from vpcca.model.deep.diagonal import DiagonalModel
from vpcca.model.deep.story import Latents

NO_LOADING = (
    "The published model cannot {}: its loadings W_m come from each row's own data, so an absent "
    "view has none and the model defines no distribution. Use DeepPCCA() for this."
)


class PublishedModel(DiagonalModel):
    """z_m = W_m φ + ε_m, where the guide supplies W_m for each row, at no cost in the objective."""

    def run(self, batch: Batch, weight: float = 1.0) -> None:
        if not batch.views:
            raise NotImplementedError(NO_LOADING.format("draw from its prior"))
        super().run(batch, weight)

    def mix(self, view: str, latents: Latents) -> Tensor:
        phi, site = latents["phi"], f"W_{view}"
        placeholder = dist.Normal(phi.new_zeros(self.n_shared), 1.0).to_event(1).mask(False)
        loading = latents[site] if site in latents else pyro.sample(site, placeholder)
        return self.padded(loading * phi) + latents[f"eps_{view}"]
