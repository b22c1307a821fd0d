"""Undo the symmetries of the posterior in draws, so that their means and R-hat mean something."""

from __future__ import annotations

import torch
from pyro import poutine
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from vpcca.guides.sparse import SparseGuide
from vpcca.inference.sparse.handover import from_guide, same_users
from vpcca.model.priors import SitePrior
from vpcca.model.sparse import SparseModel
from vpcca.model.sparse_priors import ARD


@torch.no_grad()
def aligned(guide: SparseGuide, draws: dict[str, Tensor]) -> dict[str, Tensor]:
    """Each draw, (chain, draw, ...), with its factors as near to the guide's as its priors allow.

    Signs and order change only where that leaves the priors' density as it is. Under ARD, factors
    that the same views use are also rotated, as the data barely tells such rotations apart.
    """
    model = guide.model
    flat = {site: values.flatten(0, 1).clone() for site, values in draws.items()}
    reference = torch.cat([view.mean.loadings for view in guide.summaries().values()])
    can_flip, can_swap = _symmetries(guide)
    choices = [model.priors[f"loadings_{view}"].choice for view in model.layouts]
    can_turn = can_flip and guide.factor_prior().is_gaussian and {*map(type, choices)} == {ARD}
    sets = same_users(from_guide(guide)) if can_turn and can_swap else []
    same_columns = (model.allowed[:, :, None] == model.allowed[:, None]).all(0)

    for index in range(len(next(iter(flat.values())))):
        draw = {site: values[index] for site, values in flat.items()}
        loadings = torch.cat([model.assemble(view, draw).loadings for view in model.layouts])
        match = loadings.T @ reference
        order = torch.eye(model.n_factors).to(match)
        if can_swap:
            score = torch.where(same_columns, match.abs() if can_flip else match, -torch.inf)
            order = order[linear_sum_assignment(score.cpu(), maximize=True)[1]]
        match = order.T @ match
        turn = torch.diag(torch.where(can_flip & (match.diagonal() < 0), -1.0, 1.0))
        for columns in sets:
            block = torch.as_tensor(columns)[:, None], torch.as_tensor(columns)
            left, _, right = torch.linalg.svd(match[block])
            turn[block] = left @ right
        _turn_in_place(model, draw, order, turn)
    return {site: flat[site].view_as(values) for site, values in draws.items()}


def _turn_in_place(
    model: SparseModel, draw: dict[str, Tensor], order: Tensor, turn: Tensor
) -> None:
    """Loadings take both changes. A prior's own sites with one value a column take the order."""
    owners = {f"loadings_{view}": model.uses(view) for view in model.layouts}
    for site, uses in {**owners, "factors": model.allowed.any(0)}.items():
        if site in draw:
            draw[site].copy_(draw[site] @ (order @ turn)[uses][:, uses])
        for name in model.priors[site].hyperpriors:
            if draw[name].shape[-1:] == (int(uses.sum()),):
                draw[name].copy_(draw[name] @ order[uses][:, uses])


def _symmetries(guide: SparseGuide) -> tuple[bool, bool]:
    """Whether the priors of factors and loadings ignore signs, and whether they ignore order."""
    model = guide.model
    priors = [model.priors[s] for s in ("factors", *(f"loadings_{v}" for v in model.layouts))]
    flips, swaps = zip(*map(_ignores, priors), strict=True)
    return all(flips), all(swaps)


def _ignores(prior: SitePrior) -> tuple[bool, bool]:
    def roll(value: Tensor) -> Tensor:
        return value.roll(1, -1) if value.shape[-1:] == prior.shape[-1:] else value

    def density(own: dict[str, Tensor], value: Tensor) -> Tensor:
        trace = poutine.trace(poutine.condition(prior, data=own)).get_trace()
        distribution = trace.nodes["_RETURN"]["value"]
        if not distribution.support.check(value).all():
            return value.new_tensor(-torch.inf)
        return trace.log_prob_sum() + distribution.log_prob(value)

    trace = poutine.trace(prior).get_trace()
    own = {name: trace.nodes[name]["value"] for name in prior.hyperpriors}
    value = trace.nodes["_RETURN"]["value"].sample()
    flipped = value * (-1) ** torch.arange(1, value.shape[-1] + 1, device=value.device)
    others = density(own, flipped), density({n: roll(v) for n, v in own.items()}, roll(value))
    flips, swaps = (bool(torch.isclose(other, density(own, value), atol=1e-3)) for other in others)
    return flips, swaps
