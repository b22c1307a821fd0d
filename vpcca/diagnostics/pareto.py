"""The Pareto shape k of importance weights (Vehtari, Simpson, Gelman, Yao and Gabry, 2024)."""

from __future__ import annotations

import math

import numpy as np
from scipy.special import softmax

PRIOR_K, PRIOR_DRAWS = 0.5, 10  # the paper's weak prior, which steadies short tails


def pareto_k(log_weights: np.ndarray) -> np.ndarray:
    """k of each column of (draws, rows). Above 0.7, the mean of the weights is unreliable.

    A column whose largest weights are all equal has no tail, and gives −inf.
    """
    n_draws = len(log_weights)
    n_tail = math.ceil(min(n_draws / 5, 3 * math.sqrt(n_draws)))
    largest = np.sort(log_weights.T.astype(float))[:, -n_tail - 1 :]
    weights = np.exp(np.maximum(largest - largest[:, -1:], -300))
    excess = weights[:, 1:] - weights[:, :1]
    k = np.full(len(excess), -np.inf)
    has_tail = excess[:, -1] != 0
    shape = _generalised_pareto_shape(np.maximum(excess[has_tail], 1e-130))
    k[has_tail] = (n_tail * shape + PRIOR_DRAWS * PRIOR_K) / (n_tail + PRIOR_DRAWS)
    return k


def _generalised_pareto_shape(excess: np.ndarray) -> np.ndarray:
    """Zhang and Stephens' (2009) estimate from ascending (rows, n): θ = −k / σ, on a grid."""
    n = excess.shape[1]
    n_grid = 30 + math.isqrt(n)
    quartile = excess[:, [int(n / 4 + 0.5) - 1]]
    steps = 1 - np.sqrt(n_grid / (np.arange(n_grid) + 0.5))
    theta = 1 / excess[:, -1:] + steps / (3 * quartile)
    k = np.log1p(-theta[..., None] * excess[:, None]).mean(-1)
    profile = n * (np.log(-theta / k) - k - 1)
    best = (softmax(profile, axis=1) * theta).sum(1, keepdims=True)
    return np.log1p(-best * excess).mean(1)
