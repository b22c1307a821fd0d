"""Requests to the worker as bytes. Data on disk goes by its file's name, and is not read here."""

from __future__ import annotations

import io
import sys
from typing import Any

import cloudpickle
import numpy as np


def dumps(request: Any) -> bytes:
    buffer = io.BytesIO()
    _Pickler(buffer).dump(request)
    return buffer.getvalue()


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # The changes to a copy-on-write map are not in its file.
        if isinstance(value, np.memmap) and value.filename and value.mode != "c":
            whole = value
            while isinstance(whole.base, np.memmap):
                whole = whole.base
            offset = whole.offset + value.ctypes.data - whole.ctypes.data
            return _open_map, (value.filename, value.shape, value.dtype, offset, value.strides)
        if (h5py := sys.modules.get("h5py")) and isinstance(value, h5py.Dataset | h5py.Group):
            return _open_hdf5, (value.file.filename, value.name)
        return super().reducer_override(value)


def _open_map(path: str, shape: Any, dtype: Any, offset: int, strides: Any) -> np.memmap:
    return np.ndarray(shape, dtype, np.memmap(path, mode="r"), offset, strides).view(np.memmap)


def _open_hdf5(path: str, name: str) -> Any:
    import h5py

    return h5py.File(path)[name]
