"""The model exactly as Karami and Schuurmans publish it."""

from __future__ import annotations

import pyro
import pyro.distributions as dist
from torch import Tensor

from vpcca.model.deep import DeepModel


class PublishedModel(DeepModel):
    """z_m = W_m φ + ε_m, where the guide supplies W_m for each row, at no cost in the objective."""

    def mix(self, view: str, phi: Tensor, eps: Tensor) -> Tensor:
        placeholder = dist.Normal(phi.new_zeros(self.n_shared), 1.0).to_event(1).mask(False)
        loading = pyro.sample(f"W_{view}", placeholder)
        return self.padded(loading * phi) + eps
