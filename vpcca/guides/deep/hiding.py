"""Hiding views or cells of a batch, and scoring forecasts of what was hidden."""

from __future__ import annotations

import torch
from torch import Tensor

from vpcca.model import ranks
from vpcca.model.batch import Batch, Observed
from vpcca.model.likelihoods import Likelihood


def at_random(batch: Batch, by_row: bool) -> Batch:
    """The batch without one view, without several, or without some cells.

    Unless the cells go ``by_row``, all rows lose the same ones and share one linear posterior.
    """
    # Processes that share a batch must run the same encoders, so they hide the same views.
    choices = torch.Generator().manual_seed(int(ranks.total(torch.randint(2**31, ()))))
    views, way = list(batch.views), int(torch.randint(3, (), generator=choices))
    if way == 0 or len(views) < 2:
        return without_cells(batch, torch.rand(len(batch) if by_row else 1, 1).sqrt())
    n_hidden = int(torch.randint(1, len(views), (), generator=choices)) if way == 1 else 1
    for position in torch.randperm(len(views), generator=choices)[:n_hidden]:
        batch = batch.without(views[position])
    return batch


def without_cells(batch: Batch, kept_shares: Tensor) -> Batch:
    """``kept_shares`` is (rows, 1), or (1, 1) to hide whole columns."""
    views = {}
    for view, (values, mask) in batch.views.items():
        kept = torch.rand_like(values[: len(kept_shares)]) < kept_shares.to(values)
        kept = kept.expand_as(values)
        views[view] = Observed(values * kept, kept if mask is None else kept & mask)
    return Batch(views, batch.covariates)


def forecast_loss(
    likelihood: Likelihood, predictor: Tensor, noise: Tensor, target: Observed
) -> Tensor:
    """Each row's, from two draws of its predictor: the energy score, if draws have gradients.

    Counts and labels have none. They take the deviance of the draws' mean, on the same scale.
    """
    if (cells := likelihood.rows(predictor, noise)).has_rsample:
        return energy(cells.rsample(), target)
    deviations = ((predictor[0] - predictor[1]) / 2**0.5).detach()
    lift = likelihood.lift(deviations, noise.detach())
    deviance = likelihood.deviance(predictor.mean(0) + lift, target)
    return deviance * target.present / target.values.shape[1] ** 0.5


def energy(draws: Tensor, target: Observed) -> Tensor:
    """Twice each row's energy score (Gneiting and Raftery 2007), from two draws of its cells."""
    first, second = draws
    gaps = target.masked(
        torch.stack([first - target.values, second - target.values, first - second])
    )
    lengths = (gaps.square().sum(-1) + 1e-8).sqrt()
    return lengths[0] + lengths[1] - lengths[2]
