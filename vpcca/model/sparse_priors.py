"""The priors that ship for loadings, and for the sparse model's noise.

Each is a callable of its site's shape, as a user's own would be: (features, factors) for a view's
loadings. They describe standardised data. ``starts`` tells a guide where the prior's own sites
lie when the loadings have the mean squares ``squares``, (features, factors).
"""

from __future__ import annotations

import math
from dataclasses import dataclass, fields
from numbers import Real

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Distribution, constraints

from vpcca.model.sparse_horseshoe import HorseshoeMarginal


@dataclass(frozen=True)
class _PositiveSettings:
    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if value is None and field.default is None:
                continue
            if not isinstance(value, Real) or not 0 < float(value) < math.inf:
                name = type(self).__name__
                raise ValueError(f"{name}'s {field.name} must be a positive number, not {value!r}.")


@dataclass(frozen=True)
class ARD(_PositiveSettings):
    """Gaussian loadings with a Gamma(shape, rate) precision for each column of each view.

    A view switches a factor off by giving its column a large precision. This is the default.
    """

    shape: float = 0.5
    rate: float = 1e-3

    def __call__(self, size: torch.Size) -> Distribution:
        return dist.Normal(0.0, self._scales(size))

    def starts(self, squares: Tensor) -> dict[str, Tensor]:
        return {"relevance": (self.shape + len(squares) / 2) / (self.rate + squares.sum(0) / 2)}

    def _scales(self, size: torch.Size) -> Tensor:
        hyperprior = dist.Gamma(self.shape, self.rate).expand(size[-1:]).to_event(1)
        scales = pyro.sample("relevance", hyperprior).rsqrt()
        return scales.unsqueeze(-2) if len(size) > 1 else scales


@dataclass(frozen=True)
class NonNegative(ARD):
    """Half-normal loadings, with ARD on their columns."""

    def __call__(self, size: torch.Size) -> Distribution:
        return dist.HalfNormal(self._scales(size))


@dataclass(frozen=True)
class Horseshoe(_PositiveSettings):
    """Loadings that are mostly near zero, with the large ones left almost unshrunk.

    A loading's standard deviation is a HalfCauchy(scale) of its column times a HalfCauchy(1) of
    its own, which is integrated out.
    """

    scale: float = 0.1

    def __call__(self, size: torch.Size) -> Distribution:
        column = pyro.sample("column", dist.HalfCauchy(self.scale).expand(size[-1:]).to_event(1))
        return HorseshoeMarginal(column)

    def starts(self, squares: Tensor) -> dict[str, Tensor]:
        return {"column": squares.median(0).values.sqrt()}


@dataclass(frozen=True)
class SpikeAndSlab(_PositiveSettings):
    """Each loading is from a wide Gaussian, or from one ``spike`` times as wide.

    Each column learns the slab's width and its share of the loadings. The choice itself is summed
    out, so that gradients can train the rest.
    """

    spike: float = 0.03

    def __call__(self, size: torch.Size) -> Distribution:
        share = pyro.sample("share", dist.Beta(1.0, 1.0).expand(size[-1:]).to_event(1))
        slab = pyro.sample("slab", dist.HalfCauchy(1.0).expand(size[-1:]).to_event(1))
        choice = dist.Categorical(torch.stack([1 - share, share], -1))
        widths = torch.stack([self.spike * slab, slab], -1)
        return dist.MixtureSameFamily(choice, dist.Normal(0.0, widths))

    def starts(self, squares: Tensor) -> dict[str, Tensor]:
        large = squares > squares.amax(0) / 25
        share = (large.sum(0) + 1) / (len(squares) + 2)
        return {"share": share, "slab": ((squares * large).sum(0) / large.sum(0)).sqrt()}


@dataclass(frozen=True)
class GammaPrecision(_PositiveSettings):
    """The prior of a noise level σ whose precision 1 / σ² is Gamma(shape, rate).

    These are the paper's a and b. With no ``rate`` each view learns its own, so that its features
    inform each other's noise. This is the default.
    """

    shape: float = 6.0
    rate: float | None = None

    def __call__(self, size: torch.Size) -> Distribution:
        rate = self.rate or pyro.param("rate", torch.tensor(1.0), constraint=constraints.positive)
        root = dist.transforms.PowerTransform(-0.5)
        return dist.TransformedDistribution(dist.Gamma(self.shape, rate), [root])
