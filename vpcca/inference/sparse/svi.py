"""Stochastic variational inference on the sparse model's Pyro program."""

from __future__ import annotations

import copy
import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice
from typing import NamedTuple

import torch
from pyro.infer import Trace_ELBO
from torch import Tensor, nn

from vpcca.guides.sparse import SparseGuide
from vpcca.guides.sparse_rows import Rows, row_posterior
from vpcca.inference.checkpoints import State
from vpcca.inference.gradients import Gradients
from vpcca.inference.monitor import Monitor
from vpcca.inference.runtime import own_noise
from vpcca.model import ranks
from vpcca.model.batch import Batch, total_outputs

BATCH_CELLS = 2**19
MIN_BATCH_ROWS = 256
WINDOW = 12  # the fewest steps over which the ELBO is averaged
LONG_WINDOW = 128  # batches enough for windows of different rows to be compared
SLOWDOWN, N_SLOWDOWNS = 4.0, 3
MAX_RECOVERIES = 3
CRASH = 1.0  # nats a cell below the best window


class Schedule(NamedTuple):
    max_steps: int
    learning_rate: float
    num_particles: int
    tolerance: float  # nats a cell gained from one window to the next
    reach: float = 4.0  # a mean's step, in its own standard deviations, over the learning rate


def train(
    guide: SparseGuide,
    fetch: Callable[[Tensor], Batch],
    n_rows: int,
    schedule: Schedule,
    monitor: Monitor,
) -> tuple[bool, Tensor]:
    """Train a guide and its model. Tell whether they converged, and the standardised factors.

    The factors are those of this process's rows.
    The learning rate falls each time the ELBO levels off, and the third time ends the fit. A
    window whose ELBO is not finite, or far below the best, is undone and taken at a lower rate.
    """
    width = total_outputs(guide.model.layouts)
    n_batches = count_batches(n_rows, width)
    positions = torch.randperm(n_rows).tensor_split(n_batches)
    windows = _windows(n_batches, schedule.max_steps)
    pair = nn.ModuleList([guide.model, guide])
    course = _Course(_state_of(pair), schedule.learning_rate)
    stepper, bookmark = (
        _Stepper(guide, fetch, positions, schedule),
        monitor.bookmark(),
    )
    if earlier := bookmark.resume():
        course = _Course(**earlier["course"])
        pair.load_state_dict(course.weights)
        stepper.load(earlier["stepper"])

    def is_over() -> bool:
        return course.windows == len(windows) or course.slowdowns == N_SLOWDOWNS

    def state() -> State:
        return {"course": vars(course), "stepper": stepper.state()}

    with monitor.stage("windows", len(windows) - course.windows) as note:
        while not (is_over() or monitor.interrupted):
            with own_noise():
                elbos = [stepper.step(number, course.rate) for number in windows[course.windows]]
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
                stepper.forget()
                continue
            course.weights, course.best = _state_of(pair), max(best, typical)
            note({"elbo": elbo})
            if elbo - course.last < schedule.tolerance * width:
                course.slowdowns, course.rate = course.slowdowns + 1, course.rate / SLOWDOWN
            course.last = elbo
            bookmark.keep(state, last=is_over())
    pair.load_state_dict(course.weights)  # Ctrl-C may have come in the middle of a step
    prior = guide.factor_prior()
    means = torch.cat(
        [rows.mean for rows in stepper.objective.rows.values()] or [prior.center[None]]
    )
    converged = course.slowdowns == N_SLOWDOWNS and not course.recoveries
    return converged, ((means - prior.center) / prior.spread).detach()


def count_batches(n_rows: int, width: int) -> int:
    return math.ceil(n_rows / max(BATCH_CELLS // width, MIN_BATCH_ROWS))


def _windows(n_batches: int, max_steps: int) -> list[list[int]]:
    """Each window's batches: whole epochs, or such parts that a fit still sees every row."""
    n_parts = min(max(n_batches // LONG_WINDOW, 1), N_SLOWDOWNS + 1)
    steps = torch.arange(n_batches).repeat(math.ceil(min(WINDOW, max_steps) / n_batches))
    parts = [part.tolist() for part in steps.tensor_split(n_parts)]
    return list(islice(cycle(parts), math.ceil(max_steps * n_parts / len(steps))))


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


class _Objective(nn.Module):
    """`Trace_ELBO` of batch ``number``, whose factors start from where they were last time."""

    def __init__(self, guide: SparseGuide, n_rows: int, num_particles: int) -> None:
        super().__init__()
        self.model, self.guide, self.n_rows = guide.model, guide, n_rows
        self.elbo = Trace_ELBO(num_particles, max_plate_nesting=1)
        self.rows: dict[int, Rows] = {}
        self.number = 0

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        guide, start = self.guide, self.rows.get(self.number)
        with torch.no_grad():
            infer = partial(row_posterior, batch, guide.summaries(), guide.factor_prior())
            rows = infer(start=start, n_steps=1) if start else infer()
        # A covariance for every row would outgrow the data, and its diagonal is start enough.
        shared_root = rows.root.square().sum(-1).reshape(-1, rows.mean.shape[1]).mean(0).sqrt()
        self.rows[self.number] = rows._replace(root=torch.diag(shared_root))
        programs = guide.model.run, partial(guide.run, rows=rows)
        loss = self.elbo.differentiable_loss(*programs, batch, self.n_rows / len(batch))
        return loss, -loss.detach() / self.n_rows


class _Stepper:
    """Adam on the batches at ``positions``."""

    def __init__(
        self,
        guide: SparseGuide,
        fetch: Callable[[Tensor], Batch],
        positions: tuple[Tensor, ...],
        schedule: Schedule,
    ) -> None:
        self.guide, self.positions, self.reach = guide, positions, schedule.reach
        self.objective = _Objective(guide, sum(map(len, positions)), schedule.num_particles)
        self.gradients = Gradients(self.objective, fetch)
        self.optimiser = torch.optim.Adam(
            self.objective.parameters(), betas=(0.8, 0.99), fused=True
        )

    def step(self, number: int, rate: float) -> float:
        """Take one step, and give the ELBO of a row."""
        self.objective.number, self.optimiser.param_groups[0]["lr"] = number, rate
        self.optimiser.zero_grad()
        elbo = self.gradients(self.positions[number])
        self._descend()
        return elbo.item()

    def forget(self) -> None:
        self.optimiser.state.clear()
        self.objective.rows.clear()

    def state(self) -> State:
        """One process writes it, so the rows' factors are kept only if it has them all."""
        held = self.objective.rows if ranks.count() == 1 else {}
        rows = {number: (rows.mean, rows.root) for number, rows in held.items()}
        return {"optimiser": self.optimiser.state_dict(), "rows": rows}

    def load(self, state: State) -> None:
        self.optimiser.load_state_dict(state["optimiser"])
        device, constrain = self.guide.device, self.guide.factor_prior().constrain
        for number, (mean, root) in state["rows"].items():
            self.objective.rows[number] = Rows(mean.to(device), root.to(device), constrain)

    @torch.no_grad()
    def _descend(self) -> None:
        # Adam moves every weight alike, but means are known to very different precisions.
        before = {name: site.loc.clone() for name, site in self.guide.sites.items()}
        self.optimiser.step()
        for name, site in self.guide.sites.items():
            reach = (self.reach * site.log_scale.exp()).clamp(max=1)
            site.loc.copy_(before[name].lerp_(site.loc, reach))


def _state_of(module: nn.Module) -> dict[str, Tensor]:
    return copy.deepcopy(module.state_dict())


def _is_finite(module: nn.Module) -> bool:
    return all(weight.isfinite().all() for weight in module.parameters())
