"""Pieces that encoders and decoders share."""

from __future__ import annotations

import functools
from contextlib import nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vpcca.model import ranks

LINEAR_PACE = 0.1  # at full pace, the noise of Adam's steps would spoil a good linear map
MANY_ROWS = 512
CACHED_ROWS = 2048  # whose hidden units stay in the processor's cache
SMALL_NETWORK = 50_000  # weights; below this, casting to bfloat16 costs more than it saves


class Perceptron(nn.Sequential):
    """Two hidden layers. Its output starts at zero."""

    def __init__(
        self, n_in: int, n_out: int, width: int, dropout: tuple[float, float] = (0.0, 0.0)
    ) -> None:
        super().__init__(
            Dropout(dropout[0]),
            Linear(n_in, width),
            nn.SiLU(),
            Linear(width, width),
            nn.SiLU(),
            Dropout(dropout[1]),
            last := Linear(width, n_out, bias=False),
        )
        nn.init.zeros_(last.weight)


class Dense(nn.Module):
    """A linear map, which can be started in closed form, plus a perceptron if it has a width."""

    start: Tensor

    def __init__(
        self,
        n_in: int,
        n_out: int,
        width: int,
        dropout: tuple[float, float],
        pace: float = LINEAR_PACE,
    ) -> None:
        super().__init__()
        self.pace = pace  # of the linear map's steps, against the perceptron's
        self.register_buffer("start", torch.zeros(n_out, n_in))
        self.change = nn.Parameter(torch.randn(n_out, n_in) / (3 * n_in) ** 0.5 / pace)
        self.bias = nn.Parameter(torch.zeros(n_out))
        self.bend = Perceptron(n_in, n_out, width, dropout) if width else None

    def forward(self, x: Tensor) -> Tensor:
        if x.is_cpu and len(x) > CACHED_ROWS and not self.training:
            return torch.cat([self(part) for part in x.tensor_split(-(-len(x) // CACHED_ROWS))])
        with torch.autocast(x.device.type, enabled=False):
            straight = F.linear(x, self.start.add(self.change, alpha=self.pace), self.bias)
        return straight if self.bend is None else straight + self.bend(x)

    @torch.no_grad()
    def start_at(self, weight: Tensor) -> None:
        """Become the map ``weight`` (first outputs, n_in). Weight decay then pulls towards it."""
        self.start[: len(weight)] = weight
        self.change.zero_()
        if self.bend is not None:  # its inputs that are never used should not dilute the others
            for first in self.bend[1].parameters():
                first.mul_((weight.shape[1] / weight.any(0).sum().clamp(min=1)) ** 0.5)


class Linear(nn.Linear):
    """On many rows in float32, a convolution is up to twice as fast as the same matrix product."""

    def forward(self, x: Tensor) -> Tensor:
        if self.training or not x.is_cpu or x[..., 0].numel() < MANY_ROWS:
            return super().forward(x)
        pixels = x.flatten(0, -2)[None, :, None].permute(0, 3, 1, 2)
        rows = F.conv2d(pixels, self.weight[..., None, None], self.bias)[0, ..., 0].T
        return rows.unflatten(0, x.shape[:-1])


class Dropout(nn.Dropout):
    """Draws a byte for each unit, eight at a time, where torch's own draws a float for each."""

    def forward(self, x: Tensor) -> Tensor:
        if not (self.training and self.p):
            return x
        words = x.new_empty(-(-x.numel() // 8), dtype=torch.int64).random_(-(2**63), None)
        n_dropped = round(256 * self.p)
        kept = words.view(torch.uint8)[: x.numel()].view(x.shape) >= n_dropped
        return x * kept.view(torch.uint8).to(x.dtype).mul_(256 / (256 - n_dropped))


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
        normalisation = ranks.SharedNormalisation() if ranks.is_sharing() else nullcontext()
        with reduced_precision(x.device, self.training and self.is_large), normalisation:
            output: Tensor = self.network(x)
        return output.flatten(1).float()


def reduced_precision(device: torch.device, wanted: bool) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, wanted and has_bfloat16(device.type))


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
