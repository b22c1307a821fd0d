"""Slow, exact answers about a fitted deep model, from its Pyro program alone: NUTS and AIS."""

import itertools
import math

import pyro
import torch
from pyro import poutine
from pyro.infer import MCMC, NUTS


def log_densities(fit, batch, latents):
    """Each row's log prior and log-likelihood, at the loadings' means."""
    given = poutine.condition(fit.model_.run, latents | fit.guide_.loading_means())
    trace = poutine.trace(given).get_trace(batch)
    sites = {name: trace.nodes[name] for name in [*latents, *(f"x_{v}" for v in batch.views)]}
    terms = {name: site["fn"].log_prob(site["value"]) for name, site in sites.items()}
    return sum(terms.pop(name) for name in latents), sum(terms.values())


class Coordinates:
    """The latents that reach a decoder, as one vector a row. Their priors must be N(0, 1)."""

    def __init__(self, fit, batch):
        model = fit.model_
        self.fit, self.batch = fit, batch
        self.masks = {"phi": torch.ones(model.n_shared, dtype=torch.bool)}
        self.masks |= {f"eps_{v}": model.residuals[f"eps_{v}"].in_use for v in model.views}
        self.sizes = [int(mask.sum()) for mask in self.masks.values()]

    def log_densities(self, u):
        latents = {
            site: u.new_zeros(len(u), len(mask)).masked_scatter(mask, part)
            for (site, mask), part in zip(self.masks.items(), u.split(self.sizes, -1), strict=True)
        }
        return log_densities(self.fit, self.batch, latents)


def nuts(fit, views, n_draws):
    """Draws of φ, (draws, rows, coordinates). One chain takes all the rows."""
    space = Coordinates(fit, fit.schema_(views))
    start = fit.guide_.posterior(space.batch).sample()
    kernel = NUTS(potential_fn=lambda z: -sum(space.log_densities(z["u"])).sum(), max_tree_depth=6)
    chain = MCMC(kernel, n_draws, n_draws // 3, {"u": start}, disable_progbar=True)
    with pyro.validation_enabled(False):
        chain.run()
    return chain.get_samples()["u"][..., : fit.model_.n_shared].numpy()


def annealed(fit, views, n_chains, n_steps, n_leaps=4):
    """Each row's log evidence in the data's units, by AIS from the prior with Hamiltonian moves."""
    rows = fit.schema_(views)
    space = Coordinates(fit, rows[torch.arange(len(rows)).repeat(n_chains)])

    def at(u, beta):
        prior, cells = space.log_densities(u := u.detach().requires_grad_())
        (slope,) = torch.autograd.grad((prior + beta * cells).sum(), u)
        return (prior + beta * cells).detach(), cells.detach(), slope

    u = torch.randn(len(space.batch), sum(space.sizes))
    log_weights, size = torch.zeros(len(u)), 0.5
    betas = torch.linspace(0, 1, n_steps + 1) ** 4
    with pyro.validation_enabled(False):
        for earlier, beta in itertools.pairwise(betas):
            before, cells, slope = at(u, beta)
            log_weights += (beta - earlier) * cells
            new, momentum, step = u, torch.randn_like(u), size * (0.5 + torch.rand(len(u), 1))
            before = before - momentum.square().sum(1) / 2
            for _ in range(n_leaps):
                momentum = momentum + step * slope / 2
                after, _, slope = at(new := new + step * momentum, beta)
                momentum = momentum + step * slope / 2
            accepted = torch.rand(len(u)).log() < after - momentum.square().sum(1) / 2 - before
            u, size = new.where(accepted[:, None], u), size * (0.93 + accepted.float().mean() / 10)
    evidence = log_weights.view(n_chains, -1).logsumexp(0) - math.log(n_chains)
    return (evidence + fit.schema_.log_jacobian(rows)).numpy()
