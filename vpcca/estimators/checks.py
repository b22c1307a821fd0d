"""Checks of the settings and arguments that users pass."""

from __future__ import annotations

import math
from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any

MAX_DRAW_BYTES = 8 * 2**30
MAX_LEVEL = 0.9999


def check_count(name: str, value: Any, minimum: int = 1, optional: bool = False) -> None:
    if optional and value is None:
        return
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise ValueError(f"{name} must be a whole number of at least {minimum}, not {value!r}.")


def check_positive(name: str, value: Any, optional: bool = False, or_zero: bool = False) -> None:
    if (optional and value is None) or (or_zero and value == 0):
        return
    if not isinstance(value, Real) or not 0 < float(value) < math.inf:
        kind = "zero or a positive number" if or_zero else "a positive number"
        raise ValueError(f"{name} must be {kind}, not {value!r}.")


def check_by_name(settings: Mapping[str, Any]) -> None:
    """The settings that hold an object for each site or view must be dicts of instances."""
    for name in ("priors", "likelihoods", "encoders", "decoders"):
        given, key = settings.get(name), "site" if name == "priors" else "view"
        if given is not None and not isinstance(given, Mapping):
            raise TypeError(f"{name} must be a dict by {key}, not a {type(given).__name__}.")
        for place, value in (given or {}).items():
            if isinstance(value, type):
                raise TypeError(
                    f"{name}[{place!r}] is the class {value.__name__}. "
                    f"Pass an instance: {value.__name__}(...)."
                )


def check_level(level: Any) -> None:
    if not isinstance(level, Real) or not 0 < float(level) <= MAX_LEVEL:
        raise ValueError(f"level must be above 0 and at most {MAX_LEVEL}, not {level!r}.")


def check_draws_fit(n_draws: int, n_rows: int, bytes_a_row: int) -> None:
    check_count("n_draws", n_draws)
    _check_size(
        f"{n_draws:,} draws of {n_rows:,} rows",
        n_draws * n_rows * bytes_a_row,
        "Ask for fewer draws, pass the rows in parts, or use transform, predict or "
        "predict_interval, which keep no draws.",
    )


def check_cells_fit(n_rows: int, width: int) -> None:
    _check_size(
        f"A result of {n_rows:,} × {width:,} cells",
        8 * n_rows * width,
        "Pass the rows in parts, such as Views(views)[:10_000].",
    )


def _check_size(request: str, n_bytes: int, way_round: str) -> None:
    if n_bytes > MAX_DRAW_BYTES:
        raise ValueError(
            f"{request} would take {n_bytes / 2**30:,.1f} GiB, and the limit is "
            f"{MAX_DRAW_BYTES // 2**30} GiB. {way_round}"
        )
