"""The hooks that an estimator fills in, and the machinery that runs them over rows."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import is_dataclass
from os import PathLike
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from sklearn import get_config
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from vpcca.data import Dataset, Schema, Views
from vpcca.estimators import labelled
from vpcca.estimators.identity import identify
from vpcca.inference.checkpoints import Checkpoints
from vpcca.inference.draws import Forecast, central_interval, joined
from vpcca.inference.monitor import Monitor, progress_bar
from vpcca.inference.runtime import RandomState, as_seed, choose_device, isolated
from vpcca.model import ranks
from vpcca.model.batch import Batch, rows_per_chunk, total_outputs
from vpcca.model.likelihoods import Categorical, as_likelihood
from vpcca.model.priors import PriorChoice

Forecaster = Callable[[Batch, Sequence[str]], dict[str, Forecast]]

MEAN_DRAWS = 64


class Engine(BaseEstimator, ABC):
    """What the public methods of `vpcca.estimators.base` stand on."""

    priors: Mapping[str, PriorChoice] | None
    likelihoods: Mapping[str, Any] | None
    warm_start: bool
    device: str | None
    progress: bool
    random_state: RandomState

    schema_: Schema
    model_: Any
    guide_: Any
    history_: pd.DataFrame
    converged_: bool
    _fitted_settings: dict[str, Any]

    _start: Self | None = None  # what `with_priors` hands on; `clone` leaves it behind

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    # What each estimator fills in. Batches arrive on `_device`, inside `isolated` and `no_grad`.

    @abstractmethod
    def _check_settings(self) -> None:
        """Raise if a constructor argument is wrong."""

    @abstractmethod
    def _check_priors(self, schema: Schema) -> None:
        """Raise if ``priors`` names an unknown site, or holds a prior that cannot be served."""

    @abstractmethod
    def _build(self, data: Dataset) -> tuple[Any, Any]:
        """An untrained model and guide. The model keeps ``schema_`` as its ``reader``."""

    @abstractmethod
    def _fit(self, data: Dataset, start: Self | None, monitor: Monitor) -> None:
        """Set ``model_``, ``guide_`` and ``converged_``, and leave ``start`` as it is."""

    @abstractmethod
    def _latent_names(self) -> list[str]: ...

    @abstractmethod
    def _latent_means(self, batch: Batch) -> Tensor: ...

    @abstractmethod
    def _posterior(self, data: Dataset, n_draws: int) -> dict[str, Tensor]:
        """Draws of each site, shaped (chain, draw, ...)."""

    @abstractmethod
    def _site_axes(self, site: str) -> labelled.Axes:
        """The name and labels of each of a site's axes after chain and draw; {} if unknown."""

    @abstractmethod
    def _forecaster(self, n_draws: int, common: bool) -> Forecaster:
        """Draw what all rows share, and return a function that forecasts views of a batch.

        With ``common``, every row must use the same random numbers.
        """

    @abstractmethod
    def _log_evidence(self, batch: Batch, n_draws: int) -> Tensor:
        """log p(observed cells) of each row on the model's scale, by common random numbers."""

    @abstractmethod
    def _log_weights(self, batch: Batch, n_draws: int) -> Tensor | None:
        """The importance weights behind `_log_evidence`, (draws, rows), or None if it is exact."""

    @abstractmethod
    def _state(self) -> dict[str, Tensor]:
        """Everything learned, beyond ``schema_``, ``history_`` and ``converged_``. No rows."""

    @abstractmethod
    def _restore(self, state: dict[str, Tensor], choices: Mapping[str, Any]) -> None:
        """Undo `_state` and `_choices`, given the settings and ``schema_``."""

    def _choices(self) -> dict[str, Any]:
        """What the fit chose for itself and its weights do not tell."""
        return {}

    def _learn_schema(self, views: Any, covariates: Any) -> Schema:
        return Schema.learn(views, covariates, self.likelihoods)

    def _adopt(self, model: Any, guide: Any) -> None:
        """Take a trained pair as this estimator's own."""
        self.model_, self.guide_ = model.eval(), guide.eval()

    def _shown(self, site: str, draws: Tensor) -> Tensor:
        """The part of a site's prior draws (chain, draw, ...) that `_site_axes` labels."""
        return draws

    def _latent_width(self) -> int:
        """How many numbers one posterior draw of one row has."""
        return len(self._latent_names())

    def _mean(self, batch: Batch, view: str) -> Tensor:
        forecast = self._forecaster(MEAN_DRAWS, common=True)(batch, [view])[view]
        return self.schema_.view(view).likelihood.predict(*forecast)

    def _interval(self, batch: Batch, view: str, level: float, n_draws: int) -> Tensor:
        forecast = self._forecaster(n_draws, common=True)(batch, [view])[view]
        return central_interval(self.schema_.view(view).likelihood, forecast, level)

    def _chunk_rows(self, n_draws: int, complete: bool = False) -> int:
        """How many rows to work on at once. They are ``complete`` if they have no holes."""
        return min(rows_per_chunk(n_draws * max(self._n_cells(), 256)), 2048)

    # The machinery under the public methods.

    @property
    def _score_draws(self) -> int:
        """How many draws a sampled score takes by default."""
        return 256

    @property
    def _device(self) -> torch.device:
        return getattr(self.model_, "device", None) or choose_device(self.device)

    def _given(self, views: Any, covariates: Any) -> Views | Dataset:
        """The rows, aligned and with no cell read, so that too many can be refused at once."""
        check_is_fitted(self)
        return views if isinstance(views, Dataset) else Views(views, covariates)

    def _read(self, views: Any, covariates: Any = None) -> Dataset:
        rows = self._given(views, covariates)
        return self.schema_.read(rows)

    def _n_columns(self, *views: str) -> int:
        """How many of the user's columns these views have, or all of them."""
        return sum(len(self.schema_.view(view).modelled) for view in views or self.schema_.views)

    def _n_cells(self) -> int:
        return total_outputs(self.schema_.layouts)

    def _frozen_copy(self) -> Self:
        """A copy that remembers its settings, which `set_params` may change before a `save`."""
        fit = copy.copy(self)
        fit._fitted_settings = self.get_params(deep=False)
        return fit

    def _agreed_start(
        self, data: Dataset, start: Self | None, checkpoint: str | PathLike[str] | None
    ) -> tuple[int, Checkpoints | None]:
        """The seed and checkpoints of a fit, once all processes and runs are known to mean it."""
        seed = ranks.of_first(as_seed(self.random_state))
        if checkpoint is None and ranks.count() == 1:
            return seed, None
        identity = identify(self, data, start)
        first, *others = ranks.of_all(identity)
        for rank, other in enumerate(others, 1):
            if cause := first.difference(other):
                raise ValueError(
                    f"Process {rank} has {cause} than process 0. Give every process the same "
                    "settings and all the rows: the fit shares them out."
                )
        if checkpoint is None:
            return seed, None
        from vpcca.saving.checkpoints import open_checkpoints

        checkpoints, seed = open_checkpoints(checkpoint, identity, seed)
        return seed, checkpoints

    def _with_programs(self, model: Any, guide: Any) -> Self:
        fit = self._frozen_copy()
        fit.schema_, fit.history_, fit.converged_ = model.reader, pd.DataFrame(), False
        fit._adopt(model, guide)
        return fit

    def _check_same_likelihoods(self, likelihoods: Mapping[str, Any] | None) -> None:
        for view in {*self.schema_.views, *(likelihoods or {})}:
            fitted = self.schema_.view(view).likelihood
            asked = as_likelihood((likelihoods or {}).get(view, "normal"))
            # A shipped likelihood must match in its settings too; category counts come from data.
            by_value = is_dataclass(asked) and not isinstance(asked, Categorical)
            if type(asked) is not type(fitted) or (by_value and asked != fitted):
                raise ValueError(
                    f"View {view!r} was fitted with {fitted!r}, so the fit cannot go on with "
                    f"{asked!r}. Fit a new estimator."
                )

    @contextmanager
    def _drawing(self, random_state: RandomState) -> Iterator[None]:
        seed = as_seed(self.random_state if random_state is None else random_state)
        with isolated(seed), torch.no_grad():
            yield

    def _chunks(self, data: Dataset, n_draws: int) -> Iterator[Batch]:
        with progress_bar("rows", len(data), self.progress) as bar:
            for batch in data.batches(self._chunk_rows(n_draws, data.complete)):
                yield batch.to(self._device)
                bar.update(len(batch))

    def _by_rows(
        self, data: Dataset, compute: Callable[[Batch], Tensor | np.ndarray], n_draws: int = 1
    ) -> np.ndarray:
        """Apply ``compute`` to chunks of rows, each with the same random numbers."""

        def part(batch: Batch) -> dict[str, Tensor | np.ndarray]:
            torch.manual_seed(0)
            return {"rows": compute(batch)}

        with isolated(0), torch.no_grad():
            return joined(map(part, self._chunks(data, n_draws)), len(data), axis=0)["rows"]

    def _predicted(self, data: Dataset, view: str, holes_only: bool = False) -> np.ndarray:
        """The view's means in its own units. With ``holes_only``, complete rows get any value."""
        target = self.schema_.view(view)

        def means(batch: Batch) -> np.ndarray:
            if not holes_only or view not in batch.views:
                return target.restore(self._mean(batch, view))
            values, mask = batch.views[view]
            if mask is not None and (rows := ~mask.all(1)).any():
                values = values.index_put((rows,), self._mean(batch[rows], view).to(values))
            return target.restore(values)

        return self._by_rows(data, means, MEAN_DRAWS)

    def _intervals(self, data: Dataset, view: str, level: float, n_draws: int) -> np.ndarray:
        """The ends in the view's own units, (rows, 2, *shape)."""
        return self._ends(data, view, lambda b: self._interval(b, view, level, n_draws), n_draws)

    def _ends(
        self, data: Dataset, view: str, interval: Callable[[Batch], Tensor], n_draws: int
    ) -> np.ndarray:
        restore = self.schema_.view(view).restore
        return self._by_rows(data, lambda batch: restore(interval(batch).movedim(0, 1)), n_draws)

    def _draw_cells(self, data: Dataset, n_draws: int, noise: bool = True) -> dict[str, np.ndarray]:
        """Draws of every view in its own units, (draws, rows, *shape)."""
        views, forecast = self.schema_.views, self._forecaster(n_draws, common=False)

        def part(batch: Batch) -> dict[str, Tensor | np.ndarray]:
            cells: dict[str, Tensor | np.ndarray] = {}
            for name, drawn in forecast(batch, list(views)).items():
                likelihood, restore = views[name].likelihood, views[name].restore
                if noise:
                    cells[name] = restore(likelihood.rows(*drawn).sample())
                else:
                    cells[name] = restore(likelihood.predict(*(x[None] for x in drawn)))
            return cells

        return joined(map(part, self._chunks(data, n_draws)), len(data), axis=1)

    def _as_output(self, latents: np.ndarray, names: list[str], data: Dataset) -> Any:
        own = getattr(self, "_sklearn_output_config", {})
        if own.get("transform", get_config()["transform_output"]) == "pandas":
            return pd.DataFrame(latents, index=data.index, columns=names)
        return latents
