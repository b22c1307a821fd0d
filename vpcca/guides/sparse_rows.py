"""q(z | x): the posterior of each row's factors, given the loadings. Nothing here is learned.

It is exact when the factors' prior and the likelihoods are Gaussian, as in section 3.2 of the
paper, and else the Gaussian at the end of some Newton steps. Rows never affect each other.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Distribution, Transform, biject_to, constraints

from vpcca.guides.sparse_curvature import curvature
from vpcca.model.batch import Batch, Observed
from vpcca.model.likelihoods import Likelihood, Normal
from vpcca.model.priors import NORMAL_IQR, coordinatewise, innermost_support
from vpcca.model.sparse import Parameters

NEWTON_STEPS = 40
SETTLED = 1e-4  # nats that a further step would gain
MAX_STEP = 2.0  # in standard deviations of the prior
HALVINGS = 8
PROBES = 16
OUTER_CELLS = 2**22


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


class FactorPrior(NamedTuple):
    """The factors' prior, and a Gaussian near it for u, where z = constrain(u)."""

    distribution: Distribution
    constrain: Transform
    center: Tensor  # (K,)
    precision: Tensor  # (K, K)

    @classmethod
    def of(cls, prior: Distribution) -> FactorPrior:
        constrain, inner = biject_to(innermost_support(prior)), coordinatewise(prior)
        if isinstance(inner, dist.Normal):
            return cls(prior, constrain, inner.loc, torch.diag(inner.scale**-2))
        if isinstance(inner, dist.MultivariateNormal):
            return cls(prior, constrain, inner.loc, inner.precision_matrix)
        with torch.random.fork_rng(range(torch.cuda.device_count())):
            torch.manual_seed(0)
            draws = constrain.inv(prior.sample((1024,))).sort(0).values
        spread = (draws[768] - draws[256]) / NORMAL_IQR
        return cls(prior, constrain, draws[512], torch.diag(spread**-2))

    @property
    def is_gaussian(self) -> bool:
        return isinstance(coordinatewise(self.distribution), dist.Normal | dist.MultivariateNormal)

    @property
    def is_real(self) -> bool:
        return innermost_support(self.distribution) is constraints.real

    @property
    def spread(self) -> Tensor:
        return torch.linalg.inv(self.precision).diagonal().sqrt()

    def log_prob(self, free: Tensor) -> Tensor:
        """The density of u, (..., rows)."""
        factors = self.constrain(free)
        stretch = self.constrain.log_abs_det_jacobian(free, factors).sum(-1)
        return self.distribution.log_prob(factors) + stretch


class Rows(NamedTuple):
    """u ~ N(mean, root rootᵀ) for each row. ``root`` is (rows, K, K), or (K, K) if all share it."""

    mean: Tensor
    root: Tensor
    constrain: Transform

    def free(self, normal: Tensor) -> Tensor:
        """u from standard normal numbers (draws, rows or 1, K)."""
        if self.root.dim() == 2:
            return self.mean + normal @ self.root.mT
        return self.mean + torch.einsum("nkl,snl->snk", self.root, normal)

    def distribution(self) -> Distribution:
        normal = dist.MultivariateNormal(self.mean, scale_tril=self.root)
        return dist.TransformedDistribution(normal, [self.constrain])

    def variance_along(self, loadings: Tensor) -> Tensor:
        """Var(c_j · u), (rows or 1, outputs)."""
        if self.root.dim() == 2:
            return (loadings @ self.root).square().sum(-1)[None]
        covariance = (self.root @ self.root.mT).flatten(1)
        parts = loadings.split(_span(loadings))
        return torch.cat([covariance @ _outer(part).T for part in parts], -1)

    @property
    def log_peak(self) -> Tensor:
        """The log density at the mean."""
        log_volume = self.root.diagonal(dim1=-2, dim2=-1).log().sum(-1)
        return -log_volume - self.mean.shape[-1] * math.log(2 * math.pi) / 2


def row_posterior(
    batch: Batch,
    views: Mapping[str, Summary],
    prior: FactorPrior,
    temper: float = 1.0,
    start: Rows | None = None,
    n_steps: int = NEWTON_STEPS,
) -> Rows:
    """q(z | x) for each row, with the likelihoods raised to the power 1 / ``temper``."""
    like = next(iter(views.values())).mean.loadings
    covariates, n_factors = batch.covariates.to(like), like.shape[-1]
    precision, linear = like.new_zeros(n_factors, n_factors), like.new_zeros(len(batch), n_factors)
    others = []
    for name, observed in batch.views.items():
        observed = observed._replace(values=observed.values.to(like))
        if views[name].is_gaussian:
            message = gaussian_message(views[name], observed, covariates)
            precision, linear = precision + message[0] / temper, linear + message[1] / temper
        else:
            others.append((views[name], observed))
    center, prior_precision = prior.center.to(like), prior.precision.to(like)
    if prior.is_gaussian and not others:
        root = covariance_root(precision + prior_precision)
        return Rows(_solve(root, linear + center @ prior_precision), root, prior.constrain)
    if start is None:
        start = Rows(center.expand_as(linear), covariance_root(prior_precision), prior.constrain)
    data = _Data(precision, linear, others, covariates, temper)
    return _newton(data, prior._replace(center=center, precision=prior_precision), start, n_steps)


def gaussian_message(
    view: Summary, observed: Observed, covariates: Tensor
) -> tuple[Tensor, Tensor]:
    """Λ and h in E log p(x | z) = hᵀ z − ½ zᵀ Λ z + constant."""
    loadings, _, noise = view.mean
    weights, present = (noise**-2).expand(len(loadings)), observed.present
    if observed.mask is not None and (observed.mask != present[:, None]).any():
        return weighted_message(view, observed, covariates, observed.mask * weights)
    linear = observed.masked(_residual(view, observed, covariates)) @ (loadings * weights[:, None])
    whole = (loadings.T * weights) @ loadings + torch.diag(weights @ view.variance.loadings)
    return (whole if present.all() else present[:, None, None] * whole), linear


def weighted_message(
    view: Summary, observed: Observed, covariates: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor]:
    """`gaussian_message` with a noise precision for each cell, which is 0 at a hole."""
    linear = (weights * _residual(view, observed, covariates)) @ view.mean.loadings
    return _gram(view, weights), linear


def _residual(view: Summary, observed: Observed, covariates: Tensor) -> Tensor:
    residual = observed.values - view.mean.offsets[:, 0]
    return residual - covariates @ view.mean.offsets[:, 1:].T if covariates.shape[-1] else residual


class _Data(NamedTuple):
    """The Gaussian views as one message, and the others as they are."""

    precision: Tensor
    linear: Tensor
    others: list[tuple[Summary, Observed]]
    covariates: Tensor
    temper: float

    def log_likelihood(self, factors: Tensor, ridge: Tensor) -> Tensor:
        pull = (factors[:, None] @ self.precision)[:, 0] + ridge * factors
        total = (factors * (self.linear - pull / 2)).sum(-1)
        for view, observed in self.others:
            predictor = view.mean.predictor(factors, self.covariates)
            cells = view.likelihood.log_prob(predictor, view.mean.noise, observed)
            total = total + cells / self.temper
        return total

    def curvature(self, factors: Tensor) -> tuple[Tensor, Tensor]:
        """All of it, (rows, K, K), and the diagonal that uncertain loadings add, (rows, K)."""
        total, ridge = self.precision.expand(len(factors), -1, -1), torch.zeros_like(factors)
        for view, observed in self.others:
            predictor = view.mean.predictor(factors, self.covariates)
            weights = curvature(view.likelihood, predictor, view.mean.noise, observed) / self.temper
            total, ridge = total + _gram(view, weights), ridge + weights @ view.variance.loadings
        return total, ridge


def _newton(data: _Data, prior: FactorPrior, rows: Rows, n_steps: int) -> Rows:
    """Damped Gauss–Newton steps. A row that has settled is left alone, whatever the others do."""
    moving = torch.ones_like(rows.mean[:, :1], dtype=torch.bool)
    for _ in range(n_steps):
        proposal, gain = _newton_step(data, prior, rows)
        mean = torch.where(moving, proposal.mean, rows.mean)
        rows = Rows(mean, torch.where(moving[..., None], proposal.root, rows.root), rows.constrain)
        moving = moving & (gain[:, None] > SETTLED)
        if not moving.any():
            break
    return rows


def _newton_step(data: _Data, prior: FactorPrior, rows: Rows) -> tuple[Rows, Tensor]:
    """The rows after one step, and the nats that it gained."""
    here = rows.mean
    prior_slope, prior_bend = _smoothed_prior(prior, rows)
    # The likelihood is taken at E[z], which a bounded support moves away from constrain(E[u]).
    growth = torch.zeros_like(here) if prior.is_real else _growth(prior.constrain, here)
    shift = (growth * rows.root.square().sum(-1) / 2).clamp(-1, 1)
    factors = prior.constrain(here + shift)
    bend, ridge = data.curvature(factors)

    def objective(free: Tensor) -> Tensor:
        move = free - here
        pull = prior_slope - (move[:, None] @ prior_bend)[:, 0] / 2
        return data.log_likelihood(prior.constrain(free + shift), ridge) + (move * pull).sum(-1)

    with torch.enable_grad():
        point = here.detach().requires_grad_()
        before = objective(point)
        (slope,) = torch.autograd.grad(before.sum(), point)
    if not prior.is_real:
        # The chain rule. Its second term holds a factor that the data push towards a bound.
        stretch = prior.constrain.log_abs_det_jacobian(here + shift, factors).exp()
        pushed = torch.diag_embed(((prior_slope - slope) * growth).relu())
        bend = bend * stretch[:, None] * stretch[:, :, None] + pushed
    root = covariance_root(bend + prior_bend)
    step = _solve(root, slope)
    gain = (step * slope).sum(-1) / 2
    step = step / (step.abs() / (MAX_STEP * prior.spread)).amax(-1, keepdim=True).clamp(min=1)
    rounding = 8 * torch.finfo(here.dtype).eps * before.abs()
    for _ in range(HALVINGS):
        worse = ~(objective(here + step) >= before - rounding)
        if not worse.any():
            break
        step = torch.where(worse[:, None], step / 2, step)
    return Rows(here + step, root, rows.constrain), gain


def _growth(constrain: Transform, free: Tensor) -> Tensor:
    """z″ / z′, where z = constrain(u)."""
    with torch.enable_grad():
        free = free.detach().requires_grad_()
        log_stretch = constrain.log_abs_det_jacobian(free, constrain(free))
        return torch.autograd.grad(log_stretch.sum(), free)[0]


def _smoothed_prior(prior: FactorPrior, rows: Rows) -> tuple[Tensor, Tensor]:
    """The slope and curvature of the log prior, averaged over the rows' present posterior.

    Averaging finds the curvature of a prior with a kink or a heavy tail (Stein's identity).
    """
    if prior.is_gaussian:
        return (prior.center - rows.mean) @ prior.precision, prior.precision
    generator = torch.Generator().manual_seed(0)
    ranks = torch.rand(PROBES // 2, 1, len(prior.center), generator=generator).argsort(0)
    signs = torch.randint(2, ranks.shape, generator=generator) * 2 - 1
    half = torch.special.ndtri((ranks + 0.5) / PROBES) * signs
    moves = torch.cat([half, -half]).to(rows.mean) * rows.root.square().sum(-1).sqrt()
    with torch.enable_grad():
        points = (rows.mean + moves).requires_grad_()
        (slopes,) = torch.autograd.grad(prior.log_prob(points).sum(), points)
    bend = -(slopes * moves).mean(0) / moves.square().mean(0)
    return slopes.mean(0), torch.diag_embed(bend.maximum(prior.precision.diagonal() / 10))


def _gram(view: Summary, weights: Tensor) -> Tensor:
    """Σ_j weights_nj E[c_j c_jᵀ], (rows, K, K)."""
    loadings = view.mean.loadings
    pairs = zip(weights.split(_span(loadings), -1), loadings.split(_span(loadings)), strict=True)
    total = sum(part @ _outer(columns) for part, columns in pairs)
    spread = torch.diag_embed(weights @ view.variance.loadings)
    return spread + torch.reshape(torch.as_tensor(total), spread.shape)


def _span(loadings: Tensor) -> int:
    """How many features' outer products to hold at once."""
    return max(OUTER_CELLS // loadings.shape[-1] ** 2, 1)


def _outer(loadings: Tensor) -> Tensor:
    return (loadings[:, :, None] * loadings[:, None]).flatten(1)


def covariance_root(precision: Tensor) -> Tensor:
    """The lower triangular L with L Lᵀ = precision⁻¹."""
    lower = torch.linalg.cholesky_ex(precision.flip(-2, -1)).L.flip(-2, -1).mT
    identity = torch.eye(precision.shape[-1]).to(precision)
    return torch.linalg.solve_triangular(lower, identity, upper=False)


def _solve(root: Tensor, vectors: Tensor) -> Tensor:
    """L Lᵀ v for each row."""
    return (vectors[:, None] @ root @ root.mT)[:, 0]
