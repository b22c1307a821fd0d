import numpy as np
import pandas as pd
import pyro.distributions as dist
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.exceptions import NotFittedError

from vpcca import DeepPCCA, SparsePCCA, Views, compare, metrics, priors
from vpcca.comparison import standard_error

QUIET = {"progress": False, "random_state": 0}
pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def seen_twice(latents, rng, noise=None):
    noise = noise or rng.standard_normal
    size = len(latents), 8
    return Views({v: latents @ rng.normal(size=(2, 8)) + 0.5 * noise(size) for v in "ab"})


def assert_clearly_prefers(name, table):
    assert table.index[0] == name
    assert (table.difference < -2 * table.difference_se).iloc[1:].all(), table


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="module")
def split():
    rng = np.random.default_rng(0)
    views = seen_twice(rng.normal(size=(160, 2)), rng)
    return views[:100], views[100:]


@pytest.fixture(scope="module")
def fits(split):
    return {f"k={k}": SparsePCCA(k, **QUIET).fit(split[0]) for k in (1, 2)}


def test_outlying_rows_prefer_a_student_t_prior(rng):
    views = seen_twice(rng.standard_t(3, size=(1500, 2)), rng)
    normal = DeepPCCA(2, 0, max_epochs=3, **QUIET).fit(views[:500])
    heavy = normal.with_priors(phi=dist.StudentT(4.0)).fit(views[:500])
    assert_clearly_prefers(
        "heavy", compare({"normal": normal, "heavy": heavy}, views[500:], n_draws=64)
    )


@pytest.mark.parametrize(
    "estimator", [DeepPCCA(2, 0, max_epochs=15, **QUIET), SparsePCCA(2, max_iter=150, **QUIET)]
)
def test_outlying_cells_prefer_a_student_t_likelihood(rng, estimator):
    def wild(size):
        return rng.normal(size=size) * rng.choice([1, 10], size, p=[0.97, 0.03])

    views = seen_twice(rng.normal(size=(500, 2)), rng, wild)
    fits = {}
    for name in "normal", "student_t":
        settings = estimator.get_params() | {"likelihoods": dict.fromkeys(views, name)}
        fits[name] = type(estimator)(**settings).fit(views[:300])
    assert_clearly_prefers("student_t", compare(fits, views[300:]))


def test_sparse_loadings_prefer_the_horseshoe(rng):
    loadings = 2 * rng.normal(size=(3, 120)) * (rng.random((3, 120)) < 0.1)
    cells = rng.normal(size=(260, 3)) @ loadings + rng.normal(size=(260, 120))
    views = Views({"a": cells[:, :60], "b": cells[:, 60:]})
    dense = SparsePCCA(**QUIET).fit(views[:60])
    sparse = dense.with_priors(loadings=priors.Horseshoe()).fit(views[:60])
    assert_clearly_prefers("horseshoe", compare({"ard": dense, "horseshoe": sparse}, views[60:]))


def test_clusters_prefer_a_mixture(rng):
    views = seen_twice(rng.choice([-3, 3], (500, 2)) + 0.4 * rng.normal(size=(500, 2)), rng)
    normal = DeepPCCA(2, 0, max_epochs=3, **QUIET).fit(views[:300])
    mixture = normal.with_priors(phi=priors.GaussianMixture(4)).fit(views[:300])
    assert_clearly_prefers("mixture", compare({"normal": normal, "mixture": mixture}, views[300:]))


def test_the_table_holds_paired_gaps_from_the_best_fit(fits, split):
    test = split[1]
    table = compare(fits, test)
    assert list(table.index) == ["k=2", "k=1"]
    worse, best = fits.values()
    gaps = worse.score_samples(test) - best.score_samples(test)
    errors = [metrics.cross_view_errors(fit, test).mean(axis=1) for fit in (worse, best)]
    expected = {
        "log_likelihood": worse.score(test),
        "difference": gaps.mean(),
        "difference_se": stats.sem(gaps),
        "cross_view_error": -metrics.cross_view_score(worse, test),
        "error_difference": np.mean(errors[0] - errors[1]),
        "error_difference_se": stats.sem(errors[0] - errors[1]),
    }
    assert table.loc["k=1"].to_dict() == pytest.approx(expected)
    assert not table.loc["k=2"].filter(like="difference").any()


@given(st.integers(0, 2**32 - 1), st.integers(2, 30), st.integers(1, 4))
def test_a_complete_table_has_the_standard_error_of_its_row_means(seed, n_rows, n_columns):
    table = pd.DataFrame(np.random.default_rng(seed).normal(size=(n_rows, n_columns)))
    assert standard_error(table) == pytest.approx(stats.sem(table.mean(axis=1)))


def test_the_standard_error_with_absent_views_matches_the_spread_of_replicates(rng):
    def table():
        cells = rng.normal(size=(80, 1)) + rng.normal([0, 5], [1, 2], (80, 2))
        return pd.DataFrame(cells).mask(rng.random((80, 2)) < [0.1, 0.6])

    tables = [table() for _ in range(400)]
    spread = np.std([t.mean().mean() for t in tables])
    assert np.mean([standard_error(t) for t in tables[:50]]) == pytest.approx(spread, rel=0.1)


def test_empty_rows_change_nothing(fits, split):
    test = split[1]
    padded = {name: np.vstack([cells, np.full((30, 8), np.nan)]) for name, cells in test.items()}
    pd.testing.assert_frame_equal(compare(fits, padded), compare(fits, test), rtol=1e-4)


def test_each_fit_gets_its_own_covariates(split, rng):
    known = pd.DataFrame({"dose": rng.normal(size=160), "age": rng.normal(size=160)})
    views = Views({v: np.vstack([p[v] for p in split]) + known[["dose"]].values for v in "ab"})
    choices = {"none": None, "dose": known[["dose"]][:100], "age": known[["age"]][:100]}
    fits = {k: SparsePCCA(**QUIET).fit(views[:100], covariates=c) for k, c in choices.items()}
    assert_clearly_prefers("dose", compare(fits, views[100:], known[100:]))


def test_training_rows_get_a_warning_and_centred_rows_do_not(fits, split, recwarn):
    train, test = ({v: x - x.mean(0) for v, x in part.items()} for part in split)
    compare({"centred": SparsePCCA(**QUIET).fit(train)}, test)
    compare(fits, split[1])
    assert not recwarn
    with pytest.warns(UserWarning, match="rows that 'k=1', 'k=2' trained on"):
        compare(fits, split[0][::-1])


@pytest.mark.parametrize(
    ("likelihood", "recode", "cause"),
    [
        ("bernoulli", lambda x: 1.0 * (x > 0), "'other' gives view 'a' probabilities and 'normal'"),
        ("bernoulli", lambda x: 1 / (1 + np.exp(-x)), "grey values of view 'a'"),
        ("poisson", lambda x: np.abs(x).round().clip(0, 2), "probabilities"),
    ],
)
def test_probabilities_and_densities_are_ranked_only_by_error(split, likelihood, recode, cause):
    train, test = ({"a": recode(part["a"]), "b": part["b"]} for part in split)
    fits = {
        name: DeepPCCA(2, 0, likelihoods={"a": choice}, max_epochs=1, **QUIET).fit(train)
        for name, choice in {"normal": "normal", "other": likelihood}.items()
    }
    with pytest.raises(ValueError, match=cause):
        compare(fits, test)
    table = compare(fits, test, by="cross_view_error")
    assert "log_likelihood" not in table
    assert table.cross_view_error.is_monotonic_increasing


def test_labels_and_numbers_are_never_ranked(split):
    train, test = ({"a": 1.0 * (part["a"] > 0), "b": part["b"]} for part in split)
    fits = {
        choice: DeepPCCA(2, 0, likelihoods={"a": choice}, max_epochs=1, **QUIET).fit(train)
        for choice in ("bernoulli", "categorical")
    }
    with pytest.raises(ValueError, match="'categorical' takes view 'a' as categorical labels"):
        compare(fits, test, by="cross_view_error")


def test_fits_of_different_views_are_compared_only_on_those_they_share(fits, split):
    train, test = split
    both = {"two": fits["k=2"], "one": SparsePCCA(**QUIET).fit(train.select("a"))}
    with pytest.raises(ValueError, match="'one' was fitted without the views 'b'"):
        compare(both, test)
    table = compare(both, test.select("a"))
    assert table.log_likelihood["two"] == pytest.approx(both["two"].score(test.select("a")))


def test_columns_are_matched_by_name_and_must_be_the_same(split):
    train, test = ({v: pd.DataFrame(x).add_prefix(v) for v, x in part.items()} for part in split)
    flat = {**train, "a": train["a"].assign(a1=0.0)}
    tables = {"all": train, "flat": flat, "turned": {**flat, "a": flat["a"].iloc[:, ::-1]}}
    fits = {name: SparsePCCA(**QUIET).fit(views) for name, views in tables.items()}
    with pytest.raises(ValueError, match=r"different columns of view 'a'.*leaves out 'a1'"):
        compare(fits, test)
    del fits["all"]
    assert compare(fits, test).difference.abs().max() < 0.05


def test_what_has_no_score_is_refused(fits, split):
    train, test = split
    published = DeepPCCA.as_published(2, 0, max_epochs=1, **QUIET).fit(train)
    with pytest.raises(ValueError, match="'paper' is the published model"):
        compare({**fits, "paper": published}, test)
    with pytest.raises(NotFittedError):
        compare({"new": SparsePCCA()}, test)
    with pytest.raises(TypeError, match="by name"):
        compare(list(fits.values()), test)
    with pytest.raises(ValueError, match="at least 2 held-out rows"):
        compare(fits, test[:1])
