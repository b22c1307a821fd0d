"""Minibatch SVI of the deep model, stopped on held-out rows."""

from __future__ import annotations

import math
import warnings
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import torch
from pyro.infer import Trace_ELBO
from torch import Tensor, nn

from vpcca.guides.deep import DeepGuide
from vpcca.guides.encoders import ImageEncoder
from vpcca.inference.monitor import Monitor
from vpcca.model.batch import Batch
from vpcca.model.program import mode

WARM_UP = 0.1  # the share of the steps in which the learning rate rises
PATIENCE = 0.2  # the share of the epochs to wait for a better held-out objective
MAX_RECOVERIES = 3
WEIGHT_DECAY, IMAGE_WEIGHT_DECAY = 0.05, 0.5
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
    adapting: bool  # a trained fit to new priors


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
    pair = guide.with_model()
    n_batches = math.ceil(rows.size / schedule.batch_size)
    rate, recoveries, stalled = schedule.learning_rate, 0, False
    measure = "held_out_elbo" if schedule.adapting else "held_out_objective"
    optimiser = _optimiser(pair)
    first = _validate(guide, held_out).get(measure, -math.inf)
    best = _Checkpoint(pair, first)
    with monitor.stage("epochs", schedule.epochs) as note, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Encountered NaN")  # handled below
        for epoch in range(schedule.epochs):
            elbos = []
            with mode(pair.values(), training=True):
                for step, positions in enumerate(torch.randperm(rows.size).tensor_split(n_batches)):
                    batch = rows.fetch(positions).to(guide.device)
                    loss, elbo = _loss(guide, batch, rows.size, schedule.num_particles)
                    done = (epoch + (step + 0.5) / n_batches) / schedule.epochs
                    _descend(optimiser, loss, rate * one_cycle(done))
                    elbos.append(elbo)
            record = {"elbo": torch.stack(elbos).mean().item(), **_validate(guide, held_out)}
            if not all(map(math.isfinite, record.values())) or not _is_finite(pair):
                recoveries += 1
                if recoveries > MAX_RECOVERIES or epoch + 1 == schedule.epochs:
                    raise FloatingPointError(
                        f"The loss is not finite in epoch {epoch + 1}, at a learning rate of "
                        f"{rate:g}. Lower learning_rate, or check your priors and networks."
                    )
                best.restore()
                rate, optimiser = rate / 10, _optimiser(pair)
                continue
            best.offer(record.get(measure, epoch), epoch)
            note(record)
            patience = max(PATIENCE * schedule.epochs, 3)
            if stalled := not schedule.adapting and epoch - best.epoch > patience:
                break
    if monitor.interrupted and _is_finite(pair):  # part of an epoch may be much work
        best.offer(_validate(guide, held_out).get(measure, math.inf), schedule.epochs)
    best.restore()
    pair.zero_grad()
    # Adapting is too short to level off, and is as converged as the fit that it started from.
    converged = not recoveries and (schedule.adapting or stalled or best.has_levelled())
    return Outcome(converged, stalled, best.score - first)


def train_only(
    weights: list[nn.Parameter], guide: DeepGuide, batch: Batch, monitor: Monitor
) -> bool:
    """Maximise the ELBO of one batch over a few weights, with all else as it is."""
    optimiser = torch.optim.Adam(weights)
    with monitor.stage("priors", FEW_STEPS) as note:
        for step in range(FEW_STEPS):
            loss, elbo = _loss(guide, batch, len(batch), 1)
            if not elbo.isfinite():
                raise FloatingPointError("The loss is not finite. Check your priors.")
            _descend(optimiser, loss, FEW_RATE * one_cycle((step + 0.5) / FEW_STEPS))
            note({"elbo": elbo.item()})
    return True


def one_cycle(done: float) -> float:
    """The share of the peak learning rate: a straight rise, then half a cosine down to 0."""
    if done < WARM_UP:
        return done / WARM_UP
    return 0.5 + 0.5 * math.cos(math.pi * (done - WARM_UP) / (1 - WARM_UP))


def _loss(guide: DeepGuide, batch: Batch, n_rows: int, particles: int) -> tuple[Tensor, Tensor]:
    """The loss of one row, and its ELBO, which leaves the agreement term out."""
    # A user's hierarchical prior need not broadcast over particles, so those are run in turn.
    hierarchical = any(prior.hyperpriors for prior in guide.model.priors)
    objective = Trace_ELBO(particles, max_plate_nesting=1, vectorize_particles=not hierarchical)
    loss = objective.differentiable_loss(guide.model.run, guide.run, batch, n_rows / len(batch))
    return loss / n_rows, -loss.detach() / n_rows + (guide.last_penalty if guide.training else 0)


def _descend(optimiser: torch.optim.Optimizer, loss: Tensor, rate: float) -> None:
    for group in optimiser.param_groups:
        group["lr"] = rate
    loss.backward(inputs=[w for group in optimiser.param_groups for w in group["params"]])
    optimiser.step()
    optimiser.zero_grad()


@torch.no_grad()
def _validate(guide: DeepGuide, held_out: Batch | None) -> dict[str, float]:
    """Measure ρ on the held-out rows, where it is not overfitted, and then the objective."""
    if held_out is None:
        return {}
    # The same noise every epoch makes the epochs comparable.
    with torch.random.fork_rng(range(torch.cuda.device_count())):
        torch.manual_seed(0)
        penalty = guide.agree(held_out, guide.encode(held_out), momentum=1.0)
        _, elbo = _loss(guide, held_out, len(held_out), math.ceil(500 / len(held_out)))
    objective = elbo - penalty
    return {"held_out_elbo": elbo.item(), "held_out_objective": objective.item()}


def _optimiser(pair: nn.Module) -> torch.optim.Optimizer:
    """AdamW that decays matrices alone, and those of the image encoders strongly.

    Left free, the image encoders learn the pairs by heart, and agree on the training rows only.
    """
    images = (module for module in pair.modules() if isinstance(module, ImageEncoder))
    strong = {weight for module in images for weight in module.parameters()}
    by_decay = defaultdict(list)
    for weight in filter(lambda weight: weight.requires_grad, pair.parameters()):
        decay = IMAGE_WEIGHT_DECAY if weight in strong else WEIGHT_DECAY
        by_decay[decay if weight.dim() > 1 else 0.0].append(weight)
    groups = [{"params": weights, "weight_decay": decay} for decay, weights in by_decay.items()]
    return torch.optim.AdamW(groups, betas=(0.9, 0.99), fused=True)


def _is_finite(module: nn.Module) -> bool:
    return bool(torch.stack([weight.sum() for weight in module.parameters()]).isfinite().all())


class _Checkpoint:
    """The best state so far."""

    def __init__(self, module: nn.Module, score: float) -> None:
        self.module = module
        self.scores: list[float] = []
        self._keep(score if math.isfinite(score) else -math.inf, -1)

    def offer(self, score: float, epoch: int) -> None:
        self.scores.append(score)
        if score > self.score:
            self._keep(score, epoch)

    def restore(self) -> None:
        self.module.load_state_dict(self.state)

    def has_levelled(self) -> bool:
        """Whether the last tenth of the epochs brought under 2% of the whole gain."""
        if len(self.scores) < 3:
            return False
        earlier = max(self.scores[: -math.ceil(len(self.scores) / 10)])
        return self.score - earlier <= 0.02 * (self.score - self.scores[0]) or self.epoch < 0

    def _keep(self, score: float, epoch: int) -> None:
        self.score, self.epoch = score, epoch
        self.state = {name: value.clone() for name, value in self.module.state_dict().items()}
