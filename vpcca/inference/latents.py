"""Draws of the deep model's latents from its guide, and the evidence estimated with them."""

from __future__ import annotations

import math

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Distribution

from vpcca.guides.deep import DeepGuide, Encoding
from vpcca.guides.shared import NormalMixture
from vpcca.inference.draws import stratified_normal, stratified_uniform
from vpcca.model.batch import Batch
from vpcca.model.priors import coordinatewise

WIDENING = 2.0
WIDE_SHARE, PRIOR_SHARE = 1 / 4, 1 / 16

Latents = dict[str, Tensor]  # site: (draws, rows, coordinates)


def posterior_draws(
    guide: DeepGuide, encoding: Encoding, n_draws: int, common: bool, widening: float = 1.0
) -> Latents:
    """φ and every ε_m. An absent view's ε_m keeps its prior.

    With ``common``, all rows share their random numbers.
    """
    q_phi = guide.shared(encoding)
    phi = _draw(_widened(q_phi, widening), n_draws, len(encoding.mean), common)
    loc, scale = guide.residuals(encoding, q_phi, phi)
    latents = {"phi": phi}
    for m, view in enumerate(guide.model.views):
        q_eps = dist.Normal(loc[..., m, :], widening * scale[..., m, :]).to_event(1)
        either = (
            _draw(d, n_draws, phi.shape[1], common) for d in (q_eps, guide.prior(f"eps_{view}"))
        )
        latents[f"eps_{view}"] = torch.where(encoding.present[:, m] > 0, *either)
    return latents


def log_weights(guide: DeepGuide, batch: Batch, n_draws: int) -> Tensor:
    """log p(x, φ, ε) − log q(φ, ε), (draws, rows). The mean of the weights estimates p(x).

    The bare guide's weights can have infinite variance. So q mixes it with a wider copy and with
    the prior, which bounds every weight by a multiple of the likelihood.
    """
    model, encoding = guide.model, guide.encode(batch)
    n_wide, n_prior = math.ceil(WIDE_SHARE * n_draws), math.ceil(PRIOR_SHARE * n_draws)
    n_plain = max(n_draws - n_wide - n_prior, 1)
    counts = torch.tensor([n_plain, n_wide, n_prior], device=guide.device)
    priors = {site: guide.prior(site) for site in model.priors.names}
    parts = [
        posterior_draws(guide, encoding, n_plain, common=True),
        posterior_draws(guide, encoding, n_wide, common=True, widening=WIDENING),
        {site: _draw(prior, n_prior, len(batch), common=True) for site, prior in priors.items()},
    ]
    latents = {site: torch.cat([part[site] for part in parts]) for site in priors}

    phi, q_phi = latents["phi"], guide.shared(encoding)
    loc, scale = guide.residuals(encoding, q_phi, phi)
    # The log densities of the mixture's three parts, of which the last is the prior.
    log_q = torch.stack(
        [d.log_prob(phi) for d in (q_phi, _widened(q_phi, WIDENING), priors["phi"])]
    )
    log_likelihood = torch.zeros_like(log_q[0])
    for view, observed in batch.views.items():
        m, eps = model.views.index(view), latents[f"eps_{view}"]
        q_eps = dist.Normal(loc[..., m, :], scale[..., m, :]).to_event(1)
        choices = q_eps, _widened(q_eps, WIDENING), priors[f"eps_{view}"]
        log_q += torch.stack([d.log_prob(eps) for d in choices]) * observed.present
        decoded = model.decoders[view](model.mix(view, phi, eps), batch.covariates)
        cells = model.layouts[view].likelihood.log_prob(*decoded, observed)
        log_likelihood += cells * observed.present
    log_mixture = (log_q + (counts / counts.sum()).log()[:, None, None]).logsumexp(0)
    return log_likelihood + log_q[-1] - log_mixture


def log_evidence(guide: DeepGuide, batch: Batch, n_draws: int) -> Tensor:
    """log p(observed cells) of each row, by importance sampling. An empty row gives exactly 0."""
    weights = log_weights(guide, batch, n_draws)
    estimate = weights.logsumexp(0) - math.log(len(weights))
    seen = [observed.present for observed in batch.views.values()]
    return estimate * torch.stack(seen).any(0)


def _widened(posterior: Distribution, factor: float) -> Distribution:
    if isinstance(posterior, NormalMixture):
        return NormalMixture(posterior.logits, posterior.loc, factor * posterior.scale)
    return dist.Normal(posterior.mean, factor * posterior.stddev).to_event(1)


def _draw(source: Distribution, n_draws: int, n_rows: int, common: bool) -> Tensor:
    """(draws, rows, coordinates) from a Normal, a `NormalMixture`, or a prior with no row axis."""
    shape = (n_draws, n_rows, *source.event_shape)
    cells = coordinatewise(source)
    if isinstance(cells, dist.Normal | NormalMixture):
        device = cells.loc.device
        if common:
            uniform = stratified_uniform(n_draws, 1, device)
            normal = stratified_normal(n_draws, shape[-1], device).expand(shape)
        else:
            normal = torch.randn(shape, device=device)
            uniform = torch.rand_like(normal[..., :1])
        if isinstance(cells, NormalMixture):
            return cells.from_noise(uniform, normal)
        return cells.loc + cells.scale * normal
    return source.sample((n_draws, 1 if common else n_rows)).expand(shape)
