"""The networks g_m that turn a view's latents z_m into its likelihood's arguments."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vpcca.model.batch import Layout
from vpcca.model.networks import Quick, as_channels

MIN_NOISE = 0.01  # in standard deviations; a copied column would otherwise have infinite density
START_NOISE = 0.7
NOISE_GAIN = 5.0  # Adam moves every weight at one pace, and a log noise level has far to go


class Decoder(nn.Module):
    """A network, an intercept and a linear effect of the covariates, with a learned noise level.

    A table has a noise level for each column. An image has one, which a pixel's brightness may
    raise or lower by a bounded factor: left free, a blank border's would swamp the objective.
    With ``noise_from_network``, half of the network's output is each cell's variance instead.
    """

    def __init__(
        self, network: nn.Module, layout: Layout, n_covariates: int, noise_from_network: bool
    ) -> None:
        super().__init__()
        self.network = Quick(network)
        self.noise_from_network = noise_from_network
        self.intercept: Tensor
        self.register_buffer("intercept", torch.zeros(layout.n_outputs))
        self.effects = nn.Parameter(torch.zeros(n_covariates, layout.n_outputs), n_covariates > 0)
        n_levels = 1 if layout.is_image else layout.n_outputs
        learned = layout.likelihood.has_noise and not noise_from_network
        start = torch.full((n_levels,), math.log(START_NOISE) / NOISE_GAIN)
        self.log_noise = nn.Parameter(start, requires_grad=learned)
        self.shading = nn.Parameter(torch.zeros(3)) if learned and layout.is_image else None

    @property
    def noise(self) -> Tensor:
        return (NOISE_GAIN * self.log_noise).exp() + MIN_NOISE

    def set_noise(self, noise: Tensor) -> None:
        self.log_noise.copy_(noise.log() / NOISE_GAIN)

    def forward(self, z: Tensor, covariates: Tensor) -> tuple[Tensor, Tensor]:
        """The predictor (..., rows, n_outputs) and the noise, from ``z`` (..., rows, latents)."""
        predictor = self.network(z.flatten(0, -2)).unflatten(0, z.shape[:-1])
        noise = self.noise
        if self.noise_from_network:
            predictor, variance = predictor.chunk(2, -1)
            noise = (F.softplus(variance) + MIN_NOISE**2).sqrt()
        offset = self.intercept + covariates @ self.effects if len(self.effects) else self.intercept
        predictor = predictor + offset
        if self.shading is not None:
            constant, slope, curve = NOISE_GAIN * self.shading
            noise = noise * (constant + predictor * (slope + curve * predictor)).tanh().exp()
        return predictor, noise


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
