"""What a fit remembers of one view, and the way between the user's units and the model's."""

from __future__ import annotations

import warnings
from collections.abc import Hashable
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd
import torch

from vpcca.data.cells import checked_numbers, locate
from vpcca.data.labels import MAX_LEVELS, find_levels, match_columns
from vpcca.data.stored import StoredView, dense
from vpcca.data.summary import Summary, summarise
from vpcca.model.batch import Layout
from vpcca.model.likelihoods import Categorical, Likelihood, Normal

Levels = tuple[tuple[Hashable, ...], ...]


@dataclass(frozen=True, eq=False)
class ViewSchema:
    """The names, likelihood and scaling of one view.

    Attributes
    ----------
    shape
        Of one row as the user gave it. A Series or a vector has the shape ``()``.
    modelled
        Which flat columns the model sees. A table's constant and empty columns are kept from it,
        and an image keeps its whole grid.
    center, scale
        By modelled column: the model sees ``(x - center) / scale``.
    constants
        The value of each column that is not modelled, and NaN for one that was empty.
    levels
        The labels of each flat column under the categorical likelihood, which sees their codes.
    """

    name: str
    shape: tuple[int, ...]
    columns: pd.Index | None
    likelihood: Likelihood
    modelled: np.ndarray
    center: np.ndarray
    scale: np.ndarray
    constants: np.ndarray
    levels: Levels | None = None

    def __post_init__(self) -> None:
        if self.levels is not None and isinstance(self.likelihood, Categorical):
            sizes = tuple(max(len(labels), 1) for labels in compress(self.levels, self.modelled))
            object.__setattr__(self, "likelihood", replace(self.likelihood, sizes=sizes))

    @classmethod
    def learn(cls, view: StoredView, likelihood: Likelihood | None, scale: str) -> ViewSchema:
        """Read the view once. Without a likelihood it is Normal, whatever the values look like."""
        if isinstance(likelihood, Categorical):
            return cls._learn_labels(view, likelihood)
        chosen = likelihood or Normal()
        blocks = (checked_numbers(block, view, chosen) for _, block in view.blocks())
        summary = summarise(blocks, view.width)
        modelled = _modelled(view, summary.varies)
        if likelihood is None:
            _warn_unless_normal(view, summary)
        center, spread = np.zeros(view.width), np.ones(view.width)
        if chosen.continuous:
            center[:], spread[:] = _scaling(summary, "image" if len(view.shape) > 1 else scale)
        scaling = center[modelled], spread[modelled], summary.low[~modelled]
        return cls(view.name, view.shape, view.columns, chosen, modelled, *scaling)

    @classmethod
    def _learn_labels(cls, view: StoredView, likelihood: Categorical) -> ViewSchema:
        levels = _find_view_levels(view)
        sizes = np.array([len(labels) for labels in levels])
        modelled = _modelled(view, sizes > 1)
        n = modelled.sum()
        scaling = np.zeros(n), np.ones(n), np.where(sizes[~modelled], 0.0, np.nan)
        return cls(view.name, view.shape, view.columns, likelihood, modelled, *scaling, levels)

    @property
    def layout(self) -> Layout:
        return Layout(self.shape if len(self.shape) > 1 else (len(self.center),), self.likelihood)

    def column_order(self, view: StoredView) -> np.ndarray:
        """Where each flat column lies in new data, or MISSING: by name if both have names."""
        if self.columns is not None and view.columns is not None:
            if not self.columns.equals(view.columns):
                return match_columns(self.columns, view.columns, f"View {self.name!r}")
        elif (view.shape or (1,)) != (self.shape or (1,)):
            hint = " Give one row as x[None]." if view.values.shape == self.shape else ""
            raise ValueError(
                f"View {self.name!r} has rows of shape {view.shape}, but was fitted with rows of "
                f"shape {self.shape}.{hint}"
            )
        return np.arange(view.width)

    def restore(self, values: Any) -> np.ndarray:
        """From the model's (..., n_modelled) to the user's (..., *shape), units and labels."""
        if isinstance(values, torch.Tensor):
            values = values.detach().cpu().numpy()
        cells = values * self.scale
        cells += self.center
        if len(self.constants):
            whole = np.empty((*cells.shape[:-1], len(self.modelled)))
            whole[..., self.modelled] = cells
            whole[..., ~self.modelled] = self.constants
            cells = whole
        if self.levels is not None:
            cells = _labels_of(cells, self.levels)
        return cells.reshape((*cells.shape[:-1], *self.shape))


def _warn_unless_normal(view: StoredView, summary: Summary) -> None:
    if summary.looks_binary():
        looks, advice = "holds only 0 and 1", "give it the bernoulli likelihood"
    elif len(view.shape) < 2 and summary.looks_like_counts():
        looks = "looks like raw counts"
        advice = "log-normalise it, or give it the negative_binomial likelihood"
    else:
        return
    warnings.warn(
        f"View {view.name!r} {looks}, which the default Normal likelihood fits poorly: {advice}.",
        stacklevel=3,
    )


def _modelled(view: StoredView, varies: np.ndarray) -> np.ndarray:
    if not varies.any():
        raise ValueError(
            f"View {view.name!r} has nothing to model: each of its columns is empty or holds one "
            "value."
        )
    return np.ones_like(varies) if len(view.shape) > 1 else varies


def _scaling(summary: Summary, by: str) -> tuple[Any, Any]:
    """The centre and scale of each column. An image has one of each, and so stays a picture."""
    if by == "image":
        mean, variance = summary.pooled()
        return mean, np.sqrt(variance)
    if by == "view":
        return summary.mean, np.sqrt(summary.variance[summary.varies].mean())
    return summary.mean, np.sqrt(summary.variance)


def _find_view_levels(view: StoredView) -> Levels:
    found: list[dict[Hashable, None]] = [{} for _ in range(view.width)]
    for _, block in view.blocks():
        for column, cells in enumerate(dense(block).T):
            found[column].update(dict.fromkeys(find_levels(cells)))
            if infinite := found[column].keys() & {np.inf, -np.inf}:
                raise ValueError(f"{locate(view, column)} holds {infinite.pop()}, not a label.")
            if len(found[column]) > MAX_LEVELS:
                raise ValueError(
                    f"{locate(view, column)} has over {MAX_LEVELS:,} different values, too many "
                    "for the categorical likelihood. Is it an identifier or a measurement?"
                )
    return tuple(find_levels(np.fromiter(labels, object)) for labels in found)


def _labels_of(codes: np.ndarray, levels: Levels) -> np.ndarray:
    numeric = all(isinstance(label, int | float) for labels in levels for label in labels)
    cells = np.empty(codes.shape, float if numeric else object)
    for column, labels in enumerate(levels):
        chosen = np.nan_to_num(codes[..., column], nan=-1).round().astype(int)
        cells[..., column] = np.fromiter((*labels, np.nan), cells.dtype)[chosen]
    return cells
