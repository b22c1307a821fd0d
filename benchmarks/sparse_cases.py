"""The tables on which the sparse model and its peers are compared.

Every contender gets the same standardised views, with NaN at the hidden cells, and returns a
reconstruction of each. The error is the root mean square over the hidden cells.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd

from vpcca.datasets import data_folder

Tables = dict[str, np.ndarray]

# Views by factors: three shared by all, three by a pair, and two private to each view.
PATTERN = np.array(
    [
        [1, 1, 1, 1, 1, 0, 1, 1, 0, 0, 0, 0],
        [1, 1, 1, 1, 0, 1, 0, 0, 1, 1, 0, 0],
        [1, 1, 1, 0, 1, 1, 0, 0, 0, 0, 1, 1],
    ]
)


class Case(NamedTuple):
    """The views to fit, and the cells to predict (NaN where a cell does not count)."""

    given: Tables
    wanted: Tables

    def error(self, reconstruction: Tables) -> float:
        misses = [(reconstruction[name] - cells).ravel() for name, cells in self.wanted.items()]
        counted = np.concatenate([~np.isnan(cells).ravel() for cells in self.wanted.values()])
        return float(np.sqrt(np.mean(np.concatenate(misses)[counted] ** 2)))


def standardised(given: Tables, wanted: Tables) -> Case:
    """Scale by the given cells, and drop the columns that do not vary among them."""
    case = Case({}, {})
    for name, values in given.items():
        table = pd.DataFrame(values)
        center, scale = table.mean().to_numpy(), table.std(ddof=0).to_numpy()
        varies = scale > 0
        for source, target in zip((given, wanted), case, strict=True):
            scaled = (source[name][:, varies] - center[varies]) / scale[varies]
            target[name] = np.ascontiguousarray(scaled)
    return case


def hide(views: Tables, rng: np.random.Generator, cells: float = 0, whole: float = 0) -> Case:
    """Hide a fraction of the cells, or of each view's rows; every row keeps one view."""
    n_rows = len(next(iter(views.values())))
    absent = rng.random((n_rows, len(views))) < whole
    absent[absent.all(axis=1), 0] = False
    given, wanted = {}, {}
    for (name, values), rows in zip(views.items(), absent.T, strict=True):
        hidden = (rng.random(values.shape) < cells) | rows[:, None]
        given[name] = np.where(hidden, np.nan, values)
        wanted[name] = np.where(hidden, values, np.nan)
    return standardised(given, wanted)


def simulated(n_rows: int, widths: tuple[int, ...], seed: int, **hidden: float) -> Case:
    """Gaussian factors and loadings in `PATTERN`, with a noise level for each feature.

    Where nothing is hidden, the cells to predict are the same signal under new noise.
    """
    rng = np.random.default_rng(seed)
    factors = rng.normal(size=(n_rows, PATTERN.shape[1]))
    views, again = {}, {}
    for number, (width, used) in enumerate(zip(widths, PATTERN, strict=True)):
        loadings = rng.normal(size=(width, len(used))) * used * rng.uniform(0.3, 0.8, len(used))
        signal, noise = factors @ loadings.T, rng.uniform(0.7, 1.5, width)
        for target in views, again:
            target[f"view{number}"] = signal + noise * rng.normal(size=signal.shape)
    return hide(views, rng, **hidden) if hidden else standardised(views, again)


VIEWS = {
    "mfeat": ["fou", "fac", "kar", "pix", "zer", "mor"],
    "breast_tcga": ["mrna", "mirna", "protein"],
    "nutrimouse": ["gene", "lipid"],
    "scmt": ["rna", "met_enhancers", "met_cpg_islands", "met_promoters"],
    "cll": ["drugs", "mutations"],
}


def real_views(name: str) -> Tables:
    if name == "cll":
        paths = {view: data_folder() / f"cll_{view}.csv.gz" for view in VIEWS[name]}
        return {view: pd.read_csv(p, index_col=0).to_numpy(float) for view, p in paths.items()}
    with np.load(data_folder() / f"{name}.npz") as arrays:
        return {view: arrays[view].astype(float) for view in VIEWS[name]}


def real(name: str, seed: int) -> Case:
    return hide(real_views(name), np.random.default_rng(seed), cells=0.1)


CASES: dict[str, Callable[[int], Case]] = {
    "small": partial(simulated, 500, (200, 100, 50)),
    "tall": partial(simulated, 10_000, (400, 300, 100)),
    "wide": partial(simulated, 200, (5000, 4000, 300), whole=0.2),
    "holes": partial(simulated, 3000, (400, 300, 100), cells=0.2),
    **{name: partial(real, name) for name in ("mfeat", "breast_tcga", "scmt", "cll")},
}
