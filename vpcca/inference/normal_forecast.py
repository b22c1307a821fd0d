"""A table's predictive mean and intervals from few runs of its decoder.

Under Normal priors the guide gives z_m a Normal posterior. A decoder of many latents then gives
a cell a nearly Normal distribution, of which two moments say as much as hundreds of draws.
"""

from __future__ import annotations

from statistics import NormalDist

import pyro.distributions as dist
import torch
from torch import Tensor

from vpcca.guides.deep import DeepGuide
from vpcca.guides.shared import is_mixture
from vpcca.inference.draws import Forecast, central_interval, stratified_normal
from vpcca.model.batch import Batch
from vpcca.model.likelihoods import Normal
from vpcca.model.priors import coordinatewise

N_DRAWS = 32
SLOPE_DRAWS = 4  # for each latent
N_PROBES = 8
MOST_MISMATCH = 0.2  # standard deviations; sampling alone gives about 0.05


def applies(guide: DeepGuide, view: str) -> bool:
    """Whether the view is a table with Normal noise and a Normal posterior of its latents."""
    layout, prior = guide.model.layouts[view], coordinatewise(guide.prior(f"eps_{view}"))
    is_table = type(layout.likelihood) is Normal and not layout.is_image
    return is_table and isinstance(prior, dist.Normal) and not is_mixture(guide.prior("phi"))


def latent_moments(guide: DeepGuide, batch: Batch, view: str) -> tuple[Tensor, Tensor]:
    """The posterior mean and scale of z_m, (rows, latents): the encoder's, or else through φ."""
    model, encoding = guide.model, guide.encode(batch)
    m, q_phi, prior = model.views.index(view), guide.shared(encoding), guide.prior(f"eps_{view}")
    mean = model.mix(view, q_phi.mean, prior.mean)
    from_phi = model.mix(view, q_phi.mean + q_phi.stddev, prior.mean) - mean
    from_eps = model.mix(view, q_phi.mean, prior.mean + prior.stddev) - mean
    present = encoding.present[:, m] > 0
    scale = encoding.scale[:, m].where(present, from_phi.hypot(from_eps))
    return encoding.mean[:, m].where(present, mean), scale


def mean(guide: DeepGuide, batch: Batch, view: str) -> Tensor:
    center, scale = latent_moments(guide, batch, view)
    z = center + scale * stratified_normal(N_DRAWS, center.shape[1], guide.device)
    return guide.model.decoders[view](z, batch.covariates)[0].mean(0)


class Intervals:
    """Central intervals of one view, as the mean ± a multiple of the standard deviation.

    The decoder's best linear map is a control variate: its variance is exact, and the draws measure
    only what the bends add.
    """

    def __init__(self, guide: DeepGuide, view: str, level: float) -> None:
        self.guide, self.view, self.level = guide, view, level
        self.width = guide.model.n_shared + guide.model.n_private
        z = stratified_normal(SLOPE_DRAWS * self.width + N_DRAWS, self.width, guide.device)[:, 0]
        predictor, _ = self._decoded(z[:, None])
        self.slopes = torch.linalg.solve(z.T @ z, z.T @ predictor[:, 0])

    def __call__(self, batch: Batch) -> Tensor:
        """The lower and upper ends, (2, rows, features)."""
        center, scale = latent_moments(self.guide, batch, self.view)
        moves = scale * stratified_normal(N_DRAWS, self.width, self.guide.device)
        predictor, noise = self.guide.model.decoders[self.view](center + moves, batch.covariates)
        middle = predictor.mean(0)
        bent, straight = predictor - middle, moves @ self.slopes
        drawn = straight.square().mean(0)
        gain = (bent * straight).mean(0) / (drawn + 1e-12)
        variance = bent.square().mean(0) + gain**2 * (scale**2 @ self.slopes**2 - drawn)
        return self._ends(middle, variance + noise**2)

    def are_right(self, n_draws: int) -> bool:
        """Whether every column's ends are near the quantiles of draws, for rows from the model."""
        rho = self.guide.model.padded(self.guide.model.correlations)
        known = rho[self.guide.model.views.index(self.view)] * rho.amax(0)
        mismatch = torch.zeros(())
        for center in known.sqrt() * stratified_normal(N_PROBES, self.width, rho.device):
            moves = (1 - known).sqrt() * stratified_normal(2 * n_draws, self.width, rho.device)
            predictor, noise = forecast = self._decoded(center + moves)
            variance = predictor.var(0) + noise[0] ** 2
            drawn = central_interval(Normal(), forecast, self.level).to(variance)
            errors = (self._ends(predictor.mean(0), variance) - drawn).abs() / variance.sqrt()
            mismatch = mismatch + errors.mean(0) / N_PROBES
        return bool(mismatch.max() < MOST_MISMATCH)

    def _decoded(self, z: Tensor) -> Forecast:
        covariates = z.new_zeros(1, self.guide.reader.n_covariates)
        predictor, noise = self.guide.model.decoders[self.view](z, covariates)
        return Forecast(predictor, noise[None, None])

    def _ends(self, middle: Tensor, variance: Tensor) -> Tensor:
        reach = NormalDist().inv_cdf((1 + self.level) / 2) * variance.sqrt()
        return torch.stack([middle - reach, middle + reach])
