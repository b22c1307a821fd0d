"""Tables that read without error, but would not mean what their author did."""

from __future__ import annotations

import re
from collections.abc import Sequence
from itertools import combinations
from typing import Any

import pandas as pd

from vpcca.cli.layout import names_features
from vpcca.cli.source import Source
from vpcca.data import Schema, Views
from vpcca.data.containers import is_anndata
from vpcca.data.labels import is_counter, is_default, listing

SUMMARY_ROWS = ("total", "totals", "grand total", "sum", "mean", "average")


def check_table(table: Any, source: Source, fitted_columns: pd.Index | None) -> None:
    """Refuse a row of totals, and features in rows that were not declared."""
    if not isinstance(table, pd.DataFrame) or not len(table):
        return
    last = str(table.index[-1])
    if last.lower().rstrip(":") in SUMMARY_ROWS:
        raise ValueError(
            f"its last row, {last!r}, seems to sum up the others. Leave it out with "
            f"{source.option('drop', last)}, or rename it if it is data."
        )
    if source.features_in_rows is not None:
        return
    if fitted_columns is None:
        if names_features(table.index.name):
            raise ValueError(f"its rows are headed {table.index.name!r}. {_ask_layout(source)}")
    elif not _overlap(fitted_columns, table.columns) and _overlap(fitted_columns, table.index):
        raise ValueError(f"its rows are the fit's features. {_ask_layout(source)}")


def check_columns(views: Views, schema: Schema, sources: Sequence[Source]) -> None:
    """Columns that were dropped for the fit are easily forgotten in new files."""
    for source in sources:
        fitted, given = schema.views[source.name].columns, views.stored[source.name].columns
        if fitted is not None and given is not None and len(given) > len(fitted):
            extra = given.difference(fitted)
            raise ValueError(
                f"{source.path} has columns that the fit lacks: {listing(extra)}. Leave each out, "
                f"as in {source.option('drop', extra[0])}."
            )


def check_across_files(sources: Sequence[Source], tables: Sequence[Any]) -> None:
    """Refuse files whose rows would be paired wrongly, or not at all."""
    labelled: list[Any] = [
        (source, *((table.obs_names, table.var_names) if is_anndata(table) else table.axes))
        for source, table in zip(sources, tables, strict=True)
        if is_anndata(table) or isinstance(table, pd.DataFrame)
    ]
    for pair in combinations(labelled, 2):
        _check_layouts(*pair)
        (first, rows, _), (second, other_rows, _) = pair
        if is_default(rows) != is_default(other_rows):
            bare = first if is_default(rows) else second
            raise ValueError(
                f"{bare.path} has no row labels to match with those of the other files. Name its "
                f"column of labels with {bare.option('labels', 'COLUMN')}."
            )
        numbered = all(index.name is None and is_counter(index) for index in (rows, other_rows))
        if numbered and not rows.equals(other_rows):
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
    """Without what retyping, Excel and R change: case, leading zeros, punctuation, a prefixed X."""
    return re.sub(r"^x?0*(?=\d)", "", re.sub(r"\W", ".", str(label).lower()))
