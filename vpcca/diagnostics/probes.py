"""Cheap questions to a fit of either kind, which diagnostics and plots share."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vpcca.data import Dataset, Views, ViewSchema
from vpcca.data.labels import listing
from vpcca.estimators.base import Forecaster
from vpcca.inference.latents import posterior_draws
from vpcca.inference.sparse.predictive import components
from vpcca.model.batch import Batch

SEED = 0  # so that a plot or a diagnosis is the same each time
ROWS = 2000
CELLS, FEWEST_ROWS, MOST_ROWS = 100_000, 20, 500  # of one view, to draw a hundred times


def is_deep(fit: Any) -> bool:
    return hasattr(fit, "n_shared")


def is_published(fit: Any) -> bool:
    return bool(getattr(fit, "published", False))


def latent_site(fit: Any) -> str:
    """The site whose posterior mean `transform` gives."""
    return "phi" if is_deep(fit) else "factors"


def some_of(count: int, most: int) -> np.ndarray:
    """All of ``range(count)``, or a fixed random choice of ``most``, in order."""
    if count <= most:
        return np.arange(count)
    return np.sort(np.random.default_rng(SEED).choice(count, most, replace=False))


def some_rows(fit: Any, views: Any, covariates: Any, most: int = ROWS) -> Dataset:
    """At most ``most`` rows, read for this fit. The others are never touched."""
    if isinstance(views, Dataset):
        return views.subset(some_of(len(views), most))
    views = Views(views, covariates)
    return fit._read(views[some_of(len(views), most)], None)


def rows_with(data: Dataset, view: str) -> Dataset:
    """Rows that have the view: the wider it is, the fewer."""
    rows = np.flatnonzero(data.present(view))
    most = np.clip(CELLS // data.schema.view(view).layout.n_outputs, FEWEST_ROWS, MOST_ROWS)
    return data.subset(rows[some_of(len(rows), int(most))])


def latent_draws(fit: Any, data: Dataset, n_draws: int) -> np.ndarray:
    """About ``n_draws`` posterior draws of what `transform` averages, (draws, rows, latents).

    `sample_posterior` would draw every loading too, which on wide data takes gigabytes.
    """
    with fit._drawing(SEED):
        batch, guide = data.batch().to(fit._device), fit.guide_
        if is_deep(fit):
            return posterior_draws(guide, guide.encode(batch), n_draws, False)["phi"].cpu().numpy()
        parts = components(guide, n_draws)
        each, draws = n_draws // len(parts), []
        for part in parts:
            rows = part.rows(batch)
            normal = torch.randn(each, *rows.mean.shape).to(rows.mean)
            draws.append(rows.constrain(rows.free(normal)))
        return fit._shown("factors", torch.cat(draws)).cpu().numpy()


def draw_view(fit: Any, forecast: Forecaster, batch: Batch, view: str) -> Tensor:
    """Predictive draws of one view on the model's scale, (draws, rows, features)."""
    drawn = forecast(batch.to(fit._device), [view])[view]
    return fit.schema_.view(view).likelihood.rows(*drawn).sample().cpu()


def position(choice: Any, names: Sequence[Any], kind: str) -> int:
    """Where a name lies among ``names``. A whole number that is not a name is a position."""
    names = list(names)
    if choice in names:
        return names.index(choice)
    if isinstance(choice, Integral) and 0 <= int(choice) < len(names):
        return int(choice)
    raise ValueError(
        f"There is no {kind} {choice!r}. Give a position below {len(names):,} or a name: "
        f"{listing(names)}."
    )


def feature_names(view: ViewSchema) -> list[Any]:
    """The user's name for each flat column, or else its number."""
    return list(range(len(view.modelled)) if view.columns is None else view.columns)
