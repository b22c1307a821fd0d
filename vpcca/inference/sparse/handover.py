"""Loadings and noise on their way from one solver to the next, or into a guide."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vpcca.guides.sparse import POINT, SparseGuide
from vpcca.guides.sparse_rows import FactorPrior
from vpcca.inference.sparse.map import Point
from vpcca.inference.sparse.moves import ACTIVE
from vpcca.inference.sparse.regression import Gaussians
from vpcca.inference.sparse.variational import State
from vpcca.model.sparse_priors import GammaPrecision

VARIMAX_STEPS = 100


class ViewEstimate(NamedTuple):
    mean: np.ndarray  # (outputs, K + known) loadings, then offsets
    variance: np.ndarray  # the same shape
    noise: np.ndarray  # (outputs,) or (1,) standard deviations
    noise_spread: np.ndarray  # the standard deviation of their logarithms


class Estimate(NamedTuple):
    """A posterior's moments, for factors with mean 0 and variance 1."""

    views: list[ViewEstimate]
    allowed: np.ndarray  # (views, K)

    @property
    def loadings(self) -> list[np.ndarray]:
        return [view.mean[:, : self.allowed.shape[1]] for view in self.views]

    def turned(self, turn: np.ndarray) -> Estimate:
        """With the loadings C turn, (K, new K). Mixed columns must have the same users."""
        n_factors, n_known = len(turn), self.views[0].mean.shape[1] - len(turn)
        whole = np.zeros((n_factors + n_known, turn.shape[1] + n_known), np.float32)
        whole[:n_factors, :-n_known], whole[n_factors:, -n_known:] = turn, np.eye(n_known)
        views = [
            v._replace(mean=v.mean @ whole, variance=v.variance @ whole**2) for v in self.views
        ]
        return Estimate(views, self.allowed @ (turn != 0))


def from_state(state: State) -> Estimate:
    views = []
    for q, (shape, rate) in zip(state.loadings, state.noise, strict=True):
        variance = _conditional_variances(q)
        views.append(ViewEstimate(q.mean, variance, np.sqrt(rate / shape), 0.5 / np.sqrt(shape)))
    return Estimate(views, state.allowed)


def from_point(point: Point) -> Estimate:
    views = [
        ViewEstimate(c.astype(np.float32), np.zeros(c.shape), np.sqrt([sigma]), np.zeros(1))
        for c, sigma in zip(point.loadings, point.variances, strict=True)
    ]
    return Estimate(views, point.allowed)


@torch.no_grad()
def from_guide(guide: SparseGuide) -> Estimate:
    center, spread = factor_units(guide.factor_prior())
    views = []
    for _, mean, variance in guide.summaries().values():
        offsets = mean.offsets.clone()
        offsets[:, 0] += mean.loadings @ center
        parts = (
            torch.cat([mean.loadings * spread, offsets], -1),
            torch.cat([variance.loadings * spread**2, variance.offsets], -1),
            mean.noise,
            variance.noise.sqrt() / mean.noise,
        )
        views.append(ViewEstimate(*(part.cpu().numpy().copy() for part in parts)))
    return Estimate(views, guide.model.allowed.cpu().numpy())


@torch.no_grad()
def into_guide(guide: SparseGuide, estimate: Estimate) -> None:
    """Move a new guide, and what its model's priors learn, to an estimate."""
    model = guide.model
    center, spread = factor_units(guide.factor_prior())
    for view, parts in zip(model.layouts, estimate.views, strict=True):
        mean, variance, noise, noise_spread = (torch.from_numpy(p).to(center) for p in parts)
        deviation = variance.sqrt().clamp(min=POINT)
        loadings, offsets = mean[:, : len(center)] / spread, mean[:, len(center) :].clone()
        offsets[:, 0] -= loadings @ center
        guide.sites[f"offsets_{view}"].move_to(offsets, deviation[:, len(center) :])
        site, uses = f"loadings_{view}", model.uses(view)
        guide.sites[site].move_to(
            loadings[:, uses], (deviation[:, : len(center)] / spread)[:, uses]
        )
        guide.hyper[site].start_at(model.priors[site], *guide.sites[site].moments())
        if (site := f"noise_{view}") in guide.sites.names:
            guide.sites[site].move_to(noise, (noise * noise_spread).clamp(min=POINT))
            choice = model.priors[site].choice
            if isinstance(choice, GammaPrecision) and choice.rate is None:
                model.priors[site].unconstrained[0].copy_((choice.shape / (noise**-2).mean()).log())


def canonical_turn(estimate: Estimate) -> np.ndarray:
    """The signed permutation that puts the strongest factor first, and large loadings positive."""
    strength = np.sum([(loadings**2).mean(0) for loadings in estimate.loadings], 0)
    skew = np.sum([np.vecdot(c.T, c.T**2) for c in estimate.loadings], 0)
    return np.diag(np.where(skew < 0, -1.0, 1.0))[:, np.argsort(-strength, kind="stable")]


def canonical(estimate: Estimate) -> Estimate:
    return estimate.turned(canonical_turn(estimate))


def with_one_noise_level(estimate: Estimate) -> Estimate:
    views = []
    for view in estimate.views:
        noise = np.sqrt((view.noise**2).mean(keepdims=True))
        views.append(view._replace(noise=noise, noise_spread=view.noise_spread[:1]))
    return estimate._replace(views=views)


def resized(estimate: Estimate, n_factors: int) -> Estimate:
    """The first ``n_factors`` factors, with unused ones added if there are too few."""
    views, allowed = estimate.turned(np.eye(estimate.allowed.shape[1], n_factors))
    added = np.s_[:, estimate.allowed.shape[1] : n_factors]
    allowed[added] = True
    for view in views:
        view.variance[added] = view.variance[:, -1:]
    return Estimate(views, allowed)


def with_more_factors(estimate: Estimate, fresh: Estimate, most: int | None) -> Estimate:
    """If ``fresh`` has more factors, add its strongest directions that ``estimate`` lacks."""
    n_old = estimate.allowed.shape[1]
    room = np.inf if most is None else most - estimate.allowed.all(0).sum()
    n_new = int(min(fresh.allowed.shape[1] - n_old, room))
    if n_new <= 0:
        return estimate
    old, found = np.vstack(estimate.loadings), np.vstack(fresh.loadings)
    left, sizes, _ = np.linalg.svd(
        found - old @ np.linalg.lstsq(old, found)[0], full_matrices=False
    )
    ends = np.cumsum([len(view.mean) for view in estimate.views])[:-1]
    wider = resized(estimate, n_old + n_new)
    for view, added in zip(wider.views, np.split(left * sizes, ends), strict=True):
        view.mean[:, n_old : n_old + n_new] = added[:, :n_new]
    return wider


def same_users(estimate: Estimate) -> list[np.ndarray]:
    """The sets of factors that the same views use. Under ARD each set can turn almost freely."""
    strength = np.array([(loadings**2).mean(0) for loadings in estimate.loadings])
    patterns = np.vstack([strength > ACTIVE * strength.max(1, keepdims=True), estimate.allowed])
    kinds = np.unique(patterns, axis=1, return_inverse=True)[1].ravel()
    return [np.flatnonzero(kinds == kind) for kind in range(kinds.max() + 1)]


def sparsest(estimate: Estimate) -> Estimate:
    """Turn each set of `same_users` by varimax. Gradients would find that turn very slowly."""
    stacked = np.vstack(estimate.loadings).astype(float)
    turn = np.eye(stacked.shape[1])
    for columns in same_users(estimate):
        turn[np.ix_(columns, columns)] = _varimax(stacked[:, columns])
    return canonical(estimate.turned(turn))


def _varimax(loadings: np.ndarray) -> np.ndarray:
    turn = np.eye(loadings.shape[1])
    for _ in range(VARIMAX_STEPS):
        turned = loadings @ turn
        squares = turned * turned
        left, _, right = np.linalg.svd(loadings.T @ (turned * (squares - squares.mean(0))))
        turn, before = left @ right, turn
        if np.abs(turn - before).max() < 1e-4:
            break
    return turn


def _conditional_variances(q: Gaussians) -> np.ndarray:
    """The variances of the closest mean field: 1 over the diagonal of each precision."""
    free = q.axes.any(1)
    variances = np.zeros_like(q.mean)
    variances[:, free] = 1 / ((1 / q.variances) @ np.linalg.inv(q.axes[free]) ** 2)
    return variances


def factor_units(prior: FactorPrior) -> tuple[Tensor, Tensor]:
    """The centre and spread of z itself."""
    low, high = (prior.constrain(prior.center + sign * prior.spread) for sign in (-1, 1))
    return (high + low) / 2, (high - low) / 2
