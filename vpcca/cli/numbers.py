"""Numbers as spreadsheets and R write them, with a decimal point or a decimal comma."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from contextlib import suppress
from itertools import repeat

import numpy as np

from vpcca.cli.records import Record
from vpcca.cli.source import Source

EXCEL_ERRORS = ("#N/A", "#DIV/0!", "#NUM!", "#VALUE!", "#REF!")
MISSING = ("", "NA", "N/A", "NaN", "NULL", "<NA>", *EXCEL_ERRORS)
WORDS = {"true": 1.0, "false": 0.0, "inf": math.inf, "-inf": -math.inf}
SPACERS = " '\u2019\u00a0\u202f"  # between thousands, in France and Switzerland


def _grammar(decimal: str, thousands: str) -> re.Pattern[str]:
    whole = rf"[1-9]\d{{0,2}}(?:[{thousands}{SPACERS}]\d{{3}})+|\d+"
    digits = rf"(?:{whole})(?:[{decimal}]\d*)?|[{decimal}]\d+"
    return re.compile(rf"[-+\u2212]?(?:{digits})(?:[eE][-+]?\d+)?", re.ASCII)


GRAMMARS = {".": _grammar(".", ","), ",": _grammar(",", ".")}


class CellParser:
    """Turns cells into floats, with NaN for missing. Any other text is left as it is."""

    def __init__(self, decimal: str, missing: Iterable[str] = ()) -> None:
        self.decimal, self.thousands = decimal, "," if decimal == "." else "."
        self.as_nan = dict.fromkeys([*MISSING, *missing], "nan")
        self.words = WORDS | dict.fromkeys(map(str.lower, self.as_nan), math.nan)
        self.to_python = str.maketrans(
            {decimal: ".", "\u2212": "-"} | dict.fromkeys(self.thousands + SPACERS)
        )

    def cell(self, text: str) -> float | str:
        text = text.strip()
        if text.lower() in self.words:
            return self.words[text.lower()]
        if GRAMMARS[self.decimal].fullmatch(text):
            return float(text.translate(self.to_python))
        return text

    def row(self, cells: list[str]) -> np.ndarray:
        """Floats if every cell is a number or missing, else objects."""
        joined = "".join(cells)
        # `float` is several times as fast as `cell`, but would read 1_1 as 11.
        if self.thousands not in joined and "_" not in joined:
            with suppress(ValueError):
                texts = map(self.as_nan.get, cells, cells)
                if self.decimal != ".":
                    texts = map(str.replace, texts, repeat(self.decimal), repeat("."))
                return np.fromiter(map(float, texts), float, len(cells))
        values = [self.cell(text) for text in cells]
        return np.array(values, object if str in set(map(type, values)) else float)


def is_number(text: str) -> bool:
    """Whether the text is a number under either decimal mark."""
    return any(grammar.fullmatch(text.strip()) for grammar in GRAMMARS.values())


def find_decimal(records: Iterable[Record], source: Source, point_is_decimal: bool) -> str:
    """The decimal mark, from the first number that only one of the two marks can explain."""
    if source.decimal is not None:
        if source.decimal not in GRAMMARS:
            raise ValueError(f"--decimal is '.' or ',', not {source.decimal!r}.")
        return source.decimal
    doubt = None
    for line, cells in records:
        joined = "".join(cells)
        if "." not in joined and "," not in joined:
            continue
        for text in map(str.strip, cells):
            marks = [mark for mark, grammar in GRAMMARS.items() if grammar.fullmatch(text)]
            if len(marks) == 1:
                return marks[0]
            if marks and ("," in text or ("." in text and not point_is_decimal)):
                doubt = doubt or (line, text)
    if doubt is None:
        return "."
    line, text = doubt
    raise ValueError(
        f"the mark in {text!r} on line {line} may be decimal or may separate thousands. Give the "
        f"decimal mark: {source.option('decimal', '.')} or {source.option('decimal', ',')}."
    )
