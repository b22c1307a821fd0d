"""What goes wrong for people who fit such models, each checked on both estimators."""

import os
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pyro
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline

import vpcca
from vpcca import Views

N_ROWS = 120


def make(kind, **settings):
    settings = {"progress": False, "random_state": 0, "device": "cpu", **settings}
    if kind == "sparse":
        return vpcca.SparsePCCA(4, **settings)
    return vpcca.DeepPCCA(2, 2, **{"max_epochs": 4, **settings})


def tables(n_rows=N_ROWS, correlation=0.0):
    """Two views of two shared factors."""
    rng = np.random.default_rng(0)
    loadings = rng.normal(size=(2, 11))
    factors = rng.multivariate_normal([0, 0], [[1, correlation], [correlation, 1]], n_rows)
    cells = factors @ loadings + 0.3 * rng.normal(size=(n_rows, 11))
    table = pd.DataFrame(cells, [f"s{i}" for i in range(n_rows)], [f"c{j}" for j in range(11)])
    return {"a": table.iloc[:, :6].copy(), "b": table.iloc[:, 6:].copy()}


@pytest.fixture(scope="module", params=["sparse", "deep"])
def kind(request):
    return request.param


@pytest.fixture(scope="module")
def fit(kind):
    return make(kind).fit(tables())


def factor_site(kind):
    return "factors" if kind == "sparse" else "phi"


@pytest.mark.parametrize("given", ["ab", "a"])
def test_a_new_row_alone_gives_what_it_gives_in_a_batch(fit, given):
    new = Views({name: view + 0.1 for name, view in tables(20).items()}).select(list(given))
    for method in (
        fit.transform,
        fit.score_samples,
        lambda views: fit.predict(views, "b"),
        lambda views: fit.predict_interval(views, "b")[1],
    ):
        assert_allclose(method(new[[7]]), np.asarray(method(new))[[7]], atol=1e-3)


def test_units_and_offsets_change_only_the_units_of_results(kind, fit):
    views, scale = tables(), np.logspace(-3, 3, 5)
    moved = {"a": views["a"] * np.logspace(3, -3, 6) + 1e4, "b": views["b"] * scale + 1e4}
    other = make(kind).fit(moved)
    assert_allclose(other.transform(moved), fit.transform(views), atol=2e-3)
    predicted = (other.predict({"a": moved["a"]}, "b") - 1e4) / scale
    assert_allclose(predicted, fit.predict({"a": views["a"]}, "b"), atol=5e-3)
    # The scales of each view multiply to 1, so the Jacobian of the change is 1.
    assert other.score(moved, n_draws=4000) == pytest.approx(
        fit.score(views, n_draws=4000), abs=0.05
    )


def test_tables_are_aligned_by_label_and_a_lacking_row_is_a_missing_view(kind):
    views = tables()
    shuffled = {"a": views["a"], "b": views["b"][20:].sample(frac=1, random_state=0)}
    views["b"].iloc[:20] = np.nan
    found, expected = (make(kind).fit(given).impute(given)["b"] for given in (shuffled, views))
    pd.testing.assert_frame_equal(found, expected, atol=1e-5)


def test_columns_are_matched_by_name(fit):
    a = tables()["a"]
    pd.testing.assert_frame_equal(
        fit.predict({"a": a.iloc[:, ::-1]}, "b"), fit.predict({"a": a}, "b")
    )
    with pytest.raises(ValueError, match=r"'a' lacks the columns 'c1'.*unknown columns 'C1'"):
        fit.transform({"a": a.rename(columns={"c1": "C1"})})


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda b: b.to_numpy()[1:], "'a' has 120, 'b' has 119"),
        (lambda b: b.rename(index=str.upper), "'a'.*'b'.*no row label in common"),
        (lambda b: b.rename(index={"s1": "s0"}), "'b' has repeated row labels: 's0'"),
    ],
)
def test_rows_that_cannot_be_aligned_are_an_error(kind, spoil, message):
    views = tables()
    with pytest.raises(ValueError, match=message):
        make(kind).fit({"a": views["a"], "b": spoil(views["b"])})


@pytest.mark.parametrize(
    ("likelihood", "value"),
    [
        ("normal", np.inf),
        ("normal", "high"),
        ("poisson", -1),
        ("negative_binomial", 2.5),
        ("bernoulli", 255),
    ],
)
def test_an_impossible_cell_is_named(kind, likelihood, value):
    views = tables()
    views["b"] = (views["b"] > 0).astype(int).astype(type(value) if value != "high" else object)
    views["b"].loc["s9", "c8"] = value
    with pytest.raises(ValueError, match=f"View 'b', column 'c8' holds '?{value}"):
        make(kind, likelihoods={"b": likelihood}).fit(views)


def test_constant_and_empty_columns_empty_rows_and_nullable_types(kind):
    views = tables()
    views["a"] = views["a"].assign(same=7, empty=np.nan, flag=views["a"].c0 > 0).convert_dtypes()
    views["a"].iloc[3], views["b"].iloc[3] = pd.NA, np.nan
    fit = make(kind).fit(views)
    assert_allclose(fit.transform(views)[3], 0, atol=1e-6)
    assert fit.score_samples(views)[3] == pytest.approx(0, abs=0.05)
    imputed = fit.impute(views)["a"]
    assert imputed["empty"].isna().all()
    assert imputed.drop(columns="empty").notna().all(axis=None)
    assert_array_equal(imputed.c0.drop("s3"), views["a"].c0.drop("s3"))
    b = {"b": views["b"]}
    for result in (imputed, fit.predict(b, "a"), *fit.predict_interval(b, "a"), fit.sample(5)["a"]):
        assert (result["same"] == 7).all()


@pytest.mark.filterwarnings("error:.*counts")
def test_whole_numbers_are_not_taken_for_counts(kind):
    views = tables()
    views["b"] = (1980 + 8 * views["b"]).round().astype(int)
    fit = make(kind).fit(views)
    assert fit.schema_.view("b").likelihood == vpcca.likelihoods.Normal()
    assert (fit.sample(20)["b"] % 1 != 0).any(axis=None)


def test_a_sparse_matrix_with_absent_rows_gives_the_dense_result(kind):
    anndata = pytest.importorskip("anndata")
    views = tables()
    views["b"] = views["b"].clip(lower=0)[30:]
    adata = anndata.AnnData(views["b"])
    adata.X = sparse.csr_matrix(adata.X)
    found, expected = (
        make(kind).fit(given).impute(given)["b"] for given in ({**views, "b": adata}, views)
    )
    pd.testing.assert_frame_equal(found, expected, atol=1e-4)
    assert_array_equal(found[30:], views["b"])


def test_rows_that_lack_a_view_get_finite_latents_and_wider_intervals(kind):
    views = tables(300)
    views["a"] += np.random.default_rng(1).normal(size=views["a"].shape)
    views["b"].iloc[:90] = np.nan
    fit = make(kind, **({"max_epochs": 60} if kind == "deep" else {})).fit(views)
    assert np.isfinite(fit.transform(views)).all()
    lower, upper = fit.predict_interval(views, "b")
    width = (upper - lower).mean(axis=1)
    assert width[:90].mean() > 1.1 * width[90:].mean()


def test_variance_explained_totals_at_most_one():
    rng = np.random.default_rng(0)
    views = {
        name: view.mask(rng.random(view.shape) < 0.3)
        for name, view in tables(correlation=0.9).items()
    }
    totals = make("sparse").fit(views).variance_explained_.sum()
    assert totals.between(0.5, 1).all()


def test_a_learning_rate_that_gives_nan_never_ends_converged(kind):
    views = tables()
    estimator = make(kind, learning_rate=1e12, **({"method": "svi"} if kind == "sparse" else {}))
    try:
        estimator.fit(views)
    except (FloatingPointError, RuntimeError, ValueError) as error:
        assert "learning_rate" in str(error)  # noqa: PT017 (recovering is as right as raising)
    else:
        assert np.isfinite(estimator.transform(views)).all()
        assert not estimator.converged_


def test_an_interrupted_fit_is_usable_and_goes_on(kind):
    def press_control_c(record, total):
        raise KeyboardInterrupt

    views = tables()
    with pytest.warns(ConvergenceWarning, match="interrupted"):
        fit = make(kind).fit(views, callback=press_control_c)
    assert not fit.converged_
    score, n_steps = fit.score(views), len(fit.history_)
    fit.set_params(warm_start=True).fit(views)
    assert len(fit.history_) > n_steps
    assert fit.score(views) > score - 0.1


class MyMistake(Exception):
    pass


def test_a_users_prior_raises_its_own_traceback(kind):
    def my_prior(shape):
        raise MyMistake

    with pytest.raises(MyMistake) as caught:
        make(kind, priors={factor_site(kind): my_prior}).fit(tables())
    assert caught.traceback[-1].name == "my_prior"


def test_a_users_network_raises_its_own_traceback():
    class MyNetwork(torch.nn.Module):
        def forward(self, *inputs):
            raise MyMistake

    with pytest.raises(MyMistake) as caught:
        make("deep", encoders={"a": MyNetwork()}).fit(tables())
    assert caught.traceback[-1].name == "forward"


def global_state():
    return (
        torch.get_rng_state().tolist(),
        np.random.get_state()[1].tolist(),  # noqa: NPY002
        np.random.get_state()[2],  # noqa: NPY002
        random.getstate(),
        pyro.settings.get(),
        (torch.get_num_threads(), torch.get_default_dtype(), torch.is_grad_enabled()),
        {name: value.tolist() for name, value in pyro.get_param_store().items()},
    )


def test_fits_change_neither_each_other_nor_global_state(kind, fit):
    views = tables()
    latents = fit.transform(views)
    with pyro.get_param_store().scope():
        pyro.param("mine", torch.ones(2))
        before = global_state()
        other = make(kind, random_state=None).fit({name: view**2 for name, view in views.items()})
        other.sample(3), other.score(views), other.sample_posterior(views, n_draws=3)
        assert global_state() == before
    assert_array_equal(fit.transform(views), latents)


def test_the_same_seed_gives_the_same_fit_in_another_process(tmp_path):
    script = (
        "import sys, numpy, torch; from test_cases import make, tables\n"
        f"torch.set_num_threads({torch.get_num_threads()})\n"
        "for kind in ('sparse', 'deep'):\n"
        "    numpy.save(f'{sys.argv[1]}/{kind}.npy', make(kind).fit_transform(tables()))"
    )
    environment = {**os.environ, "PYTHONHASHSEED": "123"}
    command = [sys.executable, "-c", script, tmp_path]
    subprocess.run(command, cwd=Path(__file__).parent, env=environment, check=True)
    for kind in ("sparse", "deep"):
        assert_array_equal(np.load(tmp_path / f"{kind}.npy"), make(kind).fit_transform(tables()))


def test_a_save_that_fails_half_way_harms_nothing(fit, tmp_path, monkeypatch):
    def fill_the_disk(path, content):
        with path.open("wb") as file:
            file.write(content[: len(content) // 2])
        raise OSError("No space left on device")

    views, path = tables(), tmp_path / "fit.vpcca"
    fit.save(path)
    saved, latents = path.read_bytes(), fit.transform(views)
    monkeypatch.setattr(Path, "write_bytes", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        fit.save(path)
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_bytes() == saved
    assert_array_equal(fit.transform(views), latents)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_fit_made_on_a_gpu_loads_where_none_is_visible(kind, tmp_path):
    fit = make(kind, device="cuda").fit(tables())
    fit.save(tmp_path / "fit.vpcca")
    script = (
        "import sys, numpy, vpcca; from test_cases import tables\n"
        "fit = vpcca.load(f'{sys.argv[1]}/fit.vpcca')\n"
        "numpy.save(f'{sys.argv[1]}/b.npy', fit.predict({'a': tables()['a']}, 'b'))"
    )
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-c", script, tmp_path]
    subprocess.run(command, cwd=Path(__file__).parent, env=environment, check=True)
    assert_allclose(np.load(tmp_path / "b.npy"), fit.predict({"a": tables()["a"]}, "b"), atol=1e-3)


def test_a_file_that_names_a_gpu_loads_without_one(fit, tmp_path, monkeypatch):
    monkeypatch.setitem(fit._fitted_settings, "device", "cuda:7")
    fit.save(tmp_path / "fit.vpcca")
    loaded = vpcca.load(tmp_path / "fit.vpcca")
    assert_allclose(loaded.transform(tables()), fit.transform(tables()), atol=1e-4)


def test_no_factor_predicts_a_batch_that_was_given_as_a_covariate(kind):
    rng = np.random.default_rng(1)
    views = tables(400)
    batch = pd.Series(rng.choice(["monday", "friday"], 400), views["a"].index, name="batch")
    for view in views.values():
        view += np.outer(batch == "friday", 3 * rng.normal(size=view.shape[1]))

    def batch_auc(covariates):
        estimator = make(kind, **({"max_epochs": 60} if kind == "deep" else {}))
        factors = estimator.fit_transform(views, covariates=covariates)
        return cross_val_score(LogisticRegression(), factors, batch, scoring="roc_auc").mean()

    assert batch_auc(None) > 0.9
    assert batch_auc(batch) < 0.6


def test_pipelines_and_grid_searches_take_views_with_their_covariates(kind):
    given = tables()
    views = Views(given, covariates=pd.Series(np.arange(N_ROWS) % 2, given["a"].index))
    pipeline = make_pipeline(make(kind), LogisticRegression())
    name, labels = pipeline.steps[0][0], given["b"].c6 > 0
    search = GridSearchCV(pipeline, {f"{name}__random_state": [0, 1]}, cv=2, error_score="raise")
    assert search.fit(views, labels).best_score_ > 0.6
    assert np.isfinite(cross_val_score(make(kind), views, cv=2, error_score="raise")).all()


def test_loading_leaves_the_global_seed_alone(fit, tmp_path):
    fit.save(tmp_path / "fit.vpcca")
    state = torch.get_rng_state()
    vpcca.load(tmp_path / "fit.vpcca")
    assert torch.equal(torch.get_rng_state(), state)
