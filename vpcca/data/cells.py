"""Turning a block of a view into numbers, and saying which cell is at fault when that fails."""

from __future__ import annotations

import numbers
from typing import Any, NoReturn

import numpy as np
import pandas as pd
import torch
from scipy import sparse
from torch.distributions import constraints

from vpcca.data.labels import plain
from vpcca.data.stored import StoredView
from vpcca.model.likelihoods import Likelihood

LARGEST = np.finfo(np.float32).max


def as_numbers(block: Any, view: StoredView) -> Any:
    """The block with a numeric type, and NaN for None and ``pd.NA``. Text is refused."""
    if block.dtype.kind in "biuf":
        return block
    block = np.asarray(block, dtype=object)
    block = np.where(pd.isna(block), np.nan, block)
    kinds = set(map(type, block.flat))
    if wrong := {kind for kind in kinds if not _is_real(kind)}:
        faulty = np.frompyfunc(lambda cell: type(cell) in wrong, 1, 1)(block).astype(bool)
        # One stray word makes a reader keep the whole column as text, so point at the word.
        words = faulty.copy()
        words[faulty] = pd.isna(pd.to_numeric(block[faulty].astype(str), errors="coerce"))
        advice = "Convert or drop the column, or give a view of labels the categorical likelihood"
        refuse(view, block, words if words.any() else faulty, f"which is not a number. {advice}")
    return block.astype(np.float64)


def _is_real(kind: type) -> bool:
    is_number = issubclass(kind, numbers.Number | np.bool_)
    return is_number and not issubclass(kind, complex | np.complexfloating | np.timedelta64)


def checked_numbers(block: Any, view: StoredView, likelihood: Likelihood) -> Any:
    """`as_numbers`, with every observed cell finite and possible under the likelihood."""
    block = as_numbers(block, view)
    cells = block.data if sparse.issparse(block) else block
    if cells.dtype.kind == "f" and (huge := np.abs(cells) > LARGEST).any():
        refuse(view, block, huge, "which is infinite or too large. Write NaN for a missing value")
    if not likelihood.continuous:
        if sparse.issparse(block) and not likelihood.support.check(torch.zeros(())):
            block = cells = block.toarray()
        if (outside := _outside(cells, likelihood.support)).any():
            name, allowed = type(likelihood).__name__, _describe(likelihood.support)
            refuse(view, block, outside, f"but the {name} likelihood takes {allowed}")
    return block


def _outside(cells: np.ndarray, support: Any) -> np.ndarray:
    """Which observed cells the support rules out."""
    if support is constraints.nonnegative_integer:  # torch's own test is ten times as slow
        return (cells < 0) | (np.floor(cells) < cells)
    values = torch.from_numpy(cells.astype(np.float64))
    return ~(support.check(values) | values.isnan()).numpy()


def _describe(support: Any) -> str:
    words = {
        constraints.nonnegative_integer: "counts, which are whole and not negative",
        constraints.unit_interval: "values from 0 to 1",
        constraints.positive: "positive values",
    }
    return words.get(support, f"values in {support}")


def refuse(view: StoredView, block: Any, faulty: np.ndarray, reason: str) -> NoReturn:
    """Name the first faulty cell. For a sparse block, ``faulty`` is over the stored entries."""
    if sparse.issparse(block):
        column, value = block.indices[faulty.argmax()], block.data[faulty.argmax()]
    else:
        row, column = np.unravel_index(faulty.argmax(), faulty.shape)
        value = block[row, column]
    raise ValueError(f"{locate(view, int(column))} holds {plain(value)!r}, {reason}.")


def locate(view: StoredView, column: int) -> str:
    """A flat column of a view, as a message's subject."""
    if view.columns is not None:
        return f"View {view.name!r}, column {plain(view.columns[column])!r}"
    if len(view.shape) > 1:
        return f"View {view.name!r}, position {plain(np.unravel_index(column, view.shape))}"
    return f"View {view.name!r}, column {column}"
