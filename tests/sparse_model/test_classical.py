"""Classical probabilistic CCA, against scikit-learn and against Gaussian algebra."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.cross_decomposition import CCA
from sklearn.linear_model import LinearRegression
from sparse_data import model, simulate

from vpcca import probabilistic_cca

X, Y = simulate(300, (5, 4), np.ones((2, 2)))[0].values()


def test_the_correlations_are_scikit_learns():
    u, v = CCA(2, tol=1e-12, max_iter=5000).fit_transform(X, Y)
    expected = np.corrcoef(u.T, v.T).diagonal(2)
    np.testing.assert_allclose(probabilistic_cca(X, Y, 2).correlations, expected, atol=1e-6)


def test_every_component_gives_the_sample_covariance_and_least_squares():
    fit = probabilistic_cca(X, Y)
    np.testing.assert_allclose(fit.covariance, np.cov(X.T, Y.T, bias=True), atol=1e-10)
    np.testing.assert_allclose(fit.predict(X), LinearRegression().fit(X, Y).predict(X))
    np.testing.assert_allclose(fit.predict(second=Y), LinearRegression().fit(Y, X).predict(Y))


def test_transform_is_the_gaussian_conditional_mean():
    fit = probabilistic_cca(X, Y, 2)
    centred = np.hstack([X, Y]) - np.hstack(fit.means)
    expected = centred @ np.linalg.solve(fit.covariance, np.vstack(fit.loadings))
    np.testing.assert_allclose(fit.transform(X, Y), expected)


@given(exponent=st.integers(-8, 8))
def test_units_and_redundant_columns_change_nothing(exponent):
    padded = np.column_stack(
        [X * [10.0**exponent, 1, 1, 1, 1], X[:, 1] - X[:, 2], np.full(300, 0.1)]
    )
    expected = probabilistic_cca(X, Y).correlations
    np.testing.assert_allclose(probabilistic_cca(padded, Y).correlations, expected)


def test_the_sparse_model_approaches_it_with_many_rows():
    views, _ = simulate(5000)
    oracle = probabilistic_cca(views["a"], views["b"], 1).predict(views["a"])
    assert np.std(model().fit(views).predict({"a": views["a"]}, "b") - oracle) < 0.05


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((X, Y[:-1]), "300 and 299 rows"),
        ((X[:9], Y[:9]), "Use SparsePCCA"),
        ((X, Y, 5), "4 components, not 5"),
        ((X * np.nan, Y), "NaN"),
    ],
)
def test_bad_input_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        probabilistic_cca(*arguments)
