"""Cells missing inside a view: fill them before the encoder, and allow for the doubt after it."""

from __future__ import annotations

import torch
from torch import Tensor

from vpcca.guides.cca import lemma_1

FILLING_STEPS = 10
FEW_SEEN = 0.35  # below this share, solving for the seen cells converges faster
SEEN_SHARES = (0.0, 0.05, 0.15, 0.4, 0.7, 0.9, 1.0)  # at which an encoder's doubt is measured
MAX_DOUBT = 0.999
NOISE_HALVINGS, NOISE_ROWS = 4, 500


def fill(x: Tensor, mask: Tensor, axes: Tensor, signal: Tensor) -> Tensor:
    """Put in each hole its conditional mean under probabilistic PCA.

    The precision is proportional to I − axes · diag(signal) · axesᵀ, where ``signal`` is the share
    of each axis's variance that is not noise. Conjugate gradients solve for all rows at once: with
    the precision of a row's holes, or with the covariance of its seen cells if those are few.
    """
    few_seen = mask.float().mean(-1, keepdim=True) < FEW_SEEN
    gains = torch.where(few_seen, signal / (1 - signal).clamp(min=1e-6), -signal)
    unknown = mask == few_seen

    def times_matrix(values: Tensor) -> Tensor:
        return values + (values @ axes) * gains @ axes.T

    def dot(a: Tensor, b: Tensor) -> Tensor:
        return (a * b).sum(-1, keepdim=True)

    x, solution = x * mask, torch.zeros_like(x)
    residual = direction = torch.where(few_seen, x, -times_matrix(x) * unknown)
    for _ in range(FILLING_STEPS):
        change, size = times_matrix(direction) * unknown, dot(residual, residual)
        step = size / (dot(direction, change) + 1e-12)
        solution, residual = solution + step * direction, residual - step * change
        direction = residual + dot(residual, residual) / (size + 1e-12) * direction
    return torch.where(mask, x, torch.where(few_seen, times_matrix(solution), solution))


def noise_level(
    complete: Tensor, axes: Tensor, variances: Tensor, n_rows: int, most: float
) -> float:
    """The noise variance, at most ``most``, with which `fill` best restores a cell of a new row.

    One hole's filling is a ridge regression on the other columns, whose leave-one-out error has a
    closed form. ``complete`` holds rows without holes, from the ``n_rows`` that gave the axes.
    """
    rows = complete[:NOISE_ROWS]
    if not len(rows) or axes.shape[1] < len(axes):
        return most

    def error(noise: float) -> float:
        precision = axes / (variances + noise) @ axes.T
        pull = rows @ precision
        residual = pull / precision.diagonal()
        leverage = ((pull * rows).sum(1, keepdim=True) - pull * residual) / n_rows
        return (residual / (1 - leverage)).square().mean().item()

    return min((most / 2**halvings for halvings in range(NOISE_HALVINGS + 1)), key=error)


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
