"""`DeepPCCA`: deep variational probabilistic CCA as a scikit-learn estimator."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from pyro import poutine
from sklearn.utils.validation import check_is_fitted
from torch import Tensor, nn

from vpcca.data import Dataset, Schema
from vpcca.estimators import labelled
from vpcca.estimators.base import MultiViewEstimator
from vpcca.estimators.checks import check_count, check_positive
from vpcca.estimators.deep_build import assemble, check_augment, choose_n_shared, site_priors
from vpcca.estimators.deep_fit import fit_guide, started
from vpcca.estimators.engine import Forecaster
from vpcca.guides.shared import NormalMixture
from vpcca.inference import normal_forecast
from vpcca.inference.draws import Forecast, joined
from vpcca.inference.latents import log_evidence, posterior_draws
from vpcca.inference.monitor import Monitor
from vpcca.inference.runtime import RandomState, choose_device, isolated
from vpcca.model.batch import Batch
from vpcca.model.priors import PriorChoice
from vpcca.model.published import NO_LOADING


class DeepPCCA(MultiViewEstimator):
    """Deep variational probabilistic CCA: a shared φ, residuals ε_m and neural likelihoods.

    Parameters
    ----------
    n_shared
        Coordinates of φ. By default 30, or for tables as many as two views and the rows can
        support, up to 100. Those that nothing shares come out with a correlation near 0.
    n_private
        Coordinates of each view's own.
    priors
        By site, ``"phi"`` or ``"eps_<view>"``: a Pyro distribution on the real line, or a callable
        of the site's shape that returns one. The default is a standard Normal.
    likelihoods
        By view, a name or a `vpcca.likelihoods.Likelihood`. The default is Normal.
    encoders
        By view, a module from standardised rows to any number of features, to which a linear
        layer for the moments is added. Your module is copied, not trained.
    decoders
        By view, a module from (rows, n_shared + n_private) to the view's predictor.
    primary_view
        Read φ from this view alone in every row that has it (the paper's eq. 9).
    agreement
        The weight of the agreement term against one row's ELBO. With 0, training is on the ELBO.
    tie_correlations
        Whether ρ follows the encoders' measured correlation, or is learned by gradient. By
        default it is tied, except among three or more tables.
    augment
        Train image encoders on images that are moved at random, by more than the default ones
        always get: with ``True``, scaled by up to 15% and turned by 20°, and less so towards the
        end. A number is a steady amount of scaling and shear, and 0.1 suits dense encoders. The
        default encoder is then deeper, and the default run 2.3 times as long. This helps when what
        the views share is not a position or angle.
    published
        Use the paper's objective: see `as_published`.
    max_epochs
        By default, enough for about 3,500 steps. Training stops sooner if held-out rows stop
        gaining, and keeps their best epoch.
    batch_size, learning_rate, num_particles
        Rows a step, the peak of AdamW's one-cycle rate, and draws a step.
    warm_start
        Make `fit` go on from the present fit.
    device, progress, random_state
        Where to compute (by default CUDA if present), whether to show a bar, and the seed.

    Attributes
    ----------
    model_, guide_
        The Pyro programs.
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
        m, d0 = self.model_.views.index(self.schema_.view(private).name), self.model_.n_shared
        means = self._by_rows(data, lambda batch: self.guide_.encode(batch).mean[:, m, d0:])
        return self._as_output(means, [f"{private}_{i}" for i in range(means.shape[1])], data)

    def cluster_probabilities(self, views: Any, covariates: Any = None) -> Any:
        """Under a mixture prior on φ, each row's probability of each component."""

        def probabilities(batch: Batch) -> Tensor:
            posterior = self.guide_.shared(self.guide_.encode(batch))
            if not isinstance(posterior, NormalMixture):
                raise ValueError(
                    "Clusters need a mixture prior on phi, such as vpcca.priors.GaussianMixture(5)."
                )
            return posterior.logits.exp()

        data = self._read(views, covariates)
        found = self._by_rows(data, probabilities)
        return self._as_output(found, [f"cluster_{k}" for k in range(found.shape[1])], data)

    @property
    def correlations_(self) -> np.ndarray:
        """The canonical correlation of each shared coordinate, averaged over pairs of views."""
        root = np.sqrt(self.view_correlations_.to_numpy())
        n_views = root.shape[1]
        return (root.sum(1) ** 2 - (root**2).sum(1)) / max(n_views * (n_views - 1), 1)

    @property
    def view_correlations_(self) -> pd.DataFrame:
        """ρ: the share of each coordinate of z_m that φ explains, as coordinates by views."""
        check_is_fitted(self)
        rho = self.model_.correlations.detach().cpu().numpy().T
        return pd.DataFrame(rho, index=self._latent_names(), columns=self.model_.views)

    def _check_settings(self) -> None:
        check_count("n_shared", self.n_shared, optional=True)
        check_count("n_private", self.n_private, minimum=0)
        check_count("max_epochs", self.max_epochs, optional=True)
        check_count("batch_size", self.batch_size, minimum=2)
        check_count("num_particles", self.num_particles)
        check_positive("learning_rate", self.learning_rate)
        check_positive("agreement", self.agreement, or_zero=True)
        check_augment(self.augment)

    def _check_priors(self, schema: Schema) -> None:
        with isolated(0):
            site_priors(self, schema, self._start.model_.n_shared if self._start else 1)

    def _build(self, data: Dataset) -> tuple[Any, Any]:
        guide = started(self, data, choose_n_shared(self, self.schema_, len(data)))
        return guide.model.train(), guide.train()

    def _fit(self, data: Dataset, start: Self | None, monitor: Monitor) -> None:
        guide, self.converged_ = fit_guide(self, data, start, monitor)
        self._adopt(guide.model, guide)

    def _latent_names(self) -> list[str]:
        return [f"phi_{i}" for i in range(self.model_.n_shared)]

    def _latent_width(self) -> int:
        return sum(prior.shape[0] for prior in self.model_.priors)

    def _latent_means(self, batch: Batch) -> Tensor:
        return self.guide_.shared(self.guide_.encode(batch)).mean

    def _posterior(self, data: Dataset, n_draws: int) -> dict[str, Tensor]:
        encodings = map(self.guide_.encode, self._chunks(data, n_draws))
        parts = (posterior_draws(self.guide_, each, n_draws, signs=None) for each in encodings)
        draws = {site: torch.from_numpy(x) for site, x in joined(parts, len(data), axis=1).items()}
        for hyper_guide in self.guide_.hyper:
            draws |= {site: q.sample((n_draws,)) for site, q in hyper_guide.posteriors().items()}
        return {site: value[None] for site, value in draws.items()}

    def _site_axes(self, site: str) -> labelled.Axes:
        if site == "phi":
            return {"row": None, "shared": self._latent_names()}
        return {"row": None, "latent": None} if site in self.model_.priors.names else {}

    def _forecaster(self, n_draws: int, common: bool) -> Forecaster:
        model, guide = self.model_, self.guide_

        def forecast(batch: Batch, views: Sequence[str]) -> dict[str, Forecast]:
            encoding = guide.encode(batch)
            signs = torch.ones_like(encoding.mean[:, 0]) if common else None
            latents = posterior_draws(guide, encoding, n_draws, signs, views=views)
            forecasts = {}
            for view in views:
                if self.published and not torch.as_tensor(batch.present(view)).all():
                    raise NotImplementedError(
                        NO_LOADING.format(f"predict the absent view {view!r}")
                    )
                with poutine.condition(data=guide.loadings(encoding)):
                    z = model.mix(view, latents["phi"], latents[f"eps_{view}"])
                predictor, noise = model.decoders[view](z, batch.covariates)
                forecasts[view] = Forecast(predictor, noise.expand_as(predictor))
            return forecasts

        return forecast

    def _mean(self, batch: Batch, view: str) -> Tensor:
        if self._is_normal(view):
            return normal_forecast.mean(self.guide_, batch, view)
        return super()._mean(batch, view)

    def _intervals(self, data: Dataset, view: str, level: float, n_draws: int) -> np.ndarray:
        with self._drawing(0):
            quick = self._is_normal(view) and normal_forecast.Intervals(self.guide_, view, level)
            if quick and quick.are_right(n_draws):
                return self._ends(data, view, quick, normal_forecast.N_DRAWS)
        return super()._intervals(data, view, level, n_draws)

    def _is_normal(self, view: str) -> bool:
        return not self.published and normal_forecast.applies(self.guide_, view)

    def _log_evidence(self, batch: Batch, n_draws: int) -> Tensor:
        if self.published:
            raise NotImplementedError(NO_LOADING.format("give a likelihood"))
        return log_evidence(self.guide_, batch, n_draws)

    def _state(self) -> dict[str, Tensor]:
        return dict(self.guide_.with_model().state_dict())

    def _restore(self, state: dict[str, Tensor]) -> None:
        guide = assemble(self, self.schema_, state["model.correlation_logits"].shape[1])
        guide.with_model().load_state_dict(state)
        guide.with_model().to(choose_device(self.device))
        self._adopt(guide.model, guide)
