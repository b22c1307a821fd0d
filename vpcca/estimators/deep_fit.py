"""The course of a deep fit: which rows are held out, where it starts and how long it runs."""

from __future__ import annotations

import copy
import math
from typing import TYPE_CHECKING

import numpy as np
import torch

from vpcca.data import Dataset
from vpcca.estimators.deep_build import assemble, choose_n_shared, starts_linear
from vpcca.estimators.identity import checksum, is_same_checksum
from vpcca.guides.agreement import prediction_weight
from vpcca.guides.deep import DeepGuide
from vpcca.inference import svi
from vpcca.inference.deep_start import measure_doubt, start_clusters, start_from_data
from vpcca.inference.monitor import Monitor
from vpcca.inference.runtime import choose_device
from vpcca.model.batch import Batch, total_outputs
from vpcca.model.mixture import GaussianMixture

if TYPE_CHECKING:
    from vpcca.estimators.deep import DeepPCCA

HELD_OUT_SHARE, MIN_HELD_OUT, MAX_HELD_OUT = 0.15, 4, 1500
HELD_OUT_CELLS = 2**23
MIN_SAMPLE_ROWS, SAMPLE_ROWS, SAMPLE_CELLS = 256, 4000, 2**25
STEPS, STEP_CELLS = 3500, 2000  # rows wider than STEP_CELLS get fewer steps
AUGMENTED_VARIETY = 2.3
MIN_EPOCHS, MAX_EPOCHS = 3, 200
BRISK_ROWS = 2000  # for each epoch: on fewer, Muon overfits before the decoders have learned
WARM_SHARE, WARM_PACE = 1 / 8, 1 / 4  # of the first fit's epochs and learning rate
LINEAR_PACE = 1 / 2  # of the learning rate, from a linear start
FEW_ROWS = 100  # below this, the held-out rows are too few to show any gain
HELD_OUT_WORTH = 8.0  # over the row count: the squared error that holding rows out costs


def fit_guide(
    settings: DeepPCCA, data: Dataset, start: DeepPCCA | None, monitor: Monitor
) -> tuple[DeepGuide, bool]:
    """A trained guide, which holds its model, and whether the training converged."""
    if start is not None:
        earlier, new_priors = start.guide_, start is settings._start
        # A linear start that was kept has nothing to add to, unless it is the same data's.
        if not earlier.is_linear or (new_priors and _has_fitted(earlier, data)):
            brief = new_priors and settings.max_epochs == start.max_epochs
            guide, converged = _go_on(settings, data, earlier, monitor, brief)
            return guide, converged and (start.converged_ or not brief)
    # Clusters are found far more surely in a φ that has been learned than in a random one.
    priors = settings.priors or {}
    plain = copy.copy(settings)
    plain.priors = {site: prior for site, prior in priors.items() if not _clusters(site, prior)}
    guide, converged = _fit_afresh(plain, data, monitor)
    if len(plain.priors) == len(priors):
        return guide, converged
    guide, adapted = _go_on(settings, data, guide, monitor, brief=True)
    return guide, converged and adapted


def started(settings: DeepPCCA, data: Dataset, n_shared: int) -> DeepGuide:
    """An untrained guide in evaluation mode, with its weights started from the data."""
    guide = assemble(settings, data.schema, n_shared)
    start_from_data(guide, _sample(data), starts_linear(settings, data.schema))
    guide.with_model().to(choose_device(settings.device)).eval()
    return guide


def _fit_afresh(settings: DeepPCCA, data: Dataset, monitor: Monitor) -> tuple[DeepGuide, bool]:
    n_shared = choose_n_shared(settings, data.schema, len(data))
    training, held_out = _split(data)
    guide = started(settings, training, n_shared)
    linear, epochs = starts_linear(settings, data.schema), _epochs(settings, training)
    pace = LINEAR_PACE if linear else 1.0
    brisk = _variety(settings, data) * len(training) >= BRISK_ROWS * epochs
    schedule = _schedule(settings, epochs, pace)._replace(brisk=brisk)
    outcome = _train(guide, training, held_out, schedule, monitor)
    gain = outcome.gain
    if outcome.stopped_early and not monitor.interrupted:
        # The best epoch came at a high learning rate, so it has yet to settle.
        epochs = min(len(monitor.records) // 4, epochs - len(monitor.records))
        settling = _schedule(settings, epochs, pace / 4)
        gain += _train(guide, training, held_out, settling, monitor).gain
    guide.epochs_run += len(monitor.records)

    # On few rows, the linear start from all of them beats a small gain that cost some of them.
    model = guide.model
    exact = all(layout.likelihood.continuous for layout in model.layouts.values())
    if linear and exact and not monitor.interrupted:
        per_error = settings.agreement * prediction_weight(model) * len(model.views)
        if len(data) < FEW_ROWS or gain < per_error * HELD_OUT_WORTH / len(data):
            guide = started(settings, data, n_shared)
            guide.linear_checksum += checksum(data)
            return guide, _train_priors_alone(settings, guide, data, monitor)
    return guide, outcome.converged


def _go_on(
    settings: DeepPCCA, data: Dataset, earlier: DeepGuide, monitor: Monitor, brief: bool
) -> tuple[DeepGuide, bool]:
    guide = _carried_over(settings, data, earlier)
    if monitor.interrupted:
        return guide, False
    if guide.is_linear:
        return guide, _train_priors_alone(settings, guide, data, monitor)
    training, held_out = _split(data)
    epochs = _epochs(settings, training)
    if brief:
        epochs = max(int(WARM_SHARE * (int(earlier.epochs_run) or epochs)), 1)
    schedule = _schedule(settings, epochs, WARM_PACE)._replace(adapting=brief)
    return guide, _train(guide, training, held_out, schedule, monitor).converged


def _epochs(settings: DeepPCCA, training: Dataset) -> int:
    """How many epochs to run, with each of `svi.parts_of_epoch` counted as one."""
    parts = svi.parts_of_epoch(len(training), settings.batch_size)
    if settings.max_epochs:
        return settings.max_epochs * parts
    steps = STEPS * min(STEP_CELLS / total_outputs(training.schema.layouts), 1)
    epochs = _variety(settings, training) * steps / math.ceil(len(training) / settings.batch_size)
    return max(int(np.clip(epochs, 1, MAX_EPOCHS)) * parts, MIN_EPOCHS)


def _variety(settings: DeepPCCA, data: Dataset) -> float:
    """How many plain rows one row is worth: it takes as much longer to learn, and to overfit."""
    has_images = any(layout.is_image for layout in data.schema.layouts.values())
    return AUGMENTED_VARIETY if settings.augment and has_images else 1.0


def _carried_over(settings: DeepPCCA, data: Dataset, earlier: DeepGuide) -> DeepGuide:
    """A guide with the new settings and the earlier weights, but for those of changed priors."""
    old = earlier.model
    guide = assemble(settings, data.schema, settings.n_shared or old.n_shared)
    pair = guide.with_model().to(choose_device(settings.device)).eval()
    changed = [
        site for site, prior in guide.model.priors.items() if prior.given != old.priors[site].given
    ]
    owners = [
        f"{part}.{old.priors.names.index(site)}."
        for site in changed
        for part in ("model.priors", "model.rulers", "guide.hyper")
    ]
    state = earlier.with_model().state_dict()
    state = {name: value for name, value in state.items() if not name.startswith(tuple(owners))}
    state |= {n: value for n, value in pair.state_dict().items() if n.startswith(tuple(owners))}
    try:
        pair.load_state_dict(state)
    except RuntimeError as error:
        raise ValueError(
            "The fit cannot go on, since n_shared, n_private or a network has changed. "
            "Fit a new estimator."
        ) from error
    if "phi" in changed and _clusters("phi", guide.model.priors["phi"].given):
        with torch.no_grad():
            phi = earlier.shared(earlier.encode(_sample(data).to(earlier.device))).mean
        start_clusters(guide, old.rulers["phi"].standardise(phi).to(guide.device))
    return guide


def _train_priors_alone(
    settings: DeepPCCA, guide: DeepGuide, data: Dataset, monitor: Monitor
) -> bool:
    """Train what the priors have to learn, if anything, and leave the linear start as it is."""
    learned = [*guide.model.priors.parameters(), *guide.hyper.parameters()]
    return not learned or svi.train_only(learned, guide, _sample(data).to(guide.device), monitor)


def _schedule(settings: DeepPCCA, epochs: int, pace: float) -> svi.Schedule:
    rate = settings.learning_rate * pace
    return svi.Schedule(epochs, settings.batch_size, rate, settings.num_particles)


def _train(
    guide: DeepGuide,
    training: Dataset,
    held_out: Batch | None,
    schedule: svi.Schedule,
    monitor: Monitor,
) -> svi.Outcome:
    rows = svi.Rows(len(training), lambda positions: training.batch(positions.numpy()))
    outcome = svi.train(guide, rows, held_out and held_out.to(guide.device), schedule, monitor)
    measure_doubt(guide, _sample(training).to(guide.device))
    return outcome


def _split(data: Dataset) -> tuple[Dataset, Batch | None]:
    """Training and held-out rows. The split has no seed, so a fit that goes on has the same."""
    n_held = min(int(HELD_OUT_SHARE * len(data)), MAX_HELD_OUT, _affordable(data, HELD_OUT_CELLS))
    if n_held < MIN_HELD_OUT:
        return data, None
    order = np.random.default_rng(0).permutation(len(data))
    return data.subset(np.sort(order[n_held:])), data.batch(np.sort(order[:n_held]))


def _sample(data: Dataset) -> Batch:
    n_rows = min(SAMPLE_ROWS, _affordable(data, SAMPLE_CELLS))
    return data.batch(torch.randperm(len(data))[:n_rows].numpy())


def _affordable(data: Dataset, n_cells: int) -> int:
    """How many rows one batch may hold."""
    return max(n_cells // total_outputs(data.schema.layouts), MIN_SAMPLE_ROWS)


def _has_fitted(guide: DeepGuide, data: Dataset) -> bool:
    return is_same_checksum(guide.linear_checksum.item(), checksum(data))


def _clusters(site: str, prior: object) -> bool:
    return site == "phi" and isinstance(prior, GaussianMixture)
