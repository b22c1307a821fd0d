"""What a fit's methods return is what its two Pyro programs say, for each kind of guide."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pyro import poutine
from pyro.infer import Predictive
from scipy import stats
from torch import nn

from vpcca import DeepPCCA
from vpcca.guides.deep import hiding
from vpcca.guides.deep.linear import linear_posterior
from vpcca.guides.deep.moved import MovedGaussian, Moves
from vpcca.inference.deep.posterior import DeepPosterior
from vpcca.model.batch import Observed
from vpcca.model.deep.flow import Flow
from vpcca.model.networks import Perceptron

SHAPED = {"phi": dist.Laplace(1.0, 2.0), "eps_a": dist.Normal(-1.0, 3.0)}


def disturbed(module, size):
    """With its perceptrons no longer at zero."""
    for perceptron in module.modules():
        if isinstance(perceptron, Perceptron):
            nn.init.normal_(perceptron[-1].weight, std=size)
    return module


@pytest.fixture(scope="module", params=["joint", "per_view"])
def fit_and_rows(request, three_views):
    """Rows that are whole, have a hole and lack a view."""
    views = dict(three_views)
    if request.param == "per_view":
        views["a"] = views["a"].reshape(-1, 2, 3)
    torch.manual_seed(0)
    with pytest.warns(UserWarning, match="only set that site's units"):
        model, guide = DeepPCCA(2, 2, priors=SHAPED, random_state=0).build(views)
    disturbed(guide.with_model(), 0.05)
    rows = {name: views[name][:3].copy() for name in "ab"}
    rows["b"][1, 0], rows["a"][2] = np.nan, np.nan
    return DeepPCCA.from_pyro(model, guide), rows


def test_draws_and_forecasts_are_those_of_predictive(fit_and_rows):
    fit, rows = fit_and_rows
    with pyro.get_param_store().scope():
        drawn = Predictive(fit.model_, guide=fit.guide_, num_samples=4000, parallel=True)(rows)
    drawn = {
        site: x.reshape(4000, 3, -1).numpy()
        for site, x in drawn.items()
        if site[:3] in ("phi", "eps", "x_c")
    }
    ours, cells = fit.sample_posterior(rows, 4000), fit.schema_.view("c").restore(drawn.pop("x_c"))
    for site, theirs in drawn.items():
        assert stats.ks_2samp(ours[site].to_numpy()[0], theirs).statistic.max() < 0.05
    assert np.abs((fit.transform(rows) - drawn["phi"].mean(0)) / drawn["phi"].std(0)).max() < 0.07
    assert np.abs((fit.predict(rows, "c") - cells.mean(0)) / cells.std(0)).max() < 0.1
    lower, upper = fit.predict_interval(rows, "c")
    assert np.abs(((lower < cells) & (cells < upper)).mean(0) - 0.9).mean() < 0.02


@torch.no_grad()
def test_the_importance_weights_average_to_the_elbo_of_the_programs(fit_and_rows):
    fit, rows = fit_and_rows
    batch, means = fit.schema_(rows), fit.guide_.loading_means()
    many = batch[torch.arange(3).repeat(4000)]
    guide = poutine.trace(poutine.condition(fit.guide_.run, means)).get_trace(many)
    values = {name: site["value"] for name, site in guide.nodes.items() if site["type"] == "sample"}
    model = poutine.trace(poutine.condition(fit.model_.run, values)).get_trace(many)
    elbo = 0
    for sign, trace in (1, model), (-1, guide):
        trace.compute_log_prob()
        sites = [site for site in trace.nodes.values() if site.get("cond_indep_stack")]
        elbo += sign * sum(site["log_prob"] for site in sites).reshape(-1, 3)
    posterior = DeepPosterior(fit.guide_)  # of 8 draws, none is from the prior
    weights = torch.cat([posterior.weighed(batch, 8)[1] for _ in range(200)])
    assert ((weights.mean(0) - elbo.mean(0)).abs() < 0.1 * elbo.std(0) + 0.01).all()


def test_a_moved_gaussian_draws_from_its_own_density():
    linear = linear_posterior(torch.randn(1, 3), torch.ones(1, 3), torch.randn(3, 2), torch.ones(3))
    shear = torch.tensor([[[1.0, 0.0], [0.8, 1.0]]])
    moves = Moves(
        torch.tensor([[0.3, 0.7]]).log(), torch.randn(1, 2, 2), -torch.rand(1, 2, 2), shear
    )
    q, line = MovedGaussian(linear, moves), torch.linspace(-8, 8, 500)
    grid = torch.cartesian_prod(line, line)
    mass = q.log_prob(grid[:, None])[:, 0].exp() * (line[1] - line[0]) ** 2
    draws = q.sample((100_000,))[:, 0]
    assert mass.sum() == pytest.approx(1, abs=1e-3)
    torch.testing.assert_close(q.mean[0], mass @ grid, atol=1e-3, rtol=0)
    torch.testing.assert_close(draws.T.cov(), grid.T.cov(aweights=mass), atol=0.02, rtol=0)


@given(st.integers(0, 1000), st.integers(2, 7))
def test_the_flow_is_undone_by_its_inverse_whose_volume_is_the_jacobians(seed, size):
    torch.manual_seed(seed)
    flow, x, given = disturbed(Flow(size, 2), 0.1), torch.randn(size), torch.randn(2)
    back, log_volume = flow.inverse(flow(x, given)[0], given)
    jacobian = torch.autograd.functional.jacobian(lambda x: flow(x, given)[0], x)
    torch.testing.assert_close(flow(x, given)[1], log_volume, atol=1e-4, rtol=0)
    torch.testing.assert_close(back, x, atol=1e-4, rtol=0)
    torch.testing.assert_close(log_volume, jacobian.slogdet()[1], atol=1e-4, rtol=0)


def test_the_energy_score_is_least_at_the_true_spread():
    target = Observed(torch.randn(50_000, 3))
    scores = [hiding.energy(sd * torch.randn(2, 50_000, 3), target).mean() for sd in (0.7, 1, 1.3)]
    assert np.argmin(scores) == 1
    # For a right forecast it is the mean distance between two draws, √2 times the mean of χ₃.
    assert scores[1] == pytest.approx(2**0.5 * stats.chi(3).mean(), abs=0.02)
