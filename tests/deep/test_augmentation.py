import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from vpcca import DeepPCCA
from vpcca.guides.deep.jitter import MILD, STRONG, Jitter

RNG = np.random.default_rng(0)
VIEWS = {"image": RNG.random((8, 20, 18)), "table": RNG.normal(size=(8, 3))}


def test_jitter_is_torchs_own_affine_resampling():
    images = torch.rand(5, 2, 9, 7)
    torch.manual_seed(0)
    maps = torch.eye(2, 3) + 0.2 * (2 * torch.rand(5, 2, 3) - 1)
    grid = F.affine_grid(maps, [*images.shape], align_corners=False)
    expected = F.grid_sample(images, grid, padding_mode="border", align_corners=False)
    torch.manual_seed(0)
    torch.testing.assert_close(Jitter(0.2)(images), expected, atol=1e-5, rtol=0)


def test_a_turn_moves_a_dot_along_its_circle_by_no_more_than_its_angle():
    y, x = torch.meshgrid(*2 * [torch.arange(41.0) - 20], indexing="ij")
    dots = Jitter(0.0, turn=0.5)((-((x - 12) ** 2 + y**2)).exp().expand(200, -1, -1))
    across, down = ((dots * axis).sum((1, 2)) / dots.sum((1, 2)) for axis in (x, y))
    assert across.hypot(down).numpy() == pytest.approx(12, abs=0.1)
    assert down.atan2(across).abs().max() == pytest.approx(0.5, abs=0.02)


def test_the_strong_jitter_fades_to_half_during_a_fit(monkeypatch):
    amounts = []
    monkeypatch.setattr(Jitter, "__call__", lambda self, x: amounts.append(self.amount) or x)
    DeepPCCA(2, 1, augment=True, max_epochs=1, batch_size=2).fit(VIEWS)
    assert amounts[-4:] == pytest.approx(0.15 * (1 - np.array([1, 9, 25, 49]) / 64 / 2))


@pytest.mark.parametrize(
    ("augment", "ours", "users", "n_layers"),
    [
        (False, MILD, None, 3),
        (True, STRONG, STRONG, 5),
        (np.True_, STRONG, STRONG, 5),
        (0.05, Jitter(0.05), Jitter(0.05), 5),
    ],
)
def test_augment_sets_the_jitter_of_images_alone(augment, ours, users, n_layers):
    default, own = (
        DeepPCCA(2, 1, augment=augment, encoders=encoders).build(VIEWS)[1].encoders
        for encoders in (None, {"image": nn.Flatten()})
    )
    assert (default["image"].jitter, own["image"].jitter) == (ours, users)
    assert default["table"].jitter is None
    assert sum(isinstance(layer, nn.Conv2d) for layer in default["image"].modules()) == n_layers


@pytest.mark.parametrize("augment", [-0.1, 0.5, 20, "yes", None, float("nan")])
def test_an_amount_that_makes_no_sense_is_refused(augment):
    with pytest.raises(ValueError, match="augment must be True, False or an amount"):
        DeepPCCA(augment=augment).fit(VIEWS)
