"""A piece of a view, and the few products that the closed form and MAP take with it.

Nothing else in those solvers is as large as the data. So this is the one place that knows whether
cells are dense or sparse, and on which device. Small matrices go in and come out as NumPy arrays.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch


class Dense(NamedTuple):
    """An array or tensor (n, m), with 0 in the holes.

    ``mask`` is 1 where a cell was observed, in the same floating type so that sums over it are
    matrix products, or None when all were.
    """

    values: Any
    mask: Any = None

    @classmethod
    def of(cls, values: np.ndarray) -> Dense:
        """From an array with NaN in the holes, which is overwritten."""
        holes = np.isnan(values)
        if not holes.any():
            return cls(values)
        # NumPy's `nan_to_num` is slow, and torch's threads would fight those of NumPy's products.
        mask = (~holes).astype(values.dtype)
        np.fmax(values, np.finfo(values.dtype).min, out=values)
        return cls(np.multiply(values, mask, out=values), mask)

    @property
    def T(self) -> Dense:
        return Dense(self.values.T, None if self.mask is None else self.mask.T)

    def to(self, device: torch.device) -> Dense:
        return Dense(*(None if x is None else torch.from_numpy(x).to(device) for x in self))

    def times(self, matrix: np.ndarray) -> np.ndarray:
        return _as_array(self.values @ self._beside(matrix))

    def mask_times(self, matrix: np.ndarray) -> np.ndarray:
        return _as_array(self.mask @ self._beside(matrix))

    def fitted(self, left: np.ndarray, right: np.ndarray) -> Dense:
        """left rightᵀ, with the same holes."""
        like = self._library.empty_like(self.values)
        cells = self._library.matmul(self._beside(left), self._beside(right).T, out=like)
        if self.mask is not None:
            cells *= self.mask
        return Dense(cells, self.mask)

    def less(self, left: np.ndarray, right: np.ndarray) -> Dense:
        """The residuals from left rightᵀ."""
        cells = self.fitted(left, right).values
        return Dense(self._library.subtract(self.values, cells, out=cells), self.mask)

    def squares(self) -> np.ndarray:
        """Each row's sum of squares."""
        return _as_array(self._library.einsum("nj,nj->n", self.values, self.values))

    @property
    def _library(self) -> Any:
        return np if isinstance(self.values, np.ndarray) else torch

    def _beside(self, matrix: np.ndarray) -> Any:
        return matrix if self._library is np else self.values.new_tensor(matrix)


class Shifted(NamedTuple):
    """values − left rightᵀ, so that centring leaves SciPy sparse ``values`` sparse. No holes."""

    values: Any
    left: np.ndarray
    right: np.ndarray
    mask: None = None

    @property
    def T(self) -> Shifted:
        return Shifted(self.values.T, self.right, self.left)

    def to(self, device: torch.device) -> Shifted:
        """Sparse products are too light to be worth a device."""
        return self

    def times(self, matrix: np.ndarray) -> np.ndarray:
        product = self.values @ matrix
        product -= np.dot(self.left, self.right.T @ matrix)
        return product

    def less(self, left: np.ndarray, right: np.ndarray) -> Shifted:
        return Shifted(self.values, np.hstack([self.left, left]), np.hstack([self.right, right]))

    def squares(self) -> np.ndarray:
        values = self.values.astype(float)
        left, right = self.left.astype(float), self.right.astype(float)
        cross = left @ (right.T @ right) - 2 * (values @ right)
        return values.power(2).sum(axis=1) + np.vecdot(left, cross)


Cells = Dense | Shifted


def _as_array(values: Any) -> np.ndarray:
    return values if isinstance(values, np.ndarray) else values.cpu().numpy()
