"""The rows in latent space."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.collections import EllipseCollection
from matplotlib.colors import to_rgba_array
from matplotlib.lines import Line2D
from scipy.stats import chi2

from vpcca.data import Dataset, Views
from vpcca.data.containers import as_pandas
from vpcca.data.labels import find_levels, is_default, level_codes, listing, plain, require_unique
from vpcca.diagnostics.probes import SEED, latent_draws, position, some_of
from vpcca.plots import style

SCATTER_ROWS, TSNE_ROWS = 5000, 2000
REGIONS, DRAWS, LEVEL = 25, 500, 0.9
MOST_CLASSES, MOST_WHOLE_NUMBERS = 59, 20


def latents(
    fit: Any,
    views: Any,
    labels: Any = None,
    x: int | str = 0,
    y: int | str = 1,
    *,
    covariates: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """Posterior means on two latents, with the 90% posterior regions of some rows.

    ``labels`` colours the rows. A Series or dict is matched by row label, an array by position.
    A fit with one latent gives each row's 90% interval, in order of the mean.
    """
    data, labels, title = _rows(fit, views, covariates, labels, SCATTER_ROWS, "Latents")
    names = list(fit.get_feature_names_out())
    chosen = [position(choice, names, "latent") for choice in ([x, y] if len(names) > 1 else [x])]
    means = np.asarray(fit.transform(data))[:, chosen]
    few = some_of(len(data), REGIONS if len(data) > 2 * REGIONS else len(data))
    draws = latent_draws(fit, data.subset(few), DRAWS)[..., chosen]

    ax = style.panel(ax, 5.6 + _room_for_key(labels), 4.6)
    if len(chosen) == 1:
        rank = means[:, 0].argsort().argsort()
        colours, entries = _points(ax, np.c_[means, rank], labels)
        low, high = np.quantile(draws[..., 0], [(1 - LEVEL) / 2, (1 + LEVEL) / 2], axis=0)
        ax.hlines(rank[few], low, high, colors=colours[few], alpha=0.5, lw=0.8)
        y_name = "rows, in order"
    else:
        colours, entries = _points(ax, means, labels)
        _regions(ax, means[few], draws, colours[few])
        y_name = names[chosen[1]]
    shape = "Bars" if len(chosen) == 1 else "Ellipses"
    whose = "each row" if len(few) == len(data) else f"{len(few)} random rows"
    x_name = f"{names[chosen[0]]}\n{shape} hold {LEVEL:.0%} of the posterior of {whose}."
    _key(ax, entries, labels)
    return style.describe(ax, title, x_name, y_name)


def tsne(
    fit: Any, views: Any, labels: Any = None, *, covariates: Any = None, ax: Axes | None = None
) -> Axes:
    """A t-SNE map of the posterior means of all the latents, coloured as in `latents`."""
    from sklearn.manifold import TSNE

    data, labels, title = _rows(fit, views, covariates, labels, TSNE_ROWS, "t-SNE of the latents")
    means = np.asarray(fit.transform(data))
    if len(means) < 5 or not np.ptp(means, axis=0).any():
        return style.say(ax, title, "A map needs five rows, and latents that vary.")
    start = "pca" if means.shape[1] > 1 else "random"
    mapper = TSNE(perplexity=min(30, (len(means) - 1) / 3), init=start, random_state=SEED)

    ax = style.panel(ax, 5.6 + _room_for_key(labels), 4.6)
    _key(ax, _points(ax, mapper.fit_transform(means), labels)[1], labels)
    ax.set(xticks=[], yticks=[])  # its distances have no units
    return style.describe(ax, title, "t-SNE 1", "t-SNE 2")


def _rows(
    fit: Any, views: Any, covariates: Any, labels: Any, most: int, title: str
) -> tuple[Dataset, pd.Series | None, str]:
    """At most ``most`` rows, their labels, and a title that says if there were more."""
    views = Views(views, covariates)
    rows = some_of(len(views), most)
    if len(rows) < len(views):
        title += f" ({len(rows):,} of {len(views):,} rows)"
    labels = None if labels is None else _aligned(labels, views).iloc[rows]
    return fit._read(views[rows], None), labels, title


def _aligned(labels: Any, views: Views) -> pd.Series:
    """One label for each row. A row that a Series does not name has none."""
    labels = as_pandas(labels)
    if isinstance(labels, pd.DataFrame) and labels.shape[1] == 1:
        labels = labels.iloc[:, 0]
    labels = pd.Series(labels) if isinstance(labels, dict) else labels
    if np.ndim(labels) != 1:
        raise ValueError("labels is one value for each row, as a Series, a dict or an array.")
    if isinstance(labels, pd.Series) and views.index is not None:
        if labels.index.equals(views.index):
            return labels
        if not (is_default(views.index) and is_default(labels.index)):
            require_unique(labels.index, "labels", "row label")
            if not views.index.isin(labels.index).any():
                raise ValueError(
                    f"labels has the rows {listing(labels.index, 3)}, and the views have "
                    f"{listing(views.index, 3)}: none is in both."
                )
            return labels.convert_dtypes(convert_floating=False).reindex(views.index)
    if views._reordered:
        raise ValueError(
            "The views differ in their rows, so labels cannot go by position. Give a Series "
            "indexed like the views."
        )
    if len(labels) != len(views):
        raise ValueError(f"There are {len(labels):,} labels for {len(views):,} rows.")
    return pd.Series(labels)


def _points(
    ax: Axes, points: np.ndarray, labels: pd.Series | None
) -> tuple[np.ndarray, list[tuple[Artist, str]]]:
    """Draw the rows, and give each one's colour and the entries of a legend."""
    dots: dict[str, Any] = {"s": np.clip(6000 / len(points), 5, 26), "lw": 0, "alpha": 0.85}
    colours = to_rgba_array([style.BLUE if labels is None else style.GREY] * len(points))
    x, y = points.T
    if labels is None:
        ax.scatter(x, y, color=style.BLUE, **dots)
        return colours, []
    known = labels.notna().to_numpy()
    entries: list[tuple[Artist, str]] = []
    if _is_measurement(labels):
        values = labels[known].to_numpy(float)
        drawn = ax.scatter(x[known], y[known], c=values, cmap="viridis", **dots)
        colours[known] = drawn.to_rgba(values)
        style.colour_bar(ax, drawn, _title(labels))
    else:
        classes = _classes(labels)
        codes = level_codes(labels, classes)
        for code, name in enumerate(style.short_names(classes)):
            colour, marker = style.colour_and_marker(code)
            ax.scatter(x[codes == code], y[codes == code], color=colour, marker=marker, **dots)
            colours[codes == code] = to_rgba_array(colour)
            entries.append((Line2D([], [], color=colour, marker=marker, ls=""), name))
    if not known.all():
        ax.scatter(
            x[~known], y[~known], color=style.GREY, marker="x", s=dots["s"], lw=0.6, zorder=0.9
        )
        entries.append((Line2D([], [], color=style.GREY, marker="x", ls=""), "no label"))
    return colours, entries


def _key(ax: Axes, entries: list[tuple[Artist, str]], labels: pd.Series | None) -> None:
    if labels is None or not entries:
        return
    if _is_measurement(labels):  # the colour bar has the legend's usual place
        style.legend(ax, entries, loc="lower left", bbox_to_anchor=(0.98, 1))
    else:
        style.legend(ax, entries, _title(labels))


def _room_for_key(labels: pd.Series | None) -> float:
    if labels is None or _is_measurement(labels):
        return 0.0 if labels is None else 1.0
    names = [*style.short_names(_classes(labels)), "no label"]
    return -(-len(names) // style.LEGEND_ROWS) * (0.5 + style.room_for([*names, _title(labels)]))


def _title(labels: pd.Series) -> str:
    return "" if labels.name is None else style.short(labels.name)


def _is_measurement(labels: pd.Series) -> bool:
    """Numbers are a scale, unless they are a few whole ones."""
    if labels.dtype.kind not in "iuf":
        return False
    return bool((labels.dropna() % 1).any() or labels.nunique() > MOST_WHOLE_NUMBERS)


def _classes(labels: pd.Series) -> list[Any]:
    classes = list(find_levels(labels))
    if len(classes) > MOST_CLASSES:
        raise ValueError(
            f"labels has {len(classes):,} classes, and {MOST_CLASSES} is the most that colours "
            "and markers tell apart. Group the rarer ones."
        )
    if isinstance(labels.dtype, pd.CategoricalDtype):
        return [c for name in labels.cat.categories if (c := plain(name)) in classes]
    return [int(c) if isinstance(c, float) and c.is_integer() else c for c in classes]


def _regions(ax: Axes, centres: np.ndarray, draws: np.ndarray, colours: np.ndarray) -> None:
    """The Gaussian ellipse of each row's draws, (draws, rows, 2)."""
    centred = draws - draws.mean(0)
    variances, axes = np.linalg.eigh(np.einsum("dri,drj->rij", centred, centred) / len(draws))
    radii = np.sqrt(variances.clip(0) * chi2.ppf(LEVEL, 2))
    angles = np.degrees(np.arctan2(axes[:, 1, 0], axes[:, 0, 0]))
    ellipses = EllipseCollection(
        2 * radii[:, 0],
        2 * radii[:, 1],
        angles,
        units="xy",
        offsets=centres,
        offset_transform=ax.transData,
        facecolors="none",
        edgecolors=colours,
        linewidths=0.6,
        alpha=0.4,
        zorder=0.8,
    )
    ax.add_collection(ellipses, autolim=False)
    reach = np.hypot(*(axes * radii[:, None]).transpose(2, 0, 1))
    ax.update_datalim(np.r_[centres - reach, centres + reach])
    ax.autoscale_view()
