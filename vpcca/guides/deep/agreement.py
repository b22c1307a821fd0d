"""How far the views agree over a batch: the agreement term of the per-view guide, and ρ.

Where several processes share a batch, `total` reaches over all of its rows.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from vpcca.model.ranks import total

FIRST_WEIGHT, LAST_WEIGHT = 2.0, 0.1
IN_USE = 0.2  # below this variance a coordinate's mean says little, however well it correlates
ONE_FACTOR_STEPS = 12


class Moments(NamedTuple):
    """Second moments of the encoders' shared means, each on the rows that have its views."""

    between: Tensor  # (coordinates, views, views): each coordinate's covariance between views
    within: Tensor  # (views, coordinates, coordinates)
    counts: Tensor  # (views, views): the rows that have both


def moments(means: Tensor, present: Tensor) -> Moments:
    """From ``means`` (rows, views, coordinates) and the 0 or 1 of ``present`` (rows, views, 1)."""
    counts = total(present[..., 0].T @ present[..., 0])
    center = total((means * present).sum(0)) / counts.diag()[:, None].clamp(min=1)
    centred = (means - center) * present
    dof = (counts - 1).clamp(min=1)
    between = total(torch.einsum("nli,nmi->ilm", centred, centred)) / dof
    within = total(torch.einsum("nmi,nmj->mij", centred, centred)) / dof.diag()[:, None, None]
    return Moments(between, within, counts)


def latent_penalty(batch: Moments) -> Tensor:
    """−2 Σ_i w_i C_ii + Σ_ij min(w_i, w_j) V_ij², with C averaged over pairs and V over views.

    This is the Eckart–Young form of CCA, which needs no inverse. The falling weights nest it, so
    that coordinates come out in order of correlation.
    """
    pairs, views = _pairs(batch.counts).sign(), (batch.counts.diag() > 1).float()
    c = (batch.between * pairs).sum((1, 2)) / pairs.sum().clamp(min=1)
    v = torch.einsum("m,mij->ij", views, batch.within) / views.sum().clamp(min=1)
    w = torch.linspace(FIRST_WEIGHT, LAST_WEIGHT, len(c), device=c.device)
    # With no pair of views there is nothing to agree on, and V alone would empty the latents.
    return pairs.amax() * ((torch.minimum(w[:, None], w) * v**2).sum() - 2 * (w * c).sum())


def correlations(batch: Moments) -> Tensor:
    """ρ (views, coordinates) such that views l and m correlate by about √(ρ_l ρ_m).

    Each coordinate is a one-factor model, fitted by damped alternating least squares. For two
    views this gives ρ_1 = ρ_2 = their correlation.
    """
    pairs = _pairs(batch.counts)
    scale = batch.between.diagonal(dim1=1, dim2=2).clamp(min=IN_USE).sqrt()
    r = (batch.between / (scale[:, :, None] * scale[:, None, :])).clamp(0, 1)
    loading = ((r * pairs).sum(-1) / pairs.sum(-1).clamp(min=1)).sqrt()
    for _ in range(ONE_FACTOR_STEPS):
        best = ((r * pairs) @ loading[..., None])[..., 0] / (loading**2 @ pairs + 1e-9)
        loading = (loading + best.clamp(max=1)) / 2
    return loading.T**2


def _pairs(counts: Tensor) -> Tensor:
    """Degrees of freedom of each pair of different views."""
    return (counts - 1).clamp(min=0).fill_diagonal_(0)
