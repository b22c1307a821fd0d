import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import vpcca

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.mark.parametrize("name", ["sparse-v1", "deep-v1"])
def test_a_kept_file_gives_the_outputs_that_it_gave_when_it_was_written(name):
    fit = vpcca.load(FIXTURES / f"{name}.vpcca", device="cpu")
    kept = pd.read_csv(FIXTURES / f"{name}.csv")
    views = vpcca.Views({"a": kept[["a1", "a2", "a3", "a4"]]}, kept["batch"])
    # The deep model's predictions average random draws, and torch may change its generator.
    for found, tolerance in ((fit.transform(views), 1e-3), (fit.predict(views, "b"), 0.05)):
        pd.testing.assert_frame_equal(found, kept[found.columns], atol=tolerance, check_dtype=False)


def test_the_image_networks_keep_the_weights_of_version_1():
    """A file of them is too large to keep, so their names and shapes stand in for it."""
    images = np.random.default_rng(0).random((8, 40, 40))
    _, guide = vpcca.DeepPCCA(2, 1).build({"image": images})
    shapes = {name: list(value.shape) for name, value in guide.with_model().state_dict().items()}
    assert shapes == json.loads((FIXTURES / "image-weights-v1.json").read_text())
