"""Row labels, column names and category labels: matching them, and naming them in messages."""

from __future__ import annotations

import unicodedata
from collections.abc import Hashable, Iterable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

MAX_LEVELS = 1000  # of one categorical column; more are identifiers or measurements
UNKNOWN, MISSING = -2, -1


def plain(label: Any) -> Hashable:
    """The label as a built-in value, so that it still matches after a fit is saved and loaded."""
    if isinstance(label, tuple):
        return tuple(map(plain, label))
    if isinstance(label, np.number | np.bool_):
        return plain(label.item()) if label.dtype.itemsize <= 8 else str(label)
    return label if isinstance(label, int | float) else str(label)


def composed(label: Any) -> Any:
    """A label or an Index in the form to compare, since Unicode spells "ë" in two ways."""
    if isinstance(label, pd.Index):
        is_ascii = label.dtype.kind != "O" or "".join(map(str, label.tolist())).isascii()
        return label if is_ascii else label.map(composed)
    if isinstance(label, tuple):
        return tuple(map(composed, label))
    return unicodedata.normalize("NFC", label) if isinstance(label, str) else label


def find(wanted: pd.Index, among: pd.Index) -> np.ndarray:
    """Where each wanted label lies among unique ones, or MISSING."""
    return composed(among).get_indexer(composed(wanted))


def listing(labels: Iterable[Any], most: int = 5) -> str:
    """The first few labels, for a message."""
    labels = list(labels)
    shown = ", ".join(repr(plain(label)) for label in labels[:most])
    return shown if len(labels) <= most else f"{shown} and {len(labels) - most:,} more"


def unknown_view(name: Any, names: Iterable[str]) -> str:
    return f"There is no view {name!r}. The views are {listing(names, most=30)}."


def is_default(index: pd.Index) -> bool:
    """Whether pandas numbered these rows itself, so that the numbers identify nothing."""
    return isinstance(index, pd.RangeIndex) and index.start == 0 and index.step == 1


def is_counter(cells: Sequence[object]) -> bool:
    """Whether these are 0, 1, 2, ... or 1, 2, 3, ..., as pandas and R number what has no name."""
    return any(all(str(c) == str(i) for i, c in enumerate(cells, start)) for start in (0, 1))


def require_unique(labels: pd.Index, owner: str, kind: str) -> None:
    """Refuse labels that cannot identify a row or a column."""
    if labels.nlevels == 1 and labels.hasnans:
        raise ValueError(f"{owner} has a missing {kind}, at position {labels.isna().argmax()}.")
    if not (keys := composed(labels)).is_unique:
        repeated = listing(keys[keys.duplicated()].unique())
        raise ValueError(f"{owner} has repeated {kind}s: {repeated}. Make them unique.")


def match_columns(wanted: Sequence[Any], given: Sequence[Any], owner: str) -> np.ndarray:
    """Where each wanted column lies among the given ones, or MISSING. Others are refused."""
    wanted = [_key(name) for name in wanted]
    position = {_key(name): i for i, name in enumerate(given)}
    known = set(wanted)
    faults = []
    if lacking := [name for name in wanted if name not in position]:
        faults.append(f"lacks the columns {listing(lacking)}")
    if unknown := [name for name in position if name not in known]:
        faults.append(f"has the unknown columns {listing(unknown)}")
    # Columns that are only numbered do not say which of them was left out.
    if unknown or (lacking and is_counter(given)):
        raise ValueError(f"{owner} {', and '.join(faults)}. Give the columns that were fitted.")
    return np.array([position.get(name, MISSING) for name in wanted])


def find_levels(cells: Any) -> tuple[Hashable, ...]:
    """The distinct labels of a column, sorted where they can be."""
    levels = list({_key(label): plain(label) for label in pd.factorize(cells)[1]}.values())
    with suppress(TypeError):
        levels = sorted(levels, key=composed)
    return tuple(levels)


def level_codes(cells: Any, levels: Sequence[Hashable]) -> np.ndarray:
    """Each cell's position among ``levels``, or MISSING, or UNKNOWN."""
    codes, found = pd.factorize(cells)
    position = {_key(level): i for i, level in enumerate(levels)}
    return np.array([*(position.get(_key(label), UNKNOWN) for label in found), MISSING])[codes]


def _key(label: Any) -> Hashable:
    return composed(plain(label))
