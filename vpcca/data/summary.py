"""Column statistics in float64, from one pass over a view's blocks."""

from __future__ import annotations

from collections.abc import Iterable
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse


class Summary(NamedTuple):
    """Of each column's observed cells. ``scatter`` is the sum of squares about the mean."""

    n: np.ndarray
    mean: np.ndarray
    scatter: np.ndarray
    low: np.ndarray
    high: np.ndarray
    whole: bool

    @property
    def variance(self) -> np.ndarray:
        return self.scatter / np.maximum(self.n, 1)

    @property
    def varies(self) -> np.ndarray:
        """Which columns hold more than one value, rounding error aside."""
        rounding = 4 * np.spacing(np.abs(self.mean))
        return (self.high - self.low > rounding) & (self.scatter > 0)

    def pooled(self) -> tuple[float, float]:
        """The mean and variance of all cells together."""
        mean = np.average(self.mean, weights=self.n)
        return mean, np.average(self.variance + (self.mean - mean) ** 2, weights=self.n)

    def looks_binary(self) -> bool:
        low, high = self.low[self.varies], self.high[self.varies]
        return bool(self.whole and (low == 0).all() and (high == 1).all())

    def looks_like_counts(self) -> bool:
        """Whole, skewed to the right, as dispersed as Poisson counts, and with no ceiling.

        Years, ages, ratings and grey levels are whole numbers too, and each fails one of these.
        """
        if not self.whole or np.nanmin(self.low) < 0:
            return False
        mean, variance, low, high = (
            column[self.varies] for column in (self.mean, self.variance, self.low, self.high)
        )
        at_ceiling = np.count_nonzero(high == high.max())
        return bool(
            high.max() > 2
            and np.median((high - mean) / (mean - low)) > 1.3
            and np.median(variance / mean) > 0.8
            and at_ceiling <= max(2, len(high) // 4)
        )


def summarise(blocks: Iterable[Any], width: int) -> Summary:
    """The statistics of dense or CSR blocks of rows, with NaN as missing."""
    zeros, unknown = np.zeros(width), np.full(width, np.nan)
    parts = (_of_sparse(b) if sparse.issparse(b) else _of_dense(b) for b in blocks)
    return reduce(_merge, parts, Summary(zeros, zeros, zeros, unknown, unknown, True))


def _merge(a: Summary, b: Summary) -> Summary:
    """Chan's update, which keeps its digits when the mean dwarfs the spread."""
    n = a.n + b.n
    gap, share = b.mean - a.mean, b.n / np.maximum(n, 1)
    scatter = a.scatter + b.scatter + gap**2 * a.n * share
    low, high = np.fmin(a.low, b.low), np.fmax(a.high, b.high)
    return Summary(n, a.mean + gap * share, scatter, low, high, a.whole and b.whole)


def _of_dense(block: np.ndarray) -> Summary:
    low, high = (extreme.reduce(block).astype(np.float64) for extreme in (np.fmin, np.fmax))
    whole = _is_whole(block[0]) and _is_whole(block)
    holes = np.isnan(block)
    n = len(block) - (holes.sum(0, np.int32) if holes.any() else np.zeros(len(low), np.int32))
    # Heights above the lowest cell keep their digits, and fmax makes a hole's height 0.
    floor, heights = np.nan_to_num(low), block.astype(np.float64)
    heights -= floor
    if n.min() < len(block):
        np.fmax(heights, np.zeros(len(low)), out=heights)
    total = heights.sum(0)
    mean = total / np.maximum(n, 1)
    scatter = np.einsum("ij,ij->j", heights, heights) - total * mean
    return Summary(n, floor + mean, scatter, low, high, whole)


def _of_sparse(block: Any) -> Summary:
    n_rows, width = block.shape
    n_zeros = n_rows - np.bincount(block.indices, minlength=width)
    seen = ~np.isnan(block.data)
    columns, cells = block.indices[seen], block.data[seen].astype(np.float64)
    n = n_zeros + np.bincount(columns, minlength=width)
    mean = np.bincount(columns, cells, width) / np.maximum(n, 1)
    scatter = np.bincount(columns, (cells - mean[columns]) ** 2, width) + n_zeros * mean**2
    low = np.where(n_zeros > 0, 0.0, np.nan)
    high = low.copy()
    np.fmin.at(low, columns, cells)
    np.fmax.at(high, columns, cells)
    return Summary(n, mean, scatter, low, high, _is_whole(cells))


def _is_whole(cells: np.ndarray) -> bool:
    return cells.dtype.kind != "f" or not (np.floor(cells) < cells).any()
