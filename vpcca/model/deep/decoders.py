"""The networks g_m that turn a view's latents z_m into its likelihood's arguments."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vpcca.model.batch import Layout
from vpcca.model.networks import Quick, as_channels

# In standard deviations; a copied column would otherwise have infinite density.
MIN_NOISE, MIN_TABLE_NOISE = 0.01, 0.001
START_NOISE = 0.7
NOISE_GAIN = 5.0  # Adam moves every weight at one pace, and a log noise level has far to go
NOISE_RANGE = 2.0  # the most that the latents may move a log noise level


class Decoder(nn.Module):
    """A network, an intercept and a linear effect of the covariates, with a learned noise level.

    A table has a noise level for each column. An image has one, which a pixel's brightness may
    raise or lower by a bounded factor: left free, a blank border's would swamp the objective.
    """

    least_noise = MIN_NOISE

    def __init__(self, network: nn.Module, layout: Layout, n_covariates: int) -> None:
        super().__init__()
        self.network = Quick(network)
        self.intercept: Tensor
        self.register_buffer("intercept", torch.zeros(layout.n_outputs))
        self.effects = nn.Parameter(torch.zeros(n_covariates, layout.n_outputs), n_covariates > 0)
        learned = layout.likelihood.has_noise and not isinstance(self, VarianceDecoder)
        n_levels = 1 if layout.is_image else layout.n_outputs
        start = torch.full((n_levels,), math.log(START_NOISE) / NOISE_GAIN)
        self.log_noise = nn.Parameter(start, requires_grad=learned)
        self.shading = nn.Parameter(torch.zeros(3)) if learned and layout.is_image else None

    @property
    def noise(self) -> Tensor:
        return (NOISE_GAIN * self.log_noise).exp() + self.least_noise

    def set_noise(self, noise: Tensor) -> None:
        above = (noise - self.least_noise).clamp(min=self.least_noise / 10)
        self.log_noise.copy_(above.log() / NOISE_GAIN)

    def forward(self, z: Tensor, covariates: Tensor) -> tuple[Tensor, Tensor]:
        """The predictor (..., rows, n_outputs) and the noise, from ``z`` (..., rows, latents)."""
        predictor, noise = self.split(self.network(z.flatten(0, -2)).unflatten(0, z.shape[:-1]))
        offset = self.intercept + covariates @ self.effects if len(self.effects) else self.intercept
        predictor = predictor + offset
        if self.shading is not None:
            constant, slope, curve = NOISE_GAIN * self.shading
            noise = noise * (constant + predictor * (slope + curve * predictor)).tanh().exp()
        return predictor, noise

    def split(self, output: Tensor) -> tuple[Tensor, Tensor]:
        """The predictor and the noise, from the network's output."""
        return output, self.noise


class TableDecoder(Decoder):
    """If its network has two outputs a cell, the second moves the noise by a bounded factor."""

    least_noise = MIN_TABLE_NOISE

    def split(self, output: Tensor) -> tuple[Tensor, Tensor]:
        if output.shape[-1] == len(self.intercept):
            return output, self.noise
        predictor, raw = output.chunk(2, -1)
        log_noise = torch.add(NOISE_GAIN * self.log_noise, raw.tanh(), alpha=NOISE_RANGE)
        return predictor, log_noise.exp() + self.least_noise


class VarianceDecoder(Decoder):
    """The paper's: half of the network's output is each cell's variance."""

    def split(self, output: Tensor) -> tuple[Tensor, Tensor]:
        predictor, variance = output.chunk(2, -1)
        return predictor, (F.softplus(variance) + self.least_noise**2).sqrt()


class ImageDecoder(nn.Module):
    """Convolutions on a grid of at most 8 × 8, doubled as need be, whose cells become patches.

    Working on the coarse grid costs a fraction of transposed convolutions at full size.
    """

    def __init__(self, n_latents: int, shape: tuple[int, ...], copies: int = 1) -> None:
        super().__init__()
        channels, self.height, self.width = as_channels(shape)
        doublings = max(math.ceil(math.log2(max(self.height, self.width) / 8)), 1)
        patch = min(2**doublings, 4)
        self.grid = [math.ceil(side / 2**doublings) for side in (self.height, self.width)]
        self.dense = nn.Sequential(
            nn.Linear(n_latents, 256),
            nn.ReLU(inplace=True),
            nn.Linear(256, 32 * math.prod(self.grid)),
        )
        layers: list[nn.Module] = [nn.ReLU()]
        for _ in range(doublings - 2):
            layers += [nn.ConvTranspose2d(32, 32, 4, stride=2, padding=1), nn.ReLU(inplace=True)]
        to_patches = nn.Conv2d(32, copies * channels * patch**2, 3, padding=1)
        self.convolutions = nn.Sequential(*layers, to_patches, nn.PixelShuffle(patch))

    def forward(self, z: Tensor) -> Tensor:
        channels_last = self.dense(z).unflatten(1, (*self.grid, 32)).permute(0, 3, 1, 2)
        image: Tensor = self.convolutions(channels_last)
        return image[..., : self.height, : self.width]
