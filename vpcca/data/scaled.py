"""One view on the model's scale: streamed, or kept as a tensor if it is small and read often."""

from __future__ import annotations

import warnings
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy import sparse

from vpcca.data.cells import as_numbers, checked_numbers, locate
from vpcca.data.labels import MISSING, UNKNOWN, level_codes, listing
from vpcca.data.stored import BLOCK_CELLS, Rows, StoredView, count_holes, dense, positions, spans
from vpcca.data.view_schema import Levels, ViewSchema
from vpcca.model.batch import Observed

# The most cells to keep as float32. Data that is sparse or on disk is so to save memory.
CACHED_CELLS_IF_DENSE = 2**27
CACHED_CELLS_OTHERWISE = 2**24
PASSES_UNCACHED = 2  # most calls after a fit read each row once, and need no copy
LARGE_CELLS = 2**24
MODEST_CENTER = 32  # scales from zero: float32 arithmetic then errs by 2e-6 of a scale at most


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
        self._lacks_columns = bool((self._order == MISSING).any())
        if self._lacks_columns and schema.columns is not None:
            lacking = listing(schema.columns[self._order == MISSING])
            message = f"View {schema.name!r} lacks the columns {lacking}, which count as missing."
            warnings.warn(message, stacklevel=2)
        self._modelled = self._order[schema.modelled]
        self._in_place = np.array_equal(self._modelled, np.arange(stored.width))
        limit = CACHED_CELLS_IF_DENSE if stored.dense_in_memory else CACHED_CELLS_OTHERWISE
        self._is_small, self._rows_read = len(stored) * len(self._modelled) <= limit, 0
        n_seen = np.zeros(len(stored), np.int32)
        for rows, block in stored.blocks():
            n_seen[rows] = self._check_and_count(block)
        self.present = n_seen > 0
        self.complete = bool((n_seen == len(self._modelled)).all())

    def observed(self, rows: Rows) -> Observed:
        if not self._is_small or self._rows_read < PASSES_UNCACHED * len(self.stored):
            observed = self._observe(rows)
            self._rows_read += len(observed.values)
            return observed
        values, mask = self._cache
        if isinstance(rows, slice):
            return Observed(values[rows], None if mask is None else mask[rows])
        index = torch.from_numpy(rows)
        mask = None if mask is None else mask.index_select(0, index)
        return Observed(values.index_select(0, index), mask)

    def matrix(self, rows: Rows, dtype: Any) -> np.ndarray:
        """The modelled columns on the model's scale, with NaN in the holes."""
        chosen = positions(rows, len(self.stored))
        matrix = np.empty((len(chosen), len(self._modelled)), dtype)
        for span in spans(len(chosen), self.stored.block_rows):
            block, held = self.stored.read(chosen[span])
            cells, part = self._modelled_cells(block), matrix[span]
            if held is None:
                self._scale(cells, part)
            else:
                part[held] = self._scale(cells, np.empty(cells.shape, dtype))
                part[~held] = np.nan
        return matrix

    def sparse_rows(self, rows: Rows) -> Any:
        if not self.stored.is_sparse or self.schema.levels is not None:
            return None
        block, held = self.stored.read(rows)
        return sparse.csr_array(self._modelled_cells(block)) if held is None else None

    def fill(self, rows: Rows, predictions: np.ndarray) -> np.ndarray:
        """The flat ``predictions``, overwritten with the user's own cells where there are any."""
        chosen, has_labels = positions(rows, len(self.stored)), self.schema.levels is not None
        kind = np.result_type(predictions, self.stored.values.dtype if has_labels else float)
        filled = predictions.astype(kind, copy=False)
        for span in spans(len(chosen), max(BLOCK_CELLS // self.stored.width, 64)):
            cells = self.stored.cells(chosen[span])
            if not has_labels:
                cells = as_numbers(cells, self.stored)
            cells = self._padded(cells).take(self._order, axis=1)
            filled[span] = np.where(pd.isna(cells), filled[span], cells)
        return filled

    @cached_property
    def _cache(self) -> Observed:
        return self._observe(slice(None))

    @cached_property
    def _float32_will_do(self) -> bool:
        """It is twice as quick, which is worth a last digit only for a large view."""
        center, scale = self.schema.center, self.schema.scale
        modest = (np.abs(center) <= MODEST_CENTER * scale) & (scale > 1e-30) & (scale < 1e30)
        return len(self.stored) * len(center) > LARGE_CELLS and bool(modest.all())

    def _scale(self, cells: Any, out: np.ndarray) -> np.ndarray:
        """Write (cells − center) / scale into ``out``."""
        center, scale = self.schema.center, self.schema.scale
        if sparse.issparse(cells):
            out[:] = ((0 - center) / scale).astype(out.dtype)
            columns = cells.indices.astype(np.intp)
            starts = np.repeat(np.arange(len(out)) * out.shape[1], np.diff(cells.indptr))
            out.reshape(-1)[starts + columns] = (cells.data - center[columns]) / scale[columns]
        elif not self.schema.likelihood.continuous:
            out[:] = cells
        elif out.dtype == np.float32 and self._float32_will_do:
            np.subtract(cells, center.astype(np.float32), out=out, dtype=np.float32)
            out /= scale.astype(np.float32)
        else:
            exact = cells.astype(np.float64)
            exact -= center
            exact /= scale
            out[:] = exact
        return out

    def _observe(self, rows: Rows) -> Observed:
        values = torch.from_numpy(self.matrix(rows, np.float32))
        if self.complete:
            return Observed(values)
        mask = values.isnan().logical_not_()
        return Observed(values.nan_to_num_(), mask)

    def _modelled_cells(self, block: Any) -> Any:
        """The block's modelled columns as numbers. A sparse block of numbers stays sparse."""
        if self.schema.levels is not None:
            return self._codes(self._padded(dense(block)), self.schema.levels)
        cells = as_numbers(block, self.stored)
        if self._in_place:
            return cells
        cells = self._padded(cells)
        return cells[:, self._modelled] if sparse.issparse(cells) else cells.take(self._modelled, 1)

    def _padded(self, block: Any) -> Any:
        """The block with a last column of NaN, which the position MISSING then picks."""
        if not self._lacks_columns:
            return block
        holes = np.full((block.shape[0], 1), np.nan, np.float32)
        if sparse.issparse(block):
            return sparse.hstack([block, holes], format="csr")
        return np.hstack([block, holes])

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
            cells = block.data if sparse.issparse(block) else block
            if not (self._lacks_columns or np.isnan(cells).any()):
                return len(self._modelled)
        return len(self._modelled) - count_holes(self._modelled_cells(block))
