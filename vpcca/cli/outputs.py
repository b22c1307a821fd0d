"""Writing results: nothing is replaced unasked, and no name becomes a spreadsheet formula."""

from __future__ import annotations

import csv
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from vpcca.cli.numbers import is_number
from vpcca.saving.files import replacing

FORMULA_START = re.compile(r"\s*[=+\-@]|[\t\r]")


def claim(folder: Path, names: Iterable[str], overwrite: bool, inputs: Iterable[Path]) -> None:
    """Raise, before any long work, if the results could not or should not be written."""
    if not next(path for path in (folder, *folder.absolute().parents) if path.exists()).is_dir():
        raise ValueError(f"--out {folder} is not a folder.")
    taken = [folder / name for name in names if (folder / name).exists()]
    for path in inputs:
        if path.exists() and any(map(path.samefile, taken)):
            raise ValueError(f"The results would replace the input {path}. Choose another --out.")
    if taken and not overwrite:
        raise ValueError(f"{taken[0]} exists. Choose another --out, or give --overwrite.")


def write_table(table: pd.DataFrame, path: Path) -> None:
    """Write a CSV file, whole or not at all."""
    table = table.rename(index=as_text, columns=as_text)
    table.index.names = [as_text(name) for name in table.index.names]
    with replacing(path) as partial:
        if all(dtype.kind == "f" for dtype in table.dtypes):
            _write_numbers(table, partial)
        else:
            table.map(as_text).to_csv(partial)


def _write_numbers(table: pd.DataFrame, path: Path) -> None:
    """Formatting a row at once is several times as fast as `to_csv`, which goes cell by cell."""
    values = table.to_numpy()
    template = ",".join(["%.8g" if values.dtype == np.float32 else "%.14g"] * values.shape[1])
    table.iloc[:0].to_csv(path)
    with path.open("a", encoding="utf-8", newline="") as file:
        csv.writer(file, lineterminator=os.linesep).writerows(
            [*labels, *(template % tuple(row.tolist())).replace("nan", "").split(",")]
            for labels, row in zip(table.index.to_frame().to_numpy(), values, strict=True)
        )


def as_text(value: Any) -> Any:
    """Put an apostrophe before text that a spreadsheet would take for a formula."""
    risky = isinstance(value, str) and FORMULA_START.match(value) and not is_number(value)
    return f"'{value}" if risky else value


def file_name(view: str) -> str:
    """A view's name as part of a file's, since an .h5mu may give it any characters."""
    return re.sub(r"[^\w.+-]", "_", view)
