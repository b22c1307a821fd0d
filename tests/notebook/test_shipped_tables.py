import numpy as np
import pytest

from vpcca import datasets


def test_nutrimouse_has_four_mice_of_each_genotype_and_diet():
    views, labels = datasets.nutrimouse()
    assert {name: table.shape for name, table in views.items()} == {
        "genes": (40, 120),
        "lipids": (40, 21),
    }
    assert labels.index.equals(views.index)
    assert labels.value_counts().tolist() == [4] * 10
    assert views["lipids"].sum(axis=1).to_numpy() == pytest.approx(100, abs=1)  # percentages
    knocked_out = views["genes"]["PPARa"].groupby(labels.genotype).mean()
    assert knocked_out["ppar"] < knocked_out["wt"]


def test_mfeat_has_200_of_each_digit_and_its_pixels_are_pictures():
    views, labels = datasets.mfeat()
    assert [table.shape[1] for _, table in views.items()] == [76, 216, 64, 240, 47, 6]
    assert labels.digit.value_counts().tolist() == [200] * 10
    middles = views["pixels"].groupby(labels.digit).mean().to_numpy().reshape(10, 16, 15)[:, 8, 7]
    assert middles.argmin() == 0  # a zero is hollow


def test_each_sinusoid_view_holds_the_shared_signal_and_its_own():
    views, signals = datasets.sinusoids()
    for name, table in views.items():
        weights, squares, *_ = np.linalg.lstsq(signals, table)
        assert squares.mean() / 100 == pytest.approx(0.01, rel=0.15)
        assert list(np.abs(weights).mean(1) > 0.1) == [True, name == "a", name == "b"]
