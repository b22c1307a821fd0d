import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from vpcca import DeepPCCA
from vpcca.guides.encoders import jittered

RNG = np.random.default_rng(0)
VIEWS = {"image": RNG.random((8, 20, 18)), "table": RNG.normal(size=(8, 3))}


def test_jitter_is_torchs_own_affine_resampling():
    images = torch.rand(5, 2, 9, 7)
    torch.manual_seed(0)
    maps = torch.eye(2, 3) + 0.2 * (2 * torch.rand(5, 2, 3) - 1)
    grid = F.affine_grid(maps, [*images.shape], align_corners=False)
    expected = F.grid_sample(images, grid, padding_mode="border", align_corners=False)
    torch.manual_seed(0)
    torch.testing.assert_close(jittered(images, 0.2), expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("augment", "ours", "users", "n_layers"),
    [(False, 0.1, 0, 3), (True, 0.2, 0.2, 4), (np.True_, 0.2, 0.2, 4), (0.05, 0.05, 0.05, 4)],
)
def test_augment_sets_the_jitter_of_images_alone(augment, ours, users, n_layers):
    default, own = (
        DeepPCCA(2, 1, augment=augment, encoders=encoders).build(VIEWS)[1].encoders
        for encoders in (None, {"image": nn.Flatten()})
    )
    assert (default["image"].jitter, own["image"].jitter) == (ours, users)
    assert default["table"].jitter == 0
    assert sum(isinstance(layer, nn.Conv2d) for layer in default["image"].modules()) == n_layers


@pytest.mark.parametrize("augment", [-0.1, 0.5, 20, "yes", None, float("nan")])
def test_an_amount_that_makes_no_sense_is_refused(augment):
    with pytest.raises(ValueError, match="augment must be True, False or an amount"):
        DeepPCCA(augment=augment).fit(VIEWS)
