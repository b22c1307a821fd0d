"""What each factor shares, explains and loads on."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
import torch
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm
from matplotlib.ticker import MaxNLocator
from scipy.stats import norm
from sklearn.utils.validation import check_is_fitted
from torch.distributions import biject_to

from vpcca.data import Dataset
from vpcca.diagnostics.latents import linearised, pair_correlations, variance_table
from vpcca.diagnostics.probes import feature_names, is_deep, position, some_rows
from vpcca.estimators.checks import check_count, check_level
from vpcca.model.likelihoods import Categorical
from vpcca.plots import style

MOST_FACTORS, MOST_FEATURES = 50, 100


def correlations(
    fit: Any, views: Any = None, *, covariates: Any = None, ax: Axes | None = None
) -> Axes:
    """The canonical correlation of each latent, averaged over the pairs of views that use it.

    With ``views``, it is measured on those rows, between the latents that each view gives alone.
    A deep fit also shows its own ``correlations_``, and needs no views.
    """
    check_is_fitted(fit)
    title, names = "Canonical correlations", list(fit.get_feature_names_out())
    if views is None and not is_deep(fit):
        raise ValueError("A sparse fit's correlations are measured on rows. Pass the views too.")
    pairs = pd.DataFrame() if views is None else pair_correlations(fit, views, covariates)
    if len(fit.schema_.views) < 2 or (pairs.empty and not is_deep(fit)):
        return style.say(ax, title, "A correlation needs rows that have two views.")

    ax = style.panel(ax, 7.2 if len(names) < 30 else 9.0)
    places = np.arange(len(names))
    entries: list[tuple[Artist, str]] = []
    if is_deep(fit):
        entries.append((ax.bar(places, fit.correlations_, color=style.LIGHT_BLUE)[0], "fitted"))
    if not pairs.empty:
        size = 5 if len(names) < 30 else 3
        (mean,) = ax.plot(places, pairs.mean(axis=1), "o", color=style.BLUE, ms=size, zorder=3)
        entries.append((mean, "on these rows"))
        if pairs.shape[1] > 1:
            each = ax.plot(places, pairs.to_numpy(), "_", color=style.GREY, ms=size + 1)
            entries[-1:] = (mean, "on these rows,\nmean of pairs"), (each[0], "each pair\nof views")
        if (private := pairs.isna().all(axis=1).to_numpy()).any():
            (marks,) = ax.plot(places[private], 0 * places[private], "x", c=style.GREY, ms=size)
            entries.append((marks, "not shared"))
    ax.axhline(0, color=style.GREY, lw=0.8)
    ax.set(xlim=(-0.7, len(names) - 0.3), ylim=(min(ax.get_ylim()[0], -0.03), 1.03))
    style.name_ticks(ax.xaxis, names, most=25, rotation=90 if len(names) > 6 else 0)
    style.legend(ax, entries)
    return style.describe(ax, title, y="correlation between views")


def variance_explained(
    fit: Any, views: Any = None, *, covariates: Any = None, ax: Axes | None = None
) -> Axes:
    """The share of each view's variance that each factor explains, with each view's total.

    A sparse fit shows its ``variance_explained_``. A deep one needs ``views``, and shows the R²
    that each coordinate of φ adds to a linear regression, which understates a nonlinear decoder.
    """
    check_is_fitted(fit)
    if not is_deep(fit):
        table, title = fit.variance_explained_, "Variance explained"
    elif views is None:
        raise ValueError("A deep fit's variance explained is measured on rows. Pass the views too.")
    else:
        table = variance_table(fit, some_rows(fit, views, covariates))
        title = "Variance explained by a linear regression on φ"
    if table.empty:
        return style.say(ax, title, "This needs at least two rows.")
    totals = [f"{total:.0%} in all" for total in table.sum()]
    names = [f"{n}\n{total}" for n, total in zip(style.short_names(table), totals, strict=True)]
    shown = table.iloc[:MOST_FACTORS]
    if len(shown) < len(table):
        title += f" (first {len(shown)} of {len(table)})"

    width = np.clip(2.6 + style.room_for(names) / 1.5 + 0.4 * len(shown), 6.0, 11.0)
    ax = style.panel(ax, width, 1.4 + 0.45 * max(len(names), 3))
    top = max(shown.to_numpy().max(), 0.01)
    # A square-root scale keeps weak factors visible beside a strong one.
    image = ax.imshow(shown.to_numpy().T, "Blues", PowerNorm(0.5, 0, top), aspect="auto")
    if len(shown) <= 18:
        for (factor, view), share in np.ndenumerate(shown.to_numpy()):
            if share >= 0.005:
                ink = "white" if share > 0.4 * top else style.INK
                ax.text(factor, view, f"{share:.0%}", ha="center", va="center", size=8, c=ink)
    style.name_ticks(ax.xaxis, list(shown.index), rotation=90 if len(shown) > 4 else 0)
    style.name_ticks(ax.yaxis, names)
    style.unframe(ax)
    style.colour_bar(
        ax, image, "of the view's variance", format=style.percent(), ticks=MaxNLocator(4)
    )
    return style.describe(ax, title)


def top_loadings(
    fit: Any,
    views: Any,
    view: str,
    factor: int | str = 0,
    n: int = 15,
    *,
    level: float = 0.9,
    covariates: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """The ``n`` features of a view that load most on a factor, with intervals.

    A sparse fit gives posterior medians and intervals on the model's scale, and does not read
    ``views``. A deep fit's features have no loadings, so it gives each one's correlation with the
    coordinate of φ over these rows, with Fisher's interval.
    """
    check_count("n", n)
    check_level(level)
    if n > MOST_FEATURES:
        raise ValueError(f"n is at most {MOST_FEATURES}, as no more names fit on a plot.")
    factors = list(fit.get_feature_names_out())
    k = position(factor, factors, "factor")
    title = f"{factors[k]} in {style.short_among(fit.schema_.view(view).name, fit.schema_.views)}"
    if is_deep(fit):
        table = _feature_correlations(fit, some_rows(fit, views, covariates), view, k, level)
    else:
        table = _posterior_loadings(fit, view, k, level)
        title += "" if fit.active_[view].iloc[k] else " (not active)"
    table = table.dropna()
    table = table.iloc[np.argsort(-table["value"].abs().to_numpy(), kind="stable")[:n]]
    if not table["value"].any():
        return style.say(ax, title, "No feature of this view loads on this factor.")

    names = style.short_names(table.index)
    ax = style.panel(ax, 4.6 + style.room_for(names), 1.3 + 0.21 * max(len(table), 4))
    places = np.arange(len(table))
    colours = np.where(table["value"] > 0, style.BLUE, style.ORANGE).tolist()
    ax.axvline(0, color=style.GREY, lw=0.8)
    ax.hlines(places, table["low"], table["high"], colors=colours, lw=1.5)
    ax.scatter(table["value"], places, c=colours, s=22, zorder=3)
    ax.grid(axis="y", color=style.PALE, lw=0.5)
    ax.set_ylim(len(table) - 0.4, -0.6)
    ax.locator_params(axis="x", nbins=6)
    style.name_ticks(ax.yaxis, names, most=MOST_FEATURES)
    quantity = "correlation" if is_deep(fit) else "loading on scaled data"
    if is_deep(fit) or fit.method_ != "map":
        quantity += f", with its {100 * level:g}% interval"
    return style.describe(ax, title, quantity)


def _feature_correlations(fit: Any, data: Dataset, view: str, k: int, level: float) -> pd.DataFrame:
    if not data.present(view).any():
        raise ValueError(f"A deep fit's loadings are measured on rows, and none has {view!r}.")
    names = _output_names(fit, view)
    cells = linearised(data, view)[:, : len(names)]
    seen = ~np.isnan(cells)
    count = seen.sum(0)

    def centred(values: np.ndarray) -> np.ndarray:
        values = np.where(seen, values, 0)
        return (values - values.sum(0, dtype=float) / count.clip(1)) * seen

    x, z = centred(cells), centred(np.asarray(fit.transform(data))[:, [k]])
    spread = np.linalg.norm(x, axis=0) * np.linalg.norm(z, axis=0)
    r = np.einsum("ij,ij->j", x, z) / np.where((spread > 1e-9) & (count > 3), spread, np.nan)
    centre, half = np.arctanh(r.clip(-0.999999, 0.999999)), norm.ppf((1 + level) / 2)
    half /= np.sqrt((count - 3).clip(1))
    ends = {"low": np.tanh(centre - half), "high": np.tanh(centre + half)}
    return pd.DataFrame({"value": r, **ends}, names)


@torch.no_grad()
def _posterior_loadings(fit: Any, view: str, k: int, level: float) -> pd.DataFrame:
    """Medians and interval ends on the model's scale, where features can be compared."""
    site, guide = f"loadings_{view}", fit.guide_
    shares = torch.tensor([0.5, (1 - level) / 2, (1 + level) / 2], device=guide.device)
    if guide.draws:
        ends = guide.draws[site].flatten(0, 1).to(shares).quantile(shares, dim=0)
    else:
        q = guide.sites[site]
        free = q.loc + q.log_scale.exp() * torch.special.ndtri(shares)[:, None, None]
        ends = biject_to(q.support)(free)
    column = fit._shown(site, ends)[..., k].T.cpu().numpy()
    target = fit.schema_.view(view)
    if target.levels is None:
        column = column[target.modelled]
    return pd.DataFrame(column, _output_names(fit, view), ["value", "low", "high"])


def _output_names(fit: Any, view: str) -> list[str]:
    """A name for each modelled feature, or for each label of each categorical one."""
    target = fit.schema_.view(view)
    columns, names = np.flatnonzero(target.modelled), feature_names(target)
    if len(target.shape) > 1:
        names = [f"pixel {pixel}" for pixel in np.ndindex(target.shape)]
    elif target.columns is None:
        names = [f"feature {name}" for name in names] if target.shape else [view]
    if isinstance(target.likelihood, Categorical):
        return [f"{names[j]} = {label}" for j in columns for label in target.levels[j] or [""]]
    return [str(names[j]) for j in columns]
