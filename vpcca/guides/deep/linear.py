"""Lemma 1 with matrices: the exact posterior of a linear model, given whichever cells are seen."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from vpcca.guides.cca import lemma_1_precision
from vpcca.model.batch import rows_per_chunk


class Gaussian(NamedTuple):
    """u = mean + w @ spread for a standard Normal w, and so w = (u − mean) @ whiten.

    The matrices are (latents, latents) if all rows have the same cells, and else one for each row.
    """

    mean: Tensor
    whiten: Tensor
    spread: Tensor

    @property
    def log_volume(self) -> Tensor:
        return self.spread.diagonal(dim1=-2, dim2=-1).log().sum(-1)


def linear_posterior(cells: Tensor, seen: Tensor, loadings: Tensor, noise: Tensor) -> Gaussian:
    """Of u ~ N(0, I), where ``cells`` (rows, P) ~ N(loadings u, noise²) and ``seen`` is 0 or 1."""
    patterns, which = _patterns(seen)
    loadings, precision = loadings.double(), noise.double() ** -2
    parts = (patterns * precision).split(rows_per_chunk(loadings.numel() + 1))
    whiten = torch.linalg.cholesky(torch.cat([lemma_1_precision(loadings, p) for p in parts]))
    identity = torch.eye(loadings.shape[1]).to(whiten)
    spread = torch.linalg.solve_triangular(whiten, identity, upper=False)[which]
    mean = times(times((cells * seen * precision) @ loadings, spread.mT), spread)
    return Gaussian(mean.to(cells), whiten.to(cells)[which], spread.to(cells))


def times(vectors: Tensor, matrix: Tensor) -> Tensor:
    """Each row's vectors (..., rows, n) times one matrix, or times its own of (rows, n, n)."""
    if matrix.dim() == 2:
        return vectors @ matrix
    return torch.einsum("...ri,rij->...rj", vectors, matrix)


def _patterns(seen: Tensor) -> tuple[Tensor, Tensor | int]:
    """The distinct rows of ``seen``, and which of them each row is."""
    if (seen == seen[0]).all():
        return seen[:1], 0
    # One number for each row is far quicker to sort than the rows are.
    hashes = seen.double() @ torch.arange(seen.shape[1], device=seen.device).double().square().cos()
    distinct, which = hashes.unique(return_inverse=True)
    return seen.new_empty(len(distinct), seen.shape[1]).index_copy_(0, which, seen), which
