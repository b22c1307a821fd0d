"""How often predictive intervals hold cells that the prediction was not shown."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from vpcca.data import Dataset
from vpcca.diagnostics.probes import SEED, draw_view, is_published, rows_with
from vpcca.model.batch import Batch, Observed
from vpcca.model.likelihoods import Categorical

DRAWS = 99
HIDDEN_SHARE = 0.2


def across_views(fit: Any, data: Dataset) -> bool:
    """Whether whole views can be hidden. If not, a random fifth of the cells is."""
    return len(data.names) > 1 and not is_published(fit)


def predictive_ranks(fit: Any, data: Dataset) -> dict[str, np.ndarray]:
    """Where each hidden cell lies in its predictive distribution, (rows, features) by view.

    Ranks lie between 0 and 1 and are uniform if the fit is calibrated. Other cells are NaN. Views
    with nothing to rank, such as labels, are left out.
    """
    ranks = {}
    with fit._drawing(SEED):
        forecast = fit._forecaster(DRAWS, common=False)
        for view in data.names:
            rows, parts = rows_with(data, view), []
            if not len(rows) or not _has_intervals(rows, view):
                continue
            for batch in rows.batches(fit._chunk_rows(DRAWS)):
                shown, truth = _hide(batch, view, across_views(fit, data))
                draws = draw_view(fit, forecast, shown, view)
                parts.append(randomised_rank(draws, truth).numpy())
            if not np.isnan(found := np.concatenate(parts)).all():
                ranks[view] = found
    return ranks


def randomised_rank(draws: Tensor, truth: Tensor) -> Tensor:
    """The share of the draws below ``truth``. Ties break at random, so counts are uniform too."""
    below, tied = (draws < truth).sum(0), (draws == truth).sum(0)
    rank = (below + torch.rand_like(truth) * (tied + 1)) / (len(draws) + 1)
    return rank.masked_fill(truth.isnan(), torch.nan)


def coverage(ranks: np.ndarray, level: float) -> tuple[float, float]:
    """The share of cells in the central interval, and its standard error.

    A row's cells miss together, so the error is that of a ratio of sums over rows.
    """
    inside, seen = (np.abs(ranks - 0.5) <= level / 2).sum(1), (~np.isnan(ranks)).sum(1)
    share = inside.sum() / seen.sum()
    by_rows = ((inside - share * seen) ** 2).sum() / seen.sum() ** 2
    return float(share), float(np.sqrt(max(by_rows, level * (1 - level) / seen.sum())))


def coverage_table(ranks: dict[str, np.ndarray], level: float) -> pd.DataFrame:
    rows = [(*coverage(found, level), int((~np.isnan(found)).sum())) for found in ranks.values()]
    views = pd.Index(list(ranks), name="view")
    return pd.DataFrame(rows, views, ["coverage", "standard_error", "cells"])


def _has_intervals(data: Dataset, view: str) -> bool:
    """Labels have no order, and grey values cannot be compared with draws of 0 and 1."""
    likelihood = data.schema.view(view).likelihood
    if isinstance(likelihood, Categorical):
        return False
    return not (likelihood.discrete and (data.matrix(view) % 1 > 0).any())


def _hide(batch: Batch, view: str, whole: bool) -> tuple[Batch, Tensor]:
    """The batch without the view or some of its cells, and those cells, with NaN elsewhere."""
    values, mask = batch.views[view]
    seen = torch.ones_like(values, dtype=torch.bool) if mask is None else mask
    if whole:
        return batch.without(view), values.masked_fill(~seen, torch.nan)
    lot = torch.rand_like(values) * seen
    # Each row keeps a cell, since the published model has no loading for an absent view.
    hidden = seen & (lot < HIDDEN_SHARE) & (lot < lot.amax(1, keepdim=True))
    shown = {**batch.views, view: Observed(values * ~hidden, seen & ~hidden)}
    return Batch(shown, batch.covariates), values.masked_fill(~hidden, torch.nan)
