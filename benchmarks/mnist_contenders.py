"""cca-zoo's deep models on our encoders, and two ways to train them: theirs and ours."""

import itertools

import torch
from cca_zoo.deep import DCCA, DCCAE, DVCCAPrivate
from mnist_protocol import SVM_ROWS
from reporting import Stopwatch
from torch import nn

import vpcca
from vpcca.guides.deep.encoders import ImageEncoder
from vpcca.guides.deep.jitter import MILD
from vpcca.inference.steps import descend, make_optimisers, one_cycle
from vpcca.model.deep.decoders import ImageDecoder
from vpcca.model.networks import Quick

SHAPE = (28, 28)


class Encoder(nn.Module):
    """Our image encoder, which trains in bfloat16 unless ``precise``."""

    def __init__(self, n_out, jitter=True, precise=False):
        super().__init__()
        network = nn.Sequential(ImageEncoder(SHAPE), nn.Linear(256, n_out))
        self.network, self.jitter = network if precise else Quick(network), jitter

    def forward(self, x):
        images = x.unflatten(1, SHAPE)
        return self.network(MILD(images) if self.training and self.jitter else images)


def decoders(n_in):
    return [Quick(ImageDecoder(n_in, SHAPE)) for _ in range(2)]


def dcca(size, rate=1e-3, **encoding):
    return DCCA(size, [Encoder(size, **encoding) for _ in range(2)], rate, reg_covar=1e-4)


def dccae(size, lam):
    return DCCAE(size, [Encoder(size), Encoder(size)], decoders(size), lam=lam, reg_covar=1e-4)


def dvcca_private(size, n_private):
    private = [Encoder(2 * n_private), Encoder(2 * n_private)]
    return DVCCAPrivate(size, Encoder(2 * size), private, decoders(size + n_private), n_private)


def flat(views, name):
    return torch.as_tensor(views[name]).flatten(1)


class Training:
    """A peer on the standardised pixels, stepped without the cost of Lightning or a DataLoader."""

    def __init__(self, model, views, batch_size=200):
        self.model, pixels = model, [flat(views, name) for name in views.names]
        self.scales = [(x.mean(), x.std()) for x in pixels]
        self.inputs = [self.standardised(x, view) for view, x in enumerate(pixels)]
        epochs = (torch.randperm(len(views)).split(batch_size) for _ in itertools.count())
        self.batches = itertools.chain.from_iterable(
            rows[: len(views) // batch_size] for rows in epochs
        )

    def standardised(self, pixels, view):
        center, spread = self.scales[view]
        return (pixels - center) / spread

    def step(self, optimisers, rate):
        rows = next(self.batches)
        self.model.loss({"views": [x[rows] for x in self.inputs]})["objective"].backward()
        descend(optimisers, rate)

    def by_our_recipe(self, rate, seconds):
        """Our optimisers and weight decay, through one cycle of ``seconds``."""
        optimisers, stopwatch = make_optimisers(self.model, 1.0, 0.05), Stopwatch()
        while (done := stopwatch.seconds / seconds) < 1:
            self.step(optimisers, rate * one_cycle(done))
        return self

    @torch.no_grad()
    def encode(self, x, view):
        encoder = self.model.encoders[view].eval()
        codes = torch.cat([encoder(part) for part in x.split(500)])
        encoder.train()
        return codes.numpy()

    def transform(self):
        """A function from views to the rotated one's representation, as the model now is."""

        def codes(views):
            return self.encode(self.standardised(flat(views, "rotated"), 0), 0)

        if isinstance(self.model, DVCCAPrivate):
            return lambda views: codes(views)[:, : self.model.n_components]
        # As cca-zoo advises, linear CCA turns the encodings into canonical variates.
        encodings = (self.encode(x[:SVM_ROWS], view) for view, x in enumerate(self.inputs))
        cca = vpcca.probabilistic_cca(*encodings)
        return lambda views: cca.transform(codes(views))
