"""Stochastic variational inference on the sparse model's Pyro program."""

from __future__ import annotations

import copy
import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from pyro.infer import Trace_ELBO
from torch import Tensor, nn

from vpcca.guides.sparse import SparseGuide
from vpcca.guides.sparse_rows import Rows, row_posterior
from vpcca.inference.checkpoints import State
from vpcca.inference.monitor import Monitor
from vpcca.model.batch import Batch, total_outputs

BATCH_CELLS = 2**19
MIN_BATCH_ROWS = 256
WINDOW = 12  # the fewest steps over which the ELBO is averaged
SLOWDOWN, N_SLOWDOWNS = 4.0, 3
REACH = 4.0  # a mean's step, in its own standard deviations, over the learning rate
MAX_RECOVERIES = 3
CRASH = 1.0  # nats a cell below the best window


class Schedule(NamedTuple):
    max_steps: int
    learning_rate: float
    num_particles: int
    tolerance: float  # nats a cell gained from one window to the next


def train(
    guide: SparseGuide,
    fetch: Callable[[Tensor], Batch],
    n_rows: int,
    schedule: Schedule,
    monitor: Monitor,
) -> tuple[bool, Tensor]:
    """Train a guide and its model. Tell whether they converged, and the standardised factors.

    The learning rate falls each time the ELBO levels off, and the third time ends the fit. A
    window whose ELBO is not finite, or far below the best, is undone and taken at a lower rate.
    """
    width = total_outputs(guide.model.layouts)
    n_batches = math.ceil(n_rows / max(BATCH_CELLS // width, MIN_BATCH_ROWS))
    positions = torch.randperm(n_rows).tensor_split(n_batches)
    window = [*range(n_batches)] * math.ceil(min(WINDOW, schedule.max_steps) / n_batches)
    n_windows = math.ceil(schedule.max_steps / len(window))
    pair = nn.ModuleList([guide.model, guide])
    course = _Course(_state_of(pair), schedule.learning_rate)
    stepper, bookmark = _Stepper(guide, n_rows, schedule.num_particles), monitor.bookmark()
    if earlier := bookmark.resume():
        course = _Course(**earlier["course"])
        pair.load_state_dict(course.weights)
        stepper.load(earlier["stepper"])

    def is_over() -> bool:
        return course.windows == n_windows or course.slowdowns == N_SLOWDOWNS

    def state() -> State:
        return {"course": vars(course), "stepper": stepper.state()}

    with monitor.stage("windows", n_windows - course.windows) as note:
        while not (is_over() or monitor.interrupted):
            elbos = [
                stepper.step(b, fetch(positions[b]).to(guide.device), course.rate) for b in window
            ]
            elbo = sum(elbos) / len(elbos)
            typical = statistics.median(elbos)  # one wild draw is no crash
            best = course.best if course.windows else elbos[0]
            course.best, course.windows = best, course.windows + 1
            if not (typical > best - CRASH * width and math.isfinite(elbo) and _is_finite(pair)):
                course.recoveries += 1
                if course.recoveries > MAX_RECOVERIES or is_over():
                    raise FloatingPointError(
                        "The loss is not finite, or has run away, at a learning rate of "
                        f"{course.rate:g}. Lower learning_rate, or check your priors and "
                        "likelihoods."
                    )
                pair.load_state_dict(course.weights)
                course.rate /= 10
                stepper = _Stepper(guide, n_rows, schedule.num_particles)
                continue
            course.weights, course.best = _state_of(pair), max(best, typical)
            note({"elbo": elbo})
            if elbo - course.last < schedule.tolerance * width:
                course.slowdowns, course.rate = course.slowdowns + 1, course.rate / SLOWDOWN
            course.last = elbo
            bookmark.keep(state, last=is_over())
    pair.load_state_dict(course.weights)  # Ctrl-C may have come in the middle of a step
    prior = guide.factor_prior()
    means = torch.cat([rows.mean for rows in stepper.rows.values()] or [prior.center[None]])
    converged = course.slowdowns == N_SLOWDOWNS and not course.recoveries
    return converged, ((means - prior.center) / prior.spread).detach()


@dataclass
class _Course:
    """How far a run has come."""

    weights: dict[str, Tensor]  # after the last good window
    rate: float
    windows: int = 0
    slowdowns: int = 0
    recoveries: int = 0
    last: float = -math.inf  # the ELBO of the last window, and of the best
    best: float = -math.inf


class _Stepper:
    """Adam on `Trace_ELBO`. Each batch's factors start from where they were last time."""

    def __init__(self, guide: SparseGuide, n_rows: int, num_particles: int) -> None:
        self.guide, self.n_rows = guide, n_rows
        self.elbo = Trace_ELBO(num_particles, max_plate_nesting=1)
        weights = [*guide.model.parameters(), *guide.parameters()]
        self.optimiser = torch.optim.Adam(weights, betas=(0.8, 0.99), fused=True)
        self.rows: dict[int, Rows] = {}

    def step(self, number: int, batch: Batch, rate: float) -> float:
        """Take one step, and give the ELBO of a row."""
        guide = self.guide
        with torch.no_grad():
            infer = partial(row_posterior, batch, guide.summaries(), guide.factor_prior())
            rows = infer(start=self.rows[number], n_steps=1) if number in self.rows else infer()
        # A covariance for every row would outgrow the data, and its diagonal is start enough.
        shared_root = rows.root.square().sum(-1).reshape(-1, rows.mean.shape[1]).mean(0).sqrt()
        self.rows[number] = rows._replace(root=torch.diag(shared_root))
        programs = guide.model.run, partial(guide.run, rows=rows)
        loss = self.elbo.differentiable_loss(*programs, batch, self.n_rows / len(batch))
        self.optimiser.zero_grad()
        loss.backward()
        self.optimiser.param_groups[0]["lr"] = rate
        self._descend()
        return -loss.item() / self.n_rows

    def state(self) -> State:
        rows = {number: (rows.mean, rows.root) for number, rows in self.rows.items()}
        return {"optimiser": self.optimiser.state_dict(), "rows": rows}

    def load(self, state: State) -> None:
        self.optimiser.load_state_dict(state["optimiser"])
        device, constrain = self.guide.device, self.guide.factor_prior().constrain
        for number, (mean, root) in state["rows"].items():
            self.rows[number] = Rows(mean.to(device), root.to(device), constrain)

    @torch.no_grad()
    def _descend(self) -> None:
        # Adam moves every weight alike, but means are known to very different precisions.
        before = {name: site.loc.clone() for name, site in self.guide.sites.items()}
        self.optimiser.step()
        for name, site in self.guide.sites.items():
            reach = (REACH * site.log_scale.exp()).clamp(max=1)
            site.loc.copy_(before[name].lerp_(site.loc, reach))


def _state_of(module: nn.Module) -> dict[str, Tensor]:
    return copy.deepcopy(module.state_dict())


def _is_finite(module: nn.Module) -> bool:
    return all(weight.isfinite().all() for weight in module.parameters())
