"""A learned Gaussian-mixture prior."""

from __future__ import annotations

from dataclasses import dataclass

import pyro
import pyro.distributions as dist
import torch
from torch.distributions import Distribution, constraints

MIN_SCALE = 0.05  # a component that shrank onto one row would have infinite density


@dataclass(frozen=True)
class GaussianMixture:
    """Clusters in φ: diagonal Normals whose weights, means and scales are learned."""

    n_components: int = 10

    def __post_init__(self) -> None:
        if not isinstance(self.n_components, int) or self.n_components < 1:
            raise ValueError(f"n_components must be a whole number above 0: {self.n_components!r}.")

    def __call__(self, shape: torch.Size) -> Distribution:
        size = (self.n_components, *shape)
        logits = pyro.param("cluster_logits", lambda: torch.zeros(self.n_components))
        means = pyro.param("cluster_means", lambda: 0.6 * torch.randn(size))
        scales = pyro.param(
            "cluster_scales",
            lambda: torch.full(size, 0.8),
            constraint=constraints.greater_than(MIN_SCALE),
        )
        components = dist.Normal(means, scales).to_event(len(shape))
        return dist.MixtureSameFamily(dist.Categorical(logits=logits), components)
