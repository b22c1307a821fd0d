"""A view as the guides read it."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from vpcca.model import ranks
from vpcca.model.batch import Layout, Observed
from vpcca.model.networks import Quick
from vpcca.model.program import mode


class Standardiser(nn.Module):
    """Puts a view on its predictor's scale, less the covariates' effect, with a spread of 1."""

    center: Tensor
    spread: Tensor
    effects: Tensor

    def __init__(self, layout: Layout, n_covariates: int) -> None:
        super().__init__()
        self.layout = layout
        self.register_buffer("center", torch.zeros(layout.n_outputs))
        self.register_buffer("spread", torch.ones(layout.n_outputs))
        self.register_buffer("effects", torch.zeros(n_covariates, layout.n_outputs))

    def standardised(self, observed: Observed, covariates: Tensor) -> Observed:
        values, mask = self.layout.likelihood.linearise(observed)
        expected = self.center + covariates @ self.effects if len(self.effects) else self.center
        return Observed((values - expected) / self.spread, mask)

    def filled_with_zeros(
        self, observed: Observed | None, covariates: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The standardised cells, and 1 for each that was seen. The view may be absent."""
        if observed is None:
            zeros = covariates.new_zeros(len(covariates), len(self.center))
            return zeros, zeros
        cells = self.standardised(observed, covariates)
        return cells.masked(cells.values), cells.masked(torch.ones_like(cells.values))

    def learn(self, observed: Observed, covariates: Tensor) -> Standardiser:
        layout = self.layout
        center, self.effects, spread = _regress(layout.likelihood.linearise(observed), covariates)
        self.center = center.mean().repeat(len(center)) if layout.is_image else center
        if layout.is_image or not layout.likelihood.continuous:
            # Pixels and log counts share a unit, and a rare column's own spread would make its
            # noise look like signal.
            spread = (spread**2).mean().sqrt().repeat(len(spread))
        self.spread = spread
        return self


class Features(nn.Module):
    """What the user's encoder makes of a view, with zeros for the rows that lack it."""

    def __init__(self, body: nn.Module, shape: tuple[int, ...], width: int) -> None:
        super().__init__()
        self.body, self.shape, self.width = Quick(body), shape, width

    def forward(self, cells: Tensor, seen: Tensor) -> Tensor:
        present, features = seen.any(1), cells.new_zeros(len(cells), self.width)
        if not (n_rows := ranks.total_length(rows := cells[present])):
            return features
        # A rare view may have one row in a batch, from which batch normalisation cannot learn.
        with mode([self.body], training=self.training and n_rows > 1):
            return features.index_put((present,), self.body(rows.unflatten(1, self.shape)))


def _regress(observed: Observed, covariates: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each column's intercept, covariate effects and residual spread, on its observed cells."""
    design = torch.cat([torch.ones(len(covariates), 1), covariates], 1).double()
    seen = design.new_ones(len(design), 1) if observed.mask is None else observed.mask
    products = (design[:, :, None] * design[:, None]).flatten(1)
    grams = (seen.double().T @ products).unflatten(1, (-1, design.shape[1]))
    sums = (observed.values.double().T @ design)[..., None]
    weights = torch.linalg.solve(grams + 1e-3 * torch.eye(design.shape[1]), sums)[..., 0].T
    residuals = observed.masked(observed.values - design.float() @ weights.float())
    variance = residuals.square_().sum(0) / seen.sum(0).clamp(min=1)
    spread = (variance + 1e-3 * variance.mean() + 1e-12).sqrt()
    return weights[0].float(), weights[1:].float().contiguous(), spread.float()
