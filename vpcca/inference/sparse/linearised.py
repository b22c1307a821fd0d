"""Views of any likelihood as Gaussian ones, so that the closed form can start the other solvers."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import torch

from vpcca.guides.sparse import POINT
from vpcca.guides.sparse_curvature import curvature
from vpcca.inference.sparse.handover import Estimate, ViewEstimate
from vpcca.inference.sparse.moves import worth_of
from vpcca.inference.sparse.regression import Gaussians
from vpcca.inference.sparse.variational import Gamma, State
from vpcca.model.batch import Batch, Layout, Observed
from vpcca.model.likelihoods import Likelihood, Normal
from vpcca.model.priors import NORMAL_IQR
from vpcca.model.ranks import total_array

OUTLIER = 3.0  # robust standard deviations from a column's median
START_NOISE = 0.5


def linearised_cells(likelihood: Likelihood, cells: np.ndarray) -> np.ndarray:
    """(rows, outputs) from (rows, features), both with NaN in the holes.

    A continuous likelihood other than the Normal is there for outliers, so those are pulled in.
    """
    if type(likelihood) is Normal:
        return cells
    values = torch.from_numpy(cells)
    if likelihood.continuous:
        low, middle, high = np.sort(cells, 0)[
            ((~np.isnan(cells)).sum(0) * [[0.25], [0.5], [0.75]]).astype(int), range(cells.shape[1])
        ]
        reach = np.where(high > low, OUTLIER * (high - low) / NORMAL_IQR, np.inf)
        return np.clip(cells, middle - reach, middle + reach, out=cells)
    linear, mask = likelihood.linearise(Observed(values.nan_to_num(), ~values.isnan()))
    return (linear if mask is None else linear.masked_fill(~mask, torch.nan)).numpy()


def with_own_offsets(
    estimate: Estimate, layouts: Mapping[str, Layout], some: Batch, n_rows: int
) -> Estimate:
    """Give each discrete view its likelihood's intercept, and the certainty that goes with it."""
    views = list(estimate.views)
    for number, (name, layout) in enumerate(layouts.items()):
        if layout.likelihood.continuous:
            continue
        observed, (mean, _, noise, _) = some.views[name], views[number]
        intercept = layout.likelihood.intercept(observed)
        noise = np.full(len(noise), START_NOISE, np.float32)
        predictor = intercept.expand(len(some), -1)
        weights = curvature(layout.likelihood, predictor, torch.from_numpy(noise), observed)
        variance = 1 / (n_rows * weights.mean(0).numpy() + 1 / START_NOISE**2)
        mean = mean.copy()
        mean[:, estimate.allowed.shape[1]] = intercept.numpy()
        variances = np.tile(variance[:, None], mean.shape[1])
        views[number] = ViewEstimate(mean, variances, noise, np.full_like(noise, 0.1))
    return estimate._replace(views=views)


def worth_keeping(estimate: Estimate, factors: np.ndarray) -> np.ndarray:
    """Which factors repay their cost under the true likelihoods, given the rows' mean factors.

    The closed form spends factors on what the linearisation distorts, and gradients shrink those
    too slowly to remove them.
    """
    n_rows, n_factors = total_array(len(factors)), factors.shape[1]
    axes, first = np.eye(n_factors), np.s_[:, :n_factors]
    loadings = [Gaussians(v.mean[first], axes, v.variance[first] + POINT) for v in estimate.views]
    # Each loading's precision is that of its cells, summed over the rows.
    information = np.sum([(q.mean**2 / q.variances).sum(0) for q in loadings], 0) / n_rows
    rows = Gaussians(factors, axes, np.tile(1 / (1 + information), (len(factors), 1)))
    prior = np.array([q.second_moment.diagonal() / len(q.mean) for q in loadings])
    noise = [Gamma(np.array([n_rows / 2]), np.ones(1))] * len(loadings)
    worth = worth_of(State([rows], loadings, noise, prior, estimate.allowed))
    return (worth > 1) | (worth == worth.max())
