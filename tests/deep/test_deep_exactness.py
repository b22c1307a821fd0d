"""The model and guide against hand-written formulas and the linear case's closed forms."""

import numpy as np
import pyro
import pytest
import torch
from pyro import poutine
from pyro.infer import Trace_ELBO
from scipy import stats
from scipy.linalg import block_diag
from torch.distributions import Normal, kl_divergence

from vpcca import DeepPCCA


def exact_marginal(fit):
    """The mean and covariance of all cells, in the data's units, under linear decoders."""
    model, means, shared, own = fit.model_, [], [], []
    d0, size = model.n_shared, 2 * model.n_shared + model.n_private
    basis = torch.cat([torch.zeros(1, size), torch.eye(size)])
    for view in model.views:
        schema, latents = (
            fit.schema_.view(view),
            {"phi": basis[:, :d0], f"eps_{view}": basis[:, d0:]},
        )
        with torch.no_grad():
            z = model.mix(view, latents | fit.guide_.loading_means())
            cells, noise = model.decode(view, z, basis[:, :0])
        mean, *moved = schema.restore(cells)
        weights = (moved - mean).T
        means.append(mean)
        shared.append(weights[:, :d0])
        own.append(weights[:, d0:] @ weights[:, d0:].T + np.diag(noise.numpy() * schema.scale) ** 2)
    return np.concatenate(means), np.vstack(shared) @ np.vstack(shared).T + block_diag(*own)


def test_the_elbo_lies_below_the_exact_evidence_and_the_score_converges_to_it(linear_fit, simulate):
    views, _ = simulate(200, seed=1)
    exact = stats.multivariate_normal(*exact_marginal(linear_fit)).logpdf(
        np.hstack([*views.values()])
    )
    objective = Trace_ELBO(100, max_plate_nesting=1, vectorize_particles=True)
    with torch.no_grad():
        elbo = -objective.loss(linear_fit.model_, linear_fit.guide_, views) / 200
    elbo += linear_fit.schema_.log_jacobian(linear_fit.schema_(views)).mean().item()
    assert exact.mean() - 1 < elbo < exact.mean()
    rough, fine = (
        np.abs(linear_fit.score_samples(views, n_draws=n) - exact).mean() for n in (16, 4096)
    )
    assert fine < min(0.03, rough / 4)


def test_the_score_of_rows_with_holes_is_their_exact_marginal(linear_fit, simulate):
    views, _ = simulate(10, seed=2)
    views["a"][:, 1], views["b"][:] = np.nan, np.nan
    mean, covariance = exact_marginal(linear_fit)
    seen = [0, 2, 3, 4, 5]
    exact = stats.multivariate_normal(mean[seen], covariance[np.ix_(seen, seen)])
    error = linear_fit.score_samples(views, n_draws=2**16) - exact.logpdf(views["a"][:, seen])
    assert np.abs(error).mean() < 0.06


def test_predictions_and_intervals_match_the_gaussian_conditional(linear_fit, simulate):
    views, _ = simulate(200, seed=3)
    mean, covariance = exact_marginal(linear_fit)
    slope = np.linalg.solve(covariance[:6, :6], covariance[:6, 6:])
    expected = mean[6:] + (views["a"] - mean[:6]) @ slope
    spread = np.sqrt(np.diag(covariance[6:, 6:] - covariance[6:, :6] @ slope))
    assert np.abs((linear_fit.predict({"a": views["a"]}, "b") - expected) / spread).mean() < 0.12
    lower, upper = linear_fit.predict_interval({"a": views["a"]}, "b")
    np.testing.assert_allclose((upper - lower).mean(0), 2 * 1.645 * spread, rtol=0.1)


@pytest.mark.parametrize("given", ["ab", "a"])
def test_intervals_of_phi_cover_the_true_phi(per_view_fit, simulate, given):
    views, phi = simulate(2000, seed=4)
    draws = per_view_fit.sample_posterior({name: views[name] for name in given}, 300)["phi"][0]
    sign = np.sign((draws.mean("draw").to_numpy() * phi).sum(0))
    lower, upper = np.quantile(draws.to_numpy() * sign, [0.05, 0.95], axis=0)
    np.testing.assert_allclose(((lower < phi) & (phi < upper)).mean(0), 0.9, atol=0.04)


@pytest.mark.parametrize("published", [False, True])
@pytest.mark.parametrize("primary_view", [None, "b"])
def test_the_guides_draws_have_the_stated_moments(three_views, published, primary_view):
    settings = DeepPCCA(
        2, 1, published=published, primary_view=primary_view, tie_correlations=True, random_state=0
    )
    model, guide = settings.build(three_views)
    row = {name: x[:1] for name, x in three_views.items()}
    with torch.no_grad():
        for encoder in guide.encoders_of("a") + guide.encoders_of("b"):
            encoder.network.network.bias[-2:] += torch.tensor([4.0, 2.0])  # a p far from 0
        mean, scale, p, _ = guide.eval().encode(model.reader(row))
        with pyro.plate("draws", 40_000, dim=-2):
            trace = poutine.trace(guide).get_trace(row)
        values = {name: site["value"] for name, site in trace.nodes.items() if "value" in site}
        z = torch.cat([model.mix(view, values) for view in "abc"], 1)
    torch.testing.assert_close(
        (z.mean(0) - mean[0]) / scale[0], torch.zeros(3, 3), atol=0.03, rtol=0
    )
    torch.testing.assert_close(z.std(0), scale[0], rtol=0.02, atol=0)
    for coordinate, expected in enumerate([*p[0], 0]):
        pairs = torch.corrcoef(z[..., coordinate].T)[[0, 0, 1], [1, 2, 2]]
        np.testing.assert_allclose(pairs, float(expected), atol=0.02)


def test_phi_from_one_view_has_the_stated_mean_and_variance(per_view_fit, three_views):
    guide, rho = per_view_fit.guide_, per_view_fit.model_.correlations[0]
    encoding = guide.encode(per_view_fit.schema_({"a": three_views["a"]}))
    q = guide.shared(encoding)
    torch.testing.assert_close(q.mean, rho.sqrt() * encoding.mean[:, 0, :2])
    torch.testing.assert_close(q.variance, 1 - rho + rho * encoding.scale[:, 0, :2] ** 2)


@pytest.mark.parametrize("primary_view", [None, "a"])
@torch.no_grad()
def test_the_published_loss_is_equations_5_and_6(simulate, primary_view):
    views, _ = simulate(8)
    views["b"] = (views["b"] > 0).astype(float)
    model, guide = DeepPCCA.as_published(
        2, 1, primary_view=primary_view, likelihoods={"b": "bernoulli"}, random_state=0
    ).build(views)
    batch = model.reader(views)
    mean, sigma, p, _ = guide.eval().encode(batch)
    lambda_0, lambda_m = 1 / 500, 1 / 2
    w = sigma[..., :2] * p[:, None].sqrt()
    psi = sigma**2 - torch.cat([w**2, torch.zeros(8, 2, 1)], -1)
    used = slice(1 if primary_view else 2)  # eq. 9 or eq. 8
    mu0 = (lambda_m * w * mean[..., :2])[:, used].sum(1) / (
        lambda_0 + (lambda_m * w**2)[:, used].sum(1)
    )
    w = torch.cat([w, torch.zeros(8, 2, 1)], -1)

    def times_w(phi):
        return w * torch.cat([phi, torch.zeros(*phi.shape[:-1], 1)], -1).unsqueeze(-2)

    q_phi, q_eps = Normal(mu0, 1.0), Normal(mean - times_w(mu0), psi.sqrt())
    p_phi, p_eps = Normal(0.0, lambda_0**-0.5), Normal(0.0, lambda_m**-0.5)

    def reconstruction(phi, eps):
        z = times_w(phi) + eps
        loc, scale = model.decoders["a"](z[..., 0, :], batch.covariates)
        logits, _ = model.decoders["b"](z[..., 1, :], batch.covariates)
        real, binary = batch.views["a"].values, batch.views["b"].values
        return (
            Normal(loc, scale).log_prob(real).sum() + (binary * logits - logits.exp().log1p()).sum()
        )

    # With the same draws, the loss is the hand-written one to rounding error.
    trace = poutine.trace(guide).get_trace(views)
    phi = trace.nodes["phi"]["value"]
    eps = torch.stack([trace.nodes[f"eps_{view}"]["value"] for view in "ab"], 1)
    sampled_kl = sum(
        (q.log_prob(x) - prior.log_prob(x)).sum()
        for q, prior, x in [(q_phi, p_phi, phi), (q_eps, p_eps, eps)]
    )
    loss = Trace_ELBO().loss(model, poutine.replay(guide, trace), views)
    assert loss == pytest.approx((sampled_kl - reconstruction(phi, eps)).item(), rel=1e-5)

    # On average it is eq. 5 with the closed-form KL of eq. 6.
    n = 20_000
    kl = kl_divergence(q_phi, p_phi).sum() + kl_divergence(q_eps, p_eps).sum()
    expected = kl - reconstruction(q_phi.sample((n,)), q_eps.sample((n,))) / n
    loss = Trace_ELBO(n, max_plate_nesting=1, vectorize_particles=True).loss(model, guide, views)
    assert loss == pytest.approx(expected.item(), rel=0.005)
