"""The papers' measures of a representation and of a prediction, built on scikit-learn."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.optimize import linear_sum_assignment
from scipy.sparse import csr_matrix
from scipy.sparse.csgraph import connected_components
from sklearn import metrics
from sklearn.cluster import SpectralClustering
from sklearn.neighbors import NearestNeighbors, kneighbors_graph
from sklearn.svm import SVC

from vpcca.data import Views
from vpcca.model.likelihoods import Categorical

MAX_NEIGHBOURS = 30

Labelled = tuple[ArrayLike, ArrayLike]


class ClusteringScores(NamedTuple):
    accuracy: float
    nmi: float
    ari: float


def linear_svm_error(
    train: Labelled,
    test: Labelled,
    validation: Labelled | None = None,
    costs: Sequence[float] = (0.01, 0.1, 1.0),
) -> float:
    """The test error of a one-against-one linear SVM. Each argument is (features, labels).

    The cost C is the best of ``costs`` on ``validation``, or the last without it.
    """
    if validation is None:
        best = SVC(kernel="linear", C=costs[-1]).fit(*train)
    else:
        fits = (SVC(kernel="linear", C=cost).fit(*train) for cost in costs)
        best = max(fits, key=lambda svm: svm.score(*validation))
    return 1 - float(best.score(*test))


def spectral_clusters(
    features: ArrayLike,
    n_clusters: int,
    n_neighbors: int | Sequence[int] | None = None,
    random_state: int = 0,
    metric: str = "euclidean",
) -> np.ndarray:
    """Spectral clustering of a symmetrised nearest-neighbour graph.

    With ``n_neighbors`` it is the paper's graph, whose edges are all alike. Without, a row has up
    to 30 neighbours, and the r-th nearest weighs 1/√r. That needs no tuning: the near ones decide,
    and the far ones keep a small clump from taking a cluster of its own. Several values of
    ``n_neighbors`` give the clusters that cut that weighted graph least, which needs no labels.
    """
    if isinstance(n_neighbors, Integral):
        graph = kneighbors_graph(features, n_neighbors, metric=metric, include_self=True)
        return _cut(graph, n_clusters, random_state)
    graph = _rank_weighted_graph(features, n_clusters, metric)
    if n_neighbors is None:
        return _cut(graph, n_clusters, random_state)
    candidates = (
        spectral_clusters(features, n_clusters, degree, random_state, metric)
        for degree in np.ravel(n_neighbors)
    )
    return min(candidates, key=lambda clusters: _normalised_cut(graph + graph.T, clusters))


def matched_accuracy(labels: ArrayLike, clusters: ArrayLike) -> float:
    """Accuracy under the best one-to-one match of clusters to labels. Purity would be higher."""
    table = metrics.cluster.contingency_matrix(labels, clusters)
    return float(table[linear_sum_assignment(table, maximize=True)].sum() / table.sum())


def clustering_scores(labels: ArrayLike, clusters: ArrayLike) -> ClusteringScores:
    return ClusteringScores(
        matched_accuracy(labels, clusters),
        float(metrics.normalized_mutual_info_score(labels, clusters)),
        float(metrics.adjusted_rand_score(labels, clusters)),
    )


def smse(truth: ArrayLike, prediction: ArrayLike) -> float:
    """Standardised mean squared error: the mean squared error over the mean column variance.

    Predicting each column's mean gives 1. Cells that are NaN in ``truth`` are left out.
    """
    truth, prediction = np.asarray(truth, float), np.asarray(prediction, float)
    spread = truth - np.nanmean(truth, axis=0)
    return float(np.nanmean((truth - prediction) ** 2) / np.nanmean(spread**2))


def cross_view_errors(fit: Any, views: Any, covariates: Any = None) -> pd.DataFrame:
    """Each row's error when each view is predicted from the others, as rows by views.

    It is the mean squared error of the observed cells, in units of the columns' variances over
    these rows, so about 1 means no better than the mean. A categorical view gives the share of
    wrong labels. A row that lacks a view has NaN there.
    """
    views = Views(views)
    if len(views.names) < 2:
        raise ValueError("Cross-view prediction needs at least two views.")
    data, errors = fit.schema_.read(views, covariates), {}
    for name in data.names:
        view = fit.schema_.view(name)
        predicted = fit.predict(views.drop(name), name, covariates=covariates)
        truth = view.restore(np.nan_to_num(cells := data.matrix(name)))
        truth, predicted = (
            np.asarray(x).reshape(len(cells), -1)[:, view.modelled] for x in (truth, predicted)
        )
        seen = ~np.isnan(cells)
        if isinstance(view.likelihood, Categorical):
            wrong = truth != predicted
        else:
            wrong = (truth - predicted) ** 2 / _variances(truth, seen, pooled=len(view.shape) > 1)
        errors[name] = pd.DataFrame(wrong, dtype=float).where(seen).mean(axis=1).to_numpy()
    return pd.DataFrame(errors, index=data.index)


def cross_view_score(fit: Any, views: Any, y: None = None) -> float:
    """Minus the mean of `cross_view_errors` over views: a scorer for `GridSearchCV`."""
    return -float(cross_view_errors(fit, views).mean().mean())


def _cut(graph: csr_matrix, n_clusters: int, random_state: int) -> np.ndarray:
    n_components, components = connected_components(graph, directed=False)
    if n_components == n_clusters:
        return components
    clustering = SpectralClustering(n_clusters, affinity="precomputed", random_state=random_state)
    with warnings.catch_warnings():
        # Well separated clusters are the aim, and they leave the graph in pieces.
        warnings.filterwarnings("ignore", "Graph is not fully connected")
        return clustering.fit_predict((graph + graph.T) / 2)


def _normalised_cut(graph: csr_matrix, clusters: np.ndarray) -> float:
    """The share of each cluster's edge weight that leaves it, summed over the clusters."""
    edges = graph.tocoo()
    source, leaves = clusters[edges.row], clusters[edges.row] != clusters[edges.col]
    return float(
        np.nansum(np.bincount(source, edges.data * leaves) / np.bincount(source, edges.data))
    )


def _rank_weighted_graph(features: ArrayLike, n_clusters: int, metric: str) -> csr_matrix:
    search = NearestNeighbors(metric=metric).fit(features)
    n_rows = search.n_samples_fit_
    ranks = np.arange(1, np.clip(n_rows // (2 * n_clusters), 1, MAX_NEIGHBOURS) + 1)
    graph = search.kneighbors_graph(n_neighbors=len(ranks))
    graph.data = np.tile(ranks**-0.5, n_rows)  # each row's neighbours come nearest first
    return graph


def _variances(values: np.ndarray, seen: np.ndarray, pooled: bool) -> np.ndarray:
    """Each column's variance. Pixels, and columns that do not vary here, get the view's mean."""
    variances = pd.DataFrame(values).where(seen).var(ddof=0).fillna(0).to_numpy()
    typical = variances.mean() or 1.0
    return np.where(pooled | (variances <= 1e-12 * np.abs(values).max(0) ** 2), typical, variances)
