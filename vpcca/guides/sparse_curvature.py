"""What a Gauss–Newton step needs of each likelihood: its shape and curvature in the predictor."""

from __future__ import annotations

from functools import singledispatch

import torch
from torch import Tensor

from vpcca.model.batch import Observed
from vpcca.model.likelihoods import (
    MAX_LOG_RATE,
    Categorical,
    Likelihood,
    NegativeBinomial,
    Poisson,
    StudentT,
)


def log_kernel(
    likelihood: Likelihood, predictor: Tensor, noise: Tensor, observed: Observed
) -> Tensor:
    """`Likelihood.log_prob` less terms that the predictor leaves alone, which are the slow ones."""
    if type(likelihood) is NegativeBinomial:
        return likelihood.rows(predictor, noise, observed.mask).log_kernel(observed.values)
    if type(likelihood) is Poisson:
        log_rate = predictor.clamp(-MAX_LOG_RATE, MAX_LOG_RATE)
        cells = observed.values * log_rate - log_rate.exp()
    elif type(likelihood) is StudentT:
        squares = (observed.values - predictor).square() / (likelihood.df * noise**2)
        cells = (1 + squares).log() * (-(likelihood.df + 1) / 2)
    else:
        return likelihood.log_prob(predictor, noise, observed)
    return observed.masked(cells).sum(-1)


@singledispatch
def curvature(
    likelihood: Likelihood, predictor: Tensor, noise: Tensor, observed: Observed
) -> Tensor:
    """−∂² log p / ∂predictor², or a positive stand-in: (rows, outputs), with 0 in the holes."""
    with torch.enable_grad():
        predictor = predictor.detach().requires_grad_()
        total = likelihood.log_prob(predictor, noise, observed).sum()
        (slope,) = torch.autograd.grad(total, predictor, create_graph=True)
        bend = torch.zeros_like(slope)
        if slope.requires_grad:
            (bend,) = torch.autograd.grad(slope.sum(), predictor, materialize_grads=True)
    # Where a likelihood has a kink or a heavy tail, the squared slope estimates its information.
    return torch.where(bend < 0, -bend, slope.detach() ** 2)


@curvature.register
def _(likelihood: Poisson, predictor: Tensor, noise: Tensor, observed: Observed) -> Tensor:
    return observed.masked(likelihood.distribution(predictor, noise).mean)


@curvature.register
def _(likelihood: StudentT, predictor: Tensor, noise: Tensor, observed: Observed) -> Tensor:
    """The weights of reweighted least squares, scaled so that their mean is the information."""
    df = likelihood.df
    weights = (df + 1) / (df * noise**2 + (observed.values - predictor) ** 2)
    return observed.masked(weights * (df + 1) / (df + 3))


@curvature.register
def _(likelihood: Categorical, predictor: Tensor, noise: Tensor, observed: Observed) -> Tensor:
    """Each label's probability: the diagonal that bounds diag(p) − p pᵀ."""
    probabilities = likelihood.distribution(predictor, noise).probs
    sizes = torch.tensor(likelihood.sizes, device=predictor.device)
    exists = torch.arange(probabilities.shape[-1], device=sizes.device) < sizes[:, None]
    if observed.mask is not None:
        probabilities = probabilities * observed.mask[..., None]
    return probabilities[..., exists]


@curvature.register
def _(likelihood: NegativeBinomial, predictor: Tensor, noise: Tensor, observed: Observed) -> Tensor:
    """That of the counts at the size which their total suggests, and then that of the size."""
    variance = noise.expand(predictor.shape[-1]) ** 2
    rate = observed.masked(predictor[..., :-1].softmax(-1))
    total = observed.values.sum(-1, keepdim=True)
    mean = rate * (total + 1) / rate.sum(-1, keepdim=True).clamp(min=1e-30)
    counts = mean * (1 + observed.values * variance[:-1]) / (1 + mean * variance[:-1]) ** 2
    size = observed.present[:, None] / (variance[-1] + 1 / (total + 1))
    return torch.cat([counts, size], -1)
