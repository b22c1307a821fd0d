"""Which of some fits is best on held-out rows, and whether the gap is more than noise."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from itertools import combinations
from typing import Any, Literal

import numpy as np
import pandas as pd
from sklearn.utils.validation import check_is_fitted

from vpcca.data import Views, ViewSchema
from vpcca.data.labels import listing, plain
from vpcca.diagnostics.probes import is_published
from vpcca.estimators.base import MultiViewEstimator
from vpcca.metrics import cross_view_errors
from vpcca.model.likelihoods import Categorical

Measure = Literal["log_likelihood", "cross_view_error"]
RowScores = dict[Measure, pd.DataFrame]  # each table is rows by parts, with NaN where none counts

GAPS = {"log_likelihood": "difference", "cross_view_error": "error_difference"}
OTHER_WAY = ' Pass by="cross_view_error" to compare their predictions alone.'


def compare(
    fits: Mapping[str, MultiViewEstimator],
    views: Any,
    covariates: Any = None,
    *,
    by: Measure = "log_likelihood",
    n_draws: int | None = None,
) -> pd.DataFrame:
    """Rank fits on rows that none of them was trained on.

    Parameters
    ----------
    fits
        Fitted estimators of either kind, by name.
    views, covariates
        The held-out rows. Each fit is given the covariates that it was fitted with.
    by
        ``"cross_view_error"`` ranks by that, and leaves the log-likelihood out.
    n_draws
        Of a log-likelihood that is importance-sampled. Too few make it low, which no standard
        error shows, so raise this before you trust a small gap.

    Returns
    -------
    A table with the best fit first. ``log_likelihood`` is the mean over rows, and higher is better.
    ``cross_view_error`` is the mean of `vpcca.metrics.cross_view_errors` over views, and lower is
    better; it needs two views. ``difference`` and ``error_difference`` are the gaps from the first
    fit's, and each ``_se`` is that gap's standard error, paired by row.

    Raises
    ------
    ValueError
        If the fits' scores do not measure the same thing.
    """
    if by not in GAPS:
        raise ValueError(f"by must be one of {listing(GAPS)}, not {by!r}.")
    if not isinstance(fits, Mapping) or not fits:
        raise TypeError("compare takes fits by name, such as {'normal': fit, 'heavy': other}.")
    views = Views(views, covariates)
    if hasattr(first := next(iter(fits.values())), "schema_"):
        views = first.schema_.arrange(views)
    for name, fit in fits.items():
        check_scorable(name, fit, views)
    for pair in combinations(fits, 2):
        for view in views:
            _check_comparable({name: fits[name] for name in pair}, views, view, by)
    if trained := [name for name, fit in fits.items() if was_trained_on(fit, views)]:
        warnings.warn(
            f"These are the rows that {listing(trained)} trained on, so the scores reward "
            "overfitting. Compare fits on rows that were held out.",
            stacklevel=2,
        )

    scores = {name: row_scores(fit, views, by, n_draws) for name, fit in fits.items()}
    means = pd.Series({name: rows[by].mean().mean() for name, rows in scores.items()})
    order = means.sort_values(ascending=by == "cross_view_error", kind="stable").index
    return paired_table({name: scores[name] for name in order})


def row_scores(
    fit: MultiViewEstimator,
    views: Views,
    by: Measure = "log_likelihood",
    n_draws: int | None = None,
) -> RowScores:
    """Each row's log-likelihood and cross-view errors. A row with no cell counts for nothing."""
    views = _with_own_covariates(fit, views)
    scores: RowScores = {}
    if by == "log_likelihood":
        data = fit.schema_.read(views)
        has_cells = np.any([data.present(view) for view in views], axis=0)
        scores[by] = pd.DataFrame(fit.score_samples(data, n_draws=n_draws)[has_cells])
        if not np.isfinite(scores[by]).all(axis=None):
            raise ValueError(f"{fit!r} finds some of these rows impossible.{OTHER_WAY}")
    if by == "cross_view_error" or len(views.names) > 1:
        errors = cross_view_errors(fit, views).reset_index(drop=True)
        scores["cross_view_error"] = errors.dropna(axis=1, how="all")
    if len(scores[by].dropna(how="all")) < 2:
        raise ValueError("A standard error needs at least 2 held-out rows with observed cells.")
    return scores


def paired_table(scores: Mapping[Any, RowScores]) -> pd.DataFrame:
    """Each fit's mean scores, and their gaps from the first fit's with standard errors."""
    first = next(iter(scores.values()))
    table: dict[Any, dict[str, float]] = {name: {} for name in scores}
    for name, own in scores.items():
        for measure, rows in own.items():
            gaps = rows - first[measure]
            table[name][measure] = rows.mean().mean()
            table[name][GAPS[measure]] = gaps.mean().mean()
            table[name][f"{GAPS[measure]}_se"] = standard_error(gaps)
    return pd.DataFrame(list(table.values()), pd.Index(list(table), name="fit"))


def standard_error(table: pd.DataFrame) -> float:
    """Of the mean of the columns' means, where rows are independent and a row's cells are not."""
    influence = ((table - table.mean()) / table.count()).sum(axis=1) / table.shape[1]
    n_rows = len(table.dropna(how="all"))
    return float(np.sqrt((influence**2).sum() * n_rows / (n_rows - 1)))


def was_trained_on(fit: MultiViewEstimator, views: Views) -> bool:
    """Whether these are all of the fit's own rows. It keeps none, but it does keep their means."""
    data = fit.schema_.read(_with_own_covariates(fit, views))
    for name in views:
        view = fit.schema_.view(name)
        # Any rows that the user centred have the mean 0, so only other means identify them.
        if len(view.shape) < 2 and (np.abs(view.center) > 1e-3 * view.scale).any():
            total = sum(np.nansum(cells, 0) for cells in data.blocks(name))
            return bool(np.abs(total).max() < 1e-5 * len(data))
    return False


def check_scorable(name: str, fit: Any, views: Views) -> None:
    """Raise unless ``fit`` gives a score to these views."""
    if not isinstance(fit, MultiViewEstimator):
        raise TypeError(f"{name!r} is a {type(fit).__name__}, not a DeepPCCA or a SparsePCCA.")
    check_is_fitted(fit, msg="%(name)s is not fitted yet: call fit on each estimator first.")
    if is_published(fit):
        raise ValueError(
            f"{name!r} is the published model, whose loadings come from each row's own data. It "
            "has no likelihood and predicts no absent view, so it has no held-out score."
        )
    if lacking := [view for view in views if view not in fit.schema_.views]:
        raise ValueError(
            f"{name!r} was fitted without the views {listing(lacking)}, and scores of different "
            "views are not comparable. Pass only the views that every fit has."
        )


def _check_comparable(
    pair: Mapping[str, MultiViewEstimator], views: Views, view: str, by: Measure
) -> None:
    """Raise if two fits' scores of one view do not measure the same thing."""
    schemas = {name: fit.schema_.view(view) for name, fit in pair.items()}

    def split(test: Callable[[ViewSchema], bool]) -> list[str]:
        """The fit that passes and the one that fails, or nothing if they agree."""
        results = {test(schema): name for name, schema in schemas.items()}
        return [results[True], results[False]] if len(results) == 2 else []

    one, other = (_modelled_columns(schema, views) for schema in schemas.values())
    if one != other:
        raise ValueError(
            f"{listing(pair)} model different columns of view {view!r}, so their scores are not "
            f"comparable: one leaves out {listing(sorted(one ^ other, key=str))}. A column that is "
            "constant or empty in a fit's rows is left out, so fit both on the same rows."
        )
    if names := split(lambda schema: isinstance(schema.likelihood, Categorical)):
        raise ValueError(
            f"{names[0]!r} takes view {view!r} as categorical labels and {names[1]!r} as numbers, "
            "so their scores are not comparable."
        )
    if by != "log_likelihood":
        return
    if names := split(lambda schema: schema.likelihood.discrete):
        discrete = pair[names[0]]
        cells = discrete.schema_.read(_with_own_covariates(discrete, views)).blocks(view)
        if any((block % 1 > 0).any() for block in cells):
            raise ValueError(
                f"{names[0]!r} gives the grey values of view {view!r} a Bernoulli likelihood, "
                f"which is no density there, so it is not comparable with {names[1]!r}.{OTHER_WAY}"
            )
        raise ValueError(
            f"{names[0]!r} gives view {view!r} probabilities and {names[1]!r} gives it densities, "
            f"so their log-likelihoods are not comparable.{OTHER_WAY}"
        )


def _modelled_columns(schema: ViewSchema, views: Views) -> set[Any]:
    """The columns of the given view that a fit scores, by name or else by position."""
    given = views.stored[schema.name]
    positions = schema.column_order(given)[schema.modelled]
    positions = positions[positions >= 0]  # the others are columns that the rows lack
    return set(map(plain, positions if given.columns is None else given.columns[positions]))


def _with_own_covariates(fit: MultiViewEstimator, views: Views) -> Views:
    """The views without the covariates that only other fits use."""
    names = [covariate.name for covariate in fit.schema_.covariates]
    own = Views(views)
    if own.covariates is not None and set(names) <= set(own.covariates):
        own.covariates = own.covariates[names]
    return own
