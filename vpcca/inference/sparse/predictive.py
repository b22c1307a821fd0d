"""The factors and forecasts of any rows, from a fitted guide."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from pyro import poutine
from scipy import stats
from torch import Tensor

from vpcca.guides.noise import stratified_normal
from vpcca.guides.sparse import SparseGuide
from vpcca.guides.sparse_cells import Summary
from vpcca.guides.sparse_rows import FactorPrior, Rows, row_posterior
from vpcca.inference.draws import Forecast
from vpcca.inference.sparse.regions import forecast_rows
from vpcca.model.batch import Batch
from vpcca.model.sparse import Parameters

MAX_COMPONENTS = 64  # of the draws of NUTS, where only an average over them is wanted
MEAN_DRAWS = 256
TEMPER_PER_FACTOR = 12.0
COVARIANCE_TRUST = 0.7
NOISE_POOLING = 0.4


class Component(NamedTuple):
    """The whole posterior of what rows share, or one draw of NUTS."""

    views: dict[str, Summary]
    prior: FactorPrior

    def rows(self, batch: Batch) -> Rows:
        return row_posterior(batch, self.views, self.prior)


def components(guide: SparseGuide, most: int = MAX_COMPONENTS) -> list[Component]:
    """The posterior as an equal mixture, in double precision."""
    if not guide.draws:
        return [Component(guide.summaries(torch.float64), guide.factor_prior())]
    flat = {site: draws.flatten(0, 1) for site, draws in guide.draws.items()}
    n_held = len(next(iter(flat.values())))
    return [_at_draw(guide, flat, index) for index in _evenly(min(most, n_held), n_held)]


def factor_means(guide: SparseGuide, batch: Batch) -> Tensor:
    """E[z | x], (rows, K)."""
    return torch.stack([_mean(part.rows(batch), part.prior) for part in components(guide)]).mean(0)


def posterior_draws(
    guide: SparseGuide, n_draws: int
) -> tuple[dict[str, Tensor], Callable[[Batch], Tensor]]:
    """Draws of the shared sites, and a function that draws a batch's factors to go with them.

    All are (chain, draw, ...). A chain of NUTS gives no more than it has.
    """
    if guide.draws:
        n_chains, n_held = next(iter(guide.draws.values())).shape[:2]
        chosen = _evenly(min(n_draws, n_held), n_held)
        draws = {site: values[:, chosen] for site, values in guide.draws.items()}
        flat = {site: values.flatten(0, 1) for site, values in draws.items()}
        parts, each = [_at_draw(guide, flat, i) for i in range(n_chains * len(chosen))], 1
    else:
        draws = {site: q.sample((1, n_draws)) for site, q in guide.posteriors().items()}
        parts, n_chains, each = components(guide), 1, n_draws

    def factors(batch: Batch) -> Tensor:
        normal = torch.randn(len(parts), each, len(batch), guide.model.n_factors).to(guide.device)
        pairs = zip(parts, normal, strict=True)
        drawn = torch.cat([_draw(p.rows(batch), p.prior, batch, n) for p, n in pairs])
        return drawn.unflatten(0, (n_chains, -1))

    return draws, factors


@torch.no_grad()
def calibrate(guide: SparseGuide, moment: Tensor, present: Tensor, at_limit: bool) -> None:
    """Measure how much caution forecasts need, from the rows' views and their factors' moment.

    A mean-field fit takes its own sharing of factors as certain. On real tables it then trusts a
    view too much about the others, the more so with many factors and few rows that have both, and
    it leaves correlations between factors that the prior denies. A fit that uses all the factors
    it may has also left structure in its residuals, so its cleanest features say less than their
    noise suggests.
    """
    n_views, n_factors = present.shape[1], len(moment)
    together = present.float().T @ present.float()
    n_paired = (together.sum() - together.trace()) / max(n_views * (n_views - 1), 1)
    guide.temper.copy_(1 + TEMPER_PER_FACTOR * n_factors / n_paired.clamp(min=n_factors))
    covariance = moment.to(guide.factor_covariance, copy=True)
    covariance.diagonal().clamp_(min=1)
    guide.factor_covariance.lerp_(covariance, COVARIANCE_TRUST)
    guide.noise_pooling.fill_(NOISE_POOLING * at_limit)


def rows_for(guide: SparseGuide, part: Component, batch: Batch, view: str) -> Rows:
    """The factors from which to forecast ``view``: with caution, where a row lacks that view."""
    views = {name: _pooled(s, float(guide.noise_pooling)) for name, s in part.views.items()}
    if guide.regions is not None:
        return forecast_rows(guide.regions, batch, views, view, part.prior, float(guide.temper))
    lacking = batch.has_cells
    if view in batch.views:
        lacking &= ~batch.views[view].present
    if guide.temper == 1 or not lacking.any():
        return row_posterior(batch, views, part.prior)
    prior = part.prior
    if prior.is_gaussian and prior.precision.count_nonzero() == len(prior.center):
        precision = torch.linalg.inv(guide.factor_covariance) / prior.spread.outer(prior.spread)
        prior = prior._replace(precision=precision)
    cautious = row_posterior(batch, views, prior, float(guide.temper))
    if lacking.all():
        return cautious
    plain = row_posterior(batch, views, part.prior)
    mean = torch.where(lacking[:, None], cautious.mean, plain.mean)
    return Rows(
        mean, torch.where(lacking[:, None, None], cautious.root, plain.root), plain.constrain
    )


def predictor_mean(guide: SparseGuide, batch: Batch, view: str) -> Tensor:
    """E[C z + μ | x], (rows, outputs)."""
    total, parts = torch.zeros(()), components(guide)
    for part in parts:
        factors = _mean(rows_for(guide, part, batch, view), part.prior)
        total = total + part.views[view].mean.predictor(factors, batch.covariates.to(factors))
    return total / len(parts)


def gaussian_interval(guide: SparseGuide, batch: Batch, view: str, level: float) -> Tensor:
    """The central interval of a Normal view under a mean-field guide, (2, rows, outputs).

    Its variance has the factors', the loadings' and the noise's. An uncertain noise level gives it
    the tails of a Student t.
    """
    (part,) = components(guide)
    _, mean, variance = part.views[view]
    rows, covariates = rows_for(guide, part, batch, view), batch.covariates.double()
    squares = rows.mean**2 + rows.root.square().sum(-1)
    spread = rows.variance_along(mean.loadings) + variance.predictor(squares, covariates**2)
    freedom = (mean.noise**2 / (2 * variance.noise)).clamp(1, 1e6).cpu()
    quantile = torch.from_numpy(stats.t.ppf((1 + level) / 2, freedom)).to(spread)
    normal = stats.norm.ppf((1 + level) / 2)
    half = (normal**2 * spread + quantile**2 * (mean.noise**2 - 2 * variance.noise).abs()).sqrt()
    center = mean.predictor(rows.mean, covariates)
    return torch.stack([center - half, center + half])


class Forecaster:
    """Draws of each view's predictor and noise.

    With ``common``, rows share their random numbers and only each cell's own law is right.
    Without, every row sees the same draws of the loadings, however the rows are split up.
    """

    def __init__(self, guide: SparseGuide, n_draws: int, common: bool) -> None:
        self.guide, self.n_draws, self.common = guide, n_draws, common
        self.parts = components(guide, min(n_draws, MAX_COMPONENTS) if common else n_draws)
        self.each = math.ceil(n_draws / len(self.parts))
        self.drawn = {}
        if not (common or guide.draws):
            values = {site: q().sample((n_draws,)) for site, q in guide.sites.items()}
            self.drawn = {view: guide.model.assemble(view, values) for view in guide.model.layouts}

    def __call__(self, batch: Batch, views: Sequence[str]) -> dict[str, Forecast]:
        normal = self._normal(len(batch), self.guide.model.n_factors)
        seed = int(torch.randint(2**31, ()))
        return {view: self._forecast(batch, view, normal, seed) for view in views}

    def _forecast(self, batch: Batch, view: str, normal: Tensor, seed: int) -> Forecast:
        predictors, noises = [], []
        for number, (part, numbers) in enumerate(
            zip(self.parts, normal.split(self.each), strict=True)
        ):
            rows = rows_for(self.guide, part, batch, view)
            with torch.random.fork_rng(range(torch.cuda.device_count())):
                torch.manual_seed(seed + number)  # a row with no cell has one z for all its views
                factors = _draw(rows, part.prior, batch, numbers)
            predictor, noise = self._given(factors, batch.covariates, view, part.views[view])
            predictors.append(predictor)
            noises.append(noise.expand(self.each, 1, predictor.shape[-1]))
        keep = _evenly(self.n_draws, len(normal))
        return Forecast(torch.cat(predictors)[keep], torch.cat(noises)[keep])

    def _given(
        self, factors: Tensor, covariates: Tensor, view: str, summary: Summary
    ) -> tuple[Tensor, Tensor]:
        if self.drawn:
            return self.drawn[view].predictor(factors, covariates), self.drawn[view].noise[:, None]
        mean, variance = (Parameters(*(part.float() for part in p)) for p in summary[1:])
        predictor = mean.predictor(factors, covariates)
        if self.guide.draws:
            return predictor, mean.noise
        spread = variance.predictor(factors**2, covariates**2).sqrt()
        predictor += spread * self._normal(len(covariates), predictor.shape[-1])
        wobble = variance.noise.sqrt() / mean.noise * self._normal(1, len(mean.noise))
        return predictor, mean.noise * wobble.exp()

    def _normal(self, n_rows: int, width: int) -> Tensor:
        n_draws, device = self.each * len(self.parts), self.guide.device
        if self.common:
            return stratified_normal(n_draws, width, device)
        return torch.randn(n_draws, n_rows, width, device=device)


def _at_draw(guide: SparseGuide, draws: Mapping[str, Tensor], index: int) -> Component:
    values = {site: value[index].to(guide.device) for site, value in draws.items()}
    with poutine.block(), poutine.condition(data=values):
        prior = FactorPrior.of(guide.model.priors["factors"]())
    return Component(guide.summaries_at({s: v.double() for s, v in values.items()}), prior)


def _mean(rows: Rows, prior: FactorPrior) -> Tensor:
    if prior.is_real:
        return rows.mean
    quantiles = torch.special.ndtri((torch.arange(MEAN_DRAWS) + 0.5) / MEAN_DRAWS).to(rows.mean)
    spread = rows.root.square().sum(-1).sqrt()
    return rows.constrain(rows.mean + spread * quantiles[:, None, None]).mean(0)


def _draw(rows: Rows, prior: FactorPrior, batch: Batch, normal: Tensor) -> Tensor:
    """z, (draws, rows, K). A row with no cell gets the prior itself, not a Gaussian near it."""
    factors = rows.constrain(rows.free(normal.double())).float()
    if prior.is_gaussian:
        return factors
    fresh = prior.distribution.sample(normal.shape[:2])
    return torch.where(batch.has_cells[:, None], factors, fresh)


def _pooled(view: Summary, share: float) -> Summary:
    """The view with each noise variance moved towards their mean."""
    if not view.likelihood.continuous:
        return view
    variance = view.mean.noise**2
    return view.with_noise(variance.lerp(variance.mean(), share).sqrt())


def _evenly(count: int, total: int) -> list[int]:
    return [index * total // count for index in range(count)]
