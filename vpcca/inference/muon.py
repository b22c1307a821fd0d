"""Muon (Jordan et al. 2024): momentum whose steps are made nearly orthogonal.

`torch.optim.Muon` takes no convolution kernels, and uses bfloat16 even where that is emulated.
"""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor

from vpcca.model.networks import reduced_precision

MOMENTUM = 0.9
ADAM_SIZE = 0.2  # the root mean square of Adam's steps, so that one learning rate serves both
POLYNOMIAL, N_ITERATIONS = (3.4445, -4.775, 2.0315), 3


class Muon(torch.optim.Optimizer):
    def __init__(self, matrices: Iterable[Tensor], weight_decay: float) -> None:
        super().__init__(matrices, {"lr": 0.0, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        for weight in group["params"]:
            if weight.grad is None:
                continue
            state = self.state[weight]
            if not state:
                state["momentum"] = torch.zeros_like(weight)
            ahead = weight.grad.lerp(state["momentum"].lerp_(weight.grad, 1 - MOMENTUM), MOMENTUM)
            direction = orthogonalised(ahead.flatten(1))
            size = group["lr"] * ADAM_SIZE * max(direction.shape) ** 0.5
            weight.mul_(1 - group["lr"] * group["weight_decay"])
            weight.sub_(direction.reshape_as(weight), alpha=size)


def orthogonalised(matrix: Tensor) -> Tensor:
    """The same singular vectors, with all but the weakest singular values brought near 1."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalised(matrix.T).T
    (a, b, c), x = POLYNOMIAL, matrix / (matrix.norm() + 1e-7)
    with reduced_precision(x.device, wanted=True):
        for _ in range(N_ITERATIONS):  # of Newton and Schulz
            gram = x @ x.T
            x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x
