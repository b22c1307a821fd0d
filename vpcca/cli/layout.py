"""Which line of a table is its header, and which column labels its rows."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import chain, pairwise

from vpcca.cli.names import names_features, names_labels
from vpcca.cli.numbers import MISSING, is_number
from vpcca.cli.records import Record
from vpcca.cli.source import Source
from vpcca.data.labels import is_counter


def find_header(top: Sequence[Record], source: Source) -> tuple[int, list[str]]:
    """The header's line and a name for each column, from a table's first rows. Line 0 is none."""
    length = Counter(len(record.cells) for record in reversed(top)).most_common(1)[0][0]
    body = [record.cells for record in top if len(record.cells) == length]
    if source.header == "none":
        return 0, [str(number) for number in range(1, length + 1)]
    if source.header is not None:
        header = next((record for record in top if str(record.line) == source.header), None)
        if header is None:
            raise ValueError(f"--header is 'none' or a line near the top, not {source.header!r}.")
    else:
        header = _first_full_row(top, body)
        _require_names(header, source)
    names = [cell.strip() for cell in header.cells]
    if len(names) == length - 1 and any(cells[-1].strip() for cells in body):
        names.insert(0, "")  # R's write.table leaves out the heading of the row names
    return header.line, names + [""] * (length - len(names))


def _first_full_row(top: Sequence[Record], body: list[list[str]]) -> Record:
    """Titles and notes above the header fill half of the columns at most, or spill over them."""
    used = [i for i, column in enumerate(zip(*body, strict=True)) if any(map(str.strip, column))]
    for record, following in pairwise(top):
        filled = [i for i, cell in enumerate(record.cells) if cell.strip()]
        spills = filled[-1] > used[-1] and len(record.cells) > len(following.cells)
        if spills or (_starts_header(following) and not _starts_header(record)):
            continue
        if len(record.cells) < min(used[-1] + 1, len(following.cells)):
            if len(filled) == used[-1] and _could_follow_short_header(record, following):
                return record
        elif 2 * len(filled) > len(used) or filled == used[1:]:
            return record
    return top[0]


def _starts_header(record: Record) -> bool:
    return names_labels(record.cells[0].strip())


def _could_follow_short_header(header: Record, row: Record) -> bool:
    """R's header is one name short, and so may a title be, but data comes straight after R's."""
    is_data = any(is_number(cell) or cell in MISSING for cell in row.cells[1:])
    return is_data and row.line == header.line + 1


def _require_names(header: Record, source: Source) -> None:
    """A header of numbers, such as wavelengths, cannot always be told from a first row of data."""
    first, *rest = (cell.strip() for cell in header.cells)
    names = [cell for cell in rest or [first] if cell not in MISSING]
    if not all(map(is_number, names)):
        return
    numbered = is_counter([first, *rest]) or (not is_number(first) and is_counter(rest))
    if (rest and names_labels(first)) or (numbered and len(rest) > 1):
        return
    if first or len(set(names)) < len(rest):
        raise ValueError(
            f"line {header.line} holds numbers where the column names should be. Give "
            f"{source.option('header', header.line)} if they are names, or "
            f"{source.option('header', 'none')} if the file has none."
        )


def find_labels(
    names: Sequence[str], column: Callable[[int], list[str]], source: Source
) -> tuple[int | None, set[int]]:
    """The column of row labels, and those to leave out with it. ``column`` gives first cells."""
    kept = [i for i, name in enumerate(names) if not source.drops(name)]
    kept = [i for i in kept if names[i] or any(column(i))]
    if not kept:
        raise ValueError("it has no columns left.")
    first = kept[0]
    # R and pandas write their row numbers even when another column identifies the rows.
    numbered = {first} if names[first] in ("", "Unnamed: 0") and _whole(column(first)) else set()
    if source.labels == "none":
        return None, numbered
    if source.labels is not None:
        if source.labels not in names:
            raise ValueError(f"it has no column {source.labels!r} to take the labels from.")
        return names.index(source.labels), numbered
    if len(kept) == 1:
        return None, set()
    if not numbered and (not names[first] or _is_key(names[first], column(first))):
        return first, set()
    doubtful = not numbered and _could_be_ids(column(first))
    others = [i for i in kept if i not in numbered]
    keys = chain(
        (i for i in others if _is_key(names[i], column(i))),
        (i for i in others if not doubtful and _is_unique_text(column(i))),
    )
    if (key := next(keys, None)) is not None:
        return key, numbered
    if numbered and len(others) > 1 and _could_be_ids(column(others[0])):
        raise ValueError(ask_labels(source, names[others[0]], names[first]))
    if numbered:
        return first, set()
    if doubtful:
        raise ValueError(
            f"its first column, {names[first]!r}, may hold row labels or data. Give "
            f"{source.option('labels', names[first])}, or {source.option('labels', 'none')} to "
            "match its rows by position."
        )
    return None, set()


def ask_labels(source: Source, heading: str, numbers: str | None) -> str:
    """``numbers`` is the heading of the file's row numbers, or None if it has none."""
    other = source.option("labels", "none" if numbers is None else numbers)
    return (
        f"its samples may be identified by the column {heading!r} or by their row numbers. Give "
        f"{source.option('labels', heading)}, or {other} if that column is data."
    )


def _is_key(name: str, cells: list[str]) -> bool:
    """A heading such as "sample" over text, or over numbers that seldom repeat."""
    if not names_labels(name):
        return False
    measured = names_features(name) and not _whole(cells)  # as a column "protein" may be
    return _text(cells) or (not measured and 2 * len(set(cells)) > len(cells))


def _is_unique_text(cells: list[str]) -> bool:
    # A few repeats are a mistake among labels, which a later message names.
    return _text(cells) and len(set(cells)) > 0.9 * len(cells) - 1


def _text(cells: list[str]) -> bool:
    return 2 * sum(cell not in MISSING and not is_number(cell) for cell in cells) > len(cells)


def _whole(cells: list[str]) -> bool:
    return all(re.fullmatch(r"\d+(?:e\+\d+)?", cell) for cell in cells)  # R writes 1e+05


def _could_be_ids(cells: list[str]) -> bool:
    return _whole(cells) and len(set(cells)) == len(cells)
