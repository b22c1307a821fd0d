"""A text file or a worksheet as numbered rows of text cells."""

from __future__ import annotations

import csv
import gzip
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import charset_normalizer
import clevercsv
import pandas as pd

from vpcca.cli.source import Source

ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
SEPARATORS = [",", ";", "\t", " ", "|"]
SEPARATOR_NAMES = {"tab": "\t", "\\t": "\t", "space": " ", "comma": ",", "semicolon": ";"}
SAMPLE_LINES, SAMPLE_CHARACTERS = 40, 200_000


class Record(NamedTuple):
    line: int
    cells: list[str]


@dataclass(frozen=True)
class TextRecords:
    """The rows of a text file that are not empty. They are split anew on each pass."""

    lines: list[bytes]
    separator: str

    @property
    def point_is_decimal(self) -> bool:
        """Whether 1.234 is certain to be near one: commas between cells go with decimal points."""
        return self.separator == ","

    def __iter__(self) -> Iterator[Record]:
        lines = map(bytes.decode, self.lines)
        if self.separator == " ":
            lines = map(str.strip, lines)
        reader = csv.reader(lines, delimiter=self.separator, skipinitialspace=True)
        for cells in reader:
            if any(map(str.strip, cells)):
                yield Record(reader.line_num, cells)


class SheetRecords(list[Record]):
    point_is_decimal = True


Records = TextRecords | SheetRecords


def read_records(source: Source) -> Records:
    return _read_sheet(source) if source.suffix in (".xlsx", ".xlsm") else _read_text(source)


def _read_text(source: Source) -> TextRecords:
    raw = source.path.read_bytes()
    if source.path.suffix.lower() == ".gz":
        raw = gzip.decompress(raw)
    encodings = [source.encoding] if source.encoding else ENCODINGS
    readings = charset_normalizer.from_bytes(raw, cp_isolation=encodings, threshold=10)
    # Bytes are hardly ever valid UTF-8 by chance, however odd its symbols look to the detector.
    text = max(readings, key=lambda reading: reading.encoding == "utf_8", default=None)
    if text is None or "\0" in str(text):
        raise ValueError(
            "it is not text in a known encoding. Save it as CSV or .xlsx, or give "
            f"{source.option('encoding', 'NAME')}."
        )
    lines = str(text).encode().splitlines(keepends=True)
    separator = SEPARATOR_NAMES.get(source.separator or "", source.separator)
    return TextRecords(lines, separator or _find_separator(lines, source))


def _find_separator(lines: list[bytes], source: Source) -> str:
    first = islice(filter(bytes.strip, lines), SAMPLE_LINES)
    sample = "\n".join(line.decode().rstrip("\r\n") for line in first)[:SAMPLE_CHARACTERS]
    if not sample:
        raise ValueError("it is empty.")
    dialect = clevercsv.Detector().detect(sample, delimiters=SEPARATORS)
    if dialect is None:
        raise ValueError(f"its separator is unclear. Give {source.option('separator', 'MARK')}.")
    return dialect.delimiter or ","


def _read_sheet(source: Source) -> SheetRecords:
    sheets = pd.read_excel(
        source.path, None, header=None, dtype=str, na_filter=False, engine="openpyxl"
    )
    sheets = {name: sheet for name, sheet in sheets.items() if sheet.size}
    if not sheets:
        raise ValueError("it is empty.")
    tables = [name for name, sheet in sheets.items() if min(sheet.shape) > 1] or list(sheets)
    name = source.sheet or (tables[0] if len(tables) == 1 else None)
    if name not in sheets:
        raise ValueError(
            f"its sheets are {', '.join(map(repr, sheets))}. "
            f"Choose one, as in {source.option('sheet', tables[0])}."
        )
    rows = enumerate(sheets[name].fillna("#N/A").to_numpy().tolist(), 1)
    return SheetRecords(Record(line, cells) for line, cells in rows if any(map(str.strip, cells)))
