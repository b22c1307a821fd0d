"""One step of SVI on the deep model: its loss and its optimiser."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable

import torch
from pyro.infer import Trace_ELBO
from torch import Tensor, nn
from torch.optim import Optimizer

from vpcca.guides.deep import DeepGuide
from vpcca.guides.encoders import ImageEncoder
from vpcca.inference.muon import Muon
from vpcca.model.batch import Batch

WARM_UP = 0.1  # the share of the steps in which the learning rate rises
WEIGHT_DECAY, IMAGE_WEIGHT_DECAY = 0.05, 0.5


class Objective(nn.Module):
    """The loss of one row of ``n_rows``, and its ELBO, which leaves the agreement term out."""

    def __init__(self, guide: DeepGuide, n_rows: int, particles: int = 1) -> None:
        super().__init__()
        self.model, self.guide, self.n_rows = guide.model, guide, n_rows
        # A user's hierarchical prior need not broadcast over particles, so those are run in turn.
        hierarchical = any(prior.hyperpriors for prior in guide.model.priors)
        self.elbo = Trace_ELBO(particles, max_plate_nesting=1, vectorize_particles=not hierarchical)

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        guide, weight = self.guide, self.n_rows / len(batch)
        loss = self.elbo.differentiable_loss(self.model.run, guide.run, batch, weight) / self.n_rows
        return loss, -loss.detach() + (guide.last_penalty if guide.training else 0)


def make_optimisers(networks: nn.Module, brisk: bool) -> list[Optimizer]:
    """AdamW that decays matrices alone. If ``brisk``, Muon takes those of the image encoders.

    They decay strongly: left free, they learn the pairs by heart and agree on training rows only.
    """
    images = (module for module in networks.modules() if isinstance(module, ImageEncoder))
    strong = {weight for module in images for weight in module.parameters()}
    by_decay = defaultdict(list)
    for weight in filter(lambda weight: weight.requires_grad, networks.parameters()):
        decay = IMAGE_WEIGHT_DECAY if weight in strong else WEIGHT_DECAY
        by_decay[decay if weight.dim() > 1 else 0.0].append(weight)
    muon = [Muon(by_decay.pop(IMAGE_WEIGHT_DECAY), IMAGE_WEIGHT_DECAY)] if brisk and strong else []
    groups = [{"params": weights, "weight_decay": decay} for decay, weights in by_decay.items()]
    return [torch.optim.AdamW(groups, betas=(0.9, 0.99), fused=True), *muon]


def descend(optimisers: Iterable[Optimizer], rate: float) -> None:
    for optimiser in optimisers:
        for group in optimiser.param_groups:
            group["lr"] = rate
        optimiser.step()
        optimiser.zero_grad()


def one_cycle(done: float) -> float:
    """The share of the peak learning rate: a straight rise, then half a cosine down to 0."""
    if done < WARM_UP:
        return done / WARM_UP
    return 0.5 + 0.5 * math.cos(math.pi * (done - WARM_UP) / (1 - WARM_UP))
