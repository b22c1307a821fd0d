"""The sparse model as a scikit-learn estimator."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import check_is_fitted
from torch import Tensor, nn

from vpcca.data import Dataset, Schema, Views
from vpcca.estimators import labelled, sparse_results
from vpcca.estimators.base import MultiViewEstimator
from vpcca.estimators.checks import MAX_DRAW_BYTES, check_count, check_positive
from vpcca.estimators.engine import MEAN_DRAWS, Forecaster
from vpcca.estimators.sparse_checks import all_normal, check_priors, check_size, obstacle
from vpcca.estimators.sparse_solvers import Problem
from vpcca.guides.sparse import Regions, SparseGuide
from vpcca.inference.draws import joined
from vpcca.inference.monitor import Monitor
from vpcca.inference.runtime import RandomState, choose_device
from vpcca.inference.sparse import evidence, predictive
from vpcca.model.batch import Batch, rows_per_chunk
from vpcca.model.likelihoods import Normal, StudentT
from vpcca.model.priors import PriorChoice, check_names
from vpcca.model.sparse import SparseModel

METHODS = "auto", "variational", "map", "svi", "nuts"
MAX_REGIONS = 256


class SparsePCCA(MultiViewEstimator):
    """Linear factors that all views share, that some share, or that one keeps to itself.

    The model is that of Qu and Chen (2011). It finds the number of factors, and which views use
    each, from the data.

    Parameters
    ----------
    n_factors
        The most factors that any view may use. By default the limit grows while all are in use.
    n_private
        The most further factors for each view that it alone may use. Private factors are found
        without this, among the others.
    n_regions
        Above 1, forecasts come from up to this many regions of the factors, each with its own
        linear map between the views. Try 32 where rows lie along curves or in clusters.
    method
        ``"variational"`` is closed form, and ``"map"`` is the paper's point estimate. ``"svi"``
        and ``"nuts"`` serve any prior and likelihood. ``"auto"`` is the closed form where the
        priors and likelihoods allow it, and else SVI.
    priors
        By site: ``factors``, ``loadings`` and ``noise`` (a standard deviation), or
        ``loadings_<view>`` and ``noise_<view>`` for one view. They describe standardised data.
    likelihoods
        By view: a name or a `vpcca.likelihoods.Likelihood`. The default is Normal.
    scale, noise
        Whether each ``"feature"`` or each ``"view"`` has its own scaling, and its own noise level.
        The default is by feature, and by view for ``"map"``.
    alpha
        The α of the paper's eq. 7, for ``"map"``. Its a and b are `vpcca.priors.GammaPrecision`'s.
    max_iter
        The most sweeps or steps, or the draws of each chain of NUTS. The default suits the method.
    tol
        When to stop: a sweep's share of all the bound's gain (``"variational"``), the relative
        change in the reconstruction (``"map"``), or the gain in nats a cell (``"svi"``).
    n_chains
        Of NUTS.
    learning_rate, num_particles
        Of SVI.
    warm_start
        Whether `fit` goes on from the last fit.
    device
        For the products with the data, SVI, NUTS and predictions. The default is CUDA when it
        is present.

    Attributes
    ----------
    model_, guide_
        The Pyro programs.
    method_
        The method that ``method`` came to.
    history_, converged_
        The bound or objective of a row after each sweep or window of steps, and how it ended.
    """

    model_: SparseModel
    guide_: SparseGuide

    def __init__(
        self,
        n_factors: int | None = None,
        *,
        n_private: int = 0,
        n_regions: int = 1,
        method: str = "auto",
        priors: Mapping[str, PriorChoice] | None = None,
        likelihoods: Mapping[str, Any] | None = None,
        scale: str | None = None,
        noise: str | None = None,
        alpha: float = 1e-3,
        max_iter: int | None = None,
        tol: float | None = None,
        n_chains: int = 2,
        learning_rate: float = 0.05,
        num_particles: int = 1,
        warm_start: bool = False,
        device: str | None = None,
        progress: bool = True,
        random_state: RandomState = None,
    ) -> None:
        self.n_factors = n_factors
        self.n_private = n_private
        self.n_regions = n_regions
        self.method = method
        self.priors = priors
        self.likelihoods = likelihoods
        self.scale = scale
        self.noise = noise
        self.alpha = alpha
        self.max_iter = max_iter
        self.tol = tol
        self.n_chains = n_chains
        self.learning_rate = learning_rate
        self.num_particles = num_particles
        self.warm_start = warm_start
        self.device = device
        self.progress = progress
        self.random_state = random_state

    @property
    def variance_explained_(self) -> pd.DataFrame:
        """The fraction of each view's variance that each active factor explains."""
        check_is_fitted(self)
        return self._by_factor_and_view(self._structure.explained)

    @property
    def active_(self) -> pd.DataFrame:
        """Which views use each factor: all of them, some, or one alone."""
        check_is_fitted(self)
        return self._by_factor_and_view(self._structure.active)

    @property
    def loadings_(self) -> dict[str, pd.DataFrame]:
        """By view, features × active factors: the change in a feature, in its own units, for one
        unit of a factor. For a discrete view it is the change in the logit or the log rate."""
        check_is_fitted(self)
        tables = {}
        for name, summary in self.guide_.summaries().items():
            view = self.schema_.view(name)
            values = sparse_results.in_user_units(view, self._active(summary.mean.loadings))
            _, labels = sparse_results.output_labels(view)
            tables[name] = pd.DataFrame(values, labels, self._latent_names())
        return tables

    @property
    def noise_(self) -> dict[str, pd.Series]:
        """Each feature's noise level in its own units, for the views whose likelihood has one."""
        check_is_fitted(self)
        levels = {}
        for name, summary in self.guide_.summaries().items():
            if summary.likelihood.has_noise:
                view = self.schema_.view(name)
                values = sparse_results.in_user_units(view, summary.mean.noise)
                levels[name] = pd.Series(values, sparse_results.output_labels(view)[1], name=name)
        return levels

    def _check_settings(self) -> None:
        check_count("n_factors", self.n_factors, optional=True)
        check_count("n_private", self.n_private, minimum=0)
        check_count("n_regions", self.n_regions)
        if self.n_regions > MAX_REGIONS:
            raise ValueError(f"n_regions can be at most {MAX_REGIONS}, not {self.n_regions}.")
        check_count("max_iter", self.max_iter, optional=True)
        check_count("n_chains", self.n_chains)
        check_count("num_particles", self.num_particles)
        check_positive("alpha", self.alpha)
        check_positive("learning_rate", self.learning_rate)
        check_positive("tol", self.tol, optional=True, or_zero=True)
        check_names([self.method], METHODS, "method")
        for setting in "scale", "noise":
            check_names([self._by(setting)], ("feature", "view"), setting)
        if self.method == "map" and self._by("noise") != "view":
            raise ValueError("method='map' has one noise level a view, so noise must be 'view'.")

    def _check_priors(self, schema: Schema) -> None:
        check_priors(schema, self.priors or {}, self.method, self.n_regions)

    def _learn_schema(self, views: Any, covariates: Any) -> Schema:
        views = Views(views)
        check_size(self.method, *views.shape)  # before the first pass over them
        return Schema.learn(views, covariates, self.likelihoods, self._by("scale"))

    def _build(self, data: Dataset) -> tuple[SparseModel, SparseGuide]:
        guide = self._problem(data, None, Monitor(self.progress)).untrained()
        return guide.model, guide

    def _fit(self, data: Dataset, start: Self | None, monitor: Monitor) -> None:
        check_size(self.method, len(data), self._n_cells())
        guide, self.converged_ = self._problem(data, start, monitor).solve()
        self._adopt(guide.model, guide)
        if not (self.converged_ or monitor.interrupted):
            message = (
                f"method={self.method_!r} has not converged. "
                "Raise max_iter, or fit again with warm_start=True."
            )
            warnings.warn(message, ConvergenceWarning, stacklevel=3)

    def _problem(self, data: Dataset, start: Self | None, monitor: Monitor) -> Problem:
        self._check_priors(self.schema_)
        settings = self.get_params(deep=False)
        if start is not None and start._n_private != self.n_private:
            raise ValueError("A fit cannot go on with another n_private. Fit a new estimator.")
        by_view, device = self._by("noise") == "view", choose_device(self.device)
        earlier = None if start is None else start.guide_
        return Problem(data, settings, self._method(), by_view, device, monitor, earlier)

    def _adopt(self, model: SparseModel, guide: SparseGuide) -> None:
        super()._adopt(model, guide)
        self.method_, self._n_private = self._method(), self.n_private
        self._structure = sparse_results.structure(guide)

    def _state(self) -> dict[str, Tensor]:
        state = nn.ModuleDict({"model": self.model_, "guide": self.guide_}).state_dict()
        state |= {f"draws.{site}": draws for site, draws in self.guide_.draws.items()}
        regions = self.guide_.regions._asdict() if self.guide_.regions else {}
        return {**state, **{f"regions.{name}": part for name, part in regions.items()}}

    def _restore(self, state: dict[str, Tensor], choices: Mapping[str, Any]) -> None:
        by_view = self._by("noise") == "view"
        model = SparseModel(self.schema_, state["model.allowed"], self.priors or {}, by_view)
        guide = SparseGuide(model)
        state = dict(state)
        guide.draws, regions = (
            {key.removeprefix(kind): state.pop(key) for key in list(state) if key.startswith(kind)}
            for kind in ("draws.", "regions.")
        )
        guide.regions = Regions(**regions) if regions else None
        pair = nn.ModuleDict({"model": model, "guide": guide})
        pair.load_state_dict(state)
        pair.to(choose_device(self.device))
        self._adopt(model, guide)

    def _latent_names(self) -> list[str]:
        return [f"factor{number + 1}" for number in range(len(self._structure.columns))]

    def _latent_width(self) -> int:
        return self.model_.n_factors

    def _latent_means(self, batch: Batch) -> Tensor:
        return self._active(predictive.factor_means(self.guide_, batch))

    def _posterior(self, data: Dataset, n_draws: int) -> dict[str, Tensor]:
        self._check_loadings_fit(n_draws)
        shared, draw = predictive.posterior_draws(self.guide_, n_draws)
        parts = ({"factors": self._active(draw(batch))} for batch in self._chunks(data, 1))
        factors = torch.from_numpy(joined(parts, len(data), axis=2)["factors"])
        return {"factors": factors} | {site: self._shown(site, x) for site, x in shared.items()}

    def _shown(self, site: str, values: Tensor) -> Tensor:
        """Draws of a site with the active factors alone, and with all the user's columns."""
        view, axes = sparse_results.describe(self.model_, site)
        if "factor" in axes:
            own = site == f"loadings_{view}"
            values = self._active(self.model_.in_all_columns(view, values, 0 if own else np.nan))
        if "feature" in axes:
            axis = axes.index("feature") - len(axes)
            values = sparse_results.by_output(self.schema_.view(view), values, axis)
        return values

    def _site_axes(self, site: str) -> labelled.Axes:
        view, axes = sparse_results.describe(self.model_, site)
        known = {
            "row": ("row", None),
            "factor": ("factor", self._latent_names()),
            "offset": ("offset", ["intercept", *self.schema_.covariate_names]),
            "feature": sparse_results.output_labels(self.schema_.view(view)),
        }
        return dict(known[axis] for axis in axes)

    def _forecaster(self, n_draws: int, common: bool) -> Forecaster:
        if not common:
            self._check_loadings_fit(n_draws)
        return predictive.Forecaster(self.guide_, n_draws, common)

    def _log_evidence(self, batch: Batch, n_draws: int) -> Tensor:
        weights = evidence.log_weights(self.guide_, batch, n_draws)
        return weights.logsumexp(0) - np.log(len(weights))

    def _log_weights(self, batch: Batch, n_draws: int) -> Tensor | None:
        weights = evidence.log_weights(self.guide_, batch, n_draws)
        return weights if len(weights) > 1 else None

    def _mean(self, batch: Batch, view: str) -> Tensor:
        if type(self.schema_.view(view).likelihood) in (Normal, StudentT):
            return predictive.predictor_mean(self.guide_, batch, view)
        return self._in_parts(batch, partial(super()._mean, view=view), MEAN_DRAWS)

    def _interval(self, batch: Batch, view: str, level: float, n_draws: int) -> Tensor:
        draw = partial(super()._interval, view=view, level=level, n_draws=n_draws)
        prior, is_normal = (
            self.guide_.factor_prior(),
            self.schema_.view(view).likelihood == Normal(),
        )
        if self.guide_.draws or not (is_normal and prior.is_real):
            return self._in_parts(batch, draw, n_draws)
        ends = predictive.gaussian_interval(self.guide_, batch, view, level)
        if not prior.is_gaussian and (blank := ~batch.has_cells).any():
            ends[:, blank] = self._in_parts(batch[blank], draw, n_draws).to(ends)
        return ends

    def _by_rows(
        self, data: Dataset, compute: Callable[[Batch], Tensor | np.ndarray], n_draws: int = 1
    ) -> np.ndarray:
        """Most results need no draws, so those that do cut their batch further."""
        return super()._by_rows(data, compute)

    def _in_parts(self, batch: Batch, compute: Callable[[Batch], Tensor], n_draws: int) -> Tensor:
        """(..., rows, features) from so few rows at a time that their common draws fit."""
        size, parts = self._chunk_rows(n_draws), []
        for start in range(0, len(batch), size):
            torch.manual_seed(0)
            parts.append(compute(batch[start : start + size]))
        return torch.cat(parts, -2)

    def _chunk_rows(self, n_draws: int, complete: bool = False) -> int:
        """Each row may need its own K × K covariance. A shared one costs as much as K rows."""
        size, n_factors = super()._chunk_rows(n_draws), self._latent_width()
        if complete and n_draws == 1 and self._shares_covariance():
            return max(size, 2 * n_factors)
        return min(size, rows_per_chunk(n_factors**2))

    def _shares_covariance(self) -> bool:
        """Whether all rows without holes have the same covariance of their factors."""
        is_gaussian = all_normal(self.schema_) and self.guide_.factor_prior().is_gaussian
        return is_gaussian and self.guide_.regions is None

    def _check_loadings_fit(self, n_draws: int) -> None:
        most = MAX_DRAW_BYTES // (4 * self._n_cells() * self.model_.n_factors)
        if n_draws > most:
            raise ValueError(
                f"Only {most:,} draws of these loadings fit in memory, not {n_draws:,}."
            )

    def _method(self) -> str:
        if self.method != "auto":
            return self.method
        return "svi" if obstacle(self.schema_, self.priors or {}) else "variational"

    def _by(self, setting: str) -> str:
        choice = getattr(self, setting)
        return ("view" if self.method == "map" else "feature") if choice is None else choice

    def _active(self, values: Tensor) -> Tensor:
        return values[..., torch.from_numpy(self._structure.columns)]

    def _by_factor_and_view(self, values: np.ndarray) -> pd.DataFrame:
        return pd.DataFrame(values, self._latent_names(), list(self.schema_.views), copy=True)
