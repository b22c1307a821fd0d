"""What the worker process does for the panel. Everything that runs Pyro or matplotlib is here."""

from __future__ import annotations

import io
import time
import warnings
from collections.abc import Mapping
from typing import NamedTuple

from matplotlib.figure import Figure
from sklearn.base import clone

from vpcca import plots
from vpcca.comparison import RowScores, row_scores
from vpcca.data import Views
from vpcca.estimators.base import MultiViewEstimator
from vpcca.inference.monitor import Record
from vpcca.model.priors import PriorChoice
from vpcca.panel.worker import Report

REPORT_SECONDS = 0.1
PICTURE_INCHES, PICTURE_DPI = (4.3, 2.5), 120


class Trained(NamedTuple):
    fit: MultiViewEstimator
    seconds: float
    warnings: list[str]


def train(
    report: Report,
    stage: str,
    start: MultiViewEstimator,
    priors: Mapping[str, PriorChoice] | None,
    views: Views,
) -> Trained:
    """``start.with_priors(**priors).fit(views)``, or a fresh fit of its settings without priors."""
    steps, last_report, last_total = 0, 0.0, 0

    def progress(record: Record, total: int) -> None:
        nonlocal steps, last_report, last_total
        steps, last_total = (steps % total + 1 if total == last_total else 1), total
        if time.monotonic() - last_report > REPORT_SECONDS:
            last_report = time.monotonic()
            values = [f"{name.replace('_', ' ')} {x:,.6g}" for name, x in record.items()][:2]
            report(f"{stage}: step {steps} of at most {total}, {', '.join(values)}", steps / total)

    report(stage, 0)
    began = time.monotonic()
    with warnings.catch_warnings(record=True) as caught:
        fit = clone(start) if priors is None else start.with_priors(**priors)
        fit.fit(views, callback=progress)
    return Trained(fit, time.monotonic() - began, [str(warning.message) for warning in caught])


def score(report: Report, fit: MultiViewEstimator, views: Views) -> RowScores:
    report("Scoring the held-out rows", 1)
    return row_scores(fit, views)


def draw(
    report: Report, fit: MultiViewEstimator, views: Views, site: str, coordinate: int | None
) -> bytes:
    """The site's prior against its posterior, as a PNG."""
    report("Drawing", 1)
    figure = Figure(PICTURE_INCHES, layout="constrained")
    ax = figure.add_subplot()
    plots.prior_posterior(fit, views, site, coordinate, ax=ax).set_title("", loc="left")
    ax.locator_params("x", nbins=4)
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=PICTURE_DPI)
    return picture.getvalue()
