"""Grids of images: reconstructions, draws across views, and swaps of what is shared."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from vpcca.data import Dataset, ViewSchema
from vpcca.diagnostics.probes import SEED, is_deep, some_rows
from vpcca.estimators.checks import check_count
from vpcca.inference.draws import Forecast
from vpcca.inference.sparse.predictive import factor_means
from vpcca.model.batch import Batch
from vpcca.plots import style

MOST_TILES = 30  # along a side
HOLE = (0.90, 0.62, 0.0, 1.0)  # orange, which no grey picture has

Strip = tuple[str, np.ndarray]  # a name, and tiles shaped (columns, height, width, RGBA)


def image_views(fit: Any) -> list[str]:
    """The views that were fitted as pictures."""
    views = fit.schema_.views
    return [name for name, view in views.items() if len(view.shape) > 1 and view.levels is None]


def reconstructions(
    fit: Any, views: Any, n: int = 10, *, covariates: Any = None, ax: Axes | None = None
) -> Axes:
    """Each image view of ``n`` rows, above its reconstruction. Missing pixels are orange."""
    _check_tiles(n=n)
    data = _fullest(some_rows(fit, views, covariates), image_views(fit), n)
    names = [view for view in image_views(fit) if data.present(view).any()]
    if not names:
        raise ValueError("None of the views given is shaped (rows, height, width), as images are.")
    strips = []
    for view, name in zip(names, style.short_names(names), strict=True):
        has = data.present(view)
        # A row that lacks the view has nothing to reconstruct.
        predicted = np.full_like(truth := _observed(data, view), np.nan)
        predicted[has] = fit.predict(data.subset(has), view)
        strips += [(name, _tiles(truth, truth)), ("reconstructed", _tiles(predicted, truth))]
    return style.describe(_grid(ax, strips, range(2, len(strips), 2)), "Reconstructions")


def cross_view_draws(
    fit: Any,
    views: Any,
    view: str,
    n: int = 10,
    n_draws: int = 4,
    *,
    covariates: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """Posterior draws of an image view from the other views alone, without pixel noise."""
    _check_tiles(n=n, n_draws=n_draws)
    data, target = some_rows(fit, views, covariates), _image_view(fit, view)
    data = _fullest(data, data.names, n)
    if not set(data.names) - {view}:
        raise ValueError(f"To draw {view!r} from the other views, give at least one of them.")
    with fit._drawing(SEED):
        batch = data.batch().without(view).to(fit._device)
        drawn = _pictures(target, fit._forecaster(n_draws, common=False)(batch, [view])[view])
    truth = _observed(data, view)
    scale = truth if data.present(view).any() else drawn
    strips = []
    for other in image_views(fit):
        if other != view and data.present(other).any():
            given = _observed(data, other)
            strips.append((f"given {style.short(other)}", _tiles(given, given)))
    breaks = [len(strips), len(strips) + n_draws]
    strips += [(f"draw {i}", _tiles(images, scale)) for i, images in enumerate(drawn, 1)]
    if data.present(view).any():
        strips.append(("truth, not given", _tiles(truth, truth)))
    title = f"{style.short(view)}, drawn from the other views"
    return style.describe(_grid(ax, strips, breaks), title)


def swaps(
    fit: Any, views: Any, view: str, n: int = 7, *, covariates: Any = None, ax: Axes | None = None
) -> Axes:
    """An image view decoded from one row's shared latents and another row's private ones.

    The top and left edges are the rows' own images, and the diagonal reconstructs them.
    """
    _check_tiles(n=n)
    data, target = some_rows(fit, views, covariates), _image_view(fit, view)
    if not data.present(view).any():
        raise ValueError(f"The private latents of {view!r} come from that view, so give it too.")
    data = _fullest(data.subset(data.present(view)), data.names, n)
    with fit._drawing(SEED):
        swap = _swap_deep if is_deep(fit) else _swap_sparse
        mixed = _pictures(target, swap(fit, data.batch().to(fit._device), view))
    truth = _observed(data, view)
    edge = _tiles(truth, truth)
    strips = [("", np.concatenate([np.zeros_like(edge[:1]), edge]))]
    strips += [("", np.concatenate([edge[[i]], _tiles(row, truth)])) for i, row in enumerate(mixed)]
    ax = _grid(ax, strips, [1], [1])
    ax.xaxis.set_label_position("top")
    title = f"Shared and private in {style.short(view)}"
    return style.describe(ax, title, "shared latents from", "private latents from")


def _swap_deep(fit: Any, batch: Batch, view: str) -> Forecast:
    """Entry (i, j) has the posterior means of row i's ε and of row j's φ."""
    model, means = fit.model_, fit.guide_.means(batch) | fit.guide_.loading_means()
    crossed = {"phi": means["phi"][None], f"eps_{view}": means[f"eps_{view}"][:, None]}
    return Forecast(*model.decode(view, model.mix(view, means | crossed), batch.covariates))


def _swap_sparse(fit: Any, batch: Batch, view: str) -> Forecast:
    """Entry (i, j) has row j's factors if two views use them, and else row i's."""
    means = factor_means(fit.guide_, batch).float()
    columns = fit._structure.columns[fit.active_.sum(axis=1).to_numpy() > 1]
    factors = means[:, None].repeat(1, len(means), 1)
    factors[..., columns] = means[:, columns]
    parameters = fit.guide_.summaries()[view].mean
    return Forecast(parameters.predictor(factors, batch.covariates), parameters.noise)


def _fullest(data: Dataset, views: Sequence[str], n: int) -> Dataset:
    """``n`` random rows of those that have the most of these views."""
    count = sum((data.present(view) for view in views), np.zeros(len(data)))
    order = np.lexsort([np.random.default_rng(SEED).random(len(data)), -count])
    return data.subset(np.sort(order[:n]))


def _check_tiles(**counts: int) -> None:
    for name, count in counts.items():
        check_count(name, count)
        if count > MOST_TILES:
            raise ValueError(f"{name} is at most {MOST_TILES}, as no more images fit in a grid.")


def _image_view(fit: Any, view: str) -> ViewSchema:
    target = fit.schema_.view(view)
    if view not in image_views(fit):
        raise ValueError(f"View {view!r} was not fitted as images, shaped (rows, height, width).")
    return target


def _observed(data: Dataset, view: str) -> np.ndarray:
    return data.schema.view(view).restore(data.matrix(view))


def _pictures(view: ViewSchema, forecast: Forecast) -> np.ndarray:
    """The mean image of each draw, (draws, rows, *shape)."""
    return view.restore(view.likelihood.rows(*forecast).mean)


def _tiles(images: np.ndarray, like: np.ndarray) -> np.ndarray:
    """Images as RGBA, with black and white at the least and greatest value of ``like``.

    Three channels are red, green and blue. Any other number is averaged to grey.
    """
    low, high = np.nanmin(like), np.nanmax(like)
    channels = ((images - low) / ((high - low) or 1)).reshape(len(images), -1, *images.shape[-2:])
    if channels.shape[1] != 3:
        channels = channels.mean(1, keepdims=True).repeat(3, 1)
    tiles = np.concatenate([channels.clip(0, 1), np.ones_like(channels[:, :1])], 1)
    tiles = tiles.transpose(0, 2, 3, 1)
    tiles[np.isnan(tiles).any(-1)] = HOLE
    return tiles


def _grid(
    ax: Axes | None,
    strips: Sequence[Strip],
    row_breaks: Sequence[int] = (),
    column_breaks: Sequence[int] = (),
) -> Axes:
    """One image a tile, each in a unit square, with a wider gap before each break."""
    names, n_columns = [name for name, _ in strips], len(strips[0][1])
    ys, xs = _places(len(strips), row_breaks), _places(n_columns, column_breaks)
    inches = min(0.55, 9 / max(xs[-1], ys[-1], 1))
    width = max(inches * (xs[-1] + 1) + style.room_for(names) + 0.5, 4.4)
    ax = style.panel(ax, width, inches * (ys[-1] + 1) + 0.65)
    for y, (_, tiles) in zip(ys, strips, strict=True):
        dy, dx = 0.47 * np.array(tiles.shape[1:3]) / max(tiles.shape[1:3])
        for x, tile in zip(xs, tiles, strict=True):
            ax.imshow(tile, extent=(x - dx, x + dx, y + dy, y - dy), interpolation="nearest")
    ax.set(xlim=(-0.5, xs[-1] + 0.5), ylim=(ys[-1] + 0.5, -0.5), xticks=[])
    ax.set_yticks(ys, names, **style.PLAIN)
    style.unframe(ax)
    return ax


def _places(count: int, breaks: Sequence[int]) -> np.ndarray:
    return np.arange(count) + 0.25 * np.isin(np.arange(count), [b for b in breaks if b]).cumsum()
