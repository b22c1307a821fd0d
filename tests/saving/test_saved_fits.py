import os

import numpy as np
import pandas as pd
import pyro.distributions as dist
import pytest
import safetensors.torch
import torch
from sklearn.exceptions import NotFittedError

import vpcca
from vpcca.likelihoods import Likelihood
from vpcca.saving import files


def study(n_rows=61):
    rng = np.random.default_rng(0)
    index = pd.Index([f"patient{i}" for i in range(n_rows)])
    cells = (
        rng.normal(size=(n_rows, 2)) @ rng.normal(size=(2, 9)) + rng.normal(size=(n_rows, 9)) / 3
    )
    a = pd.DataFrame(cells[:, :5], index, pd.date_range("2020", periods=5))
    b = pd.DataFrame(cells[:, 5:], index, list("wxyz")).assign(same=1.5, empty=np.nan)[5:]
    age = pd.cut(pd.Series(rng.uniform(20, 80, n_rows), index, name="age"), 3)
    return vpcca.Views({"a": a, "b": b}, covariates=age)


def make(kind, **settings):
    settings = {"progress": False, "random_state": 0, **settings}
    if kind == "deep":
        return vpcca.DeepPCCA(2, 2, max_epochs=2, **settings)
    return vpcca.SparsePCCA(3, method=kind, **settings)


def assert_same_outputs(first, second, views):
    a = views.select("a")
    for output in (
        lambda fit: fit.transform(views),
        lambda fit: fit.score_samples(views, n_draws=8),
        lambda fit: fit.predict(a, "b"),
        lambda fit: fit.predict_interval(a[:5], "b")[0],
        lambda fit: fit.sample(3)["b"],
    ):
        pd.testing.assert_frame_equal(
            pd.DataFrame(output(first)), pd.DataFrame(output(second)), check_exact=True
        )


@pytest.fixture(scope="module", params=["variational", "map", "svi", "deep"])
def fit(request):
    return make(request.param).set_output(transform="pandas").fit(study())


@pytest.fixture
def path(tmp_path):
    return tmp_path / "fit.vpcca"


def test_a_loaded_fit_gives_the_same_outputs_and_goes_on_training(fit, path):
    fit.save(path)
    loaded = vpcca.load(path)
    assert_same_outputs(loaded, fit, study())
    assert (loaded.get_params(), loaded.converged_) == (fit.get_params(), fit.converged_)
    pd.testing.assert_frame_equal(loaded.history_, fit.history_)
    loaded.set_params(warm_start=True).fit(study())
    assert len(loaded.history_) > len(fit.history_)
    assert loaded.score(study()) > fit.score(study()) - 0.3


def test_the_file_holds_no_rows(fit, path):
    fit.save(path)
    assert b"patient" not in path.read_bytes()
    assert not [name for name, t in files.read(path)[1].items() if len(study()) in t.shape]


def test_settings_changed_after_the_fit_do_not_change_the_saved_model(path):
    fit = make("deep").fit(study())
    fit.set_params(n_shared=5, priors={"phi": dist.Normal(3.0, 1.0)}, warm_start=True).save(path)
    loaded = vpcca.load(path)
    assert (loaded.n_shared, loaded.warm_start) == (5, True)
    assert_same_outputs(loaded, fit, study())


def test_distributions_and_category_labels_are_stored(path):
    views = dict(study())
    views["c"] = pd.Series(np.where(views["a"].iloc[:, 0] > 0, "high", "low"), views["a"].index)
    settings = {"priors": {"phi": dist.StudentT(5.0)}, "likelihoods": {"c": "categorical"}}
    fit = make("deep", **settings).fit(views)
    fit.save(path)
    loaded = vpcca.load(path)
    assert loaded.priors["phi"].df == 5
    assert_same_outputs(loaded, fit, vpcca.Views(views))
    pd.testing.assert_series_equal(loaded.predict(views, "c"), fit.predict(views, "c"))


class Robust(Likelihood):
    def distribution(self, predictor, noise):
        return dist.Laplace(predictor, noise)


def wide(shape):
    return dist.Laplace(0.0, 2.0)


@pytest.mark.parametrize(("kind", "site"), [("deep", "phi"), ("svi", "loadings")])
def test_a_users_own_code_is_handed_over_again(kind, site, path):
    own = {"priors": {site: wide}, "likelihoods": {"b": Robust()}}
    fit = make(kind, **own).fit(study())
    fit.save(path)
    with pytest.raises(ValueError, match=rf"priors=\{{'{site}': <your wide>.*'b': <your Robust>"):
        vpcca.load(path, priors=own["priors"])
    with pytest.raises(ValueError, match=r"not fitted with your own encoders\['a'\]"):
        vpcca.load(path, **own, encoders={"a": torch.nn.Identity()})
    assert_same_outputs(vpcca.load(path, **own), fit, study())


def test_a_users_network_gets_its_weights_back(path):
    fit = make("deep", encoders={"a": torch.nn.Linear(5, 16)}).fit(study())
    fit.save(path)
    assert_same_outputs(vpcca.load(path, encoders={"a": torch.nn.Linear(5, 16)}), fit, study())
    with pytest.raises(ValueError, match="do not match what was handed to load"):
        vpcca.load(path, encoders={"a": torch.nn.Linear(5, 8)})


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda content: content[:-10], "cut off"),
        (lambda content: content[:100], "cut off"),
        (lambda content: content[:-1] + bytes([content[-1] ^ 1]), "checksum"),
        (lambda content: content.replace(b'"version":"2"', b'"version":"3"'), "newer vpcca"),
        (lambda _: b"", "empty"),
        (lambda _: b"sample,x\ns1,1\n" * 9, "not a vpcca fit"),
        (lambda _: safetensors.torch.save({"w": torch.ones(1)}), "not a vpcca fit"),
    ],
)
def test_a_bad_file_is_a_clear_error(spoil, message, path):
    make("variational").fit(study()).save(path)
    path.write_bytes(spoil(path.read_bytes()))
    with pytest.raises(ValueError, match=message):
        vpcca.load(path)


def test_an_unfitted_estimator_is_not_saved(path):
    with pytest.raises(NotFittedError):
        make("deep").save(path)


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")
def test_saving_again_keeps_a_files_permissions_and_links(path):
    path.touch(0o600)
    link = path.with_name("latest.vpcca")
    link.symlink_to(path)
    make("variational").fit(study()).save(link)
    assert link.is_symlink()
    assert path.stat().st_mode & 0o777 == 0o600
    assert vpcca.load(path).n_factors == 3
