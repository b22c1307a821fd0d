"""The networks f_m that give a view's moments μ_m and σ_m, and its vote on the correlations p."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vpcca.model.batch import Layout, Observed
from vpcca.model.networks import Dense, Quick, as_channels

MIN_SCALE = 1e-3
INPUT_DROPOUT = 0.2
HIDDEN_ROWS = 0.1  # the share of training rows that lose some cells
MAX_HIDDEN_CELLS = 0.9


class Encoder(nn.Module):
    """Standardises a view, takes out the covariates' effect, fills its holes and runs a network.

    The network's output is [μ, raw σ², logit p]. ``doubt`` lets holes widen σ.
    """

    center: Tensor
    spread: Tensor
    effects: Tensor

    def __init__(
        self,
        network: nn.Module,
        layout: Layout,
        n_covariates: int,
        sizes: tuple[int, int],
        augment: nn.Module | None = None,
        hide_cells: bool = True,
    ) -> None:
        super().__init__()
        self.network = Quick(network)
        self.layout, self.augment, self.hide_cells = layout, augment, hide_cells
        self.n_shared, self.n_latents = sizes
        self.register_buffer("center", torch.zeros(layout.n_outputs))
        self.register_buffer("spread", torch.ones(layout.n_outputs))
        self.register_buffer("effects", torch.zeros(n_covariates, layout.n_outputs))
        self.doubt = nn.Parameter(torch.zeros(self.n_latents))

    def forward(self, observed: Observed, covariates: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """μ and σ (rows, latents), and the logits of p (rows, shared)."""
        x, mask = self.standardised(observed, covariates)
        if self.training and self.hide_cells:
            mask = _with_random_holes(mask, x)
        x, lost = self.filled(Observed(x, mask))
        x = x.unflatten(1, input_shape(self.layout))
        if self.training and self.augment is not None:
            x = self.augment(x)
        mean, raw, logits = self.network(x).split([self.n_latents] * 2 + [self.n_shared], -1)
        variance = F.softplus(raw + (1 + self.doubt) * lost) + MIN_SCALE**2
        return mean, variance.sqrt(), logits

    def standardised(self, observed: Observed, covariates: Tensor) -> Observed:
        values, mask = self.layout.likelihood.linearise(observed)
        expected = self.center + covariates @ self.effects if len(self.effects) else self.center
        return Observed((values - expected) / self.spread, mask)

    def filled(self, standardised: Observed) -> tuple[Tensor, Tensor | float]:
        """The values with 0 in their holes, and minus the log of the share that was seen."""
        x, mask = standardised
        if mask is None:
            return x, 0.0
        seen = mask.sum(-1, keepdim=True).clamp(min=1) / mask.shape[-1]
        # Scaling up what is left keeps a table's projections unbiased, as in dropout.
        return x * mask * (1 if self.layout.is_image else 1 / seen), -seen.log()


def input_shape(layout: Layout) -> tuple[int, ...]:
    """The shape of a row as a network gets it: the view's own, unless its likelihood widens it."""
    return layout.shape if layout.n_outputs == layout.n_features else (layout.n_outputs,)


def _with_random_holes(mask: Tensor | None, x: Tensor) -> Tensor:
    """Hide a random share of the cells of a few rows, so that real holes are nothing new."""
    mask = torch.ones_like(x, dtype=torch.bool) if mask is None else mask.clone()
    rows = torch.randperm(len(x), device=x.device)[: int(HIDDEN_ROWS * len(x))]
    rate = MAX_HIDDEN_CELLS * torch.rand(len(rows), 1, device=x.device) ** 2
    mask[rows] &= torch.rand(len(rows), x.shape[1], device=x.device) > rate
    return mask


class TableEncoder(nn.Module):
    """A dense network. A wide table is first cut down to ``n_axes`` fixed directions."""

    basis: Tensor | None

    def __init__(self, n_features: int, n_axes: int, n_out: int) -> None:
        super().__init__()
        is_wide = n_features > 2 * n_axes
        self.register_buffer("basis", torch.zeros(n_features, n_axes) if is_wide else None)
        self.dense = Dense(
            n_axes if is_wide else n_features, n_out, INPUT_DROPOUT * (n_features > 32)
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.dense(x if self.basis is None else (x @ self.basis).float())

    def start_at(self, weight: Tensor, bias: Tensor) -> None:
        """Become the map x @ weight + bias, where ``weight`` lies in the span of the basis."""
        if self.basis is not None:
            weight = self.basis.T @ weight / (self.basis**2).sum(0).clamp(min=1e-12)[:, None]
        self.dense.start_at(weight, bias)


class ImageEncoder(nn.Module):
    """Strided convolutions with batch normalisation, down to at most 4 × 4, then a dense layer."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.shape = channels, height, width = as_channels(shape)
        halvings = math.ceil(math.log2(max(height, width, 4) / 4))
        strides = [1] * (3 - halvings) + [2] * halvings
        layers: list[nn.Module] = []
        for depth, stride in enumerate(strides):
            wider, kernel = min(32 * 2**depth, 128), 5 if depth == 0 else 3
            layers += [
                nn.Conv2d(channels, wider, kernel, stride, padding=kernel // 2, bias=False),
                nn.BatchNorm2d(wider),
                nn.ReLU(inplace=True),
            ]
            channels, height, width = wider, -(-height // stride), -(-width // stride)
        self.convolutions = nn.Sequential(*layers)
        self.dense = nn.Sequential(nn.Linear(channels * height * width, 256), nn.ReLU(inplace=True))

    def forward(self, x: Tensor) -> Tensor:
        images = x.reshape(-1, *self.shape).to(memory_format=torch.channels_last)
        return self.dense(self.convolutions(images).permute(0, 2, 3, 1).flatten(1))


class Jitter(nn.Module):
    """Turns, scales, shears and shifts each image a little, at random."""

    def __init__(self, amount: float = 0.15) -> None:
        super().__init__()
        self.amount = amount

    def forward(self, x: Tensor) -> Tensor:
        images = x.reshape(-1, *as_channels(x.shape[1:]))
        change = self.amount * (2 * torch.rand(len(x), 2, 3, device=x.device) - 1)
        grid = F.affine_grid(torch.eye(2, 3, device=x.device) + change, [*images.shape], False)
        return F.grid_sample(images, grid, padding_mode="border", align_corners=False).view_as(x)
