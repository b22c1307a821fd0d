import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse import csr_matrix
from sklearn.datasets import make_blobs

from vpcca import DeepPCCA, SparsePCCA, datasets, metrics
from vpcca.datasets.digits import MNIST_PARTS, same_label_partners


def test_matched_accuracy_is_one_to_one_and_not_purity():
    assert metrics.matched_accuracy([0, 0, 0, 0, 1, 1], [5, 5, 7, 7, 9, 9]) == pytest.approx(4 / 6)


@pytest.mark.parametrize("spread", [0.1, 1.0])
def test_spectral_clusters_find_blobs(spread):
    x, labels = make_blobs(
        300, centers=[[0, 0], [7, 0], [0, 7]], cluster_std=spread, random_state=0
    )
    assert min(metrics.clustering_scores(labels, metrics.spectral_clusters(x, 3))) > 0.97


def test_a_small_clump_takes_a_cluster_on_the_papers_graph_but_not_on_ours():
    x, labels = make_blobs([200, 200, 7], centers=[[0, 0], [5, 0], [-6, 0]], random_state=1)
    x[labels == 2] = [-6, 0] + (x[labels == 2] - [-6, 0]) / 100
    ours, papers = (metrics.spectral_clusters(x, 2, degree) for degree in (None, 5))
    assert metrics.matched_accuracy(labels % 2, ours) > 0.97
    assert metrics.matched_accuracy(labels % 2, papers) < 0.6
    assert metrics.matched_accuracy(labels % 2, metrics.spectral_clusters(x, 2, [5, 20])) > 0.97


def test_the_normalised_cut_of_a_path_is_as_counted_by_hand():
    path = csr_matrix(np.diag([1.0, 2.0, 3.0], 1))
    cut = metrics._normalised_cut(path + path.T, np.array([0, 0, 1, 1]))
    assert cut == pytest.approx(2 / 4 + 2 / 8)


def test_the_cosine_graph_ignores_lengths():
    rng, labels = np.random.default_rng(0), np.arange(200) % 2
    x = (np.eye(2)[labels] + rng.normal(0, 0.1, (200, 2))) * np.exp(rng.normal(0, 3, (200, 1)))
    assert metrics.matched_accuracy(labels, metrics.spectral_clusters(x, 2, metric="cosine")) == 1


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


def test_cross_view_errors_by_chunks_are_in_each_columns_variance(monkeypatch):
    rng = np.random.default_rng(0)
    a = rng.normal(size=(100, 3))
    b = (a + rng.normal(size=a.shape)) * [1, 10, 100] + [1e9, 0, 0]
    b[::7, 1] = np.nan
    fit = SparsePCCA(2, random_state=0).fit({"a": a, "b": b})
    expected = np.nanmean((b - fit.predict({"a": a}, "b")) ** 2 / np.nanvar(b, 0), 1)
    monkeypatch.setattr("vpcca.model.batch.CELLS_PER_CHUNK", 90)
    found = metrics.cross_view_errors(fit, {"a": csr_matrix(a), "b": csr_matrix(b)})
    np.testing.assert_allclose(found["b"], expected, atol=1e-4)


def test_the_svm_error_of_large_features_does_not_depend_on_their_scale():
    x, labels = make_blobs(400, centers=[[0, 0], [1, 1]], random_state=0)
    errors = [
        metrics.linear_svm_error((scale * x[:200], labels[:200]), (scale * x[200:], labels[200:]))
        for scale in (1, 1e6)
    ]
    assert errors[0] == errors[1] == pytest.approx(0.24, abs=0.06)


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
    assert [len(rows) for rows in MNIST_PARTS] == [50_000, 10_000, 10_000]
    monkeypatch.setattr("vpcca.datasets.digits.MNIST_PARTS", [rows[::101] for rows in MNIST_PARTS])
    splits = datasets.noisy_mnist()
    assert [len(split.views) for split in splits] == [496, 100, 100]
    views, grey = splits.test.views, 20 * splits.test.labels / 255
    np.testing.assert_allclose(views["rotated"][:, 14, 14], grey, atol=1e-5)
    np.testing.assert_allclose(views["noisy"].min((1, 2)), grey, atol=0.02)
    assert views["noisy"].max() == 1


def test_mnist_usps_pairs_like_digits_and_keeps_each_split_to_its_own_images(tmp_path, monkeypatch):
    for name, side, counts in (("mnist", 28, (60_000, 10_000)), ("usps", 16, (7291, 2007))):
        rows = np.arange(sum(counts))
        images = np.zeros((len(rows), side, side), np.uint8)
        images[:, 0, :3] = np.c_[rows % 10, rows // 256 % 256, rows % 256]
        x, y = np.split(images, counts[:1]), np.split(rows % 10, counts[:1])
        np.savez(tmp_path / f"{name}.npz", x_train=x[0], x_test=x[1], y_train=y[0], y_test=y[1])
    monkeypatch.setenv("VPCCA_DATA", str(tmp_path))
    pools = (0, 6291), (6291, 7291), (7291, 9298)
    for (views, labels), (first, end) in zip(datasets.mnist_usps(), pools, strict=True):
        digit, high, low = np.rint(255 * views["usps"][:, 0, :3]).T
        assert (digit == labels).all()
        assert (np.rint(255 * views["mnist"][:, 0, 0]) == labels).all()
        assert first <= min(256 * high + low) <= max(256 * high + low) < end
