"""The closed-form solver, against the Pyro program and against plain linear algebra."""

from itertools import islice

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pyro.infer import Trace_ELBO
from scipy.linalg import expm
from sparse_data import (
    PAIR,
    PATTERN,
    Unscaled,
    as_batch,
    blocks_of,
    explained,
    has_pattern,
    model,
    punch,
    rows,
    simulate,
)

from vpcca.datasets import sinusoids
from vpcca.inference.sparse import blocks, search
from vpcca.inference.sparse.cells import Dense
from vpcca.inference.sparse.regression import Gaussians, Piece, Sums, regress
from vpcca.inference.sparse.rotation import Moments, Relevance, best_rotation
from vpcca.inference.sparse.variational import Settings, noise_rate, sweep
from vpcca.model.sparse import OFFSET_SCALE, SparseModel
from vpcca.priors import ARD, GammaPrecision

SETTINGS = Settings(0.5, 1e-3, 6.0, None, OFFSET_SCALE**2, noise_by_view=False)


def some_sweeps(data, count, n_factors=2, n_private=0, settings=SETTINGS):
    limits = search.Limits(n_factors, n_private, 0.0)
    sweeps = search.solve(data, settings, limits, search.begin(data, settings, limits, 0))
    return [reached.best for reached in islice(sweeps, count)]


def tensor(values):
    return torch.tensor(values, dtype=torch.float32)


def draw(q):
    normal = torch.randn(q.variances.shape)
    return tensor(q.mean) + (normal * tensor(q.variances).sqrt()) @ tensor(q.axes).T


def gaussian_entropy(q):
    axes = tensor(q.axes[q.axes.any(1)])
    covariance = (axes * tensor(q.variances)[:, None]) @ axes.T
    return dist.MultivariateNormal(torch.zeros(len(axes)), covariance).entropy().sum()


@pytest.mark.parametrize(("n_private", "by_view"), [(0, False), (1, True)])
def test_the_bound_is_the_pyro_programs_elbo(n_private, by_view):
    views = punch(simulate(25, (4, 3))[0], cells=0.15, whole=0.1)
    covariates = np.random.default_rng(0).normal(size=(25, 1))
    data, settings = blocks_of(views, covariates), SETTINGS._replace(noise_by_view=by_view)
    before = some_sweeps(data, 1, 2, n_private, settings)[0]
    state = sweep(data, before, settings)
    k, order = state.n_factors, np.concatenate(data.rows)
    priors = {
        f"noise_{name}": GammaPrecision(6.0, noise_rate(noise, settings))
        for name, noise in zip(views, before.noise, strict=True)
    }
    program = SparseModel(Unscaled(views, 1), torch.tensor(state.allowed), priors, by_view)

    def guide(batch):
        # The solver's Gaussians span two sites: they are points here, and their entropy is added.
        for name, q, noise, prior, uses in zip(views, *state[1:5], strict=True):
            shape = ARD().shape + len(q.mean) / 2
            relevance = dist.Gamma(shape, tensor(shape * prior[:k][uses]))
            pyro.sample(f"loadings_{name}_relevance", relevance.to_event(1))
            drawn = draw(q)
            pyro.sample(f"loadings_{name}", dist.Delta(drawn[:, :k][:, uses], event_dim=2))
            pyro.sample(f"offsets_{name}", dist.Delta(drawn[:, k:], event_dim=2))
            root = dist.transforms.PowerTransform(-0.5)
            level = dist.TransformedDistribution(dist.Gamma(*map(tensor, noise)), [root])
            pyro.sample(f"noise_{name}", level.to_event(1))
        with pyro.plate("rows", len(batch)):
            factors = torch.cat([draw(q)[:, :k] for q in state.rows])
            pyro.sample("factors", dist.Delta(factors, event_dim=1))

    batch = as_batch(rows(views, order), covariates[order])
    elbos = [-Trace_ELBO().loss(program.run, guide, batch) for _ in range(200)]
    entropy = sum(map(gaussian_entropy, state.rows + state.loadings)).item()
    standard_error = np.std(elbos) / np.sqrt(len(elbos))
    assert standard_error < 0.8
    assert np.mean(elbos) + entropy == pytest.approx(state.bound, abs=3.5 * standard_error)


@given(
    seed=st.integers(0, 999),
    cells=st.sampled_from([0, 0.4]),
    whole=st.sampled_from([0, 0.3]),
    n_private=st.integers(0, 1),
    by_view=st.booleans(),
)
def test_plain_sweeps_never_lower_the_bound(seed, cells, whole, n_private, by_view):
    views = punch(simulate(30, (6, 4), seed=seed)[0], cells, whole, seed)
    data = blocks_of(views, np.random.default_rng(seed).normal(size=(30, 2)))
    settings = SETTINGS._replace(noise_by_view=by_view)
    states = some_sweeps(data, 1, 4, n_private, settings)
    for _ in range(6):
        states.append(sweep(data, states[-1], settings, keep_axes=True))
    assert (np.diff([state.bound for state in states]) > -1e-8).all()


def random_design(rng):
    return Gaussians(rng.normal(size=(30, 3)), rng.normal(size=(3, 3)), rng.random((30, 3)) / 5)


@pytest.mark.parametrize("holes", [0.0, 0.4])
def test_regressions_reach_the_exact_posterior_mean(holes):
    rng = np.random.default_rng(0)
    design, mask = random_design(rng), (rng.random((5, 30)) >= holes) * 1.0
    values, weight, prior = rng.normal(size=(5, 30)) * mask, rng.uniform(1, 4, 5), rng.random(3)
    piece = Piece(lambda: Dense(values, mask), mask.mean(0) if holes else None, design, design.mean)
    sums, linear = Sums([piece], design.mean), values @ design.mean
    fit = regress(Gaussians.at(np.zeros((5, 3))), sums, weight, prior, False)
    for _ in range(30 if holes else 0):
        fit = regress(fit.posterior, sums, weight, prior, False)

    q = fit.posterior
    moments = design.mean[:, :, None] * design.mean[:, None]
    moments += (design.axes * design.variances[:, None]) @ design.axes.T
    gram = np.tensordot(mask, moments, 1)
    covariance = np.linalg.inv(weight[:, None, None] * gram + np.diag(1 / prior))
    np.testing.assert_allclose(q.mean, np.matvec(covariance, weight[:, None] * linear), atol=1e-6)
    own = (q.axes * q.variances[:, None]) @ q.axes.T
    quadratic = np.einsum("ikl,ikl->i", gram, own + q.mean[:, :, None] * q.mean[:, None])
    np.testing.assert_allclose(fit.explained, 2 * np.vecdot(q.mean, linear) - quadratic)
    if not holes:
        np.testing.assert_allclose(own, covariance, atol=1e-12)


def test_the_rotation_unmixes_shared_and_private_factors():
    squares = np.array([np.diag([40.0, 30, 0.01]), np.diag([20.0, 0.01, 25])])
    mixing = expm(np.random.default_rng(0).normal(0, 0.3, (3, 3)))
    mixed = Moments(100 * np.eye(3), squares).rotated(mixing)
    relevance = Relevance(np.ones((2, 3), bool), np.array([40, 40]), 1e-3, 1e-3, 1.0)
    rotation, _ = best_rotation(mixed, relevance, 100, n_steps=100, tolerance=1e-9)
    np.testing.assert_allclose(np.abs(mixing @ rotation), np.eye(3), atol=0.04)


def test_rare_sets_of_views_share_a_group_and_fit_as_well(monkeypatch):
    views = punch(simulate(200, (12, 10, 8), PATTERN)[0], whole=0.3)
    apart = model().fit(views)
    monkeypatch.setattr(blocks, "MAX_PATTERNS", 2)
    assert len(blocks_of(views).rows) == 3
    assert model().fit(views).score(views) == pytest.approx(apart.score(views), abs=0.1)


def test_the_toy_example_has_one_shared_and_two_private_factors():
    for seed in range(20):
        views, signals = sinusoids(seed)
        fit = model(15, random_state=seed).fit(views)
        assert has_pattern(fit, PAIR)
        between = np.corrcoef(signals.T, fit.transform(views).T)[:3, 3:]
        assert np.abs(between).max(1).min() >= 0.99


@pytest.mark.parametrize("hidden", [{"cells": 0.2}, {"whole": 0.2}])
def test_the_pattern_is_recovered_and_intervals_cover_hidden_cells(hidden):
    complete, _ = simulate(800, (40, 30, 20), PATTERN, noise=1.0)
    views = punch(complete, **hidden)
    fit = model().fit(views)
    assert has_pattern(fit, PATTERN)
    assert fit.converged_
    assert fit.history_.elbo.is_monotonic_increasing
    inside = []
    for name, truth in complete.items():
        lower, upper = fit.predict_interval(views, name)
        inside.append(((lower < truth) & (truth < upper))[np.isnan(views[name])])
    assert 0.88 < np.concatenate(inside).mean() < 0.92


@pytest.mark.parametrize("widths", [(10, 8), (5, 5)])
def test_many_rows_of_few_features_do_not_turn_noise_into_factors(widths):
    fit = model().fit(simulate(3000, widths, seed=100)[0])
    assert has_pattern(fit, PAIR)
    assert fit.noise_["a"].median() == pytest.approx(0.5, abs=0.05)


def test_the_limit_grows_while_every_factor_is_in_use():
    views, _ = simulate(300, (80, 70), np.ones((2, 45)))
    assert len(model().fit(views).active_) == 45
    assert len(model(7).fit(views).active_) == 7


def test_a_shared_factor_is_not_split_by_rows_that_lack_views():
    views, _ = simulate(400, (500, 400, 60), PATTERN, noise=1.0)
    fit = model().fit(punch(rows(views, slice(120)), whole=0.25))
    assert has_pattern(fit, PATTERN)
    test = rows(views, slice(120, None))
    error = np.mean((fit.predict({"a": test["a"]}, "b") - test["b"]) ** 2)
    assert error < 2.3  # b's private factor and its noise leave 2


def test_private_columns_stay_in_their_view():
    views, factors = simulate(200)
    fit = model(1, n_private=2).fit(views)
    assert has_pattern(fit, PAIR)
    assert (fit.variance_explained_.to_numpy()[~fit.active_.to_numpy()] == 0).all()
    assert explained(factors, fit.transform(views)).min() > 0.9


def test_noise_alone_gives_no_active_factor():
    rng = np.random.default_rng(0)
    views = {"a": rng.normal(size=(200, 30)), "b": rng.normal(size=(200, 20))}
    fit = model().fit(views)
    assert not fit.active_.to_numpy().any()
    assert np.abs(fit.predict({"a": views["a"]}, "b") - views["b"].mean(0)).max() < 0.1


@given(
    n_rows=st.integers(2, 12),
    widths=st.tuples(st.integers(1, 5), st.integers(1, 30)),
    noise=st.sampled_from([0.0, 1.0]),
    n_private=st.integers(0, 2),
    method=st.sampled_from(["variational", "map"]),
)
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_tiny_and_noiseless_tables_give_finite_results(n_rows, widths, noise, n_private, method):
    views, _ = simulate(n_rows, widths, noise=noise)
    fit = model(n_private=n_private, method=method, max_iter=50).fit(views)
    assert np.isfinite(fit.score(views))
    assert np.isfinite(fit.predict_interval({"a": views["a"]}, "b")).all()
    assert (fit.variance_explained_.sum() <= 1 + 1e-6).all()
    assert np.isfinite(fit.sample_posterior(views, 2)["loadings_a"]).all()
