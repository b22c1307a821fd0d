"""Priors and likelihoods through SVI."""

import copy

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import integrate, stats
from sklearn.metrics import roc_auc_score
from sparse_data import PAIR, explained, has_pattern, model, punch, rows, simulate

from vpcca import SparsePCCA, likelihoods, priors
from vpcca.inference.sparse import svi
from vpcca.model.sparse_horseshoe import HorseshoeMarginal

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


@pytest.fixture(scope="module")
def views():
    return punch(simulate()[0], cells=0.1)


@pytest.fixture(scope="module")
def fit(views):
    return model().fit(views)


def test_svi_on_minibatches_reaches_the_closed_forms_bound_and_predictions(views, fit, monkeypatch):
    monkeypatch.setattr(svi, "BATCH_CELLS", 1)
    monkeypatch.setattr(svi, "MIN_BATCH_ROWS", 60)
    model_, guide = model().build(views)
    for weight in guide.sites["loadings_a"].parameters():
        weight.data += 0.2
    start = SparsePCCA.from_pyro(model_, guide).set_params(method="svi", warm_start=True)
    assert start.score(views) < fit.score(views) - 1
    trained = start.fit(views)
    assert trained.history_.elbo.iloc[-1] == pytest.approx(fit.history_.elbo.iloc[-1], abs=0.3)
    assert trained.score(views) == pytest.approx(fit.score(views), abs=0.15)


def test_the_closed_forms_guide_has_its_bound_under_trace_elbo(views, fit):
    with torch.no_grad():
        elbo = -pyro.infer.Trace_ELBO(40).loss(fit.model_, fit.guide_, views) / 120
    assert elbo == pytest.approx(fit.history_.elbo.iloc[-1], abs=0.1)


def test_a_built_pair_trains_under_pyros_own_svi(views, fit):
    program, guide = model().build(views)
    with pyro.get_param_store().scope():
        loop = pyro.infer.SVI(
            program, guide, pyro.optim.Adam({"lr": 0.01}), pyro.infer.Trace_ELBO()
        )
        losses = [loop.step(views) for _ in range(80)]
    assert np.mean(losses[-10:]) < np.mean(losses[:10]) - 20
    assert SparsePCCA.from_pyro(program, guide).score(views) > fit.score(views) - 0.7


@pytest.mark.parametrize("value", [1e-3, 0.3, -2.0, 50.0, 1e5])
def test_the_horseshoe_density_is_its_integral(value):
    def integrand(log_local):
        local = np.exp(log_local)
        return stats.norm.pdf(value, 0, 0.5 * local) * stats.halfcauchy.pdf(local) * local

    expected = integrate.trapezoid(integrand(np.linspace(-20, 30, 5001)), dx=0.01)
    density = HorseshoeMarginal(torch.tensor(0.5)).log_prob(torch.tensor(value))
    assert density.item() == pytest.approx(np.log(expected), abs=1e-3)


def test_horseshoe_draws_follow_its_density():
    horseshoe, grid = HorseshoeMarginal(torch.tensor(2.0)), torch.linspace(0.5, 3, 200)
    draws = horseshoe.sample((50_000,))
    mass = torch.trapezoid(horseshoe.log_prob(grid).exp(), grid).item()
    assert ((draws > 0.5) & (draws < 3)).float().mean().item() == pytest.approx(mass, abs=0.01)


def test_sparse_priors_beat_ard_on_sparse_loadings():
    rng = np.random.default_rng(0)
    factors = rng.normal(size=(1100, 4))
    truth = {name: rng.normal(size=(60, 4)) * (rng.random((60, 4)) < 0.15) for name in "ab"}
    views = {name: factors @ w.T + rng.normal(size=(1100, 60)) for name, w in truth.items()}
    train, test = rows(views, slice(100)), rows(views, slice(100, None))
    ard = model().fit(train)
    for prior in priors.Horseshoe(), priors.SpikeAndSlab():
        sparse = ard.with_priors(loadings=prior).fit(train)
        assert sparse.method_ == "svi"
        assert sparse.score(test) > ard.score(test) + 0.4
        match = np.abs(np.corrcoef(truth["a"].T, sparse.loadings_["a"].T)[:4, 4:])
        assert match.max(1).min() > 0.9


def test_student_t_beats_normal_on_outliers():
    views, factors = simulate(600)
    rng = np.random.default_rng(1)
    views = {
        k: x + (rng.random(x.shape) < 0.03) * rng.normal(0, 10, x.shape) for k, x in views.items()
    }
    train, test = rows(views, slice(200)), rows(views, slice(200, None))
    normal, robust = (
        model().fit(train),
        model(likelihoods=dict.fromkeys("ab", "student_t")).fit(train),
    )
    assert robust.score(test) > normal.score(test) + 5
    assert explained(factors[200:], robust.transform(test)).min() > 0.8


def test_non_negative_loadings_recover_non_negative_ones():
    rng = np.random.default_rng(0)
    truth = np.kron(np.eye(2), np.ones((5, 1))) * rng.uniform(0.5, 1.5, (10, 2))
    views = {"a": rng.normal(size=(150, 2)) @ truth.T + 0.4 * rng.normal(size=(150, 10))}
    loadings = model(priors={"loadings": priors.NonNegative()}).fit(views).loadings_["a"]
    assert (loadings.to_numpy() > 0).all()
    assert np.corrcoef(truth.T, loadings.T)[:2, 2:].max(1).min() > 0.97


def test_the_posterior_follows_priors_on_factors_and_noise(views, fit):
    shifted = fit.with_priors(factors=dist.Laplace(5.0, 2.0), noise_b=dist.LogNormal(-0.5, 0.003))
    shifted.fit(views)
    np.testing.assert_allclose(shifted.transform(views).mean(0), 5, atol=0.8)
    assert (shifted.transform(views).std(0) > 1.5).all()
    np.testing.assert_allclose(
        shifted.sample_posterior(views, 50)["noise_b"].mean("draw"), np.exp(-0.5), rtol=0.05
    )
    np.testing.assert_allclose(shifted.noise_["a"], fit.noise_["a"], rtol=0.2)


def test_positive_factors_and_a_users_hierarchical_prior(views, fit):
    def pooled(shape):
        return dist.Normal(0.0, pyro.sample("width", dist.LogNormal(0.0, 1.0)))

    changed = fit.with_priors(factors=dist.Exponential(1.0), loadings=pooled)
    draws = changed.set_params(max_iter=48).fit(views).sample_posterior(views, 50)
    assert draws["factors"].min() > 0
    assert 0.2 < draws["loadings_a_width"].mean() < 1
    assert changed.score(views) > fit.score(views) - 2.5


def test_a_prior_with_a_value_for_each_factor_fixes_their_number(views):
    prior = dist.Normal(torch.zeros(5), torch.linspace(0.5, 2, 5))
    assert model(priors={"factors": prior}, max_iter=2).fit(views).model_.n_factors == 5


class LogNormal(likelihoods.Likelihood):
    def distribution(self, predictor, noise):
        return dist.LogNormal(predictor, noise)


DRAWS = {
    "bernoulli": lambda rng, eta: rng.random(eta.shape) < 1 / (1 + np.exp(-3 * eta)),
    "poisson": lambda rng, eta: rng.poisson(np.exp(eta + 1)),
    "negative_binomial": lambda rng, eta: rng.negative_binomial(8, 8 / (8 + np.exp(eta + 2))),
    "categorical": lambda rng, eta: (
        (3 * eta + rng.gumbel(size=eta.shape)).reshape(-1, 12, 2).argmax(-1)
    ),
    LogNormal(): lambda rng, eta: np.exp(eta + 0.3 * rng.normal(size=eta.shape)),
}


@pytest.mark.parametrize("likelihood", DRAWS, ids=[*list(DRAWS)[:-1], "own"])
def test_each_likelihood_finds_the_factors_and_treats_a_row_alone_alike(likelihood):
    views, factors = simulate(200, (8, 24), noise=0.0)
    rng = np.random.default_rng(0)
    views["a"] += 0.5 * rng.normal(size=views["a"].shape)
    views = punch({**views, "b": DRAWS[likelihood](rng, 0.5 * views["b"]) * 1.0}, cells=0.05)
    fit = model(4, likelihoods={"b": likelihood}, tol=0.01).fit(views)
    assert explained(factors, fit.transform(views)).min() > 0.7
    assert (fit.variance_explained_.sum() <= 1).all()
    some, one = rows(views, slice(6)), rows(views, slice(4, 5))
    for method in fit.transform, fit.score_samples, lambda given: fit.predict(given, "b"):
        np.testing.assert_allclose(method(one)[0], method(some)[4], rtol=1e-4, atol=1e-5)
    assert fit.sample_predictive(some, 3)["b"].shape == (1, 3, *some["b"].shape)


def test_factors_that_only_the_linearised_start_needs_are_dropped():
    views, _ = simulate(200, (8, 24), noise=0.3)
    views["b"] = (
        (views["b"] + np.random.default_rng(0).gumbel(size=(200, 24))).reshape(-1, 8, 3).argmax(-1)
    )
    fit = model(likelihoods={"b": "categorical"}).fit(views)
    assert fit.model_.n_factors == 3
    assert has_pattern(fit, PAIR)
    assert list(fit.loadings_["b"].index[:3]) == ["0=0", "0=1", "0=2"]


@pytest.mark.parametrize("method", ["variational", "map", "svi", "nuts"])
def test_a_batch_given_as_a_covariate_is_in_no_factor(method):
    views, _ = simulate(200)
    batch = np.arange(200) % 2
    shifts = np.random.default_rng(1).normal(0, 2, 10)
    views = punch({k: x + batch[:, None] * shifts[: x.shape[1]] for k, x in views.items()}, 0.1)

    def best_auc(fit, **given):
        return max(
            abs(roc_auc_score(batch, z) - 0.5) + 0.5 for z in fit.transform(views, **given).T
        )

    assert best_auc(model().fit(views)) > 0.95
    steps = {"svi": 24, "nuts": 4}.get(method)
    fit = model(method=method, max_iter=steps, n_chains=1).fit(views, covariates=batch)
    assert best_auc(fit, covariates=batch) < 0.57
    assert len(fit.active_) == 3


@pytest.mark.filterwarnings("ignore:Encountered NaN")
def test_a_wild_learning_rate_recovers_or_raises_and_never_converges(views, fit):
    recovered = model(method="svi", learning_rate=5.0, max_iter=96).fit(views)
    assert not recovered.converged_
    assert recovered.score(views) > fit.score(views) - 1
    with pytest.raises(FloatingPointError, match="learning_rate"):
        model(method="svi", learning_rate=1e9).fit(views)


def test_a_warm_start_gains_the_factors_that_a_higher_limit_allows(views):
    narrow = model(1).fit(views)
    wide = narrow.with_priors(factors=dist.StudentT(4.0)).set_params(n_factors=6).fit(views)
    assert len(wide.active_) == 3
    assert wide.score(views) > narrow.score(views) + 2


def test_a_copy_gives_the_very_same_factors(views):
    fit = model(priors={"factors": priors.Horseshoe()}, max_iter=4).fit(views)
    some = rows(views, slice(10))
    np.testing.assert_array_equal(copy.deepcopy(fit).transform(some), fit.transform(some))


def test_vectorised_particles_are_refused_with_the_reason(views, fit):
    elbo = pyro.infer.Trace_ELBO(2, max_plate_nesting=1, vectorize_particles=True)
    with pytest.raises(ValueError, match="one draw at a time"):
        elbo.loss(fit.model_, fit.guide_, views)
