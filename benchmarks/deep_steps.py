"""What one training step of DeepPCCA costs, beside a bare PyTorch step on the same networks.

    python benchmarks/deep_steps.py

The bare step is a plain variational autoencoder of each view, with the same precision and
optimisers. It has no jitter, no φ, no agreement term and no Pyro.
"""

import time

import numpy as np
import torch
from mnist_protocol import BOTH_VIEWS, dense_decoder, dense_encoder
from reporting import print_row, print_table_head
from torch.utils.flop_counter import FlopCounterMode

from vpcca import DeepPCCA, datasets
from vpcca.inference.gradients import Gradients
from vpcca.inference.objectives import Elbo
from vpcca.inference.runtime import isolated
from vpcca.inference.steps import descend, make_optimisers
from vpcca.model.networks import has_bfloat16, reduced_precision

ROUNDS, STEPS, RATE = 9, 5, 1e-4


def steps(views, batch_size=200, **settings):
    """Our step and the bare one, each on a fresh batch of the same rows."""
    model, guide = DeepPCCA(**settings, device="cpu", random_state=0).build(views)
    data, optimisers = model.reader.read(views), make_optimisers(guide.with_model(), 1.0, 0.05)
    gradients = Gradients(Elbo(guide, len(data)), lambda rows: data.batch(rows.numpy()))
    inputs = {}
    for view, (x, _) in data.batch().views.items():
        encoder = guide.encoders[view]
        shape = encoder.layout.input_shape
        components = encoder.components(x)
        inputs[view] = x, components, components if encoder.project else x.unflatten(1, shape)

    def ours():
        gradients(torch.randint(len(data), (batch_size,)))
        descend(optimisers, RATE)

    def bare():
        rows, loss = torch.randint(len(data), (batch_size,)), 0
        for view, (x, components, shaped) in inputs.items():
            encoder = guide.encoders[view]
            mean, log_variance, _ = encoder.network(shaped[rows]).split(encoder.widths, -1)
            if encoder.private:
                shared = mean[:, : model.n_shared]
                with reduced_precision(x.device, wanted=True):
                    private = encoder.private(torch.cat([components[rows], shared.detach()], 1))
                mean = torch.cat([shared, private.float()], 1)
            z = mean + (log_variance / 2).exp() * torch.randn_like(mean)
            misfit = (model.decoders[view].network(z) - x[rows]).square().sum()
            loss = loss + misfit + (mean.square() + log_variance.exp() - log_variance).sum()
        (loss / batch_size).backward()
        descend(optimisers, RATE)

    return ours, bare


def seconds(*functions):
    """The median time of each. They take turns, so that a slow spell hits all alike."""
    times = np.empty((ROUNDS, len(functions)))
    for turn, which in np.ndindex(times.shape):
        began = time.perf_counter()
        for _ in range(STEPS):
            functions[which]()
        times[turn, which] = (time.perf_counter() - began) / STEPS
    return np.median(times, 0)


def operations(function):
    """Floating-point operations in its matrix products and convolutions."""
    with FlopCounterMode(display=False) as counter:
        function()
    return counter.get_total_flops()


def product():
    """One large matrix product, in the precision that the networks train in."""
    square = torch.randn(2048, 2048, dtype=torch.bfloat16 if has_bfloat16("cpu") else None)
    return lambda: square @ square


def paper_networks():
    return {
        "encoders": {view: dense_encoder(dropout=0) for view in BOTH_VIEWS},
        "decoders": {view: dense_decoder(dropout=0) for view in BOTH_VIEWS},
    }


def cases():
    images = datasets.noisy_mnist().train.views[:10_000]
    yield "Noisy MNIST, default networks", steps(images)
    yield "The same, with agreement=0", steps(images, agreement=0)
    for size in 200, 400, 1000:
        yield f"Noisy MNIST, 3 × 1024, batches of {size}", steps(images, size, **paper_networks())


if __name__ == "__main__":
    print_table_head("Case", "Ours, ms", "Bare, ms", "Ratio", "GFLOP/s", "Peak", "Share, %")
    with isolated(0):
        for name, (ours, bare) in cases():
            own, plain, best = seconds(ours, bare, large := product())
            rate, peak = operations(ours) / own / 1e9, operations(large) / best / 1e9
            times = f"{1e3 * own:.1f}", f"{1e3 * plain:.1f}", f"{own / plain:.2f}"
            print_row(name, *times, f"{rate:.0f}", f"{peak:.0f}", f"{100 * rate / peak:.0f}")
