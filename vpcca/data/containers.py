"""From whatever the user gave as a view to a `StoredView`."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy import sparse

from vpcca.data.labels import require_unique
from vpcca.data.stored import StoredView

FILE_LIBRARIES = ("h5py", "zarr", "anndata._core.sparse_dataset")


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
        view = _store_anndata(name, data, owner)
    else:
        view = StoredView(name, _array_values(data, owner))
    shape = len(view), *view.shape
    if 0 in shape or len(shape) > 4:
        raise ValueError(
            f"{owner} has shape {shape}. A view has at least one cell, and is shaped "
            "(rows, features), (rows, height, width) or (rows, channels, height, width)."
        )
    if view.index is not None:
        require_unique(view.index, owner, "row label")
    if view.columns is not None:
        require_unique(view.columns, owner, "column name")
    return view


def _store_anndata(name: str, adata: Any, owner: str) -> StoredView:
    labels = adata.obs_names, gene_names(adata)
    if not (adata.isbacked and adata.is_view):
        return StoredView(name, _array_values(adata.X, owner), *labels)
    # The X of a slice of a backed AnnData would read all of the slice.
    values = _array_values(adata._adata_ref.X, owner)
    n_rows, width = values.shape
    rows, kept = np.arange(n_rows)[adata._oidx], np.arange(width)[adata._vidx]
    return StoredView(name, values, *labels, rows=rows, kept=kept)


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
        # To take any row from a file that is stored by column is to read all of it.
        return data.to_memory().tocsr() if getattr(data, "format", None) == "csc" else data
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
