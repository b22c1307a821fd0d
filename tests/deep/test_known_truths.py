"""Small versions of `benchmarks/truths.py`: default fits where the right answer is known."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import special, stats

import vpcca
from vpcca import DeepPCCA, SparsePCCA
from vpcca.inference.deep import curvature
from vpcca.priors import ARD, Horseshoe, NonNegative, SpikeAndSlab

QUIET = {"progress": False, "random_state": 0}
USES = np.repeat([[1, 1, 1, 0], [1, 1, 0, 1], [1, 0, 0, 0]], [8, 7, 5], 0)
LOADINGS = np.random.default_rng(0).normal(size=USES.shape) * USES
GRID = np.linspace(-5, 5, 4001)


def linear(n_rows, seed, df=None):
    """One factor for all three views, one for two of them, and two private ones."""
    rng = np.random.default_rng(seed)
    factors = rng.normal(size=(n_rows, 4))
    if df:
        factors[:, :2] = rng.standard_t(df, (n_rows, 2))
    cells = factors @ LOADINGS.T + 0.5 * rng.normal(size=(n_rows, 20))
    return dict(zip("abc", np.split(cells, [8, 15], 1), strict=True))


def parabola(t):
    """The means of two views, and a noise in the second that grows tenfold from t = −2 to 2."""
    return t, t**2, 0.15 * 10 ** (np.clip(t, -2, 2) / 4)


def curved(n_rows, seed):
    rng = np.random.default_rng(seed)
    a, b, noise = parabola(rng.normal(size=(n_rows, 1)))
    return {
        "a": a + 0.1 * rng.normal(size=(n_rows, 3)),
        "b": b + noise * rng.normal(size=(n_rows, 3)),
    }


def with_holes(views, share):
    rng = np.random.default_rng(0)
    return {v: np.where(rng.random(x.shape) < share, np.nan, x) for v, x in views.items()}


def inside(fit, given, view, truth):
    lower, upper = fit.predict_interval(given, view)
    return (lower < truth) & (truth < upper)


@pytest.fixture(scope="module")
def linear_fit():
    return DeepPCCA(**QUIET).fit(linear(2000, 0))


@pytest.fixture(scope="module")
def curved_fit():
    return DeepPCCA(**QUIET).fit(curved(3000, 0))


def test_linear_data_gets_its_density_and_its_number_of_shared_factors(linear_fit):
    test, covariance = linear(500, 1), LOADINGS @ LOADINGS.T + 0.25 * np.eye(20)
    truth = stats.multivariate_normal(cov=covariance).logpdf(np.hstack([*test.values()])).mean()
    assert not linear_fit.recipe_.curved
    assert linear_fit.score(test) == pytest.approx(truth, abs=0.1)
    assert (linear_fit.correlations_ > 0.3).sum() == 2
    made = np.hstack([*linear_fit.sample(20_000).values()])
    assert np.abs(np.cov(made.T) - covariance).max() < 0.1 * covariance.max()


def test_intervals_of_phi_hold_the_true_factors(linear_fit):
    shared = np.random.default_rng(1).normal(size=(1000, 4))[:, :2]
    draws = linear_fit.sample_posterior(linear(1000, 1), 200)["phi"].to_numpy()[0, ..., :2]
    left, _, right = np.linalg.svd(draws.mean(0).T @ shared)  # φ is known up to a rotation
    lower, upper = np.quantile(draws @ left @ right, [0.05, 0.95], axis=0)
    np.testing.assert_allclose(((lower < shared) & (shared < upper)).mean(0), 0.9, atol=0.04)


def test_a_views_private_latent_is_its_own_factor(linear_fit):
    factors = np.random.default_rng(1).normal(size=(1000, 4))
    private = linear_fit.transform(linear(1000, 1), private="b")
    # Views a and b share two factors. The third is a's own, and the fourth b's.
    assert np.abs(np.corrcoef(private[:, 0], factors.T)[0, 1:]) == pytest.approx(
        [0, 0, 0, 1], abs=0.15
    )


@pytest.mark.parametrize("share", [0, 0.6])
def test_single_holes_are_covered_and_filled_as_well_as_by_the_sparse_model(share):
    train, test = with_holes(linear(1500, 0), share), linear(600, 1)
    hidden = np.random.default_rng(2).integers(7, size=(600, 1)) == np.arange(7)
    given = test | {"b": np.where(hidden, np.nan, test["b"])}
    deep, sparse = (kind(**QUIET).fit(train) for kind in (DeepPCCA, SparsePCCA))
    errors = [((fit.predict(given, "b") - test["b"])[hidden] ** 2).mean() for fit in (deep, sparse)]
    assert errors[0] < 1.05 * errors[1]
    assert 0.85 < inside(deep, given, "b", test["b"])[hidden].mean() < 0.95


@pytest.mark.parametrize(("n_rows", "width"), [(30, 500), (600, 5)])
def test_unrelated_views_share_nothing(n_rows, width):
    rng = np.random.default_rng(0)
    views = {"a": rng.exponential(size=(n_rows, width)), "b": rng.standard_t(4, (n_rows, width))}
    assert DeepPCCA(max_epochs=30, **QUIET).fit(views).correlations_.max() < 0.1


def test_a_curve_gets_its_density_and_is_told_from_a_line(curved_fit):
    test, (a, b, noise) = curved(500, 1), parabola(GRID)
    joint = stats.norm.logpdf(GRID) + np.log(GRID[1] - GRID[0])
    for cells, mean, sd in (test["a"], a, 0.1), (test["b"], b, noise):
        joint = joint + stats.norm(mean, sd).logpdf(cells[..., None]).sum(1)
    assert curved_fit.score(test) == pytest.approx(special.logsumexp(joint, 1).mean(), abs=0.3)
    rivals = {"line": SparsePCCA(**QUIET).fit(curved(3000, 0)), "curve": curved_fit}
    assert vpcca.compare(rivals, test).index[0] == "curve"


def test_given_its_square_t_is_drawn_with_either_sign_and_not_between(curved_fit):
    t = curved_fit.sample_predictive({"b": np.full((1, 3), 2.25)}, 2000)["a"].to_numpy().mean(-1)
    assert np.mean(abs(t) < 1) < 0.1
    assert 0.05 < np.mean(t > 0) < 0.95


def test_intervals_follow_a_noise_that_grows(curved_fit):
    test = curved(900, 2)
    held = inside(curved_fit, {"a": test["a"]}, "b", test["b"])
    for third in np.split(held[test["a"].mean(1).argsort()], 3):
        assert 0.85 < third.mean() < 0.95


def test_a_swap_is_brief_and_keeps_the_coordinates(curved_fit):
    train, test = curved(3000, 0), curved(300, 1)
    swapped = curved_fit.with_priors(phi=dist.StudentT(8.0)).fit(train)
    assert len(swapped.history_) <= len(curved_fit.history_) / 5
    assert swapped.score(test) == pytest.approx(curved_fit.score(test), abs=0.3)
    assert np.corrcoef(swapped.transform(test)[:, 0], curved_fit.transform(test)[:, 0])[0, 1] > 0.98


@pytest.mark.parametrize(("df", "low", "high"), [(None, 15, np.inf), (5, 3.5, 7.5)])
def test_the_tails_of_the_factors_are_inferred(df, low, high):
    def unknown_tails(shape):
        df = pyro.sample("df", dist.Pareto(2.0, 0.5))
        return dist.StudentT(df, 0.0, ((df - 2) / df).sqrt())

    train = linear(2000, 0, df)
    fit = DeepPCCA(priors={"phi": unknown_tails}, max_epochs=10, **QUIET).fit(train)
    ends = fit.sample_posterior(linear(2, 1), 1000)["df"].quantile([0.05, 0.95]).to_numpy()
    assert low < ends[0] < (df or np.inf) <= (ends[1] if df else np.inf) <= high


@pytest.mark.parametrize(
    "prior", [ARD(1.0, 1.0), Horseshoe(), SpikeAndSlab(), NonNegative()], ids=repr
)
def test_the_loadings_take_each_shipped_prior(linear_fit, prior):
    test = linear(200, 1)
    fit = linear_fit.with_priors(loadings=prior).set_params(max_epochs=4).fit(linear(2000, 0))
    draws = fit.sample_posterior(test, 50)["loadings_a"]
    assert draws.dims == ("chain", "draw", "z", "shared")
    assert (draws.min() >= 0) == isinstance(prior, NonNegative)
    assert fit.score(test) == pytest.approx(linear_fit.score(test), abs=0.3)


def test_a_tight_prior_on_the_loadings_cuts_a_view_off(linear_fit):
    tight = linear_fit.with_priors(loadings_c=dist.Normal(0.0, 1e-3))
    fit = tight.set_params(learning_rate=0.1, max_epochs=15).fit(linear(2000, 0))
    assert fit.predict({"a": linear(200, 1)["a"]}, "c").std(0).max() < 0.2


def test_images_refuse_a_prior_on_their_loadings():
    with pytest.raises(ValueError, match="take no prior"):
        DeepPCCA(priors={"loadings": ARD()}).fit({"a": np.random.default_rng(0).random((9, 3, 3))})


def test_the_recipe_is_shown_saved_and_overridden(linear_fit, tmp_path):
    linear_fit.save(tmp_path / "fit.vpcca")
    assert vpcca.load(tmp_path / "fit.vpcca").recipe_ == linear_fit.recipe_
    chosen = {"curved": True, "epochs": 2, "width": 8, "caution": 1.0}
    fit = DeepPCCA(recipe=chosen, **QUIET).fit(linear(300, 0))
    assert {name: getattr(fit.recipe_, name) for name in chosen} == chosen
    assert len(fit.history_) == 2
    for wrong, message in ({"bent": True}, "Unknown part"), ({"blend": 2}, r"in \[0, 1\)"):
        with pytest.raises(ValueError, match=message):
            DeepPCCA(recipe=wrong).fit(linear(300, 0))


def test_the_hermite_kernels_of_one_column_are_products_of_hermite_polynomials():
    x = torch.randn(5, 1).double()
    for degree, kernel in enumerate(curvature._hermite_kernels(x, torch.ones_like(x)), 1):
        values = special.eval_hermitenorm(degree, x.numpy())
        np.testing.assert_allclose(kernel, values @ values.T / special.factorial(degree), atol=1e-9)


def test_a_count_in_a_column_that_was_nearly_empty_does_not_outvote_its_row():
    rng = np.random.default_rng(0)
    t = rng.normal(size=(500, 1))
    counts = rng.poisson(
        np.exp(np.c_[2 + t * rng.choice([-1, 1], 20), np.full((500, 200), -5.0) + t])
    )
    views = vpcca.Views({"a": counts, "b": t + 0.1 * rng.normal(size=(500, 4))})
    fit = DeepPCCA(likelihoods={"a": "poisson"}, max_epochs=1, **QUIET).fit(views[:300])
    assert np.corrcoef(fit.predict(views[300:].select("a"), "b")[:, 0], t[300:, 0])[0, 1] > 0.95
