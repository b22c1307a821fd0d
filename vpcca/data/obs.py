"""Covariates that are named as columns of the ``obs`` of an AnnData or MuData."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import pandas as pd

from vpcca.data.containers import as_pandas
from vpcca.data.labels import composed, listing

# A MuData's own table and then its modalities'. The first tier that has a column gives it.
Obs = Sequence[Sequence[Any]]


def obs_tables(*tiers: Any) -> Obs:
    return [[data.obs for data in tier if hasattr(type(data), "obs")] for tier in tiers]


def names_in(covariates: Any, obs: Obs, n_rows: int) -> list[str] | None:
    """The covariates as column names, or None if they are values, as a list of text may be."""
    if isinstance(covariates, str):
        return [covariates]
    if not isinstance(covariates, list | tuple) or set(map(type, covariates)) != {str}:
        return None
    are_names = len(covariates) != n_rows or set(covariates) <= set(_columns(obs))
    return list(covariates) if any(obs) and are_names else None


def obs_column(name: str, obs: Obs, index: pd.Index | None) -> pd.Series:
    """The column on these rows. Modalities fill in each other's rows, and must agree."""
    tiers = ([as_pandas(table[name]) for table in tier if name in table.columns] for tier in obs)
    parts = next(filter(None, tiers), None)
    if parts is None:
        known = f"Theirs are {listing(_columns(obs), 20)}" if _columns(obs) else "They have none"
        raise ValueError(
            f"The covariate {name!r} is not a column of the views' obs. {known}. Add it there, or "
            "give the covariates as a table."
        )
    cells = pd.concat([part.astype(object) for part in parts]).dropna()
    cells.index = composed(cells.index)
    first = cells[~cells.index.duplicated()]
    if (differ := cells.to_numpy() != first[cells.index].to_numpy()).any():
        raise ValueError(
            f"The views' obs disagree on {name!r} for the rows {listing(cells.index[differ])}. "
            "Give the covariates as a table."
        )
    column = first.reindex(composed(index)).set_axis(index)
    is_category = any(part.dtype == "category" for part in parts)
    return column.astype("category") if is_category else column.infer_objects()


def _columns(obs: Obs) -> list[str]:
    return list(dict.fromkeys(name for tier in obs for table in tier for name in table.columns))
