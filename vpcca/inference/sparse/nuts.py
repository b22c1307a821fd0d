"""The No-U-Turn sampler on the sparse model's Pyro program."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pyro
import torch
from pyro import poutine
from pyro.infer import NUTS
from pyro.ops.stats import split_gelman_rubin
from torch import Tensor
from torch.distributions import Transform

from vpcca.guides.sparse import SparseGuide
from vpcca.guides.sparse_rows import FactorPrior, row_posterior
from vpcca.inference.monitor import Monitor
from vpcca.inference.sparse.alignment import aligned
from vpcca.inference.sparse.evidence import gaussian_evidence
from vpcca.model.batch import Batch

MAX_TREE_DEPTH = 6
MIN_DRAWS = 4  # for R-hat, which splits each chain in two
GOOD_R_HAT = 1.1
FULL_WARM_UP = 150  # in fewer, the step size cannot settle after a new mass, and chains stick


class _Site(NamedTuple):
    """A site's value is constrain(loc + scale · θ), so that the guide makes θ standard."""

    loc: Tensor
    scale: Tensor
    constrain: Transform


def sample(guide: SparseGuide, batch: Batch, n_chains: int, n_draws: int, monitor: Monitor) -> bool:
    """Put aligned draws into the guide, and tell whether the chains agree.

    Each chain starts at a draw from the guide, and warms up for as long as it then samples.
    """
    program, sites = _target(guide, batch)
    sizes = [site.loc.numel() for site in sites.values()]

    def values_at(theta: Tensor) -> tuple[dict[str, Tensor], Tensor]:
        values, stretch = {}, theta.new_zeros(())
        for (name, site), part in zip(sites.items(), theta.split(sizes), strict=True):
            free = site.loc + site.scale * part.view_as(site.loc)
            values[name] = site.constrain(free)
            stretch = stretch + site.constrain.log_abs_det_jacobian(free, values[name]).sum()
        return values, stretch

    def potential(point: dict[str, Tensor]) -> Tensor:
        values, stretch = values_at(point["theta"])
        trace = poutine.trace(poutine.condition(program, data=values)).get_trace(batch)
        return -trace.log_prob_sum() - stretch

    chains: list[list[dict[str, Tensor]]] = []
    bookmark = monitor.bookmark()
    if earlier := bookmark.resume():
        chains = [
            [{site: value.to(guide.device) for site, value in draw.items()} for draw in chain]
            for chain in earlier["chains"]
        ]
    with monitor.stage("draws", (n_chains - len(chains)) * 2 * n_draws) as note:
        for chain in range(len(chains), n_chains):
            kernel = NUTS(
                potential_fn=potential,
                max_tree_depth=MAX_TREE_DEPTH,
                step_size=0.2,
                adapt_mass_matrix=n_draws >= FULL_WARM_UP,
            )
            point = kernel.initial_params = {"theta": torch.randn(sum(sizes), device=guide.device)}
            kernel.setup(n_draws)
            chains.append([])
            for step in range(2 * n_draws):
                point = kernel.sample(point)
                if step >= n_draws:
                    chains[-1].append(values_at(point["theta"].detach())[0])
                    chains[-1][-1].pop("factors", None)
                with torch.no_grad():
                    log_joint = -potential(point).item() / len(batch)
                divergences = len(kernel.diagnostics()["divergences"]) if step >= n_draws else 0
                note({"log_joint": log_joint, "chain": chain, "divergences": divergences})
            bookmark.keep(lambda: {"chains": chains}, last=True)

    # After Ctrl-C, the chains that are as long as the first are kept.
    kept = [chain for chain in chains if len(chain) == len(chains[0]) >= MIN_DRAWS]
    if not kept:
        return False
    draws = {
        site: torch.stack([torch.stack([draw[site] for draw in chain]) for chain in kept])
        for site in kept[0][0]
    }
    guide.draws = aligned(guide, draws)
    _match_moments(guide)
    r_hats = [split_gelman_rubin(guide.draws[site]).flatten() for site in guide.sites.names]
    return bool(np.quantile(torch.cat(r_hats).cpu(), 0.95) < GOOD_R_HAT)


@torch.no_grad()
def _target(guide: SparseGuide, batch: Batch) -> tuple[Callable[[Batch], None], dict[str, _Site]]:
    """The program to sample, and its sites. Gaussian factors are integrated out if they can be."""
    model, prior, views = guide.model, guide.factor_prior(), guide.summaries()
    sites = {name: _Site(loc.clone(), log.exp(), onto) for name, loc, log, onto in guide.normals()}

    def without_factors(batch: Batch) -> None:
        views = guide.summaries_at(model.sample_sites())
        prior = FactorPrior.of(model.priors["factors"]())
        pyro.factor("x", gaussian_evidence(batch, views, prior).sum())

    if prior.is_gaussian and all(view.is_gaussian for view in views.values()):
        return without_factors, sites
    rows = row_posterior(batch, views, prior)
    sites["factors"] = _Site(rows.mean, rows.root.square().sum(-1).sqrt(), prior.constrain)
    return model.run, sites


@torch.no_grad()
def _match_moments(guide: SparseGuide) -> None:
    for name, loc, log_scale, constrain in guide.normals():
        free = constrain.inv(guide.draws[name])
        loc.copy_(free.mean((0, 1)))
        log_scale.copy_(free.std((0, 1)).clamp(min=1e-8).log())
