"""A site's prior against its posterior."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
import xarray as xr
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from scipy.ndimage import gaussian_filter1d

from vpcca.data import Dataset
from vpcca.diagnostics.probes import SEED, is_deep, latent_site, position, some_of, some_rows
from vpcca.model.priors import check_names
from vpcca.plots import style

ROWS, DRAWS, SINGLES, BINS = 500, 100, 8, 400
PRIOR_REACH = 3  # how far the axis follows the prior, in widths of the posterior


def prior_posterior(
    fit: Any,
    views: Any,
    site: str | None = None,
    coordinate: int | str | None = 0,
    *,
    covariates: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """The prior of one coordinate of a site, against its posterior over all rows or features.

    Bars below the axis are the 90% intervals of a few single rows or features. ``site`` is that
    of `transform` unless given, and ``coordinate=None`` pools all the coordinates.
    """
    data = some_rows(fit, views, covariates, ROWS)
    site = site or latent_site(fit)
    draws = fit.sample_posterior(data, DRAWS, random_state=SEED)
    check_names([site], list(draws), "site")
    posterior, prior = draws[site], _prior_draws(fit, data, site)
    name = style.short(site)
    if not posterior.size:
        return style.say(ax, f"Prior and posterior of {name}", "This fit has no active factors.")
    if coordinate is not None and posterior.ndim > 3:
        labels = posterior[posterior.dims[-1]].to_numpy().tolist()
        chosen = position(coordinate, labels, f"coordinate of {site!r} called")
        posterior, prior = posterior[..., chosen], prior[..., chosen]
        label = labels[chosen]
        name = label if site == latent_site(fit) else f"{name}[{label}]"
    values = posterior.to_numpy().reshape(posterior.sizes["chain"] * posterior.sizes["draw"], -1)

    ax = style.panel(ax, width=7.2)
    edges = _edges(prior, values)
    grid = (edges[1:] + edges[:-1]) / 2
    outside = 1 - np.mean((prior >= edges[0]) & (prior <= edges[-1]))
    area = ax.fill_between(grid, _density(prior, edges), fc=style.PALE, ec=style.GREY, lw=0.8)
    (line,) = ax.plot(grid, _density(values, edges), color=style.BLUE, lw=1.8)
    entries: list[tuple[Artist, str]] = [
        (area, f"prior ({outside:.0%} is\noff the axis)" if outside > 0.025 else "prior"),
        (line, "posterior"),
    ]
    if values.shape[1] > 1:
        unit = _unit(posterior)
        entries[1] = line, f"posterior,\nall {unit}s"
        entries.append((_single_intervals(ax, values), f"90% intervals\nof single {unit}s"))
    ax.set_xlim(edges[0], edges[-1])
    style.legend(ax, entries)
    return style.describe(ax, f"Prior and posterior of {style.short(site)}", name, "density")


def _prior_draws(fit: Any, data: Dataset, site: str) -> np.ndarray:
    if is_deep(fit) and site in fit.model_.priors.names:
        # The site alone, since `sample_prior` would run the decoders too.
        with fit._drawing(SEED):
            draws = [fit.model_.priors[site]().sample((ROWS,)) for _ in range(DRAWS)]
        return torch.stack(draws).cpu().numpy()
    few = data.subset(some_of(len(data), max(2**16 // fit._n_cells(), 1)))
    return fit.sample_prior(few, DRAWS, random_state=SEED)[site].to_numpy()


def _unit(posterior: xr.DataArray) -> str:
    axis = str(posterior.dims[2])
    return "row" if axis == "row" else "feature" if axis.endswith("feature") else "value"


def _edges(prior: np.ndarray, posterior: np.ndarray) -> np.ndarray:
    """Bins over the posterior, and over as much of the prior as leaves the posterior visible."""
    low, high = np.quantile(posterior, [0.001, 0.999])
    width = (high - low) or abs(high) or 1.0
    reach = low - PRIOR_REACH * width, high + PRIOR_REACH * width
    prior_low, prior_high = np.nanquantile(np.clip(prior, *reach), [0.005, 0.995])
    ends = min(low, prior_low) - width / 10, max(high, prior_high) + width / 10
    return np.linspace(*ends, BINS + 1)


def _density(draws: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """A smoothed histogram. Draws outside the bins keep their share, so it may total under 1."""
    counts, step = np.histogram(draws, edges)[0], edges[1] - edges[0]
    if not counts.any():
        return counts
    first, third = np.searchsorted(counts.cumsum(), counts.sum() * np.array([0.25, 0.75]))
    bandwidth = max(0.6 * (third - first) * counts.sum() ** -0.2, 1)
    return gaussian_filter1d(counts / (draws.size * step), bandwidth)


def _single_intervals(ax: Axes, values: np.ndarray) -> Artist:
    """Intervals of columns spread from the lowest mean to the highest, drawn below zero."""
    order = values.mean(0).argsort()
    shown = order[np.unique(((np.arange(SINGLES) + 0.5) / SINGLES * len(order)).astype(int))]
    low, high = np.quantile(values[:, shown], [0.05, 0.95], axis=0)
    top = ax.get_ylim()[1]
    heights = -0.022 * top * np.arange(1.5, len(shown) + 1)
    ax.set_yticks([tick for tick in ax.get_yticks() if 0 <= tick <= top])
    ax.set_ylim(heights[-1] - 0.03 * top, top)
    ax.spines["left"].set_bounds(0, top)
    ax.plot((low + high) / 2, heights, ".", color=style.ORANGE, ms=3)
    return ax.hlines(heights, low, high, color=style.ORANGE, lw=1.5)
