"""Noisy MNIST: linear CCA and cca-zoo's deep models, with our encoders and our training time.

    python -m venv /tmp/peers && /tmp/peers/bin/pip install -r benchmarks/peers.txt -e .
    /tmp/peers/bin/python benchmarks/mnist_peers.py

The peers' losses are their own. They also get our jitter, bfloat16 networks, weight decay and
one-cycle rate. Each one's settings are chosen on the validation rows.
"""

import itertools
import time

import numpy as np
import torch
from cca_zoo.deep import DCCA, DCCAE, DVCCAPrivate
from mnist_protocol import HEADINGS, ONE_VIEW, SHORT_EPOCHS, SVM_ROWS, representation
from reporting import SEEDS, print_row, print_table_head, timed
from torch import nn

import vpcca
from vpcca import DeepPCCA, datasets, metrics
from vpcca.guides.encoders import ImageEncoder
from vpcca.guides.jitter import MILD
from vpcca.inference.steps import IMAGE_WEIGHT_DECAY, one_cycle
from vpcca.model.decoders import ImageDecoder
from vpcca.model.networks import Quick

SHAPE, BATCH = (28, 28), 200
TRIAL_SHARE = 1 / 4  # of the time, for each setting that is tried


class Encoder(nn.Module):
    def __init__(self, n_out):
        super().__init__()
        self.network = Quick(nn.Sequential(ImageEncoder(SHAPE), nn.Linear(256, n_out)))

    def forward(self, x):
        images = x.unflatten(1, SHAPE)
        return self.network(MILD(images) if self.training else images)


def decoders(n_in):
    return [Quick(ImageDecoder(n_in, SHAPE)) for _ in range(2)]


def dcca(size):
    return DCCA(size, [Encoder(size), Encoder(size)], reg_covar=1e-4)


def dccae(size, lam):
    return DCCAE(size, [Encoder(size), Encoder(size)], decoders(size), lam=lam, reg_covar=1e-4)


def dvcca_private(size, n_private):
    private = [Encoder(2 * n_private), Encoder(2 * n_private)]
    return DVCCAPrivate(size, Encoder(2 * size), private, decoders(size + n_private), n_private)


# Each peer's candidates: the learning rate, then the arguments of the function that makes it.
PEERS = {
    "DCCA": (dcca, [(5e-3, 10), (1.5e-3, 10), (5e-3, 30)]),
    "DCCAE": (dccae, [(5e-3, 10, 0.1), (1.5e-3, 10, 0.1), (5e-3, 10, 0.9)]),
    "DVCCAPrivate": (dvcca_private, [(5e-3, 30, 30), (1.5e-3, 30, 30), (5e-3, 10, 30)]),
}


def trained(make, settings, views, seconds, seed):
    """The peer's transform of the rotated view, after ``seconds`` of processor time."""
    torch.manual_seed(seed)
    (rate, *arguments), pixels = settings, [flat(views, name) for name in views.names]
    scales = [(x.mean(), x.std()) for x in pixels]
    inputs = [(x - center) / spread for x, (center, spread) in zip(pixels, scales, strict=True)]
    model = make(*arguments)
    descend(model, inputs, rate, seconds)

    @torch.no_grad()
    def encode(x, view):
        return torch.cat([model.eval().encoders[view](part) for part in x.split(500)]).numpy()

    def codes(views):
        return encode((flat(views, "rotated") - scales[0][0]) / scales[0][1], 0)

    if isinstance(model, DVCCAPrivate):
        return lambda views: codes(views)[:, : model.n_components]
    # As cca-zoo advises, linear CCA turns the encodings into canonical variates.
    cca = vpcca.probabilistic_cca(*(encode(x[:SVM_ROWS], m) for m, x in enumerate(inputs)))
    return lambda views: cca.transform(codes(views))


def descend(model, inputs, rate, seconds):
    matrices, others = (
        [w for w in model.parameters() if (w.dim() > 1) == is_matrix] for is_matrix in (True, False)
    )
    groups = [{"params": matrices}, {"params": others, "weight_decay": 0.0}]
    optimiser = torch.optim.AdamW(
        groups, betas=(0.9, 0.99), weight_decay=IMAGE_WEIGHT_DECAY, fused=True
    )
    epochs = (torch.randperm(len(inputs[0])).split(BATCH) for _ in itertools.count())
    began = time.process_time()
    for rows in itertools.chain.from_iterable(epochs):
        if (done := (time.process_time() - began) / seconds) >= 1:
            return
        for group in optimiser.param_groups:
            group["lr"] = rate * one_cycle(done)
        optimiser.zero_grad()
        model.loss({"views": [x[rows] for x in inputs]})["objective"].backward()
        optimiser.step()


def flat(views, name):
    return torch.as_tensor(views[name]).flatten(1)


def validation_error(transform, splits):
    parts = (splits.train, splits.validation)
    return metrics.linear_svm_error(
        *((transform(part.views[:SVM_ROWS]), part.labels[:SVM_ROWS]) for part in parts)
    )


def leading(cca, size):
    return lambda views: cca.transform(flat(views, "rotated"))[:, :size]


if __name__ == "__main__":
    torch.set_num_threads(1)
    splits = datasets.noisy_mnist()
    views = splits.train.views
    print_table_head("Model", "Settings", *HEADINGS)

    fits = [DeepPCCA(max_epochs=SHORT_EPOCHS, progress=False, random_state=seed) for seed in SEEDS]
    seconds = np.mean([timed(fit.fit, views) for fit in fits])
    results = [representation(fit.transform, splits, ONE_VIEW) for fit in fits]
    print_row("DeepPCCA", f"{SHORT_EPOCHS} epochs, {seconds:.0f} s", *np.transpose(results))

    for name, (make, candidates) in PEERS.items():
        trials = [trained(make, s, views, TRIAL_SHARE * seconds, 0) for s in candidates]
        best = candidates[np.argmin([validation_error(trial, splits) for trial in trials])]
        transforms = (trained(make, best, views, seconds, seed) for seed in SEEDS)
        results = [representation(transform, splits, ONE_VIEW) for transform in transforms]
        print_row(name, str(best), *np.transpose(results))

    cca = vpcca.probabilistic_cca(*(flat(views, name) for name in views.names), 30)
    by_size = {size: leading(cca, size) for size in (10, 20, 30)}
    size = min(by_size, key=lambda size: validation_error(by_size[size], splits))
    print_row("Linear CCA", f"{size} components", *representation(by_size[size], splits, ONE_VIEW))
