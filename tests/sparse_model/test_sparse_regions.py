import numpy as np
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sparse_data import model, punch, rows, simulate

import vpcca
from vpcca.guides.sparse import Regions
from vpcca.guides.sparse_cells import Message
from vpcca.inference.sparse.regions import mixture_posterior
from vpcca.metrics import smse


def on_a_circle(n_rows, seed):
    """View a shows an angle. View b shows twice that angle, which no linear map of a gives."""
    loadings, rng = np.random.default_rng(0).normal(size=(2, 2, 10)), np.random.default_rng(seed)
    angle = rng.uniform(0, 2 * np.pi, n_rows)
    return {
        name: np.column_stack([np.sin(turns * angle), np.cos(turns * angle)]) @ loadings[turns - 1]
        + 0.1 * rng.normal(size=(n_rows, 10))
        for turns, name in enumerate("ab", 1)
    }


@pytest.fixture(scope="module")
def fit():
    return model(n_regions=16).fit(on_a_circle(400, 1))


@pytest.mark.parametrize("n_precisions", [1, 5])
def test_the_mixtures_posterior_moments_are_those_of_quadrature(n_precisions):
    torch.manual_seed(0)

    def matrices(count):
        roots = torch.randn(count, 2, 2).double() / 2
        return roots @ roots.mT + torch.eye(2) / 3

    regions = Regions(torch.rand(3).double().softmax(0), torch.randn(3, 2).double(), matrices(3))
    message = Message(matrices(n_precisions), torch.randn(5, 2).double())
    grid = torch.cartesian_prod(*[torch.arange(-96, 97).double() / 8] * 2)
    each = dist.MultivariateNormal(regions.means, regions.covariances).log_prob(grid[:, None])
    log_likelihood = message.linear @ grid.T - (grid @ message.precision * grid).sum(-1) / 2
    weights = (log_likelihood + (each + regions.weights.log()).logsumexp(1)).softmax(1)
    mean, covariance = mixture_posterior(regions, message)
    torch.testing.assert_close(mean, weights @ grid)
    expected = torch.stack([grid.T.cov(correction=0, aweights=row) for row in weights])
    torch.testing.assert_close(covariance, expected)


@pytest.mark.parametrize("method", ["variational", "map", "svi"])
def test_regions_follow_a_curve_that_one_linear_map_cannot(method):
    train, test = punch(on_a_circle(400, 1), cells=0.05, whole=0.05), on_a_circle(200, 2)
    plain, local = (model(method=method, n_regions=n).fit(train) for n in (1, 16))
    assert smse(test["b"], plain.predict({"a": test["a"]}, "b")) > 0.9
    assert smse(test["b"], local.predict({"a": test["a"]}, "b")) < 0.1
    np.testing.assert_allclose(local.transform(test), plain.transform(test), atol=1e-5)


def test_intervals_span_both_branches_of_an_ambiguous_view(fit):
    test = on_a_circle(300, 2)
    lower, upper = fit.predict_interval({"b": test["b"]}, "a")
    assert ((lower < test["a"]) & (test["a"] < upper)).mean() > 0.85


def test_seen_cells_settle_what_the_other_view_leaves_open(fit):
    test = on_a_circle(300, 2)
    part = punch(test, cells=0.6)["a"]
    hidden = np.where(np.isnan(part), test["a"], np.nan)
    assert smse(hidden, fit.predict({"b": test["b"]}, "a")) > 0.8
    assert smse(hidden, fit.impute({"a": part, "b": test["b"]})["a"]) < 0.2


def test_on_gaussian_factors_regions_cost_little_and_draws_keep_their_spread():
    views, _ = simulate(1500)
    train, test = rows(views, slice(1000)), rows(views, slice(1000, None))
    plain, local = (model(n_regions=n).fit(train) for n in (1, 16))
    errors = [smse(test["b"], fit.predict({"a": test["a"]}, "b")) for fit in (plain, local)]
    assert errors[1] < 1.03 * errors[0]
    np.testing.assert_allclose(local.sample(3000)["b"].std(0), train["b"].std(0), rtol=0.08)


def test_a_row_gets_the_same_forecast_alone_and_after_saving(fit, tmp_path):
    test = punch(on_a_circle(20, 2), cells=0.2, whole=0.2)
    together = fit.predict(test, "b")
    alone = [fit.predict(rows(test, [row]), "b")[0] for row in range(20)]
    np.testing.assert_allclose(alone, together, atol=1e-5)
    fit.save(tmp_path / "fit.vpcca")
    np.testing.assert_allclose(vpcca.load(tmp_path / "fit.vpcca").predict(test, "b"), together)


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.integers(3, 30), st.integers(1, 4), st.sampled_from([0.0, 0.5, 50.0]), st.integers(1, 9))
def test_tiny_noiseless_and_repeated_rows_give_finite_forecasts(n_rows, width, noise, copies):
    views, _ = simulate(n_rows, (width, 3), noise=noise)
    views = rows(views, np.arange(n_rows).repeat(copies))
    fit = model(n_regions=32).fit(views)
    assert np.isfinite(fit.predict_interval({"a": views["a"]}, "b")).all()


@pytest.mark.parametrize(
    ("names", "chosen", "cause"),
    [
        ("a", {}, "two or more views"),
        ("ab", {"likelihoods": {"a": "student_t"}}, "Normal views"),
        ("ab", {"priors": {"factors": dist.Laplace(0.0, 1.0)}}, "default prior"),
        ("ab", {"method": "nuts"}, "other than 'nuts'"),
        ("ab", {"n_regions": 0}, "n_regions must be"),
        ("ab", {"n_regions": 1000}, "at most 256"),
    ],
)
def test_what_regions_cannot_serve_is_refused(names, chosen, cause):
    views, _ = simulate()
    with pytest.raises(ValueError, match=cause):
        model(**{"n_regions": 4, **chosen}).fit({name: views[name] for name in names})
