"""Cells missing inside a view: fill them before the encoder, and allow for the doubt after it."""

from __future__ import annotations

import torch
from torch import Tensor

from vpcca.guides.cca import lemma_1

FILLING_STEPS = 10
SEEN_SHARES = (0.0, 0.05, 0.15, 0.4, 0.7, 0.9, 1.0)  # at which an encoder's doubt is measured
MAX_DOUBT = 0.999


def fill(x: Tensor, mask: Tensor, axes: Tensor, signal: Tensor) -> Tensor:
    """Put in each hole its conditional mean under probabilistic PCA.

    The precision is proportional to I − axes · diag(signal) · axesᵀ, where ``signal`` is the share
    of each axis's variance that is not noise. Conjugate gradients solve for all rows at once.
    """

    def pull(values: Tensor) -> Tensor:
        return ((values @ axes) * signal @ axes.T - values) * ~mask

    def dot(a: Tensor, b: Tensor) -> Tensor:
        return (a * b).sum(-1, keepdim=True)

    x = x * mask
    residual = direction = pull(x)
    for _ in range(FILLING_STEPS):
        change, size = pull(direction), dot(residual, residual)
        step = size / (1e-12 - dot(direction, change))
        x, residual = x + step * direction, residual + step * change
        direction = residual + dot(residual, residual) / (size + 1e-12) * direction
    return x


def doubt_at(seen: Tensor, measured: Tensor) -> Tensor:
    """Interpolate ``measured`` (`SEEN_SHARES`, latents) at each row's share of ``seen`` cells."""
    shares = seen.new_tensor(SEEN_SHARES)
    above = torch.bucketize(seen, shares).clamp(min=1)
    weight = (seen - shares[above - 1]) / (shares[above] - shares[above - 1])
    return measured[above - 1].lerp(measured[above], weight[:, None])


def mend(mean: Tensor, doubt: Tensor, rho: Tensor, voters: Tensor) -> tuple[Tensor, Tensor]:
    """The mean of each z_m, and the variance that holes add, once the other views have spoken.

    Holes cost μ_m the share ``doubt`` of its variance, so it is z_m seen through Gaussian noise.
    Lemma 1 under that noise gives φ, which makes up the loss. With no doubt, μ_m is unchanged.
    """
    kept = 1 - doubt.clamp(max=MAX_DOUBT)
    unbiased, noise = mean / kept, 1 / kept - 1
    phi, s = lemma_1(unbiased, rho.sqrt() * voters, 1 / (1 - rho + noise))
    gain = noise / (1 - rho + noise)
    mended = unbiased.lerp(rho.sqrt() * phi.unsqueeze(-2), gain)
    return mended, gain * (1 - rho) + gain**2 * rho * s.unsqueeze(-2)
