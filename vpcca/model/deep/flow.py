"""A conditional normalising flow of affine couplings (Dinh et al. 2017)."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from vpcca.model.networks import Perceptron

N_COUPLINGS, WIDTH = 10, 128


class Flow(nn.Module):
    """Starts as the identity. Each coupling moves half of the coordinates, given the others."""

    kept: Tensor

    def __init__(self, size: int, n_given: int) -> None:
        super().__init__()
        # Each bit of a coordinate's number splits them in two, and each half has its turn.
        layers = torch.arange(N_COUPLINGS)[:, None]
        kept = ((torch.arange(size) >> (layers // 2)) + layers) % 2
        self.register_buffer("kept", kept.float(), persistent=False)
        self.couplings = nn.ModuleList(
            Perceptron(size + n_given, 2 * size, WIDTH) for _ in range(N_COUPLINGS)
        )

    def forward(self, x: Tensor, given: Tensor) -> tuple[Tensor, Tensor]:
        """y, and log |∂y/∂x|."""
        log_volume = x.new_zeros(())
        for layer in range(N_COUPLINGS):
            shift, log_scale = self._move(layer, x, given)
            x, log_volume = x * log_scale.exp() + shift, log_volume + log_scale.sum(-1)
        return x, log_volume

    def inverse(self, y: Tensor, given: Tensor) -> tuple[Tensor, Tensor]:
        """The x that gives ``y``, and log |∂y/∂x| there."""
        log_volume = y.new_zeros(())
        for layer in reversed(range(N_COUPLINGS)):
            shift, log_scale = self._move(layer, y, given)
            y, log_volume = (y - shift) / log_scale.exp(), log_volume + log_scale.sum(-1)
        return y, log_volume

    def _move(self, layer: int, x: Tensor, given: Tensor) -> tuple[Tensor, Tensor]:
        kept = self.kept[layer]
        shift, raw = self.couplings[layer](torch.cat([x * kept, given], -1)).chunk(2, -1)
        return shift * (1 - kept), raw.tanh() * (1 - kept)
