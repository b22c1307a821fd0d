"""Where the data has holes."""

from __future__ import annotations

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.ticker import MaxNLocator

from vpcca.data import Views
from vpcca.data.stored import StoredView, count_holes
from vpcca.plots import style

STRIPES = 1000  # more rows than this are averaged, in groups of neighbours
SHADES = LinearSegmentedColormap.from_list("observed", [style.PALE, style.BLUE])


def missing_data(views: Any, *, ax: Axes | None = None) -> Axes:
    """The share of each row's cells that each view has. Rows are grouped by the views they have."""
    views = Views(views)
    if not len(views):
        raise ValueError("The views have no rows.")
    shares = np.array([_observed_share(view) for view in views.stored.values()])
    order = np.lexsort([-shares.sum(0), *(shares[::-1] == 0)])
    groups = np.array_split(order, min(len(views), STRIPES))
    stripes = np.stack([shares[:, rows].mean(1) for rows in groups], 1)
    names = [
        f"{name}\n{_summary(view, share)}"
        for name, view, share in zip(
            style.short_names(views), views.stored.values(), shares, strict=True
        )
    ]

    ax = style.panel(ax, 7.2, 1.0 + 0.55 * max(len(names), 2))
    extent = 0, len(views), len(names) - 0.5, -0.5
    image = ax.imshow(
        stripes, SHADES, vmin=0, vmax=1, aspect="auto", extent=extent, interpolation="nearest"
    )
    ax.hlines(np.arange(len(names) - 1) + 0.5, 0, len(views), color="white", lw=4)
    ax.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    style.name_ticks(ax.yaxis, names)
    style.unframe(ax)
    style.colour_bar(ax, image, "cells observed", format=style.percent(), ticks=[0, 0.5, 1])
    complete = f"{(shares > 0).all(0).sum():,} of {len(views):,} rows have every view"
    return style.describe(ax, "Missing data", f"rows, sorted ({complete})")


def _observed_share(view: StoredView) -> np.ndarray:
    shares = np.zeros(len(view))
    for rows, block in view.blocks():
        shares[rows] = 1 - count_holes(block) / view.width
    return shares


def _summary(view: StoredView, shares: np.ndarray) -> str:
    missing = 1 - shares.mean()
    amount = "under 1%" if missing < 0.01 else f"{missing:.0%}"
    size = f"{view.width:,} feature{'s' * (view.width > 1)}"
    return f"{size}, {amount} missing" if missing else f"{size}, complete"
