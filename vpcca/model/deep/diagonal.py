"""The model of images: each coordinate of φ reaches z_m alone, as in Theorem 1."""

from __future__ import annotations

from collections.abc import Collection, Mapping

import torch
from torch import Tensor, nn

from vpcca.model.batch import Reader
from vpcca.model.deep.decoders import Decoder
from vpcca.model.deep.flow import Flow
from vpcca.model.deep.story import DeepModel, Latents
from vpcca.model.priors import SitePrior
from vpcca.model.program import ModulesByName

MIN_CORRELATION, MAX_CORRELATION = 1e-4, 0.98


class DiagonalModel(DeepModel):
    """W_m = √ρ_m and Ψ_m = 1 − ρ_m, with ρ_m = 0 on the private coordinates.

    In the views named by ``flowing``, g_m begins with a flow on the private coordinates, given the
    shared ones. A sharp likelihood puts them on a thin, curved set that depends on φ, which draws
    from the prior would otherwise miss.
    """

    def __init__(
        self,
        reader: Reader,
        decoders: Mapping[str, Decoder],
        priors: Mapping[str, SitePrior],
        tie_correlations: bool,
        flowing: Collection[str] = (),
    ) -> None:
        super().__init__(reader, decoders, priors)
        halves = torch.zeros(len(self.views), self.n_shared)
        self.correlation_logits = nn.Parameter(halves, requires_grad=not tie_correlations)
        self.flows = ModulesByName({view: Flow(self.n_private, self.n_shared) for view in flowing})

    def mix(self, view: str, latents: Latents) -> Tensor:
        rho = self.correlations[self.views.index(view)]
        phi, eps = self.standardised(view, latents)
        return self.padded(rho.sqrt() * phi) + (1 - self.padded(rho)).sqrt() * eps

    def decode(self, view: str, z: Tensor, covariates: Tensor) -> tuple[Tensor, Tensor]:
        if view in self.flows.names:
            shared, private = z.split([self.n_shared, self.n_private], -1)
            z = torch.cat([shared, self.flows[view](private, shared)[0]], -1)
        return super().decode(view, z, covariates)

    @property
    def correlations(self) -> Tensor:
        """ρ, (views, n_shared)."""
        return self.correlation_logits.sigmoid().clamp(MIN_CORRELATION, MAX_CORRELATION)

    def set_correlations(self, rho: Tensor) -> None:
        self.correlation_logits.copy_(rho.logit(eps=MIN_CORRELATION))
