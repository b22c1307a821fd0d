"""The automatic guide of the sites that a hierarchical prior adds."""

from __future__ import annotations

import math

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from torch import Tensor, nn
from torch.distributions import Distribution, biject_to

from vpcca.model.priors import SitePrior

START_SCALE = 0.1


class HyperGuide(nn.Module):
    """An independent Normal for each of a prior's own sites, in unconstrained space.

    Pyro's `AutoNormal` keeps its weights in the global store, where a second fit overwrites them.
    """

    def __init__(self, prior: SitePrior) -> None:
        super().__init__()
        self.supports = {name: fn.support for name, fn in prior.hyperpriors.items()}
        self.event_dims = {name: fn.event_dim for name, fn in prior.hyperpriors.items()}
        starts = [_start(name, fn, prior.site) for name, fn in prior.hyperpriors.items()]
        self.locs = nn.ParameterList(starts)
        self.log_scales = nn.ParameterList(torch.full_like(s, START_SCALE).log() for s in starts)

    def forward(self) -> None:
        for name, posterior in self.posteriors().items():
            pyro.sample(name, posterior)

    def posteriors(self) -> dict[str, Distribution]:
        posteriors = {}
        for name, loc, log_scale in zip(self.supports, self.locs, self.log_scales, strict=True):
            constrain = biject_to(self.supports[name])
            n_event = (
                self.event_dims[name] + constrain.domain.event_dim - constrain.codomain.event_dim
            )
            normal = dist.Normal(loc, log_scale.exp()).to_event(n_event)
            posteriors[name] = dist.TransformedDistribution(normal, [constrain])
        return posteriors

    @torch.no_grad()
    def start_at(self, prior: SitePrior, mean: Tensor, variance: Tensor) -> None:
        """Go where the prior says that its sites lie, given its own site's moments, if it can."""
        if not hasattr(prior.choice, "starts") or not prior.shape.numel():
            return
        for name, value in prior.choice.starts(mean**2 + variance).items():
            position = list(self.supports).index(prior.prefix + name)
            self.locs[position].copy_(biject_to(self.supports[prior.prefix + name]).inv(value))
            n_informing = mean.numel() / value.numel()
            self.log_scales[position].fill_(math.log(min(math.sqrt(2 / n_informing), 0.5)))

    def typical(self, prior: SitePrior) -> Distribution:
        """The site's prior with its own sites held at their posterior medians."""
        if not self.supports:
            return prior()
        pairs = zip(self.supports.items(), self.locs, strict=True)
        medians = {name: biject_to(support)(loc) for (name, support), loc in pairs}
        with poutine.block(), poutine.condition(data=medians):
            return prior()


def _start(name: str, hyperprior: dist.TorchDistribution, site: str) -> Tensor:
    if hyperprior.support.is_discrete:
        raise ValueError(
            f"The prior of {site!r} draws {name!r} from a discrete distribution, which gradients "
            "cannot train. Sum it out, for example with dist.MixtureSameFamily."
        )
    draws = biject_to(hyperprior.support).inv(hyperprior.sample((15,)))
    return draws.median(0).values.contiguous()
