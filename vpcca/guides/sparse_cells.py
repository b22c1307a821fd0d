"""What a row's cells say about its factors: their log-likelihood, and its curvature."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from vpcca.guides.sparse_curvature import curvature, log_kernel
from vpcca.model.batch import Batch, Observed, rows_per_chunk
from vpcca.model.likelihoods import Likelihood, Normal
from vpcca.model.sparse import Parameters


class Summary(NamedTuple):
    """A view's likelihood, and the means and variances of its parameters."""

    likelihood: Likelihood
    mean: Parameters
    variance: Parameters

    @property
    def is_gaussian(self) -> bool:
        return type(self.likelihood) is Normal

    def with_noise(self, noise: Tensor) -> Summary:
        return self._replace(mean=self.mean._replace(noise=noise))


class Message(NamedTuple):
    """E log p(x | z) = hᵀ z − ½ zᵀ Λ z + constant."""

    precision: Tensor  # Λ, (rows, K, K), or (K, K) if all rows share it
    linear: Tensor  # h, (rows, K)


@dataclass(frozen=True)
class Evidence:
    """The Gaussian views as one message, and the others as they are, to the power 1 / temper."""

    message: Message
    others: Batch
    views: Mapping[str, Summary]
    temper: float

    @classmethod
    def of(cls, batch: Batch, views: Mapping[str, Summary], temper: float = 1.0) -> Evidence:
        like = next(iter(views.values())).mean.loadings
        covariates, size, others = batch.covariates.to(like), like.shape[-1], {}
        precision, linear = like.new_zeros(size, size), like.new_zeros(len(batch), size)
        for name, observed in batch.views.items():
            observed = observed._replace(values=observed.values.to(like))
            if views[name].is_gaussian:
                own = gaussian_message(views[name], observed, covariates)
                precision, linear = precision + own.precision / temper, linear + own.linear / temper
            else:
                others[name] = observed
        return cls(Message(precision, linear), Batch(others, covariates), views, temper)

    def __getitem__(self, rows: slice | Tensor) -> Evidence:
        precision, linear = self.message
        message = Message(precision if precision.dim() == 2 else precision[rows], linear[rows])
        return replace(self, message=message, others=self.others[rows])

    def log_likelihood(self, factors: Tensor) -> Tensor:
        """Of factors (..., rows, K), up to a constant for each row."""
        precision, linear = self.message
        pull = torch.einsum("...k,...kl->...l", factors, precision)
        total = (factors * (linear - pull / 2)).sum(-1)
        for name, observed in self.others.views.items():
            likelihood, mean, _ = self.views[name]
            predictor = mean.predictor(factors, self.others.covariates)
            total = total + log_kernel(likelihood, predictor, mean.noise, observed) / self.temper
        return total

    def curvature(self, factors: Tensor) -> tuple[Tensor, Tensor]:
        """All of it, (rows, K, K), and the diagonal that uncertain loadings add, (rows, K)."""
        total = self.message.precision.expand(len(factors), -1, -1)
        ridge = torch.zeros_like(factors)
        for name, observed in self.others.views.items():
            view = self.views[name]
            predictor = view.mean.predictor(factors, self.others.covariates)
            weights = curvature(view.likelihood, predictor, view.mean.noise, observed) / self.temper
            total, ridge = total + _gram(view, weights), ridge + weights @ view.variance.loadings
        return total, ridge


def gaussian_message(view: Summary, observed: Observed, covariates: Tensor) -> Message:
    loadings, _, noise = view.mean
    weights, present = (noise**-2).expand(len(loadings)), observed.present
    if observed.mask is not None and (observed.mask != present[:, None]).any():
        return weighted_message(view, observed, covariates, observed.mask * weights)
    linear = observed.masked(_residual(view, observed, covariates)) @ (loadings * weights[:, None])
    whole = (loadings.T * weights) @ loadings + torch.diag(weights @ view.variance.loadings)
    return Message(whole if present.all() else present[:, None, None] * whole, linear)


def weighted_message(
    view: Summary, observed: Observed, covariates: Tensor, weights: Tensor
) -> Message:
    """`gaussian_message` with a noise precision for each cell, which is 0 at a hole."""
    linear = (weights * _residual(view, observed, covariates)) @ view.mean.loadings
    return Message(_gram(view, weights), linear)


def outer_products(loadings: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Runs of features, and their c_j c_jᵀ as (features, K²), few enough to hold at once."""
    size = rows_per_chunk(loadings.shape[-1] ** 2)
    for start in range(0, len(loadings), size):
        some = loadings[start : start + size]
        yield slice(start, start + size), (some[:, :, None] * some[:, None]).flatten(1)


def _residual(view: Summary, observed: Observed, covariates: Tensor) -> Tensor:
    residual = observed.values - view.mean.offsets[:, 0]
    return residual - covariates @ view.mean.offsets[:, 1:].T if covariates.shape[-1] else residual


def _gram(view: Summary, weights: Tensor) -> Tensor:
    """Σ_j weights_nj E[c_j c_jᵀ], (rows, K, K)."""
    gram = torch.diag_embed(weights @ view.variance.loadings)
    for features, outer in outer_products(view.mean.loadings):
        gram = gram + (weights[:, features] @ outer).view_as(gram)
    return gram
