"""Which plots a report has, and how to read them."""

from __future__ import annotations

import base64
import io
from collections.abc import Iterable, Iterator
from typing import Any, cast

from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

from vpcca import plots
from vpcca.data import Dataset, Views
from vpcca.diagnostics import Diagnosis
from vpcca.diagnostics.coverage import across_views
from vpcca.diagnostics.latents import variance_table
from vpcca.diagnostics.probes import is_published, some_rows
from vpcca.pages.markup import Html, tag
from vpcca.plots.images import image_views
from vpcca.plots.predictive import draw_calibration

DPI, SCREEN_DPI = 130, 82
MOST_VIEWS, MOST_LOADINGS, FEATURES = 8, 6, 10


def sections(fit: Any, views: Views, diagnosis: Diagnosis, labels: Any) -> list[Html]:
    data = some_rows(fit, views, None)
    given = [view for view in data.names if data.present(view).any()]
    calibration = diagnosis.ranks, across_views(fit, data)
    with plots.off_screen():
        return [
            *_section(
                "Data and training",
                "The training curve should have levelled off.",
                [plots.missing_data(views), plots.training_curve(fit)],
            ),
            *_section(
                "Factors",
                "A factor that explains variance in several views is shared between them. Its sign "
                "is arbitrary.",
                _factors(fit, views, data, labels),
            ),
            *_section(
                "Loadings",
                "The features that go most with the first factors, each in the view where it "
                "explains most.",
                _loadings(fit, data, given),
            ),
            *_section(
                "Predictions",
                "Calibration should follow the diagonal. Where the observed cells leave the range "
                "of the replicates, another likelihood may suit that view better.",
                [
                    draw_calibration(*calibration, None),
                    *(plots.predictive_check(fit, data, view) for view in given[:MOST_VIEWS]),
                ],
            ),
            *_section(
                "Images",
                "Means of the decoded images, without pixel noise.",
                _images(fit, data, given),
            ),
        ]


def _factors(fit: Any, views: Views, data: Dataset, labels: Any) -> Iterator[Axes]:
    yield plots.variance_explained(fit, data)
    if len(data.names) > 1:
        yield plots.correlations(fit, views)
    yield plots.latents(fit, views, labels)
    yield plots.prior_posterior(fit, data)


def _loadings(fit: Any, data: Dataset, given: list[str]) -> Iterator[Axes]:
    tables = [view for view in given if view not in image_views(fit)]
    if not tables:
        return
    explained = variance_table(fit, data).filter(tables)
    for factor, shares in explained.iloc[:MOST_LOADINGS].iterrows():
        if shares.any():
            yield plots.top_loadings(fit, data, shares.idxmax(), factor, FEATURES)


def _images(fit: Any, data: Dataset, given: list[str]) -> Iterator[Axes]:
    pictures = [view for view in image_views(fit) if view in given]
    if pictures:
        yield plots.reconstructions(fit, data)
    for view in pictures[:2]:
        if len(given) > 1 and not is_published(fit):
            yield plots.cross_view_draws(fit, data, view)
        yield plots.swaps(fit, data, view)


def _section(title: str, guidance: str, drawn: Iterable[Axes]) -> list[Html]:
    images = [_image(ax) for ax in drawn]
    parts = [tag("h2", title), tag("p", guidance), tag("div", *images, class_="plots")]
    return parts if images else []


def _image(ax: Axes) -> Html:
    figure, png = cast(Figure, ax.figure), io.BytesIO()
    figure.set_dpi(DPI)
    FigureCanvasAgg(figure).print_png(png)  # `savefig` would draw it twice
    return tag(
        "img",
        src=f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}",
        alt=ax.get_title("left"),
        width=round(figure.get_figwidth() * SCREEN_DPI),
    )
