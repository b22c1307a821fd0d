"""Independent Normals for a site that all rows share."""

from __future__ import annotations

import math

import numpy as np
import pyro.distributions as dist
import torch
from torch import Tensor, nn
from torch.distributions import Distribution, biject_to, constraints

from vpcca.model.priors import innermost_support

START_SCALE = 0.1
NODES, NODE_WEIGHTS = map(torch.from_numpy, np.polynomial.hermite_e.hermegauss(9))


def check_support(site: str, prior: Distribution) -> constraints.Constraint:
    """The support of one coordinate of a prior, if a transformed Normal can cover it."""
    support = innermost_support(prior)
    if support.is_discrete or support.event_dim:
        raise ValueError(
            f"The prior of {site!r} must be continuous, with each coordinate free to move in its "
            f"own interval. Its support is {support}."
        )
    if site.startswith("noise") and support.check(torch.tensor(-1e-6)).any():
        raise ValueError(
            f"The prior of {site!r} allows negative values, but noise is a standard deviation. "
            "Use one such as dist.HalfNormal, dist.LogNormal or vpcca.priors.GammaPrecision."
        )
    return support


class MeanField(nn.Module):
    """An independent Normal for each coordinate of a site, mapped onto its prior's support."""

    def __init__(self, shape: torch.Size, support: constraints.Constraint) -> None:
        super().__init__()
        self.support = support
        self.is_real = support is constraints.real  # a pickled constraint is another object
        self.loc = nn.Parameter(torch.zeros(shape))
        self.log_scale = nn.Parameter(torch.full(shape, math.log(START_SCALE)))

    def forward(self) -> Distribution:
        normal = dist.Normal(self.loc, self.log_scale.exp()).to_event(self.loc.dim())
        if self.is_real:
            return normal
        return dist.TransformedDistribution(normal, [biject_to(self.support)])

    def moments(self) -> tuple[Tensor, Tensor]:
        """The mean and variance, by Gauss–Hermite quadrature where the support is bounded."""
        scale = self.log_scale.exp()
        if self.is_real:
            return self.loc, scale**2
        nodes, weights = NODES.to(scale), (NODE_WEIGHTS / NODE_WEIGHTS.sum()).to(scale)
        values = biject_to(self.support)(self.loc[..., None] + scale[..., None] * nodes)
        mean = values @ weights
        return mean, (values - mean[..., None]) ** 2 @ weights

    @torch.no_grad()
    def move_to(self, mean: Tensor, deviation: Tensor) -> None:
        """Take about this mean and standard deviation, as far as the support allows."""
        if not self.is_real:
            low = torch.as_tensor(getattr(self.support, "lower_bound", -math.inf)).to(mean)
            high = torch.as_tensor(getattr(self.support, "upper_bound", math.inf)).to(mean)
            margin = deviation.minimum((high - low) / 4)
            inside, constrain = mean.clamp(low + margin, high - margin), biject_to(self.support)
            mean = constrain.inv(inside)
            deviation = margin / constrain.log_abs_det_jacobian(mean, inside).exp()
        self.loc.copy_(mean)
        self.log_scale.copy_(deviation.log())
