"""The papers' measures of a representation and of a prediction, built on scikit-learn."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.optimize import linear_sum_assignment
from scipy.sparse import csr_matrix
from scipy.sparse.csgraph import connected_components
from sklearn import metrics
from sklearn.cluster import SpectralClustering
from sklearn.neighbors import NearestNeighbors
from sklearn.svm import SVC

from vpcca.data import Dataset, Views
from vpcca.data.stored import spans
from vpcca.data.summary import summarise
from vpcca.model.batch import rows_per_chunk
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

    The cost C is the best of ``costs`` on ``validation``, or the last without it. Features whose
    mean variance is over 1 are first shrunk to that, all by one factor: a larger scale acts as a
    larger cost, at which the solver may take hours.
    """
    shrink = np.sqrt(max(np.asarray(train[0]).var(0, dtype=float).mean(), 1))

    def shrunk(part: Labelled) -> Labelled:
        return np.asarray(part[0]) / shrink, part[1]

    tried = costs[-1:] if validation is None else costs
    fits = [SVC(kernel="linear", C=cost).fit(*shrunk(train)) for cost in tried]
    if validation is not None:
        fits.sort(key=lambda svm: -svm.score(*shrunk(validation)))
    return 1 - float(fits[0].score(*shrunk(test)))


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
    degrees = [] if n_neighbors is None else np.ravel(n_neighbors).tolist()
    search = NearestNeighbors(metric=metric).fit(features)
    n_ranks = int(np.clip(search.n_samples_fit_ // (2 * n_clusters), 1, MAX_NEIGHBOURS))
    # The paper's degree counts the row itself.
    nearest = search.kneighbors(None, max([n_ranks + 1, *degrees]) - 1, return_distance=False)
    ranked = _graph(nearest, np.arange(1, n_ranks + 1) ** -0.5)
    graphs = [_graph(nearest, np.ones(degree - 1)) for degree in degrees] or [ranked]
    candidates = (_cut(graph, n_clusters, random_state) for graph in graphs)
    return min(candidates, key=lambda clusters: _normalised_cut(ranked + ranked.T, clusters))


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
    data = fit.schema_.read(views, covariates)
    return pd.DataFrame({name: _view_errors(fit, data, name) for name in data.names}, data.index)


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


def _graph(nearest: np.ndarray, weights: np.ndarray) -> csr_matrix:
    """Each row joined to its r-th nearest by the r-th weight."""
    n_rows, degree = len(nearest), len(weights)
    edges = np.tile(weights, n_rows), nearest[:, :degree].ravel(), degree * np.arange(n_rows + 1)
    return csr_matrix(edges, (n_rows, n_rows))


def _view_errors(fit: Any, data: Dataset, name: str) -> np.ndarray:
    """One column of `cross_view_errors`, from a few rows at a time."""
    view, errors = fit.schema_.view(name), []
    variances = _variances(data, name)
    for span in spans(len(data), rows_per_chunk(len(view.modelled))):
        cells = data.matrix(name, span)
        truth, predicted = (
            np.asarray(x).reshape(len(cells), -1)[:, view.modelled]
            for x in (view.restore(cells), fit.predict(data.subset(span).without(name), name))
        )
        if isinstance(view.likelihood, Categorical):
            wrong = truth != predicted
        else:
            wrong = (truth - predicted) ** 2 / variances
        errors.append(np.ma.array(wrong, float, mask=np.isnan(cells)).mean(1).filled(np.nan))
    return np.concatenate(errors)


def _variances(data: Dataset, name: str) -> np.ndarray:
    """Each column's variance. Pixels, and columns that do not vary here, get the view's mean."""
    view = data.schema.view(name)
    summary = summarise(data.blocks(name), len(view.scale))
    variances = summary.variance * view.scale**2
    return np.where(summary.varies & (len(view.shape) < 2), variances, variances.mean() or 1.0)
