"""Tables that read without error, but would not mean what their author did."""

from __future__ import annotations

import re
from collections.abc import Sequence
from itertools import combinations, permutations
from typing import Any

import numpy as np
import pandas as pd

from vpcca.cli.layout import ask_labels
from vpcca.cli.names import look_like_features, look_like_samples, names_features, names_samples
from vpcca.cli.source import Source
from vpcca.data import Schema, Views
from vpcca.data.containers import is_anndata
from vpcca.data.labels import composed, is_counter, is_default, listing

TOTALS = {"total", "totals", "grand total", "subtotal", "sum", "mean", "average", "median"}
STATISTICS = {"sd", "std", "stdev", "se", "sem", "min", "max", "n", "count"}  # or else initials
UNASSIGNED = (  # the reads that HTSeq and STAR count beside the genes
    *("__no_feature", "__ambiguous", "__too_low_aqual", "__not_aligned", "__alignment_not_unique"),
    *("n_unmapped", "n_multimapping", "n_nofeature", "n_ambiguous"),
)
FEWEST_SUMMED = 4  # with fewer rows, one may be the sum of the others by chance


def axes_of(data: Any) -> Sequence[pd.Index]:
    return (data.obs_names, data.var_names) if is_anndata(data) else data.axes


def check_table(table: Any, source: Source, fitted_columns: pd.Index | None) -> None:
    """Refuse features in rows that were not declared, and totals."""
    if not isinstance(table, pd.DataFrame) or not len(table):
        return
    if source.features_in_rows is None:
        if fitted_columns is None:
            if names_features(table.index.name):
                raise ValueError(f"its rows are headed {table.index.name!r}. {_ask_layout(source)}")
        elif not _overlap(fitted_columns, table.columns) and _overlap(fitted_columns, table.index):
            raise ValueError(f"its rows are the fit's features. {_ask_layout(source)}")
    _check_totals(table, source, "row")
    if source.features_in_rows:
        _check_totals(table.T, source, "column")


def check_names(table: Any, source: Source) -> None:
    """Refuse features in rows that only the look of the names gives away."""
    if not isinstance(table, pd.DataFrame) or source.features_in_rows is not None:
        return
    rows, columns = table.axes
    if names_samples(rows.name):
        return
    if look_like_features(rows) and not look_like_features(columns):
        sign = f"its rows ({listing(rows, 3)}) are named like features"
    elif look_like_samples(columns) and not look_like_samples(rows):
        sign = f"its columns ({listing(columns, 3)}) are named like samples"
    else:
        return
    raise ValueError(f"{source.path}: {sign}. {_ask_layout(source)}")


def _check_totals(table: pd.DataFrame, source: Source, kind: str) -> None:
    """Totals are known by their names or, in any language, by their values."""
    words = table.index.astype(str).str.lower().str.rstrip(":")
    found = words.isin([*TOTALS, *UNASSIGNED])
    if found.any():
        found |= words.isin(STATISTICS)
    elif _ends_in_sums(table):
        if is_default(table.index):
            raise ValueError(f"its last {kind} is the sum of the others. Delete it.")
        found[-1] = True
    else:
        return
    options = " ".join(source.option("drop", label) for label in table.index[found])
    raise ValueError(
        f"it has a {kind} that seems to sum up the others: {listing(table.index[found])}. Give "
        f"{options}, or rename what is data."
    )


def _ends_in_sums(table: pd.DataFrame) -> bool:
    numbers = table.select_dtypes("number")
    if len(numbers) <= FEWEST_SUMMED:
        return False
    cells = numbers.to_numpy(float, na_value=np.nan)
    above, last = cells[:-1], cells[-1]
    largest = np.fmax.reduce(np.abs(above))
    # A spreadsheet saves its cells rounded, so they add up only roughly.
    differs = np.abs(np.nansum(above, 0) - last) > 0.05 * largest
    return bool((np.abs(last) > largest).any() and not differs.any())


def check_columns(views: Views, schema: Schema, sources: Sequence[Source]) -> None:
    """Columns that were dropped for the fit are easily forgotten in new files."""
    for source in sources:
        fitted, given = schema.views[source.name].columns, views.stored[source.name].columns
        if fitted is not None and given is not None and len(given) > len(fitted):
            extra = composed(given).difference(composed(fitted))
            raise ValueError(
                f"{source.path} has columns that the fit lacks: {listing(extra)}. Leave each out, "
                f"as in {source.option('drop', extra[0])}."
            )


def check_across_files(sources: Sequence[Source], tables: Sequence[Any]) -> None:
    """Refuse files whose rows would be paired wrongly, or not at all."""
    labelled: list[Any] = [
        (source, *map(composed, axes_of(data)))
        for source, data in zip(sources, tables, strict=True)
        if is_anndata(data) or isinstance(data, pd.DataFrame)
    ]
    numbered = [pair for pair in zip(sources, tables, strict=True) if _is_only_numbered(*pair)]
    for (source, table), (_, other) in permutations(numbered, 2):
        if source.labels is None and (heading := _shared_ids(table, other)) is not None:
            numbers = None if is_default(table.index) else ""
            raise ValueError(f"{source.path}: {ask_labels(source, heading, numbers)}")
    for pair in combinations(labelled, 2):
        _check_layouts(*pair)
        (first, rows, _), (second, other_rows, _) = pair
        if is_default(rows) != is_default(other_rows):
            bare = first if is_default(rows) else second
            raise ValueError(
                f"{bare.path} has no row labels to match with those of the other files. Name its "
                f"column of labels with {bare.option('labels', 'COLUMN')}."
            )
        counted = all(index.name is None and is_counter(index) for index in (rows, other_rows))
        if counted and not rows.equals(other_rows):
            raise ValueError(
                f"{first.path} numbers its rows {rows[0]} to {rows[-1]} and {second.path} "
                f"{other_rows[0]} to {other_rows[-1]}, so they cannot be paired. Add a column of "
                "sample labels to each."
            )
        if twins := _near_twins(rows, other_rows):
            raise ValueError(
                f"{first.path} has the sample {twins[0]!r} and {second.path} has {twins[1]!r}. "
                "Spell them alike if they are the same, and more differently if not."
            )


def _is_only_numbered(source: Source, table: Any) -> bool:
    if not isinstance(table, pd.DataFrame) or source.features_in_rows:
        return False
    return table.index.name is None and all(str(label).isdecimal() for label in table.index)


def _shared_ids(table: pd.DataFrame, other: pd.DataFrame) -> str | None:
    """A column that holds much the same distinct numbers in both, as identifiers would."""
    if not (table.columns.is_unique and other.columns.is_unique):
        return None
    for heading in table.columns.intersection(other.columns):
        shared = set(table[heading].dropna()) & set(other[heading].dropna())
        if len(shared) > max(0.8 * min(len(table), len(other)), 1):
            return heading
    return None


def _check_layouts(*pair: tuple[Source, pd.Index, pd.Index]) -> None:
    """Samples are what two views share, so shared names in the columns give features in rows."""
    for (source, rows, columns), (other, other_rows, other_columns) in (pair, pair[::-1]):
        if source.features_in_rows is not None or _overlap(rows, other_rows) > 0.5:
            continue
        if _overlap(columns, other_rows) > 0.5:
            raise ValueError(
                f"The columns of {source.path} are the rows of {other.path}. Give "
                f"--features-in-rows {source.name} (or {other.name}, if that one has them there)."
            )
        if other.features_in_rows is None and _overlap(columns, other_columns) > 0.5:
            raise ValueError(
                f"{source.path} and {other.path} share their columns more than their rows. "
                + _ask_layout(source, other)
            )


def _ask_layout(*sources: Source) -> str:
    features, samples = (
        " ".join(f"--{kind}-in-rows {source.name}" for source in sources)
        for kind in ("features", "samples")
    )
    return f"If the samples are the columns, give {features}; if not, {samples}."


def _overlap(labels: pd.Index, others: pd.Index) -> float:
    """The share of the smaller set that is also in the larger, however it is spelled."""
    if len(labels) and labels.equals(others):
        return 1.0
    first, second = set(map(_loosely, labels)), set(map(_loosely, others))
    return len(first & second) / max(min(len(first), len(second)), 1)


def _near_twins(labels: pd.Index, others: pd.Index) -> tuple[str, str] | None:
    """Two labels that match nothing as they stand, and each other loosely."""
    unmatched = {_loosely(label): label for label in labels.difference(others)}
    for other in others.difference(labels):
        if _loosely(other) in unmatched:
            return unmatched[_loosely(other)], other
    return None


def _loosely(label: object) -> str:
    """Without what retyping, Excel and R change: case, a number's format, punctuation, an X."""
    text = str(label).lower()
    if re.fullmatch(r"\d+(?:(?:,\d{3})+|\.0+|(?:\.\d+)?e\+\d+)", text):
        text = f"{float(text.replace(',', '')):.0f}"
    return re.sub(r"^x?0*(?=\d)", "", re.sub(r"\W", ".", text))
