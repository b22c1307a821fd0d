"""The optimisers of SVI, and their steps."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import nn
from torch.optim import Optimizer

from vpcca.guides.deep.encoders import ImageEncoder
from vpcca.guides.deep.joint import JointGuide
from vpcca.guides.hyper import HyperGuide
from vpcca.guides.mean_field import MeanField
from vpcca.inference.muon import Muon
from vpcca.model.deep.flow import Flow
from vpcca.model.networks import Perceptron
from vpcca.model.priors import SitePrior

WARM_UP = 0.1  # the share of the steps in which the learning rate rises
IMAGE_WEIGHT_DECAY = 0.5


def make_optimisers(networks: nn.Module, muon: float, weight_decay: float) -> list[Optimizer]:
    """AdamW that decays networks' matrices alone, and Muon at ``muon`` times its rate.

    Muon takes the image encoders, or a joint fit's perceptrons. Image encoders decay strongly:
    left free, they learn the pairs by heart and agree on training rows only.
    """

    def weights_of(*kinds: type[nn.Module]) -> set[nn.Parameter]:
        return {w for m in networks.modules() if isinstance(m, kinds) for w in m.parameters()}

    images, undecayed = weights_of(ImageEncoder), weights_of(SitePrior, HyperGuide, MeanField)
    brisk = weights_of(Perceptron) if weights_of(JointGuide) else images | weights_of(Flow)
    groups = defaultdict(list)
    for weight in filter(lambda weight: weight.requires_grad, networks.parameters()):
        is_matrix = weight.dim() > 1 and weight not in undecayed
        decay = (IMAGE_WEIGHT_DECAY if weight in images else weight_decay) * is_matrix
        groups[bool(muon) and is_matrix and weight in brisk, decay].append(weight)
    adam = [{"params": ws, "weight_decay": d} for (by_muon, d), ws in groups.items() if not by_muon]
    muons = [Muon(ws, muon, decay) for (by_muon, decay), ws in groups.items() if by_muon]
    return [torch.optim.AdamW(adam, betas=(0.9, 0.99), fused=True), *muons]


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
