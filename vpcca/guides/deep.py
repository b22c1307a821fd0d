"""The CCA-structured guide of the deep model."""

from __future__ import annotations

from collections.abc import Mapping
from typing import ClassVar, NamedTuple

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from torch import Tensor, nn
from torch.distributions import Distribution, constraints

from vpcca.guides import agreement, holes
from vpcca.guides.cca import theorem_1
from vpcca.guides.encoders import Encoder, ViewMoments
from vpcca.guides.hyper import HyperGuide
from vpcca.guides.shared import Evidence, shared_posterior
from vpcca.model import ranks
from vpcca.model.batch import Batch
from vpcca.model.deep import DeepModel
from vpcca.model.normal import QuickNormal
from vpcca.model.program import ModulesByName, Program

MOMENTUM = 0.05  # of the running estimate of ρ, each step
MAX_P = 0.999
TINY = 1e-12  # in place of 0, where a root would have no gradient


class Encoding(NamedTuple):
    """The encoders' output for a batch. An absent view has μ = 0 and σ = 1."""

    mean: Tensor  # μ_m, (rows, views, latents)
    scale: Tensor  # σ_m, (rows, views, latents)
    correlation: Tensor  # p, (rows, shared)
    present: Tensor  # 0 or 1, (rows, views, 1)


class DeepGuide(Program):
    """q(φ | x) by Lemma 1, then each z_m given φ by Theorem 1, reported as its residual ε_m."""

    model: DeepModel
    epochs_run: Tensor  # by the first fit
    linear_checksum: Tensor  # of the data, if the fit kept its linear start; else 0

    def __init__(
        self,
        model: DeepModel,
        encoders: Mapping[str, Encoder],
        primary_view: str | None,
        agreement_weight: float,
        align_latents: bool = True,
    ) -> None:
        super().__init__(model.reader)
        vars(self)["model"] = model  # not a submodule: its weights are the model's alone
        self.encoders = ModulesByName(dict(encoders))
        self.hyper = ModulesByName(
            {site: HyperGuide(prior) for site, prior in model.priors.items()}
        )
        self.primary_view, self.agreement_weight = primary_view, agreement_weight
        self.align_latents = align_latents
        self.register_buffer("epochs_run", torch.zeros((), dtype=torch.int64))
        self.register_buffer("linear_checksum", torch.zeros(()))

    @property
    def is_linear(self) -> bool:
        """Whether the fit kept its linear start, because the networks added too little to it."""
        return bool(self.linear_checksum)

    def run(self, batch: Batch, weight: float = 1.0) -> None:
        for hyper_guide in self.hyper:
            hyper_guide()
        encoding = self.encode(batch)
        if self.training:
            penalty = self.agree(batch, encoding, MOMENTUM)
            self.last_penalty = penalty.detach()
            # In a guide, a factor adds to the loss.
            pyro.factor("agreement", weight * len(batch) * penalty, has_rsample=True)
        with pyro.plate("rows", len(batch), dim=-1), poutine.scale(scale=weight):
            q_phi = self.shared(encoding)
            phi = pyro.sample("phi", q_phi)
            locs, scales = (part.unbind(-2) for part in self.residuals(encoding, q_phi, phi))
            for m, view in enumerate(self.model.views):
                present = batch.present(view)
                with poutine.mask(mask=present):
                    q_eps = QuickNormal(locs[m], scales[m]).to_event(1)
                    if present is not True:
                        q_eps = Where(encoding.present[:, m], q_eps, self.prior(f"eps_{view}"))
                    pyro.sample(f"eps_{view}", q_eps)
            for site, loading in self.loadings(encoding).items():
                pyro.sample(site, dist.Delta(loading, event_dim=1))

    def with_model(self) -> nn.ModuleDict:
        """Both programs as one module, whose state is the whole fit."""
        return nn.ModuleDict({"model": self.model, "guide": self})

    def encode(self, batch: Batch) -> Encoding:
        (mean, scale, logits, doubt), present = self._encode(self.encoders, batch)
        if any(observed.mask is not None for observed in batch.views.values()):
            rho = self.model.padded(self.model.correlations.detach()).clamp(min=TINY)
            mean, variance = holes.mend(mean, doubt, rho, self.voters(present))
            scale = (scale**2 + variance).sqrt()
        return Encoding(mean, scale, self._vote(logits, present), present)

    def encoders_of(self, view: str) -> list[Encoder]:
        return [self.encoders[view]]

    def shared(self, encoding: Encoding) -> Distribution:
        """q(φ | x): eq. 8 or 9 with the model's loadings √ρ_m and precisions 1 / (1 − ρ_m)."""
        rho, d0 = self.model.correlations, self.model.n_shared
        mean, scale, p, present = encoding
        loading = rho.sqrt() * self.voters(present)
        evidence = Evidence(mean[..., :d0], scale[..., :d0], p, loading, 1 / (1 - rho))
        return shared_posterior(evidence, self.prior("phi"), self.model.rulers["phi"])

    def residuals(
        self, encoding: Encoding, q_phi: Distribution, phi: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The mean and scale of q(ε_m | φ, x), each (..., rows, views, latents)."""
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

    def loadings(self, encoding: Encoding) -> dict[str, Tensor]:
        """The loadings that the guide hands to the model, by site: none, as it has its own."""
        return {}

    def voters(self, present: Tensor) -> Tensor:
        """The views that φ and p are read from: the primary one if the row has it, else all."""
        if self.primary_view is None:
            return present
        primary = present.new_tensor([[view == self.primary_view] for view in self.model.views])
        return torch.where((present * primary).sum(1, keepdim=True) > 0, primary, present)

    def prior(self, site: str) -> Distribution:
        return self.hyper[site].typical(self.model.priors[site])

    def agree(self, batch: Batch, encoding: Encoding, momentum: float) -> Tensor:
        """The agreement term of one row, after a tied ρ has moved towards this batch's estimate."""
        model, means = self.model, encoding.mean[..., : self.model.n_shared]
        penalty = means.new_zeros(())
        tied = not model.correlation_logits.requires_grad
        if tied or self.align_latents:
            moments = agreement.moments(means, encoding.present)
        if tied:
            with torch.no_grad():
                measured = (moments.counts.clone().fill_diagonal_(0) > 2).any(1, keepdim=True)
                estimate = agreement.correlations(moments)
                model.set_correlations(model.correlations.lerp(estimate, momentum * measured))
        if self.agreement_weight and self.align_latents:
            private = encoding.mean[..., model.n_shared :]
            widths = means.new_tensor([layout.n_features for layout in model.layouts.values()])
            leak = agreement.leak_penalty(means, private, encoding.present, widths)
            penalty = agreement.latent_penalty(moments) + leak
        if self.agreement_weight and not self.loadings(encoding):
            penalty = penalty + agreement.prediction_penalty(model, batch, means, encoding.present)
        return self.agreement_weight * penalty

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


class Where(dist.TorchDistribution):
    """``posterior`` in the rows where ``present`` (rows, 1) is 1, and ``prior`` in the others."""

    arg_constraints: ClassVar[dict[str, constraints.Constraint]] = {}
    support = constraints.real_vector
    has_rsample = True

    def __init__(self, present: Tensor, posterior: Distribution, prior: Distribution) -> None:
        self.present, self.posterior, self.prior = present > 0, posterior, prior
        super().__init__(posterior.batch_shape, posterior.event_shape, validate_args=False)

    def rsample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        value = self.posterior.rsample(sample_shape)
        return torch.where(self.present, value, self.prior.sample(value.shape[:-1]))

    def log_prob(self, value: Tensor) -> Tensor:
        either = self.posterior.log_prob(value), self.prior.log_prob(value)
        return torch.where(self.present[:, 0], *either)
