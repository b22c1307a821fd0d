"""The networks f_m that give a view's moments μ_m and σ_m, and its vote on the correlations p."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vpcca.guides.deep import holes
from vpcca.guides.deep.jitter import Jitter
from vpcca.guides.deep.standardiser import Standardiser
from vpcca.model import ranks
from vpcca.model.batch import Layout, Observed
from vpcca.model.networks import Quick, as_channels, reduced_precision
from vpcca.model.program import mode

MIN_SCALE = 1e-3
MAX_AXES = 256


class ViewMoments(NamedTuple):
    mean: Tensor  # μ_m, (rows, latents)
    scale: Tensor  # σ_m, (rows, latents)
    logits: Tensor  # of p, (rows, shared)
    doubt: Tensor  # the share of μ_m's variance that the row's holes have cost, (rows, latents)


class Encoder(Standardiser):
    """Standardises a view, takes out the covariates' effect, fills its holes and runs a network.

    The network's output is [μ, raw σ², logit p]. With ``project``, its input is the view's
    `MAX_AXES` leading principal components. With ``jitter``, it trains on slightly moved images,
    and the private means come from a small network of their own, on the unmoved components. The
    agreement term would otherwise take over all features, and leave the private latents unused.
    """

    axes: Tensor
    signal: Tensor
    axis_scales: Tensor
    doubts: Tensor

    def __init__(
        self,
        network: nn.Module,
        layout: Layout,
        n_covariates: int,
        n_shared: int,
        n_latents: int,
        project: bool = False,
        jitter: Jitter | None = None,
    ) -> None:
        super().__init__(layout, n_covariates)
        self.network = Quick(network)
        self.project, self.jitter = project, jitter
        self.done = 0.0  # the share of the training that is over
        self.widths = [n_latents, n_latents, n_shared]
        width, n_axes = layout.n_outputs, min(layout.n_outputs, MAX_AXES)
        self.register_buffer("axes", torch.zeros(width, n_axes))
        self.register_buffer("signal", torch.zeros(n_axes))
        self.register_buffer("axis_scales", torch.ones(n_axes))
        self.register_buffer("doubts", torch.zeros(len(holes.SEEN_SHARES), n_latents))
        self.private = None
        if jitter and (n_private := n_latents - n_shared):
            layers = nn.Linear(n_axes + n_shared, 256), nn.SiLU(), nn.Linear(256, n_private)
            self.private = nn.Sequential(*layers)

    def forward(self, observed: Observed, covariates: Tensor) -> ViewMoments:
        return self.moments(self.standardised(observed, covariates))

    def filled(self, standardised: Observed) -> Tensor:
        x, mask = standardised
        if mask is None or mask.all():
            return x
        rows = ~mask.all(-1)
        return x.index_put((rows,), holes.fill(x[rows], mask[rows], self.axes, self.signal))

    def components(self, x: Tensor) -> Tensor:
        return x @ self.axes / self.axis_scales

    def moments(self, standardised: Observed) -> ViewMoments:
        x, mask = self.filled(standardised), standardised.mask
        inputs = self.components(x) if self.project else x.unflatten(1, self.layout.input_shape)
        if self.training and self.jitter:
            inputs = self.jitter.at(self.done)(inputs)
        # A rare view may have one row in a batch, from which batch normalisation cannot learn.
        with mode([self.network], training=self.training and ranks.total_length(x) > 1):
            mean, raw, logits = self.network(inputs).split(self.widths, -1)
        if self.private is not None:
            shared = mean[:, : logits.shape[1]]
            with reduced_precision(x.device, self.training and self.network.is_large):
                private = self.private(torch.cat([self.components(x), shared.detach()], -1))
            mean = torch.cat([shared, private.float()], -1)
        scale = (F.softplus(raw) + MIN_SCALE**2).sqrt()
        if mask is None:
            return ViewMoments(mean, scale, logits, torch.zeros_like(mean))
        return ViewMoments(mean, scale, logits, holes.doubt_at(mask.float().mean(-1), self.doubts))

    def measure_doubt(self, observed: Observed, covariates: Tensor) -> None:
        """Hide cells of these rows at random, and note how much of μ that loses."""
        x, mask = self.standardised(observed, covariates)
        whole = self.moments(Observed(x, mask)).mean
        self.doubts[0] = 1
        for i, share in list(enumerate(holes.SEEN_SHARES))[1:-1]:
            kept = torch.rand_like(x) < share
            part = self.moments(Observed(x, kept if mask is None else kept & mask)).mean
            lost = ((part - whole) ** 2).mean(0) / (whole.var(0, correction=0) + 1e-6)
            self.doubts[i] = lost.clamp(max=1)


class ImageEncoder(nn.Module):
    """Strided convolutions with batch normalisation, down to at most 4 × 4, then a dense layer.

    ``deeper`` adds two convolutions before the last halving, where depth is cheap, and pays for
    them with a narrower last one.
    """

    def __init__(self, shape: tuple[int, ...], deeper: bool = False) -> None:
        super().__init__()
        self.shape = channels, height, width = as_channels(shape)
        halvings = math.ceil(math.log2(max(height, width, 4) / 4))
        strides = [1] * (3 - halvings) + [2] * halvings
        plan = [(min(32 * 2**depth, 128), stride) for depth, stride in enumerate(strides)]
        if deeper and halvings >= 3:  # a smaller image has a layer that does not halve already
            plan[-1:] = [(plan[-2][0], stride) for stride in (1, 1, 2)]
        layers: list[nn.Module] = []
        for depth, (wider, stride) in enumerate(plan):
            kernel = 5 if depth == 0 else 3
            layers += [
                nn.Conv2d(channels, wider, kernel, stride, padding=kernel // 2, bias=depth == 0),
                nn.BatchNorm2d(wider) if depth else nn.Identity(),  # the first would cost the most
                nn.ReLU(inplace=True),
            ]
            channels, height, width = wider, -(-height // stride), -(-width // stride)
        self.convolutions = nn.Sequential(*layers)
        self.dense = nn.Sequential(nn.Linear(channels * height * width, 256), nn.ReLU(inplace=True))

    def forward(self, x: Tensor) -> Tensor:
        images = x.reshape(-1, *self.shape).to(memory_format=torch.channels_last)
        return self.dense(self.convolutions(images).permute(0, 2, 3, 1).flatten(1))
