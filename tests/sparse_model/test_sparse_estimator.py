"""What a user sees of `SparsePCCA`."""

import pickle

import numpy as np
import pandas as pd
import pyro.distributions as dist
import pytest
import torch
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.linear_model import RidgeCV
from sklearn.model_selection import GridSearchCV
from sparse_data import model, punch, rows, simulate

import vpcca
from vpcca import Views, priors
from vpcca.datasets import nutrimouse

SHORT = {"variational": None, "map": None, "svi": 36, "nuts": 5}


@pytest.fixture(scope="module")
def views():
    return punch(simulate()[0], cells=0.1)


def test_loadings_and_noise_are_in_the_users_units_and_names():
    views, _ = simulate(2000)
    table = pd.DataFrame(views["a"] * np.logspace(-2, 2, 10)).add_prefix("gene")
    views["a"] = table.assign(constant=3.0)
    fit = model().fit(views)
    loadings = fit.loadings_["a"]
    assert list(loadings.index) == list(views["a"])
    assert list(loadings) == list(fit.active_.index) == ["factor1", "factor2", "factor3"]
    np.testing.assert_allclose(fit.noise_["a"], [*0.5 * np.logspace(-2, 2, 10), 0], rtol=0.1)
    rebuilt = fit.transform(views) @ loadings.to_numpy().T + views["a"].mean().to_numpy()
    assert (np.abs(rebuilt - fit.predict(views, "a")) <= 0.01 * views["a"].std() + 1e-9).all().all()
    total = 1 - (fit.noise_["a"] ** 2 / table.var()).mean()
    assert fit.variance_explained_["a"].sum() == pytest.approx(total, abs=0.02)


def test_order_and_sign_depend_on_neither_the_seed_nor_the_rows_order(views):
    fit = model().fit(views)
    other = model(random_state=5).fit(rows(views, slice(None, None, -1)))
    np.testing.assert_allclose(fit.transform(views), other.transform(views), atol=0.1)
    assert fit.variance_explained_.sum(axis=1).is_monotonic_decreasing


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("method", SHORT)
def test_a_stopped_fit_is_usable_and_goes_on_after_saving(method, views, tmp_path):
    def stop(record, total):
        raise KeyboardInterrupt

    fit = model(method=method, max_iter=SHORT[method], n_chains=1, warm_start=True)
    with pytest.warns(ConvergenceWarning, match="interrupted"):
        fit.fit(views, callback=stop)
    assert not fit.converged_
    assert len(fit.history_) == 1
    assert not any(120 in tensor.shape for tensor in fit._state().values())
    fit.save(tmp_path / "fit.vpcca")
    loaded = vpcca.load(tmp_path / "fit.vpcca")
    np.testing.assert_array_equal(
        loaded.predict({"a": views["a"]}, "b"), fit.predict({"a": views["a"]}, "b")
    )
    assert len(loaded.fit(views).history_) > 1
    assert loaded.score(views) == pytest.approx(model().fit(views).score(views), abs=0.5)


def test_a_warm_start_begins_where_the_fit_ended_and_obeys_a_lower_limit(views):
    fit = model(warm_start=True).fit(views)
    n_sweeps, bound = len(fit.history_), fit.history_.elbo.iloc[-1]
    assert fit.fit(views).history_.elbo[n_sweeps] == pytest.approx(bound, abs=0.02)
    assert fit.set_params(n_factors=2).fit(views).transform(views).shape == (120, 2)
    assert fit.set_params(n_factors=None).fit(views).transform(views).shape == (120, 3)
    with pytest.raises(ValueError, match="n_private"):
        fit.set_params(n_private=1).fit(views)
    with pytest.raises(ValueError, match="no row has 'b'"):
        fit.set_params(n_private=0).fit({"a": views["a"]})


def test_conjugate_priors_stay_in_closed_form_and_are_obeyed(views):
    fit = model().fit(views)
    tight = fit.with_priors(loadings=priors.ARD(1e4, 1.0)).fit(views)
    assert tight.method_ == "variational"
    assert tight.sample_posterior(views, 20)["loadings_a"].std() < 0.03


def test_prior_draws_need_no_fit_and_follow_the_prior(views):
    chosen = {"loadings": dist.Laplace(0.0, 2.0), "factors": dist.Normal(3.0, 1.0)}
    draws = model(1, n_private=1, priors=chosen).sample_prior(views, 40)
    assert draws["factors"].dims == ("chain", "draw", "row", "factor")
    assert draws["factors"].mean() == pytest.approx(3, abs=0.05)
    loadings = draws["loadings_a"].to_numpy()
    assert np.abs(loadings[loadings != 0]).mean() == pytest.approx(2, abs=0.3)
    assert draws["a"].shape == (1, 40, 120, 10)


def test_new_rows_have_the_datas_covariance():
    views, _ = simulate(1000)
    drawn = model().fit(views).sample(20_000)
    correlations = [np.corrcoef(np.hstack([given["a"], given["b"]]).T) for given in (views, drawn)]
    np.testing.assert_allclose(*correlations, atol=0.12)


def test_scikit_learn_can_search_and_pickle(views):
    search = GridSearchCV(model(), {"n_factors": [1, 3]}, cv=2).fit(Views(views))
    assert search.best_params_ == {"n_factors": 3}
    copied = pickle.loads(pickle.dumps(search.best_estimator_))
    assert copied.score(views) == pytest.approx(search.score(views))
    with pytest.raises(NotFittedError):
        _ = model().loadings_


def test_a_small_real_table_with_missing_views_is_predicted_about_as_well_as_by_ridge():
    tables = nutrimouse().views
    views = {name: np.asarray(tables[name]) for name in tables.names}
    views = {name: (x - x.mean(0)) / x.std(0) for name, x in views.items()}
    ours, ridge = [], []
    for seed in range(8):
        test, train = np.split(np.random.default_rng(seed).permutation(40), [10])
        given = punch(rows(views, train), whole=0.25, seed=seed)
        fit = model().fit(given)
        for source, target in tables.names, tables.names[::-1]:
            both = ~np.isnan(given[source] + given[target][:, :1]).any(1)
            baseline = RidgeCV(np.logspace(-2, 5, 15)).fit(given[source][both], given[target][both])
            inputs, truth = views[source][test], views[target][test]
            ours.append(np.mean((fit.predict({source: inputs}, target) - truth) ** 2))
            ridge.append(np.mean((baseline.predict(inputs) - truth) ** 2))
    assert np.mean(ours) < 1.1 * np.mean(ridge)
    assert np.max(np.divide(ours, ridge)) < 1.5


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"method": "em"}, "Choose from: auto, variational"),
        ({"n_factors": 0}, "n_factors"),
        ({"noise": "row"}, "Choose from: feature, view"),
        ({"method": "map", "noise": "feature"}, "one noise level a view"),
        ({"priors": {"phi": dist.Normal(0.0, 1.0)}}, "Choose from: factors, loadings, noise"),
        ({"priors": {"noise": dist.Normal(0.0, 1.0)}}, "'noise' allows negative"),
        ({"priors": {"loadings": dist.Poisson(1.0)}}, "'loadings' must be continuous"),
        ({"method": "map", "priors": {"loadings": priors.Horseshoe()}}, "a prior on 'loadings'"),
        ({"method": "variational", "likelihoods": {"a": "student_t"}}, "likelihood of view 'a'"),
    ],
)
def test_wrong_settings_are_refused_by_name(views, settings, message):
    with pytest.raises(ValueError, match=message):
        model(**settings).fit(views)


def test_draws_of_more_loadings_than_memory_holds_are_refused(views):
    with pytest.raises(ValueError, match="draws of these loadings"):
        model().fit(views).sample_posterior(rows(views, slice(1)), 10**8)


def test_a_priors_own_settings_are_checked():
    with pytest.raises(ValueError, match="Horseshoe's scale"):
        priors.Horseshoe(scale=-1.0)


@pytest.mark.parametrize("seed", range(3))
def test_pure_noise_has_no_active_factor(seed):
    noise = {"noise": np.random.default_rng(seed).normal(size=(200, 10))}
    assert not vpcca.SparsePCCA(random_state=0).fit(noise).active_.any(axis=None)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.filterwarnings("ignore:.*has not converged")
@pytest.mark.parametrize(
    "settings",
    [
        {"n_regions": 3},
        {"method": "map"},
        {"method": "nuts", "max_iter": 50},
        {"likelihoods": {"a": "student_t"}},
    ],
)
def test_a_gpu_gives_the_cpus_fit(settings):
    views = punch(simulate()[0], cells=0.1, whole=0.1)
    cpu, gpu = (model(device=device, **settings).fit(views) for device in ("cpu", "cuda"))
    assert gpu.guide_.device.type == "cuda"
    assert gpu.score(views) == pytest.approx(cpu.score(views), abs=0.3)
    assert np.std(gpu.predict(views, "b") - cpu.predict(views, "b")) < 0.1
