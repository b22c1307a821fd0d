"""The sparse model as a Pyro program: eq. 1 and 2 of Qu and Chen (2011)."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import pyro
import pyro.distributions as dist
import torch
import torch.nn.functional as F
from pyro import poutine
from torch import Tensor

from vpcca.model.batch import Batch, Reader
from vpcca.model.priors import PriorChoice, SitePrior
from vpcca.model.program import ModulesByName, Program
from vpcca.model.sparse_priors import ARD, GammaPrecision

OFFSET_SCALE = 3.0  # of intercepts and covariates' effects: wide, for standardised data
VIEW_DEFAULTS: dict[str, PriorChoice] = {"loadings": ARD(), "noise": GammaPrecision()}


class Parameters(NamedTuple):
    """What one view's rows share. Each part may have a leading axis of draws."""

    loadings: Tensor  # (outputs, K) C, with zeros in the columns that the view may not use
    offsets: Tensor  # (outputs, 1 + covariates) μ, and each covariate's effect
    noise: Tensor  # (outputs,) or (1,) standard deviations

    def predictor(self, factors: Tensor, covariates: Tensor) -> Tensor:
        """C z + μ + the covariates' effects, (..., rows, outputs)."""
        known = F.pad(covariates, (1, 0), value=1.0).expand(*factors.shape[:-1], -1)
        return torch.cat([factors, known], -1) @ torch.cat([self.loadings, self.offsets], -1).mT


def prior_sites(views: Iterable[str]) -> list[str]:
    """The names that ``priors`` may hold. ``loadings_<view>`` goes before ``loadings``."""
    return ["factors", *VIEW_DEFAULTS, *(f"{kind}_{v}" for v in views for kind in VIEW_DEFAULTS)]


def view_prior(priors: Mapping[str, PriorChoice], kind: str, view: str) -> PriorChoice:
    return priors.get(f"{kind}_{view}", priors.get(kind, VIEW_DEFAULTS[kind]))


def refuse_outer_plates() -> None:
    if poutine.runtime.get_plates():
        raise ValueError(
            "The sparse model takes one draw at a time, since its priors need not broadcast. "
            "Use vectorize_particles=False and Predictive(parallel=False), which are the defaults."
        )


class SparseModel(Program):
    """Each view is a linear map of the factors, seen through its likelihood.

    ``allowed`` is (views, K). A column that one view alone may use is one of the paper's private
    columns B. The other columns are its A, and their prior decides which views use them.
    """

    allowed: Tensor

    def __init__(
        self,
        reader: Reader,
        allowed: Tensor,
        priors: Mapping[str, PriorChoice],
        noise_by_view: bool,
    ) -> None:
        super().__init__(reader)
        self.layouts, n_covariates = reader.layouts, reader.n_covariates
        self.register_buffer("allowed", allowed)
        self.priors = ModulesByName({})
        self._add("factors", priors.get("factors", dist.Normal(0.0, 1.0)), self.n_factors)
        for view, layout in self.layouts.items():
            width, n_columns = layout.n_outputs, int(self.uses(view).sum())
            self._add(f"loadings_{view}", view_prior(priors, "loadings", view), width, n_columns)
            self._add(f"offsets_{view}", dist.Normal(0.0, OFFSET_SCALE), width, 1 + n_covariates)
            if layout.likelihood.has_noise:
                n_levels = 1 if noise_by_view else width
                self._add(f"noise_{view}", view_prior(priors, "noise", view), n_levels)

    def run(self, batch: Batch, weight: float = 1.0) -> None:
        refuse_outer_plates()
        values = self.sample_sites()
        factor_prior = self.priors["factors"]()
        with pyro.plate("rows", len(batch), dim=-1), poutine.scale(scale=weight):
            factors = pyro.sample("factors", factor_prior)
            for view, layout in self.layouts.items():
                likelihood, observed = layout.likelihood, batch.views.get(view)
                parameters = self.assemble(view, values)
                given = parameters.predictor(factors, batch.covariates), parameters.noise
                if observed is None:  # an absent view is drawn, and integrates to 1
                    pyro.sample(f"x_{view}", likelihood.rows(*given).mask(False))
                else:
                    rows = likelihood.rows(*given, observed.mask)
                    pyro.sample(f"x_{view}", rows, obs=likelihood.fill(observed))

    def sample_sites(self) -> dict[str, Tensor]:
        """Every view's loadings, offsets and noise, from their priors."""
        return {
            site: pyro.sample(site, prior())
            for site, prior in self.priors.items()
            if site != "factors"
        }

    def assemble(self, view: str, values: Mapping[str, Tensor]) -> Parameters:
        """One view's parameters from the values of their sites."""
        offsets = values[f"offsets_{view}"]
        noise = values.get(f"noise_{view}", offsets.new_ones(*offsets.shape[:-2], 1))
        return Parameters(self.in_all_columns(view, values[f"loadings_{view}"]), offsets, noise)

    def in_all_columns(self, view: str, values: Tensor, fill: float = 0.0) -> Tensor:
        """From (..., the view's own columns) to (..., K)."""
        if values.shape[-1] == self.n_factors:
            return values
        wide = values.new_full((*values.shape[:-1], self.n_factors), fill)
        return wide.masked_scatter(self.uses(view), values)

    def uses(self, view: str) -> Tensor:
        return self.allowed[list(self.layouts).index(view)]

    @property
    def n_factors(self) -> int:
        return self.allowed.shape[1]

    def _add(self, site: str, prior: PriorChoice, *shape: int) -> None:
        self.priors.names.append(site)
        self.priors.append(SitePrior(site, prior, shape, prefix=f"{site}_"))
