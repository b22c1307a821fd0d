"""Forecasts from a mixture of Gaussians over the factors, in place of their one Gaussian prior.

Rows that lie along a curve, such as the poses of a stride, fill little of the prior. Each region
of them has its own mean and covariance, so one view predicts another by a linear map that changes
from region to region.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import torch
from sklearn.cluster import KMeans
from torch import Tensor

from vpcca.guides.sparse import Regions, SparseGuide
from vpcca.guides.sparse_cells import Evidence, Message, Summary, weighted_message
from vpcca.guides.sparse_rows import FactorPrior, Rows, covariance_root, row_posterior
from vpcca.model.batch import Batch, Observed

MIN_ROWS = 5  # to a region
OVERLAP = 0.5  # of the mean squared distance to a centre: the scale on which regions share rows
POOLING = 0.001  # of the covariance of all rows, so that no region rules a direction out
WIDENING = 0.3  # how far a forecast's covariance moves to what one Gaussian would give
DISTRUST = 0.5  # of a view's forecast variance: the most that is added to its seen cells' noise


@torch.no_grad()
def find(guide: SparseGuide, batches: Iterable[Batch], most: int) -> Regions:
    """Cluster the rows by their reconstructions, and take each cluster's moments."""
    views, prior = guide.summaries(torch.float64), guide.factor_prior()
    means, doubt = [], torch.zeros(())
    for batch in batches:
        rows = row_posterior(batch.to(guide.device), views, prior)
        means.append(rows.mean.cpu())
        doubt = doubt + (rows.root @ rows.root.mT).expand(len(batch), -1, -1).sum(0).cpu()
    factors = torch.cat(means)
    loadings = torch.cat([view.mean.loadings for view in views.values()]).cpu()
    places = factors @ torch.linalg.qr(loadings, mode="r").R.T
    count = max(min(most, len(places.unique(dim=0)) // MIN_ROWS), 1)
    search = KMeans(count, n_init=1, random_state=int(torch.randint(2**31, ())))
    squares = torch.from_numpy(search.fit_transform(places.numpy())) ** 2
    shares = (-squares / (OVERLAP * squares.amin(1).mean() + 1e-12)).softmax(1).T
    centers = shares @ factors / shares.sum(1, keepdim=True)
    scatter = [factors.T.cov(correction=0, aweights=share) for share in shares]
    covariances = torch.stack(scatter).view(count, *doubt.shape) + doubt / len(factors)
    return Regions(shares.mean(1), centers, covariances)


def forecast_rows(
    regions: Regions,
    batch: Batch,
    views: Mapping[str, Summary],
    view: str,
    prior: FactorPrior,
    temper: float,
) -> Rows:
    """The factors from which to forecast ``view``.

    The other views choose among the regions, and the mixture that they leave is matched by one
    Gaussian. The seen cells of ``view`` then update that.
    """
    like = views[view].mean.loadings
    regions = Regions(*(part.to(like) for part in regions))
    precision, linear = Evidence.of(batch.without(view), views, temper).message
    precision = precision.view(-1, *precision.shape[-2:])
    whole = matched(regions.weights[:, None], regions.means[:, None], regions.covariances[:, None])
    pooled = regions._replace(covariances=regions.covariances.lerp(whole[1], POOLING))
    mean, covariance = mixture_posterior(pooled, Message(precision, linear))
    covariance = covariance.lerp(_inverse(precision + _inverse(whole[1])), WIDENING)
    if view not in batch.views:
        return Rows(mean, torch.linalg.cholesky(covariance), prior.constrain)
    own = _own_message(views[view], batch.views[view], batch.covariates.to(like), covariance)
    root = covariance_root(_inverse(covariance) + own.precision)
    surprise = own.linear[:, None] - mean[:, None] @ own.precision
    return Rows(mean + (surprise @ root @ root.mT)[:, 0], root, prior.constrain)


def mixture_posterior(regions: Regions, message: Message) -> tuple[Tensor, Tensor]:
    """The exact mean (rows, K) and covariance (rows, K, K) of z under the mixture as its prior."""
    inverses = _inverse(regions.covariances)
    pulls = (inverses @ regions.means[..., None])[..., 0]
    offsets = (pulls * regions.means).sum(1) + regions.covariances.logdet()

    def solve(precision: Tensor, linear: Tensor) -> tuple[Tensor, Tensor]:
        lower = torch.linalg.cholesky(inverses[:, None] + precision)
        covariances, total = torch.cholesky_inverse(lower), pulls[:, None] + linear
        means = torch.einsum("mnij,mnj->mni", covariances, total)
        log_volume = lower.diagonal(dim1=-2, dim2=-1).log().sum(-1)
        log_evidence = ((means * total).sum(-1) - offsets[:, None]) / 2 - log_volume
        weights = (regions.weights.log()[:, None] + log_evidence).softmax(0)
        return matched(weights, means, covariances)

    if len(message.precision) == 1:
        return solve(*message)
    # Each row has its own covariance in each region, so only a few rows fit in memory.
    parts = map(solve, *(part.chunk(len(pulls)) for part in message))
    means, covariances = map(torch.cat, zip(*parts, strict=True))
    return means, covariances


def matched(weights: Tensor, means: Tensor, covariances: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's mixture as one mean and covariance. The axes are (regions, rows, ...)."""
    mean = torch.einsum("mn,mni->ni", weights, means)
    between = torch.einsum("mni,mnj->nij", weights[..., None] * (means - mean), means - mean)
    return mean, torch.einsum("mn,mnij->nij", weights, covariances) + between


def _own_message(
    view: Summary, observed: Observed, covariates: Tensor, covariance: Tensor
) -> Message:
    """What a view's seen cells say. The fewer they are, the less each is trusted.

    A region knows only the ways in which its training rows varied. A few cells of a row that
    differs in another way would be read as a long step along those, where many cells check each
    other.
    """
    loadings, _, noise = view.mean
    seen = observed.masked(torch.ones_like(observed.values)).to(noise)
    variance = (covariance * (loadings.T @ loadings)).sum((1, 2)) / len(loadings)
    extra = DISTRUST * (1 - seen.mean(1)) ** 2 * variance
    return weighted_message(view, observed, covariates, seen / (noise**2 + extra[:, None]))


def _inverse(matrices: Tensor) -> Tensor:
    return torch.cholesky_inverse(torch.linalg.cholesky(matrices))
