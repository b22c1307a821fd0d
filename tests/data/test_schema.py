import tracemalloc
import warnings

import numpy as np
import pandas as pd
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse, stats

from vpcca.data import Schema, Views, scaled, stored
from vpcca.data.summary import summarise
from vpcca.likelihoods import Likelihood, Normal


def counts_with_holes(n_rows=150):
    rng = np.random.default_rng(0)
    cells = rng.poisson(1.0, (n_rows, 5)).astype(float)
    cells[:, 3] = 0
    cells[rng.random(cells.shape) < 0.1] = np.nan
    cells[7] = np.nan
    return cells


def standardised(cells):
    return (cells - np.nanmean(cells, 0)) / np.nanstd(cells, 0)


def mapped(cells, folder):
    np.save(folder / "x.npy", cells)
    return np.load(folder / "x.npy", mmap_mode="r")


def backed(cells, folder):
    anndata = pytest.importorskip("anndata")
    anndata.AnnData(cells).write_h5ad(folder / "x.h5ad")
    return anndata.read_h5ad(folder / "x.h5ad", backed="r")


CONTAINERS = {
    "array": lambda x, _: x,
    "lists with None": lambda x, _: np.where(np.isnan(x), None, x).tolist(),
    "masked": lambda x, _: np.ma.masked_array(np.nan_to_num(x, nan=99).astype(int), np.isnan(x)),
    "tensor": lambda x, _: torch.tensor(x, requires_grad=True).bfloat16(),
    "sparse tensor": lambda x, _: torch.tensor(x).to_sparse(),
    "nullable": lambda x, _: pd.DataFrame(x).astype("Int64").astype({0: "Float32"}),
    "objects": lambda x, _: pd.DataFrame(x).astype("Int64").astype(object),
    "sparse table": lambda x, _: pd.DataFrame(x).astype(pd.SparseDtype(float, 0)),
    "csr": lambda x, _: sparse.csr_matrix(x),
    "coo": lambda x, _: sparse.coo_array(x),
    "memory map": mapped,
    "backed dense": backed,
    "backed csr": lambda x, folder: backed(sparse.csr_matrix(x), folder),
    "backed csc": lambda x, folder: backed(sparse.csc_matrix(x), folder),
}


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("container", CONTAINERS)
def test_every_container_gives_the_same_batches(container, streamed, tmp_path, monkeypatch):
    if streamed:
        monkeypatch.setattr(stored, "BLOCK_CELLS", 1)
        for limit in (
            "BLOCK_CELLS",
            "LARGE_CELLS",
            "CACHED_CELLS_IF_DENSE",
            "CACHED_CELLS_OTHERWISE",
        ):
            monkeypatch.setattr(scaled, limit, 1)
    cells = counts_with_holes()
    views = {"x": CONTAINERS[container](cells, tmp_path)}
    data = Schema.learn(views, likelihoods={"x": "normal"}).read(views)
    expected = standardised(cells[:, [0, 1, 2, 4]])
    np.testing.assert_allclose(data.matrix("x"), expected, atol=1e-12)
    np.testing.assert_allclose(data.matrix("x", [-2, -1]), expected[-2:], atol=1e-12)
    assert list(np.flatnonzero(~data.present("x"))) == [7]

    for _ in range(scaled.PASSES_UNCACHED):
        np.testing.assert_allclose(data.batch().views["x"][0], np.nan_to_num(expected), atol=1e-6)
    rows = np.array([140, 3, 7, 3, 70])
    values, mask = data.subset(slice(1, None)).batch(rows - 1).views["x"]
    assert values.dtype == torch.float32
    np.testing.assert_allclose(values, np.nan_to_num(expected[rows]), atol=1e-6)
    np.testing.assert_array_equal(mask, ~np.isnan(expected[rows]))
    np.testing.assert_array_equal(
        data.fill("x", np.full(cells.shape, -1)), np.nan_to_num(cells, nan=-1)
    )


def test_a_large_sparse_view_is_never_made_dense():
    matrix = sparse.random_array((20_000, 2_000), density=0.001, format="csr", rng=0)
    tracemalloc.start()
    batch = Schema.learn([matrix]).read([matrix]).batch(np.arange(0, 20_000, 100))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert batch.views["view1"].mask is None
    assert peak < 20_000 * 2_000 / 4


@pytest.mark.parametrize("container", ["csr", "backed csr", "backed csc"])
def test_sparse_rows_are_the_modelled_columns_as_given(container, tmp_path):
    cells = counts_with_holes()
    views = {"x": CONTAINERS[container](cells, tmp_path), "dense": cells}
    data = Schema.learn(views, likelihoods=dict.fromkeys(views, "poisson")).read(views)
    for rows in [1, 2, 4, 7], [149, 0]:
        found = data.sparse_rows("x", rows).toarray()
        np.testing.assert_array_equal(found, cells[rows][:, [0, 1, 2, 4]])
    assert data.sparse_rows("dense") is None


@pytest.mark.parametrize("container", ["backed dense", "backed csr"])
def test_a_slice_of_a_backed_file_stays_on_disk(container, tmp_path):
    cells = counts_with_holes()
    part = CONTAINERS[container](cells, tmp_path)[np.arange(150) >= 100, ["4", "1"]]
    other = pd.DataFrame({"y": np.arange(110.0)}, [str(row) for row in range(110)])
    views = Views({"other": other, "x": part})
    assert views.stored["x"].values.shape == cells.shape
    assert list(views.stored["x"].columns) == ["4", "1"]
    expected = np.where(np.arange(150)[:, None] >= 100, cells[:, [4, 1]], np.nan)
    data = Schema.learn(views, likelihoods={"x": "poisson"}).read(views)
    np.testing.assert_array_equal(data.matrix("x"), expected)
    assert len(Views({"x": part}, covariates=np.arange(50)).covariates) == 50


@pytest.mark.parametrize("offset", [0, 30, 1e6])
@pytest.mark.parametrize("scale", [1e-40, 1, 1e31])
def test_a_large_view_is_scaled_as_well_in_float32(offset, scale, monkeypatch):
    monkeypatch.setattr(scaled, "LARGE_CELLS", 1)
    cells = (scale * np.random.default_rng(0).normal(offset, size=(200, 3))).astype(np.float32)
    values = Schema.learn([cells])([cells]).views["view1"].values
    np.testing.assert_allclose(values, standardised(cells.astype(float)), atol=3e-6)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.integers(0, 1000), st.integers(1, 30), st.sampled_from([np.asarray, sparse.csr_array]))
def test_block_statistics_match_numpy(seed, size, container):
    rng = np.random.default_rng(seed)
    cells = rng.normal(3, 2, (30, 4)) * (rng.random((30, 4)) < [0.2, 0.6, 1, 1])
    cells[1:][rng.random((29, 4)) < 0.4] = np.nan
    summary = summarise((container(cells[i : i + size]) for i in range(0, 30, size)), 4)
    found = summary.mean, summary.variance, summary.low, summary.high
    expected = [statistic(cells, 0) for statistic in (np.nanmean, np.nanvar, np.nanmin, np.nanmax)]
    np.testing.assert_allclose(found, expected, atol=1e-12)


def test_a_huge_offset_costs_no_digits():
    cells = np.random.default_rng(0).normal(size=(200, 3))
    views = {"x": cells * [1e-3, 1, 1e3] + 1e4}
    schema = Schema.learn(views)
    values = schema(views).views["x"].values
    np.testing.assert_allclose(values, standardised(cells), atol=1e-6)
    np.testing.assert_allclose(
        schema.view("x").restore(values)[:, 0], views["x"][:, 0], atol=1e-9, rtol=0
    )


def test_scaling_by_view_and_of_images_keeps_proportions():
    cells = np.random.default_rng(0).normal(size=(50, 4)) * [1, 2, 3, 0]
    schema = Schema.learn({"table": cells, "image": cells.reshape(50, 2, 2)}, scale="view")
    np.testing.assert_allclose(schema.view("table").scale, [np.sqrt(cells.var(0)[:3].mean())] * 3)
    np.testing.assert_allclose(schema.view("image").scale, [cells.std()] * 4)
    np.testing.assert_allclose(schema.view("image").center, [cells.mean()] * 4)
    assert [layout.shape for layout in schema.layouts.values()] == [(3,), (2, 2)]


def test_the_jacobian_gives_densities_in_the_users_units():
    cells = counts_with_holes()[:, :3] * [0.01, 1, 300] + 0.5
    schema = Schema.learn({"x": cells})
    batch = schema({"x": cells})
    model_scale = Normal().log_prob(torch.zeros(3), torch.ones(3), batch.views["x"])
    expected = np.nansum(stats.norm.logpdf(cells, np.nanmean(cells, 0), np.nanstd(cells, 0)), 1)
    np.testing.assert_allclose(model_scale + schema.log_jacobian(batch), expected, atol=1e-4)


def test_labels_become_codes_and_come_back():
    table = pd.DataFrame(
        {"site": ["lung", "gut", None, "skin"], "grade": [3, 1, 1, 3], "arm": ["A"] * 4}
    )
    schema = Schema.learn({"x": table}, likelihoods={"x": "categorical"})
    assert schema.view("x").likelihood.sizes == (3, 2)
    data = schema.read({"x": table[["grade", "arm", "site"]]})
    np.testing.assert_array_equal(data.matrix("x"), [[1, 1], [0, 0], [np.nan, 0], [2, 1]])
    filled = data.fill("x", schema.view("x").restore(np.zeros((4, 2))))
    assert filled.to_numpy().tolist() == table.fillna("gut").to_numpy().tolist()
    with pytest.raises(ValueError, match="'x', column 'site' holds 'eye'"):
        schema.read({"x": table.replace("gut", "eye")})


def test_a_vector_stays_a_vector():
    age = pd.Series([30.0, 50.0, np.nan], list("abc"))
    schema = Schema.learn({"age": age})
    filled = schema.read({"age": age}).fill("age", schema.view("age").restore(np.zeros((3, 1))))
    pd.testing.assert_series_equal(filled, age.fillna(40).rename("age"))


def test_a_stray_word_is_named_rather_than_the_numbers_read_as_text_beside_it():
    with pytest.raises(ValueError, match=r"column 'dose' holds 'n\.d\.'"):
        Schema.learn({"x": pd.DataFrame({"dose": ["1.5", "2", "n.d."]})})


@pytest.mark.parametrize("column", [pd.date_range("2020", periods=3), [1j, 2, 3], ["1", "2", "3"]])
def test_dates_complex_numbers_and_quoted_numbers_are_refused(column):
    with pytest.raises(ValueError, match=r"column 'b' holds .* not a number"):
        Schema.learn({"x": pd.DataFrame({"a": [1.0, 2, 3], "b": column})})


def test_a_sparse_matrixs_zeros_are_checked_against_the_support():
    class LogNormal(Likelihood):
        def distribution(self, predictor, noise):
            return dist.LogNormal(predictor, noise)

    with pytest.raises(ValueError, match=r"column 1 holds 0\.0, but the LogNormal .* positive"):
        Schema.learn({"x": sparse.csr_array([[1.0, 0], [2, 3]])}, likelihoods={"x": LogNormal()})


def test_raw_counts_get_one_hint_unless_a_likelihood_was_chosen():
    counts = np.random.default_rng(0).negative_binomial(2, 0.3, (100, 20))
    with pytest.warns(UserWarning, match="'rna' looks like raw counts") as caught:
        Schema.learn({"rna": sparse.csr_array(counts)})
    assert len(caught) == 1
    with warnings.catch_warnings(action="error"):
        Schema.learn({"rna": counts}, likelihoods={"rna": "normal"})


@pytest.mark.parametrize(
    "container", [np.asarray, sparse.csr_array, lambda x: np.where(np.eye(50, 4), np.nan, x)]
)
def test_zeros_and_ones_get_one_hint_unless_a_likelihood_was_chosen(container):
    views = {"mutations": container(np.random.default_rng(0).random((50, 4)) < [0.2, 0.5, 0, 1])}
    with pytest.warns(UserWarning, match="'mutations' holds only 0 and 1.*bernoulli") as caught:
        Schema.learn(views)
    assert len(caught) == 1
    with warnings.catch_warnings(action="error"):
        Schema.learn(views, likelihoods={"mutations": "normal"})
        Schema.learn({"shares": np.linspace(0, 1, 50)})


def test_whole_numbers_that_are_not_counts_get_no_hint():
    rng, shape = np.random.default_rng(0), (200, 8)
    views = {
        "years": rng.integers(1950, 2020, shape),
        "ratings": rng.integers(1, 6, shape),
        "percent": rng.integers(0, 101, shape),
        "genotypes": rng.binomial(2, 0.1, shape),
        "signed": rng.poisson(2, shape) - 1,
        "grey": rng.exponential(80, shape).clip(0, 255).astype(np.uint8),
    }
    with warnings.catch_warnings(action="error"):
        assert all(view.likelihood == Normal() for view in Schema.learn(views).views.values())


def test_wrong_names_and_shapes_are_refused():
    views = Views({"x": np.eye(3)})
    with pytest.raises(ValueError, match=r"no view 'y'.*'x'"):
        Schema.learn(views, likelihoods={"y": "poisson"})
    with pytest.raises(ValueError, match=r"shape \(2,\).*shape \(3,\)"):
        Schema.learn(views).read({"x": np.eye(2)})
    with pytest.raises(ValueError, match="'x' has nothing to model"):
        Schema.learn({"x": np.ones((3, 2))})


@pytest.mark.parametrize("likelihood", ["normal", "poisson", "categorical"])
@pytest.mark.parametrize("dtype", [float, object, pd.SparseDtype(float, 0)])
def test_a_lacking_column_is_a_column_of_missing_cells(likelihood, dtype):
    table = pd.DataFrame(np.nan_to_num(counts_with_holes()), columns=list("abcde"))
    schema = Schema.learn({"x": table}, likelihoods={"x": likelihood})
    expected = schema.read({"x": table.assign(a=np.nan, e=np.nan)})
    with pytest.warns(UserWarning, match="'x' lacks the columns 'a', 'e'"):
        found = schema.read({"x": table[["d", "b", "c"]].astype(dtype)})
    assert not found.complete
    np.testing.assert_array_equal(found.matrix("x"), expected.matrix("x"))
    np.testing.assert_array_equal(*(d.fill("x", np.full((150, 5), 9.0)) for d in (found, expected)))


def test_numbered_columns_do_not_say_which_one_is_lacking():
    with pytest.raises(ValueError, match="lacks the columns 2"):
        Schema.learn([pd.DataFrame(np.eye(3))]).read([pd.DataFrame(np.eye(3)[:, 1:])])
