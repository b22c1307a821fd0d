"""The paper's MAP estimator."""

from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pyro import poutine
from sparse_data import PAIR, Unscaled, as_batch, blocks_of, has_pattern, model, punch, simulate

from vpcca.datasets import sinusoids
from vpcca.inference.sparse.map import Penalties, Point, solve
from vpcca.model.sparse import SparseModel
from vpcca.priors import GammaPrecision

A, B = 3.0, 0.5


def sweeps_from_random(views, n_factors, alpha, count, seed=0):
    data, rng = blocks_of(views), np.random.default_rng(seed)
    start = Point(
        rows=np.column_stack([rng.normal(size=(data.n_rows, n_factors)), np.ones(data.n_rows)]),
        loadings=[rng.normal(size=(width, n_factors + 1)) for width in data.widths],
        variances=np.ones(2),
        allowed=np.ones((2, n_factors), bool),
    )
    start.rows[:, :n_factors] /= np.sqrt((start.rows[:, :n_factors] ** 2).mean(0))
    points = islice(solve(data, Penalties(A, np.full(2, B), alpha), 0.0, start), count)
    return [(point, point.objective) for point in points]


def test_the_objective_is_minus_the_pyro_programs_log_joint():
    views = punch(simulate(40, pattern=np.ones((2, 2)))[0], cells=0.1)
    allowed, priors = torch.ones(2, 2, dtype=torch.bool), {"noise": GammaPrecision(A, B)}
    program = SparseModel(Unscaled(views), allowed, priors, noise_by_view=True)

    def log_joint(point):
        values = {"factors": point.rows[:, :2]}
        for name, c, variance in zip(views, point.loadings, point.variances, strict=True):
            values[f"loadings_{name}"], values[f"offsets_{name}"] = c[:, :2], c[:, 2:]
            values[f"loadings_{name}_relevance"] = 1 / (c[:, :2] ** 2).mean(0)  # eq. 5
            values[f"noise_{name}"] = np.sqrt([variance])
        tensors = {site: torch.tensor(value).float() for site, value in values.items()}
        conditioned = poutine.condition(program.run, data=tensors)
        trace = poutine.trace(conditioned).get_trace(as_batch(views, np.empty((40, 0))))
        # The paper has flat priors on offsets and relevances, and its density is of the precision.
        total = trace.log_prob_sum(lambda site, _: not ("offsets" in site or "relevance" in site))
        return total.item() + 1.5 * np.log(point.variances).sum()

    sweeps = sweeps_from_random(views, 2, alpha=1e-9, count=12)
    (first, high), (last, low) = sweeps[1], sweeps[-1]
    assert high - low > 5
    assert log_joint(last) - log_joint(first) == pytest.approx(high - low, abs=0.01)


@given(
    seed=st.integers(0, 999), alpha=st.sampled_from([1e-6, 0.1]), holes=st.sampled_from([0, 0.3])
)
def test_every_sweep_lowers_the_objective(seed, alpha, holes):
    views = punch(simulate(30, seed=seed)[0], holes, holes / 2, seed)
    values = [value for _, value in sweeps_from_random(views, 5, alpha, 10, seed)]
    assert len(values) == 10  # the solver would stop at a rise
    assert (np.diff(values) < 0).all()


def test_the_penalty_takes_spare_columns_to_exactly_zero():
    point, _ = sweeps_from_random(simulate(100, (20, 20))[0], 8, 1e-3, 100)[-1]
    in_use = np.vstack(point.loadings)[:, :8].any(0)
    assert 3 <= in_use.sum() < 8
    np.testing.assert_allclose((point.rows[:, :8] ** 2).mean(0), 1)


def test_the_toy_example_has_one_shared_and_two_private_factors():
    fits = [model(15, method="map").fit(sinusoids(seed)[0]) for seed in range(20)]
    assert sum(has_pattern(fit, PAIR) for fit in fits) >= 18
    assert all(fit.history_.objective.is_monotonic_decreasing for fit in fits)


def test_missing_cells_get_the_fixed_point_of_the_papers_em():
    views, _ = simulate()
    fit = model(method="map").fit(views)
    new = punch(views, cells=0.4)
    cells = np.hstack(list(new.values()))
    loadings = np.vstack(list(fit.loadings_.values()))
    weighted = loadings / np.hstack(list(fit.noise_.values()))[:, None] ** 2
    means = np.hstack([x.mean(0) for x in views.values()])
    filled = np.where(np.isnan(cells), means, cells)
    for _ in range(2000):  # section 3.2
        factors = np.linalg.solve(
            np.eye(3) + loadings.T @ weighted, weighted.T @ (filled - means).T
        )
        filled = np.where(np.isnan(cells), means + factors.T @ loadings.T, cells)
    np.testing.assert_allclose(np.hstack(list(fit.impute(new).values())), filled, atol=0.01)


def test_draws_are_conditional_on_the_loadings_and_one_noise_level_a_view():
    views, _ = simulate()
    fit = model(method="map").fit(views)
    spread = fit.sample_posterior(views, 20).std("draw")
    assert spread["loadings_a"].max() < 1e-6
    assert spread["factors"].min() > 0.01
    np.testing.assert_allclose(fit.noise_["a"], fit.noise_["a"].iloc[0])


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_a_warm_start_goes_on_from_the_point_reached():
    views, _ = simulate()
    fit = model(
        method="map", max_iter=20, tol=0, warm_start=True, priors={"noise": GammaPrecision(A, B)}
    )
    objective = fit.fit(views).fit(views).history_.objective
    assert objective[20] < objective[1]


def test_a_strong_noise_prior_is_obeyed():
    views, _ = simulate()
    fit = model(method="map", priors={"noise": GammaPrecision(1e6, 0.64e6)}).fit(views)
    np.testing.assert_allclose(fit.guide_.summaries()["a"].mean.noise.detach(), 0.8, rtol=0.01)
