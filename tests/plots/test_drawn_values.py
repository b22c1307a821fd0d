"""What each plot draws is what the fit, or an independent calculation, says."""

import numpy as np
import pandas as pd
import pyro.distributions as dist
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse as scipy_sparse
from scipy import stats
from sklearn.linear_model import LinearRegression

from vpcca import Views, plots


def ticks(axis):
    return [label.get_text() for label in axis.get_ticklabels()]


def legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def test_the_training_curve_is_the_history(sparse):
    assert_array_equal(plots.training_curve(sparse).lines[0].get_ydata(), sparse.history_["elbo"])


def test_a_running_fit_can_be_plotted_from_its_records():
    scores = [(-9, -8, 1), (-5, -6, 3), (-4, -7, 2)]
    keys = "elbo", "held_out_elbo", "held_out_objective"
    training, held_out, best = plots.training_curve(
        [dict(zip(keys, score, strict=True)) for score in scores]
    ).lines
    assert list(training.get_ydata()) == [-9, -5, -4]
    assert list(held_out.get_ydata()) == [-8, -6, -7]
    assert best.get_xdata()[0] == 2
    assert "no training steps" in plots.training_curve([]).texts[0].get_text()


@pytest.mark.parametrize("store", [np.asarray, scipy_sparse.csr_array])
def test_missing_data_counts_holes_and_absent_rows_but_not_zeros(store):
    holed = np.array([[np.nan, np.nan], [0, 0], [1, np.nan], [0, 2]])
    labels = np.array(["x", "y", "x", None])
    ax = plots.missing_data({"a": store(holed), "b": labels})
    assert_array_equal(ax.images[0].get_array(), [[1, 0.5, 1, 0], [1, 1, 0, 1]])
    assert ticks(ax.yaxis) == ["a\n2 features, 38% missing", "b\n1 feature, 25% missing"]
    assert "2 of 4 rows have every view" in ax.get_xlabel()


def test_correlations_are_those_of_each_view_alone(deep, views):
    ax = plots.correlations(deep, views)
    a, b = (deep.transform({name: view}) for name, view in views.items())
    assert_allclose(ax.lines[0].get_ydata(), stats.pearsonr(a, b).statistic, atol=1e-5)
    assert_allclose([bar.get_height() for bar in ax.patches], deep.correlations_)


def test_a_private_factor_has_no_correlation(sparse, views):
    measured, not_shared = plots.correlations(sparse, views).lines[:2]
    private = np.flatnonzero(~sparse.active_.all(axis=1))
    assert len(private) == 1
    assert_array_equal(not_shared.get_xdata(), private)
    assert (np.delete(measured.get_ydata(), private) > 0.8).all()


def test_sparse_variance_explained_is_the_fitted_table(sparse):
    ax = plots.variance_explained(sparse)
    assert_array_equal(ax.images[0].get_array().T, sparse.variance_explained_)
    assert ticks(ax.xaxis) == list(sparse.variance_explained_.index)
    assert (
        ticks(ax.yaxis)[1] == f"protein\n{sparse.variance_explained_['protein'].sum():.0%} in all"
    )


def test_deep_variance_explained_is_what_each_latent_adds_to_a_regression(deep, views):
    drawn = plots.variance_explained(deep, views).images[0].get_array()[1]
    phi, target = deep.transform(views), views["protein"]
    r2 = [LinearRegression().fit(phi[:, :k], target).score(phi[:, :k], target) for k in (1, 2)]
    assert_allclose(drawn.cumsum(), r2, atol=1e-4)


def test_sparse_loadings_have_the_intervals_of_their_draws(sparse, views):
    ax = plots.top_loadings(sparse, views, "protein", "factor2", n=4, level=0.8)
    draws = sparse.sample_posterior(Views(views)[:1], 4000)["loadings_protein"][0, ..., 1]
    names = list(draws.mean("draw").to_series().abs().nlargest(4).index)
    assert ticks(ax.yaxis) == names
    ends = np.array(ax.collections[0].get_segments())[..., 0]
    assert_allclose(
        ends.T, draws.sel(protein_feature=names).quantile([0.1, 0.9], "draw"), atol=4e-3
    )


def test_loadings_keep_their_names_past_a_constant_column(fitted, views):
    changed = {**views, "rna": views["rna"].assign(gene0=1.0)}
    fit = fitted("sparse", changed)
    ax = plots.top_loadings(fit, changed, "rna")
    expected = (fit.loadings_["rna"]["factor1"] / changed["rna"].std(ddof=0))[ticks(ax.yaxis)]
    assert len(expected) == 11
    assert_allclose(ax.collections[1].get_offsets()[:, 0], expected, atol=1e-4)


def test_deep_loadings_are_correlations_over_the_observed_cells(deep, views):
    holed = {**views, "rna": views["rna"].mask(views["rna"] > 7)}
    ax = plots.top_loadings(deep, holed, "rna", 1, n=1)
    column = holed["rna"][ticks(ax.yaxis)[0]]
    r = stats.pearsonr(column.dropna(), deep.transform(holed)[column.notna(), 1])
    assert ax.collections[1].get_offsets()[0, 0] == pytest.approx(r.statistic, abs=1e-5)
    assert_allclose(
        ax.collections[0].get_segments()[0][:, 0], r.confidence_interval(0.9), atol=1e-5
    )


def test_labels_are_matched_by_name(fit, views):
    means = pd.DataFrame(fit.transform(views), views["rna"].index)
    labels = (
        (means[0] > 0).map({True: "high", False: "low"}).iloc[10:].sample(frac=1, random_state=0)
    )
    ax = plots.latents(fit, views, labels)
    high, low, unlabelled = (points.get_offsets() for points in ax.collections[:3])
    assert legend(ax) == ["high", "low", "no label"]
    assert high[:, 0].min() > 0 > low[:, 0].max()
    assert_allclose(unlabelled, means.iloc[:10, :2], atol=1e-6)


def test_measurements_get_a_colour_scale_and_a_few_whole_numbers_do_not(sparse, views):
    age = views["rna"]["gene0"]
    assert_array_equal(plots.latents(sparse, views, age[::-1]).collections[0].get_array(), age)
    assert legend(plots.latents(sparse, views, (age > 5).astype(float))) == ["0", "1"]


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["x"] * 3, "3 labels for 150 rows"),
        (pd.Series(["x"] * 150), "none is in both"),
        (pd.Series(["x", "y"], ["s1", "s1"]), "repeated row label"),
        (np.arange(150).astype(str), "150 classes"),
        ("genotype", "one value for each row"),
    ],
)
def test_labels_that_cannot_be_placed_are_refused(sparse, views, labels, message):
    with pytest.raises(ValueError, match=message):
        plots.latents(sparse, views, labels)


def test_an_array_of_labels_is_refused_when_the_views_disagree_on_the_order(sparse, views):
    with pytest.raises(ValueError, match="cannot go by position"):
        plots.latents(sparse, {**views, "rna": views["rna"][::-1]}, np.zeros(150))


def test_ellipses_hold_ninety_percent_of_the_posterior(fit, views):
    few = Views(views)[:20].select("protein")
    ellipses = plots.latents(fit, few).collections[1]
    draws = next(iter(fit.sample_posterior(few, 400).values())).to_numpy()[0, ..., :2]
    away = (draws - np.asarray(ellipses.get_offsets())) @ [1, 1j]
    turned = away * np.exp(-1j * np.radians(ellipses.get_angles()))
    radius = np.hypot(turned.real / ellipses.get_widths(), turned.imag / ellipses.get_heights())
    assert (radius < 0.5).mean() == pytest.approx(0.9, abs=0.02)


def test_one_latent_is_plotted_against_its_rank(fitted, views):
    fit = fitted("sparse", views, n_factors=1)
    x, y = plots.latents(fit, views).collections[0].get_offsets().T
    assert_allclose(x, fit.transform(views)[:, 0])
    assert_array_equal(y, stats.rankdata(x) - 1)


def test_tsne_keeps_far_groups_apart(sparse, views):
    order = sparse.transform(views)[:, 0].argsort()
    ends = Views(views)[np.r_[order[:12], order[-12:]]]
    low, high = (c.get_offsets() for c in plots.tsne(sparse, ends, [0] * 12 + [1] * 12).collections)
    assert np.linalg.norm(low.mean(0) - high.mean(0)) > max(low.std(0).max(), high.std(0).max())


def test_the_prior_and_posterior_curves_are_their_densities(fitted, views):
    fit = fitted("deep", views, priors={"phi": dist.Normal(3.0, 2.0)})
    ax = plots.prior_posterior(fit, views, coordinate="phi_1")
    x, y = ax.collections[0].get_paths()[0].vertices.T
    assert_allclose(y[y > 0], stats.norm(3, 2).pdf(x[y > 0]), atol=0.012)
    x, y = ax.lines[0].get_data()
    assert np.trapezoid(y, x) == pytest.approx(1, abs=0.01)
    assert np.trapezoid(x * y, x) == pytest.approx(fit.transform(views)[:, 1].mean(), abs=0.05)


def test_every_site_has_a_prior_and_posterior_plot(sparse, views):
    for site, draws in sparse.sample_posterior(views, 200).items():
        x, y = plots.prior_posterior(sparse, views, site, None).lines[0].get_data()
        median = x[np.searchsorted(y.cumsum(), y.sum() / 2)]
        assert draws.quantile(0.3) < median < draws.quantile(0.7), site


def test_point_estimates_are_shown_as_their_spread_over_features(fitted, views):
    fit = fitted("sparse", views, method="map")
    x, y = plots.prior_posterior(fit, views, "loadings_rna").lines[0].get_data()
    scaled = fit.loadings_["rna"]["factor1"] / fit.schema_.view("rna").scale
    assert np.average(x, weights=y) == pytest.approx(scaled.mean(), abs=0.03)
    assert "point estimate" in plots.prior_posterior(fit, views, "noise_rna").texts[0].get_text()


def test_a_predictive_check_of_a_feature_is_in_its_own_units(fit, views):
    band, observed = plots.predictive_check(fit, views, "protein", "cd3").patches
    shares, edges, _ = observed.get_data()
    cells = views["protein"]["cd3"].clip(edges[0], edges[-1])
    assert_allclose(shares, np.histogram(cells, edges)[0] / 150)
    high, _, low = band.get_data()
    assert ((low <= shares) & (shares <= high)).mean() >= 0.7


def test_a_predictive_check_shows_a_wrong_likelihood(fitted, views):
    coin = np.random.default_rng(0).choice([-1.5, 1.5], (150, 1))
    two_valued = {"rna": views["rna"], "coin": coin}
    band, observed = plots.predictive_check(
        fitted("sparse", two_valued), two_valued, "coin"
    ).patches
    assert observed.get_data().values.max() > 1.5 * band.get_data().values.max()


def test_counts_and_labels_are_checked_by_class_and_holes_left_out(fitted):
    counts = np.tile([[0, 1], [2, 3], [40, np.nan], [0, 0]], (10, 1))
    labels = pd.DataFrame({"u": ["x", "y", "y", None] * 10, "v": ["y", "z", "z", "z"] * 10})
    views = {"counts": counts, "labels": labels}
    kinds = {"counts": "negative_binomial", "labels": "categorical"}
    fit = fitted("deep", views, likelihoods=kinds)

    def sevenths(view, feature=None):
        ax = plots.predictive_check(fit, views, view, feature)
        shares = zip(ticks(ax.xaxis), 7 * ax.lines[0].get_ydata(), strict=True)
        return {name: round(share, 2) for name, share in shares if share}

    assert sevenths("counts") == {"0": 3, "1": 1, "2–3": 2, "32–63": 1}
    assert sevenths("labels") == {"x": 1, "y": 3, "z": 3}
    assert sevenths("labels", "v") == {"y": 1.75, "z": 5.25}


def test_calibration_agrees_with_predict_interval(fit, views):
    levels, shares = plots.calibration(fit, views).lines[1].get_data()
    for level in (0.5, 0.9):
        low, high = fit.predict_interval({"rna": views["rna"]}, "protein", level)
        inside = ((low <= views["protein"]) & (views["protein"] <= high)).mean(axis=None)
        assert np.interp(level, levels, shares) == pytest.approx(inside, abs=0.03)


@pytest.mark.parametrize(
    ("plot", "arguments", "message"),
    [
        (plots.top_loadings, ["dna"], "no view 'dna'"),
        (plots.top_loadings, ["rna", 9], "no factor 9"),
        (plots.predictive_check, ["rna", "cd1"], "no feature 'cd1'"),
        (plots.prior_posterior, ["theta"], "Unknown site 'theta'"),
        (plots.swaps, ["rna"], "not fitted as images"),
        (plots.reconstructions, [], "None of the views"),
    ],
)
def test_wrong_names_are_refused_with_the_cause(fit, views, plot, arguments, message):
    with pytest.raises(ValueError, match=message):
        plot(fit, views, *arguments)
