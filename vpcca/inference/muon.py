"""Muon (Jordan et al. 2024): momentum whose steps are made nearly orthogonal.

`torch.optim.Muon` takes no convolution kernels, and uses bfloat16 even where that is emulated.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from vpcca.model.networks import has_bfloat16

MOMENTUM = 0.9
ADAM_SIZE = 0.2  # the root mean square of Adam's steps, so that one learning rate serves both
POLYNOMIAL, N_ITERATIONS = (3.4445, -4.775, 2.0315), 3


class Muon(torch.optim.Optimizer):
    """``pace`` multiplies the learning rate."""

    def __init__(self, matrices: Iterable[Tensor], pace: float, weight_decay: float) -> None:
        super().__init__(matrices, {"lr": 0.0, "pace": pace, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        rate, by_shape = group["lr"] * group["pace"], defaultdict(list)
        for weight in group["params"]:
            if weight.grad is not None:
                by_shape[weight.shape].append(weight)
        for weights in by_shape.values():  # small matrices cost less together
            ahead = torch.stack([self._ahead(weight) for weight in weights]).flatten(2)
            size = rate * ADAM_SIZE * max(ahead.shape[1:]) ** 0.5
            for weight, direction in zip(weights, orthogonalised(ahead), strict=True):
                weight.mul_(1 - rate * group["weight_decay"])
                weight.sub_(direction.reshape_as(weight), alpha=size)

    def _ahead(self, weight: Any) -> Tensor:
        """Nesterov's momentum."""
        state = self.state[weight]
        if not state:
            state["momentum"] = torch.zeros_like(weight)
        return weight.grad.lerp(state["momentum"].lerp_(weight.grad, 1 - MOMENTUM), MOMENTUM)


def orthogonalised(matrices: Tensor) -> Tensor:
    """The same singular vectors, with all but the weakest singular values brought near 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalised(matrices.mT).mT
    (a, b, c), x = POLYNOMIAL, matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-7)
    x = x.bfloat16() if has_bfloat16(x.device.type) else x
    for _ in range(N_ITERATIONS):  # of Newton and Schulz
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x
