"""Known covariates as a centred design matrix."""

from __future__ import annotations

import warnings
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from vpcca.data.labels import (
    MAX_LEVELS,
    UNKNOWN,
    find_levels,
    is_default,
    level_codes,
    listing,
    match_columns,
    plain,
)

MAX_CODES = 12
MIN_ROWS_A_CODE = 10
AT_MEAN = "Those rows get its mean effect in training."
ON_LINE = "Its slope gives their effect. If the numbers are codes, fit it as a category."


@dataclass(frozen=True)
class Covariate:
    """One column of covariates, as a standardised slope and centred indicators.

    Numbers get the slope. Labels get an indicator for each level but the first. A few whole
    numbers may be doses or batch codes, so they get the slope and an indicator for each level
    between the ends: every level seen then has its own effect, and a new one lies on the line.
    """

    name: Hashable
    numeric: bool
    mean: float = 0.0
    scale: float = 0.0
    levels: tuple[Hashable, ...] = ()
    shares: tuple[float, ...] = ()

    @classmethod
    def learn(cls, name: Hashable, cells: pd.Series) -> Covariate:
        cells = cells.dropna().infer_objects()
        if cells.empty:
            raise ValueError(f"Covariate {name!r} is missing in every row. Leave it out.")
        if cells.dtype.kind in "biuf":
            values = _numbers(name, cells)
            levels = _codes_among(values)
            scale = float(values.std()) if np.ptp(values) else 0.0
            return cls(name, True, float(values.mean()), scale, levels, _shares(values, levels))
        levels = find_levels(cells)
        is_number = pd.to_numeric(pd.Series(levels, dtype=object), errors="coerce").notna()
        if cells.dtype != "category" and MAX_CODES < is_number.sum() < len(levels):
            _numbers(name, cells)  # a stray word must not turn every age into a group of its own
        if len(levels) > min(MAX_LEVELS, max(len(cells) // 2, 2)):
            raise ValueError(
                f"Covariate {name!r} has {len(levels):,} different labels in {len(cells):,} rows "
                f"({listing(levels, most=3)}). Drop it if it is an identifier, or convert it if "
                "it holds numbers."
            )
        return cls(name, False, levels=levels, shares=_shares(cells, levels))

    @property
    def terms(self) -> list[str]:
        """The names of this covariate's columns in the design matrix."""
        name = self.name if isinstance(self.name, str) else f"covariate {self.name}"
        slope = [name] if self.scale else []
        return slope + [f"{name}={level}" for level in self.levels[self._indicated]]

    @property
    def _indicated(self) -> slice:
        return slice(1, -1 if self.numeric else None)

    def design(self, cells: pd.Series) -> np.ndarray:
        """The (rows, terms) columns of these cells. A missing one gives 0, the training mean."""
        design, seen = np.zeros((len(cells), len(self.terms)), np.float32), cells.notna().to_numpy()
        if not seen.all():
            self._warn(f"is missing for the rows {listing(cells.index[~seen])}. {AT_MEAN}")
        design[seen] = self._terms_of(cells[seen])
        return design

    def _terms_of(self, cells: pd.Series) -> np.ndarray:
        values = _numbers(self.name, cells) if self.numeric else cells
        codes = level_codes(values, self.levels) if self.levels else np.zeros(len(cells))
        indicators = (codes[:, None] == np.arange(len(self.levels))) - np.array(self.shares, "f")
        if (new := codes == UNKNOWN).any():
            self._warn(
                f"holds {listing(cells[new].unique())}, which the fit never saw. It knows "
                f"{listing(self.levels, most=20)}. {ON_LINE if self.numeric else AT_MEAN}"
            )
            if not self.numeric:
                indicators[new] = 0
        slope = [(values - self.mean) / self.scale] if self.scale else []
        return np.column_stack([*slope, indicators[:, self._indicated]])

    def _warn(self, fault: str) -> None:
        warnings.warn(f"Covariate {self.name!r} {fault}", stacklevel=2)


def learn_covariates(table: pd.DataFrame | None) -> tuple[Covariate, ...]:
    if table is None:
        return ()
    return tuple(Covariate.learn(plain(name), cells) for name, cells in table.items())


def design_matrix(
    covariates: Sequence[Covariate], table: pd.DataFrame | None, n_rows: int
) -> np.ndarray:
    """The (rows, n_covariates) design, which is 0 at the training mean."""
    names = [covariate.name for covariate in covariates]
    if table is None or not table.shape[1]:
        if covariates:
            raise ValueError(f"The fit has the covariates {listing(names)}: give them here too.")
        return np.zeros((n_rows, 0), np.float32)
    if not covariates:
        raise ValueError("Covariates were given, but the fit has none. Fit with them first.")
    unnamed = is_default(table.columns) or names == list(range(len(names)))
    if not unnamed:
        order = match_columns(names, table.columns, "The covariate table")
        table = table.set_axis(range(table.shape[1]), axis=1).reindex(columns=order)
    elif table.shape[1] != len(names):
        raise ValueError(f"The fit has {len(names)} covariates, but {table.shape[1]} were given.")
    return np.hstack([c.design(table.iloc[:, i]) for i, c in enumerate(covariates)])


def _numbers(name: Hashable, cells: pd.Series) -> np.ndarray:
    values = pd.to_numeric(cells, errors="coerce").to_numpy(np.float64, na_value=np.nan)
    if (faulty := ~np.isfinite(values)).any():
        value = plain(cells.iloc[faulty.argmax()])
        raise ValueError(f"Covariate {name!r} holds {value!r}, which is not a finite number.")
    return values


def _codes_among(values: np.ndarray) -> tuple[Hashable, ...]:
    """The distinct values if they could be codes of groups, else none."""
    distinct = np.unique(values)
    few = len(distinct) <= min(MAX_CODES, len(values) // MIN_ROWS_A_CODE)
    return tuple(map(int, distinct)) if few and (distinct % 1 == 0).all() else ()


def _shares(cells: pd.Series | np.ndarray, levels: tuple[Hashable, ...]) -> tuple[float, ...]:
    if not levels:
        return ()
    return tuple((np.bincount(level_codes(cells, levels)) / len(cells)).tolist())
