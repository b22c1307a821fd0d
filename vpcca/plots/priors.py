"""A site's prior against its posterior."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from pyro import poutine
from scipy.ndimage import gaussian_filter1d

from vpcca.data import Dataset
from vpcca.diagnostics.probes import SEED, is_deep, latent_draws, latent_site, position, some_rows
from vpcca.model.priors import check_names
from vpcca.plots import style

ROWS, DRAWS, SINGLES, BINS = 500, 100, 8, 400
NUMBERS = 2**22
FEATURE_AXES = "_feature", "_output"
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
    posterior = _posterior_draws(fit, data, site)
    prior, axes, name = _prior_draws(fit, site), dict(fit._site_axes(site)), style.short(site)
    last = next(reversed(axes), "")
    if coordinate is not None and posterior.ndim > 1 and not last.endswith(FEATURE_AXES):
        labels = list(axes.get(last) or range(posterior.shape[-1]))
        chosen = position(coordinate, labels, "coordinate")
        posterior, prior = posterior[..., chosen], prior[..., chosen]
        name = str(labels[chosen]) if site == latent_site(fit) else f"{name}[{labels[chosen]}]"
    title = f"Prior and posterior of {style.short(site, 34)}"
    # What the model leaves out, such as a constant column, is 0 or NaN in every draw.
    values = posterior.reshape(len(posterior), -1)
    values, prior = values[:, np.nan_to_num(values).any(0)], prior[np.nan_to_num(prior) != 0]
    if not values.size:
        return style.say(ax, title, "The model leaves this coordinate out.")
    if np.allclose(values, values[0, 0], rtol=1e-4, atol=0):
        return style.say(ax, title, f"It is a point estimate: {values[0, 0]:.3g}.")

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
        unit = "row" if "row" in axes else "feature" if axes else "value"
        entries[1] = line, f"posterior,\nall {unit}s"
        entries.append((_single_intervals(ax, values), f"90% intervals\nof single {unit}s"))
    ax.set_xlim(edges[0], edges[-1])
    style.legend(ax, entries)
    return style.describe(ax, title, name, "density")


def _posterior_draws(fit: Any, data: Dataset, site: str) -> np.ndarray:
    if site == latent_site(fit):
        return latent_draws(fit, data, DRAWS)
    size = fit._latent_width() * (len(data) + (0 if is_deep(fit) else fit._n_cells()))
    drawn = fit.sample_posterior(data, _affordable(size), random_state=SEED)
    check_names([site], list(drawn), "site")
    return np.concatenate(drawn[site].to_numpy())


def _affordable(size: int) -> int:
    """How many draws to take of so many numbers."""
    return int(np.clip(NUMBERS // size, 20, 1000))


def _prior_draws(fit: Any, site: str) -> np.ndarray:
    """Draws of one site alone, since `sample_prior` would draw every view too."""
    priors = dict(fit.model_.priors.items())
    with fit._drawing(SEED):
        if site in priors:
            rows = (50,) if "row" in fit._site_axes(site) else ()
            count = _affordable(priors[site].shape.numel())
            draws = [priors[site]().sample(rows) for _ in range(count)]
        else:
            owner = next(prior for prior in priors.values() if site in prior.hyperpriors)
            count = _affordable(owner.hyperpriors[site].shape().numel())
            draws = [poutine.trace(owner).get_trace().nodes[site]["value"] for _ in range(count)]
        return fit._shown(site, torch.stack(draws)[None])[0].cpu().numpy()


def _edges(prior: np.ndarray, posterior: np.ndarray) -> np.ndarray:
    """Bins over the posterior, and over as much of the prior as leaves the posterior visible."""
    low, high = np.quantile(posterior, [0.001, 0.999])
    width = high - low
    reach = low - PRIOR_REACH * width, high + PRIOR_REACH * width
    prior_low, prior_high = np.quantile(np.clip(prior, *reach), [0.025, 0.975])
    low, high = min(low, prior_low), max(high, prior_high)
    margin = (high - low) / 8
    # A bounded site has no density past its bounds, so the smoothing must stop there.
    least, most = min(prior.min(), posterior.min()), max(prior.max(), posterior.max())
    return np.linspace(max(low - margin, least), min(high + margin, most), BINS + 1)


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
