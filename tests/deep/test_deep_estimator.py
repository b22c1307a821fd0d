"""`DeepPCCA` as its users call it."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.decomposition import PCA
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import RidgeCV
from sklearn.model_selection import GridSearchCV
from torch import nn

import vpcca
from vpcca import DeepPCCA, Views, datasets, metrics
from vpcca.priors import GaussianMixture


def quick(*sizes, **settings):
    return DeepPCCA(*sizes, **{"max_epochs": 2, "progress": False, "random_state": 0, **settings})


@pytest.mark.parametrize("published", [False, True])
def test_a_result_from_some_views_never_depends_on_the_others(three_views, published):
    fit = quick(2, 1, published=published, primary_view="a").fit(three_views)
    alone = fit.transform({"a": three_views["a"]})
    np.testing.assert_allclose(fit.transform(three_views), alone, atol=1e-5)
    blanked = {**three_views, "a": three_views["a"].copy()}
    blanked["a"][:100] = np.nan
    from_others = fit.transform({name: three_views[name] for name in "bc"})
    np.testing.assert_allclose(fit.transform(blanked)[:100], from_others[:100], atol=1e-4)
    np.testing.assert_allclose(fit.transform(blanked)[100:], alone[100:], atol=1e-4)


def test_a_bent_relation_is_predicted_far_better_than_by_ridge():
    rng = np.random.default_rng(0)
    t = rng.uniform(-2, 2, size=(1200, 1))
    a, b = (x @ rng.normal(size=(1, 5)) + 0.1 * rng.normal(size=(1200, 5)) for x in (t, t**2))
    fit = quick(max_epochs=50, learning_rate=0.01).fit({"a": a[:1000], "b": b[:1000]})
    assert metrics.smse(b[1000:], fit.predict({"a": a[1000:]}, "b")) < 0.25


def test_a_small_wide_table_is_predicted_like_ridge_with_honest_intervals():
    rng = np.random.default_rng(0)
    z = rng.normal(size=(460, 12)) * np.geomspace(2, 0.3, 12)
    a, b = (z @ rng.normal(size=(12, p)) + 2 * rng.normal(size=(460, p)) for p in (600, 30))
    a, b = a / a[:60].std(0), b / b[:60].std(0)
    fit = quick().fit({"a": a[:60], "b": b[:60]})
    ridge = RidgeCV(np.logspace(-1, 5, 20)).fit(a[:60], b[:60]).predict(a[60:])
    assert metrics.smse(b[60:], fit.predict({"a": a[60:]}, "b")) < 1.1 * metrics.smse(b[60:], ridge)
    lower, upper = fit.predict_interval({"a": a[60:]}, "b")
    assert 0.85 < ((lower < b[60:]) & (b[60:] < upper)).mean() < 0.97


def test_images_get_convolutions_and_share_their_digit():
    train, _, test = datasets.noisy_digits()
    fit = quick(10, 4, max_epochs=8, batch_size=100, augment=True).fit(train.views)
    assert any(isinstance(layer, nn.Conv2d) for layer in fit.model_.modules())
    sides = [(fit.transform(part.views.select(["rotated"])), part.labels) for part in (train, test)]
    assert metrics.linear_svm_error(*sides) < 0.15
    assert fit.predict(test.views[:3].select(["rotated"]), "noisy").shape == (3, 8, 8)
    assert fit.correlations_[0] > 0.7
    assert fit.transform(test.views, private="rotated").var(0).max() > 0.3


@pytest.mark.parametrize("shape", [(3, 20, 13), (1, 1, 5), (40, 70)])
def test_any_image_shape_comes_back_as_it_went_in(shape):
    rng = np.random.default_rng(0)
    views = {"train": rng.random((12, *shape)), "type": rng.random((12, 3))}
    views["train"][0].flat[0] = np.nan
    fit = quick(2, 1, max_epochs=1).fit(views)
    assert fit.sample(2)["train"].shape == (2, *shape)
    assert np.isfinite(fit.impute(views)["train"]).all()


def test_private_latents_hold_what_is_not_shared(per_view_fit, simulate):
    views, phi = simulate(1000, seed=1)
    private = per_view_fit.transform(views, private="a")
    assert private.shape == (1000, 1)
    assert private.std() > 0.8
    assert np.abs(np.corrcoef(private.T, phi.T)[0, 1:]).max() < 0.15
    np.testing.assert_allclose(per_view_fit.correlations_, [0.88, 0.59], atol=0.06)


def test_the_published_model_reconstructs_and_says_what_it_cannot_do(three_views):
    fit = DeepPCCA.as_published(2, 1, max_epochs=25, learning_rate=0.01, random_state=0)
    fit.fit(three_views)
    assert metrics.smse(three_views["a"], fit.predict(three_views, "a")) < 0.6
    assert fit.sample_posterior(three_views, 200)["phi"].std("draw").mean() == pytest.approx(
        1, abs=0.02
    )
    for call in (
        lambda: fit.predict({"a": three_views["a"]}, "b"),
        lambda: fit.sample(3),
        lambda: fit.score(three_views),
        lambda: fit.sample_prior(three_views),
    ):
        with pytest.raises(NotImplementedError, match="absent view has none"):
            call()


def test_a_fit_goes_on_and_leaves_the_users_networks_alone(three_views):
    decoder = nn.Linear(3, 6)
    weight = decoder.weight.clone()
    fit = quick(2, 1, decoders={"a": decoder}, max_epochs=3, warm_start=True, learning_rate=0.01)
    first = fit.fit(three_views).history_["held_out_objective"].max()
    assert fit.fit(three_views).history_["held_out_objective"].iloc[3:].min() > first
    assert len(fit.history_) == 6
    assert torch.equal(decoder.weight, weight)
    with pytest.raises(ValueError, match="cannot go on"):
        fit.set_params(n_private=4, decoders=None).fit(three_views)


def test_scikit_learn_searches_and_labels(three_views):
    rows = [f"row {i}" for i in range(300)]
    views = Views({name: pd.DataFrame(x, index=rows) for name, x in three_views.items()})
    with pytest.raises(NotFittedError):
        quick().transform(views)
    search = GridSearchCV(quick(), {"n_shared": [1, 2]}, scoring=metrics.cross_view_score, cv=2)
    best = search.fit(views).best_estimator_
    table = best.set_output(transform="pandas").transform(views)
    assert list(table.columns) == ["phi_0", "phi_1"]
    assert list(table.index) == rows


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"n_shared": 0}, "n_shared must be a whole number"),
        ({"learning_rate": -1}, "learning_rate must be a positive number"),
        ({"primary_view": "z"}, "Unknown view 'z'. Choose from: a, b, c"),
        (
            {"decoders": {"a": nn.Linear(32, 2)}, "n_shared": 2},
            "gives 2 numbers a row, but must give 6",
        ),
    ],
)
def test_wrong_settings_are_named(three_views, settings, message):
    with pytest.raises(ValueError, match=message):
        quick(**settings).fit(three_views)


NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=NEEDS_GPU)])
def test_a_fit_on_any_device_answers_like_its_copy_on_the_cpu(three_views, tmp_path, device):
    views = {name: x[:60].copy() for name, x in three_views.items()}
    views["a"][::3, 0], views["b"][::7], views["c"] = np.nan, np.nan, views["c"].reshape(-1, 2, 2)
    fit = quick(2, 1, device=device).fit(views)
    fit.save(tmp_path / "fit.vpcca")
    on_cpu = vpcca.load(tmp_path / "fit.vpcca", device="cpu")
    np.testing.assert_allclose(on_cpu.transform(views), fit.transform(views), atol=1e-2)
    # Devices have their own random numbers, so the rest agrees only within Monte Carlo error.
    for call in (
        lambda fit: fit.impute(views)["a"],
        lambda fit: fit.predict_interval(views, "b"),
        lambda fit: fit.predict_interval(views, "c"),
        lambda fit: fit.score(views) / 15,
        lambda fit: fit.sample_posterior(views, 400)["phi"].mean("draw"),
        lambda fit: fit.sample_predictive(views, 400)["b"].mean("draw"),
    ):
        assert np.abs(np.subtract(call(on_cpu), call(fit))).mean() < 0.25


def test_holes_are_filled_from_their_own_view_and_from_the_others():
    rng = np.random.default_rng(0)
    z = rng.normal(size=(700, 3))
    views = {v: z @ rng.normal(size=(3, 12)) + 0.3 * rng.normal(size=(700, 12)) for v in "ab"}
    fit = quick().fit({name: x[:400] for name, x in views.items()})
    truth = views["a"][400:]
    for rate, others in [(0.3, {}), (0.9, {"b": views["b"][400:]})]:
        hidden = rng.random(truth.shape) < rate
        given = {"a": np.where(hidden, np.nan, truth), **others}
        assert np.sqrt(((fit.impute(given)["a"] - truth)[hidden] ** 2).mean()) < 0.5
        lower, upper = fit.predict_interval(given, "a")
        assert 0.85 < ((lower < truth) & (truth < upper))[hidden].mean() < 0.98


def test_surplus_shared_coordinates_cost_nothing(simulate):
    (train, _), (test, _) = simulate(90), simulate(200, seed=1)
    enough, surplus = (quick(n_shared).fit(train) for n_shared in (5, 30))
    assert surplus.score(test) == pytest.approx(enough.score(test), abs=0.3)
    assert surplus.correlations_[5:].max() < 0.001


def test_one_view_gives_the_space_of_its_principal_components(three_views):
    a = three_views["a"]
    phi = quick().fit({"a": a}).transform({"a": a})
    components = PCA(2).fit_transform(a / a.std(0))
    assert RidgeCV().fit(phi, components).score(phi, components) > 0.98


@pytest.mark.parametrize("likelihood", ["poisson", "negative_binomial"])
def test_predicted_counts_have_the_mean_of_the_real_ones(likelihood):
    rng = np.random.default_rng(0)
    z = rng.normal(size=(300, 3))
    counts = rng.poisson(np.exp(3 + 0.4 * z @ rng.choice([-1, 1], (3, 5))))
    views = {"a": z[:, :1] + 0.3 * rng.normal(size=(300, 4)), "b": counts}
    fit = quick(likelihoods={"b": likelihood}, max_epochs=25).fit(views)
    assert fit.predict({"a": views["a"]}, "b").mean() == pytest.approx(counts.mean(), rel=0.1)


def test_a_rare_view_trains_with_batch_normalisation(three_views):
    rare = np.where(np.arange(300)[:, None] < 12, three_views["b"], np.nan)
    encoder = nn.Sequential(nn.Linear(5, 4), nn.BatchNorm1d(4))
    fit = quick(2, 1, encoders={"b": encoder}, batch_size=30).fit({**three_views, "b": rare})
    assert np.isfinite(fit.history_).all(axis=None)


def test_a_view_of_one_number_a_row_is_drawn_in_its_own_shape(three_views):
    views = {"a": three_views["a"], "b": three_views["b"][:, 0]}
    assert quick().fit(views).sample_predictive(views, 3)["b"].dims == ("chain", "draw", "row")


def test_slips_are_named(three_view_fit, three_views):
    with pytest.raises(ValueError, match="needs every view, but no row has 'b'"):
        three_view_fit.with_priors().fit({"a": three_views["a"]})
    with pytest.raises(TypeError, match="encoders must be a dict by view"):
        quick(encoders=nn.Identity()).fit(three_views)
    with pytest.raises(TypeError, match="Pass an instance"):
        three_view_fit.with_priors(phi=GaussianMixture)
    with pytest.raises(TypeError, match=r"Got torch\.distributions"):
        three_view_fit.with_priors(phi=torch.distributions.Laplace(0.0, 1.0))
    with pytest.raises(RuntimeError, match=r"encoder of 'a' .* rows of shape \(6,\)"):
        quick(encoders={"a": nn.Linear(2, 2)}).fit(three_views)
    with pytest.warns(UserWarning, match="covariates=table"):
        quick(2).fit(three_views, pd.DataFrame({"batch": [0, 1] * 150}))
