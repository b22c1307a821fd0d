"""Each likelihood against SciPy, and through a deep fit."""

import numpy as np
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats

from vpcca import DeepPCCA, likelihoods
from vpcca.inference.draws import Forecast, central_interval
from vpcca.model.batch import Observed
from vpcca.model.likelihoods import as_likelihood


@given(st.integers(0, 10_000), st.integers(1, 40), st.floats(-3, 6))
def test_the_size_factor_is_integrated_out_closely(seed, n_features, level):
    rng = np.random.default_rng(seed)
    log_rate, noise = level + rng.normal(size=n_features), rng.uniform(0.1, 1, n_features + 1)
    r = noise[:-1] ** -2
    counts = rng.negative_binomial(r, r / (r + np.exp(log_rate + noise[-1] * rng.normal())))
    seen = rng.random(n_features) > 0.2

    log_size = np.linspace(-8, 8, 8001)[:, None]
    cells = stats.nbinom.logpmf(counts, r, r / (r + np.exp(log_rate + log_size)))
    joint = (cells * seen).sum(1) + stats.norm.logpdf(log_size[:, 0], 0, noise[-1])
    observed = Observed(torch.tensor(counts * seen).double()[None], torch.tensor(seen)[None])
    predictor = torch.tensor(np.append(log_rate, 0.0))[None]
    found = likelihoods.NegativeBinomial().log_prob(predictor, torch.tensor(noise), observed)
    assert found.item() == pytest.approx(special.logsumexp(joint) + np.log(0.002), abs=0.03)


def test_sized_counts_have_the_mean_that_they_state():
    predictor = torch.tensor([1.0, 3.0, 0.5]).expand(100_000, 3)
    rows = likelihoods.NegativeBinomial().rows(predictor, torch.tensor([0.5, 0.2, 0.6]))
    torch.testing.assert_close(rows.sample().mean(0), rows.mean[0], rtol=0.02, atol=0)


def test_columns_with_different_numbers_of_labels():
    logits = torch.tensor([[0.0, 1.0, 2.0, 0.0, -1.0]])
    labels = likelihoods.Categorical((2, 3))
    found = labels.log_prob(logits, torch.ones(1), Observed(torch.tensor([[1.0, 2.0]])))
    expected = special.log_softmax([0, 1])[1] + special.log_softmax([2, 0, -1])[2]
    assert found.item() == pytest.approx(expected, abs=1e-5)
    assert labels.predict(logits[None], torch.ones(1)).tolist() == [[1, 0]]


@pytest.mark.parametrize(
    ("name", "exact"),
    [
        ("Normal", stats.norm(2, 0.5)),
        ("Student-t", stats.t(4, 2, 0.5)),
        ("poisson", stats.poisson(np.exp(2))),
    ],
)
def test_intervals_are_the_quantiles(name, exact):
    forecast = Forecast(torch.full((20_000, 2, 1), 2.0), torch.full((1, 1, 1), 0.5))
    ends = central_interval(as_likelihood(name), forecast, 0.8)
    np.testing.assert_allclose(ends[:, 0, 0], exact.interval(0.8), atol=0.03)
    assert torch.equal(ends[:, 0], ends[:, 1])


class LogNormal(likelihoods.Likelihood):
    def distribution(self, predictor, noise):
        return dist.LogNormal(predictor, noise)


DRAW = {
    "student_t": lambda rng, eta: eta + 0.3 * rng.standard_t(3, eta.shape),
    "bernoulli": lambda rng, eta: rng.random(eta.shape) < special.expit(3 * eta),
    "poisson": lambda rng, eta: rng.poisson(np.exp(1 + eta)),
    "negative_binomial": lambda rng, eta: rng.poisson(
        np.exp(2 + eta + 0.3 * rng.normal(size=(len(eta), 1))) * rng.gamma(10, 0.1, eta.shape)
    ),
    "categorical": lambda rng, eta: np.digitize(
        eta + 0.1 * rng.normal(size=eta.shape), [-0.3, 0.3]
    ),
    LogNormal(): lambda rng, eta: np.exp(eta + 0.3 * rng.normal(size=eta.shape)),
}


@pytest.mark.parametrize("likelihood", DRAW, ids=lambda choice: str(choice).split(" ")[0])
def test_the_deep_model_predicts_a_view_under_each_likelihood(likelihood):
    rng = np.random.default_rng(0)
    z = rng.normal(size=(500, 1))
    eta = z * np.array([0.8, -0.8, 0.6, -0.6])
    a, b = z + 0.2 * rng.normal(size=(500, 4)), DRAW[likelihood](rng, eta).astype(float)
    holed = np.where(rng.random(b.shape) < 0.1, np.nan, b)
    fit = DeepPCCA(
        1, 1, likelihoods={"b": likelihood}, max_epochs=15, learning_rate=0.02, random_state=0
    )
    fit.fit({"a": a[:400], "b": holed[:400]})
    predicted = fit.predict({"a": a[400:]}, "b")
    assert np.abs(predicted - b[400:]).mean() < 0.75 * np.abs(b[400:] - b.mean(0)).mean()
    assert np.isfinite(fit.score({"a": a[400:], "b": holed[400:]}, n_draws=32))
