"""Rows as the Pyro programs see them: flat tensors on the model's scale, with their holes."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import torch
from torch import Tensor

if TYPE_CHECKING:
    from vpcca.model.likelihoods import Likelihood

CELLS_PER_CHUNK = 2**22


class Observed(NamedTuple):
    """One view of some rows.

    ``values`` is (rows, features) with 0 in the holes, since a NaN under a mask still poisons
    gradients. ``mask`` is true where a cell was observed, or None when all were.
    """

    values: Tensor
    mask: Tensor | None = None

    @property
    def present(self) -> Tensor:
        """Which rows have at least one cell, (rows,)."""
        if self.mask is None:
            return self.values.new_ones(len(self.values), dtype=torch.bool)
        return self.mask.any(-1)

    def masked(self, cells: Tensor) -> Tensor:
        """``cells`` (..., rows, features) with 0 in this view's holes."""
        return cells if self.mask is None else cells * self.mask

    def column_means(self) -> Tensor:
        """The mean of each column's observed cells, and 0 for a column with none."""
        if self.mask is None:
            return self.values.mean(0)
        return self.values.sum(0) / self.mask.sum(0).clamp(min=1)


@dataclass(frozen=True)
class Batch:
    """The views that were given for some rows, and the rows' (rows, n_covariates) covariates."""

    views: dict[str, Observed]
    covariates: Tensor

    def __len__(self) -> int:
        return len(self.covariates)

    def __getitem__(self, rows: slice | Tensor) -> Batch:
        return self._map(lambda tensor: tensor[rows])

    def to(self, device: torch.device | str) -> Batch:
        return self._map(lambda tensor: tensor.to(device))

    def present(self, view: str) -> Tensor | bool:
        """Which rows have any cell of ``view``, as one bool where no mask needs to be read."""
        observed = self.views.get(view)
        return observed is not None and (observed.mask is None or observed.present)

    @property
    def has_cells(self) -> Tensor:
        """Which rows have any cell at all."""
        none = self.covariates.new_zeros(len(self), dtype=torch.bool)
        return torch.stack([none, *(view.present for view in self.views.values())]).any(0)

    def without(self, view: str) -> Batch:
        views = {name: observed for name, observed in self.views.items() if name != view}
        return Batch(views, self.covariates)

    def _map(self, change: Callable[[Tensor], Tensor]) -> Batch:
        views = {
            name: Observed(change(values), None if mask is None else change(mask))
            for name, (values, mask) in self.views.items()
        }
        return Batch(views, change(self.covariates))


class Layout(NamedTuple):
    """What a model needs to know of a view.

    ``shape`` is that of one modelled row: (features,), (height, width) or
    (channels, height, width).
    """

    shape: tuple[int, ...]
    likelihood: Likelihood

    @property
    def n_features(self) -> int:
        return torch.Size(self.shape).numel()

    @property
    def n_outputs(self) -> int:
        return self.likelihood.n_outputs(self.n_features)

    @property
    def is_image(self) -> bool:
        return len(self.shape) > 1

    @property
    def input_shape(self) -> tuple[int, ...]:
        """Of a row as a network gets it: the view's own, unless its likelihood widens it."""
        return self.shape if self.n_outputs == self.n_features else (self.n_outputs,)

    @property
    def is_picture(self) -> bool:
        """Whether networks get it as an image."""
        return len(self.input_shape) > 1


def total_outputs(layouts: Mapping[str, Layout]) -> int:
    """How many numbers all views' predictors have for one row."""
    return sum(layout.n_outputs for layout in layouts.values())


def rows_per_chunk(width: int) -> int:
    """How many rows to work on at once, if each needs ``width`` numbers."""
    return max(CELLS_PER_CHUNK // width, 1)


class Reader(Protocol):
    """Turns the user's views into a `Batch`, so that a model can be called on them directly."""

    @property
    def layouts(self) -> dict[str, Layout]: ...

    @property
    def n_covariates(self) -> int: ...

    def __call__(self, views: Any, covariates: Any = None) -> Batch: ...
