"""From the files on the command line to `Views`."""

from __future__ import annotations

import warnings
from argparse import Namespace
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from vpcca.cli.layout import find_labels
from vpcca.cli.mistakes import axes_of, check_across_files, check_columns, check_names, check_table
from vpcca.cli.source import Source, make_source, name_and_path, split_view
from vpcca.cli.tables import TOP_ROWS, read_table
from vpcca.data import Schema, Views
from vpcca.data.containers import is_anndata, modalities
from vpcca.data.labels import composed, is_default, listing, unknown_view

LARGEST_LOADED = 2**30  # bytes; a larger .h5ad or .h5mu stays on disk and is streamed
UNREAD = (".xls", ".xlsb", ".ods", ".rds", ".rdata", ".rda", ".h5", ".mtx", ".zip", ".json")


def read_views(
    arguments: Namespace, categorical: Collection[str], schema: Schema | None = None
) -> Views:
    """The views and covariates. ``categorical`` views may hold text. ``schema`` is the fit's."""
    files = [entry for argument in arguments.files for entry in _entries(argument)]
    names = [name for name, _, _ in files]
    if repeated := {name for name in names if names.count(name) > 1}:
        raise ValueError(f"Two views are named {listing(repeated)}. Rename one with NAME=FILE.")
    known = list(names if schema is None else schema.views)
    for name, path, _ in files:
        if name not in known:
            raise ValueError(f"{unknown_view(name, known)} Name the file as NAME={path}.")
    if arguments.covariates:
        files.append((*name_and_path(arguments.covariates), None))
        known.append(files[-1][0])
    for name in arguments.features_in_rows + arguments.samples_in_rows:
        if name not in known:
            raise ValueError(unknown_view(name, known))

    sources, tables, found = [], [], set()
    for number, (name, path, modality) in enumerate(files):
        source = make_source(name, path, arguments, known)
        is_view = number < len(names)
        with _about(path):
            data = (
                _read(source, name in categorical or not is_view) if modality is None else modality
            )
            data, dropped = _drop(data, source)
            if is_view:
                check_table(data, source, None if schema is None else schema.views[name].columns)
        found |= {(view, label) for view in (None, name) for label in dropped}
        sources.append(source)
        tables.append(_transposed(data) if source.features_in_rows else data)
    for text in arguments.drop:
        view, label = split_view(text, known)
        if schema is None and (view, composed(label)) not in found:
            raise ValueError(f"--drop {text}: no row or column has that name.")
    check_across_files(sources[: len(names)], tables[: len(names)])
    covariates = tables.pop() if arguments.covariates else None
    for source, table in zip(sources, tables if schema is None else (), strict=False):
        check_names(table, source)
    views = Views(dict(zip(names, tables, strict=True)), covariates)
    if schema is not None:
        check_columns(views, schema, sources[: len(names)])
    return views


def _entries(argument: str) -> list[tuple[str, Path, Any]]:
    """The name and path of each view in a file, and the view itself where it had to be read."""
    name, path = name_and_path(argument)
    if path.suffix.lower() != ".h5mu":
        return [(name, path, None)]
    with _about(path):
        mudata = _single_cell("mudata").read_h5mu(path, backed=_backing(path))
        return [(name, path, modality) for name, modality in modalities(mudata).items()]


def _read(source: Source, text_allowed: bool) -> Any:
    path = source.path
    if source.suffix in UNREAD:
        raise ValueError(f"{source.suffix} files are not read. Save it as CSV, .xlsx or Parquet.")
    if source.suffix == ".npy":
        return np.lib.format.open_memmap(path, mode="r")
    if source.suffix == ".npz":
        return sparse.load_npz(path)
    if source.suffix == ".h5ad":
        return _single_cell("anndata").read_h5ad(path, backed=_backing(path))
    if source.suffix in (".parquet", ".pq"):
        return _read_parquet(source)
    return read_table(source, text_allowed)


def _read_parquet(source: Source) -> pd.DataFrame:
    """With text for names and labels, so that they match those of text files."""
    table = pd.read_parquet(source.path).rename(columns=str)
    if is_default(table.index) or source.labels is not None:
        top = table.head(TOP_ROWS)
        label, _ = find_labels(list(top), lambda i: list(map(str, top.iloc[:, i])), source)
        if label is None:
            return table.reset_index(drop=True)
        table = table.set_index(table.columns[label])
    return table.rename(index=str)


def _single_cell(module: str) -> Any:
    try:
        return import_module(module)
    except ImportError:
        raise ValueError(f"it needs {module}: pip install 'vpcca[singlecell]'.") from None


def _backing(path: Path) -> str | None:
    return "r" if path.stat().st_size > LARGEST_LOADED else None


def _drop(data: Any, source: Source) -> tuple[Any, set[str]]:
    """The data without the rows and columns to drop, and the names of those that it had."""
    if isinstance(data, np.ndarray) or sparse.issparse(data):
        return data, set()
    axes = axes_of(data)
    rows, columns = (~composed(labels).isin(source.drop) for labels in axes)
    if notes := list(filter(source.annotates, axes[1][columns])):
        message = f"{source.path}: left out {listing(notes, 10)}, which describe the features."
        warnings.warn(message, stacklevel=2)
        columns &= ~axes[1].isin(notes)
    dropped = set(map(composed, [*axes[0][~rows], *axes[1][~columns]]))
    if dropped:
        data = data[rows, columns] if is_anndata(data) else data.loc[rows, columns]
    return data, dropped


def _transposed(data: Any) -> Any:
    if not isinstance(data, pd.DataFrame):
        return data.T
    return data.T.rename_axis(index=None, columns=None)


@contextmanager
def _about(path: Path) -> Iterator[None]:
    """Name the file in whatever error its reader raises."""
    try:
        yield
    except Exception as error:
        reason = getattr(error, "strerror", None) or str(error) or type(error).__name__
        raise ValueError(f"{path}: {reason}") from error
