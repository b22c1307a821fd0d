"""q(ε_m | φ, x) of the per-view guide."""

from __future__ import annotations

from typing import ClassVar

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Distribution, constraints

from vpcca.model.deep.diagonal import DiagonalModel
from vpcca.model.normal import QuickNormal


class ResidualPosterior(dist.TorchDistribution):
    """A Normal on what the view's decoder takes, carried back through the model's flow if any."""

    arg_constraints: ClassVar[dict[str, constraints.Constraint]] = {}
    support = constraints.real_vector
    has_rsample = True

    def __init__(
        self, model: DiagonalModel, view: str, phi: Tensor, loc: Tensor, scale: Tensor
    ) -> None:
        self.model, self.view, self.phi, self.normal = model, view, phi, QuickNormal(loc, scale)
        self.ruler = model.rulers[f"eps_{view}"]
        self.flow = model.flows[view] if view in model.flows.names else None
        self.last: tuple[Tensor, Tensor, Tensor] | None = None
        super().__init__(self.normal.batch_shape[:-1], loc.shape[-1:], validate_args=False)

    def from_noise(self, normal: Tensor) -> Tensor:
        drawn = torch.addcmul(self.normal.loc, self.normal.scale, normal)
        if self.flow is None:
            return drawn
        shared, private = self._split(drawn)
        private, log_volume = self.flow.inverse(private, shared)
        eps = self._with_private(drawn, private)
        self.last = eps, drawn, log_volume  # which spares `log_prob` a pass of the flow
        return eps

    def rsample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        return self.from_noise(torch.randn(self.shape(sample_shape), device=self.phi.device))

    def log_prob(self, value: Tensor) -> Tensor:
        if self.flow is None:
            return self.normal.log_prob(value).sum(-1)
        if self.last is not None and self.last[0] is value:
            _, drawn, log_volume = self.last
        else:
            shared, private = self._split(value)
            private, log_volume = self.flow(private, shared)
            drawn = self._with_private(value, private)
        return self.normal.log_prob(drawn).sum(-1) + log_volume

    def _split(self, eps: Tensor) -> tuple[Tensor, ...]:
        """The shared and the private coordinates of z_m."""
        z = self.model.mix(self.view, {"phi": self.phi, f"eps_{self.view}": eps})
        return z.split([self.model.n_shared, self.model.n_private], -1)

    def _with_private(self, eps: Tensor, private: Tensor) -> Tensor:
        shared = self.ruler.standardise(eps)[..., : self.model.n_shared]
        return self.ruler.restore(torch.cat([shared, private], -1))


class Where(dist.TorchDistribution):
    """``posterior`` in the rows that are ``present`` (rows, 1), and ``prior`` in the others."""

    arg_constraints: ClassVar[dict[str, constraints.Constraint]] = {}
    support = constraints.real_vector
    has_rsample = True

    def __init__(self, present: Tensor, posterior: Distribution, prior: Distribution) -> None:
        self.present, self.posterior, self.prior = present, posterior, prior
        super().__init__(posterior.batch_shape, posterior.event_shape, validate_args=False)

    def rsample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        value = self.posterior.rsample(sample_shape)
        return torch.where(self.present, value, self.prior.sample(value.shape[:-1]))

    def log_prob(self, value: Tensor) -> Tensor:
        either = self.posterior.log_prob(value), self.prior.log_prob(value)
        return torch.where(self.present[:, 0], *either)
