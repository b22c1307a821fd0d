"""Predictive draws against the data."""

from __future__ import annotations

from itertools import pairwise
from typing import Any

import numpy as np
import torch
from matplotlib.artist import Artist
from matplotlib.axes import Axes

from vpcca.data import ViewSchema
from vpcca.diagnostics.coverage import across_views, coverage, predictive_ranks
from vpcca.diagnostics.probes import SEED, draw_view, feature_names, position, rows_with, some_rows
from vpcca.model.likelihoods import Bernoulli
from vpcca.plots import style

DRAWS, MOST_BINS, MOST_LABELS = 60, 40, 20
LEVELS = np.arange(21) / 20


def predictive_check(
    fit: Any,
    views: Any,
    view: str,
    feature: Any = None,
    *,
    covariates: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """The histogram of a view's observed cells, against the range of its replicates' histograms.

    A replicate is a posterior predictive draw of the same cells. ``feature`` picks one column, in
    its own units. Without it all are pooled, on the model's scale if their units differ.
    """
    data = some_rows(fit, views, covariates)
    target = fit.schema_.view(view)
    title = f"Predictive check of {style.short_among(view, fit.schema_.views)}"
    columns, name = _columns(target, feature)
    data, alone = rows_with(data, view, len(columns)), columns[0] if len(columns) == 1 else None
    cells = data.matrix(view)[:, columns]
    seen = ~np.isnan(cells)
    if not seen.any():
        raise ValueError(f"The rows given have no cell of {view!r} to check against.")
    with fit._drawing(SEED):
        forecast = fit._forecaster(DRAWS, common=False)
        batches = data.batches(fit._chunk_rows(DRAWS))
        draws = torch.cat([draw_view(fit, forecast, batch, view, alone) for batch in batches], 1)
    values = np.concatenate([cells[None], draws.numpy()], dtype=np.float32)
    if alone is not None or len(target.shape) > 1 or not target.likelihood.continuous:
        values = values * target.scale[columns] + target.center[columns]
    else:
        name += ", standardised"

    ax = style.panel(ax, width=7.2)
    if target.likelihood.discrete:
        _bars(ax, *_class_shares(target, columns, values, seen))
    else:
        _steps(ax, values[:, seen])
        name += "\nThe end bins hold the tails."
    ax.yaxis.set_major_formatter(style.percent())
    return style.describe(ax, title, name, f"share of the values in {len(data):,} rows")


def calibration(fit: Any, views: Any, *, covariates: Any = None, ax: Axes | None = None) -> Axes:
    """How often central predictive intervals hold the truth, against their nominal level.

    Each view is predicted from the others. With one view, or the published model, a fifth of the
    cells is hidden instead. Bands are two standard errors. Give rows that were not fitted.
    """
    data = some_rows(fit, views, covariates)
    return draw_calibration(predictive_ranks(fit, data), across_views(fit, data), ax)


def draw_calibration(ranks: dict[str, np.ndarray], whole_views: bool, ax: Axes | None) -> Axes:
    title = "Calibration of " + ("cross-view predictions" if whole_views else "imputed cells")
    if not ranks:
        return style.say(ax, title, "No view here has predictive intervals.")
    names = style.short_names(ranks)
    ax = style.panel(ax, 5.2 + style.room_for(names), 4.2)
    entries: list[tuple[Artist, str]] = []
    for number, (name, found) in enumerate(zip(names, ranks.values(), strict=True)):
        share, error = np.array([coverage(found, level) for level in LEVELS]).T
        colour, marker = style.colour_and_marker(number)
        (line,) = ax.plot(LEVELS, share, color=colour, marker=marker, ms=3, markevery=2, lw=1.3)
        ax.fill_between(LEVELS, share - 2 * error, share + 2 * error, fc=colour, alpha=0.15)
        entries.append((line, name))
    (ideal,) = ax.plot([0, 1], [0, 1], color=style.INK, ls=":", lw=1)
    note: dict[str, Any] = {"color": style.GREY, "fontsize": style.SMALL}
    ax.text(0.03, 0.97, "too wide", va="top", **note)
    ax.text(0.97, 0.03, "too narrow", ha="right", **note)
    ax.set(xlim=(0, 1), ylim=(0, 1))
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_formatter(style.percent())
    style.legend(ax, [*entries, (ideal, "ideal")])
    return style.describe(ax, title, "level of the interval", "cells inside it")


def _columns(view: ViewSchema, feature: Any) -> tuple[np.ndarray, str]:
    """The modelled columns that are asked for, and what to call them."""
    names, modelled = feature_names(view), np.flatnonzero(view.modelled)
    if feature is None and len(modelled) > 1:
        return np.arange(len(modelled)), "pixels" if len(view.shape) > 1 else "all features"
    column = modelled[0] if feature is None else position(feature, names, "feature")
    if not view.modelled[column]:
        raise ValueError(f"Feature {feature!r} of {view.name!r} was constant or empty in the fit.")
    name = names[column] if view.columns is not None else f"feature {column}"
    return np.flatnonzero(modelled == column), style.short(name if view.shape else view.name, 50)


def _class_shares(
    view: ViewSchema, columns: np.ndarray, values: np.ndarray, seen: np.ndarray
) -> tuple[np.ndarray, list[str]]:
    """Each data set's share of cells in each class, (1 + draws, classes), and the classes."""
    if view.levels is not None:
        by_column = [view.levels[column] for column in np.flatnonzero(view.modelled)[columns]]
        return _label_shares(by_column, np.nan_to_num(values).astype(int), seen)
    values = values[:, seen]
    if isinstance(view.likelihood, Bernoulli):  # a grey value is the chance of a one
        return np.c_[1 - values.mean(1), values.mean(1)], ["0", "1"]
    starts = _count_bins(values[0])
    names = [f"{a:,}" if b == a + 1 else f"{a:,}–{b - 1:,}" for a, b in pairwise(starts)]
    codes = np.searchsorted(starts[1:], values, "right")
    return _shares(codes, len(starts)), [*names, f"{starts[-1]:,}+"]


def _count_bins(counts: np.ndarray) -> np.ndarray:
    """Where each bin starts. Bins double in width, unless the counts lie in a narrow range."""
    low, high = int(counts.min()), int(counts.max()) + 1
    if high - low < MOST_LABELS or high < 8 * low:
        even = np.arange(low, high + 1, -(-(high - low) // (MOST_LABELS - 4)))
        return np.unique([min(low, 0), *even])
    return np.array([min(low, 0), *2 ** np.arange(high.bit_length() + 1)])


def _label_shares(
    by_column: list[tuple[Any, ...]], codes: np.ndarray, seen: np.ndarray
) -> tuple[np.ndarray, list[str]]:
    labels = list(dict.fromkeys(label for own in by_column for label in own))
    place = {label: number for number, label in enumerate(labels)}
    for column, own in enumerate(by_column):
        codes[..., column] = np.array([place[label] for label in own] or [0])[codes[..., column]]
    shares = _shares(codes[:, seen], len(labels))
    if len(labels) <= MOST_LABELS:
        return shares, style.short_names(labels)
    common, rare = np.split(np.argsort(-shares[0], kind="stable"), [MOST_LABELS - 1])
    names = [*style.short_names(labels[number] for number in common), f"{len(rare):,} others"]
    return np.c_[shares[:, common], shares[:, rare].sum(1)], names


def _shares(codes: np.ndarray, n_classes: int) -> np.ndarray:
    return np.array([np.bincount(row, minlength=n_classes) for row in codes]) / codes.shape[1]


def _bars(ax: Axes, shares: np.ndarray, names: list[str]) -> None:
    low, high = np.quantile(shares[1:], [0.05, 0.95], axis=0)
    places = np.arange(len(names))
    # The edge keeps a range visible when it has almost no height.
    band = ax.bar(places, high - low, 0.6, low, fc=style.LIGHT_BLUE, ec=style.LIGHT_BLUE, lw=2)
    ax.use_sticky_edges = False
    (dots,) = ax.plot(places, shares[0], "o", color=style.INK, ms=4)
    if len(names) > 4 and shares[0].max() > 0.6:  # as with zeros, which would flatten the rest
        ax.set_yscale("asinh", linear_width=0.002)
        ax.set(yticks=[0, 0.01, 0.1, 1], ylim=(-0.0005, 1.2))
        ax.minorticks_off()
    else:
        ax.set_ylim(bottom=-0.03 * max(high.max(), shares[0].max()))
    crowded = style.room_for(names) * len(names) > 4
    slant: dict[str, Any] = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
    style.name_ticks(ax.xaxis, names, **(slant if crowded else {}))
    style.legend(ax, [(dots, "observed"), (band[0], "90% of\nreplicates")])


def _steps(ax: Axes, values: np.ndarray) -> None:
    """Histograms of the data and its replicates, (1 + draws, cells)."""
    ends = np.r_[np.quantile(values[0], [0.001, 0.999]), np.quantile(values[1:9], [0.001, 0.999])]
    n_bins = int(np.clip(2 * values.shape[1] ** (1 / 3), 5, MOST_BINS))
    edges = np.linspace(ends.min(), ends.max(), n_bins + 1)
    shares = _shares(np.searchsorted(edges[1:-1], values, "right"), n_bins)
    low, high = np.quantile(shares[1:], [0.05, 0.95], axis=0)
    band = ax.stairs(high, edges, baseline=low, fill=True, color=style.LIGHT_BLUE, lw=2.5)
    line = ax.stairs(shares[0], edges, baseline=None, color=style.INK, lw=1.2)
    ax.set_ylim(bottom=0)
    ax.locator_params(axis="x", nbins=6)
    style.legend(ax, [(line, "observed"), (band, "90% of\nreplicates")])
