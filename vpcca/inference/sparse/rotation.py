"""The change of factor basis that most raises the bound.

Replacing C by C R and each z by R⁻¹ z leaves the likelihood as it is, so coordinate ascent moves
along R very slowly, although it is R that tells shared factors from private ones. The prior and
entropy terms depend on R only through a few D × D moments, and are optimised here directly.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

DAMPING = 0.003  # factors that the same views use can turn almost freely
MAX_ENTRY = 0.5  # of one step


class Moments(NamedTuple):
    """All that the priors see of factors and loadings. Factors come before known columns."""

    factors: np.ndarray  # (D, D) Σ_n E[u_n u_nᵀ]
    loadings: np.ndarray  # (views, D, D) Σ_j E[c_j c_jᵀ]

    def rotated(self, rotation: np.ndarray) -> Moments:
        inverse = np.linalg.inv(rotation)
        return Moments(inverse @ self.factors @ inverse.T, rotation.T @ self.loadings @ rotation)

    @property
    def column_squares(self) -> np.ndarray:
        """Σ_j E[c_jk²], (views, D)."""
        return self.loadings.diagonal(axis1=1, axis2=2)


class Relevance(NamedTuple):
    """The priors on the columns: ARD for factors, and a fixed variance for known columns."""

    allowed: np.ndarray  # (views, K) which factors each view may use
    widths: np.ndarray  # (views,)
    shape: float
    rate: float
    known_variance: float

    def posterior(self, moments: Moments) -> tuple[np.ndarray, np.ndarray]:
        """The shape (views, 1) and rate (views, K) of the best Gamma for each precision."""
        squares = moments.column_squares[:, : self.allowed.shape[1]]
        return self.shape + self.widths[:, None] / 2, self.rate + squares / 2

    def variances(self, moments: Moments) -> np.ndarray:
        """1 / E[precision], (views, D), and 0 for a column that a view may not use."""
        shape, rate = self.posterior(moments)
        variances = np.full(moments.loadings.shape[:2], self.known_variance)
        variances[:, : self.allowed.shape[1]] = self.allowed * rate / shape
        return variances

    def penalty(self, moments: Moments) -> float:
        """−E log p(z) − E log p(C), with the precisions at their best, up to a constant."""
        n_factors = self.allowed.shape[1]
        shape, rate = self.posterior(moments)
        factors = moments.factors.diagonal()[:n_factors].sum()
        known = moments.column_squares[:, n_factors:].sum() / self.known_variance
        return (factors + known) / 2 + np.vdot(self.allowed * shape, np.log(rate))


def best_rotation(
    moments: Moments, relevance: Relevance, n_rows: int, n_steps: int, tolerance: float
) -> tuple[np.ndarray, Moments]:
    """R, (D, D), and the moments after it, by Newton steps that each raise the bound."""
    n_factors, width = relevance.allowed.shape[1], len(moments.factors)
    uses = np.ones((len(relevance.widths), width), bool)
    uses[:, :n_factors] = relevance.allowed
    # Column l may be mixed into column k unless l is known, or a view may use l but not k.
    mixable = ~(uses.T @ ~uses)
    mixable[n_factors:] = False
    # R is block triangular, and log |det| of each block counts once a feature, less once a row.
    volume = relevance.widths @ uses - n_rows
    together = mixable & mixable.T
    blocks = [(np.ix_(*[together[k]] * 2), volume[k]) for k in set(together[:n_factors].argmax(1))]

    rotation, penalty = np.eye(width), relevance.penalty(moments)
    for _ in range(n_steps):
        direction = _newton_direction(moments, relevance, volume, mixable)
        for length in 1.0, 0.3, 0.1:
            step = np.eye(width) + length * direction + length**2 / 2 * direction @ direction
            after = moments.rotated(step)
            entropy = sum(count * np.linalg.slogdet(step[block])[1] for block, count in blocks)
            new_penalty = relevance.penalty(after)
            gain = penalty - new_penalty + entropy
            if gain > 0:
                rotation, moments, penalty = rotation @ step, after, new_penalty
                break
        if gain < tolerance:
            break
    return rotation, moments


def _newton_direction(
    moments: Moments, relevance: Relevance, volume: np.ndarray, mixable: np.ndarray
) -> np.ndarray:
    """E in R = exp(E). With near-diagonal moments the Hessian couples E_lk with E_kl alone."""
    variances = relevance.variances(moments)
    precision = np.divide(1, variances, out=np.zeros_like(variances), where=variances > 0)
    gradient = np.einsum("vlk,vk->lk", moments.loadings, precision) - moments.factors
    gradient -= np.diag(volume)
    gradient *= mixable
    scatter = np.maximum(moments.factors.diagonal(), 1)
    own = scatter + moments.column_squares.T @ precision
    coupling = (own.diagonal() + own.diagonal()[:, None]) / 2 * (mixable & mixable.T)
    coupling = np.minimum(coupling, np.sqrt(own * own.T)) * (1 - DAMPING)
    direction = (coupling * gradient.T - own.T * gradient) / (own * own.T - coupling**2)
    np.fill_diagonal(
        direction, -gradient.diagonal() / (2 * scatter + 4 * relevance.rate * precision.sum(0))
    )
    return np.clip(direction, -MAX_ENTRY, MAX_ENTRY)
