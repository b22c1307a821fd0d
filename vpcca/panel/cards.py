"""The panel's HTML: the table of scores, each fit's picture, and a sketch of the next prior."""

from __future__ import annotations

from base64 import b64encode
from collections.abc import Iterable
from html import escape

import pandas as pd
import torch
from torch.distributions import Distribution, Normal, constraints

from vpcca.comparison import GAPS
from vpcca.panel.families import Choice
from vpcca.panel.trials import Shown, Trial, Trials
from vpcca.plots.style import BLUE, GREY

RED = "#D55E00"
CLEAR = 2  # standard errors
SKETCH_WIDTH, SKETCH_HEIGHT, SKETCH_REACH = 240, 72, 6
HEADINGS = {"log_likelihood": "Log-likelihood", "cross_view_error": "Cross-view error"}
CELL = "padding: 2px 14px 2px 0; text-align: left; line-height: 1.4; overflow-wrap: break-word"
CARD = (
    "flex: 1 1 300px; max-width: 430px; padding: 6px; border-radius: 4px; overflow-wrap: anywhere"
)


def note(text: str, is_error: bool = False) -> str:
    colour = f"color: {RED}" if is_error else "opacity: 0.75"
    return f'<div style="line-height: 1.4; {colour}">{plain(text)}</div>'


def plain(text: str) -> str:
    """Text that stays text: Jupyter would typeset what lies between two dollar signs."""
    return escape(text).replace("$", "<span>$</span>")


def code(text: str) -> str:
    style = "display: block; line-height: 1.4; white-space: pre-wrap; user-select: all"
    return f'<code style="{style}">{escape(text)}</code>'


def score_table(trials: Trials, chosen: int) -> str:
    scores = trials.scores()
    measures = [measure for measure in HEADINGS if measure in scores]
    headings = ["Fit", "Priors", "Time"]
    headings += [text for measure in measures for text in (HEADINGS[measure], "Against fit 0")]
    rows = ["".join(f'<th style="{CELL}">{heading}</th>' for heading in headings)]
    for number, trial in enumerate(trials):
        seconds = "" if trial.seconds is None else f"{trial.seconds:.1f}&nbsp;s"
        cells = [str(number), plain(trial.label), seconds]
        for measure in measures if number in scores.index else ():
            found = scores.loc[number]
            cells += [f"{found[measure]:,.3f}", _gap(found, measure) if number else ""]
        weight = "bold" if number == chosen else "normal"
        rows.append("".join(f'<td style="{CELL}; font-weight: {weight}">{c}</td>' for c in cells))
    explained = f" A gap is clear beyond {CLEAR} standard errors (±)." * (len(scores) > 1)
    table = "".join(f"<tr>{row}</tr>" for row in rows)
    return f"<table>{table}</table>{note(trials.scoring + explained)}"


def pictures(trials: Trials, numbers: Iterable[int], chosen: int, shown: Shown) -> str:
    cards = "".join(_card(number, trials[number], number == chosen, shown) for number in numbers)
    return f'<div style="display: flex; flex-wrap: wrap; gap: 8px; margin-top: 8px">{cards}</div>'


def sketch(choice: Choice) -> str:
    """The density of a prior that is one distribution, beside the standard Normal's."""
    prior = choice.prior()
    if not isinstance(prior, Distribution):
        return ""
    is_real = prior.support is constraints.real
    grid = torch.linspace(-SKETCH_REACH if is_real else 0.01, SKETCH_REACH, SKETCH_WIDTH + 1)
    densities = {GREY: Normal(0.0, 1.0)} if is_real else {}
    curves = {c: d.log_prob(grid).exp().numpy() for c, d in (densities | {BLUE: prior}).items()}
    top = max(max(curve.max() for curve in curves.values()), 1e-9)
    lines = ""
    for colour, curve in curves.items():
        heights = 2 + (SKETCH_HEIGHT - 4) * (1 - curve / top)
        points = " ".join(f"{x},{y:.1f}" for x, y in enumerate(heights))
        lines += f'<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="1.6"/>'
    legend = f"This prior from {grid[0]:.0f} to {SKETCH_REACH}" + ", and N(0, 1) in grey" * is_real
    return f'<svg width="{SKETCH_WIDTH}" height="{SKETCH_HEIGHT}">{lines}</svg>{note(legend)}'


def _gap(scores: pd.Series, measure: str) -> str:
    gap, error = scores[GAPS[measure]], scores[f"{GAPS[measure]}_se"]
    if abs(gap) + error < 1e-4:
        return "the same"
    digits = 2 if error > 0.1 else 3 if error > 0.002 else 4
    verdict = "better" if (gap > 0) == (measure == "log_likelihood") else "worse"
    clear = abs(gap) > CLEAR * error
    size = f"{gap:+,.{digits}f}&nbsp;±&nbsp;{error:,.{digits}f}"
    return f"{size} {verdict if clear else 'unclear'}"


def _card(number: int, trial: Trial, is_chosen: bool, shown: Shown) -> str:
    picture = trial.pictures.get(shown, "Not drawn yet.")
    if isinstance(picture, bytes):
        source = f"data:image/png;base64,{b64encode(picture).decode()}"
        body = f'<img src="{source}" alt="Prior and posterior of fit {number}" width="100%">'
    else:
        body = note(picture)
    warnings = trial.warnings or ["This fit has not converged."] * (not trial.fit.converged_)
    warnings = [text for text in (*warnings, trial.no_score) if text]
    border = f"2px solid {BLUE}" if is_chosen else f"2px solid {GREY}44"
    return (
        f'<div style="{CARD}; border: {border}">'
        f'<div style="line-height: 1.4"><b>Fit {number}</b> {plain(trial.label)}</div>'
        f"{body}{''.join(note(warning, is_error=True) for warning in warnings)}</div>"
    )
