"""Which rows of different views, and of the covariates, describe the same thing."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd
from scipy.sparse.csgraph import connected_components

from vpcca.data.containers import as_pandas, refuse_labelled
from vpcca.data.labels import composed, find, is_default, listing, require_unique
from vpcca.data.stored import StoredView


def align_views(
    views: Sequence[StoredView], order: pd.Index | None = None
) -> tuple[list[StoredView], pd.Index | None]:
    """The views on one set of rows, and its labels: those of ``order``, then as they appear."""
    indexes = [view.index for view in views if view.index is not None]
    arrays = [view.name for view in views if view.index is None]
    if arrays or all(map(is_default, indexes)):
        _require_equal_lengths(views)
    if not indexes:
        return list(views), None
    keys = [composed(index) for index in indexes]
    if all(own.equals(keys[0]) for own in keys):
        if order is None or order.equals(indexes[0]):
            return list(views), indexes[0]
    elif arrays:
        raise ValueError(
            f"The rows of {listing(arrays)} have no labels, and those of the other views differ, "
            "so there is no one order for them to follow. Give every view row labels."
        )

    labels = indexes[0].append(indexes[1:])
    if order is not None:
        labels = order[order.isin(labels)].append(labels)
    every = composed(labels)
    first = ~every.duplicated()  # so results keep the spelling that came first
    labels, rows = labels[first], [own.get_indexer(every[first]) for own in keys]
    _require_linked([view.name for view in views], indexes, np.array(rows) >= 0)
    unmoved = [index.equals(labels) for index in indexes]
    return [
        v if same else v.take(r) for v, r, same in zip(views, rows, unmoved, strict=True)
    ], labels


def _require_equal_lengths(views: Sequence[StoredView]) -> None:
    if len({len(view) for view in views}) > 1:
        lengths = ", ".join(f"{view.name!r} has {len(view):,}" for view in views)
        raise ValueError(
            f"The views have different numbers of rows ({lengths}), and lack the row labels to "
            "align them by. Give tables indexed by sample, or put NaN in the rows a view lacks."
        )


def _require_linked(names: list[str], indexes: list[pd.Index], held: np.ndarray) -> None:
    """Shared labels must connect all the views. ``held`` is (views, rows)."""
    n_groups, group = connected_components(held @ held.T)
    if n_groups > 1:
        first, second = (
            f"{listing(compress(names, side))} (rows {listing(indexes[side.argmax()], most=2)})"
            for side in (group == group[0], group != group[0])
        )
        raise ValueError(f"The views {first} and {second} have no row label in common.")


def align_covariates(
    covariates: Any, n_rows: int, index: pd.Index | None, reordered: bool = False
) -> pd.DataFrame:
    """A table with one row for each row of the views. Unnamed columns are left numbered."""
    table, labelled = _as_table(covariates)
    require_unique(table.columns, "The covariate table", "column name")
    if labelled and index is not None and not (is_default(index) and is_default(table.index)):
        if table.index.equals(index):
            return table
        require_unique(table.index, "The covariate table", "row label")
        rows = find(index, table.index)
        if (rows < 0).any():
            raise ValueError(
                f"The covariates lack the rows {listing(index[rows < 0])}. They are matched to "
                f"the views by label, and theirs are {listing(table.index, most=3)}."
            )
        return table.iloc[rows]
    if reordered:
        raise ValueError(
            "The covariates have no row labels, and those of the views differ, so there is no "
            "one order for them to follow. Give a table or Series indexed like the views."
        )
    if len(table) != n_rows:
        raise ValueError(f"The covariates have {len(table):,} rows, not {n_rows:,}.")
    return table if index is None else table.set_axis(index)


def _as_table(covariates: Any) -> tuple[pd.DataFrame, bool]:
    """The covariates as a table, and whether its rows are labelled."""
    given, covariates = covariates, as_pandas(covariates)
    if isinstance(covariates, pd.DataFrame | pd.Series):
        return pd.DataFrame(covariates), covariates is given or not is_default(covariates.index)
    if isinstance(covariates, dict):
        table = pd.DataFrame({name: as_pandas(column) for name, column in covariates.items()})
        has_series = any(isinstance(column, pd.Series) for column in covariates.values())
        return table, has_series or not is_default(table.index)
    refuse_labelled(covariates, "The covariate table")
    if np.ndim(covariates) not in (1, 2):
        raise TypeError(
            "Covariates are a table, a Series, or an array shaped (rows,) or (rows, covariates), "
            f"not {type(covariates).__name__} of shape {np.shape(covariates)}."
        )
    if hasattr(covariates, "detach"):
        covariates = covariates.detach().cpu().numpy()
    return pd.DataFrame(covariates).infer_objects(), False
