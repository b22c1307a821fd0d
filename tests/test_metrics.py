import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.datasets import make_blobs

from vpcca import DeepPCCA, datasets, metrics
from vpcca.datasets.digits import same_label_partners


def test_matched_accuracy_is_one_to_one_and_not_purity():
    assert metrics.matched_accuracy([0, 0, 0, 0, 1, 1], [5, 5, 7, 7, 9, 9]) == pytest.approx(4 / 6)


@pytest.mark.parametrize("spread", [0.1, 1.0])
def test_spectral_clusters_find_blobs(spread):
    x, labels = make_blobs(
        300, centers=[[0, 0], [7, 0], [0, 7]], cluster_std=spread, random_state=0
    )
    assert min(metrics.clustering_scores(labels, metrics.spectral_clusters(x, 3))) > 0.97


def test_the_mean_has_a_standardised_error_of_one():
    truth = np.array([[0.0, 10.0], [2.0, np.nan], [4.0, 30.0]])
    assert metrics.smse(truth, np.nanmean(truth, axis=0)) == pytest.approx(1)


def test_cross_view_errors_never_read_their_target():
    rng = np.random.default_rng(0)
    a = rng.normal(size=(400, 3))
    views = {"a": a, "copy": 100 * a + rng.normal(size=a.shape), "noise": rng.normal(size=a.shape)}
    views["noise"][0] = np.nan
    errors = metrics.cross_view_errors(DeepPCCA(max_epochs=1, random_state=0).fit(views), views)
    np.testing.assert_allclose(errors.mean(), [0, 0, 1], atol=0.05)
    assert errors.isna().sum().tolist() == [0, 0, 1]


@given(st.lists(st.integers(0, 3), min_size=1, max_size=20))
def test_a_partner_is_another_row_with_the_same_label(labels):
    labels = np.repeat(labels, 2)
    partners = same_label_partners(labels, np.random.default_rng(0))
    assert (labels[partners] == labels).all()
    assert (partners != np.arange(len(labels))).all()
    assert len(set(partners)) == len(labels)


def test_noisy_mnist_is_read_from_the_data_folder_and_split_once(tmp_path, monkeypatch):
    labels = np.arange(70_000) % 10
    images = np.broadcast_to(np.uint8(20 * labels)[:, None, None], (70_000, 28, 28))
    parts = {"train": slice(60_000), "test": slice(60_000, None)}
    arrays = {
        f"{k}_{p}": v[rows]
        for k, v in {"x": images, "y": labels}.items()
        for p, rows in parts.items()
    }
    np.savez(tmp_path / "mnist.npz", **arrays)
    monkeypatch.setenv("VPCCA_DATA", str(tmp_path))
    splits = datasets.noisy_mnist()
    assert [len(split.views) for split in splits] == [50_000, 10_000, 10_000]
    views, grey = splits.test.views, 20 * splits.test.labels / 255
    np.testing.assert_allclose(views["rotated"][:, 14, 14], grey, atol=1e-5)
    np.testing.assert_allclose(views["noisy"].min((1, 2)), grey, atol=0.02)
    assert views["noisy"].max() == 1
