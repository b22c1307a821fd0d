"""Each row's posterior and evidence, against closed forms and quadrature."""

import numpy as np
import pyro.distributions as dist
import pytest
import torch
from scipy import stats
from sparse_data import model, punch, rows, simulate

from vpcca import likelihoods
from vpcca.guides.sparse_cells import Summary
from vpcca.guides.sparse_rows import FactorPrior, row_posterior
from vpcca.inference.sparse.evidence import _sampled_weights
from vpcca.model.batch import Batch, Observed
from vpcca.model.sparse import Parameters

CASES = {
    "bernoulli": (likelihoods.Bernoulli(), dist.Normal(0.0, 1.0)),
    "poisson": (likelihoods.Poisson(), dist.Normal(1.0, 0.5)),
    "negative binomial": (likelihoods.NegativeBinomial(), dist.Normal(0.0, 1.0)),
    "categorical": (likelihoods.Categorical((3,) * 20), dist.Normal(0.0, 1.0)),
    "student t": (likelihoods.StudentT(), dist.Normal(0.0, 1.0)),
    "laplace factor": (likelihoods.Normal(), dist.Laplace(2.0, 0.3)),
    "positive factor": (likelihoods.Normal(), dist.Exponential(1.0)),
}


@pytest.mark.parametrize("case", CASES)
def test_one_factor_agrees_with_quadrature(case):
    likelihood, prior = CASES[case]
    width = likelihood.n_outputs(20)
    mean = Parameters(0.6 * torch.randn(width, 1), torch.zeros(width, 1), torch.full((width,), 0.7))
    mean = Parameters(*(part.double() for part in mean))
    views = {"x": Summary(likelihood, mean, Parameters(*map(torch.zeros_like, mean)))}
    none = torch.zeros(12, 0).double()
    cells = likelihood.rows(
        mean.predictor(prior.sample((12, 1)).double(), none), mean.noise
    ).sample()
    mask = torch.rand(12, 20) > 0.2
    observed = Observed(cells.double() * mask, mask)
    batch, factor_prior = (
        Batch({"x": observed}, none),
        FactorPrior.of(prior.expand([1]).to_event(1)),
    )

    grid = torch.linspace(1e-4 if case == "positive factor" else -6, 7, 2000).double()
    predictor = mean.predictor(grid[:, None, None].expand(-1, 12, 1), none)
    joint = likelihood.log_prob(predictor, mean.noise, observed) + prior.log_prob(grid)[:, None]
    exact_mean = grid @ joint.softmax(0)
    exact_spread = (grid**2 @ joint.softmax(0) - exact_mean**2).sqrt()

    draws = row_posterior(batch, views, factor_prior).distribution().sample((4000,))[..., 0]
    assert ((draws.mean(0) - exact_mean) / exact_spread).abs().max() < 0.6
    assert 0.75 < (draws.std(0) / exact_spread).median() < 1.25
    assert (draws.std(0) / exact_spread).max() < 2.5
    evidence = _sampled_weights(batch, views, factor_prior, 512).logsumexp(0) - np.log(512)
    exact = joint.logsumexp(0) + (grid[1] - grid[0]).log()
    torch.testing.assert_close(evidence, exact, atol=0.05, rtol=0)


def test_the_score_of_a_point_estimate_is_the_gaussian_density_of_the_observed_cells():
    views, _ = simulate()
    views["b"] = 100 * views["b"] + 7
    fit = model(method="map", tol=1e-6).fit(views)
    assert len(fit.active_) == 3
    loadings = np.vstack(list(fit.loadings_.values()))
    covariance = loadings @ loadings.T + np.diag(np.hstack(list(fit.noise_.values())) ** 2)
    means = np.hstack([fit.predict({"a": np.full((1, 10), np.nan)}, name)[0] for name in views])
    new = punch(rows(views, slice(8)), cells=0.3, whole=0.1)
    expected = [
        stats.multivariate_normal(means[seen], covariance[seen][:, seen]).logpdf(row[seen])
        for row in np.hstack(list(new.values()))
        for seen in [~np.isnan(row)]
    ]
    np.testing.assert_allclose(fit.score_samples(new), expected, rtol=1e-4)


def test_intervals_agree_with_predictive_draws_and_include_the_loadings_uncertainty():
    views, _ = simulate(20)
    fit, new = model().fit(views), punch(rows(views, slice(4)), cells=0.3)
    for cells in new.values():
        cells[0] *= 40  # far out, where the loadings' uncertainty is most of the interval
    lower, upper = fit.predict_interval(new, "a")
    draws = fit.sample_predictive(new, 4000)["a"].quantile([0.05, 0.95], ["chain", "draw"])
    assert (np.abs(draws.to_numpy() - [lower, upper]) / (upper - lower)).max() < 0.08
    assert (upper - lower)[0].mean() > 1.5 * (upper - lower)[1:].mean()


@pytest.mark.filterwarnings("ignore:.*has not converged")
def test_a_normal_views_interval_agrees_with_draws_under_another_prior_and_likelihood():
    views, _ = simulate()
    priors, kinds = {"factors": dist.StudentT(2.0)}, {"b": "student_t"}
    fit = model(priors=priors, likelihoods=kinds, max_iter=12).fit(views)
    new = {"b": np.vstack([views["b"][:3], np.full(8, np.nan)])}  # the last has the prior's tails
    lower, upper = fit.predict_interval(new, "a", level=0.95)
    draws = fit.sample_predictive(new, 4000)["a"].quantile([0.025, 0.975], ["chain", "draw"])
    assert (np.abs(draws.to_numpy() - [lower, upper]) / (upper - lower)).mean((0, 2)).max() < 0.06
