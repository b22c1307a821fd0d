import pickle
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pyro.distributions as dist
import pytest
import torch
from sklearn.base import clone

from vpcca import DeepPCCA, SparsePCCA
from vpcca.estimators import sparse_blocks
from vpcca.inference import checkpoints
from vpcca.priors import GaussianMixture

RNG = np.random.default_rng(0)
SHARED = RNG.normal(size=(60, 2))
VIEWS = {name: SHARED @ RNG.normal(size=(2, 4)) + RNG.normal(size=(60, 4)) for name in "ab"}
HOLES = {name: np.where(RNG.random(x.shape) < 0.2, np.nan, x) for name, x in VIEWS.items()}
IMAGES = {"a": VIEWS["a"].reshape(-1, 2, 2), "b": VIEWS["b"]}


class PowerCut(Exception):
    pass


class Counter:
    """A callback that counts the records, and can end the fit without any clean-up."""

    def __init__(self, fails_at=None):
        self.count, self.fails_at = 0, fails_at

    def __call__(self, record, total):
        self.count += 1
        if self.count == self.fails_at:
            raise PowerCut


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "MOST_OVERHEAD", np.inf)
    return tmp_path / "fit.checkpoint"


def deep(**settings):
    return DeepPCCA(2, 1, **{"max_epochs": 4, "batch_size": 30, "random_state": 0, **settings})


def assert_same(first, second, views):
    np.testing.assert_array_equal(first.transform(views), second.transform(views))
    np.testing.assert_array_equal(first.predict(views, "b"), second.predict(views, "b"))
    pd.testing.assert_frame_equal(first.history_, second.history_)
    assert first.converged_ == second.converged_


@pytest.mark.filterwarnings("ignore:.*has not converged")
@pytest.mark.parametrize(
    ("make", "views", "fails_at", "kept"),
    [
        (lambda: deep(augment=True), IMAGES, 3, 2),
        (lambda: deep(priors={"phi": GaussianMixture(2)}, max_epochs=7), IMAGES, 5, 4),
        (lambda: deep(recipe={"curved": True}), HOLES, 3, 2),
        (lambda: SparsePCCA(2, priors={"factors": dist.Laplace(0, 1)}, max_iter=36), VIEWS, 3, 2),
        (lambda: SparsePCCA(1, method="nuts", max_iter=4, n_chains=2), VIEWS, 11, 8),
        (lambda: SparsePCCA(2), VIEWS, 2, 1),
        (lambda: SparsePCCA(n_private=1), HOLES, 3, 2),
        (lambda: SparsePCCA(tol=1e-5), HOLES, 9, 8),
        (lambda: SparsePCCA(method="map", max_iter=9), HOLES, 5, 4),
    ],
)
def test_a_resumed_fit_ends_where_an_unbroken_one_does(path, make, views, fails_at, kept):
    unbroken = make().set_params(random_state=0).fit(views)
    with pytest.raises(PowerCut):
        make().set_params(random_state=0).fit(views, callback=Counter(fails_at), checkpoint=path)
    counter = Counter()
    resumed = make().set_params(random_state=0).fit(views, callback=counter, checkpoint=path)
    assert_same(resumed, unbroken, views)
    assert counter.count == len(unbroken.history_) - kept


@pytest.mark.parametrize("method", ["variational", "map"])
def test_a_streamed_fit_resumes_from_a_checkpoint_that_has_no_rows(path, monkeypatch, method):
    monkeypatch.setattr(sparse_blocks, "most_held_rows", lambda data: 50)
    fit, counter = SparsePCCA(method=method, random_state=0), Counter()
    unbroken = clone(fit).fit(HOLES)
    with pytest.raises(PowerCut):
        clone(fit).fit(HOLES, callback=Counter(3), checkpoint=path)
    fit.fit(HOLES, callback=counter, checkpoint=path)
    assert counter.count == len(fit.history_) - 2
    np.testing.assert_allclose(fit.predict(HOLES, "b"), unbroken.predict(HOLES, "b"), atol=0.02)


def test_a_finished_checkpoint_gives_its_fit_again_even_with_no_seed(path):
    first, counter = deep(random_state=None).fit(IMAGES, checkpoint=path), Counter()
    assert_same(
        deep(random_state=None).fit(IMAGES, callback=counter, checkpoint=path), first, IMAGES
    )
    assert counter.count == 0


@pytest.mark.skipif(not hasattr(signal, "SIGKILL"), reason="needs kill -9")
def test_a_fit_resumes_after_kill_9(path):
    script = (
        "import os, signal, torch; from test_checkpoints import IMAGES, deep; seen = []\n"
        f"torch.set_num_threads({torch.get_num_threads()})\n"  # rounding depends on it
        "def kill(record, total):\n"
        "    if seen: os.kill(os.getpid(), signal.SIGKILL)\n"
        "    seen.append(record)\n"
        f"deep().fit(IMAGES, callback=kill, checkpoint={str(path)!r})"
    )
    killed = subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parent, check=False)
    assert killed.returncode == -signal.SIGKILL
    counter = Counter()
    resumed = deep().fit(IMAGES, callback=counter, checkpoint=path)
    assert counter.count == 3
    assert_same(resumed, deep().fit(IMAGES), IMAGES)


def test_another_fits_checkpoint_is_refused_and_left_whole(path):
    deep(max_epochs=1).fit(IMAGES, checkpoint=path)
    before = path.read_bytes()
    with pytest.raises(ValueError, match="a fit with another max_epochs"):
        deep(max_epochs=2).fit(IMAGES, checkpoint=path)
    for other in ({**IMAGES, "b": IMAGES["b"][::-1]}, {k: x[::-1] for k, x in IMAGES.items()}):
        with pytest.raises(ValueError, match="a fit with other data"):
            deep(max_epochs=1).fit(other, checkpoint=path)
    assert path.read_bytes() == before


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_a_file_that_is_no_checkpoint_is_neither_run_nor_replaced(path):
    sign = path.with_name("ran")
    for contents in (b"a,b\n1,2\n", b"", pickle.dumps(Touches(sign), protocol=2)):
        path.write_bytes(contents)
        with pytest.raises(ValueError, match="is not a vpcca checkpoint"):
            deep().fit(IMAGES, checkpoint=path)
        assert path.read_bytes() == contents
    assert not sign.exists()


def test_a_missing_folder_is_reported_before_any_training(path):
    with pytest.raises(FileNotFoundError, match="there is no folder"):
        deep().fit(IMAGES, callback=Counter(1), checkpoint=path / "inner")
