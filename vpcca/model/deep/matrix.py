"""The model of tables: W_m is a matrix with a prior, as in the paper's Appendix B."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from pyro.distributions import MaskedDistribution
from torch import Tensor, nn
from torch.distributions import Distribution

from vpcca.model.batch import Reader
from vpcca.model.deep.decoders import Decoder
from vpcca.model.deep.story import DeepModel, Latents
from vpcca.model.priors import SitePrior, coordinatewise
from vpcca.model.program import ModulesByName


class MatrixModel(DeepModel):
    """W_m is the site ``loadings_<view>``, and Ψ_m has the rank that the view needs.

    ``axes`` holds the directions of φ as the decoders know them. So φ and z_m can be turned to
    Theorem 1's axes after training, with no change to the decoders or to the model of the data.
    """

    axes: Tensor
    ranks: Tensor

    def __init__(
        self,
        reader: Reader,
        decoders: Mapping[str, Decoder],
        priors: Mapping[str, SitePrior],
        ranks: Mapping[str, int],
    ) -> None:
        super().__init__(reader, decoders, priors)
        self.register_buffer("axes", torch.eye(self.n_shared))
        self.register_buffer("ranks", torch.tensor([ranks[view] for view in self.views]))
        self.residuals = ModulesByName(
            {f"eps_{v}": Residual(self.n_shared, self.n_private, ranks[v]) for v in self.views}
        )

    def mix(self, view: str, latents: Latents) -> Tensor:
        phi, eps = self.standardised(view, latents)
        loadings = latents[f"loadings_{view}"]
        loadings = loadings.squeeze(-3) if loadings.dim() > 2 else loadings  # the rows' axis
        return self.padded(phi @ loadings.mT) + eps @ self.residuals[f"eps_{view}"].root.T

    def decode(self, view: str, z: Tensor, covariates: Tensor) -> tuple[Tensor, Tensor]:
        shared, private = z.split([self.n_shared, self.n_private], -1)
        return super().decode(view, torch.cat([shared @ self.axes.T, private], -1), covariates)

    def counted(self, site: str, prior: Distribution) -> Distribution:
        if site == "phi" or self.residuals[site].is_full:
            return prior
        return MaskedDistribution(coordinatewise(prior), self.residuals[site].in_use).to_event(1)


class Residual(nn.Module):
    """Ψ_m^½, in which only ``rank`` coordinates of ε_m have a column: the private ones first."""

    root: Tensor
    coordinates: Tensor
    in_use: Tensor

    def __init__(self, n_shared: int, n_private: int, rank: int) -> None:
        super().__init__()
        size = n_shared + n_private
        coordinates = (n_shared + torch.arange(rank)) % size
        self.rank, self.is_full = rank, rank == size
        self.register_buffer("root", torch.zeros(size, size))
        self.register_buffer("coordinates", coordinates, persistent=False)
        self.register_buffer("in_use", torch.isin(torch.arange(size), coordinates), False)
