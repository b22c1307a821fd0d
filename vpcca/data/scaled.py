"""One view on the model's scale: kept as a tensor when that is small, else streamed."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy import sparse

from vpcca.data.cells import as_numbers, checked_numbers, locate
from vpcca.data.labels import MISSING, UNKNOWN, level_codes, listing
from vpcca.data.stored import (
    BLOCK_CELLS,
    Rows,
    StoredView,
    dense,
    positions,
    spans,
    with_absent_rows,
)
from vpcca.data.view_schema import Levels, ViewSchema
from vpcca.model.batch import Observed

# The most cells to keep as float32. Data that is sparse or on disk is so to save memory.
CACHED_CELLS_IF_DENSE = 2**27
CACHED_CELLS_OTHERWISE = 2**24


class ScaledView:
    """A view of new or training data under a schema. Making one checks every cell.

    Attributes
    ----------
    present
        Which rows have at least one modelled cell.
    complete
        Whether every row has all of them.
    """

    def __init__(self, schema: ViewSchema, stored: StoredView) -> None:
        self.schema, self.stored = schema, stored
        self._order = schema.column_order(stored)
        self._modelled = self._order[schema.modelled]
        self._in_place = np.array_equal(self._modelled, np.arange(stored.width))
        n_seen = np.zeros(len(stored), np.int32)
        for rows, block in stored.blocks():
            n_seen[rows] = self._check_and_count(block)
        self.present = n_seen > 0
        self.complete = bool((n_seen == len(self._modelled)).all())

    def observed(self, rows: Rows) -> Observed:
        if self._cache is None:
            return self._observe(rows)
        values, mask = self._cache
        if isinstance(rows, slice):
            return Observed(values[rows], None if mask is None else mask[rows])
        index = torch.from_numpy(rows)
        mask = None if mask is None else mask.index_select(0, index)
        return Observed(values.index_select(0, index), mask)

    def matrix(self, rows: Rows, dtype: Any) -> np.ndarray:
        """The modelled columns, scaled in float64 and then cast, with NaN in the holes."""
        chosen = positions(rows, len(self.stored))
        matrix = np.empty((len(chosen), len(self._modelled)), dtype)
        for span in spans(len(chosen), max(BLOCK_CELLS // self.stored.width, 64)):
            block, held = self.stored.read(chosen[span])
            cells = with_absent_rows(self._modelled_cells(block), held)
            if self.schema.likelihood.continuous:
                np.divide(cells - self.schema.center, self.schema.scale, out=matrix[span])
            else:
                matrix[span] = cells
        return matrix

    def fill(self, rows: Rows, predictions: np.ndarray) -> np.ndarray:
        """The user's own cells where there are any, and the flat ``predictions`` elsewhere."""
        cells = self.stored.cells(rows)
        if self.schema.levels is None:
            cells = as_numbers(cells, self.stored)
        cells = cells[:, self._order]
        return np.where(pd.isna(cells), predictions, cells)

    @cached_property
    def _cache(self) -> Observed | None:
        limit = CACHED_CELLS_IF_DENSE if self.stored.dense_in_memory else CACHED_CELLS_OTHERWISE
        small = len(self.stored) * len(self._modelled) <= limit
        return self._observe(slice(None)) if small else None

    def _observe(self, rows: Rows) -> Observed:
        values = torch.from_numpy(self.matrix(rows, np.float32))
        if self.complete:
            return Observed(values)
        mask = values.isnan().logical_not_()
        return Observed(values.nan_to_num_(), mask)

    def _modelled_cells(self, block: Any) -> np.ndarray:
        if self.schema.levels is not None:
            return self._codes(dense(block), self.schema.levels)
        cells = dense(as_numbers(block, self.stored))
        return cells if self._in_place else cells.take(self._modelled, axis=1)

    def _codes(self, block: np.ndarray, levels: Levels) -> np.ndarray:
        codes = np.empty((len(block), len(self._modelled)))
        for i, column in enumerate(np.flatnonzero(self.schema.modelled)):
            cells = block[:, self._order[column]]
            codes[:, i] = level_codes(cells, levels[column])
            if (unknown := codes[:, i] == UNKNOWN).any():
                raise ValueError(
                    f"{locate(self.stored, self._order[column])} holds "
                    f"{listing(cells[unknown][:1])}, a label that the fit never saw. It knows "
                    f"{listing(levels[column], most=20)}."
                )
        codes[codes == MISSING] = np.nan
        return codes

    def _check_and_count(self, block: Any) -> np.ndarray | int:
        """How many modelled cells each row of the block has."""
        if self.schema.levels is None:
            block = checked_numbers(block, self.stored, self.schema.likelihood)
            if not np.isnan(block.data if sparse.issparse(block) else block).any():
                return len(self._modelled)
        if sparse.issparse(block) and self.schema.levels is None:
            holes = sparse.csr_array(
                (np.isnan(block.data), block.indices, block.indptr), block.shape
            )
            return len(self._modelled) - holes[:, self._modelled].sum(axis=1)
        return len(self._modelled) - np.isnan(self._modelled_cells(block)).sum(axis=1)
