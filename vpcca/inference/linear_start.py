"""Ridge-regularised multi-view CCA: where the deep model's dense networks start.

Stochastic gradients learn a high-rank linear map slowly and overfit it, while a few matrix
factorisations get it right. SVI is left to add what is not linear.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from vpcca.guides.encoders import MAX_AXES
from vpcca.model.deep import MAX_CORRELATION

RIDGES = np.logspace(-2.5, 2, 19)
FILLING_ROUNDS = 6
REFINING_STEPS = 120
SELF_WEIGHT = 0.1  # of a view's reconstruction from its own latents, against its prediction
COLLINEARITY = 0.04  # the ridge of a decoder, whose view may have fewer columns than φ


class Principal(NamedTuple):
    """A view on its leading principal axes."""

    axes: Tensor  # (features, axes)
    variances: Tensor  # (axes,)
    scores: Tensor  # (rows, axes), 0 in the rows that lack the view
    present: Tensor  # (rows,)
    column_variances: Tensor  # (features,)


class LinearView(NamedTuple):
    """μ = x @ encoder, and x ~ N(z @ decoder, noise_variance)."""

    encoder: Tensor  # (features, latents)
    decoder: Tensor  # (latents, features)
    noise_variance: Tensor  # (features,)


def principal(x: Tensor, present: Tensor) -> Principal:
    """From standardised ``x`` (rows, features) with its holes filled."""
    rows, n_rows = x[present], max(int(present.sum()), 1)
    if min(rows.shape) > 2 * MAX_AXES:
        _, singular, axes = torch.svd_lowrank(rows, MAX_AXES + 32)
    else:
        _, singular, transposed = torch.linalg.svd(rows, full_matrices=False)
        axes = transposed.T
    axes, variances = axes[:, :MAX_AXES], singular[:MAX_AXES] ** 2 / n_rows + 1e-6
    return Principal(
        axes, variances, x @ axes * present[:, None], present, (rows**2).sum(0) / n_rows
    )


def linear_cca(
    views: Sequence[Principal], n_shared: int, n_private: int
) -> tuple[list[LinearView], Tensor]:
    """Each view's linear maps, and ρ (views, n_shared) in falling order.

    Coordinates beyond what two views can share start unused. A lone view's are its components.
    """
    n_used = min(n_shared, sorted(len(view.variances) for view in views)[-2:][0])
    if len(views) == 1:
        directions = [views[0].variances.rsqrt().diag()[:, :n_used]]
        rho = torch.full((1, n_used), MAX_CORRELATION)
    else:
        edges = [0, *accumulate(len(view.variances) for view in views)]
        blocks = [slice(*ends) for ends in pairwise(edges)]
        widths = [(view.variances + _ridge(view, views)).sqrt() for view in views]
        joint = _joint_covariance(views, widths, blocks)
        directions, rho = _refine(views, widths, blocks, joint, n_used)
    order = rho.mean(0).argsort(descending=True, stable=True)
    *directions, rho = (F.pad(x[:, order], (0, n_shared - n_used)) for x in [*directions, rho])
    maps = [_with_private(v, d, n_private) for v, d in zip(views, directions, strict=True)]
    return [_with_honest_noise(maps[m], views, rho, m) for m in range(len(views))], rho


def _ridge(view: Principal, views: Sequence[Principal]) -> float:
    """The ridge with which this view best predicts the others."""
    others = [o.scores / len(o.axes) ** 0.5 for o in views if o is not view]
    if view.present.sum() < 3:
        return 1.0
    return _leave_one_out(view.scores[view.present], torch.cat(others, 1)[view.present])[0]


def _leave_one_out(inputs: Tensor, targets: Tensor) -> tuple[float, float]:
    """The best ridge, for each row, and the squared error of a new row under it."""
    x, y = ((part - part.mean(0)).double() for part in (inputs, targets))
    n_rows = len(x)
    u, singular, _ = torch.linalg.svd(x, full_matrices=False)
    leverages, projected, errors = u**2, u.T @ y, []
    for ridge in RIDGES:
        kept = singular**2 / (singular**2 + ridge * n_rows)
        residuals = (y - u @ (kept[:, None] * projected)).square().sum(1)
        errors.append((residuals / (1 - 1 / n_rows - leverages @ kept) ** 2).mean().item())
    return RIDGES[np.argmin(errors)], min(errors)


def _with_honest_noise(
    linear: LinearView, views: Sequence[Principal], rho: Tensor, m: int
) -> LinearView:
    """Raise view m's noise until the model expects the error that new rows really have.

    With few rows to each column, the other views fit this one closely by chance.
    """
    view, others = views[m], [other.scores for other in views if other is not views[m]]
    if not others or not 3 <= view.present.sum() < 3 * sum(other.shape[1] for other in others):
        return linear
    _, on_axes = _leave_one_out(torch.cat(others, 1)[view.present], view.scores[view.present])
    error = on_axes + view.column_variances.sum() - view.variances.sum()
    s = 1 / (1 + (rho / (1 - rho))[torch.arange(len(rho)) != m].sum(0))
    unknown = 1 - F.pad(rho[m] * (1 - s), (0, len(linear.decoder) - len(s)))
    expected = (unknown @ linear.decoder**2 + linear.noise_variance).sum()
    excess = (error - expected).clamp(min=0) / len(view.axes)
    return linear._replace(noise_variance=linear.noise_variance + excess)


def _joint_covariance(
    views: Sequence[Principal], widths: Sequence[Tensor], blocks: Sequence[slice]
) -> Tensor:
    """The covariance of all ridge-whitened views, with absent views filled in as in EM."""
    scores = torch.cat([v.scores / w for v, w in zip(views, widths, strict=True)], 1).double()
    incomplete = [(v, block) for v, block in zip(views, blocks, strict=True) if not v.present.all()]

    def covariance() -> Tensor:
        joint = scores.T @ scores / len(scores)
        for block in blocks:
            joint[block, block] = torch.eye(block.stop - block.start)
        return joint

    for _ in range(FILLING_ROUNDS if incomplete else 0):
        precision = torch.linalg.inv(covariance())
        for view, block in incomplete:
            step = torch.linalg.solve(precision[block, block], precision[block])
            scores[~view.present, block] -= scores[~view.present] @ step.T
    return covariance().float()


def _refine(
    views: Sequence[Principal],
    widths: Sequence[Tensor],
    blocks: Sequence[slice],
    joint: Tensor,
    n_shared: int,
) -> tuple[list[Tensor], Tensor]:
    """Directions (axes, n_shared) and ρ with which Lemma 1 best predicts each view from the rest.

    The eigenvectors of the joint covariance start the search. They favour what all views share,
    and it is the search that gives coordinates to what only some do.
    """
    values, vectors = (part.flip(-1)[..., :n_shared] for part in torch.linalg.eigh(joint))
    whitened = vectors + 1e-4  # no view's part of a direction may be exactly 0
    mean_correlation = (values - 1) / (len(views) - 1)
    logits = mean_correlation.logit(eps=0.02).repeat(len(views), 1)
    others = 1 - torch.eye(len(views))[..., None]

    def current() -> tuple[list[Tensor], Tensor]:
        found = [whitened[block] / w[:, None] for block, w in zip(blocks, widths, strict=True)]
        unit = [d / (v.variances @ d**2).sqrt() for d, v in zip(found, views, strict=True)]
        return unit, MAX_CORRELATION * logits.sigmoid()

    def error() -> Tensor:
        directions, rho = current()
        # weights[m, l] carries μ_l into the prediction of z_m.
        votes = others * rho.sqrt() / (1 - rho)
        weights = votes * (rho.sqrt() / (1 + (votes * rho.sqrt()).sum(1)))[:, None]
        encoders = [d * w[:, None] for d, w in zip(directions, widths, strict=True)]
        with_axes = torch.stack([joint[:, b] @ e for b, e in zip(blocks, encoders, strict=True)])
        between = torch.stack(
            [e.T @ with_axes[:, b] for b, e in zip(blocks, encoders, strict=True)]
        )
        total = torch.zeros(())
        for view, block, width, direction, w in zip(
            views, blocks, widths, directions, weights, strict=True
        ):
            decoder = _regression(view, direction)
            variance = (between * w[:, None, :, None] * w[None, :, None, :]).sum((0, 1))
            covariance = (with_axes[:, block] * w[:, None]).sum(0) * width[:, None]
            target = 2 * covariance + SELF_WEIGHT * direction * view.variances[:, None]
            total = total + (decoder * (variance @ decoder - target.T)).sum() / len(view.axes)
        return total

    groups = [{"params": [whitened], "lr": 0.25 / len(joint) ** 0.5}, {"params": [logits]}]
    whitened.requires_grad_(), logits.requires_grad_()
    optimiser = torch.optim.Adam(groups, lr=0.15)
    with torch.enable_grad():
        for _ in range(REFINING_STEPS):
            optimiser.zero_grad()
            error().backward()
            optimiser.step()
    with torch.no_grad():
        return current()


def _regression(view: Principal, directions: Tensor) -> Tensor:
    """The regression of a view's principal scores on their projections, (latents, axes)."""
    covariance = directions.T * view.variances
    gram = covariance @ directions + COLLINEARITY * torch.eye(directions.shape[1])
    return torch.linalg.solve(gram, covariance)


def _with_private(view: Principal, shared: Tensor, n_private: int) -> LinearView:
    """Add the leading principal components of what the shared coordinates leave."""
    n_rows = max(int(view.present.sum()), 1)
    explained = _regression(view, shared)
    rest = torch.eye(len(shared)) - shared @ explained
    variances, axes = (part.flip(-1) for part in torch.linalg.eigh(rest.T * view.variances @ rest))
    # Components near the noise level are not worth their parameters: probabilistic PCA drops them.
    noise_level = variances.sum() / len(view.axes) * (1 + (len(view.axes) / n_rows) ** 0.5) ** 2
    n_kept = min(int((variances > noise_level.clamp(min=0.02)).sum()), n_private, n_rows // 10)
    spread, axes = variances[:n_kept].sqrt(), axes[:, :n_kept]
    unused = torch.zeros(len(shared), n_private - n_kept)
    encoder = torch.cat([shared, rest @ axes / spread, unused], 1)
    decoder = torch.cat([explained, (axes * spread).T, unused.T]) @ view.axes.T
    missed = (view.axes.T - encoder @ decoder) ** 2 - view.axes.T**2
    residual = (view.column_variances + view.variances @ missed).clamp(min=0)
    # New rows fit worse than these did, the more so the fewer rows there are to each latent.
    optimism = min(int(encoder.any(0).sum()) / n_rows, 1)
    noise = residual + optimism * residual.mean() / 2 + 0.01
    return LinearView(view.axes @ encoder, decoder, noise)
