import warnings

import numpy as np
import pandas as pd
import pytest
from sklearn.exceptions import ConvergenceWarning

import vpcca


def _fit(kind, views, **settings):
    settings = {"progress": False, "random_state": 0, "device": "cpu", **settings}
    if kind == "sparse":
        estimator = vpcca.SparsePCCA(**{"n_factors": 5, **settings})
    else:
        make = vpcca.DeepPCCA if kind == "deep" else vpcca.DeepPCCA.as_published
        estimator = make(2, 2, **{"max_epochs": 3, **settings})
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        return estimator.fit(views)


@pytest.fixture(autouse=True)
def _no_windows():
    with vpcca.plots.off_screen():
        yield


@pytest.fixture(scope="session")
def fitted():
    return _fit


@pytest.fixture(scope="session")
def views():
    """Two tables that share two factors. The first has one more of its own."""
    rng = np.random.default_rng(0)
    factors, rows = rng.normal(size=(150, 3)), [f"s{i}" for i in range(150)]

    def table(prefix, used, width, unit):
        cells = factors[:, :used] @ rng.normal(size=(used, width))
        cells += 0.4 * rng.normal(size=cells.shape)
        return pd.DataFrame(unit * (cells + 5), rows, [f"{prefix}{j}" for j in range(width)])

    return {"rna": table("gene", 3, 12, 1), "protein": table("cd", 2, 8, 100)}


@pytest.fixture(scope="session")
def sparse(views):
    return _fit("sparse", views)


@pytest.fixture(scope="session")
def deep(views):
    return _fit("deep", views)


@pytest.fixture(params=["sparse", "deep"])
def fit(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def pictures():
    """A grey view whose top half is shared with a colour view, and whose bottom half is private."""
    rng = np.random.default_rng(0)
    shared, private = rng.normal(size=(2, 200, 1, 1))
    grey = np.concatenate([2 * shared * np.ones((2, 4)), private * np.ones((2, 4))], 1)
    colour = shared[:, None] * rng.normal(size=(3, 4, 4))
    views = {"grey": grey, "colour": colour}
    return {name: x + 0.05 * rng.normal(size=x.shape) for name, x in views.items()}


@pytest.fixture(scope="session")
def picture_fits(pictures):
    return {kind: _fit(kind, pictures) for kind in ("sparse", "deep", "published")}
