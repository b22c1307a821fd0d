"""The guide exactly as Karami and Schuurmans publish it."""

from __future__ import annotations

from collections.abc import Mapping

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Distribution

from vpcca.guides.cca import lemma_1
from vpcca.guides.deep.encoders import Encoder
from vpcca.guides.deep.per_view import Encoding, PerViewGuide
from vpcca.model.batch import Batch
from vpcca.model.deep.diagonal import DiagonalModel
from vpcca.model.program import ModulesByName


class PublishedGuide(PerViewGuide):
    """q(φ) = N(μ0, I) and q(ε_m) = N(μ_m − W_m μ0, Ψ_m), with p from networks of its own."""

    def __init__(
        self,
        model: DiagonalModel,
        encoders: Mapping[str, Encoder],
        correlation_encoders: Mapping[str, Encoder],
        primary_view: str | None,
        agreement_weight: float,
    ) -> None:
        super().__init__(model, encoders, primary_view, agreement_weight)
        self.correlation_encoders = ModulesByName(dict(correlation_encoders))

    def encode(self, batch: Batch) -> Encoding:
        moments, present = self._encode(self.encoders, batch)
        votes, _ = self._encode(self.correlation_encoders, batch)
        return Encoding(moments.mean, moments.scale, self._vote(votes.logits, present), present)

    def encoders_of(self, view: str) -> list[Encoder]:
        return [self.encoders[view], self.correlation_encoders[view]]

    def shared(self, encoding: Encoding) -> Distribution:
        """Eq. 8 or 9, with Theorem 1's loadings and the priors' precisions λ0 and λ_m."""
        rulers, d0 = self.model.rulers, self.model.n_shared
        residuals = [rulers[f"eps_{view}"] for view in self.model.views]
        center = torch.stack([ruler.center[:d0] for ruler in residuals])
        precision = torch.stack([ruler.spread[:d0] ** -2 for ruler in residuals])
        loading = self.factorise(encoding)[0][..., :d0] * self.voters(encoding.present)
        prior = rulers["phi"].center, rulers["phi"].spread ** -2
        mean, _ = lemma_1(encoding.mean[..., :d0] - center, loading, precision, *prior)
        return dist.Normal(mean, 1.0).to_event(1)

    def residuals(
        self, encoding: Encoding, q_phi: Distribution, phi: Tensor
    ) -> tuple[Tensor, Tensor]:
        loading, scale = self.factorise(encoding)
        loc = encoding.mean - loading * self.model.padded(q_phi.mean).unsqueeze(-2)
        return loc.expand(*phi.shape[:-1], -1, -1), scale

    def row_loadings(self, encoding: Encoding) -> dict[str, Tensor]:
        loading = self.factorise(encoding)[0][..., : self.model.n_shared] * encoding.present
        return {f"W_{view}": loading[:, m] for m, view in enumerate(self.model.views)}
