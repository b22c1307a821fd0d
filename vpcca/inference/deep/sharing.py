"""What the views of a joint fit share, read afterwards from rows that the model draws.

The model's rows are plenty and have every view, and no network has learned them by heart.
"""

from __future__ import annotations

import torch
from torch import Tensor

from vpcca.guides.cca import theorem_1_axes
from vpcca.guides.deep import agreement
from vpcca.guides.deep.joint import JointGuide
from vpcca.guides.noise import Noise
from vpcca.model.batch import Batch, Observed, total_outputs

MOST_ROWS, FEWEST_ROWS, CELLS = 8000, 500, 2**22
FISHER_ROWS = 256


@torch.no_grad()
def turn_to_canonical_axes(guide: JointGuide, among: Tensor | None = None) -> None:
    """Turn φ and z_m to Theorem 1's axes, or to the columns of ``among`` in falling correlation."""
    model, means = guide.model, _means_by_view(guide)
    if among is None:
        turn = theorem_1_axes(means)
    else:
        turn = among[:, _correlations(means @ among).sum(0).argsort(descending=True)]
    model.axes.copy_(model.axes @ turn)
    for residual in model.residuals:
        residual.root[: model.n_shared] = turn.T @ residual.root[: model.n_shared]
    for site, (mean, variance) in guide.loading_moments().items():
        guide.move_loadings(site, turn.T @ mean @ turn, turn.T**2 @ variance @ turn**2)


@torch.no_grad()
def measure(guide: JointGuide, n_rows: int) -> None:
    """The correlations, and the mean field's variances of the loadings on the present axes."""
    measure_correlations(guide)
    for view, (site, (mean, _)) in zip(
        guide.model.views, guide.loading_moments().items(), strict=True
    ):
        prior_precision = 1 / (mean.square().mean(0) + 1e-3)
        variance = 1 / (prior_precision + n_rows * _information(guide, view)[:, None])
        guide.move_loadings(site, mean, variance)


@torch.no_grad()
def measure_correlations(guide: JointGuide) -> None:
    guide.measured_rho.copy_(_correlations(_means_by_view(guide)))


def _correlations(means: Tensor) -> Tensor:
    return agreement.correlations(agreement.moments(means, torch.ones_like(means[..., :1])))


def _means_by_view(guide: JointGuide) -> Tensor:
    """The standardised E[φ | x_m], (rows, views, coordinates)."""
    model, means = guide.model, []
    n_rows = min(max(CELLS // total_outputs(model.layouts), FEWEST_ROWS), MOST_ROWS)
    blank, latents = _new_latents(guide, n_rows)
    for view in model.views:
        cells = _cells(guide, view, model.mix(view, latents), blank).sample().float()
        means.append(guide.phi_mean(Batch({view: Observed(cells)}, blank.covariates)))
    return model.rulers["phi"].standardise(torch.stack(means, 1))


def _information(guide: JointGuide, view: str) -> Tensor:
    """The diagonal of one row's Fisher information about the shared coordinates of z_m."""
    blank, latents = _new_latents(guide, FISHER_ROWS)
    with torch.enable_grad():
        z = guide.model.mix(view, latents).detach().requires_grad_()
        cells = _cells(guide, view, z, blank)
        (score,) = torch.autograd.grad(cells.log_prob(cells.sample()).sum(), z)
    return score.square().mean(0)[: guide.model.n_shared]


def _new_latents(guide: JointGuide, n_rows: int) -> tuple[Batch, dict[str, Tensor]]:
    blank = Batch({}, guide.anchor.new_zeros(n_rows, guide.reader.n_covariates))
    noise = Noise(1, n_rows, guide.device)
    latents = {site: noise.from_prior(guide.prior(site))[0] for site in guide.model.row_sites}
    return blank, latents | guide.loading_means()


def _cells(
    guide: JointGuide, view: str, z: Tensor, blank: Batch
) -> torch.distributions.Distribution:
    return guide.model.layouts[view].likelihood.rows(*guide.model.decode(view, z, blank.covariates))
