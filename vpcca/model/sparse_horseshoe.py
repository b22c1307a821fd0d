"""The horseshoe distribution, with its local scale integrated out.

Drawing a scale for each loading makes a funnel, in which gradients are wild and a mean field is
poor. The integral has a closed form (Carvalho, Polson and Scott 2010).
"""

from __future__ import annotations

import math
from typing import Any, ClassVar

import numpy as np
import pyro.distributions as dist
import torch
from scipy import special
from torch import Tensor
from torch.distributions import constraints

# torch has no exponential integral, so log(eᵘ E₁(u)) is read off a table over log u.
LOWEST, SPACING = -30.0, 1 / 32
_U = np.exp(np.arange(LOWEST, 15, SPACING))
_TABLE = torch.tensor(
    np.log(np.where(_U < 500, special.exp1(_U) * np.exp(np.minimum(_U, 500)), 1 / (_U + 1)))
)


class HorseshoeMarginal(dist.TorchDistribution):
    """w = scale · λ · ε, with λ ~ HalfCauchy(1) and ε ~ N(0, 1).

    p(w) = eᵘ E₁(u) / (scale √(2π³)), where u = w² / (2 scale²).
    """

    arg_constraints: ClassVar[dict[str, constraints.Constraint]] = {"scale": constraints.positive}
    support = constraints.real

    def __init__(self, scale: Tensor, batch_shape: torch.Size | None = None) -> None:
        self.scale = scale
        super().__init__(scale.shape if batch_shape is None else batch_shape, validate_args=False)

    def expand(self, batch_shape: tuple[int, ...], _instance: Any = None) -> HorseshoeMarginal:
        return HorseshoeMarginal(self.scale, torch.Size(batch_shape))

    def sample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        blank = self.scale.new_empty(self._extended_shape(torch.Size(sample_shape)))
        return self.scale.detach() * torch.randn_like(blank) * blank.cauchy_()

    def log_prob(self, value: Tensor) -> Tensor:
        log_u = torch.log((value / self.scale) ** 2 / 2 + math.exp(LOWEST))
        place, table = (log_u - LOWEST) / SPACING, _TABLE.to(log_u)
        below = place.detach().nan_to_num().clamp(0, len(table) - 2).long()
        # Past the table's end, its last slope of −1 is the right one.
        curve = torch.lerp(table[below], table[below + 1], place - below)
        return curve - self.scale.log() - math.log(2 * math.pi**3) / 2
