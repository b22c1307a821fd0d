"""The training data, cut into groups of rows that have the same views and fit the cache.

The solvers see the data only through sums over these groups. So a group may be held in memory,
read again for every sum, or belong to another process.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from vpcca.inference.sparse.cells import Cells
from vpcca.model import ranks

MAX_PATTERNS = 64  # rows whose set of views is rarer than these are solved together, under a mask
GROUP_CELLS, MAX_GROUP_CELLS = 2**21, 2**24
MIN_GROUP_ROWS, GROUP_ROWS = 256, 1024  # each group also costs features × factors
MAX_GROUP_ROWS = 8192  # longer sums lose digits in single precision


class Block(NamedTuple):
    """One view of one group of rows. The shares of observed cells are None if it has no holes."""

    group: int
    view: int
    read: Callable[[], Cells]
    row_shares: np.ndarray | None  # (rows,)
    feature_shares: np.ndarray | None  # (features,)

    def held(self) -> Block:
        cells = self.read()
        return self._replace(read=lambda: cells)


@dataclass(frozen=True)
class Blocks:
    """The observed cells. A row that has no view is in no group, and an absent view in no block.

    The groups are this process's own. The totals are over every process's.
    """

    groups: list[list[Block]]
    rows: list[np.ndarray]  # by group: the row numbers
    known: list[np.ndarray]  # by group: (rows, 1 + covariates), a one and then the covariates
    counts: list[np.ndarray]  # by view: (features,) observed cells
    squares: list[np.ndarray]  # by view: (features,) their sum of squares
    present: np.ndarray  # (rows, views) for every row number
    is_held: bool
    device: torch.device  # of the cells

    @cached_property
    def n_rows(self) -> int:
        return int(self.present.any(1).sum())

    @property
    def n_known(self) -> int:
        return self.known[0].shape[1]

    @property
    def widths(self) -> np.ndarray:
        return np.array([len(counts) for counts in self.counts])

    @property
    def n_cells(self) -> float:
        return sum(float(counts.sum()) for counts in self.counts)

    @property
    def dtype(self) -> np.dtype:
        return self.known[0].dtype

    def of_view(self, view: int) -> list[Block]:
        return [block for group in self.groups for block in group if block.view == view]

    def split(self, stacked: np.ndarray) -> list[np.ndarray]:
        """Undo a `np.vstack` of the groups."""
        return np.split(stacked, np.cumsum([len(rows) for rows in self.rows])[:-1])

    def project(self, rows: list[np.ndarray], view: int) -> np.ndarray:
        """Xᵀ rows for one view, (features, K). ``rows`` is by group."""
        product = np.zeros((self.widths[view], rows[0].shape[1]), self.dtype)
        for block in self.of_view(view):
            product += block.read().T.times(rows[block.group])
        return ranks.total_array(product)

    def combine(self, features: list[np.ndarray]) -> list[np.ndarray]:
        """Σ_v X_v features_v by group, (rows, K). ``features`` is by view."""
        products = ([b.read().times(features[b.view]) for b in group] for group in self.groups)
        return [sum(rest, first) for first, *rest in products]

    def less(self, rows: list[np.ndarray], loadings: list[np.ndarray]) -> Blocks:
        """The residuals X − rows loadingsᵀ. ``counts`` and ``squares`` stay those of X."""

        def residuals(block: Block) -> Block:
            left, right = rows[block.group], loadings[block.view]
            lazy = block._replace(read=lambda: block.read().less(left, right))
            return lazy.held() if self.is_held else lazy

        return replace(self, groups=[list(map(residuals, group)) for group in self.groups])


def cut(
    read: Callable[[int, np.ndarray], Cells],
    present: np.ndarray,
    widths: list[int],
    covariates: np.ndarray,
    hold: bool,
    device: torch.device,
) -> Blocks:
    """Cut the data into blocks, in one pass over it.

    ``read(view, rows)`` gives new cells, ``present`` is (rows, views), and ``covariates`` is
    (rows, covariates) in the cells' floating type.
    """

    def placed(cells: Cells) -> Cells:
        return cells if device.type == "cpu" else cells.to(device)

    def first_read(group: int, view: int, rows: np.ndarray) -> Block:
        cells = read(view, rows)
        counts = np.float32(len(rows)) if cells.mask is None else cells.mask.sum(0)
        totals[view][0] += counts
        totals[view][1] += cells.T.squares()
        shares = (None, None) if cells.mask is None else (cells.mask.mean(1), counts / len(rows))
        if hold:
            return Block(group, view, lambda: placed(cells), *shares).held()
        return Block(group, view, lambda: placed(read(view, rows)), *shares)

    groups = _groups(present, _group_size(sum(widths)))
    totals = [np.zeros((2, width)) for width in widths]
    blocks = [
        [first_read(group, view, rows) for view in np.flatnonzero(present[rows].any(0)).tolist()]
        for group, rows in enumerate(groups)
    ]
    counts, squares = map(list, zip(*map(ranks.total_array, totals), strict=True))
    known = np.column_stack([np.ones(len(covariates), covariates.dtype), covariates])
    by_group = [known[rows] for rows in groups]
    return Blocks(blocks, groups, by_group, counts, squares, present, hold, device)


def _group_size(width: int) -> int:
    least = min(max(MAX_GROUP_CELLS // width, MIN_GROUP_ROWS), GROUP_ROWS)
    return min(max(GROUP_CELLS // width, least), MAX_GROUP_ROWS)


def _groups(present: np.ndarray, most_rows: int) -> list[np.ndarray]:
    rows = np.flatnonzero(present.any(1))
    if ranks.is_sharing():
        if len(rows) < ranks.count():
            raise ValueError(f"{len(rows)} rows cannot be shared among {ranks.count()} processes.")
        rows = ranks.own(torch.from_numpy(rows)).numpy()
    packed = np.ascontiguousarray(np.packbits(present[rows], axis=1))
    patterns = packed.view(f"V{packed.shape[1]}").ravel()
    _, pattern, sizes = np.unique(patterns, return_inverse=True, return_counts=True)
    rank = np.argsort(np.argsort(-sizes, kind="stable"))
    kind = np.minimum(rank[pattern], MAX_PATTERNS)
    alike = [rows[kind == number] for number in range(kind.max() + 1)]
    return [run for same in alike for run in np.array_split(same, math.ceil(len(same) / most_rows))]
