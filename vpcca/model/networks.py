"""Pieces that encoders and decoders share."""

from __future__ import annotations

import functools
from contextlib import nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vpcca.model import ranks

WIDE, NARROW = 256, 64
HIDDEN_DROPOUT = 0.1
LINEAR_PACE = 0.1  # at full pace, the noise of Adam's steps would spoil a good linear map
SMALL_NETWORK = 50_000  # weights; below this, casting to bfloat16 costs more than it saves


class Dense(nn.Module):
    """A linear map, which can be started in closed form, plus a perceptron that starts at zero."""

    start: Tensor

    def __init__(self, n_in: int, n_out: int, input_dropout: float = 0.0) -> None:
        super().__init__()
        self.register_buffer("start", torch.zeros(n_out, n_in))
        self.change = nn.Parameter(torch.randn(n_out, n_in) / (3 * n_in) ** 0.5 / LINEAR_PACE)
        self.bias = nn.Parameter(torch.zeros(n_out))
        width = WIDE if max(n_in, n_out) > 64 else NARROW
        last = nn.Linear(width, n_out, bias=False)
        nn.init.zeros_(last.weight)
        self.bend = nn.Sequential(
            nn.Dropout(input_dropout),
            nn.Linear(n_in, width),
            nn.SiLU(),
            nn.Linear(width, width),
            nn.SiLU(),
            nn.Dropout(HIDDEN_DROPOUT),
            last,
        )

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            straight = F.linear(x, self.start.add(self.change, alpha=LINEAR_PACE), self.bias)
        return straight + self.bend(x)

    @torch.no_grad()
    def start_at(self, weight: Tensor, bias: Tensor | float = 0.0) -> None:
        """Become the map x @ weight + bias. Weight decay then pulls towards it."""
        self.start.copy_(weight.T)
        self.change.zero_()
        self.bias[:] = bias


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
        normalisation = ranks.SharedNormalisation() if ranks.is_sharing() else nullcontext()
        with torch.autocast(x.device.type, torch.bfloat16, enabled=reduced), normalisation:
            output: Tensor = self.network(x)
        return output.flatten(1).float()


@functools.cache
def has_bfloat16(device_type: str) -> bool:
    """Whether bfloat16 runs on instructions of its own. Emulated, it is slower than float32."""
    if device_type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    able = torch.cpu.get_capabilities()
    return device_type == "cpu" and any(able.get(name) for name in ("avx512_bf16", "amx_bf16"))


def as_channels(shape: tuple[int, ...]) -> tuple[int, int, int]:
    """(channels, height, width) of an image with or without a channel axis."""
    return (shape[0] if len(shape) == 3 else 1), shape[-2], shape[-1]
