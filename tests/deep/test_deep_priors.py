"""The guide follows the prior."""

from itertools import count

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from sklearn.base import clone

from vpcca import DeepPCCA
from vpcca.guides.deep.shared import Evidence, shared_posterior
from vpcca.inference.objectives import Elbo
from vpcca.metrics import matched_accuracy
from vpcca.model.deep.story import Ruler
from vpcca.model.priors import SitePrior
from vpcca.priors import GaussianMixture

TWO_BUMPS = dist.MixtureSameFamily(
    dist.Categorical(torch.tensor([0.3, 0.7])),
    dist.Normal(torch.tensor([[-2.0], [1.0]]), torch.tensor([[0.3], [0.6]])).to_event(1),
)


@pytest.mark.parametrize(
    "prior",
    [
        dist.Normal(3.0, 0.2),
        dist.StudentT(3.0),
        dist.Laplace(1.0, 2.0),
        dist.Cauchy(0.0, 1.0),
        TWO_BUMPS,
    ],
    ids=lambda prior: type(prior).__name__,
)
def test_the_posterior_of_phi_matches_numerical_integration(prior):
    site = SitePrior("phi", prior, [1])
    ruler, rho = Ruler(site), torch.full((1, 1), 0.7)
    z = torch.tensor([-4.0, -0.5, 0.2, 2.0])[:, None, None]
    evidence = Evidence(
        z, torch.zeros_like(z), torch.zeros(4, 1), rho.sqrt().expand_as(z), 1 / (1 - rho)
    )
    q = shared_posterior(evidence, site(), ruler)

    phi = ruler.restore(torch.linspace(-12, 12, 20_001)[:, None, None])
    likelihood = dist.Normal(rho.sqrt() * ruler.standardise(phi), (1 - rho).sqrt()).log_prob(
        z[:, 0]
    )
    weights = (site().log_prob(phi)[..., None] + likelihood).softmax(0)
    mean = (weights * phi).sum(0)
    spread = (weights * (phi - mean) ** 2).sum(0).sqrt()
    assert ((q.mean - mean).abs() / spread).max() < 0.1
    torch.testing.assert_close(q.stddev, spread, rtol=0.12, atol=0)


def test_a_shifted_and_rescaled_prior_moves_the_posterior_with_it(three_view_fit, three_views):
    before = three_view_fit.transform(three_views)
    new = three_view_fit.with_priors(phi=dist.Normal(5.0, 3.0), eps_a=dist.Normal(-1.0, 0.1))
    new.fit(three_views)
    np.testing.assert_allclose(new.transform(three_views), 5 + 3 * before, atol=1e-4)
    assert new.score(three_views) == pytest.approx(three_view_fit.score(three_views), abs=1e-3)
    np.testing.assert_array_equal(three_view_fit.transform(three_views), before)
    absent = new.sample_posterior({"b": three_views["b"]}, 50)["eps_a"]
    np.testing.assert_allclose([absent.mean(), absent.std()], [-1, 0.1], atol=0.01)


def test_with_priors_goes_on_from_the_fit_but_its_clone_does_not(linear_fit, simulate):
    views, _ = simulate(4000)
    heavy = linear_fit.with_priors(phi=dist.StudentT(8.0))
    assert clone(heavy)._start is None
    heavy.fit(views)
    assert len(heavy.history_) <= len(linear_fit.history_) / 5
    test, _ = simulate(300, seed=1)
    assert heavy.score(test) > linear_fit.score(test) - 0.1


def test_a_learned_mixture_finds_clusters():
    rng = np.random.default_rng(0)
    labels = rng.integers(3, size=300)
    centers = np.array([[0, 2], [2, -1], [-2, -1]])[labels]
    views = {v: centers @ rng.normal(size=(2, 8)) + rng.normal(size=(300, 8)) for v in "ab"}
    fit = DeepPCCA(2, 1, priors={"phi": GaussianMixture(3)}, max_epochs=2, random_state=0).fit(
        views
    )
    probabilities = fit.cluster_probabilities(views)
    np.testing.assert_allclose(probabilities.sum(1), 1, atol=1e-5)
    assert matched_accuracy(labels, probabilities.argmax(1)) > 0.98


def test_a_callable_priors_own_sites_are_inferred_for_each_use(three_views):
    def spread_out(shape):
        return dist.Normal(0.0, pyro.sample("tau", dist.LogNormal(0.0, 1.0))).expand(shape)

    priors = {"eps_a": spread_out, "eps_b": spread_out}
    fit = DeepPCCA(2, 1, priors=priors, max_epochs=2, num_particles=2, random_state=0)
    draws = fit.fit(three_views).sample_posterior(three_views, 200)
    for site in ("eps_a_tau", "eps_b_tau"):
        assert draws[site].shape == (1, 200)
        assert np.log(draws[site]).std() < 0.2


def test_prior_draws_need_no_fit(three_views):
    estimator = DeepPCCA(2, 1, priors={"phi": dist.Laplace(2.0, 0.5)})
    draws = estimator.sample_prior(three_views, 10, random_state=0)
    assert draws["a"].shape == (1, 10, 300, 6)
    assert np.abs(draws["phi"] - 2).mean() == pytest.approx(0.5, abs=0.03)
    assert not hasattr(estimator, "model_")


@pytest.mark.parametrize(
    ("priors", "message"),
    [
        ({"phi": dist.Gamma(2.0, 1.0)}, "'phi', Gamma, has the support"),
        ({"eps_b": dist.Bernoulli(0.5)}, "'eps_b', Bernoulli"),
        ({"psi": dist.Normal(0.0, 1.0)}, "Choose from: phi, eps_a, eps_b, eps_c"),
        (
            {"phi": dist.Normal(torch.zeros(7), 1.0)},
            r"has shape \(7,\), but the site has shape \(2,\)",
        ),
    ],
)
def test_a_prior_that_cannot_be_served_is_refused_by_name(three_view_fit, priors, message):
    with pytest.raises(ValueError, match=message):
        three_view_fit.with_priors(**priors)


def test_a_correlated_prior_sets_the_number_of_shared_coordinates(three_views):
    prior = dist.MultivariateNormal(
        torch.zeros(3, dtype=torch.float64), torch.eye(3).double() + 0.5
    )
    fit = DeepPCCA(priors={"phi": prior}, max_epochs=1, random_state=0).fit(three_views)
    assert fit.transform(three_views).shape == (300, 3)
    assert np.isfinite(fit.score(three_views, n_draws=16))


def test_new_priors_with_new_data_learn_the_new_data(three_view_fit, three_views):
    assert not three_view_fit.recipe_.curved
    flipped = {**three_views, "b": -three_views["b"]}
    new = three_view_fit.with_priors(phi=dist.Laplace(0.0, 1.0)).fit(flipped)
    assert new.score(flipped) == pytest.approx(three_view_fit.score(three_views), abs=0.5)


def test_new_priors_learn_the_same_cells_once_they_are_paired_rightly(three_views):
    views = {name: three_views[name][:90] for name in "ab"}
    mispaired = DeepPCCA(2, 1, max_epochs=1, random_state=0).fit({**views, "b": views["b"][::-1]})
    new = mispaired.with_priors(phi=dist.Laplace(0.0, 1.0)).fit(views)
    assert new.correlations_[0] > 0.8


def test_a_swap_that_recovered_from_a_nan_is_not_converged(linear_fit, simulate, monkeypatch):
    loss, calls = Elbo.forward, count()

    def fails_once(objective, batch):
        value, elbo = loss(objective, batch)
        return value, elbo * (np.nan if objective.guide.training and next(calls) == 0 else 1)

    monkeypatch.setattr(Elbo, "forward", fails_once)
    assert linear_fit.converged_
    assert not linear_fit.with_priors(phi=dist.StudentT(8.0)).fit(simulate(500)[0]).converged_


def test_a_swap_to_a_prior_that_ties_a_views_latents_together_uses_them_all(three_views):
    fit = DeepPCCA(2, 4, recipe={"curved": True}, max_epochs=1, random_state=0).fit(three_views)
    tied = dist.MultivariateNormal(torch.zeros(6), (torch.eye(6) + 0.2) / 1.2)
    swapped = fit.with_priors(eps_a=tied).fit(three_views)
    assert swapped.model_.residuals["eps_a"].is_full
    assert swapped.score(three_views) == pytest.approx(fit.score(three_views), abs=0.5)
