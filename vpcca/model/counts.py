"""Negative binomial counts whose row has a random size factor, with that factor integrated out."""

from __future__ import annotations

from typing import ClassVar

import pyro.distributions as dist
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributions import constraints

MAX_NEWTON_STEPS = 6


class SizedCounts(dist.TorchDistribution):
    """A row of counts: log s ~ N(size_loc, size_scale²), x_j ~ NB(mean s·exp(log_rate_j), r_j).

    Reading s off the row's total would use the counts twice, and the result would be no
    probability. The integrand is log-concave in log s, so Laplace's method integrates it closely.
    ``log_rate``, ``concentration`` (r) and ``mask`` are (..., features); the others are (..., 1).
    """

    arg_constraints: ClassVar[dict[str, constraints.Constraint]] = {}
    support = constraints.independent(constraints.nonnegative_integer, 1)

    def __init__(
        self,
        log_rate: Tensor,
        concentration: Tensor,
        size_loc: Tensor,
        size_scale: Tensor,
        mask: Tensor | None = None,
    ) -> None:
        self.concentration = concentration
        self.logits = log_rate - concentration.log()
        self.log_size = dist.Normal(size_loc, size_scale, validate_args=False)
        self.seen = mask
        super().__init__(self.logits.shape[:-1], self.logits.shape[-1:], validate_args=False)

    @property
    def mean(self) -> Tensor:
        return self._given(self.log_size.loc + self.log_size.variance / 2).mean

    def sample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        return self._given(self.log_size.sample(sample_shape)).sample()

    def log_prob(self, value: Tensor) -> Tensor:
        coefficients = _log_coefficient(value, self.concentration)
        return self.log_kernel(value) + self._total(coefficients).squeeze(-1)

    def log_kernel(self, value: Tensor) -> Tensor:
        """`log_prob` without the binomial coefficients, which the rates and size leave alone."""
        mode = self._most_likely_log_size(value)
        logits = self.logits + mode
        cells = value * logits - (value + self.concentration) * F.softplus(logits)
        joint = self._total(cells) + self.log_size.log_prob(mode)
        _, curvature = self._derivatives(mode, value)
        return (joint + 0.5 * torch.log(2 * torch.pi / curvature)).squeeze(-1)

    def _given(self, log_size: Tensor) -> dist.NegativeBinomial:
        logits = self.logits + log_size
        return dist.NegativeBinomial(self.concentration, logits=logits, validate_args=False)

    def _total(self, cells: Tensor) -> Tensor:
        return (cells if self.seen is None else cells * self.seen).sum(-1, keepdim=True)

    def _derivatives(self, log_size: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
        """The slope, and minus the second derivative, of the log joint in log s."""
        share = torch.sigmoid(self.logits + log_size)
        expected = (counts + self.concentration) * share
        precision = 1 / self.log_size.variance
        slope = self._total(counts - expected) - precision * (log_size - self.log_size.loc)
        return slope, self._total(expected * (1 - share)) + precision

    @torch.no_grad()
    def _most_likely_log_size(self, counts: Tensor) -> Tensor:
        # The start weighs the ratio of totals, with its Poisson precision, against the prior.
        total, rate = self._total(counts), self._total(self.concentration * self.logits.exp())
        weight = total / (total + 1 / self.log_size.variance)
        log_size = torch.lerp(self.log_size.loc, ((total + 0.5) / (rate + 0.5)).log(), weight)
        for _ in range(MAX_NEWTON_STEPS):
            slope, curvature = self._derivatives(log_size, counts)
            log_size = log_size + (slope / curvature).clamp(-1, 1)
            if (slope**2 / curvature).max() < 0.1:  # the step just taken leaves far less
                break
        return log_size


def _log_coefficient(counts: Tensor, concentration: Tensor) -> Tensor:
    """log C(x + r − 1, x). It is 0 at x = 0, which spares most cells the slow gamma functions."""
    counts, concentration = torch.broadcast_tensors(counts, concentration)
    nonzero = counts.nonzero(as_tuple=True)
    x, r = counts[nonzero], concentration[nonzero]
    terms = torch.lgamma(x + r) - torch.lgamma(r) - torch.lgamma(x + 1)
    return terms.new_zeros(counts.shape).index_put(nonzero, terms)
