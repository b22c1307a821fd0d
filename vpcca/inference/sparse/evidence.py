"""The probability of a row's observed cells, with its factors integrated out."""

from __future__ import annotations

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from vpcca.guides.noise import stratified_normal
from vpcca.guides.sparse import SparseGuide
from vpcca.guides.sparse_cells import Evidence, Summary
from vpcca.guides.sparse_rows import FactorPrior, posterior_from, row_posterior
from vpcca.model.batch import Batch, rows_per_chunk
from vpcca.model.sparse import Parameters

TEMPORARIES = 8  # about so many arrays of draws are alive at once

WIDENING = 1.5
WIDE_SHARE, PRIOR_SHARE = 1 / 4, 1 / 16


def log_weights(guide: SparseGuide, batch: Batch, n_draws: int) -> Tensor:
    """Log importance weights (draws, rows), whose mean is p(observed cells). One draw is exact.

    Averaging the likelihood over draws of thousands of loadings is hopeless. So the loadings are
    held at their mean, and their variance is added to the noise: for a Gaussian model, that is the
    Gaussian with the predictive distribution's own mean and covariance.
    """
    prior = guide.factor_prior()
    squares = prior.constrain(prior.center) ** 2 + prior.spread**2
    views = {}
    for name, view in guide.summaries(torch.float64).items():
        _, mean, variance = view
        noise = mean.noise**2 + variance.noise
        if view.likelihood.continuous:
            noise = noise + variance.loadings @ squares.double() + variance.offsets.sum(-1)
        certain = view._replace(variance=Parameters(*map(torch.zeros_like, variance)))
        views[name] = certain.with_noise(noise.sqrt())
    if prior.is_gaussian and all(views[name].is_gaussian for name in batch.views):
        return gaussian_evidence(batch, views, prior)[None] * batch.has_cells
    return _sampled_weights(batch, views, prior, n_draws) * batch.has_cells


def gaussian_evidence(batch: Batch, views: Mapping[str, Summary], prior: FactorPrior) -> Tensor:
    """p(x) = p(x | z) p(z) / p(z | x), at the mean of p(z | x)."""
    rows = row_posterior(batch, views, prior)
    return _log_likelihood(batch, views, rows.mean) + prior.log_prob(rows.mean) - rows.log_peak


def _sampled_weights(
    batch: Batch, views: Mapping[str, Summary], prior: FactorPrior, n_draws: int
) -> Tensor:
    """From q(z | x), mixed with a wider copy and with the prior.

    The prior's share bounds every weight by a multiple of the likelihood.
    """
    evidence = Evidence.of(batch, views)
    posterior = posterior_from(evidence, prior)
    center = prior.constrain(posterior.mean)
    constant = _log_likelihood(batch, views, center) - evidence.log_likelihood(center)

    n_wide, n_prior = math.ceil(WIDE_SHARE * n_draws), math.ceil(PRIOR_SHARE * n_draws)
    counts = [max(n_draws - n_wide - n_prior, 1), n_wide, n_prior]
    width, device = len(prior.center), center.device
    normal = [stratified_normal(count, width, device).double() for count in counts[:2]]
    from_prior = prior.constrain.inv(prior.distribution.sample((n_prior, 1))).double()
    shares = (torch.tensor(counts, device=device) / sum(counts)).log()[:, None, None]

    def weigh(some: slice) -> Tensor:
        rows = posterior.some(some)
        near = rows.free(torch.cat([normal[0], WIDENING * normal[1]]))
        free = torch.cat([near, from_prior.expand(-1, len(rows.mean), -1)])
        moves = (free - rows.mean).permute(1, 2, 0)
        distance = torch.linalg.solve_triangular(rows.root, moves, upper=False).square().sum(1).T
        log_prior = prior.log_prob(free)
        plain = rows.log_peak - distance / 2
        wide = rows.log_peak - distance / (2 * WIDENING**2) - width * math.log(WIDENING)
        log_q = (torch.stack([plain, wide, log_prior]) + shares).logsumexp(0)
        return evidence[some].log_likelihood(prior.constrain(free)) + log_prior - log_q

    n_cells = sum(observed.values.shape[1] for observed in evidence.others.views.values())
    size = rows_per_chunk(TEMPORARIES * n_draws * (width + n_cells))
    return constant + torch.cat([weigh(slice(n, n + size)) for n in range(0, len(batch), size)], 1)


def _log_likelihood(batch: Batch, views: Mapping[str, Summary], factors: Tensor) -> Tensor:
    total = factors.new_zeros(factors.shape[:-1])
    for name, observed in batch.views.items():
        likelihood, mean, _ = views[name]
        predictor = mean.predictor(factors, batch.covariates.to(factors))
        cells = observed._replace(values=observed.values.to(factors))
        total = total + likelihood.log_prob(predictor, mean.noise, cells)
    return total
