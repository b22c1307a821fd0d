"""The sparse model's guide, which holds the result of every solver."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import pyro
import torch
from pyro import poutine
from torch import Tensor
from torch.distributions import Distribution, Transform, biject_to

from vpcca.guides.hyper import HyperGuide
from vpcca.guides.mean_field import MeanField, check_support
from vpcca.guides.sparse_cells import Summary
from vpcca.guides.sparse_rows import FactorPrior, Rows, row_posterior
from vpcca.model.batch import Batch
from vpcca.model.priors import SitePrior
from vpcca.model.program import ModulesByName, Program
from vpcca.model.sparse import Parameters, SparseModel, refuse_outer_plates

POINT = 1e-12  # the standard deviation that stands for none, as its logarithm is what is kept


class Regions(NamedTuple):
    """A mixture of Gaussians over the training rows' factors."""

    weights: Tensor  # (regions,)
    means: Tensor  # (regions, K)
    covariances: Tensor  # (regions, K, K)


class SparseGuide(Program):
    """Mean-field on what the rows share, and `row_posterior` on each row's factors.

    It has no weights for any row, so it serves minibatches and new rows alike. After NUTS it also
    holds ``draws``, by site and shaped (chain, draw, ...), and the mean field has their moments.
    The three buffers, and ``regions``, are measured on the training rows for forecasts alone.
    """

    model: SparseModel
    factor_covariance: Tensor
    temper: Tensor
    noise_pooling: Tensor

    def __init__(self, model: SparseModel) -> None:
        super().__init__(model.reader)
        vars(self)["model"] = model  # not a submodule: its weights are the model's alone
        self.hyper = ModulesByName({s: HyperGuide(prior) for s, prior in model.priors.items()})
        supports = {s: check_support(s, self._typical(p)) for s, p in model.priors.items()}
        del supports["factors"]
        self.sites = ModulesByName(
            {site: MeanField(model.priors[site].shape, on) for site, on in supports.items()}
        )
        self.draws: dict[str, Tensor] = {}
        self.regions: Regions | None = None
        self.register_buffer("factor_covariance", torch.eye(model.n_factors))
        self.register_buffer("temper", torch.ones(()))
        self.register_buffer("noise_pooling", torch.zeros(()))

    def run(self, batch: Batch, weight: float = 1.0, rows: Rows | None = None) -> None:
        refuse_outer_plates()
        self.sample_shared()
        if rows is None:
            # q(z) is at its optimum for the rest, so no gradient needs to pass through it.
            with torch.no_grad():
                rows = row_posterior(batch, self.summaries(), self.factor_prior())
        with pyro.plate("rows", len(batch), dim=-1), poutine.scale(scale=weight):
            pyro.sample("factors", rows.distribution())

    def sample_shared(self) -> None:
        for _, hyper in self.hyper.items():
            hyper()
        for site, posterior in self.sites.items():
            pyro.sample(site, posterior())

    def posteriors(self) -> dict[str, Distribution]:
        """Of every site but the factors."""
        own = {site: posterior() for site, posterior in self.sites.items()}
        return own | {n: q for _, h in self.hyper.items() for n, q in h.posteriors().items()}

    def normals(self) -> Iterator[tuple[str, Tensor, Tensor, Transform]]:
        """The name, loc, log scale and map onto the support of every site but the factors."""
        for name, site in self.sites.items():
            yield name, site.loc, site.log_scale, biject_to(site.support)
        for _, hyper in self.hyper.items():
            supports = map(biject_to, hyper.supports.values())
            yield from zip(hyper.supports, hyper.locs, hyper.log_scales, supports, strict=True)

    @property
    def is_point(self) -> bool:
        """Whether this holds a point estimate, with no uncertainty about what the rows share."""
        return all(
            site.log_scale.exp().max() < 2 * POINT
            for name, site in self.sites.items()
            if name.startswith("offsets")
        )

    def factor_prior(self) -> FactorPrior:
        return FactorPrior.of(self._typical(self.model.priors["factors"]))

    def summaries(self, dtype: torch.dtype = torch.float32) -> dict[str, Summary]:
        """Each view's posterior means and variances."""
        moments = {site: posterior.moments() for site, posterior in self.sites.items()}
        means, variances = ({s: m[part].to(dtype) for s, m in moments.items()} for part in (0, 1))
        return {
            view: Summary(
                layout.likelihood, *(self.model.assemble(view, m) for m in (means, variances))
            )
            for view, layout in self.model.layouts.items()
        }

    def summaries_at(self, values: Mapping[str, Tensor]) -> dict[str, Summary]:
        """Each view's parameters at one value of the sites, with no variance."""
        summaries = {}
        for view, layout in self.model.layouts.items():
            point = self.model.assemble(view, values)
            zeros = Parameters(*map(torch.zeros_like, point))
            summaries[view] = Summary(layout.likelihood, point, zeros)
        return summaries

    def _typical(self, prior: SitePrior) -> Distribution:
        return self.hyper[prior.site].typical(prior)
