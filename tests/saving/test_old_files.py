import json
from pathlib import Path

import numpy as np
import pandas as pd
import pyro.distributions as dist
import pytest
import torch
from numpy.testing import assert_allclose
from torch import nn

import vpcca
from vpcca.saving.migrations import from_version_1

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.mark.parametrize("name", ["sparse-v1", "deep-v1", "sparse-v2", "deep-v2"])
def test_a_kept_file_gives_the_outputs_that_it_gave_when_it_was_written(name):
    fit = vpcca.load(FIXTURES / f"{name}.vpcca", device="cpu")
    kept = pd.read_csv(FIXTURES / f"{name}.csv")
    views = vpcca.Views({"a": kept[["a1", "a2", "a3", "a4"]]}, kept["batch"])
    # The deep model's predictions average random draws, and torch may change its generator.
    for found, tolerance in ((fit.transform(views), 1e-3), (fit.predict(views, "b"), 0.05)):
        pd.testing.assert_frame_equal(found, kept[found.columns], atol=tolerance, check_dtype=False)


KINDS = {"curved": "ab", "counts": "abc", "published": "ab", "images": ["image", "b"]}


def old_deep_fit(kind):
    """A fit of version 1, the rows that it was tried on, and its outputs then."""
    own = {"encoders": {"image": nn.Flatten()}, "decoders": {"image": nn.Linear(3, 16)}}
    fit = vpcca.load(FIXTURES / f"deep-{kind}-v1.vpcca", **(own if kind == "images" else {}))
    with np.load(FIXTURES / "deep-kinds-v1.npz") as file:
        kept = {name.removeprefix(f"{kind}/"): file[name] for name in file}
    return fit, {view: kept[f"cells/{view}"] for view in KINDS[kind]}, kept


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_deep_fit_keeps_its_outputs(kind):
    fit, views, kept = old_deep_fit(kind)
    assert_allclose(fit.transform(views), kept["transform"], atol=1e-4)
    assert_allclose(fit.transform(views, private=KINDS[kind][0]), kept["private"], atol=1e-4)
    assert_allclose(fit.correlations_, kept["correlations"], atol=1e-6)
    if kind != "published":
        del views["b"]
        assert np.abs(fit.score_samples(views, n_draws=20_000) - kept["score"]).mean() < 0.07
    # The rest was drawn, so it agrees within a share of each cell's interval.
    width = np.diff(kept["interval"], axis=0)
    assert np.abs((fit.predict(views, "b") - kept["predict"]) / width).mean() < 0.03
    assert np.abs((fit.predict_interval(views, "b") - kept["interval"]) / width).mean() < 0.05


def test_an_old_fit_takes_new_priors_and_is_saved_anew(tmp_path):
    fit, views, _ = old_deep_fit("curved")
    rows = fit.sample(200, random_state=0)
    new = fit.with_priors(phi=dist.Laplace(0.0, 1.0)).fit(rows)
    assert np.corrcoef(new.transform(rows)[:, 0], fit.transform(rows)[:, 0])[0, 1] > 0.95
    new.save(tmp_path / "fit.vpcca")
    assert_allclose(vpcca.load(tmp_path / "fit.vpcca").transform(views), new.transform(views))


def test_the_image_networks_keep_the_weights_of_version_1():
    """A file of them is too large to keep, so their names and shapes stand in for it."""
    kept = json.loads((FIXTURES / "image-weights-v1.json").read_text())
    images = np.random.default_rng(0).random((8, 40, 40))
    fit = vpcca.DeepPCCA(2, 1, max_epochs=1).fit({"image": images})
    fit._restore(*from_version_1(fit, {name: torch.ones(shape) for name, shape in kept.items()}))
    assert set(kept) - set(fit._state()) == {"guide.linear_checksum"}
