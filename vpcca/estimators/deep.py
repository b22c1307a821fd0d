"""`DeepPCCA`: deep variational probabilistic CCA as a scikit-learn estimator."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import asdict
from numbers import Real
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from sklearn.utils.validation import check_is_fitted
from torch import Tensor, nn
from torch.distributions import Distribution

from vpcca.data import Dataset, Schema
from vpcca.estimators import labelled
from vpcca.estimators.base import MultiViewEstimator
from vpcca.estimators.checks import check_count, check_positive
from vpcca.estimators.engine import Forecaster
from vpcca.inference.deep import sharing
from vpcca.inference.deep.assembly import site_priors
from vpcca.inference.deep.joint import JointSolver
from vpcca.inference.deep.per_view import PerViewSolver
from vpcca.inference.deep.posterior import DeepPosterior
from vpcca.inference.deep.recipe import Recipe, Settings, check_overrides, choose_guide
from vpcca.inference.deep.solver import Solver
from vpcca.inference.draws import joined
from vpcca.inference.monitor import Monitor
from vpcca.inference.runtime import RandomState, choose_device, isolated
from vpcca.inference.svi import Rows
from vpcca.model.batch import Batch
from vpcca.model.priors import PriorChoice, check_names, coordinatewise

SOLVERS: dict[str, type[Solver]] = {"joint": JointSolver, "per_view": PerViewSolver}
MAX_JITTER = 0.5  # from here on, the map can flatten an image or mirror it


class DeepPCCA(MultiViewEstimator):
    """Deep variational probabilistic CCA: a shared φ, residuals ε_m and neural likelihoods.

    Parameters
    ----------
    n_shared
        Coordinates of φ. By default 30 for images, and for tables as many as their linear start
        shares. Those that nothing shares come out with a correlation near 0.
    n_private
        Coordinates of each view's own. A table uses as many of them as it needs.
    priors
        By site, ``"phi"`` or ``"eps_<view>"``: a Pyro distribution on the real line, or a callable
        of the site's shape that returns one. The default is a standard Normal, or for the φ of
        images a learned mixture. Tables also have ``"loadings"`` or ``"loadings_<view>"``, for
        W_m, whose default is `vpcca.priors.ARD`.
    likelihoods
        By view, a name or a `vpcca.likelihoods.Likelihood`. The default is Normal.
    encoders
        By view, a module from standardised rows to any number of features, which the guide reads.
        Your module is copied, not trained.
    decoders
        By view, a module from (rows, n_shared + n_private) to the view's predictor.
    primary_view
        Read φ from this view alone in every row that has it (the paper's eq. 9). This chooses the
        per-view guide.
    agreement
        The weight of the agreement term against one row's ELBO. With 0, training is on the ELBO.
    tie_correlations
        Whether the per-view guide's ρ follows the encoders' measured correlation, as by default,
        or is learned by gradient. ``True`` chooses that guide.
    augment
        Train image encoders on images that are moved at random, by more than the default ones
        always get: with ``True``, scaled by up to 15% and turned by 20°, and less so towards the
        end. A number is a steady amount of scaling and shear, and 0.1 suits dense encoders. The
        default encoder is then deeper, and the default run 2.3 times as long. This helps when what
        the views share is not a position or angle.
    published
        Use the paper's objective: see `as_published`.
    max_epochs
        By default, what suits the data. Training stops sooner if held-out rows stop gaining, and
        keeps their best epoch.
    batch_size, learning_rate, num_particles
        Rows a step, the peak of AdamW's one-cycle rate, and draws a step.
    recipe
        Overrides of the fit's own choices, by their names in ``recipe_``.
    warm_start
        Make `fit` go on from the present fit.
    device, progress, random_state
        Where to compute (by default CUDA if present), whether to show a bar, and the seed.

    Attributes
    ----------
    model_, guide_
        The Pyro programs.
    recipe_
        Every choice that the fit made for itself.
    history_
        A table with the training and held-out ELBO of each epoch, a row, on the model's scale.
        An epoch of over 1,000 steps is reported in parts.
    converged_
        Whether the held-out objective had levelled off.
    """

    def __init__(
        self,
        n_shared: int | None = None,
        n_private: int = 30,
        *,
        priors: Mapping[str, PriorChoice] | None = None,
        likelihoods: Mapping[str, Any] | None = None,
        encoders: Mapping[str, nn.Module] | None = None,
        decoders: Mapping[str, nn.Module] | None = None,
        primary_view: str | None = None,
        agreement: float = 300.0,
        tie_correlations: bool | None = None,
        augment: bool | float = False,
        published: bool = False,
        max_epochs: int | None = None,
        batch_size: int = 200,
        learning_rate: float = 5e-3,
        num_particles: int = 1,
        recipe: Mapping[str, Any] | None = None,
        warm_start: bool = False,
        device: str | None = None,
        progress: bool = True,
        random_state: RandomState = None,
    ) -> None:
        self.n_shared = n_shared
        self.n_private = n_private
        self.priors = priors
        self.likelihoods = likelihoods
        self.encoders = encoders
        self.decoders = decoders
        self.primary_view = primary_view
        self.agreement = agreement
        self.tie_correlations = tie_correlations
        self.augment = augment
        self.published = published
        self.max_epochs = max_epochs
        self.batch_size = batch_size
        self.learning_rate = learning_rate
        self.num_particles = num_particles
        self.recipe = recipe
        self.warm_start = warm_start
        self.device = device
        self.progress = progress
        self.random_state = random_state

    @classmethod
    def as_published(cls, *sizes: int, **settings: Any) -> Self:
        """The paper's own model, guide and objective (eq. 5 and 6), with no agreement term.

        It transforms, draws from the posterior and reconstructs. Its loadings come from each row's
        own data, so it cannot predict an absent view, `sample` or `score`.
        """
        return cls(*sizes, **{"agreement": 0.0, **settings}, published=True)

    def transform(self, views: Any, covariates: Any = None, private: str | None = None) -> Any:
        """The posterior mean of φ, (rows, n_shared), or of the ``private`` view's own latents."""
        if private is None:
            return super().transform(views, covariates)
        data = self._read(views, covariates)
        name = self.schema_.view(private).name
        means = self._by_rows(data, lambda batch: self._rows.private_means(batch, name))
        return self._as_output(means, [f"{private}_{i}" for i in range(means.shape[1])], data)

    def cluster_probabilities(self, views: Any, covariates: Any = None) -> Any:
        """Under a mixture prior on φ, each row's probability of each component."""
        data = self._read(views, covariates)
        found = self._by_rows(data, self._rows.cluster_probabilities, self._score_draws)
        return self._as_output(found, [f"cluster_{k}" for k in range(found.shape[1])], data)

    @classmethod
    def from_pyro(cls, model: Any, guide: Any) -> Self:
        fit = super().from_pyro(model, guide)
        if fit.recipe_.guide == "joint":
            with isolated(0):
                sharing.measure_correlations(fit.guide_)
        return fit

    @property
    def recipe_(self) -> Recipe:
        check_is_fitted(self)
        return self.guide_.recipe

    @property
    def correlations_(self) -> np.ndarray:
        """The canonical correlation of each shared coordinate.

        With more than two tables it is that of the two that agree best, as the others may not use
        the coordinate. The per-view guide takes all pairs of views alike, and gives their mean.
        """
        root = np.sqrt(self.view_correlations_.to_numpy())
        if self.recipe_.guide == "joint":
            root = np.sort(root)[:, -2:]
        n_views = root.shape[1]
        return (root.sum(1) ** 2 - (root**2).sum(1)) / max(n_views * (n_views - 1), 1)

    @property
    def view_correlations_(self) -> pd.DataFrame:
        """ρ, as coordinates by views: what two views say of φ correlates by about √(ρ_l ρ_m)."""
        check_is_fitted(self)
        rho = self.guide_.correlations.detach().cpu().numpy().T
        return pd.DataFrame(rho, self._latent_names(), self.model_.views, copy=True)

    @property
    def _score_draws(self) -> int:
        return self.guide_.score_draws

    @property
    def _rows(self) -> DeepPosterior:
        return DeepPosterior(self.guide_)

    @property
    def _settings(self) -> Settings:
        by_name = "priors", "encoders", "decoders", "recipe"
        given = {name: getattr(self, name) for name in Settings._fields}
        given.update({name: given[name] or {} for name in by_name})
        return Settings(**given)

    def _solver(self, guide: str | None = None, **recipe: Any) -> Solver:
        settings, views = self._settings, self.schema_.views
        check_names([*settings.encoders, *settings.decoders], views, "view")
        check_names([self.primary_view] if self.primary_view else [], views, "view")
        settings = settings._replace(recipe={**recipe, **settings.recipe})
        kind = SOLVERS[guide or choose_guide(settings, self.schema_.layouts)]
        return kind(settings, self.schema_, choose_device(self.device))

    def _check_settings(self) -> None:
        check_count("n_shared", self.n_shared, optional=True)
        check_count("n_private", self.n_private, minimum=0)
        check_count("max_epochs", self.max_epochs, optional=True)
        check_count("batch_size", self.batch_size, minimum=2)
        check_count("num_particles", self.num_particles)
        check_positive("learning_rate", self.learning_rate)
        check_positive("agreement", self.agreement, or_zero=True)
        check_overrides(self._settings.recipe)
        is_amount = isinstance(self.augment, Real) and 0 <= self.augment < MAX_JITTER
        if not (is_amount or isinstance(self.augment, bool | np.bool_)):
            raise ValueError(
                f"augment must be True, False or an amount below {MAX_JITTER}, "
                f"not {self.augment!r}."
            )
        self._tell_of_units()

    def _check_priors(self, schema: Schema) -> None:
        assert self._start is not None
        with isolated(0):
            site_priors(self._settings, self._start.recipe_, schema.layouts)
        self._tell_of_units()

    def _tell_of_units(self) -> None:
        for site, prior in self._settings.priors.items():
            cells = coordinatewise(prior) if isinstance(prior, Distribution) else None
            loc, scale = getattr(cells, "loc", 0), getattr(cells, "scale", 1)
            placed = torch.as_tensor((loc != 0) | (scale != 1)).any()
            if placed and not (self.published or site.startswith("loadings")):
                warnings.warn(
                    f"The location and scale of the prior on {site!r} only set that site's units, "
                    "since the decoders undo them. Its shape alone changes the model of the data.",
                    stacklevel=4,
                )

    def _build(self, data: Dataset) -> tuple[Any, Any]:
        guide = self._solver(curved=True).start(_as_rows(data))
        return guide.model.train(), guide.train()

    def _fit(self, data: Dataset, start: Self | None, monitor: Monitor) -> None:
        solver = self._solver(None if start is None else start.recipe_.guide)
        if start is None or not solver.can_go_on(start.guide_):
            guide, self.converged_ = self._solver().fit(_as_rows(data), monitor)
        else:
            brief = start is self._start and self.max_epochs == start.max_epochs
            guide, converged = solver.go_on(start.guide_, _as_rows(data), monitor, brief)
            self.converged_ = converged and (start.converged_ or not brief)
        self._adopt(guide.model, guide)

    def _latent_names(self) -> list[str]:
        return [f"phi_{i}" for i in range(self.model_.n_shared)]

    def _latent_width(self) -> int:
        return sum(self.model_.priors[site].shape[0] for site in self.model_.row_sites)

    def _latent_means(self, batch: Batch) -> Tensor:
        return self._rows.means(batch)

    def _posterior(self, data: Dataset, n_draws: int) -> dict[str, Tensor]:
        parts = (self._rows.row_draws(batch, n_draws) for batch in self._chunks(data, n_draws))
        draws = {site: torch.from_numpy(x) for site, x in joined(parts, len(data), axis=1).items()}
        return {site: x[None] for site, x in (draws | self._rows.shared_draws(n_draws)).items()}

    def _site_axes(self, site: str) -> labelled.Axes:
        shared = {"shared": self._latent_names()}
        if site in self.model_.row_sites:
            return {"row": None, **(shared if site == "phi" else {"latent": None})}
        return {"z": None, **shared} if site in self.model_.loading_sites else {}

    def _forecaster(self, n_draws: int, common: bool) -> Forecaster:
        return self._rows.forecaster(n_draws, common)

    def _log_evidence(self, batch: Batch, n_draws: int) -> Tensor:
        return self._rows.log_evidence(batch, n_draws)

    def _log_weights(self, batch: Batch, n_draws: int) -> Tensor | None:
        return self._rows.log_weights(batch, n_draws)

    def _state(self) -> dict[str, Tensor]:
        return dict(self.guide_.with_model().state_dict())

    def _choices(self) -> dict[str, Any]:
        return asdict(self.recipe_)

    def _restore(self, state: dict[str, Tensor], choices: Mapping[str, Any]) -> None:
        recipe = Recipe(**choices)
        guide = self._solver(recipe.guide).assemble(recipe, state)
        guide.with_model().load_state_dict(state)
        guide.with_model().to(choose_device(self.device))
        self._adopt(guide.model, guide)


def _as_rows(data: Dataset) -> Rows:
    return Rows(len(data), lambda positions: data.batch(positions.numpy()))
