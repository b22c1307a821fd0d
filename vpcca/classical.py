"""Classical probabilistic CCA of two views, in closed form (Bach and Jordan 2005)."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from sklearn.utils import check_array

from vpcca.estimators.checks import check_count

Pair = tuple[np.ndarray, np.ndarray]


class ProbabilisticCCA(NamedTuple):
    """z ~ N(0, I), and view m is N(loadings[m] z + means[m], noise[m]).

    ``correlations`` is (components,) and falls. For a view with P features, ``means`` is (P,),
    ``loadings`` and the canonical ``directions`` are (P, components), and ``noise`` is (P, P).
    """

    correlations: np.ndarray
    directions: Pair
    means: Pair
    loadings: Pair
    noise: Pair

    @property
    def covariance(self) -> np.ndarray:
        """Of the two views side by side."""
        (w1, w2), (psi1, psi2) = self.loadings, self.noise
        return np.block([[w1 @ w1.T + psi1, w1 @ w2.T], [w2 @ w1.T, w2 @ w2.T + psi2]])

    def transform(self, first: Any = None, second: Any = None) -> np.ndarray:
        """E[z | the views given], (rows, components)."""
        scores = [self._scores(m, x) for m, x in enumerate((first, second)) if x is not None]
        if not scores:
            raise ValueError("Give the first view, the second, or both.")
        shrinkage = np.sqrt(self.correlations) / (1 + (len(scores) - 1) * self.correlations)
        return np.sum(scores, axis=0) * shrinkage

    def predict(self, first: Any = None, second: Any = None) -> np.ndarray:
        """The mean of the view that is not given."""
        if (first is None) == (second is None):
            raise ValueError("Give one view, to predict the other.")
        other = int(second is None)
        return self.transform(first, second) @ self.loadings[other].T + self.means[other]

    def _scores(self, view: int, values: Any) -> np.ndarray:
        values, width = check_array(values, dtype=float), len(self.means[view])
        if values.shape[1] != width:
            raise ValueError(f"View {view + 1} has {values.shape[1]} features, not {width}.")
        return (values - self.means[view]) @ self.directions[view]


def probabilistic_cca(first: Any, second: Any, n_components: int | None = None) -> ProbabilisticCCA:
    """The maximum-likelihood fit of two complete views, (rows, features) each, matched by position.

    With the canonical directions U_m, correlations P and sample covariances Σ_m, it is
    W_m = Σ_m U_m P^½ and Ψ_m = Σ_m − W_m W_mᵀ. By default every component is kept.
    """
    x1, x2 = (check_array(x, dtype=float, ensure_min_samples=2) for x in (first, second))
    if len(x1) != len(x2):
        raise ValueError(f"The views have {len(x1)} and {len(x2)} rows.")
    if len(x1) <= x1.shape[1] + x2.shape[1]:
        raise ValueError(
            f"With {len(x1)} rows and {x1.shape[1] + x2.shape[1]} features in all, some canonical "
            "correlations are 1 whatever the data. Use SparsePCCA, or fewer features."
        )
    means = x1.mean(0), x2.mean(0)
    x1, x2 = x1 - means[0], x2 - means[1]
    whiten1, whiten2 = _whitener(x1), _whitener(x2)
    left, correlations, right = np.linalg.svd((x1 @ whiten1).T @ (x2 @ whiten2) / len(x1))
    check_count("n_components", n_components, optional=True)
    count = n_components or len(correlations)
    if not 0 < count <= len(correlations):
        raise ValueError(f"These views have {len(correlations)} components, not {count}.")
    u1, u2 = whiten1 @ left[:, :count], whiten2 @ right[:count].T
    correlations = correlations[:count].clip(max=1)
    sigma1, sigma2 = x1.T @ x1 / len(x1), x2.T @ x2 / len(x2)
    signs = np.where(((sigma1 @ u1) ** 3).sum(0) < 0, -1, 1)
    u1, u2 = u1 * signs, u2 * signs
    w1, w2 = sigma1 @ u1 * np.sqrt(correlations), sigma2 @ u2 * np.sqrt(correlations)
    noise = sigma1 - w1 @ w1.T, sigma2 - w2 @ w2.T
    return ProbabilisticCCA(correlations, (u1, u2), means, (w1, w2), noise)


def _whitener(centred: np.ndarray) -> np.ndarray:
    """A (features, rank) map to uncorrelated columns of unit variance."""
    scale = np.where(np.ptp(centred, axis=0) > 0, centred.std(0), np.inf)
    _, singular, axes = np.linalg.svd(centred / scale, full_matrices=False)
    real = singular > 1e-8 * singular[0]
    return axes[real].T / singular[real] / scale[:, None] * np.sqrt(len(centred))
