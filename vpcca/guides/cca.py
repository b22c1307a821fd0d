"""The algebra of the CCA-structured guide, after Karami and Schuurmans.

Where matrices are diagonal it is elementwise: arguments that belong to a view are shaped
(..., views, coordinates), and the others (..., coordinates). A loading of 0 drops its view.
"""

from __future__ import annotations

import torch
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


def variance_of_sum(weight: Tensor, scale: Tensor, correlation: Tensor) -> Tensor:
    """Var(Σ weight_m z_m), when z_m has the scale σ_m and any two views the correlation p."""
    terms = weight * scale
    return correlation * terms.sum(-2) ** 2 + (1 - correlation) * (terms**2).sum(-2)


def lemma_1_precision(loadings: Tensor, precision: Tensor) -> Tensor:
    """I + Wᵀ Λ W, the matrix in front of eq. 8, for W (cells, latents) and Λ (..., cells)."""
    identity = torch.eye(loadings.shape[1]).to(loadings)
    return identity + (loadings.T * precision.unsqueeze(-2)) @ loadings


def theorem_1_axes(means: Tensor) -> Tensor:
    """The canonical axes of φ as columns, from each view's E[φ | x_m], (rows, views, coordinates).

    They are the eigenvectors of the covariance between views, in falling order.
    """
    centred = means - means.mean(0)
    pooled, each = centred.sum(1), centred.flatten(0, 1)
    between = pooled.T @ pooled - (each.T @ each if means.shape[1] > 1 else 0)
    axes = torch.linalg.eigh(between).eigenvectors.flip(1)
    return axes * axes.gather(0, axes.abs().argmax(0, keepdim=True)).sign()
