"""The course of a fit."""

from __future__ import annotations

from typing import Any

import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from sklearn.utils.validation import check_is_fitted

from vpcca.plots import style

CURVES = {
    "elbo": ("training ELBO", style.BLUE),
    "held_out_elbo": ("held-out ELBO", style.ORANGE),
    "objective": ("MAP objective", style.BLUE),
    "log_joint": ("log joint", style.COLOURS[2]),
}
FIRST_STEPS = 0.05  # the share of the steps that may fall below the axes


def training_curve(fit: Any, *, ax: Axes | None = None) -> Axes:
    """The objective at each epoch or sweep. ``fit`` may also be the records of a running fit."""
    title = "Training"
    if isinstance(fit, list | pd.DataFrame):
        history = pd.DataFrame(fit)
    else:
        check_is_fitted(fit)
        history = fit.history_
    history = history.set_axis(range(1, len(history) + 1))
    curves = history.filter(list(CURVES)).dropna(axis=1, how="all")
    if curves.empty:
        return style.say(ax, "Training", "This fit recorded no training steps.")

    ax = style.panel(ax, width=7.2)
    entries: list[tuple[Artist, str]] = []
    for column, values in curves.items():
        name, colour = CURVES[str(column)]
        (line,) = ax.plot(values, color=colour, marker="." if len(curves) < 30 else "")
        entries.append((line, name))
    if "held_out_objective" in history:
        best = history["held_out_objective"].idxmax()
        entries.append((ax.axvline(best, color=style.GREY, ls=":"), "best held-out\nobjective"))
    _zoom_past_the_start(ax, curves)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    ax.ticklabel_format(axis="y", useOffset=False)
    style.legend(ax, entries)
    return style.describe(ax, title, "step (an epoch, a sweep or a block of updates)", "nats a row")


def _zoom_past_the_start(ax: Axes, curves: pd.DataFrame) -> None:
    """The first few values can be so low that the rest would look flat."""
    low, high = curves.iloc[int(FIRST_STEPS * len(curves)) :].min().min(), curves.max().max()
    if high > low and ax.get_ylim()[0] < low - (high - low):
        ax.set_ylim(low - (high - low), high + (high - low) / 10)
