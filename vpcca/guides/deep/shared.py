"""q(φ): Lemma 1, made to follow the prior of φ."""

from __future__ import annotations

from typing import ClassVar, NamedTuple, TypeGuard

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Distribution, MixtureSameFamily, constraints

from vpcca.guides.cca import lemma_1, variance_of_sum
from vpcca.model.deep.story import Ruler
from vpcca.model.priors import coordinatewise, finite_moments

N_NODES, REACH, REFINEMENTS = 17, 6.0, 2


class Evidence(NamedTuple):
    """What the views say of the standardised φ, in the shapes of `vpcca.guides.cca`."""

    mean: Tensor  # μ_m
    scale: Tensor  # σ_m
    correlation: Tensor  # p
    loading: Tensor  # √ρ_m, or 0 for a view that has no say
    precision: Tensor  # λ_m = 1 / (1 − ρ_m)

    def combined(self, prior_mean: Tensor | float, prior_variance: Tensor | float) -> Moments:
        """The mean and variance of φ given z_m = μ_m, under a Normal prior."""
        return lemma_1(self.mean, self.loading, self.precision, prior_mean, 1 / prior_variance)

    def widened(self, s: Tensor) -> Tensor:
        """The variance of φ once z_m is uncertain too: s + s² Var(Σ √ρ_m λ_m z_m)."""
        weight = self.loading * self.precision
        return s + s**2 * variance_of_sum(weight, self.scale, self.correlation)


Moments = tuple[Tensor, Tensor]


class NormalMixture(dist.TorchDistribution):
    """A mixture of diagonal Normals: ``logits`` (..., k), ``loc`` and ``scale`` (..., k, d).

    Draws carry no gradient to the weights. That gradient vanishes at the best weights, which the
    guide computes in closed form.
    """

    arg_constraints: ClassVar[dict[str, constraints.Constraint]] = {}
    support = constraints.real_vector
    has_rsample = True

    def __init__(self, logits: Tensor, loc: Tensor, scale: Tensor) -> None:
        self.logits, self.loc, self.scale = logits.log_softmax(-1), loc, scale
        super().__init__(logits.shape[:-1], loc.shape[-1:], validate_args=False)

    @property
    def mean(self) -> Tensor:
        return (self.logits.exp()[..., None] * self.loc).sum(-2)

    @property
    def variance(self) -> Tensor:
        around = self.scale**2 + (self.loc - self.mean.unsqueeze(-2)) ** 2
        return (self.logits.exp()[..., None] * around).sum(-2)

    def from_noise(self, uniform: Tensor, normal: Tensor) -> Tensor:
        """The draw that ``uniform`` (..., 1) and ``normal`` (..., d) stand for."""
        component = (uniform > self.logits.exp().cumsum(-1)[..., :-1]).sum(-1)
        chosen = torch.nn.functional.one_hot(component, self.logits.shape[-1]).float()
        loc, scale = (torch.einsum("...k,...kd->...d", chosen, x) for x in (self.loc, self.scale))
        return loc + scale * normal

    def rsample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        normal = torch.randn(self.shape(sample_shape), device=self.loc.device)
        return self.from_noise(torch.rand_like(normal[..., :1]), normal)

    def log_prob(self, value: Tensor) -> Tensor:
        each = dist.Normal(self.loc, self.scale).log_prob(value.unsqueeze(-2)).sum(-1)
        return (self.logits + each).logsumexp(-1)


def shared_posterior(evidence: Evidence, prior: Distribution, ruler: Ruler) -> Distribution:
    """q(φ | x) for each row, on the prior's own scale."""
    if is_mixture(prior):
        return _one_lemma_a_component(evidence, prior, ruler)
    cells = coordinatewise(prior)
    mean, s = evidence.combined(*_standardised_moments(prior, ruler))
    if not cells.event_shape and not isinstance(cells, torch.distributions.Normal):
        shift, stretch = _correction(evidence, cells, ruler, (mean, s))
        mean, s = mean + shift, s * stretch
    return dist.Normal(ruler.restore(mean), ruler.spread * evidence.widened(s).sqrt()).to_event(1)


def is_mixture(prior: Distribution) -> TypeGuard[MixtureSameFamily]:
    """Whether the prior puts whole rows in clusters."""
    return isinstance(prior, MixtureSameFamily) and len(prior.event_shape) == 1


def _standardised_moments(prior: Distribution, ruler: Ruler) -> Moments:
    mean, variance = finite_moments(prior) or (ruler.center, ruler.spread**2)
    return ruler.standardise(mean), variance / ruler.spread**2


def _one_lemma_a_component(
    evidence: Evidence, prior: MixtureSameFamily, ruler: Ruler
) -> NormalMixture:
    center, variance = _standardised_moments(prior.component_distribution, ruler)
    mean, scale, correlation, loading, precision = evidence
    each = Evidence(
        mean[:, None], scale[:, None], correlation[:, None], loading[:, None], precision
    )
    mean, s = each.combined(center, variance)
    # A component's weight is its prior weight times the Gaussian integral that Lemma 1 solves.
    log_integral = 0.5 * (mean**2 / s - center**2 / variance + (s / variance).log()).sum(-1)
    logits = prior.mixture_distribution.logits + log_integral
    return NormalMixture(logits, ruler.restore(mean), ruler.spread * each.widened(s).sqrt())


@torch.no_grad()
def _correction(evidence: Evidence, prior: Distribution, ruler: Ruler, normal: Moments) -> Moments:
    """How the true prior shifts the mean, and stretches the variance, that a Normal one gave.

    The posterior of a coordinate is one-dimensional, so a small adaptive grid finds its moments.
    """
    precision = (evidence.precision * evidence.loading**2).sum(-2)
    pull = (evidence.precision * evidence.loading * evidence.mean).sum(-2)
    nodes = torch.linspace(-REACH, REACH, N_NODES, device=pull.device)[:, None, None]
    mean, variance = normal
    for _ in range(REFINEMENTS):
        grid = mean + variance.sqrt() * nodes
        log_density = prior.log_prob(ruler.restore(grid)) + pull * grid - precision * grid**2 / 2
        weights = log_density.softmax(0)
        mean = (weights * grid).sum(0)
        # A posterior narrower than the grid's step would otherwise come out with no variance.
        variance = (weights * (grid - mean) ** 2).sum(0).maximum(variance / 16)
    return mean - normal[0], variance / normal[1]
