"""Pieces that encoders and decoders share."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

SMALL_NETWORK = 50_000  # weights; below this, casting to bfloat16 costs more than it saves


class Dense(nn.Module):
    """A linear map plus a multilayer perceptron that starts at zero.

    Few rows can teach no more than the linear part, and it is learned first.
    """

    def __init__(self, n_in: int, hidden: Sequence[int], n_out: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.linear = nn.Linear(n_in, n_out)
        layers: list[nn.Module] = []
        for width_in, width_out in pairwise([n_in, *hidden]):
            layers += [nn.Linear(width_in, width_out), nn.SiLU(), nn.Dropout(dropout)]
        self.bend = nn.Sequential(*layers, zeroed(nn.Linear(hidden[-1], n_out, bias=False)))

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            straight = self.linear(x)
        return straight + self.bend(x)


class Quick(nn.Module):
    """Trains a network in bfloat16 where the hardware has it. Its output is always float32.

    Evaluation stays in float32, so that a row's result does not depend on its batch.
    """

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    @functools.cached_property
    def is_large(self) -> bool:
        return sum(weight.numel() for weight in self.parameters()) > SMALL_NETWORK

    def forward(self, x: Tensor) -> Tensor:
        reduced = self.training and self.is_large and has_bfloat16(x.device.type)
        with torch.autocast(x.device.type, torch.bfloat16, enabled=reduced):
            output: Tensor = self.network(x)
        return output.flatten(1).float()


@functools.cache
def has_bfloat16(device_type: str) -> bool:
    """Whether bfloat16 runs on instructions of its own. Emulated, it is slower than float32."""
    if device_type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    able = torch.cpu.get_capabilities()
    return device_type == "cpu" and any(able.get(name) for name in ("avx512_bf16", "amx_bf16"))


def zeroed(layer: nn.Module) -> nn.Module:
    for weight in layer.parameters():
        nn.init.zeros_(weight)
    return layer


def as_channels(shape: tuple[int, ...]) -> tuple[int, int, int]:
    """(channels, height, width) of an image with or without a channel axis."""
    return (shape[0] if len(shape) == 3 else 1), shape[-2], shape[-1]
