"""What a deep fit does for its priors: carrying a fit over to new ones, and fitting their parts."""

from __future__ import annotations

import torch
from pyro import poutine
from sklearn import mixture
from torch import Tensor

from vpcca.guides.deep.base import DeepGuide
from vpcca.inference.deep.posterior import DeepPosterior
from vpcca.inference.steps import descend, one_cycle
from vpcca.model.batch import Batch, rows_per_chunk, total_outputs
from vpcca.model.deep.story import Latents
from vpcca.model.mixture import MIN_SCALE, GaussianMixture

DRAWS, STEPS, RATE = 16, 150, 0.15


def carry_over(earlier: DeepGuide, guide: DeepGuide) -> list[str]:
    """Give ``guide`` the earlier weights but for those of changed priors, and name their sites."""
    old, pair = earlier.model.priors, guide.with_model()
    changed = [site for site, prior in guide.model.priors.items() if prior.given != old[site].given]
    parts = "model.priors", "model.rulers", "guide.hyper"
    owners = tuple(f"{part}.{old.names.index(site)}." for site in changed for part in parts)
    state = {n: x for n, x in earlier.with_model().state_dict().items() if not n.startswith(owners)}
    state |= {name: value for name, value in pair.state_dict().items() if name.startswith(owners)}
    try:
        pair.load_state_dict(state)
    except RuntimeError as error:
        raise ValueError(
            "The fit cannot go on, since n_shared, n_private or a network has changed. "
            "Fit a new estimator."
        ) from error
    for site, (mean, variance) in earlier.loading_moments().items():
        if site in changed:
            guide.move_loadings(site, mean.to(guide.device), variance.to(guide.device))
    return changed


def has_clusters(guide: DeepGuide) -> bool:
    return isinstance(guide.model.priors["phi"].given, GaussianMixture)


@torch.no_grad()
def start_clusters(guide: DeepGuide, phi: Tensor) -> None:
    """Put the components of a `GaussianMixture` prior where the standardised ``phi`` lie."""
    prior, ruler = guide.model.priors["phi"], guide.model.rulers["phi"]
    n_components = prior.choice.n_components
    if len(phi) < n_components:
        raise ValueError(f"{n_components} clusters need as many rows, but there are {len(phi)}.")
    found = mixture.GaussianMixture(
        n_components, covariance_type="diag", reg_covar=4 * MIN_SCALE**2, n_init=4, random_state=0
    ).fit(phi.cpu().double())
    # What the rows leave undecided about φ is spread that every component must have.
    variances = phi.new_tensor(found.covariances_) + (1 - phi.var(0, correction=0)).clamp(min=0)
    prior.set_learned(
        cluster_logits=phi.new_tensor(found.weights_).log(),
        cluster_means=ruler.restore(phi.new_tensor(found.means_)),
        cluster_scales=(ruler.spread * variances.sqrt()).clamp(min=2 * MIN_SCALE),
    )


def infer_own_sites(guide: DeepGuide, sample: Batch, n_rows: int) -> None:
    """Fit the guide of a hierarchical prior's own sites, with the rows' latents integrated out.

    The ELBO treats those latents as independent of the sites, which makes the sites far too
    certain and lets them follow the guide's shape. Here each row's evidence is a reweighted
    importance sample, so no network runs again.
    """
    model, posterior = guide.model, DeepPosterior(guide)
    sites = [site for site in model.row_sites if model.priors[site].hyperpriors]
    size = rows_per_chunk(DRAWS * total_outputs(model.layouts))
    with torch.no_grad():
        parts = [
            posterior.weighed(sample[i : i + size], DRAWS) for i in range(0, len(sample), size)
        ]
        latents = {site: torch.cat([part[0][site] for part in parts], 1) for site in sites}
        others = torch.cat([part[1] for part in parts], 1)
        for site in sites:
            others -= posterior.log_prior(site, guide.prior(site), latents, sample)
    weights = [weight for site in sites for weight in guide.hyper[site].parameters()]
    optimiser = torch.optim.Adam(weights, betas=(0.9, 0.9))
    for step in range(STEPS):
        (-_collapsed_elbo(posterior, latents, others, sample, n_rows)).backward(inputs=weights)
        descend([optimiser], RATE * one_cycle((step + 0.5) / STEPS))


def _collapsed_elbo(
    posterior: DeepPosterior, latents: Latents, others: Tensor, sample: Batch, n_rows: int
) -> Tensor:
    guide, log_weights, elbo = posterior.guide, others, others.new_zeros(())
    for site in latents:
        drawn = poutine.trace(guide.hyper[site]).get_trace()
        prior = poutine.trace(poutine.replay(guide.model.priors[site], drawn)).get_trace()
        given = prior.nodes["_RETURN"]["value"]
        log_weights = log_weights + posterior.log_prior(site, given, latents, sample)
        elbo = elbo + prior.log_prob_sum() - drawn.log_prob_sum()
    return elbo + n_rows * log_weights.logsumexp(0).mean()
