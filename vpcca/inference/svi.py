"""Minibatch SVI of the deep model, stopped on held-out rows."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn

from vpcca.inference.checkpoints import State
from vpcca.inference.gradients import Gradients
from vpcca.inference.monitor import Monitor, Record
from vpcca.inference.objectives import Objective
from vpcca.inference.runtime import own_noise
from vpcca.inference.steps import descend, make_optimisers, one_cycle
from vpcca.model import ranks
from vpcca.model.batch import Batch
from vpcca.model.program import mode

PATIENCE = 0.2  # the share of the epochs to wait for a better held-out objective
MAX_RECOVERIES = 3
MAX_STEPS = 1000  # between two looks at the held-out rows, and so two checkpoints


class Rows(NamedTuple):
    """Rows that are fetched a batch at a time, by their positions in ``range(size)``."""

    size: int
    fetch: Callable[[Tensor], Batch]


class Schedule(NamedTuple):
    epochs: int
    batch_size: int
    learning_rate: float
    muon: float  # see `make_optimisers`
    weight_decay: float
    clip: float  # the longest gradient, or 0
    adapting: bool  # a model that is fitted already, to its priors


class Outcome(NamedTuple):
    converged: bool
    stopped_early: bool


def train(
    objective: Objective, rows: Rows, held_out: Batch | None, schedule: Schedule, monitor: Monitor
) -> Outcome:
    """Train a guide and its model, and keep the state that the held-out rows score best.

    With no such rows it is the last finite one. A fit that is only adapting runs to its end.
    """
    run, bookmark = _Run(objective, rows, held_out, schedule), monitor.bookmark()
    if earlier := bookmark.resume():
        run.load(earlier)
    with monitor.stage("epochs", schedule.epochs - run.course.epoch) as note:
        while not run.is_over:
            if record := run.one_epoch():
                note(record)
            bookmark.keep(run.state, last=run.is_over)
    if monitor.interrupted and _is_finite(run.pair):  # part of an epoch may be much work
        run.offer(run.judge()[1])
    return run.finish()


def parts_of_epoch(n_rows: float, batch_size: int) -> int:
    """A long pass over the rows is cut into parts, each of which counts as an epoch here."""
    return math.ceil(n_rows / batch_size / MAX_STEPS)


@dataclass
class _Course:
    """How far a run has come, and its best state so far."""

    best_score: float
    best_weights: dict[str, Tensor]
    best_epoch: int = 0  # the number of epochs that led to it
    epoch: int = 0
    recoveries: int = 0
    scores: list[float] = field(default_factory=list)

    def noise(self) -> float:
        """Half of the scores' largest step in the later half of the run so far."""
        later = self.scores[len(self.scores) // 2 :]
        return max((abs(b - a) for a, b in pairwise(later)), default=0) / 2

    def has_levelled(self) -> bool:
        """Whether the last tenth of the epochs brought under 2% of the whole gain."""
        if len(self.scores) < 3:
            return False
        late_gain = self.best_score - max(self.scores[: -math.ceil(len(self.scores) / 10)])
        return late_gain <= 0.02 * (self.best_score - self.scores[0]) or not self.best_epoch


class _Run:
    """Everything that training changes, so that it can be kept and taken up again."""

    def __init__(
        self, objective: Objective, rows: Rows, held_out: Batch | None, schedule: Schedule
    ) -> None:
        self.objective, self.rows, self.held_out = objective, rows, held_out
        self.schedule = schedule
        self.n_parts = parts_of_epoch(rows.size, schedule.batch_size)
        self.n_batches = math.ceil(rows.size / self.n_parts / schedule.batch_size)
        if rows.size // (self.n_parts * self.n_batches) < ranks.count():
            raise ValueError(f"A batch has too few rows to share among {ranks.count()} processes.")
        self.pair = objective.guide.with_model()
        self.weights = [*self.pair.parameters()]
        self.gradients, self.optimisers = Gradients(objective, rows.fetch), self._new_optimisers()
        first = -math.inf if held_out is None else self.judge()[1]
        self.course = _Course(first if math.isfinite(first) else -math.inf, self._weights())

    @property
    def has_stalled(self) -> bool:
        waited = self.course.epoch - self.course.best_epoch
        # An annealed run starts on another objective, and gains most as its rate falls.
        may_stop = not self.schedule.adapting and self.objective.annealing == 1
        return may_stop and waited > max(PATIENCE * self.schedule.epochs, 3)

    @property
    def is_over(self) -> bool:
        return self.course.epoch == self.schedule.epochs or self.has_stalled

    def one_epoch(self) -> Record | None:
        """The epoch's record, or None if it went wrong and was undone."""
        course = self.course
        rate = self.schedule.learning_rate / 10**course.recoveries
        figures, order = [], self._shuffled_part()
        with mode(self.pair.values(), training=True), own_noise():
            for step, positions in enumerate(order.tensor_split(self.n_batches)):
                done = (course.epoch + (step + 0.5) / self.n_batches) / self.schedule.epochs
                self.objective.move_to(done)
                figures.append(self.gradients(positions))
                if self.schedule.clip:
                    nn.utils.clip_grad_norm_(self.weights, self.schedule.clip, foreach=True)
                descend(self.optimisers, rate * one_cycle(done))
        course.epoch += 1
        record, score = self.judge()
        record = ranks.of_first(
            {self.objective.reported: torch.stack(figures).mean().item()} | record
        )
        if all(map(math.isfinite, record.values())) and _is_finite(self.pair):
            self.offer(score)
            return record
        course.recoveries += 1
        if course.recoveries > MAX_RECOVERIES or course.epoch == self.schedule.epochs:
            raise FloatingPointError(
                f"The loss is not finite in epoch {course.epoch}, at a learning rate of "
                f"{rate:g}. Lower learning_rate, or check your priors and networks."
            )
        self.pair.load_state_dict(course.best_weights)
        self.optimisers = self._new_optimisers()
        return None

    @torch.no_grad()
    def judge(self) -> tuple[Record, float]:
        """The held-out figures and score. With no such rows, the later state is the better."""
        if self.held_out is None:
            return {}, self.course.epoch + 0.5
        # The same noise every epoch makes the epochs comparable.
        with torch.random.fork_rng(range(torch.cuda.device_count())), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Encountered NaN")
            torch.manual_seed(0)
            return ranks.of_first(self.objective.judge(self.held_out))

    def offer(self, score: float) -> None:
        course = self.course
        course.scores.append(score)
        # An annealed run's later state has cooled further, so it wins within the scores' own noise.
        noise = course.noise() if self.objective.annealing > 1 else 0
        if score >= course.best_score - noise:
            course.best_score, course.best_epoch = max(score, course.best_score), course.epoch
            course.best_weights = self._weights()

    def finish(self) -> Outcome:
        course = self.course
        self.pair.load_state_dict(course.best_weights)
        self.pair.zero_grad()
        # Adapting is too short to level off, and is as converged as the fit that it started from.
        levelled = self.schedule.adapting or self.has_stalled or course.has_levelled()
        return Outcome(levelled and not course.recoveries, self.has_stalled)

    def state(self) -> State:
        weights, moments = self.pair.state_dict(), [each.state_dict() for each in self.optimisers]
        return {"course": vars(self.course), "weights": weights, "optimisers": moments}

    def load(self, state: State) -> None:
        self.course = _Course(**state["course"])
        self.pair.load_state_dict(state["weights"])
        for optimiser, moments in zip(self.optimisers, state["optimisers"], strict=True):
            optimiser.load_state_dict(moments)

    def _shuffled_part(self) -> Tensor:
        """The parts have a seed of their own, so that a checkpoint need not hold them."""
        whole, part = divmod(self.course.epoch, self.n_parts)
        order = torch.randperm(self.rows.size, generator=torch.Generator().manual_seed(whole))
        rows = order.tensor_split(self.n_parts)[part].sort().values
        return rows[torch.randperm(len(rows))]

    def _new_optimisers(self) -> list[torch.optim.Optimizer]:
        return make_optimisers(self.pair, self.schedule.muon, self.schedule.weight_decay)

    def _weights(self) -> dict[str, Tensor]:
        return {name: value.clone() for name, value in self.pair.state_dict().items()}


def _is_finite(module: nn.Module) -> bool:
    return bool(torch.stack([weight.sum() for weight in module.parameters()]).isfinite().all())
