"""The algebra of the CCA-structured guide, after Karami and Schuurmans.

Every matrix is diagonal, so all of it is elementwise. Arguments that belong to a view are shaped
(..., views, coordinates), and the others (..., coordinates). A loading of 0 drops its view.
"""

from __future__ import annotations

from torch import Tensor


def theorem_1(scale: Tensor, correlation: Tensor) -> tuple[Tensor, Tensor]:
    """W_m = σ_m √p and the root of Ψ_m = σ_m² (1 − p): eq. 3, and eq. 12 for more views.

    They give z_m = W_m φ + ε_m the variance σ_m², and any two views the correlation p.
    """
    p = correlation.unsqueeze(-2)
    return scale * p.sqrt(), scale * (1 - p).sqrt()


def lemma_1(
    mean: Tensor,
    loading: Tensor,
    precision: Tensor,
    prior_mean: Tensor | float = 0.0,
    prior_precision: Tensor | float = 1.0,
) -> tuple[Tensor, Tensor]:
    """The μ0 that minimises eq. 7, and s, the inverse of the matrix in front of it.

    μ0 = (λ0 + Σ λ_m W_m²)⁻¹ Σ λ_m W_m μ_m is eq. 8, and eq. 9 when only the primary view has a
    loading. The paper's prior mean is 0.
    """
    s = 1 / (prior_precision + (precision * loading**2).sum(-2))
    return s * (prior_precision * prior_mean + (precision * loading * mean).sum(-2)), s


def lemma_1_without_each(mean: Tensor, loading: Tensor, precision: Tensor) -> tuple[Tensor, Tensor]:
    """For each view, `lemma_1` of all the others, under a standard prior."""
    weight, pull = precision * loading**2, precision * loading * mean
    s = 1 / (1 + (weight.sum(-2, keepdim=True) - weight))
    return s * (pull.sum(-2, keepdim=True) - pull), s


def variance_of_sum(weight: Tensor, scale: Tensor, correlation: Tensor) -> Tensor:
    """Var(Σ weight_m z_m), when z_m has the scale σ_m and any two views the correlation p."""
    terms = weight * scale
    return correlation * terms.sum(-2) ** 2 + (1 - correlation) * (terms**2).sum(-2)
