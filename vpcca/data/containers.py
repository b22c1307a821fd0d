"""From whatever the user gave as a view to a `StoredView`."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
import torch
import xarray as xr
from scipy import sparse

from vpcca.data.labels import is_default, listing, require_unique
from vpcca.data.stored import StoredView

FILE_LIBRARIES = ("h5py", "zarr", "anndata._core.sparse_dataset")


def is_anndata(data: Any) -> bool:
    # By its attributes, since anndata is optional and slow to import.
    return hasattr(type(data), "obs_names") and not is_mudata(data)


def is_mudata(data: Any) -> bool:
    return hasattr(type(data), "update_obs")


def modalities(mdata: Any) -> dict[str, Any]:
    """The AnnData objects in a MuData, and in any MuData inside it."""
    if mdata.axis == 1:
        raise ValueError(
            f"The parts of a MuData with axis=1 ({listing(mdata.mod)}) are groups of rows, not "
            "views of the same rows. Join them with anndata.concat(dict(mdata.mod), "
            "label='group'), and give covariates='group' to adjust for them."
        )
    found: dict[str, Any] = {}
    for name, part in mdata.mod.items():
        inner = modalities(part) if is_mudata(part) else {name: part}
        if repeated := found.keys() & inner.keys():
            raise ValueError(f"The MuData has two modalities named {listing(repeated)}.")
        found |= inner
    return {name: adata for name, adata in found.items() if adata.n_obs}  # a slice may empty one


def as_pandas(data: Any) -> Any:
    """Another library's table or labelled array as pandas', and anything else as it is."""
    if isinstance(data, xr.Dataset):
        if len(data.sizes) != 1:
            raise ValueError(
                f"A Dataset is a table only if it has one axis, not {listing(data.sizes)}. Give "
                "one of its variables."
            )
        return pd.DataFrame({name: as_pandas(column) for name, column in data.items()})
    if isinstance(data, xr.DataArray) and data.ndim in (1, 2):
        labels = (_axis_labels(data, axis) for axis in data.dims)
        kind = pd.Series if data.ndim == 1 else pd.DataFrame
        table = kind(_computed(data.data), *labels)
        return table.rename(data.name) if data.ndim == 1 else table
    if isinstance(data, list | tuple) and data and all(isinstance(r, pd.Series) for r in data):
        return pd.DataFrame(data)
    if isinstance(data, xr.DataArray | pd.DataFrame | pd.Series):
        return data
    return data.to_pandas() if hasattr(type(data), "to_pandas") else _computed(data)


def _computed(data: Any) -> Any:
    """Dask's arrays and tables in memory, as its chunks are too large to read by minibatch."""
    return data.compute() if hasattr(type(data), "compute") else data


def _axis_labels(array: xr.DataArray, axis: Any) -> pd.Index | None:
    """An axis's index, or else the coordinate that tells its entries apart."""
    if axis in array.indexes:
        return array.indexes[axis]
    along = [coord.to_index() for coord in array.coords.values() if coord.dims == (axis,)]
    keys = [labels for labels in along if 2 * labels.nunique() > len(labels)]  # not groups
    if len(keys) > 1:
        raise ValueError(
            f"Several coordinates could label the axis {axis!r} of a DataArray. Choose one with "
            f"set_index({axis}=NAME)."
        )
    return keys[0] if keys else None


def gene_names(adata: Any) -> pd.Index:
    """Gene symbols often repeat, so later ones get a suffix, as from ``var_names_make_unique``."""
    from anndata.utils import make_index_unique

    return make_index_unique(adata.var_names)


def store(name: str, data: Any) -> StoredView:
    """Wrap whatever the user gave as a view. Arrays, maps and CSR matrices are not copied."""
    owner, given, data = f"View {name!r}", data, as_pandas(data)
    if isinstance(data, pd.DataFrame | pd.Series):
        view = _store_table(name, data, converted=data is not given)
    elif isinstance(data, xr.DataArray) and data.ndim:
        view = StoredView(name, _array_values(data.data, owner), _axis_labels(data, data.dims[0]))
    elif is_anndata(data):
        view = _store_anndata(name, data, owner)
    else:
        refuse_labelled(data, owner)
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


def refuse_labelled(data: Any, owner: str) -> None:
    """Reading an unknown container as an array would lose its labels, and pair it by position."""
    if is_mudata(data):
        raise TypeError(f"{owner} is a MuData, which holds several views. Give its modalities.")
    if hasattr(data, "obs_names") or not callable(getattr(data, "index", len)):
        raise TypeError(
            f"{owner} is {type(data).__name__}, whose labels cannot be read. Convert it to a "
            "pandas table or an AnnData."
        )


def _store_table(name: str, table: Any, converted: bool) -> StoredView:
    def own(labels: pd.Index) -> pd.Index | None:
        return None if converted and is_default(labels) else labels  # pandas made these up

    index = own(table.index)
    kept = None if index is None else table
    if isinstance(table, pd.Series):
        return StoredView(name, _table_values(table.to_frame())[:, 0], index, None, kept)
    return StoredView(name, _table_values(table), index, own(table.columns), kept)


def _store_anndata(name: str, adata: Any, owner: str) -> StoredView:
    labels = adata.obs_names, gene_names(adata)
    if not (getattr(adata, "isbacked", False) and adata.is_view):  # adata.raw has no isbacked
        if adata.X is None:
            raise ValueError(f"{owner} is an AnnData with no X. Give a layer: adata.to_df(NAME).")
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
    data = _computed(data)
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
