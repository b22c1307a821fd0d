import numpy as np
import pytest
from torch import nn

from vpcca import DeepPCCA


def simulate(n_rows, widths=(6, 5), rho=(0.9, 0.6), noise=0.3, seed=0):
    """Views from the linear model itself, with one private coordinate each, and their true φ."""
    rng, loadings = np.random.default_rng(seed), np.random.default_rng(99)
    rho = np.array(rho)
    phi = rng.normal(size=(n_rows, len(rho)))
    views = {}
    for name, width in zip("abcd", widths, strict=False):
        shared = np.sqrt(rho) * phi + np.sqrt(1 - rho) * rng.normal(size=phi.shape)
        z = np.c_[shared, rng.normal(size=n_rows)]
        axes = np.linalg.qr(loadings.normal(size=(width, z.shape[1])))[0].T * 2
        views[name] = z @ axes + noise * rng.normal(size=(n_rows, width))
    return views, phi


@pytest.fixture(scope="session", name="simulate")
def simulate_fixture():
    return simulate


def with_linear_networks(**settings):
    """A fit whose evidence and posterior are known in closed form."""
    views, _ = simulate(4000)
    return DeepPCCA(
        2,
        1,
        encoders={name: nn.Identity() for name in views},
        decoders={name: nn.Linear(3, x.shape[1]) for name, x in views.items()},
        max_epochs=50,
        batch_size=400,
        progress=False,
        random_state=0,
        **settings,
    ).fit(views)


@pytest.fixture(scope="session")
def per_view_fit():
    return with_linear_networks(tie_correlations=True, learning_rate=0.05)


@pytest.fixture(scope="session")
def joint_fit():
    return with_linear_networks(learning_rate=0.015)


@pytest.fixture(scope="session", params=["joint_fit", "per_view_fit"])
def linear_fit(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def three_views():
    return simulate(300, widths=(6, 5, 4))[0]


@pytest.fixture(scope="session")
def three_view_fit(three_views):
    return DeepPCCA(2, 1, max_epochs=2, progress=False, random_state=0).fit(three_views)
