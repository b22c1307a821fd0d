"""What a sparse fit found, under the user's names: active factors, loadings and noise."""

from __future__ import annotations

from itertools import compress
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from vpcca.data import ViewSchema
from vpcca.guides.sparse import SparseGuide
from vpcca.guides.sparse_cells import Summary
from vpcca.guides.sparse_curvature import curvature
from vpcca.inference.runtime import isolated
from vpcca.inference.sparse.handover import factor_units
from vpcca.inference.sparse.moves import ACTIVE
from vpcca.model.batch import Observed
from vpcca.model.likelihoods import Categorical, NegativeBinomial
from vpcca.model.sparse import SparseModel

SIGNIFICANCE = 3.0  # standard deviations of a column's χ² above what noise would give


class Structure(NamedTuple):
    """The active factors, strongest first."""

    columns: np.ndarray  # (active,) their places among the model's columns
    explained: np.ndarray  # (active, views)
    active: np.ndarray  # (active, views)


@torch.no_grad()
def structure(guide: SparseGuide) -> Structure:
    """A factor is active in a view if it explains a hundredth of what the view's strongest does,
    and its loadings there stand out from their uncertainty. The strongest factor is always shown.
    """
    _, spread = factor_units(guide.factor_prior())
    views = guide.summaries().values()
    explained = torch.stack([_explained(view, spread) for view in views], 1).cpu().numpy()
    signal = torch.stack([_stands_out(view) for view in views], 1).cpu().numpy()
    active = signal & (explained > ACTIVE * explained.max(0))
    order = np.argsort(-explained.sum(1), kind="stable")
    columns = order[active[order].any(1)] if active.any() else order[:1]
    return Structure(columns, explained[columns].astype(float), active[columns])


def _explained(view: Summary, spread: Tensor) -> Tensor:
    """Each factor's share of the variance that the model gives the view, (K,).

    For a discrete view it is the share of each output's variance on the predictor's scale,
    averaged over the outputs.
    """
    likelihood, (loadings, offsets, noise), _ = view
    signal = (loadings * spread) ** 2
    total = signal.sum(1) + offsets[:, 1:].square().sum(1)
    if likelihood.continuous:
        return signal.sum(0) / (total + noise**2).sum()
    with isolated(0):
        predictor = offsets[:, 0].expand(16, -1)
        cells = Observed(likelihood.rows(predictor, noise).sample().float())
        information = curvature(likelihood, predictor, noise, cells).mean(0)
    return (signal * (information / (1 + information * total))[:, None]).mean(0)


def _stands_out(view: Summary) -> Tensor:
    ratio = view.mean.loadings**2 / view.variance.loadings.clamp(min=1e-30)
    return ratio.mean(0) > SIGNIFICANCE * (2 / len(ratio)) ** 0.5


def describe(model: SparseModel, site: str) -> tuple[str, tuple[str, ...]]:
    """A site's view, and its axes where its shape tells them. The factors' view is any."""
    views = list(model.layouts)
    if site == "factors":
        return views[0], ("row", "factor")
    for name, prior in model.priors.items():
        if site == name or site in prior.hyperpriors:
            kind, _, view = name.partition("_")
            axes = {"loadings": ("feature", "factor"), "offsets": ("feature", "offset")}.get(
                kind, ("factor",) if kind == "factors" else ("feature",)
            )
            shape = prior.shape if site == name else prior.hyperpriors[site].shape()
            is_tail = shape and shape == prior.shape[-len(shape) :]
            if is_tail and (kind != "noise" or shape[0] == model.layouts[view].n_outputs):
                return view or views[0], axes[-len(shape) :]
    return views[0], ()


def output_labels(view: ViewSchema) -> tuple[str, pd.Index]:
    """The name of the axis that `by_output` gives, and its labels."""
    columns = pd.RangeIndex(len(view.modelled)) if view.columns is None else view.columns
    if _has_one_output_a_column(view):
        return f"{view.name}_feature", columns
    labels = range(view.layout.n_outputs)
    if isinstance(view.likelihood, Categorical) and view.levels is not None:
        pairs = compress(zip(columns, view.levels, strict=True), view.modelled)
        labels = [f"{column}={level}" for column, levels in pairs for level in levels]  # type: ignore[assignment]
    return f"{view.name}_output", pd.Index(labels)


def by_output(view: ViewSchema, values: Tensor, axis: int, fill: float = 0.0) -> Tensor:
    """From the model's outputs to the user's columns, with ``fill`` for those it did not model."""
    if not _has_one_output_a_column(view):
        return values
    values = values.movedim(axis, -1)[..., : len(view.center)]
    wide = values.new_full((*values.shape[:-1], len(view.modelled)), fill)
    wide[..., torch.from_numpy(view.modelled.copy())] = values
    return wide.movedim(-1, axis)


def in_user_units(view: ViewSchema, values: Tensor) -> np.ndarray:
    """(outputs or 1, ...) differences on the model's scale, by the user's columns."""
    values = values.detach().cpu().double().expand(view.layout.n_outputs, *values.shape[1:])
    if view.likelihood.continuous:
        values = (values.movedim(0, -1) * torch.tensor(view.scale)).movedim(-1, 0)
    return by_output(view, values, 0).numpy().copy()


def _has_one_output_a_column(view: ViewSchema) -> bool:
    """The negative binomial's one further output, the size factor, is not shown."""
    sized = isinstance(view.likelihood, NegativeBinomial)
    return sized or view.layout.n_outputs == view.layout.n_features
