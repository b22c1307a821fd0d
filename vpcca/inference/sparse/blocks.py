"""The training data, cut so that rows which have the same views are solved together."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

MAX_GROUPS = 64  # rows whose set of views is rarer than these share one masked group


class Block(NamedTuple):
    """One view of one group of rows.

    ``values`` is (rows, features) with 0 in the holes. ``mask`` is 1 where a cell was observed,
    in the same floating type so that sums over it are matrix products, or None when all were.
    """

    group: int
    view: int
    values: np.ndarray
    mask: np.ndarray | None


class Blocks(NamedTuple):
    """The observed cells. A row that has no view is in no group, and an absent view in no block."""

    blocks: list[Block]
    rows: list[np.ndarray]  # by group: the row numbers
    known: list[np.ndarray]  # by group: (rows, 1 + covariates), a one and then the covariates
    counts: list[np.ndarray]  # by view: (features,) observed cells
    squares: list[np.ndarray]  # by view: (features,) their sum of squares

    @property
    def n_rows(self) -> int:
        return sum(map(len, self.rows))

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

    def of_group(self, group: int) -> list[Block]:
        return [block for block in self.blocks if block.group == group]

    def of_view(self, view: int) -> list[Block]:
        return [block for block in self.blocks if block.view == view]

    def split(self, stacked: np.ndarray) -> list[np.ndarray]:
        """Undo a `np.vstack` of the groups."""
        return np.split(stacked, np.cumsum([len(rows) for rows in self.rows])[:-1])

    def project(self, rows: list[np.ndarray], view: int) -> np.ndarray:
        """Xᵀ rows for one view, (features, K). ``rows`` is by group."""
        first, *rest = (block.values.T @ rows[block.group] for block in self.of_view(view))
        return sum(rest, first)

    def combine(self, features: list[np.ndarray], group: int) -> np.ndarray:
        """Σ_v X_v features_v for one group, (rows, K). ``features`` is by view."""
        first, *rest = (block.values @ features[block.view] for block in self.of_group(group))
        return sum(rest, first)

    def less(self, rows: list[np.ndarray], loadings: list[np.ndarray]) -> Blocks:
        """The residuals X − rows loadingsᵀ. ``counts`` and ``squares`` stay those of X."""
        blocks = []
        for block in self.blocks:
            cells = rows[block.group] @ loadings[block.view].T
            if block.mask is not None:
                cells *= block.mask
            blocks.append(block._replace(values=np.subtract(block.values, cells, out=cells)))
        return self._replace(blocks=blocks)


def cut(
    read: Callable[[int, np.ndarray], np.ndarray], present: np.ndarray, covariates: np.ndarray
) -> Blocks:
    """Cut the data into blocks.

    ``read(view, rows)`` gives a new array with NaN in the holes. ``present`` is (rows, views), and
    ``covariates`` is (rows, covariates) in the floating type of those arrays.
    """
    groups = _groups(present)
    blocks = []
    for group, rows in enumerate(groups):
        for view in np.flatnonzero(present[rows].any(0)).tolist():
            values, mask = read(view, rows), None
            if (holes := np.isnan(values)).any():
                mask = (~holes).astype(values.dtype)
                # Faster than assigning through a scattered boolean index.
                np.multiply(
                    np.fmax(values, np.finfo(values.dtype).min, out=values), mask, out=values
                )
            blocks.append(Block(group, view, values, mask))
    known = np.column_stack([np.ones(len(covariates), covariates.dtype), covariates])
    data = Blocks(blocks, groups, [known[rows] for rows in groups], [], [])
    for view in range(present.shape[1]):
        counts, squares = np.sum([_column_totals(block) for block in data.of_view(view)], axis=0)
        data.counts.append(counts)
        data.squares.append(squares)
    return data


def _groups(present: np.ndarray) -> list[np.ndarray]:
    rows = np.flatnonzero(present.any(1))
    packed = np.ascontiguousarray(np.packbits(present[rows], axis=1))
    patterns = packed.view(f"V{packed.shape[1]}").ravel()
    _, pattern, sizes = np.unique(patterns, return_inverse=True, return_counts=True)
    rank = np.argsort(np.argsort(-sizes, kind="stable"))
    group = np.minimum(rank[pattern], MAX_GROUPS)
    return [rows[group == number] for number in range(group.max() + 1)]


def _column_totals(block: Block) -> np.ndarray:
    """Each column's number of cells and sum of squares, (2, features)."""
    n_rows, width = block.values.shape
    counts = np.full(width, n_rows) if block.mask is None else block.mask.sum(0)
    return np.array([counts, np.einsum("nj,nj->j", block.values, block.values, dtype=float)])
