"""One calm look, set on each artist so that matplotlib's global settings stay as they are."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.cm import ScalarMappable
from matplotlib.colorbar import Colorbar
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter

COLOURS = (
    *("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#000000"),  # Okabe and Ito
    *("#882255", "#DDCC77", "#332288"),  # Tol's muted set
)
BLUE, ORANGE, LIGHT_BLUE = COLOURS[0], COLOURS[1], "#9CCFEE"
INK, GREY, PALE = "#2B2B2B", "#8C8C8C", "#E4E4E4"
MARKERS = "os^DvP"
SMALL = 9
LEGEND_ROWS = 20
NAME_LENGTH, LONGEST_NAME = 26, 52

# What the user named is shown letter for letter, and never read as mathtext or TeX.
PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False}

_off_screen = ContextVar("off_screen", default=False)


@contextmanager
def off_screen() -> Iterator[None]:
    """Make new figures without pyplot, so that no window or notebook shows or keeps them."""
    token = _off_screen.set(True)
    try:
        yield
    finally:
        _off_screen.reset(token)


def colour_and_marker(number: int) -> tuple[str, str]:
    """Colours repeat after ten, and the marker changes each time they do."""
    lap, step = divmod(number, len(COLOURS))
    return COLOURS[step], MARKERS[lap % len(MARKERS)]


def panel(ax: Axes | None, width: float = 6.4, height: float = 3.8) -> Axes:
    """``ax`` in this style, or else the axes of a new figure of this size in inches."""
    if ax is None:
        if _off_screen.get():
            figure = Figure((width, height), layout="compressed")
        else:
            from matplotlib import pyplot

            figure = pyplot.figure(figsize=(width, height), layout="compressed")
        ax = figure.add_subplot()
    ax.spines[["top", "right"]].set_visible(False)
    ax.spines[["left", "bottom"]].set_color(GREY)
    ax.tick_params(color=GREY, labelsize=SMALL, length=3)
    ax.set_axisbelow(True)
    return ax


def unframe(ax: Axes) -> None:
    ax.spines[:].set_visible(False)
    ax.tick_params(length=0)
    ax.grid(False)


def describe(ax: Axes, title: str, x: str = "", y: str = "") -> Axes:
    ax.set_title(title, loc="left", fontsize=11, **PLAIN)
    ax.set_xlabel(x, fontsize=SMALL + 1, **PLAIN)
    ax.set_ylabel(y, fontsize=SMALL + 1, **PLAIN)
    return ax


def say(ax: Axes | None, title: str, message: str) -> Axes:
    """A sentence in place of a plot that has nothing to show."""
    ax = panel(ax, height=1.4)
    ax.text(0.5, 0.5, message, ha="center", va="center", transform=ax.transAxes, **PLAIN)
    ax.set(xticks=[], yticks=[])
    unframe(ax)
    return describe(ax, title)


def percent() -> FuncFormatter:
    return FuncFormatter(lambda share, _: f"{100 * share:g}%")


def short(name: Any, length: int = NAME_LENGTH) -> str:
    """A name on one line, with its middle cut out if it is long."""
    text = " ".join(str(name).split())
    return text if len(text) <= length else f"{text[: length // 2]}…{text[1 - length // 2 :]}"


def short_names(names: Iterable[Any]) -> list[str]:
    """Names cut no shorter than tells them apart."""
    names = list(names)
    for length in range(NAME_LENGTH, LONGEST_NAME + 1, 2):
        cut = [short(name, length) for name in names]
        if len(set(cut)) == len(set(map(str, names))):
            return cut
    return [f"{short(name)} ({position})" for position, name in enumerate(names)]


def short_among(name: str, names: Iterable[str]) -> str:
    names = list(names)
    return short_names(names)[names.index(name)]


def room_for(names: Iterable[str]) -> float:
    """About how many inches the longest of these names takes."""
    return 0.075 * max(map(len, names), default=0)


def name_ticks(axis: Axis, names: Sequence[str], most: int = 60, **text: Any) -> None:
    """Put names at 0, 1, 2, ..., or at every few of those if there are over ``most``."""
    step = -(-len(names) // most)
    axis.set_ticks(np.arange(len(names))[::step], names[::step], **text, **PLAIN)


def legend(ax: Axes, entries: Iterable[tuple[Artist, str]], title: str = "", **place: Any) -> None:
    """A legend to the right of the axes, where it hides nothing."""
    handles, names = zip(*entries, strict=True)
    # The names go in afterwards, as matplotlib can drop one that starts with an underscore.
    box = ax.legend(
        handles,
        [""] * len(names),
        **(place or {"loc": "upper left", "bbox_to_anchor": (1, 1)}),
        ncols=-(-len(names) // LEGEND_ROWS),
        columnspacing=0.8,
        frameon=False,
        fontsize=SMALL,
        title=title,
        title_fontsize=SMALL,
        alignment="left",
        handlelength=1.5,
        labelspacing=0.5 if len(names) < 13 else 0.2,
    )
    for text, name in zip([box.get_title(), *box.get_texts()], [title, *names], strict=True):
        text.set(text=name, **PLAIN)


def colour_bar(ax: Axes, colours: ScalarMappable, title: str, **options: Any) -> Colorbar:
    """A key beside the axes. It is their child, so clearing them removes it."""
    bar = ax.figure.colorbar(colours, cax=ax.inset_axes((1.03, 0, 0.025, 1)), **options)
    bar.set_label(title, fontsize=SMALL, **PLAIN)
    bar.ax.tick_params(color=GREY, labelsize=SMALL, length=3)
    bar.ax.spines[:].set_visible(False)
    return bar
