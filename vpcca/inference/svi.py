"""Minibatch SVI of the deep model, stopped on held-out rows."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor, nn

from vpcca.guides.deep import DeepGuide
from vpcca.inference.checkpoints import State
from vpcca.inference.gradients import Gradients
from vpcca.inference.monitor import Monitor, Record
from vpcca.inference.runtime import own_noise
from vpcca.inference.steps import Objective, descend, make_optimisers, one_cycle
from vpcca.model import ranks
from vpcca.model.batch import Batch
from vpcca.model.program import mode

PATIENCE = 0.2  # the share of the epochs to wait for a better held-out objective
MAX_RECOVERIES = 3
MAX_STEPS = 1000  # between two looks at the held-out rows, and so two checkpoints
FEW_STEPS, FEW_RATE = 30, 0.1


class Rows(NamedTuple):
    """Rows that are fetched a batch at a time, by their positions in ``range(size)``."""

    size: int
    fetch: Callable[[Tensor], Batch]


class Schedule(NamedTuple):
    epochs: int
    batch_size: int
    learning_rate: float
    num_particles: int
    adapting: bool = False  # a trained fit to new priors
    brisk: bool = False  # see `make_optimisers`


class Outcome(NamedTuple):
    converged: bool
    stopped_early: bool
    gain: float  # of the held-out objective over its value before the first step


def train(
    guide: DeepGuide, rows: Rows, held_out: Batch | None, schedule: Schedule, monitor: Monitor
) -> Outcome:
    """Train a guide and its model, and keep the best state.

    The best state has the highest held-out ELBO minus agreement penalty, since the ELBO alone can
    prefer a φ that the views do not share. With no held-out rows it is the last finite one.
    A fit that adapts to new priors has its φ already, so it runs to the end and the ELBO decides.
    """
    run, bookmark = _Run(guide, rows, held_out, schedule), monitor.bookmark()
    if earlier := bookmark.resume():
        run.load(earlier)
    with monitor.stage("epochs", schedule.epochs - run.course.epoch) as note:
        while not run.is_over:
            if record := run.one_epoch():
                note(record)
            bookmark.keep(run.state, last=run.is_over)
    if monitor.interrupted and _is_finite(run.pair):  # part of an epoch may be much work
        run.offer(_validate(guide, held_out).get(run.measure, math.inf))
    return run.finish()


def parts_of_epoch(n_rows: int, batch_size: int) -> int:
    """A long pass over the rows is cut into parts, each of which counts as an epoch here."""
    return math.ceil(n_rows / batch_size / MAX_STEPS)


def train_only(
    weights: list[nn.Parameter], guide: DeepGuide, batch: Batch, monitor: Monitor
) -> bool:
    """Maximise the ELBO of one batch over a few weights, with all else as it is."""
    optimiser, objective = torch.optim.Adam(weights), Objective(guide, len(batch))
    with monitor.stage("priors", FEW_STEPS) as note:
        for step in range(FEW_STEPS):
            loss, elbo = objective(batch)
            if not elbo.isfinite():
                raise FloatingPointError("The loss is not finite. Check your priors.")
            loss.backward(inputs=weights)
            descend([optimiser], FEW_RATE * one_cycle((step + 0.5) / FEW_STEPS))
            note({"elbo": elbo.item()})
    return True


@dataclass
class _Course:
    """How far a run has come, and its best state so far."""

    first_score: float
    best_score: float
    best_weights: dict[str, Tensor]
    best_epoch: int = 0  # the number of epochs that led to it
    epoch: int = 0
    recoveries: int = 0
    scores: list[float] = field(default_factory=list)

    def has_levelled(self) -> bool:
        """Whether the last tenth of the epochs brought under 2% of the whole gain."""
        if len(self.scores) < 3:
            return False
        late_gain = self.best_score - max(self.scores[: -math.ceil(len(self.scores) / 10)])
        return late_gain <= 0.02 * (self.best_score - self.scores[0]) or not self.best_epoch


class _Run:
    """Everything that training changes, so that it can be kept and taken up again."""

    def __init__(
        self, guide: DeepGuide, rows: Rows, held_out: Batch | None, schedule: Schedule
    ) -> None:
        self.guide, self.rows, self.held_out, self.schedule = guide, rows, held_out, schedule
        self.n_parts = parts_of_epoch(rows.size, schedule.batch_size)
        self.n_batches = math.ceil(rows.size / self.n_parts / schedule.batch_size)
        if rows.size // (self.n_parts * self.n_batches) < ranks.count():
            raise ValueError(f"A batch has too few rows to share among {ranks.count()} processes.")
        self.pair = guide.with_model()
        self.gradients = Gradients(Objective(guide, rows.size, schedule.num_particles), rows.fetch)
        self.optimisers = make_optimisers(self.pair, schedule.brisk)
        self.measure = "held_out_elbo" if schedule.adapting else "held_out_objective"
        first = ranks.of_first(_validate(guide, held_out)).get(self.measure, -math.inf)
        self.course = _Course(first, first if math.isfinite(first) else -math.inf, self._weights())

    @property
    def has_stalled(self) -> bool:
        waited = self.course.epoch - self.course.best_epoch
        return not self.schedule.adapting and waited > max(PATIENCE * self.schedule.epochs, 3)

    @property
    def is_over(self) -> bool:
        return self.course.epoch == self.schedule.epochs or self.has_stalled

    def one_epoch(self) -> Record | None:
        """The epoch's record, or None if it went wrong and was undone."""
        course = self.course
        rate = self.schedule.learning_rate / 10**course.recoveries
        elbos, order = [], self._shuffled_part()
        with mode(self.pair.values(), training=True), own_noise():
            for step, positions in enumerate(order.tensor_split(self.n_batches)):
                done = (course.epoch + (step + 0.5) / self.n_batches) / self.schedule.epochs
                for _, encoder in self.guide.encoders.items():
                    encoder.done = done
                elbos.append(self.gradients(positions))
                descend(self.optimisers, rate * one_cycle(done))
        course.epoch += 1
        record = {"elbo": torch.stack(elbos).mean().item(), **_validate(self.guide, self.held_out)}
        record = ranks.of_first(record)
        if all(map(math.isfinite, record.values())) and _is_finite(self.pair):
            self.offer(record.get(self.measure, course.epoch))
            return record
        course.recoveries += 1
        if course.recoveries > MAX_RECOVERIES or course.epoch == self.schedule.epochs:
            raise FloatingPointError(
                f"The loss is not finite in epoch {course.epoch}, at a learning rate of "
                f"{rate:g}. Lower learning_rate, or check your priors and networks."
            )
        self.pair.load_state_dict(course.best_weights)
        self.optimisers = make_optimisers(self.pair, self.schedule.brisk)
        return None

    def offer(self, score: float) -> None:
        course = self.course
        course.scores.append(score)
        if score > course.best_score:
            course.best_score, course.best_epoch = score, course.epoch
            course.best_weights = self._weights()

    def finish(self) -> Outcome:
        course = self.course
        self.pair.load_state_dict(course.best_weights)
        self.pair.zero_grad()
        # Adapting is too short to level off, and is as converged as the fit that it started from.
        levelled = self.schedule.adapting or self.has_stalled or course.has_levelled()
        gain = course.best_score - course.first_score
        return Outcome(levelled and not course.recoveries, self.has_stalled, gain)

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

    def _weights(self) -> dict[str, Tensor]:
        return {name: value.clone() for name, value in self.pair.state_dict().items()}


@torch.no_grad()
def _validate(guide: DeepGuide, held_out: Batch | None) -> Record:
    """Measure ρ on the held-out rows, where it is not overfitted, and then the objective."""
    if held_out is None:
        return {}
    # The same noise every epoch makes the epochs comparable.
    with torch.random.fork_rng(range(torch.cuda.device_count())), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Encountered NaN")
        torch.manual_seed(0)
        penalty = guide.agree(held_out, guide.encode(held_out), momentum=1.0)
        _, elbo = Objective(guide, len(held_out), math.ceil(500 / len(held_out)))(held_out)
    objective = elbo - penalty
    return {"held_out_elbo": elbo.item(), "held_out_objective": objective.item()}


def _is_finite(module: nn.Module) -> bool:
    return bool(torch.stack([weight.sum() for weight in module.parameters()]).isfinite().all())
