"""What exists for speed gives the answers of what it stands in for."""

import copy

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn

from vpcca import DeepPCCA
from vpcca.inference import svi
from vpcca.inference.deep import recipe
from vpcca.inference.gradients import Gradients
from vpcca.inference.muon import Muon, orthogonalised
from vpcca.model.networks import Dense, Dropout
from vpcca.model.normal import QuickNormal


@pytest.mark.parametrize("shapes", [[(4, 3)] * 3, [(4, 3), (2, 4, 3), (3,)], [(2, 4, 3), (), ()]])
def test_the_quick_normal_has_the_normal_density_and_its_derivatives(shapes):
    value, loc, scale = inputs = [(torch.rand(s).double() + 0.5).requires_grad_() for s in shapes]

    def density(value, loc, scale):
        return QuickNormal(loc, scale).to_event(int(loc.dim() > 0)).log_prob(value)

    expected = stats.norm(loc.detach(), scale.detach()).logpdf(value.detach())
    np.testing.assert_allclose(QuickNormal(loc, scale).log_prob(value).detach(), expected)
    assert torch.autograd.gradcheck(density, inputs)
    assert torch.autograd.gradgradcheck(density, inputs)


def test_dropout_drops_its_share_and_keeps_the_mean():
    dropped = Dropout(0.2)(torch.ones(999, 101))
    assert (dropped == 0).float().mean() == pytest.approx(0.2, abs=0.005)
    assert (dropped == 0).float().mean(0).std() < 0.02
    assert dropped.mean() == pytest.approx(1, abs=0.01)
    assert Dropout(0.2).eval()(torch.ones(5)).tolist() == [1] * 5


def test_a_dense_network_gives_a_row_the_same_output_among_thousands():
    network, x = Dense(7, 5, 64, (0.0, 0.1)).eval(), torch.randn(4500, 7)
    nn.init.normal_(network.bend[-1].weight)
    torch.testing.assert_close(network(x)[::100], network(x[::100]))


class Bent(nn.Module):
    def __init__(self, linear, bend):
        super().__init__()
        self.linear, self.bend = linear, bend

    def forward(self, z):
        return self.bend(self.linear(z))


@pytest.mark.parametrize(
    "bend", [lambda x: x + 0.1 * x.sin(), lambda x: 3 * x.sign(), torch.square]
)
def test_intervals_are_the_quantiles_of_draws_whatever_their_shape(linear_fit, simulate, bend):
    fit, given = copy.deepcopy(linear_fit), {"a": simulate(6, seed=4)[0]["a"]}
    decoder = fit.model_.decoders["b"].network
    decoder.network = Bent(decoder.network, bend)
    draws = fit.sample_predictive(given, 20_000)["b"].to_numpy()[0]
    for end, share in zip(fit.predict_interval(given, "b", 0.6), (0.2, 0.8), strict=True):
        np.testing.assert_allclose((draws < end).mean(0), share, atol=0.05)


def test_imputing_gives_the_predictions_of_the_rows_with_holes(three_view_fit, three_views):
    views = {name: x[:9].copy() for name, x in three_views.items()}
    views["a"][[2, 7], 1], views["b"][4] = np.nan, np.nan
    for name, filled in three_view_fit.impute(views).items():
        expected = np.where(np.isnan(views[name]), three_view_fit.predict(views, name), views[name])
        np.testing.assert_allclose(filled, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("call", "size"),
    [
        (lambda fit, views: fit.predict(views, "b"), "300,000,000 × 5 cells would take 11.2 GiB"),
        (lambda fit, views: fit.predict_interval(views, "c"), "× 8 cells would take 17.9 GiB"),
        (DeepPCCA.impute, "× 15 cells would take 33.5 GiB"),
        (DeepPCCA.sample_posterior, "500 draws of 300,000,000 rows would take 6,146.7 GiB"),
        (DeepPCCA.sample_predictive, "would take 16,763.8 GiB"),
    ],
)
def test_too_large_a_result_is_refused_before_any_cell_is_read(three_view_fit, call, size):
    with pytest.raises(ValueError, match=f"{size}.* in parts"):
        call(three_view_fit, {"a": np.broadcast_to(np.inf, (300_000_000, 6))})


def test_a_long_epoch_is_cut_into_parts_that_show_each_row_once(monkeypatch, three_views):
    seen, step = [], Gradients.__call__
    monkeypatch.setattr(svi, "MAX_STEPS", 2)
    monkeypatch.setattr(
        Gradients, "__call__", lambda self, rows: seen.append(rows) or step(self, rows)
    )
    fit = DeepPCCA(2, 1, max_epochs=1, batch_size=50, random_state=0).fit(three_views)
    assert len(fit.history_) == 3
    assert sorted(torch.cat(seen).tolist()) == list(range(300 - fit.recipe_.held_out))


@pytest.mark.parametrize("shape", [(8, 20), (20, 8)])
def test_muon_keeps_the_singular_vectors_and_evens_out_the_values(shape):
    u, _, vt = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    found = u.T @ orthogonalised((u * torch.linspace(0.1, 1, 8) @ vt)[None])[0].float() @ vt.T
    torch.testing.assert_close(found, found.diag().diag(), atol=0.05, rtol=0)
    assert 0.6 < found.diag().min() < found.diag().max() < 1.25


def test_a_brisk_fit_of_images_resumes_exactly(monkeypatch, tmp_path):
    monkeypatch.setattr(recipe, "MUON_ROWS", 1)
    images = {name: np.random.default_rng(0).normal(size=(40, 3, 3)) for name in "ab"}
    estimator, path = DeepPCCA(2, 1, max_epochs=2, random_state=0), tmp_path / "checkpoint"
    unbroken = estimator.fit(images).transform(images)
    with pytest.raises(ZeroDivisionError):
        estimator.fit(images, callback=lambda *_: path.exists() and 1 / 0, checkpoint=path)
    assert np.array_equal(estimator.fit(images, checkpoint=path).transform(images), unbroken)
    monkeypatch.undo()
    assert not np.allclose(estimator.fit(images).transform(images), unbroken)


@pytest.mark.parametrize("augment", [False, True])
def test_augmented_images_take_muon_on_fewer_rows(monkeypatch, augment):
    monkeypatch.setattr(recipe, "MUON_ROWS", 50)
    steps = []
    monkeypatch.setattr(Muon, "step", lambda self: steps.append(self))
    images = {name: np.random.default_rng(0).normal(size=(40, 3, 3)) for name in "ab"}
    DeepPCCA(2, 1, max_epochs=1, augment=augment, random_state=0).fit(images)
    assert bool(steps) == augment
