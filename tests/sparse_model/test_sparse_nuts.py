"""NUTS, and the alignment of its draws."""

import numpy as np
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from sparse_data import model, punch, rows, simulate

import vpcca
from vpcca import priors
from vpcca.inference.sparse import nuts
from vpcca.inference.sparse.alignment import _symmetries, aligned

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

VIEWS = simulate(80, (4, 3), np.ones((2, 1)), noise=0.7, seed=3)[0]


@pytest.fixture(scope="module")
def sampled():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(nuts, "MAX_TREE_DEPTH", 4)
        return model(1, method="nuts", max_iter=60).fit(VIEWS)


def test_the_closed_form_predictive_agrees_with_nuts(sampled):
    closed = model(3).fit(VIEWS)
    for new in punch(rows(VIEWS, slice(30)), cells=0.3), {"a": VIEWS["a"][:30]}:
        lower, upper = sampled.predict_interval(new, "b")
        width = upper - lower
        assert (np.abs(closed.predict(new, "b") - sampled.predict(new, "b")) / width).max() < 0.06
        ratio = np.subtract(*closed.predict_interval(new, "b")[::-1]) / width
        assert ratio.mean() == pytest.approx(1, abs=0.05)
    assert closed.score(VIEWS) == pytest.approx(sampled.score(VIEWS), abs=0.05)
    np.testing.assert_allclose(closed.noise_["a"], sampled.noise_["a"], rtol=0.1)


def test_chains_are_kept_apart_and_survive_saving(sampled, tmp_path):
    draws = sampled.sample_posterior(VIEWS)
    assert draws["factors"].shape == (2, 60, 80, 1)
    by_chain = draws["loadings_a"].mean("draw")
    np.testing.assert_allclose(by_chain[0], by_chain[1], atol=0.1)
    sampled.save(tmp_path / "fit.vpcca")
    assert vpcca.load(tmp_path / "fit.vpcca").sample_posterior(VIEWS).equals(draws)


def test_the_sampled_density_is_the_programs_with_its_factors_integrated_out(sampled):
    batch = sampled.schema_(punch(rows(VIEWS, slice(1)), cells=0.3))
    values = {site: draws[0, 0] for site, draws in sampled.guide_.draws.items()}

    def log_joint(program, **more):
        conditioned = poutine.condition(program, data=values | more)
        return poutine.trace(conditioned).get_trace(batch).log_prob_sum().detach()

    grid = torch.linspace(-5, 5, 101)
    joint = torch.stack([log_joint(sampled.model_.run, factors=z.view(1, 1)) for z in grid])
    collapsed, _ = nuts._target(sampled.guide_, batch)
    torch.testing.assert_close(
        log_joint(collapsed), joint.logsumexp(0) + np.log(0.1), atol=1e-3, rtol=0
    )


def test_factors_are_sampled_too_where_they_do_not_integrate_out(monkeypatch):
    monkeypatch.setattr(nuts, "MAX_TREE_DEPTH", 4)
    views = {"a": VIEWS["a"], "b": (VIEWS["b"] > 0) * 1.0}
    settings = {"likelihoods": {"b": "bernoulli"}, "priors": {"factors": dist.Laplace(0.0, 1.0)}}
    fit = model(1, **settings).fit(views)
    chain = model(1, method="nuts", max_iter=20, n_chains=1, **settings).fit(views)
    assert chain.guide_.draws["loadings_b"].std((0, 1)).min() > 0.02
    gap = chain.predict({"a": views["a"]}, "b") - fit.predict({"a": views["a"]}, "b")
    assert np.abs(gap).mean() < 0.06


@pytest.mark.parametrize("prior", [priors.ARD(), priors.Horseshoe()])
def test_alignment_undoes_flips_and_swaps(prior):
    _, guide = model(priors={"loadings": prior}).build(simulate()[0])
    original = {name: onto(loc.detach())[None, None] for name, loc, _, onto in guide.normals()}
    order, signs = [2, 0, 1], torch.tensor([1.0, -1, -1])
    scrambled = {
        name: value[..., order] * (signs if value.dim() == 4 else 1)
        if "loadings" in name
        else value
        for name, value in original.items()
    }
    torch.testing.assert_close(aligned(guide, scrambled), original, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("chosen", "flips", "swaps"),
    [
        ({"loadings": priors.SpikeAndSlab()}, True, True),
        ({"loadings_b": priors.NonNegative()}, False, True),
        ({"factors": dist.Normal(1.0, 1.0)}, False, True),
        ({"factors": dist.Normal(0.0, torch.tensor([1.0, 2, 3]))}, True, False),
    ],
)
def test_draws_are_changed_only_by_symmetries_of_the_priors(chosen, flips, swaps):
    _, guide = model(priors=chosen).build(simulate()[0])
    assert _symmetries(guide) == (flips, swaps)
