"""The guide of images: an encoder for each view, pooled by Lemma 1 and split by Theorem 1."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from torch import Tensor
from torch.distributions import Distribution

from vpcca.guides.cca import theorem_1
from vpcca.guides.deep import agreement, holes
from vpcca.guides.deep.base import DeepGuide
from vpcca.guides.deep.encoders import Encoder, ViewMoments
from vpcca.guides.deep.residuals import ResidualPosterior, Where
from vpcca.guides.deep.shared import Evidence, NormalMixture, shared_posterior
from vpcca.guides.noise import Noise
from vpcca.model import ranks
from vpcca.model.batch import Batch
from vpcca.model.deep.diagonal import DiagonalModel
from vpcca.model.deep.story import Latents
from vpcca.model.program import ModulesByName

MOMENTUM = 0.05  # of the running estimate of ρ, each step
MAX_P = 0.999
PRIOR_DRAWS = 16  # one in so many, for importance sampling
TINY = 1e-12  # in place of 0, where a root would have no gradient


class Encoding(NamedTuple):
    """The encoders' output for a batch. An absent view has μ = 0 and σ = 1."""

    mean: Tensor  # μ_m, (rows, views, latents)
    scale: Tensor  # σ_m, (rows, views, latents)
    correlation: Tensor  # p, (rows, shared)
    present: Tensor  # 0 or 1, (rows, views, 1)


class PerViewGuide(DeepGuide):
    """q(φ | x) by Lemma 1, then each z_m given φ by Theorem 1, reported as its residual ε_m."""

    model: DiagonalModel
    score_draws = 256

    def __init__(
        self,
        model: DiagonalModel,
        encoders: Mapping[str, Encoder],
        primary_view: str | None,
        agreement_weight: float,
    ) -> None:
        super().__init__(model, agreement_weight)
        self.encoders = ModulesByName(dict(encoders))
        self.primary_view = primary_view

    def run(self, batch: Batch, weight: float = 1.0) -> None:
        self.sample_shared()
        encoding = self.encode(batch)
        if self.training:
            self.penalise(self.agree(encoding, MOMENTUM), weight * len(batch))
        with pyro.plate("rows", len(batch), dim=-1), poutine.scale(scale=weight):
            q_phi = self.shared(encoding)
            phi = pyro.sample("phi", q_phi)
            for view, q_eps in self.given_phi(encoding, q_phi, phi).items():
                present, site = batch.present(view), f"eps_{view}"
                with poutine.mask(mask=present):
                    either = self._present(encoding, view), q_eps, self.prior(site)
                    pyro.sample(site, q_eps if present is True else Where(*either))
            for site, loading in self.row_loadings(encoding).items():
                pyro.sample(site, dist.Delta(loading, event_dim=1))

    def encode(self, batch: Batch) -> Encoding:
        (mean, scale, logits, doubt), present = self._encode(self.encoders, batch)
        if any(observed.mask is not None for observed in batch.views.values()):
            rho = self.model.padded(self.model.correlations.detach()).clamp(min=TINY)
            mean, variance = holes.mend(mean, doubt, rho, self.voters(present))
            scale = (scale**2 + variance).sqrt()
        return Encoding(mean, scale, self._vote(logits, present), present)

    def encoders_of(self, view: str) -> list[Encoder]:
        return [self.encoders[view]]

    def evidence(self, encoding: Encoding) -> Evidence:
        """Eq. 8 or 9's terms, with the model's loadings √ρ_m and precisions 1 / (1 − ρ_m)."""
        rho, d0 = self.model.correlations, self.model.n_shared
        mean, scale, p, present = encoding
        loading = rho.sqrt() * self.voters(present)
        return Evidence(mean[..., :d0], scale[..., :d0], p, loading, 1 / (1 - rho))

    def shared(self, encoding: Encoding) -> Distribution:
        """q(φ | x)."""
        ruler = self.model.rulers["phi"]
        return shared_posterior(self.evidence(encoding), self.prior("phi"), ruler)

    def given_phi(
        self, encoding: Encoding, q_phi: Distribution, phi: Tensor
    ) -> dict[str, ResidualPosterior]:
        """q(ε_m | φ, x), by view."""
        locs, scales = (part.unbind(-2) for part in self.residuals(encoding, q_phi, phi))
        return {
            view: ResidualPosterior(self.model, view, phi, loc, scale)
            for view, loc, scale in zip(self.model.views, locs, scales, strict=True)
        }

    def residuals(
        self, encoding: Encoding, q_phi: Distribution, phi: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The mean and scale of ε_m before any flow, each (..., rows, views, latents)."""
        model, rho = self.model, self.model.correlations
        loading, scale = self.factorise(encoding)
        surprise = model.padded((phi - q_phi.mean) / q_phi.stddev).unsqueeze(-2)
        standard = model.padded(model.rulers["phi"].standardise(phi)).unsqueeze(-2)
        unexplained = encoding.mean + loading * surprise + model.padded(-rho.sqrt()) * standard
        rulers = [model.rulers[f"eps_{view}"] for view in model.views]
        center = torch.stack([ruler.center for ruler in rulers])
        gain = torch.stack([ruler.spread for ruler in rulers]) / (1 - model.padded(rho)).sqrt()
        return center + gain * unexplained, gain * scale

    def factorise(self, encoding: Encoding) -> tuple[Tensor, Tensor]:
        """Theorem 1's W_m and √Ψ_m. On the private coordinates, p is as good as 0."""
        return theorem_1(encoding.scale, self.model.padded(encoding.correlation).clamp(min=TINY))

    def row_loadings(self, encoding: Encoding) -> Latents:
        """The loadings that the guide hands to the model, by site: none, as it has its own."""
        return {}

    def voters(self, present: Tensor) -> Tensor:
        """The views that φ and p are read from: the primary one if the row has it, else all."""
        if self.primary_view is None:
            return present
        primary = present.new_tensor([[view == self.primary_view] for view in self.model.views])
        return torch.where((present * primary).sum(1, keepdim=True) > 0, primary, present)

    @property
    def correlations(self) -> Tensor:
        return self.model.correlations

    def phi_mean(self, batch: Batch) -> Tensor:
        return self.shared(self.encode(batch)).mean

    def means(self, batch: Batch) -> Latents:
        encoding = self.encode(batch)
        q_phi = self.shared(encoding)
        latents = {"phi": q_phi.mean, **self.row_loadings(encoding)}
        for view, q_eps in self.given_phi(encoding, q_phi, q_phi.mean).items():
            own = q_eps.from_noise(torch.zeros_like(q_eps.normal.loc))
            present = self._present(encoding, view) | (view not in self.model.flows.names)
            latents[f"eps_{view}"] = own.where(present, q_eps.ruler.center)
        return latents

    def draw(self, batch: Batch, noise: Noise, views: Sequence[str]) -> Latents:
        encoding = self.encode(batch)
        q_phi = self.shared(encoding)
        phi, from_prior = _from_noise(q_phi, noise), noise.from_prior(self.prior("phi"))
        q_eps, latents = self.given_phi(encoding, q_phi, phi), self.row_loadings(encoding)
        for view in views:
            # Both are always drawn, or common numbers would depend on the other rows.
            normal = noise.normal(*q_eps[view].event_shape)
            eps = noise.from_prior(self.prior(f"eps_{view}"))
            if view in batch.views:
                eps = q_eps[view].from_noise(normal).where(self._present(encoding, view), eps)
            latents[f"eps_{view}"] = eps
        return latents | {"phi": phi.where(batch.has_cells[:, None], from_prior)}

    def propose(self, batch: Batch, noise: Noise) -> tuple[Latents, Tensor]:
        """A few draws are the prior's, as the bare guide's weights can have infinite variance."""
        encoding, n_prior = self.encode(batch), noise.n_draws // PRIOR_DRAWS
        from_prior = (torch.arange(noise.n_draws, device=self.device) < n_prior)[:, None, None]
        q_phi, prior = self.shared(encoding), self.prior("phi")
        phi = noise.from_prior(prior).where(from_prior, _from_noise(q_phi, noise))
        latents, log_p, log_q = {"phi": phi}, prior.log_prob(phi), q_phi.log_prob(phi)
        for view, q_eps in self.given_phi(encoding, q_phi, phi).items():
            prior = self.prior(f"eps_{view}")
            normal, eps = noise.normal(*q_eps.event_shape), noise.from_prior(prior)
            if view in batch.views:
                latents[f"eps_{view}"] = eps = eps.where(from_prior, q_eps.from_noise(normal))
                log_p = log_p + prior.log_prob(eps) * batch.views[view].present
                log_q = log_q + q_eps.log_prob(eps) * batch.views[view].present
        share = from_prior.float().mean()
        return latents, torch.logaddexp(log_p + share.log(), log_q + (1 - share).log())

    def held_out_penalty(self, batch: Batch) -> Tensor:
        """It first measures a tied ρ on these rows, where it is not overfitted."""
        return self.agree(self.encode(batch), momentum=1.0)

    def agree(self, encoding: Encoding, momentum: float) -> Tensor:
        """The agreement term of one row, after a tied ρ has moved towards this batch's estimate."""
        model = self.model
        moments = agreement.moments(encoding.mean[..., : model.n_shared], encoding.present)
        if not model.correlation_logits.requires_grad:
            with torch.no_grad():
                measured = (moments.counts.clone().fill_diagonal_(0) > 2).any(1, keepdim=True)
                estimate = agreement.correlations(moments)
                model.set_correlations(model.correlations.lerp(estimate, momentum * measured))
        return self.agreement_weight * agreement.latent_penalty(moments)

    def _present(self, encoding: Encoding, view: str) -> Tensor:
        return encoding.present[:, self.model.views.index(view)] > 0

    def _vote(self, logits: Tensor, present: Tensor) -> Tensor:
        voters = self.voters(present)
        return MAX_P * ((logits * voters).sum(1) / voters.sum(1).clamp(min=1)).sigmoid() + 1e-8

    def _encode(self, encoders: ModulesByName, batch: Batch) -> tuple[ViewMoments, Tensor]:
        """Each view's moments and presence, stacked on axis 1. Absent rows meet no network."""
        zeros = batch.covariates.new_zeros(len(batch), self.model.n_shared + self.model.n_private)
        blank = ViewMoments(zeros, zeros + 1, zeros[:, : self.model.n_shared], zeros)
        by_view, presence = [], []
        for view, encoder in encoders.items():
            present = batch.present(view)
            presence.append(zeros[:, 0] + present)
            rows = batch if isinstance(present, bool) else batch[present]
            # A process with none of the rows still takes part in the others' normalisation.
            if present is False or not ranks.total_length(rows.covariates):
                by_view.append(blank)
            elif present is True:
                by_view.append(encoder(batch.views[view], batch.covariates))
            else:
                found = zip(blank, encoder(rows.views[view], rows.covariates), strict=True)
                parts = (default.index_put((present,), part) for default, part in found)
                by_view.append(ViewMoments(*parts))
        stacked = ViewMoments(*(torch.stack(part, 1) for part in zip(*by_view, strict=True)))
        return stacked, torch.stack(presence, 1)[..., None]


def _from_noise(q_phi: Distribution, noise: Noise) -> Tensor:
    uniform, normal = noise.uniform(), noise.normal(*q_phi.event_shape)
    if isinstance(q_phi, NormalMixture):
        return q_phi.from_noise(uniform, normal)
    return torch.addcmul(q_phi.mean, q_phi.stddev, normal)
