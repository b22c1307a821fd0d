"""Several views of the same rows."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from vpcca.data.align import align_covariates, align_views
from vpcca.data.containers import as_pandas, is_anndata, is_mudata, modalities, store
from vpcca.data.labels import find, is_default, listing, unknown_view
from vpcca.data.obs import Obs, names_in, obs_column, obs_tables
from vpcca.data.stored import StoredView

LONE = "X"  # the name of an AnnData that is given alone


class Views:
    """Several views of the same rows, aligned by label where they have labels.

    ``len(views)`` is the number of rows and ``views[rows]`` cuts every view alike, so
    scikit-learn's splitters take it. ``views["rna"]`` is one view. The data is not copied.

    Parameters
    ----------
    data
        A mapping from names to views, a MuData, one AnnData (named ``X``), or a list of views
        (named ``view1``, ``view2``, ...). A view is an array, tensor, table, DataArray, sparse
        matrix, memory map or AnnData. NaN means missing, and so does a label that a view lacks.
    covariates
        Known covariates to keep with the rows, so that cross-validation splits them too. A method
        uses them when it is given no others. A name, or a list of names, picks columns of ``obs``.

    Attributes
    ----------
    index
        The row labels, or None when no view has any.
    """

    stored: dict[str, StoredView]
    index: pd.Index | None
    covariates: pd.DataFrame | None
    covariates_in_obs: bool
    _obs: Obs
    _reordered: bool

    def __init__(self, data: Any, covariates: Any = None) -> None:
        if isinstance(data, Views):
            vars(self).update(vars(data))
        else:
            given = _by_name(data)
            views = [store(name, view) for name, view in given.items()]
            aligned, self.index = align_views(views, data.obs_names if is_mudata(data) else None)
            self.stored = {view.name: view for view in aligned}
            self._reordered = aligned != views
            self._obs = obs_tables([data] if is_mudata(data) else [], given.values())
            self.covariates, self.covariates_in_obs = None, False
        if covariates is not None:
            names = names_in(covariates, self._obs, len(self))
            self.covariates_in_obs = names is not None
            if names is not None:
                covariates = {name: obs_column(name, self._obs, self.index) for name in names}
            self.covariates = align_covariates(covariates, len(self), self.index, self._reordered)

    @property
    def names(self) -> list[str]:
        return list(self.stored)

    @property
    def shape(self) -> tuple[int, int]:
        """The number of rows, and of features in all the views together."""
        return len(self), sum(view.width for view in self.stored.values())

    def __len__(self) -> int:
        return len(next(iter(self.stored.values())))

    def __iter__(self) -> Iterator[str]:
        return iter(self.stored)

    def keys(self) -> list[str]:
        return self.names

    def items(self) -> Iterator[tuple[str, Any]]:
        return ((name, self[name]) for name in self)

    def __getitem__(self, key: Any) -> Any:
        """One view by name, or the `Views` of some rows by position, slice or mask."""
        if isinstance(key, str):
            if key not in self.stored:
                raise KeyError(unknown_view(key, self))
            return self.stored[key].aligned(self.index)
        if isinstance(key, tuple) and len(key) == 2 and key[1] is Ellipsis:
            key = key[0]  # as scikit-learn writes it
        rows = np.atleast_1d(np.arange(len(self))[self._positional(key)])
        part = copy.copy(self)
        part.stored = {name: view.take(rows) for name, view in self.stored.items()}
        part.index = None if self.index is None else self.index[rows]
        part.covariates = None if self.covariates is None else self.covariates.iloc[rows]
        return part

    def select(self, names: str | Iterable[str]) -> Views:
        """Only these views, on the same rows."""
        names = self._known(names)
        if not names:
            raise ValueError("At least one view must be left.")
        part = copy.copy(self)
        part.stored = {name: self.stored[name] for name in names}
        return part

    def drop(self, names: str | Iterable[str]) -> Views:
        """All views but these, on the same rows."""
        dropped = self._known(names)
        return self.select(name for name in self if name not in dropped)

    def renamed(self, names: Mapping[str, str]) -> Views:
        """The same views, with some under new names."""
        views = (replace(view, name=names.get(name, name)) for name, view in self.stored.items())
        part = copy.copy(self)
        part.stored = {view.name: view for view in views}
        return part

    def __repr__(self) -> str:
        shapes = (
            f"{name}: {' x '.join(map(str, v.shape)) or 1}" for name, v in self.stored.items()
        )
        return f"Views({len(self):,} rows; {', '.join(shapes)})"

    def _known(self, names: str | Iterable[str]) -> list[str]:
        names = [names] if isinstance(names, str) else list(names)
        for name in names:
            if name not in self.stored:
                raise ValueError(unknown_view(name, self))
        return names

    def _positional(self, key: Any) -> Any:
        """A labelled mask is in its own order, which need not be that of the aligned rows."""
        mask = as_pandas(key)
        if not isinstance(mask, pd.Series) or mask.dtype.kind != "b" or self.index is None:
            return key
        if mask.index.equals(self.index) or (mask is not key and is_default(mask.index)):
            return mask.to_numpy(bool)
        rows = find(self.index, mask.index)
        if (rows < 0).any():
            raise ValueError(f"The mask lacks the rows {listing(self.index[rows < 0])}.")
        return mask.iloc[rows].to_numpy(bool)


def _by_name(data: Any) -> Mapping[str, Any]:
    if is_mudata(data):
        data = modalities(data)
    elif is_anndata(data):
        data = {LONE: data}
    elif isinstance(data, list | tuple):
        data = {f"view{number}": view for number, view in enumerate(data, 1)}
    elif not isinstance(data, Mapping):
        raise TypeError(
            f"Views come as a dict such as {{'rna': rna, 'protein': protein}}, a list or a MuData, "
            f"not as one {type(data).__name__}."
        )
    if not len(data):
        raise ValueError("No views were given.")
    for name in data:
        if not isinstance(name, str) or not name:
            raise TypeError(f"A view's name is a non-empty string, not {name!r}.")
    return data
