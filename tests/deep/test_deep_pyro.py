"""The built model and guide as ordinary Pyro programs."""

import pickle

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import SVI, Predictive, Trace_ELBO

from vpcca import DeepPCCA


@pytest.fixture(autouse=True)
def own_store():
    with pyro.get_param_store().scope():
        yield


def hierarchical(shape):
    scale = pyro.sample("tau", dist.LogNormal(0.0, 0.5).expand(shape).to_event(1))
    return dist.Normal(pyro.param("shift", torch.zeros(shape)), scale)


@pytest.mark.parametrize("settings", [{}, {"published": True}, {"priors": {"phi": hierarchical}}])
def test_two_pairs_in_turn_train_under_plain_svi(simulate, settings):
    views, _ = simulate(100)
    views["image"] = np.tile(views["a"], (1, 6)).reshape(100, 6, 6)
    views["b"][::3] = np.nan
    for seed in range(2):
        model, guide = DeepPCCA(2, 1, random_state=seed, **settings).build(views)
        before = [w.clone() for w in guide.with_model().parameters()]
        svi = SVI(model, guide, pyro.optim.Adam({"lr": 3e-3}), Trace_ELBO())
        losses = [svi.step(views) for _ in range(12)]
        assert losses[-1] < losses[0]
        moved = [
            not torch.equal(old, new)
            for old, new in zip(before, guide.with_model().parameters(), strict=True)
            if new.requires_grad
        ]
        assert np.mean(moved) > 0.9

    fit = DeepPCCA.from_pyro(model, guide)
    latents = fit.transform(views)
    svi.step(views)
    np.testing.assert_array_equal(fit.transform(views), latents)
    if "priors" not in settings:
        np.testing.assert_array_equal(pickle.loads(pickle.dumps(fit)).transform(views), latents)
        assert pickle.loads(pickle.dumps(guide)).model.views == model.views


def test_predictive_draws_an_absent_view_and_changes_nothing(three_views):
    model, guide = DeepPCCA(2, 1, tie_correlations=True, random_state=0).build(three_views)
    rho, given = model.correlations.clone(), {"a": three_views["a"][:5]}
    for parallel in (False, True):
        draws = Predictive(model, guide=guide, num_samples=400, parallel=parallel)(given)
        drawn = draws["x_b"].reshape(400, 5, 5).mean(0).numpy()
        fit = DeepPCCA.from_pyro(model, guide)
        np.testing.assert_allclose(
            fit.schema_.view("b").restore(drawn), fit.predict(given, "b"), atol=0.3
        )
    assert torch.equal(model.correlations, rho)


def test_the_agreement_term_is_scaled_with_the_plate_and_only_trains(three_view_fit, three_views):
    _, guide = DeepPCCA(2, 1, random_state=0).build(three_views)

    def log_probs(**size):
        torch.manual_seed(0)
        trace = poutine.trace(guide).get_trace(three_views, **size)
        trace.compute_log_prob()
        return np.array([trace.nodes[site]["log_prob_sum"].item() for site in ("phi", "agreement")])

    np.testing.assert_allclose(log_probs(n_rows=3000), 10 * log_probs(), rtol=1e-4)
    assert "agreement" not in poutine.trace(three_view_fit.guide_).get_trace(three_views)
