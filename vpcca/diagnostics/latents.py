"""What the latents hold: how much each is informed, and how it relates to the views."""

from __future__ import annotations

from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

from vpcca.data import Dataset
from vpcca.diagnostics.probes import SEED, enough_rows, is_deep, latent_draws, rows_with, some_of

DRAWS, DRAWN_ROWS, FEWEST_PAIRS, COLUMNS = 50, 500, 5, 1000
FEWEST_TO_JUDGE = 10  # rows, to tell whether a latent varies between them


def information(fit: Any, data: Dataset) -> pd.Series:
    """The share of each latent's variance that lies between the rows' posterior means.

    It is 0 for a collapsed latent, whose posterior is the same for every row, and 1 for one that
    is known exactly.
    """
    between = np.asarray(fit.transform(data)).var(0, dtype=float)
    few = data.subset(some_of(len(data), DRAWN_ROWS))
    within = latent_draws(fit, few, DRAWS).var(0, ddof=1).mean(0)
    share = between / np.maximum(between + within, np.finfo(float).tiny)
    return pd.Series(
        share, pd.Index(fit.get_feature_names_out(), name="latent"), name="information"
    )


def private_information(fit: Any, data: Dataset) -> pd.DataFrame:
    """The same of a deep fit's private latents, as latents by views. A sparse fit gives no rows."""
    table = {}
    for view in data.names if is_deep(fit) else ():
        rows = rows_with(data, view, width=1)
        if len(rows) >= FEWEST_TO_JUDGE:
            with fit._drawing(SEED):
                batch, site = rows.batch().to(fit._device), f"eps_{view}"
                between = fit.guide_.means(batch)[site].var(0, correction=0)
                within = fit._rows.row_draws(batch, DRAWS)[site].var(0).mean(0)
            table[view] = (between / (between + within))[fit.model_.n_shared :].cpu().numpy()
    return pd.DataFrame(table)


def pair_correlations(fit: Any, views: Any, covariates: Any = None) -> pd.DataFrame:
    """The correlation of each latent as read from two views alone, as latents by pairs of views.

    It is NaN where a sparse fit has switched the factor off in either view.
    """
    views = fit.schema_.arrange(views, covariates)
    views, alone = views[some_of(len(views), enough_rows(fit))], {}
    for name in views:
        data = fit._read(views.select(name), None)
        alone[name] = pd.DataFrame(np.asarray(fit.transform(data)))[data.present(name)]
    pairs = {}
    for first, second in combinations(alone, 2):
        a, b = alone[first].align(alone[second], join="inner", axis=0)
        if len(a) >= FEWEST_PAIRS:
            # A collapsed latent gives every row the same value.
            varies = (a.nunique() > 1) & (b.nunique() > 1)
            found = a.loc[:, varies].corrwith(b.loc[:, varies])
            used = True if is_deep(fit) else fit.active_[[first, second]].all(axis=1)
            pairs[first, second] = np.where(used, found.reindex(a.columns).fillna(0), np.nan)
    return pd.DataFrame(pairs, index=fit.get_feature_names_out())


def variance_table(fit: Any, data: Dataset) -> pd.DataFrame:
    """The share of each view's variance that each latent explains, as latents by views.

    A sparse fit has its own. For a deep one it is the R² that each latent adds, in order, to a
    linear regression on these rows. Counts enter as logarithms and labels as indicators.
    """
    if not is_deep(fit):
        return fit.variance_explained_
    means, table = np.asarray(fit.transform(data), float), {}
    for view in data.names:
        rows = data.present(view)
        if rows.sum() > 1:
            cells = linearised(data.subset(rows), view)
            table[view] = sequential_r2(means[rows], cells[:, some_of(cells.shape[1], COLUMNS)])
    return pd.DataFrame(table, index=fit.get_feature_names_out())


def linearised(data: Dataset, view: str) -> np.ndarray:
    """A view roughly on its predictor's scale, (rows, n_outputs), with NaN in the holes."""
    values, mask = data.schema.view(view).likelihood.linearise(data.batch().views[view])
    return (values if mask is None else values.masked_fill(~mask, np.nan)).numpy()


def sequential_r2(regressors: np.ndarray, cells: np.ndarray) -> np.ndarray:
    """The share of the observed cells' variance that each regressor removes in its turn."""
    seen = (~np.isnan(cells)).astype(np.float32)
    cells = np.nan_to_num(cells)
    residual = (cells - cells.sum(0) / seen.sum(0).clip(1)) * seen
    total, gains = np.square(residual).sum(dtype=float), np.zeros(regressors.shape[1])
    centred = regressors - regressors.mean(0)
    basis, triangle = np.linalg.qr(centred)
    for k, axis in enumerate(basis.T.astype(np.float32)):
        if abs(triangle[k, k]) > 1e-6 * np.linalg.norm(regressors[:, k]):
            overlap = axis @ residual
            slope = overlap / (axis**2 @ seen).clip(1e-12)
            gains[k] = slope @ overlap
            residual -= np.outer(axis, slope) * seen
    return gains / (total or 1)
