"""What both estimators do, written once over a few hooks."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Mapping
from os import PathLike
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
import xarray as xr
from pyro import poutine
from sklearn.base import TransformerMixin, clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from vpcca.estimators import labelled
from vpcca.estimators.checks import (
    check_by_name,
    check_cells_fit,
    check_count,
    check_draws_fit,
    check_level,
)
from vpcca.estimators.engine import Engine
from vpcca.inference.monitor import Callback, Monitor
from vpcca.inference.runtime import RandomState, as_seed, isolated, join_processes
from vpcca.model.batch import Batch
from vpcca.model.likelihoods import Categorical
from vpcca.model.priors import PriorChoice

INTERVAL_DRAWS = 512


class MultiViewEstimator(TransformerMixin, Engine, auto_wrap_output_keys=None):  # type: ignore[call-arg]
    """The methods of `DeepPCCA` and `SparsePCCA`.

    ``views`` is a `Views`, or anything that makes one. After the fit, any subset of the views will
    do, and NaN marks a missing cell.
    """

    def fit(
        self,
        views: Any,
        y: None = None,
        covariates: Any = None,
        callback: Callback | None = None,
        checkpoint: str | PathLike[str] | None = None,
    ) -> Self:
        """Fit the model. ``y`` is ignored. Ctrl-C stops early and leaves a usable fit.

        ``callback(record, total)`` is called with each new row of ``history_``, and may raise
        `KeyboardInterrupt` to stop. With ``checkpoint``, the fit writes its progress to that file,
        and the same call resumes from it.
        """
        check_by_name(vars(self))
        self._check_settings()
        if isinstance(y, pd.DataFrame | Mapping) and covariates is None:
            message = "fit ignores its second argument, y. Pass covariates as covariates=table."
            warnings.warn(message, stacklevel=2)
        start = self if self.warm_start and self.__sklearn_is_fitted__() else self._start
        join_processes()
        # The work is done on a copy, so that an error leaves the earlier fit whole.
        fit = self._frozen_copy()
        if start is None:
            fit.schema_ = self._learn_schema(views, covariates)
        else:
            fit.schema_ = start.schema_
            start._check_same_likelihoods(self.likelihoods)
        data = fit.schema_.read(views, covariates)
        if lacking := [view for view in fit.schema_.views if not data.present(view).any()]:
            raise ValueError(f"A fit needs every view, but no row has {lacking[0]!r}.")
        seed, checkpoints = self._agreed_start(data, start, checkpoint)
        monitor = Monitor(self.progress, callback, checkpoints)
        with isolated(seed), torch.enable_grad():
            fit._fit(data, start, monitor)
        earlier = self.history_.to_dict("records") if start is self else []
        fit.history_ = pd.DataFrame([*earlier, *monitor.records]).rename_axis("step")
        fit.converged_ = fit.converged_ and not monitor.interrupted
        self.__dict__.update(vars(fit), _start=None)
        if monitor.interrupted:
            message = "The fit was interrupted. It is usable, and goes on with warm_start=True."
            warnings.warn(message, ConvergenceWarning, stacklevel=2)
        return self

    def fit_transform(self, views: Any, y: None = None, covariates: Any = None) -> Any:
        return self.fit(views, covariates=covariates).transform(views, covariates=covariates)

    def transform(self, views: Any, covariates: Any = None) -> Any:
        """The posterior mean of the latents, (rows, latents)."""
        data = self._read(views, covariates)
        return self._as_output(self._by_rows(data, self._latent_means), self._latent_names(), data)

    def predict(self, views: Any, view: str, covariates: Any = None) -> Any:
        """The predictive mean of ``view``, in its own units and shape.

        Every cell given is used. So leave ``view`` out of ``views`` to predict it from the others,
        and leave it in to reconstruct it. A categorical view gives its most probable labels.
        """
        rows = self._given(views, covariates)
        check_cells_fit(len(rows), self._n_columns(view))
        data = self._read(rows)
        return data.label(view, self._predicted(data, view))

    def predict_interval(
        self, views: Any, view: str, level: float = 0.9, covariates: Any = None
    ) -> tuple[Any, Any]:
        """The lower and upper ends of each cell's central predictive interval, noise included."""
        rows = self._given(views, covariates)
        check_cells_fit(len(rows), 2 * self._n_columns(view))
        check_level(level)
        if isinstance(self.schema_.view(view).likelihood, Categorical):
            raise ValueError(f"View {view!r} holds labels, which have no order and no interval.")
        data = self._read(rows)
        ends = self._intervals(data, view, level, max(INTERVAL_DRAWS, int(8 / (1 - level))))
        return data.label(view, ends[:, 0]), data.label(view, ends[:, 1])

    def impute(self, views: Any, covariates: Any = None) -> dict[str, Any]:
        """Every view, with missing cells predicted and observed cells unchanged."""
        rows = self._given(views, covariates)
        check_cells_fit(len(rows), self._n_columns())
        data = self._read(rows)
        return {
            view: data.fill(view, self._predicted(data, view, holes_only=True))
            for view in self.schema_.views
        }

    def score_samples(
        self, views: Any, covariates: Any = None, n_draws: int | None = None
    ) -> np.ndarray:
        """Each row's log p(observed cells), in the data's units.

        It is exact where the model allows, and else importance-sampled with ``n_draws`` draws:
        by default 256, or 64 for a deep fit of tables.
        """
        check_count("n_draws", n_draws, optional=True)
        data = self._read(views, covariates)
        n_draws = n_draws or self._score_draws

        def score(batch: Batch) -> Tensor:
            evidence = self._log_evidence(batch, n_draws).cpu().double()
            return evidence + self.schema_.log_jacobian(batch.to("cpu"))

        return self._by_rows(data, score, n_draws)

    def score(
        self, views: Any, y: None = None, covariates: Any = None, n_draws: int | None = None
    ) -> float:
        """The mean of `score_samples`."""
        return float(self.score_samples(views, covariates, n_draws).mean())

    def sample_posterior(
        self,
        views: Any,
        n_draws: int = 500,
        covariates: Any = None,
        random_state: RandomState = None,
    ) -> xr.Dataset:
        """Posterior draws of every latent site, with dimensions (chain, draw, ...)."""
        rows = self._given(views, covariates)
        check_draws_fit(n_draws, len(rows), 4 * self._latent_width())
        data = self._read(rows)
        with self._drawing(random_state):
            return labelled.sites(self._posterior(data, n_draws), self._site_axes, data)

    def sample_predictive(
        self,
        views: Any,
        n_draws: int = 500,
        covariates: Any = None,
        random_state: RandomState = None,
        noise: bool = True,
    ) -> xr.Dataset:
        """Posterior predictive draws of every view, with dimensions (chain, draw, row, ...).

        Without ``noise``, each draw is the likelihood's mean: a clean image, or an expected count.
        """
        rows = self._given(views, covariates)
        check_draws_fit(n_draws, len(rows), 8 * self._n_columns())
        data = self._read(rows)
        with self._drawing(random_state):
            return labelled.cells(self._draw_cells(data, n_draws, noise), data)

    def sample(
        self, n_rows: int = 1, covariates: Any = None, random_state: RandomState = None
    ) -> dict[str, Any]:
        """New rows from the generative model. Covariates are at their mean unless given."""
        check_is_fitted(self)
        check_count("n_rows", n_rows)
        check_cells_fit(n_rows, self._n_columns())
        data = self.schema_.blank(n_rows, covariates)
        with self._drawing(random_state):
            cells = self._draw_cells(data, 1)
        return {view: data.label(view, drawn) for view, (drawn,) in cells.items()}

    def sample_prior(
        self,
        views: Any,
        n_draws: int = 100,
        covariates: Any = None,
        random_state: RandomState = None,
    ) -> xr.Dataset:
        """Prior draws of every latent site and every view. This needs no fit.

        ``views`` gives the rows, shapes and units. What has no prior, such as a decoder, is as
        fitted, or as it would be when a fit starts.
        """
        fit = self
        if not self.__sklearn_is_fitted__():
            fit = self._with_programs(*self.build(views, covariates))
        rows = fit._given(views, covariates)
        check_draws_fit(n_draws, len(rows), 8 * (fit._n_columns() + fit._latent_width()))
        data = fit._read(rows)
        with fit._drawing(random_state):
            batch = Batch({}, data.covariates).to(fit._device)
            traces = (poutine.trace(fit.model_).get_trace(batch) for _ in range(n_draws))
            return labelled.prior(traces, fit._shown, fit._site_axes, data)

    def with_priors(self, **priors: PriorChoice) -> Self:
        """A new estimator with these priors, whose `fit` starts from this one's, if it has one."""
        new = clone(self)
        new.priors = {**(self.priors or {}), **priors}
        check_by_name(vars(new))
        new._start = copy.copy(self) if self.__sklearn_is_fitted__() else self._start
        if new._start is not None:
            new._check_priors(new._start.schema_)
        return new

    def build(self, views: Any, covariates: Any = None) -> tuple[Any, Any]:
        """An untrained model and guide for these views, as ordinary Pyro callables."""
        check_by_name(vars(self))
        self._check_settings()
        fit = copy.copy(self)
        fit.schema_ = self._learn_schema(views, covariates)
        with isolated(as_seed(self.random_state)):
            model, guide = fit._build(fit.schema_.read(views, covariates))
        guide.settings = self.get_params(deep=False)
        return model, guide

    @classmethod
    def from_pyro(cls, model: Any, guide: Any) -> Self:
        """An estimator around a copy of a pair that `build` gave and you trained."""
        if not hasattr(guide, "settings") or set(guide.settings) != set(cls().get_params()):
            raise TypeError(f"from_pyro takes the model and guide that {cls.__name__}.build gave.")
        return cls(**guide.settings)._with_programs(*copy.deepcopy((model, guide)))

    def save(self, path: str | PathLike[str]) -> None:
        """Write the fit to one file, which `vpcca.load` opens. Only rank 0 writes."""
        from vpcca.saving import save

        save(self, path)

    def get_feature_names_out(self, input_features: None = None) -> np.ndarray:
        """The names of the columns of `transform`."""
        check_is_fitted(self)
        return np.array(self._latent_names(), dtype=object)

    def set_output(self, *, transform: str | None = None) -> Self:
        """With ``transform="pandas"``, `transform` gives a table with the rows' labels."""
        # scikit-learn's own wrapper would drop the labels, as it finds them only on a DataFrame.
        if transform not in (None, "default", "pandas"):
            raise ValueError(f"transform must be 'default' or 'pandas', not {transform!r}.")
        if transform is not None:
            self._sklearn_output_config = {"transform": transform}
        return self

    def __repr__(self, N_CHAR_MAX: int = 700) -> str:
        from vpcca.pages import fit_text

        return f"{super().__repr__(N_CHAR_MAX)}\n{fit_text(self)}".rstrip()

    def _html_repr(self) -> str:
        """What scikit-learn shows in a notebook."""
        from vpcca.pages import fit_html

        return fit_html(self)
