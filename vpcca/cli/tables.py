"""A text file or a worksheet as a table of numbers and labels."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import compress, islice

import numpy as np
import pandas as pd

from vpcca.cli.layout import find_header, find_labels
from vpcca.cli.names import describes_features
from vpcca.cli.numbers import CellParser, find_decimal
from vpcca.cli.records import Record, Records, read_records
from vpcca.cli.source import Source

TOP_ROWS = 100  # from which the layout is read; every later row is checked against it


def read_table(source: Source, text_allowed: bool) -> pd.DataFrame:
    """The file as it lies, under its column names and row labels. Dropping is left to the caller.

    Text in a cell is an error unless ``text_allowed``, or its row or column is to be dropped.
    """
    records = read_records(source)
    top = list(islice(records, TOP_ROWS))
    header_line, names = find_header(top, source) if top else (0, [])
    top = list(islice(_body(records, header_line, len(names), source), TOP_ROWS))
    if not top:
        raise ValueError("it has no rows of data.")
    label, skipped = find_labels(names, lambda i: [row.cells[i].strip() for row in top], source)
    is_data = [i != label and i not in skipped for i in range(len(names))]
    columns = list(compress(range(len(names)), is_data))

    def data_cells() -> Iterator[Record]:
        for line, cells in _body(records, header_line, len(names), source):
            yield Record(line, list(compress(cells, is_data)))

    parser = CellParser(
        find_decimal(data_cells(), source, records.point_is_decimal), source.missing
    )
    headings = [names[i] for i in columns]
    dropped = [i for i in columns if source.drops(names[i]) or source.annotates(names[i])]
    labels, rows = [], []
    for line, cells in _body(records, header_line, len(names), source):
        labels.append("" if label is None else cells[label].strip())
        if label is not None and not labels[-1]:
            raise ValueError(f"line {line} has no row label.")
        cells = cells.copy()
        for i in columns if source.drops(labels[-1]) else dropped:
            cells[i] = ""
        rows.append(parser.row(list(compress(cells, is_data))))
        if rows[-1].dtype == object and not text_allowed:
            raise ValueError(_text_in(rows[-1], line, headings, labels[-1], source))
    index = None if label is None else pd.Index(labels, name=names[label] or None)
    return _without_margins(pd.DataFrame(np.vstack(rows), index, headings, copy=False))


def _body(records: Records, header_line: int, width: int, source: Source) -> Iterator[Record]:
    """The rows under the header, each with exactly ``width`` cells."""
    for line, cells in records:
        if line <= header_line:
            continue
        if len(cells) != width:
            if cells[0].startswith("#"):
                continue
            if len(cells) < width or any(map(str.strip, cells[width:])):
                raise ValueError(
                    f"line {line} has {len(cells):,} cells where the table has {width:,}. Mend or "
                    f"delete that line, or give {source.option('separator', 'MARK')} or "
                    f"{source.option('header', 'LINE')} if the table was misjudged."
                )
        yield Record(line, cells)


def _text_in(row: np.ndarray, line: int, names: Sequence[str], label: str, source: Source) -> str:
    name, text = next(pair for pair in zip(names, row, strict=True) if isinstance(pair[1], str))
    where = f"line {line} ({label!r})" if label else f"line {line}"
    if source.features_in_rows is None and describes_features(name):
        return (
            f"its column {name!r} seems to describe features in rows. Give --features-in-rows "
            f"{source.name} if so, and else {source.option('drop', name)}."
        )
    return (
        f"{where}, column {name!r} holds {text!r}, which is not a number. Give "
        f"{source.option('missing', text)} if it means missing, {source.option('drop', name)} "
        "to leave the column out, or --likelihood VIEW:categorical for a view of labels."
    )


def _without_margins(table: pd.DataFrame) -> pd.DataFrame:
    """Spreadsheets write the empty columns around a table too."""
    unnamed = table.columns == ""
    if not unnamed.any():
        return table
    if table.loc[:, unnamed].notna().any(axis=None):
        raise ValueError("a column has values but no name. Name it or delete it.")
    return table.loc[:, ~unnamed]
