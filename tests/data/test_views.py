import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse
from sklearn.model_selection import KFold, train_test_split

from vpcca.data import Schema, Views


def table(labels, columns="xy"):
    """Each cell holds its row's label, so that a misplaced row shows."""
    return pd.DataFrame({c: [float(i) for i in labels] for c in columns}, [f"s{i}" for i in labels])


labels = st.lists(st.integers(1, 12), unique=True).flatmap(lambda x: st.permutations([0, *x]))


@settings(max_examples=40, derandomize=True, deadline=None)
@given(labels, labels, labels)
def test_every_row_lands_under_its_own_label(first, second, third):
    views = Views({"a": table(first), "b": table(second), "c": table(third)})
    order = list(dict.fromkeys(first + second + third))
    assert list(views.index) == [f"s{i}" for i in order]
    for name, own in zip("abc", (first, second, third), strict=True):
        expected = [i if i in own else np.nan for i in order]
        np.testing.assert_array_equal(views[name]["x"], expected)
        np.testing.assert_array_equal(views.stored[name].cells(slice(None))[:, 0], expected)


def test_splitters_cut_rows_and_covariates_alike():
    age = pd.Series(np.arange(10.0), table(range(10)).index, name="age")
    views = Views({"a": table(range(10)), "b": table(range(9, 2, -1))}, age[::-1])
    train, test = train_test_split(views, test_size=3, random_state=0)
    assert (len(train), len(test), views.shape) == (7, 3, (10, 4))
    np.testing.assert_array_equal(test["a"]["x"], test.covariates["age"])
    assert [len(views[rows]) for _, rows in KFold(2).split(views)] == [5, 5]


def test_rows_by_slice_position_and_mask():
    views = Views([np.arange(12).reshape(6, 2), torch.arange(6.0)])
    assert views.names == ["view1", "view2"]
    assert views.index is None
    assert views[1::2][[2, 0]]["view2"].tolist() == [5, 1]
    assert views[np.arange(6) < 2]["view1"].tolist() == [[0, 1], [2, 3]]
    assert views[-1]["view1"].tolist() == [[10, 11]]


def test_a_labelled_mask_is_matched_by_label():
    views = Views({"a": table([0, 1, 2])})
    assert list(views[pd.Series([True, False, False], ["s2", "s1", "s0"])].index) == ["s2"]


def test_select_and_drop_keep_every_row():
    views = Views({"a": table([0, 1]), "b": table([1, 2])})
    assert list(views.drop("a").index) == list(views.select(["b"]).index) == ["s0", "s1", "s2"]
    assert list(dict(views)) == ["a", "b"]
    with pytest.raises(ValueError, match=r"no view 'c'.*'a', 'b'"):
        views.drop("c")


def test_sparse_and_mapped_views_are_not_copied(tmp_path):
    np.save(tmp_path / "x.npy", np.ones((5, 3)))
    data = {"m": np.load(tmp_path / "x.npy", mmap_mode="r"), "s": sparse.eye(5, format="csr")}
    part = Views(data)[[3, 1]]
    assert all(part.stored[name].values is data[name] for name in data)
    assert sparse.issparse(part["s"])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"a": np.ones((3, 2)), "b": np.ones((4, 2))}, "'a' has 3, 'b' has 4"),
        ({"a": pd.DataFrame(np.ones((3, 2))), "b": pd.DataFrame(np.ones((4, 2)))}, "'b' has 4"),
        ({"a": table([0, 1]), "b": table([2, 3])}, "'a'.*'b'.*no row label in common"),
        (dict(zip("abcd", map(table, [[0], [0], [1], [1]]), strict=True)), "'a', 'b'.*'c', 'd'"),
        ({"a": table([0, 1, 1])}, "'a' has repeated row labels: 's1'"),
        ({"a": table([0, 1]).set_axis(["x", "x"], axis=1)}, "repeated column names: 'x'"),
        ({"a": table([0, 1]).set_axis(["s", None])}, "missing row label"),
        ({"a": table([0, 1]), "b": table([1, 0]), "c": np.ones(2)}, "'c' have no labels"),
        ({"a": np.ones((3, 0))}, r"shape \(3, 0\)"),
        ({"a": [[1, 2], [3]]}, "different lengths"),
        ({"a": "rna.csv"}, "'a' is str"),
        ({0: np.ones(3)}, "name is a non-empty string"),
        (np.ones((3, 2)), "not as one ndarray"),
        ({}, "No views"),
    ],
)
def test_views_that_cannot_be_aligned_are_refused(data, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Views(data)


def test_composed_and_decomposed_labels_are_one_and_keep_their_first_spelling():
    one, two = "Zo\u00eb", "Zoe\u0308"
    a = pd.DataFrame({two: [1.0, 2, 3]}, [two, "b", "c"])
    b = pd.Series([30.0, 20, 10], ["c", "b", one])
    views = Views({"a": a, "b": b}, pd.Series([one, "x", two], b.index))
    assert list(views.index) == [two, "b", "c"]
    assert views["b"].tolist() == [10, 20, 30]
    assert list(views[b < 15].index) == [two]
    schema = Schema.learn(views.select("a")[[0, 1, 2, 0]])
    assert schema.covariates[0].shares == (0.75, 0.25)
    np.testing.assert_array_equal(
        schema.view("a").column_order(Views([a.set_axis([one], axis=1)]).stored["view1"]), [0]
    )
    with pytest.raises(ValueError, match="repeated row labels"):
        Views([b.set_axis([one, two, "c"])])
