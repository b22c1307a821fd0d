"""The Normal distribution of the deep model's sites, whose density is a good part of each step."""

from __future__ import annotations

import math
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor


class QuickNormal(dist.Normal):
    """Its log density has a closed-form gradient, with a third of autograd's passes over memory."""

    def log_prob(self, value: Tensor) -> Tensor:
        if self._validate_args:
            self._validate_sample(value)
        return _LogDensity.apply(value, self.loc, self.scale)


class _LogDensity(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, value: Tensor, loc: Tensor, scale: Tensor) -> Tensor:
        z, constant = (value - loc).div_(scale), -math.log(2 * math.pi) / 2
        context.save_for_backward(value, loc, scale, z)
        return torch.addcmul(constant - _unexpanded(scale).log(), z, z, value=-0.5)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        value, loc, scale, z = context.saved_tensors
        if torch.is_grad_enabled():  # for second derivatives
            z, weight = (value - loc) / scale, gradient / scale
        else:
            weight = _unexpanded(gradient) / _unexpanded(scale)
        of_loc, (for_value, _, for_scale) = weight * z, context.needs_input_grad
        return -of_loc if for_value else None, of_loc, of_loc * z - weight if for_scale else None


def _unexpanded(x: Tensor) -> Tensor:
    """Without the copies that broadcasting made."""
    return x[tuple(slice(None) if stride else slice(1) for stride in x.stride())]
