"""Cheap questions to a fit of either kind, which diagnostics and plots share."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np
import torch
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from vpcca.data import Dataset, Views, ViewSchema
from vpcca.data.labels import listing
from vpcca.estimators.engine import Forecaster
from vpcca.inference.draws import Forecast
from vpcca.inference.sparse.predictive import components
from vpcca.model.batch import Batch
from vpcca.model.likelihoods import BY_NAME, Categorical

SEED = 0  # so that a plot or a diagnosis is the same each time
ROWS, FEWEST_ROWS, CELLS = 2000, 400, 2**22  # to read once
DRAWN_ROWS, FEWEST_DRAWN, DRAWN_CELLS = 500, 12, 100_000  # of one view, to draw a hundred times
COLUMN_BY_COLUMN = set(BY_NAME.values()) - {Categorical}  # a user's own may tie columns together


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


def enough_rows(fit: Any) -> int:
    """How many rows to look at: the wider they are, the fewer."""
    check_is_fitted(fit)
    return int(np.clip(CELLS // fit._n_cells(), FEWEST_ROWS, ROWS))


def some_rows(fit: Any, views: Any, covariates: Any, most: int | None = None) -> Dataset:
    """At most ``most`` rows, or enough, read for this fit. The others are never touched."""
    most = most or enough_rows(fit)
    if isinstance(views, Dataset):
        return views.subset(some_of(len(views), most))
    views = Views(views, covariates)
    return fit._read(views[some_of(len(views), most)], None)


def rows_with(data: Dataset, view: str, width: int | None = None) -> Dataset:
    """Rows that have the view, few enough to draw it, or ``width`` of its columns, many times."""
    rows = np.flatnonzero(data.present(view))
    width = width or data.schema.view(view).layout.n_outputs
    most = np.clip(DRAWN_CELLS // width, FEWEST_DRAWN, DRAWN_ROWS)
    return data.subset(rows[some_of(len(rows), int(most))])


def latent_draws(fit: Any, data: Dataset, n_draws: int) -> np.ndarray:
    """About ``n_draws`` posterior draws of what `transform` averages, (draws, rows, latents).

    `sample_posterior` would draw every loading too, which on wide data takes gigabytes.
    """
    with fit._drawing(SEED):
        if is_deep(fit):
            return fit._posterior(data, n_draws)["phi"][0].numpy()
        batch, parts = data.batch().to(fit._device), components(fit.guide_, n_draws)
        each, draws = n_draws // len(parts), []
        for part in parts:
            rows = part.rows(batch)
            normal = torch.randn(each, *rows.mean.shape).to(rows.mean)
            draws.append(rows.constrain(rows.free(normal)))
        return fit._shown("factors", torch.cat(draws)).cpu().numpy()


def draw_view(
    fit: Any, forecast: Forecaster, batch: Batch, view: str, column: int | None = None
) -> Tensor:
    """Predictive draws of a view, or of one column, on the model's scale: (draws, rows, width)."""
    drawn, layout = forecast(batch.to(fit._device), [view])[view], fit.schema_.layouts[view]
    if column is None:
        return layout.likelihood.rows(*drawn).sample().cpu()
    if type(layout.likelihood) in COLUMN_BY_COLUMN:
        outputs = [column, *range(layout.n_features, layout.n_outputs)]
        drawn, column = Forecast(*(part[..., outputs] for part in drawn)), 0
    return layout.likelihood.rows(*drawn).sample()[..., [column]].cpu()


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
