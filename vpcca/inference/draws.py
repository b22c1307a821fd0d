"""From draws of a view's predictor to its predictions, intervals and samples."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
import pyro.distributions as dist
import torch
from torch import Tensor

from vpcca.guides.noise import stratified_normal
from vpcca.model.likelihoods import Likelihood


class Forecast(NamedTuple):
    """Posterior draws of what a likelihood takes.

    ``predictor`` is (draws, rows, n_outputs). ``noise`` is (draws or 1, rows or 1, n_outputs).
    """

    predictor: Tensor
    noise: Tensor


def joined(
    parts: Iterable[Mapping[str, Tensor | np.ndarray]], n_rows: int, axis: int
) -> dict[str, np.ndarray]:
    """Results for chunks of rows, put together as they come so that none is held twice."""
    whole: dict[str, np.ndarray] = {}
    start = stop = 0
    for part in parts:
        for name, values in part.items():
            values = values.cpu().numpy() if isinstance(values, Tensor) else values
            if name not in whole:
                shape = *values.shape[:axis], n_rows, *values.shape[axis + 1 :]
                whole[name] = np.empty(shape, values.dtype)
            stop = start + values.shape[axis]
            whole[name].swapaxes(0, axis)[start:stop] = values.swapaxes(0, axis)
        start = stop
    return whole


def central_interval(likelihood: Likelihood, forecast: Forecast, level: float) -> Tensor:
    """The lower and upper predictive quantiles, noise included: (2, rows, features)."""
    # NumPy's vectorised sort is several times as fast as torch's, or as selecting two quantiles.
    ordered = np.sort(_common_cells(likelihood, forecast).permute(1, 2, 0).cpu().numpy())
    n_draws = ordered.shape[-1]
    position = max((1 - level) / 2 * n_draws - 0.5, 0)
    below, weight = int(position), 0 if likelihood.discrete else position % 1
    lower = (1 - weight) * ordered[..., below] + weight * ordered[..., below + 1]
    upper = (1 - weight) * ordered[..., -1 - below] + weight * ordered[..., -2 - below]
    return torch.from_numpy(np.stack([lower, upper]))


def _common_cells(likelihood: Likelihood, forecast: Forecast) -> Tensor:
    """One draw of the cells for each draw of the predictor, by random numbers that rows share."""
    predictor, noise = forecast
    n_draws, n_rows, width = predictor.shape
    if likelihood.continuous:
        cells = likelihood.distribution(predictor, noise)
        if isinstance(cells, dist.Normal):
            return cells.loc + cells.scale * stratified_normal(n_draws, width, predictor.device)
    # Rejection samplers take no given noise, so each row starts from the same seed.
    seed = int(torch.randint(2**31, ()))
    noise = noise.expand(-1, n_rows, -1)
    rows = []
    for row in range(n_rows):
        torch.manual_seed(seed)
        rows.append(likelihood.rows(predictor[:, row], noise[:, row]).sample())
    return torch.stack(rows, 1).float()
