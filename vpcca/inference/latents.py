"""Draws of the deep model's latents from its guide, and the evidence estimated with them."""

from __future__ import annotations

import math
from collections.abc import Sequence

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Distribution

from vpcca.guides.deep import DeepGuide, Encoding
from vpcca.guides.shared import NormalMixture
from vpcca.inference.draws import stratified_normal, stratified_uniform
from vpcca.model.batch import Batch
from vpcca.model.deep import Ruler
from vpcca.model.priors import coordinatewise

WIDENING = 1.5
WIDE_SHARE, PRIOR_SHARE = 1 / 4, 1 / 16

Latents = dict[str, Tensor]  # site: (draws, rows, coordinates)


def posterior_draws(
    guide: DeepGuide,
    encoding: Encoding,
    n_draws: int,
    signs: Tensor | None,
    wide: bool = False,
    views: Sequence[str] | None = None,
) -> Latents:
    """φ, and the ε_m of these views or of all. An absent view's ε_m keeps its prior.

    Rows draw independently if ``signs`` is None. Else they share their random numbers, which each
    row multiplies by its own signs, (rows, latents).
    """
    n_rows, rulers = len(encoding.mean), guide.model.rulers
    q_phi = guide.shared(encoding)
    phi = _draw(_widened(q_phi, rulers["phi"]) if wide else q_phi, n_draws, n_rows, signs)
    loc, scale = guide.residuals(encoding, q_phi, phi)
    latents = {"phi": phi}
    for view in views or guide.model.views:
        site, m = f"eps_{view}", guide.model.views.index(view)
        q_eps = dist.Normal(loc[..., m, :], scale[..., m, :]).to_event(1)
        sources = _widened(q_eps, rulers[site]) if wide else q_eps, guide.prior(site)
        present = encoding.present[:, m] > 0
        # Shared numbers are always drawn for both, or they would depend on the other rows.
        if signs is None and (present.all() or not present.any()):
            latents[site] = _draw(sources[0 if present.all() else 1], n_draws, n_rows, signs)
        else:
            own, default = (_draw(source, n_draws, n_rows, signs) for source in sources)
            latents[site] = torch.where(present, own, default)
    return latents


def log_weights(guide: DeepGuide, batch: Batch, n_draws: int) -> Tensor:
    """log p(x, φ, ε) − log q(φ, ε), (draws, rows). The mean of the weights estimates p(x).

    The bare guide's weights can have infinite variance. So q mixes it with a wider copy and with
    the prior, which bounds every weight by a multiple of the likelihood.
    """
    model, encoding, signs = guide.model, guide.encode(batch), _own_signs(guide, batch)
    n_wide, n_prior = math.ceil(WIDE_SHARE * n_draws), math.ceil(PRIOR_SHARE * n_draws)
    n_plain = max(n_draws - n_wide - n_prior, 1)
    counts = torch.tensor([n_plain, n_wide, n_prior], device=guide.device)
    priors = {site: guide.prior(site) for site in model.priors.names}
    parts = [
        posterior_draws(guide, encoding, n_plain, signs),
        posterior_draws(guide, encoding, n_wide, signs, wide=True),
        {site: _draw(prior, n_prior, len(batch), signs) for site, prior in priors.items()},
    ]
    latents = {site: torch.cat([part[site] for part in parts]) for site in priors}

    def log_densities(site: str, q: Distribution) -> Tensor:
        """Under the mixture's three parts, of which the last is the prior."""
        choices = q, _widened(q, model.rulers[site]), priors[site]
        return torch.stack([choice.log_prob(latents[site]) for choice in choices])

    phi, q_phi = latents["phi"], guide.shared(encoding)
    loc, scale = guide.residuals(encoding, q_phi, phi)
    log_q = log_densities("phi", q_phi)
    log_likelihood = torch.zeros_like(log_q[0])
    for view, observed in batch.views.items():
        m, site = model.views.index(view), f"eps_{view}"
        q_eps = dist.Normal(loc[..., m, :], scale[..., m, :]).to_event(1)
        log_q += log_densities(site, q_eps) * observed.present
        predictor, noise = model.decoders[view](
            model.mix(view, phi, latents[site]), batch.covariates
        )
        cells = model.layouts[view].likelihood.log_prob(predictor, noise, observed)
        log_likelihood += cells * observed.present
    log_mixture = (log_q + (counts / counts.sum()).log()[:, None, None]).logsumexp(0)
    return log_likelihood + log_q[-1] - log_mixture


def log_evidence(guide: DeepGuide, batch: Batch, n_draws: int) -> Tensor:
    """log p(observed cells) of each row, by importance sampling. An empty row gives exactly 0."""
    weights = log_weights(guide, batch, n_draws)
    estimate = weights.logsumexp(0) - math.log(len(weights))
    seen = [observed.present for observed in batch.views.values()]
    return estimate * torch.stack(seen).any(0)


def _own_signs(guide: DeepGuide, batch: Batch) -> Tensor:
    """A hash of which of a row's cells are positive, as ±1 for each latent.

    Rows with the very same noise would make the same Monte Carlo error, and it would not average
    out of the score. Noise that depends on the row alone still gives it one score in any batch.
    """
    width = guide.model.n_shared + guide.model.n_private
    parity = batch.covariates.new_zeros(len(batch), width)
    for view, layout in guide.model.layouts.items():
        key = torch.randint(2, (layout.n_features, width), device=guide.device).float()
        if view in batch.views:
            parity += (batch.views[view].values > 0).float() @ key
    return 1 - 2 * (parity % 2)


def _widened(posterior: Distribution, ruler: Ruler) -> Distribution:
    """Wider, but no wider than the prior: widening what the data leaves free only wastes draws."""

    def widen(scale: Tensor) -> Tensor:
        return (WIDENING * scale).minimum(ruler.spread).maximum(scale)

    if isinstance(posterior, NormalMixture):
        return NormalMixture(posterior.logits, posterior.loc, widen(posterior.scale))
    return dist.Normal(posterior.mean, widen(posterior.stddev)).to_event(1)


def _draw(source: Distribution, n_draws: int, n_rows: int, signs: Tensor | None) -> Tensor:
    """(draws, rows, coordinates) from a Normal, a `NormalMixture`, or a prior with no row axis."""
    shape = (n_draws, n_rows, *source.event_shape)
    cells = coordinatewise(source)
    if not isinstance(cells, dist.Normal | NormalMixture):
        return source.sample((n_draws, n_rows if signs is None else 1)).expand(shape)
    if signs is None:
        normal = torch.randn(shape, device=cells.loc.device)
        uniform = torch.rand_like(normal[..., :1])
    else:
        uniform = stratified_uniform(n_draws, 1, signs.device)
        normal = stratified_normal(n_draws, shape[-1], signs.device) * signs[:, : shape[-1]]
    if isinstance(cells, NormalMixture):
        return cells.from_noise(uniform, normal)
    return torch.addcmul(cells.loc, cells.scale, normal)
