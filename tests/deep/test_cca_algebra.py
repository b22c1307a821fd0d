"""Theorem 1, Lemma 1 and the agreement term, against answers found another way."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import minimize

from vpcca.guides.cca import lemma_1, theorem_1, theorem_1_axes, variance_of_sum
from vpcca.guides.deep import agreement
from vpcca.guides.deep.linear import linear_posterior

seeds, view_counts = st.integers(0, 10_000), st.integers(1, 5)


def uniform(rng, low, high, *shape):
    return torch.tensor(rng.uniform(low, high, shape))


@given(seeds, view_counts)
def test_lemma_1_minimises_equation_7(seed, n_views):
    rng = np.random.default_rng(seed)
    mean, loading = uniform(rng, -3, 3, n_views, 3), uniform(rng, 0, 2, n_views, 3)
    precision, prior_precision = uniform(rng, 0.1, 9, n_views, 1), rng.uniform(0.01, 3)

    def equation_7(mu0):
        residual_means = mean - loading * torch.tensor(mu0)
        return (prior_precision * mu0 @ mu0 + (precision * residual_means**2).sum().item()) / 2

    found, _ = lemma_1(mean, loading, precision, 0.0, prior_precision)
    np.testing.assert_allclose(found, minimize(equation_7, np.zeros(3), tol=1e-10).x, atol=1e-4)


@given(seeds, view_counts)
def test_lemma_1_with_matrices_is_the_gaussian_conditional_of_the_seen_cells(seed, size):
    rng = np.random.default_rng(seed)
    loadings, noise, cells = (
        uniform(rng, -2, 2, 6, size),
        uniform(rng, 0.01, 2, 6),
        uniform(rng, -3, 3, 9, 6),
    )
    seen = uniform(rng, 0, 1, 3, 6).repeat(3, 1) > 0.4
    q = linear_posterior(cells, seen.double(), loadings, noise)
    for row, kept in enumerate(seen):
        w = loadings[kept]
        gain = w.T @ torch.linalg.inv(w @ w.T + noise[kept].diag() ** 2)
        spread = q.spread.expand(9, -1, -1)[row]
        torch.testing.assert_close(q.mean[row], gain @ cells[row, kept], atol=1e-6, rtol=0)
        torch.testing.assert_close(spread.T @ spread, torch.eye(size) - gain @ w, atol=1e-6, rtol=0)


def test_theorem_1s_axes_are_those_that_the_views_share_in_falling_order():
    rng = np.random.default_rng(0)
    r, turn = np.array([0.9, 0.5, 0.0]), np.linalg.qr(rng.normal(size=(3, 3)))[0]
    a = rng.normal(size=(20_000, 3))
    means = np.stack([a, r * a + np.sqrt(1 - r**2) * rng.normal(size=a.shape)], 1) @ turn.T
    np.testing.assert_allclose(
        abs(turn.T @ theorem_1_axes(torch.tensor(means)).numpy()), np.eye(3), atol=0.05
    )


@given(seeds, st.integers(2, 5))
def test_theorem_1_gives_the_variances_and_the_correlation(seed, n_views):
    rng = np.random.default_rng(seed)
    scale, p = uniform(rng, 0.1, 3, n_views, 1), uniform(rng, 0, 1, 1)
    loading, residual = theorem_1(scale, p)
    covariance = loading @ loading.T + residual[:, 0].diag() ** 2
    correlation = p + (1 - p) * torch.eye(n_views)
    torch.testing.assert_close(covariance, scale * correlation * scale.T)
    weight = uniform(rng, -2, 2, n_views, 1)
    torch.testing.assert_close(
        variance_of_sum(weight, scale, p), (weight.T @ covariance @ weight)[0]
    )


def test_the_latent_penalty_is_least_at_the_canonical_directions_in_order():
    rng = np.random.default_rng(0)
    r = np.array([0.3, 0.9, 0.6])
    a = rng.normal(size=(20_000, 3))
    x = torch.tensor(np.stack([a, r * a + np.sqrt(1 - r**2) * rng.normal(size=a.shape)], 1)).float()
    weights = torch.tensor(rng.normal(size=(2, 3, 3)) / 3, dtype=torch.float32, requires_grad=True)
    search = torch.optim.LBFGS([weights], max_iter=200, line_search_fn="strong_wolfe")

    def moments():
        return agreement.moments(torch.einsum("nmi,mij->nmj", x, weights), torch.ones(len(x), 2, 1))

    def closure():
        search.zero_grad()
        (loss := agreement.latent_penalty(moments())).backward()
        return loss

    search.step(closure)
    np.testing.assert_allclose(
        agreement.correlations(moments())[0].detach(), [0.9, 0.6, 0.3], atol=0.02
    )


def test_rho_is_recovered_for_each_view_from_rows_that_lack_views():
    rng = np.random.default_rng(0)
    rho = np.array([[0.9], [0.5], [0.7], [0.2]])
    z = np.sqrt(rho) * rng.normal(size=(60_000, 1, 1))
    z = z + np.sqrt(1 - rho) * rng.normal(size=z.shape)
    present = torch.tensor(rng.random(z.shape) > 0.3).float()
    means = torch.tensor(3 * z + 1).float().where(present > 0, 99.0)
    np.testing.assert_allclose(
        agreement.correlations(agreement.moments(means, present)), rho, atol=0.03
    )


def test_one_view_has_nothing_to_agree_with():
    moments = agreement.moments(torch.randn(50, 1, 3), torch.ones(50, 1, 1))
    assert agreement.latent_penalty(moments) == pytest.approx(0)
