"""One view as the user holds it, in memory or on disk, read a block of rows at a time."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

BLOCK_CELLS = 2**19  # few enough that a block and its temporaries stay in the processor's cache
SPARSEST = 32  # a sparse block has at most this many times the rows, as it may be made dense
ABSENT = -1
WORTH_SKIPPING = 8  # a file's rows are read one by one only if they are fewer than one in this many

Rows = slice | np.ndarray


def spans(n_rows: int, size: int) -> Iterator[slice]:
    return (slice(start, min(start + size, n_rows)) for start in range(0, n_rows, size))


def positions(rows: Rows, n_rows: int) -> np.ndarray:
    return np.arange(*rows.indices(n_rows)) if isinstance(rows, slice) else rows


def dense(block: Any) -> np.ndarray:
    return block.toarray() if sparse.issparse(block) else block


def count_holes(block: Any) -> np.ndarray:
    """How many cells each row of a dense or CSR block lacks."""
    if sparse.issparse(block):
        return np.diff(np.searchsorted(np.flatnonzero(np.isnan(block.data)), block.indptr))
    return np.count_nonzero(pd.isna(block), axis=1)


@dataclass(frozen=True, eq=False)
class StoredView:
    """The user's ``values``, untouched, and which of their rows each aligned row is.

    ``rows`` is None when the two are the same, and holds ABSENT where the view lacks a row.
    ``kept`` is which columns of a file are the view's, or None for all.
    """

    name: str
    values: Any
    index: pd.Index | None = None
    columns: pd.Index | None = None
    table: pd.DataFrame | pd.Series | None = None
    rows: np.ndarray | None = None
    kept: np.ndarray | None = None

    def __len__(self) -> int:
        return self.values.shape[0] if self.rows is None else len(self.rows)

    @property
    def n_held(self) -> int:
        """How many of the aligned rows the view has."""
        return len(self) if self.rows is None else int(np.count_nonzero(self.rows != ABSENT))

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one row."""
        return tuple(self.values.shape[1:]) if self.kept is None else self.kept.shape

    @property
    def width(self) -> int:
        return math.prod(self.shape)

    @property
    def dense_in_memory(self) -> bool:
        return type(self.values) is np.ndarray

    @property
    def is_sparse(self) -> bool:
        """Whether it is CSR, in memory or in a file."""
        return getattr(self.values, "format", None) == "csr"

    @cached_property
    def block_rows(self) -> int:
        """How many rows to read at once."""
        values = self.values
        cells_a_row = math.prod(values.shape[1:])
        if self.is_sparse:
            n_cells = values.nnz if sparse.issparse(values) else values.group["data"].shape[0]
            cells_a_row = max(n_cells // values.shape[0], cells_a_row // SPARSEST) + 1
        return max(BLOCK_CELLS // cells_a_row, 64)

    def take(self, rows: np.ndarray) -> StoredView:
        if self.rows is not None:
            rows = np.where(rows == ABSENT, ABSENT, self.rows[rows])
        return replace(self, rows=rows)

    def read(self, rows: Rows) -> tuple[Any, np.ndarray | None]:
        """Those of ``rows`` that the view has, flat and dense or CSR, and which (None for all)."""
        if self.rows is None:
            return self._read_stored(positions(rows, len(self))), None
        stored = self.rows[rows]
        held = stored != ABSENT
        return self._read_stored(stored[held]), None if held.all() else held

    def blocks(self) -> Iterator[tuple[np.ndarray, Any]]:
        """Every row that the view has, as pairs of aligned positions and a block from `read`."""
        for span in spans(len(self), self.block_rows):
            block, held = self.read(span)
            if block.shape[0]:
                yield positions(span, len(self))[slice(None) if held is None else held], block

    def cells(self, rows: Rows) -> np.ndarray:
        """``rows`` as a flat dense array, with NaN in those that the view lacks."""
        block, held = self.read(rows)
        return with_absent_rows(dense(block), held)

    def aligned(self, index: pd.Index | None) -> Any:
        """The view with one row for each aligned row, in the kind of container it came in."""
        if self.table is not None:
            if self.rows is None:
                return self.table
            return self.table.reset_index(drop=True).reindex(self.rows).set_axis(index)
        values = self.values
        if self.rows is not None:
            block, held = self.read(slice(None))
            values = with_absent_rows(block, held).reshape(len(self), *self.shape)
        if self.columns is not None and type(values) is np.ndarray:
            return pd.DataFrame(values, index, self.columns)
        return values

    def _read_stored(self, rows: np.ndarray) -> Any:
        if not len(rows):
            return np.empty((0, self.width))
        rows = np.where(rows < 0, rows + self.values.shape[0], rows)
        first, stop = int(rows.min()), int(rows.max()) + 1
        if first < 0 or stop > self.values.shape[0]:
            raise IndexError(f"View {self.name!r} has only {self.values.shape[0]:,} rows.")
        if (np.diff(rows) == 1).all():  # a run needs no copy, and is one read from disk
            block = self.values[first:stop]
        elif isinstance(self.values, np.ndarray) or sparse.issparse(self.values):
            block = self.values[rows]
        elif stop - first <= WORTH_SKIPPING * len(rows):
            block = self.values[first:stop][rows - first]
        else:  # HDF5 takes rows only once each and in order
            ordered, back = np.unique(rows, return_inverse=True)
            block = self.values[ordered][back]
        if self.kept is not None:
            block = block[:, self.kept]
        if not sparse.issparse(block):
            return np.asarray(block).reshape(-1, self.width)
        block = block.tocsr()
        if not block.has_canonical_format:
            block = block.copy()
            block.sum_duplicates()
        return block


def with_absent_rows(block: Any, held: np.ndarray | None) -> Any:
    """``block`` spread over the ``held`` rows, with NaN in the others."""
    if held is None:
        return block
    if sparse.issparse(block):
        padded = sparse.vstack([block, np.full((1, block.shape[1]), np.nan)], format="csr")
        return padded[np.where(held, held.cumsum() - 1, block.shape[0])]
    dtype = np.promote_types(block.dtype, np.float32)
    cells = np.full((len(held), block.shape[1]), np.nan, dtype)
    cells[held] = block
    return cells
