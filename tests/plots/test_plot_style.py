"""Every plot leaves global settings alone, keeps names as text and has room for them."""

from itertools import combinations

import matplotlib
import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib import pyplot
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.text import Text

from vpcca import Views, plots
from vpcca.plots.style import LONGEST_NAME, _off_screen, short_names

NAMES = [r"_cost $\nosuch^$", *(f"DNA methylation at enhancers, replicate {i}" for i in range(5))]
FIRST = NAMES[0]
LABELS = pd.Series([rf"_memory T cell $\nosuch^$ type {i % 24}" for i in range(400)], name=FIRST)
PLOTS = {
    "training_curve": lambda fit, views, **to: plots.training_curve(fit, **to),
    "missing_data": lambda fit, views, **to: plots.missing_data(views, **to),
    "correlations": plots.correlations,
    "variance_explained": plots.variance_explained,
    "top_loadings": lambda *given, **to: plots.top_loadings(*given, FIRST, **to),
    "latents": lambda *given, **to: plots.latents(*given, LABELS, **to),
    "prior_posterior": lambda *given, **to: plots.prior_posterior(*given, f"noise_{FIRST}", **to),
    "predictive_check": lambda *given, **to: plots.predictive_check(*given, FIRST, 0, **to),
    "calibration": lambda fit, views, **to: plots.calibration(fit, views[:30], **to),
}


@pytest.fixture(scope="module")
def crowded(fitted):
    """Six views with awkward names, and fifty factors."""
    rng = np.random.default_rng(0)
    factors = rng.normal(size=(400, 50))
    columns = [rf"ENSG{j:011d} $\nosuch^$ histocompatibility complex" for j in range(30)]
    cells = (factors @ rng.normal(size=(50, 30)) + rng.normal(size=(400, 30)) / 3 for _ in NAMES)
    views = Views({n: pd.DataFrame(x, columns=columns) for n, x in zip(NAMES, cells, strict=True)})
    fit = fitted("sparse", views, n_factors=50, max_iter=10)
    assert len(fit.active_) == 50
    return fit, views


def text_boxes(figure, monkeypatch):
    """Where each text that is really drawn lies."""
    canvas, boxes, draw = FigureCanvasAgg(figure), {}, Text.draw

    def note(text, renderer):
        if text.get_visible() and text.get_text():
            boxes[text] = text.get_window_extent(renderer).padded(-0.5)
        draw(text, renderer)

    monkeypatch.setattr(Text, "draw", note)
    canvas.draw()
    return boxes


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", PLOTS)
def test_no_text_overlaps_is_cut_off_or_is_read_as_maths(crowded, name, monkeypatch):
    before, seed = dict(matplotlib.rcParams.copy()), torch.get_rng_state()
    ax = PLOTS[name](*crowded)
    assert dict(matplotlib.rcParams.copy()) == before
    assert torch.equal(torch.get_rng_state(), seed)
    boxes = text_boxes(ax.figure, monkeypatch)  # mathtext would raise at \nosuch
    page = ax.figure.bbox
    assert [
        t for t, box in boxes.items() if not all(page.contains(*p) for p in box.corners())
    ] == []
    assert [(a, b) for a, b in combinations(boxes, 2) if boxes[a].overlaps(boxes[b])] == []
    assert ax.get_position().width * ax.figure.get_figwidth() > 3.5


@pytest.mark.parametrize("name", PLOTS)
def test_a_plot_draws_on_the_axes_it_is_given(crowded, name):
    left, right = Figure().subplots(1, 2)
    assert PLOTS[name](*crowded, ax=right) is right
    assert right.has_data()
    assert left.figure.axes == [left, right]


def test_a_name_with_an_underscore_stays_in_the_legend(crowded):
    assert PLOTS["calibration"](*crowded).get_legend().get_texts()[0].get_text() == FIRST


def test_pyplot_gets_the_figure_unless_it_is_off_screen(sparse):
    before = pyplot.get_fignums()
    plots.training_curve(sparse)
    assert pyplot.get_fignums() == before
    _off_screen.set(False)
    figure = plots.training_curve(sparse).figure
    assert pyplot.gcf() is figure
    pyplot.close(figure)


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.lists(st.tuples(st.integers(0, 60), st.text(max_size=3), st.integers(0, 60)), max_size=6))
def test_shortened_names_can_be_told_apart(parts):
    names = list({"x" * before + middle + "x" * after for before, middle, after in parts})
    cut = short_names(names)
    assert len(set(cut)) == len(names)
    assert all(len(name) <= LONGEST_NAME for name in cut)
