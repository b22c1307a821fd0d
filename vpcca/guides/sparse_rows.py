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

from vpcca.guides.sparse_cells import Evidence, Summary, outer_products
from vpcca.model.batch import Batch
from vpcca.model.priors import NORMAL_IQR, coordinatewise, innermost_support

NEWTON_STEPS = 40
SETTLED = 1e-4  # nats that a further step would gain
MAX_STEP = 2.0  # in standard deviations of the prior
HALVINGS = 8
PROBES = 16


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

    def some(self, rows: slice | Tensor) -> Rows:
        root = self.root if self.root.dim() == 2 else self.root[rows]
        return Rows(self.mean[rows], root, self.constrain)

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
        return torch.cat([covariance @ outer.T for _, outer in outer_products(loadings)], -1)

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
    return posterior_from(Evidence.of(batch, views, temper), prior, start, n_steps)


def posterior_from(
    evidence: Evidence, prior: FactorPrior, start: Rows | None = None, n_steps: int = NEWTON_STEPS
) -> Rows:
    """In closed form, or by damped Gauss–Newton steps on each row until that row has settled."""
    precision, linear = evidence.message
    prior = prior._replace(center=prior.center.to(linear), precision=prior.precision.to(linear))
    if prior.is_gaussian and not evidence.others.views:
        root = covariance_root(precision + prior.precision)
        return Rows(_solve(root, linear + prior.center @ prior.precision), root, prior.constrain)
    if start is None:
        root = covariance_root(prior.precision)
        start = Rows(prior.center.expand_as(linear), root, prior.constrain)
    rows, gain = _newton_step(evidence, prior, start)
    moving = torch.arange(len(gain), device=gain.device)
    for _ in range(n_steps - 1):
        moving = moving[gain > SETTLED]
        if not len(moving):
            break
        some, gain = _newton_step(evidence[moving], prior, rows.some(moving))
        rows.mean[moving], rows.root[moving] = some.mean, some.root
    return rows


def _newton_step(evidence: Evidence, prior: FactorPrior, rows: Rows) -> tuple[Rows, Tensor]:
    """The rows after one step, and the nats that it gained."""
    here = rows.mean
    prior_slope, prior_bend = _smoothed_prior(prior, rows)
    # The likelihood is taken at E[z], which a bounded support moves away from constrain(E[u]).
    growth = torch.zeros_like(here) if prior.is_real else _growth(prior.constrain, here)
    shift = (growth * rows.root.square().sum(-1) / 2).clamp(-1, 1)
    factors = prior.constrain(here + shift)
    bend, ridge = evidence.curvature(factors)

    def objective(free: Tensor) -> Tensor:
        move = free - here
        pull = prior_slope - (move[:, None] @ prior_bend)[:, 0] / 2
        z = prior.constrain(free + shift)
        return evidence.log_likelihood(z) + (move * pull - ridge * z**2 / 2).sum(-1)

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


def covariance_root(precision: Tensor) -> Tensor:
    """The lower triangular L with L Lᵀ = precision⁻¹."""
    lower = torch.linalg.cholesky_ex(precision.flip(-2, -1)).L.flip(-2, -1).mT
    identity = torch.eye(precision.shape[-1]).to(precision)
    return torch.linalg.solve_triangular(lower, identity, upper=False)


def _solve(root: Tensor, vectors: Tensor) -> Tensor:
    """L Lᵀ v for each row."""
    return (vectors[:, None] @ root @ root.mT)[:, 0]
