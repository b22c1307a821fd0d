"""Simulations whose densities, latents and numbers of shared factors are known."""

import itertools

import numpy as np
from scipy import special, stats


class Linear:
    """Normal factors, each used by the views that ``users`` lists for it."""

    def __init__(self, widths, users, seed):
        rng = np.random.default_rng(seed)
        uses = np.repeat([[m in views for views in users] for m in range(len(widths))], widths, 0)
        self.loadings = rng.normal(size=uses.shape) * uses
        self.noise, self.widths = rng.uniform(0.5, 2, len(uses)), widths
        self.n_shared = sum(len(views) > 1 for views in users)

    def draw(self, n_rows, seed, df=None):
        """With ``df``, the factors are Student-t with a variance of 1."""
        rng = np.random.default_rng(seed)
        shape = n_rows, self.loadings.shape[1]
        factors = rng.standard_t(df, shape) * np.sqrt(1 - 2 / df) if df else rng.normal(size=shape)
        cells = factors @ self.loadings.T + self.noise * rng.normal(size=(n_rows, len(self.noise)))
        return _by_view(np.split(cells, np.cumsum(self.widths)[:-1], 1))

    def log_density(self, views):
        covariance = self.loadings @ self.loadings.T + np.diag(self.noise**2)
        return stats.multivariate_normal(cov=covariance).logpdf(np.hstack([*views.values()]))


class Curved:
    """Each view is a random tanh network of two shared latents and one of its own."""

    n_shared, noise, line = 2, 0.3, np.linspace(-4, 4, 61)

    def __init__(self, widths, seed):
        rng = np.random.default_rng(seed)
        shapes = [[(3, 16), (16,), (16, width)] for width in widths]
        self.layers = [[rng.normal(size=shape) for shape in view] for view in shapes]

    def means(self, view, latents):
        weights, biases, readout = self.layers[view]
        return np.tanh(latents @ weights + biases) @ readout / 3

    def draw(self, n_rows, seed):
        rng = np.random.default_rng(seed)
        shared = rng.normal(size=(n_rows, 2))
        own = rng.normal(size=(len(self.layers), n_rows))
        means = [self.means(view, np.c_[shared, eps]) for view, eps in enumerate(own)]
        return _by_view(mean + self.noise * rng.normal(size=mean.shape) for mean in means)

    def log_density(self, views):
        """By quadrature: over each view's own latent, and then over the shared ones."""
        grid = np.array([*itertools.product(self.line, repeat=3)])
        log_weights = special.log_softmax(-(self.line**2) / 2)
        total = np.add.outer(log_weights, log_weights).ravel()
        for view, cells in enumerate(views.values()):
            means = self.means(view, grid) / self.noise
            lengths = (means**2).sum(1).reshape(-1, len(self.line)) / 2 - log_weights
            given_shared = [
                special.logsumexp((means @ row).reshape(lengths.shape) - lengths, 1)
                for row in cells / self.noise
            ]
            total = total + given_shared + stats.norm(0, self.noise).logpdf(cells).sum(1)[:, None]
        return special.logsumexp(total, 1)


def square(n_rows, seed, width=3):
    """Views of t and of t²."""
    rng = np.random.default_rng(seed)
    t = rng.normal(size=(n_rows, 1))
    return _by_view(mean + 0.1 * rng.normal(size=(n_rows, width)) for mean in (t, t**2))


def fan(n_rows, seed):
    """Two views of t, of which the second's noise grows tenfold over the range of t. Also t."""
    rng = np.random.default_rng(seed)
    t = rng.uniform(-1, 1, (n_rows, 1))
    return _by_view(
        t + sd * rng.normal(size=(n_rows, 4)) for sd in (0.05, 0.05 * 10 ** ((t + 1) / 2))
    ), t


def unrelated(n_rows, seed):
    """Views that share nothing: skewed, heavy-tailed and in two clumps."""
    rng, shape = np.random.default_rng(seed), (n_rows, 6)
    clumps = rng.choice([-1, 1], (n_rows, 1)) + 0.3 * rng.normal(size=shape)
    return _by_view([rng.exponential(size=shape), rng.standard_t(3, shape), clumps])


def _by_view(parts):
    return dict(zip("abcd", parts, strict=False))


WORLDS = {
    "linear, 2 views": Linear([30, 20], [(0, 1)] * 3 + [(0,), (0,), (1,), (1,)], 1),
    "linear, 4 views": Linear(
        [25, 15, 10, 8], [(0, 1, 2, 3)] * 2 + [(0, 1), (2, 3), (1, 3), (0,), (1,), (2,), (3,)], 2
    ),
    "curved, 20 + 12": Curved([20, 12], 3),
    "curved, 15 + 10 + 6": Curved([15, 10, 6], 4),
    "curved, 30 + 20": Curved([30, 20], 5),
}
