"""What SVI of the deep model descends, and how it judges held-out rows."""

from __future__ import annotations

import math
from typing import Any

import torch
from pyro import poutine
from pyro.infer import Trace_ELBO
from pyro.poutine.messenger import Messenger
from torch import Tensor, nn

from vpcca.guides.deep.encoders import Encoder
from vpcca.guides.deep.per_view import MOMENTUM
from vpcca.inference.monitor import Record
from vpcca.model.batch import Batch
from vpcca.model.sparse_priors import ARD

ANNEALED = 0.4  # the share of the steps in which the KL terms' weight falls to 1
CLIPPED_SHARE = 0.02
JUDGED_ROWS = 500  # fewer held-out rows are repeated, to average their draws


class Objective(nn.Module):
    """Calling it on a batch gives the loss of one row of ``n_rows``, and a figure to report."""

    reported: str  # the figure's name in the history

    def __init__(self, guide: Any, n_rows: int, particles: int = 1, annealing: float = 1.0) -> None:
        super().__init__()
        self.model, self.guide = guide.model, guide
        self.n_rows, self.particles, self.annealing = n_rows, particles, annealing
        self.kl_weight = 1.0
        self._encoders = [module for module in guide.modules() if isinstance(module, Encoder)]

    def move_to(self, done: float) -> None:
        """The share ``done`` of the steps is over."""
        self.kl_weight = self.annealing ** max(1 - done / ANNEALED, 0)
        for encoder in self._encoders:
            encoder.done = done

    def judge(self, held_out: Batch) -> tuple[Record, float]:
        """The figures of held-out rows, and the one score by which to choose a state."""
        raise NotImplementedError


class Elbo(Objective):
    """`Trace_ELBO` of the two programs. The agreement term is in the loss, and not in the figure.

    A high weight on the KL terms at first makes a spare latent cost more than it brings. So the
    decoders learn a curve, where the linear start has used further factors.
    """

    reported = "elbo"

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        guide, weight = self.guide, self.n_rows / len(batch)
        # A user's hierarchical prior need not broadcast over particles, so those are run in turn.
        together = all(type(p.given) is ARD or not p.hyperpriors for p in self.model.priors)
        elbo = Trace_ELBO(self.particles, max_plate_nesting=1, vectorize_particles=together)
        with _WeightedKL(self.kl_weight):
            loss = elbo.differentiable_loss(self.model.run, guide.run, batch, weight) / self.n_rows
        return loss, -loss.detach() + guide.last_penalty

    def judge(self, held_out: Batch) -> tuple[Record, float]:
        """The score has the agreement term, as the ELBO alone can prefer a φ that is not shared.

        Its worst rows are clipped, or the luck of one far-out row would choose the epoch.
        """
        penalty = self.guide.held_out_penalty(held_out).item()
        repeats = torch.arange(len(held_out)).repeat(math.ceil(JUDGED_ROWS / len(held_out)))
        guide = poutine.trace(self.guide.run).get_trace(held_out[repeats])
        model = poutine.trace(poutine.replay(self.model.run, guide)).get_trace(held_out[repeats])
        rows = _log_density_by_row(model, self.n_rows) - _log_density_by_row(guide, self.n_rows)
        score = rows.clamp(min=rows.quantile(CLIPPED_SHARE)).mean().item() - penalty
        return {"held_out_elbo": rows.mean().item(), "held_out_objective": score}, score


class Agreement(Objective):
    """The per-view guide's agreement term alone, for which no decoder runs."""

    reported = "agreement"

    def move_to(self, done: float) -> None:
        """The jitter fades in the stage that follows."""

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        penalty = self.guide.agree(self.guide.encode(batch), MOMENTUM)
        return penalty, -penalty.detach()

    def judge(self, held_out: Batch) -> tuple[Record, float]:
        score = -self.guide.held_out_penalty(held_out).item()
        return {"held_out_agreement": score}, score


def _log_density_by_row(trace: poutine.Trace, n_rows: int) -> Tensor:
    """Each row's own sites, and its part of those that ``n_rows`` rows share."""
    trace.compute_log_prob()
    sites = (site for site in trace.nodes.values() if "log_prob" in site)
    terms = (s["log_prob"] if s["cond_indep_stack"] else s["log_prob_sum"] / n_rows for s in sites)
    return sum(terms, torch.zeros(()))


class _WeightedKL(Messenger):
    def __init__(self, weight: float) -> None:
        self.weight = weight

    def _pyro_sample(self, message: dict[str, Any]) -> None:
        if self.weight != 1 and not message["is_observed"]:
            message["scale"] = message["scale"] * self.weight
