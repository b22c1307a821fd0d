"""How far the views agree over a batch: the parts of the agreement term, and ρ.

Where several processes share a batch, `total` and `mean` reach over all of its rows.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from vpcca.guides.cca import lemma_1_without_each
from vpcca.model.batch import Batch, Observed
from vpcca.model.deep import DeepModel
from vpcca.model.ranks import mean, total

CELL_WEIGHT = 1 / 30  # of one cell's squared error, against the latent penalty
CALIBRATION = 0.1  # of the draws' spread, against the squared error
LEAK_WEIGHT = 0.3  # more leaves private latents unused; less lets draws across views stray
LEAK_WIDTH = 750  # a view with fewer cells has less to gain from its private latents, so pays less
THINNED_ROWS = 0.25  # the share of rows predicted from a random half of the other views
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


def leak_penalty(shared: Tensor, private: Tensor, present: Tensor, widths: Tensor) -> Tensor:
    """The squared covariance of each view's private means with its shared ones.

    If what is shared leaks into the private latents, the decoder reads it there, and draws
    across views lose it. Random halves of the batch multiply, so chance covariance is free.
    """
    weights = _halves(present) * present
    weights = weights / total(weights.sum(1, keepdim=True)).clamp(min=1)
    centred = shared.detach() - total((weights * shared.detach()).sum(1, keepdim=True))
    first, second = total(torch.einsum("hnmi,nmj->hmij", weights * centred, private))
    return LEAK_WEIGHT * (widths / LEAK_WIDTH).clamp(max=1) @ (first * second).sum((1, 2))


def prediction_penalty(model: DeepModel, batch: Batch, means: Tensor, present: Tensor) -> Tensor:
    """The squared error, or deviance, of each table as decoded from the other views' φ.

    A view's own latents explain it so well that the ELBO gains little by predicting it from the
    others. Each table counts equally, and the sum grows with the columns as the ELBO does.
    """
    tables = [view for view in batch.views if not model.layouts[view].is_image]
    penalty = means.new_zeros(())
    if len(batch.views) < 2 or not tables:
        return penalty
    if model.training and len(batch.views) > 2:
        whole_row = torch.rand_like(present[:, :1]) > THINNED_ROWS
        present = present * (whole_row | (torch.rand_like(present) > 0.5))
    rho = model.correlations
    others = lemma_1_without_each(means, rho.sqrt() * present, 1 / (1 - rho))
    phi, s = (part.unbind(1) for part in others)
    for view in tables:
        m = model.views.index(view)
        z = model.padded(rho[m].sqrt() * phi[m])
        spread = (1 - model.padded(rho[m] * (1 - s[m]))).sqrt()
        penalty = penalty + _misfit(model, view, z, spread, batch)
    return penalty * prediction_weight(model)


def _misfit(model: DeepModel, view: str, z: Tensor, spread: Tensor, batch: Batch) -> Tensor:
    """Of one cell of a table, when the other views put its latents at ``z`` ± ``spread``."""
    layout, observed = model.layouts[view], batch.views[view]
    calibrating = model.training and layout.likelihood.continuous
    predictor, noise = model.decoders[view](z, batch.covariates)
    with torch.set_grad_enabled(calibrating):
        drawn, _ = model.decoders[view](z + spread * torch.randn_like(z), batch.covariates)
    # A prediction averages over draws, which under a log link exceeds the mean draw's.
    lift = layout.likelihood.lift((drawn - predictor).detach(), noise.detach())
    deviance = layout.likelihood.deviance(predictor + lift, observed)
    misfit = (deviance * observed.present).mean() / layout.n_features
    if calibrating:
        return misfit + CALIBRATION * _miscalibration(predictor, drawn, noise, observed)
    return misfit


def _miscalibration(predictor: Tensor, drawn: Tensor, noise: Tensor, observed: Observed) -> Tensor:
    """How far the spread of cross-view draws is from the real error, in units of that error.

    Training on the error alone makes decoders steeper, and so intervals too wide.
    """
    variance = mean(observed.masked((drawn - predictor) ** 2 + noise.detach() ** 2)) + 1e-6
    error = mean(observed.masked((observed.values - predictor.detach()) ** 2)) + 1e-6
    return error * (variance / error).log() ** 2


def prediction_weight(model: DeepModel) -> float:
    """What one table's mean squared error adds to `prediction_penalty`."""
    widths = [layout.n_features for layout in model.layouts.values() if not layout.is_image]
    return CELL_WEIGHT * sum(widths) / max(len(widths), 1)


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


def _halves(present: Tensor) -> Tensor:
    """Which half each row is in, (2, rows, 1, 1)."""
    in_first = torch.randperm(len(present), device=present.device)[:, None, None] % 2
    return torch.stack([in_first, 1 - in_first])


def _pairs(counts: Tensor) -> Tensor:
    """Degrees of freedom of each pair of different views."""
    return (counts - 1).clamp(min=0).fill_diagonal_(0)
