"""One view as the user holds it, in memory or on disk, read a block of rows at a time."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy import sparse

from vpcca.data.labels import require_unique

BLOCK_CELLS = 2**19  # few enough that a block and its temporaries stay in the processor's cache
ABSENT = -1
FILE_LIBRARIES = ("h5py", "zarr", "anndata._core.sparse_dataset")

Rows = slice | np.ndarray


def spans(n_rows: int, size: int) -> Iterator[slice]:
    return (slice(start, min(start + size, n_rows)) for start in range(0, n_rows, size))


def positions(rows: Rows, n_rows: int) -> np.ndarray:
    return np.arange(*rows.indices(n_rows)) if isinstance(rows, slice) else rows


def dense(block: Any) -> np.ndarray:
    return block.toarray() if sparse.issparse(block) else block


@dataclass(frozen=True, eq=False)
class StoredView:
    """The user's ``values``, untouched, and which of their rows each aligned row is.

    ``rows`` is None when the two are the same, and holds ABSENT where the view lacks a row.
    """

    name: str
    values: Any
    index: pd.Index | None = None
    columns: pd.Index | None = None
    table: pd.DataFrame | pd.Series | None = None
    rows: np.ndarray | None = None

    def __len__(self) -> int:
        return self.values.shape[0] if self.rows is None else len(self.rows)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one row."""
        return tuple(self.values.shape[1:])

    @property
    def width(self) -> int:
        return math.prod(self.shape)

    @property
    def dense_in_memory(self) -> bool:
        return type(self.values) is np.ndarray

    def take(self, rows: np.ndarray) -> StoredView:
        return replace(self, rows=rows if self.rows is None else self.rows[rows])

    def read(self, rows: Rows) -> tuple[Any, np.ndarray | None]:
        """Those of ``rows`` that the view has, flat and dense or CSR, and which (None for all)."""
        if self.rows is None:
            return self._read_stored(positions(rows, len(self))), None
        stored = self.rows[rows]
        held = stored != ABSENT
        return self._read_stored(stored[held]), None if held.all() else held

    def blocks(self) -> Iterator[tuple[np.ndarray, Any]]:
        """Every row that the view has, as pairs of aligned positions and a block from `read`."""
        cells_a_row = self.width
        if sparse.issparse(self.values):
            cells_a_row = self.values.nnz // self.values.shape[0] + 1
        for span in spans(len(self), max(BLOCK_CELLS // cells_a_row, 64)):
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
            return self.table if self.rows is None else self.table.reindex(index)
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
        n_stored = self.values.shape[0]
        is_run = 0 <= rows[0] <= rows[-1] < n_stored and (np.diff(rows) == 1).all()
        if is_run:  # which needs no copy, and is one read from disk
            block = self.values[int(rows[0]) : int(rows[-1]) + 1]
        elif isinstance(self.values, np.ndarray) or sparse.issparse(self.values):
            block = self.values[rows]
        else:  # HDF5 takes rows only once each and in order
            ordered, back = np.unique(
                np.where(rows < 0, rows + n_stored, rows), return_inverse=True
            )
            block = self.values[ordered][back]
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


def is_anndata(data: Any) -> bool:
    # By its attributes, since anndata is optional and slow to import.
    return hasattr(type(data), "obs_names") and not is_mudata(data)


def is_mudata(data: Any) -> bool:
    return hasattr(type(data), "update_obs")


def gene_names(adata: Any) -> pd.Index:
    """Gene symbols often repeat, so later ones get a suffix, as from ``var_names_make_unique``."""
    from anndata.utils import make_index_unique

    return make_index_unique(adata.var_names)


def store(name: str, data: Any) -> StoredView:
    """Wrap whatever the user gave as a view. Arrays, maps and CSR matrices are not copied."""
    owner = f"View {name!r}"
    if isinstance(data, pd.DataFrame):
        view = StoredView(name, _table_values(data), data.index, data.columns, data)
    elif isinstance(data, pd.Series):
        view = StoredView(name, _table_values(data.to_frame())[:, 0], data.index, None, data)
    elif is_anndata(data):
        view = StoredView(name, _array_values(data.X, owner), data.obs_names, gene_names(data))
    else:
        view = StoredView(name, _array_values(data, owner))
    if 0 in view.values.shape or len(view.values.shape) > 4:
        raise ValueError(
            f"{owner} has shape {view.values.shape}. A view has at least one cell, and is shaped "
            "(rows, features), (rows, height, width) or (rows, channels, height, width)."
        )
    if view.index is not None:
        require_unique(view.index, owner, "row label")
    if view.columns is not None:
        require_unique(view.columns, owner, "column name")
    return view


def _table_values(table: pd.DataFrame) -> Any:
    dtypes = set(table.dtypes)
    if dtypes and all(isinstance(d, pd.SparseDtype) and d.fill_value == 0 for d in dtypes):
        return table.sparse.to_coo().tocsr()
    if not all(dtype.kind in "biuf" for dtype in dtypes):
        return table.astype(object).to_numpy()
    if len(dtypes) == 1 and isinstance(dtypes.pop(), np.dtype):
        return table.to_numpy()
    return table.to_numpy(np.float64, na_value=np.nan)


def _array_values(data: Any, owner: str) -> Any:
    if isinstance(data, torch.Tensor):
        return _tensor_values(data.detach().cpu())
    if sparse.issparse(data):
        return data.tocsr() if data.ndim == 2 else data.toarray()
    if np.ma.isMaskedArray(data):
        return np.where(np.ma.getmaskarray(data), np.nan, np.asarray(data))
    on_disk = isinstance(data, np.memmap) or type(data).__module__.startswith(FILE_LIBRARIES)
    if on_disk:
        return data
    try:
        values = np.asarray(data)
    except ValueError:
        raise ValueError(f"{owner} has rows of different lengths.") from None
    if not values.ndim:
        raise TypeError(
            f"{owner} is {type(data).__name__}. Give an array, tensor, table, sparse matrix or "
            "AnnData."
        )
    # From the original, since NumPy would turn the numbers and NaNs beside text into text too.
    return values if values.dtype.kind in "biufO" else np.asarray(data, dtype=object)


def _tensor_values(tensor: torch.Tensor) -> Any:
    if tensor.dtype == torch.bfloat16:
        tensor = tensor.float()
    if tensor.layout == torch.strided:
        return tensor.numpy()
    cells = tensor.to_sparse_coo().coalesce()
    coordinates = tuple(cells.indices().numpy())
    return sparse.csr_array((cells.values().numpy(), coordinates), tuple(cells.shape))
