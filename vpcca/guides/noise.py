"""The random numbers behind posterior draws, which rows may share."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributions import Distribution

from vpcca.model.priors import is_normal


def stratified_uniform(n_draws: int, width: int, device: torch.device) -> Tensor:
    """Latin hypercube midpoints, (n_draws, 1, width): the 1 makes all rows share them.

    Shared noise gives a row the same answer alone as in a batch, and strata make few draws do.
    """
    ranks = torch.rand(n_draws, 1, width, device=device).argsort(0)
    return (ranks + 0.5) / n_draws


def stratified_normal(n_draws: int, width: int, device: torch.device) -> Tensor:
    return torch.special.ndtri(stratified_uniform(n_draws, width, device))


class Noise(NamedTuple):
    """A source of numbers shaped (draws, rows or 1, width).

    If it is ``common``, all rows get the same ones. Given ``keys``, (rows, bits) of 0 or 1, each
    row then flips the signs of its normal numbers in its own way.
    """

    n_draws: int
    n_rows: int
    device: torch.device
    common: bool = False
    keys: Tensor | None = None

    def uniform(self) -> Tensor:
        if self.common:
            return stratified_uniform(self.n_draws, 1, self.device)
        return torch.rand(self.n_draws, self.n_rows, 1, device=self.device)

    def normal(self, width: int) -> Tensor:
        if not self.common:
            return torch.randn(self.n_draws, self.n_rows, width, device=self.device)
        normal = stratified_normal(self.n_draws, width, self.device)
        if self.keys is None:
            return normal
        hashes = self.keys @ torch.randint(2, (self.keys.shape[1], width)).to(self.keys)
        return normal * (1 - 2 * (hashes % 2))

    def from_prior(self, prior: Distribution) -> Tensor:
        if is_normal(prior):
            return torch.addcmul(prior.mean, prior.stddev, self.normal(*prior.event_shape))
        return prior.sample((self.n_draws, 1 if self.common else self.n_rows))
