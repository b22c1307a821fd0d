"""Checked rows, ready to be cut into batches, and their labels for the results."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from torch import Tensor

from vpcca.data.scaled import ScaledView
from vpcca.data.stored import Rows, positions, spans
from vpcca.model.batch import Batch, rows_per_chunk

if TYPE_CHECKING:
    from vpcca.data.schema import Schema

ALL = slice(None)


@dataclass(frozen=True, eq=False)
class Dataset:
    """Some rows of some views, from `Schema.read`. Subsets share their parent's data and cache.

    ``rows`` arguments are a slice, integer positions or a boolean mask.
    """

    schema: Schema
    _views: dict[str, ScaledView]
    _design: Tensor
    index: pd.Index | None
    _as_tables: bool
    _rows: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self._design if self._rows is None else self._rows)

    @property
    def names(self) -> list[str]:
        """The views that were given, in the order of the fit."""
        return list(self._views)

    @property
    def complete(self) -> bool:
        """Whether the given views are known to have no holes."""
        return all(view.complete for view in self._views.values())

    @property
    def covariates(self) -> Tensor:
        """The centred design matrix, (rows, n_covariates)."""
        return self._design[self._locate(ALL)]

    def batch(self, rows: Any = ALL) -> Batch:
        """These rows as tensors. They may share memory with the cache, so do not write to them."""
        rows = self._locate(rows)
        views = {name: view.observed(rows) for name, view in self._views.items()}
        return Batch(views, self._design[rows])

    def batches(self, size: int) -> Iterator[Batch]:
        """All rows in order, ``size`` at a time."""
        return map(self.batch, spans(len(self), size))

    def subset(self, rows: Any) -> Dataset:
        rows = _as_rows(rows, len(self))
        index = None if self.index is None else self.index[rows]
        return replace(self, index=index, _rows=positions(self._locate(rows), len(self._design)))

    def without(self, view: str) -> Dataset:
        return replace(self, _views={n: v for n, v in self._views.items() if n != view})

    def matrix(self, view: str, rows: Any = ALL, dtype: Any = np.float64) -> np.ndarray:
        """A new (rows, n_modelled) array on the model's scale, with NaN in the holes."""
        rows = self._locate(rows)
        if view in self._views:
            return self._views[view].matrix(rows, dtype)
        shape = len(positions(rows, len(self._design))), len(self.schema.view(view).center)
        return np.full(shape, np.nan, dtype)

    def blocks(self, view: str) -> Iterator[np.ndarray]:
        """`matrix` of all rows in order, a few at a time."""
        size = rows_per_chunk(len(self.schema.view(view).center))
        return (self.matrix(view, span) for span in spans(len(self), size))

    def sparse_rows(self, view: str, rows: Any = ALL) -> Any:
        """The modelled columns as CSR, in the user's units. Do not write to it.

        It is None unless the view is stored sparse, holds numbers and has all of these rows.
        """
        return self._views[view].sparse_rows(self._locate(rows)) if view in self._views else None

    def present(self, view: str) -> np.ndarray:
        """Which rows have any cell of the view."""
        if self.schema.view(view).name not in self._views:
            return np.zeros(len(self), bool)
        return self._views[view].present[self._locate(ALL)].copy()

    def label(self, view: str, values: Any) -> Any:
        """A (rows, *shape) result as a table if tables came in. Images stay arrays."""
        schema = self.schema.view(view)
        if not self._as_tables or len(schema.shape) > 1:
            return values
        if not schema.shape:
            return pd.Series(values, self.index, name=view)
        return pd.DataFrame(np.asarray(values), self.index, schema.columns, copy=False)

    def fill(self, view: str, predictions: np.ndarray) -> Any:
        """``predictions`` (rows, *shape), labelled, and overwritten in each observed cell."""
        if view in self._views:
            flat = np.asarray(predictions).reshape(len(self), -1)
            filled = self._views[view].fill(self._locate(ALL), flat)
            predictions = filled.reshape(np.shape(predictions))
        return self.label(view, predictions)

    def _locate(self, rows: Any) -> Rows:
        """From positions in this subset to positions in the views."""
        rows = _as_rows(rows, len(self))
        return rows if self._rows is None else self._rows[rows]


def _as_rows(rows: Any, n_rows: int) -> Rows:
    if isinstance(rows, slice):
        return rows if rows.step in (None, 1) else positions(rows, n_rows)
    rows = np.asarray(rows)
    return np.flatnonzero(rows) if rows.dtype == bool else np.array(rows, np.int64)
