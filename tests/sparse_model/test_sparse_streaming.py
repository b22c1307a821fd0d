"""Fits of data that is not held in memory, with the budget for holding it made small."""

import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from sparse_data import PATTERN, explained, has_pattern, model, punch, simulate

from vpcca.data import Schema
from vpcca.estimators import sparse_blocks
from vpcca.inference.sparse import blocks, predictive, svi
from vpcca.inference.sparse.cells import Dense, Shifted


def stream(monkeypatch, most_rows=300, group_rows=256):
    monkeypatch.setattr(sparse_blocks, "most_held_rows", lambda data: most_rows)
    monkeypatch.setattr(blocks, "MAX_GROUP_ROWS", group_rows)


def mapped(views, folder):
    for name, values in views.items():
        np.save(folder / name, values.astype(np.float32))
    return {name: np.load(folder / f"{name}.npy", mmap_mode="r") for name in views}


@pytest.mark.parametrize("method", ["variational", "map"])
@pytest.mark.parametrize("hidden", [{}, {"cells": 0.2, "whole": 0.2}])
def test_a_streamed_fit_is_the_held_one(monkeypatch, tmp_path, method, hidden):
    views = punch(simulate(1500, (30, 20, 10), PATTERN, noise=1.0)[0], **hidden)
    held = model(method=method).fit(views)
    stream(monkeypatch)
    streamed = model(method=method).fit(mapped(views, tmp_path))
    assert has_pattern(streamed, PATTERN)
    assert streamed.converged_
    assert streamed.history_.iloc[-1, 0] == pytest.approx(held.history_.iloc[-1, 0], abs=0.03)
    assert streamed.score(views) == pytest.approx(held.score(views), abs=0.01)
    gap = streamed.predict({"a": views["a"]}, "b") - held.predict({"a": views["a"]}, "b")
    assert gap.std() < 0.03  # of a standard deviation of 2


@pytest.mark.parametrize("strength", [[0.13], [1, 0.13]])
def test_a_factor_that_only_all_the_rows_reveal_is_found(monkeypatch, strength):
    views, factors = simulate(4000, (60, 40), np.array([strength] * 2), noise=1.0)
    some = model().fit({name: values[:60] for name, values in views.items()})
    assert some.active_.any(axis=1).sum() == len(strength) - 1
    stream(monkeypatch, most_rows=120, group_rows=2000)
    fit = model().fit(views)
    assert fit.active_.any(axis=1).sum() == len(strength)
    assert explained(factors, fit.transform(views)).min() > 0.5


def test_a_view_that_few_rows_have_reaches_the_sample(monkeypatch):
    views, _ = simulate(2000)
    truth, views["b"][20:] = views["b"].copy(), np.nan
    stream(monkeypatch, most_rows=40, group_rows=1000)
    prediction = model().fit(views).predict({"a": views["a"]}, "b")
    assert (prediction - truth).var() < 0.9 * truth.var(0).mean()


def test_a_streamed_fit_never_holds_the_cells(monkeypatch, tmp_path):
    views = mapped(punch(simulate(6000, (300, 200))[0], cells=0.1), tmp_path)
    data = Schema.learn(views).read(views)
    stream(monkeypatch)
    tracemalloc.start()
    cut = sparse_blocks.as_blocks(data, torch.device("cpu"))
    left = cut.less(cut.known, [np.ones((width, 1), np.float32) for width in cut.widths])
    sums = left.project(cut.known, 0)[:, 0]
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < views["a"].nbytes / 3
    np.testing.assert_allclose(sums, -cut.counts[0], rtol=1e-4)


@pytest.mark.parametrize("method", ["variational", "map"])
@pytest.mark.filterwarnings("ignore:.*look like counts")
def test_a_sparse_matrix_gives_the_dense_ones_fit(method):
    views = {name: x * (x > 2.5) for name, x in simulate(400, (40, 30))[0].items()}
    views["b"][:50, 0] = np.nan
    matrices = {name: sparse.csr_array(values) for name, values in views.items()}
    cut = sparse_blocks.as_blocks(Schema.learn(matrices).read(matrices), torch.device("cpu"))
    assert [type(block.read()) for block in cut.groups[0]] == [Shifted, Dense]
    fits = [model(3, method=method).fit(given) for given in (views, matrices)]
    np.testing.assert_allclose(*(fit.predict(views, "a") for fit in fits), atol=0.01)


DEVICES = ["cpu", *["cuda"] * torch.cuda.is_available()]


@given(seed=st.integers(0, 999), kind=st.sampled_from(["array", "sparse", *DEVICES]))
def test_every_kind_of_cells_gives_the_same_products(seed, kind):
    rng = np.random.default_rng(seed)
    values, left, right = (rng.normal(size=shape) for shape in [(5, 4), (5, 2), (4, 2)])
    mask = np.ones((5, 4)) if kind == "sparse" else rng.integers(2, size=(5, 4)) * 1.0
    cells = Dense(values * mask, mask)
    if kind == "sparse":
        cells = Shifted(sparse.csr_array(values + left @ right.T), left, right)
    elif kind != "array":
        cells = cells.to(torch.device(kind))
        np.testing.assert_allclose(cells.T.mask_times(left), mask.T @ left)
    residuals = (values - left @ right.T) * mask
    np.testing.assert_allclose(cells.less(left, right).times(right), residuals @ right)
    np.testing.assert_allclose(cells.T.less(right, left).squares(), (residuals**2).sum(0))


@given(n_batches=st.integers(1, 3000))
def test_the_shortest_svi_fit_sees_every_batch(n_batches):
    windows = svi._windows(n_batches, 4000)[: svi.N_SLOWDOWNS + 1]
    assert set().union(*windows) == set(range(n_batches))


def test_nuts_refuses_large_data_before_reading_it():
    huge = np.broadcast_to(np.float32(np.inf), (1_000_000, 1000))
    with pytest.raises(ValueError, match=r"1,000,000 × 2,000 cells would take about 74\.5 GiB"):
        model(method="nuts").fit({"a": huge, "b": huge})


@pytest.mark.parametrize(("holes", "expected"), [(0.0, 6), (0.2, 1)])
def test_wide_rows_that_share_a_covariance_are_solved_many_at_once(monkeypatch, holes, expected):
    views = punch(simulate()[0], cells=holes)
    fit, sizes, solve = model(3).fit(views), [], predictive.factor_means
    at_once = fit.transform(views)
    monkeypatch.setattr("vpcca.model.batch.CELLS_PER_CHUNK", 10)
    monkeypatch.setattr(
        predictive,
        "factor_means",
        lambda guide, rows: sizes.append(len(rows)) or solve(guide, rows),
    )
    np.testing.assert_allclose(fit.transform(views), at_once, atol=1e-9)
    assert set(sizes) == {expected}
