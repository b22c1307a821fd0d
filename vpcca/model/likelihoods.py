"""How a view's cells are drawn from a model's output. Both models use these.

A model gives a ``predictor`` (..., rows, n_outputs) and a positive ``noise`` that broadcasts to it.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import pyro.distributions as dist
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributions import constraints

from vpcca.model.batch import Observed
from vpcca.model.counts import SizedCounts
from vpcca.model.normal import QuickNormal

MAX_LOG_RATE = 30.0  # 1e13 counts: beyond any data, and far from float32's overflow


class Likelihood(ABC):
    """The protocol of a likelihood: subclass it and write `distribution`. The rest is optional."""

    has_noise: ClassVar[bool] = True

    @abstractmethod
    def distribution(self, predictor: Tensor, noise: Tensor) -> dist.TorchDistribution:
        """The Pyro distribution of each cell, from a real predictor and a positive noise level."""

    @property
    def support(self) -> constraints.Constraint:
        """The values that a cell may take."""
        return self.distribution(torch.zeros(()), torch.ones(())).support

    @property
    def continuous(self) -> bool:
        """Whether cells range over the real line, so that the view can be standardised."""
        return self.support is constraints.real

    @property
    def discrete(self) -> bool:
        """Whether scores are probabilities rather than densities."""
        return bool(self.support.is_discrete)

    def n_outputs(self, n_features: int) -> int:
        return n_features

    def rows(
        self, predictor: Tensor, noise: Tensor, mask: Tensor | None = None
    ) -> dist.TorchDistribution:
        """The distribution of whole rows. Cells outside ``mask`` add nothing to ``log_prob``."""
        cells = self.distribution(predictor, noise)
        return (cells if mask is None else cells.mask(mask)).to_event(1)

    def log_prob(self, predictor: Tensor, noise: Tensor, observed: Observed) -> Tensor:
        """The log-likelihood of each row's observed cells, (..., rows)."""
        return self.rows(predictor, noise, observed.mask).log_prob(self.fill(observed))

    def deviance(self, predictor: Tensor, observed: Observed) -> Tensor:
        """Each row's misfit at a noise level of 1, up to a constant: like a squared error."""
        return -2 * self.log_prob(predictor, predictor.new_ones(1), observed)

    def lift(self, deviations: Tensor, noise: Tensor) -> Tensor | float:
        """What averaging over these deviations of the predictor (rows, n_outputs) adds to it."""
        return 0.0

    def fill(self, observed: Observed) -> Tensor:
        """The values to observe: holes hold something inside the support, or 0 * inf gives NaN."""
        if observed.mask is None or self.support.check(torch.zeros(())):
            return observed.values
        inside = torch.distributions.transform_to(self.support)(torch.zeros(()))
        return torch.where(observed.mask, observed.values, inside.item())

    def predict(self, predictor: Tensor, noise: Tensor) -> Tensor:
        """The point prediction (rows, features) from (draws, rows, n_outputs): the mean."""
        return self.rows(predictor, noise).mean.mean(0)

    def linearise(self, observed: Observed) -> Observed:
        """The data roughly on the predictor's scale, (rows, n_outputs), for encoders and starts."""
        return observed if self.continuous else observed._replace(values=observed.values.asinh())

    def intercept(self, observed: Observed) -> Tensor:
        """A constant predictor that suits the data, (n_outputs,)."""
        means = observed.column_means()
        return means if self.continuous else torch.zeros_like(means)


@dataclass(frozen=True)
class Normal(Likelihood):
    """Real values with Gaussian noise."""

    def distribution(self, predictor: Tensor, noise: Tensor) -> dist.TorchDistribution:
        return QuickNormal(predictor, noise)

    def deviance(self, predictor: Tensor, observed: Observed) -> Tensor:
        return observed.masked(observed.values - predictor).square().sum(-1)


@dataclass(frozen=True)
class StudentT(Likelihood):
    """Real values with heavy-tailed noise, which outliers barely move."""

    df: float = 4.0

    def __post_init__(self) -> None:
        if not self.df > 1:
            raise ValueError(f"StudentT needs df > 1 to have a mean to predict, not {self.df}.")

    def distribution(self, predictor: Tensor, noise: Tensor) -> dist.TorchDistribution:
        return dist.StudentT(self.df, predictor, noise)


@dataclass(frozen=True)
class Bernoulli(Likelihood):
    """Zeros and ones. Grey values between them are accepted, and scored by cross-entropy."""

    has_noise = False
    support = constraints.unit_interval
    discrete = True

    def distribution(self, predictor: Tensor, noise: Tensor) -> dist.TorchDistribution:
        return dist.Bernoulli(logits=predictor, validate_args=False)

    def linearise(self, observed: Observed) -> Observed:
        return observed._replace(values=observed.masked(4 * observed.values - 2))

    def intercept(self, observed: Observed) -> Tensor:
        return observed.column_means().logit(eps=0.5 / max(len(observed.values), 2))


@dataclass(frozen=True)
class Poisson(Likelihood):
    """Counts with a log link."""

    has_noise = False

    def distribution(self, predictor: Tensor, noise: Tensor) -> dist.TorchDistribution:
        return dist.Poisson(predictor.clamp(-MAX_LOG_RATE, MAX_LOG_RATE).exp())

    def lift(self, deviations: Tensor, noise: Tensor) -> Tensor:
        return (deviations**2).mean(0) / 2  # as for a log-normal's mean

    def linearise(self, observed: Observed) -> Observed:
        return observed._replace(values=observed.values.log1p())

    def intercept(self, observed: Observed) -> Tensor:
        return _log_mean(observed)


@dataclass(frozen=True)
class NegativeBinomial(Likelihood):
    """Overdispersed counts, with variance mean + (noise · mean)², and a size factor for each row.

    The last output, and the last noise level, are the mean and spread of the log size factor. So
    the size is predicted like any other output when the view is absent.
    """

    def distribution(self, predictor: Tensor, noise: Tensor) -> dist.TorchDistribution:
        return dist.NegativeBinomial(noise**-2, logits=predictor + 2 * noise.log())

    def n_outputs(self, n_features: int) -> int:
        return n_features + 1

    def rows(
        self, predictor: Tensor, noise: Tensor, mask: Tensor | None = None
    ) -> dist.TorchDistribution:
        predictor = predictor.clamp(max=MAX_LOG_RATE)
        noise = noise.expand(*noise.shape[:-1], predictor.shape[-1])
        log_rate, size_loc = predictor[..., :-1], predictor[..., -1:]
        return SizedCounts(log_rate, noise[..., :-1] ** -2, size_loc, noise[..., -1:], mask)

    def deviance(self, predictor: Tensor, observed: Observed) -> Tensor:
        """At the predicted size, so that a wrong size counts in every cell."""
        logits, counts = predictor[..., :-1] + predictor[..., -1:], observed.values
        return 2 * observed.masked((counts + 1) * F.softplus(logits) - counts * logits).sum(-1)

    def lift(self, deviations: Tensor, noise: Tensor) -> Tensor:
        variances = ((deviations[:, :-1] + deviations[:, -1:]) ** 2).mean(0) + noise[..., -1] ** 2
        return F.pad(variances / 2, (0, 1))

    def linearise(self, observed: Observed) -> Observed:
        """Centred log ratios, and the row's mean log count for its size."""
        logs, mask = observed.values.log1p(), observed.mask
        n_seen = logs.shape[-1] if mask is None else mask.sum(-1, keepdim=True).clamp(min=1)
        log_size = logs.sum(-1, keepdim=True) / n_seen
        values = torch.cat([observed.masked(logs - log_size), log_size], -1)
        if mask is None:
            return Observed(values)
        return Observed(values, torch.cat([mask, observed.present[:, None]], -1))

    def intercept(self, observed: Observed) -> Tensor:
        return F.pad(_log_mean(observed), (0, 1))


@dataclass(frozen=True)
class Categorical(Likelihood):
    """Each column holds one of a few labels, coded 0, 1, ... ``sizes`` is read from the data."""

    sizes: tuple[int, ...] = ()

    has_noise = False
    support = constraints.nonnegative_integer

    def n_outputs(self, n_features: int) -> int:
        return sum(self.sizes)

    def distribution(self, predictor: Tensor, noise: Tensor) -> dist.TorchDistribution:
        exists = self._exists(predictor.device)
        logits = predictor.new_full((*predictor.shape[:-1], *exists.shape), -1e9)
        return dist.Categorical(logits=logits.masked_scatter(exists, predictor))

    def predict(self, predictor: Tensor, noise: Tensor) -> Tensor:
        """The most probable label, since labels have no mean."""
        return self.distribution(predictor, noise).probs.mean(0).argmax(-1).float()

    def linearise(self, observed: Observed) -> Observed:
        indicators = self._indicators(observed)
        return indicators._replace(values=2 * indicators.values)

    def intercept(self, observed: Observed) -> Tensor:
        return _log_mean(self._indicators(observed))

    def _exists(self, device: torch.device) -> Tensor:
        """Which codes each column has, (features, most labels in a column)."""
        sizes = torch.tensor(self.sizes, device=device)
        return torch.arange(max(self.sizes), device=device) < sizes[:, None]

    def _indicators(self, observed: Observed) -> Observed:
        column, code = self._exists(observed.values.device).nonzero().T
        mask = None if observed.mask is None else observed.mask[:, column]
        indicators = Observed((observed.values[:, column] == code).float(), mask)
        return indicators._replace(values=indicators.masked(indicators.values))


def _log_mean(observed: Observed) -> Tensor:
    return observed.column_means().clamp(min=0.1 / len(observed.values)).log()


BY_NAME: dict[str, type[Likelihood]] = {
    "normal": Normal,
    "student_t": StudentT,
    "bernoulli": Bernoulli,
    "poisson": Poisson,
    "negative_binomial": NegativeBinomial,
    "categorical": Categorical,
}


def as_likelihood(choice: str | Likelihood) -> Likelihood:
    """The likelihood that the user meant. Case, spaces, dashes and underscores are ignored."""
    if isinstance(choice, Likelihood):
        return choice
    if not isinstance(choice, str):
        raise TypeError(
            f"A likelihood is a name or a vpcca.likelihoods.Likelihood, not {choice!r}."
        )
    for name, kind in BY_NAME.items():
        if _letters(name) == _letters(choice):
            return kind()
    raise ValueError(f"Unknown likelihood {choice!r}. Choose from: {', '.join(BY_NAME)}.")


def _letters(name: str) -> str:
    return "".join(filter(str.isalpha, name.lower()))
