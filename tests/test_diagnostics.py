"""Diagnostics raise the alarm when they should and only then, and draws suit ArviZ."""

import copy
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import stats

import vpcca
from vpcca import Views
from vpcca.diagnostics import diagnosis, verdicts
from vpcca.diagnostics.coverage import coverage, randomised_rank
from vpcca.diagnostics.latents import sequential_r2
from vpcca.diagnostics.pareto import pareto_k

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
QUIET = {"progress": False, "random_state": 0, "device": "cpu"}


def simulate(n_rows, seed, noise=0.5):
    loadings, rng = np.random.default_rng(0).normal(size=(2, 12)), np.random.default_rng(seed)
    cells = rng.normal(size=(n_rows, 2)) @ loadings + noise * rng.normal(size=(n_rows, 12))
    table = pd.DataFrame(cells, [f"s{i}" for i in range(n_rows)], list("abcdefghijkl"))
    return Views({"left": table.iloc[:, :6], "right": table.iloc[:, 6:]})


TRAIN, TEST = simulate(400, 1), simulate(200, 2)


@pytest.fixture(scope="module")
def az():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        return pytest.importorskip("arviz")


@pytest.fixture(scope="module")
def per_view():
    return vpcca.DeepPCCA(
        2, 2, tie_correlations=True, max_epochs=60, learning_rate=0.02, **QUIET
    ).fit(TRAIN)


@pytest.fixture(scope="module")
def sparse():
    return vpcca.SparsePCCA(2, **QUIET).fit(TRAIN)


@pytest.fixture(scope="module")
def deep():
    return vpcca.DeepPCCA(2, 2, max_epochs=5, **QUIET).fit(TRAIN)


@pytest.fixture(scope="module")
def nuts():
    return vpcca.SparsePCCA(2, method="nuts", max_iter=8, **QUIET).fit(TRAIN[:60])


def test_a_true_model_passes_every_check(sparse):
    found = vpcca.diagnose(sparse, TEST)
    assert found.ok
    assert found.pareto_k is found.r_hat is None
    assert_allclose(found.coverage["coverage"], 0.9, atol=0.03)
    assert (found.latents > 0.9).all()
    assert repr(found).startswith("Diagnosis: no warnings\n  ok       convergence")
    assert repr(found) == repr(vpcca.diagnose(sparse, TEST))


@pytest.mark.parametrize("kind", ["sparse", "deep"])
@pytest.mark.parametrize("given", [["left", "right"], ["left"]])
def test_noisier_rows_find_the_intervals_too_narrow(request, kind, given):
    found = vpcca.diagnose(request.getfixturevalue(kind), simulate(60, 2, noise=2).select(given))
    assert "Too narrow for 'left'" in found.warnings["coverage"]
    assert not found.ok


def test_cleaner_rows_find_the_intervals_too_wide(sparse):
    status, message = vpcca.diagnose(sparse, simulate(200, 2, noise=0.01)).checks["coverage"]
    assert status == "note"
    assert "Too wide for 'left'" in message


def test_a_fit_that_was_cut_short_is_reported():
    fit = vpcca.SparsePCCA(max_iter=1, **QUIET).fit(TRAIN)
    assert "Raise max_iter" in vpcca.diagnose(fit, TEST[:20]).warnings["convergence"]


def test_a_limit_on_the_factors_that_binds_is_noted():
    fit = vpcca.SparsePCCA(1, **QUIET).fit(TRAIN)
    assert "higher n_factors" in vpcca.diagnose(fit, TEST[:20]).checks["latents"].message


@pytest.mark.parametrize(("n_cut", "status"), [(0, "ok"), (1, "note"), (2, "warning")])
def test_latents_that_are_cut_off_from_the_views_have_collapsed(per_view, n_cut, status):
    fit = copy.deepcopy(per_view)
    fit.model_.correlation_logits.data[:, :n_cut] = -20
    found = vpcca.diagnose(fit, TEST[:30])
    assert list(found.latents < 0.01) == [i < n_cut for i in range(2)]
    assert found.checks["latents"].status == status


def test_a_view_whose_private_latents_are_unused_is_named(per_view):
    def with_private_means(size):
        def change(_, __, output):
            mean, scale, *rest = output
            mean = torch.cat([mean[:, :2], size * mean[:, :2]], 1)
            return mean, torch.ones_like(scale), *rest

        return change

    fit = copy.deepcopy(per_view)
    fit.guide_.encoders["left"].register_forward_hook(with_private_means(100))
    fit.guide_.encoders["right"].register_forward_hook(with_private_means(0))
    found = vpcca.diagnose(fit, TEST[:12])
    assert_allclose(found.private, [[1, 0], [1, 0]], atol=0.01)
    assert "All have collapsed in 'right'." in found.checks["private"].message


def test_one_row_is_not_taken_for_a_collapse(sparse):
    assert vpcca.diagnose(sparse, TEST[:1]).checks["latents"].status == "skipped"


def test_rows_with_no_cells_are_refused(sparse):
    with pytest.raises(ValueError, match="nothing to check"):
        vpcca.diagnose(sparse, {"left": TEST["left"] * np.nan})


def test_a_guide_far_from_the_posterior_has_high_pareto_k():
    deep = vpcca.DeepPCCA(2, 2, max_epochs=1, recipe={"moved": True}, **QUIET).fit(TRAIN)
    broken = copy.deepcopy(deep)
    broken.model_.decoders["left"].register_forward_hook(lambda _, __, out: (-out[0], out[1] / 5))
    good, bad = (vpcca.diagnose(fit, TEST[:30]) for fit in (deep, broken))
    assert list(bad.pareto_k.index) == list(TEST.index[:30])
    assert bad.pareto_k.median() > good.pareto_k.median() + 1
    assert "Pareto k" in bad.warnings
    assert "Pareto k" not in good.warnings


@pytest.mark.parametrize("k", [0.2, 0.7, 1.5])
def test_pareto_k_recovers_the_tail_and_agrees_with_arviz(az, k):
    log_weights = np.log(stats.genpareto(k).rvs((4000, 30), random_state=0)) - 1e4
    found = pareto_k(log_weights)
    assert found.mean() == pytest.approx(k, abs=0.1)
    assert_allclose(found, az.psislw(log_weights.T.copy())[1], atol=1e-6)


@pytest.mark.filterwarnings("error")
def test_pareto_k_of_equal_weights_and_of_one_that_dwarfs_the_rest():
    equal, lone = pareto_k(np.c_[np.zeros(500), -1e4 * np.arange(500)])
    assert equal == -np.inf
    assert lone > 1


def test_r_hat_sees_chains_that_disagree(nuts):
    fit, generator = copy.deepcopy(nuts), torch.Generator().manual_seed(0)
    for site, draws in fit.guide_.draws.items():
        fit.guide_.draws[site] = torch.randn(2, 300, *draws.shape[2:], generator=generator)
    fit.guide_.draws["noise_right"][1] += 2
    r_hat = diagnosis._r_hat(fit)
    assert list(r_hat.index[r_hat > 1.05]) == ["noise_right"]
    assert verdicts.mixing(r_hat, nuts.history_).status == "warning"
    assert "R-hat" in vpcca.diagnose(nuts, TEST[:12]).checks


def test_divergences_are_added_over_chains():
    history = pd.DataFrame({"divergences": [0, 1, 2, 0, 0, 1]})
    status, message = verdicts.mixing(pd.Series({"noise": 1.0}), history)
    assert status == "warning"
    assert "3 divergences" in message


def test_ranks_of_counts_are_uniform():
    counts = torch.tensor(np.random.default_rng(0).poisson(0.3, (20, 4000))).float()
    with torch.random.fork_rng():
        torch.manual_seed(0)
        assert stats.kstest(randomised_rank(counts[1:], counts[0]), "uniform").pvalue > 0.01


def test_cells_that_miss_together_count_once_in_the_standard_error():
    ranks = np.repeat(np.linspace(0.005, 0.995, 100)[:, None], 50, 1)
    assert coverage(ranks, 0.9) == pytest.approx((0.9, np.sqrt(0.9 * 0.1 / 100)))


@settings(derandomize=True, deadline=None, max_examples=30)
@given(st.integers(2, 12), st.integers(1, 15), st.floats(0, 0.9), st.integers(0, 99))
def test_variance_explained_totals_at_most_one(n_rows, n_latents, missing, seed):
    rng = np.random.default_rng(seed)
    cells = np.where(rng.random((n_rows, 4)) < missing, np.nan, rng.normal(size=(n_rows, 4)))
    shares = sequential_r2(rng.normal(size=(n_rows, n_latents)), cells)
    assert len(shares) == n_latents
    assert (shares >= 0).all()
    assert shares.sum() <= 1 + 1e-5


@pytest.mark.parametrize("kind", ["sparse", "deep", "nuts"])
def test_draws_go_straight_into_arviz(az, request, kind):
    fit, rows = request.getfixturevalue(kind), TEST[:3]
    posterior, prior = fit.sample_posterior(rows, 40), fit.sample_prior(rows, 20)
    predictive = fit.sample_predictive(rows, 40)
    site, latent = next(iter(posterior)), fit.get_feature_names_out()[1]
    means = az.summary(posterior, [site], kind="stats", round_to="none")["mean"]
    assert means[f"{site}[s2, {latent}]"] == pytest.approx(fit.transform(rows)[2, 1], abs=0.2)
    assert az.ess(posterior)[site].dims == posterior[site].dims[2:]
    low, high = az.hdi(predictive)["right"].sel(row="s0", right_feature="h")
    assert low < fit.predict(rows, "right").loc["s0", "h"] < high
    whole = az.InferenceData(posterior=posterior, prior=prior, posterior_predictive=predictive)
    assert az.extract(whole, "prior")[site].sizes["sample"] == 20
    assert posterior.sizes["chain"] == (2 if kind == "nuts" else 1)
