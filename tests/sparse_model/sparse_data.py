"""Small simulated tables for the sparse model's tests."""

import numpy as np
import torch

from vpcca import SparsePCCA
from vpcca.inference.sparse.blocks import cut
from vpcca.inference.sparse.cells import Dense
from vpcca.model.batch import Batch, Layout, Observed
from vpcca.model.likelihoods import Normal

# Views by factors: one shared by all, one by a pair, and one private to each view.
PATTERN = np.array([[1, 1, 1, 0, 0], [1, 1, 0, 1, 0], [1, 0, 0, 0, 1]])
PAIR = np.array([[1, 1, 0], [1, 0, 1]])


def simulate(n_rows=120, widths=(10, 8), pattern=PAIR, noise=0.5, seed=0):
    """Views named a, b, ..., and their factors."""
    rng = np.random.default_rng(seed)
    factors = rng.normal(size=(n_rows, pattern.shape[1]))
    views = {}
    for name, width, used in zip("abc", widths, pattern, strict=False):
        signal = factors @ (rng.normal(size=(width, len(used))) * used).T
        views[name] = signal + noise * rng.normal(size=signal.shape)
    return views, factors


def punch(views, cells=0.0, whole=0.0, seed=0):
    rng = np.random.default_rng(seed)
    return {
        name: np.where((rng.random(x.shape) < cells) | (rng.random((len(x), 1)) < whole), np.nan, x)
        for name, x in views.items()
    }


def rows(views, which):
    return {name: values[which] for name, values in views.items()}


def model(n_factors=None, **settings):
    return SparsePCCA(n_factors, **{"progress": False, "random_state": 0, **settings})


def blocks_of(views, covariates=None):
    """The solvers' form of the views, in double precision and unscaled."""
    arrays = list(views.values())
    present = np.column_stack([~np.isnan(x).all(1) for x in arrays])
    covariates = np.empty((len(present), 0)) if covariates is None else covariates
    widths = [x.shape[1] for x in arrays]
    layout = present, widths, covariates, True, torch.device("cpu")
    return cut(lambda view, chosen: Dense.of(arrays[view][chosen]), *layout)


def has_pattern(fit, pattern):
    return sorted(fit.active_.to_numpy().tolist()) == sorted(pattern.T.tolist())


def explained(truth, estimates):
    """The share of each column of ``truth`` that a regression on ``estimates`` explains."""
    design = np.column_stack([estimates, np.ones(len(truth))])
    residuals = truth - design @ np.linalg.lstsq(design, truth)[0]
    return 1 - residuals.var(0) / truth.var(0)


class Unscaled:
    """A reader for models that are built by hand, which takes batches as they are."""

    def __init__(self, views, n_covariates=0):
        self.layouts = {name: Layout(x.shape[1:], Normal()) for name, x in views.items()}
        self.n_covariates = n_covariates

    def __call__(self, batch, covariates=None):
        return batch


def as_batch(views, covariates):
    tensors = {name: torch.tensor(x, dtype=torch.float32) for name, x in views.items()}
    observed = {name: Observed(x.nan_to_num(), ~x.isnan()) for name, x in tensors.items()}
    return Batch(observed, torch.tensor(covariates, dtype=torch.float32))
