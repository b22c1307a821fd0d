"""Two made-up tables of any size, for the benchmarks of time and memory."""

import numpy as np
from scipy import sparse

N_SHARED, N_PRIVATE = 6, 2
BLOCK_CELLS = 2**22


def blocks(n_rows, widths, seed=0):
    """Pairs of the shared factors and the float32 views, for a few rows at a time.

    A view is a noisy, slightly bent mix of the shared factors and its own, with a variance near 1.
    The seed changes the rows and not the mix, so another seed gives new rows for the same fit.
    """
    n_factors, mixer = N_SHARED + N_PRIVATE, np.random.default_rng(0)
    mixes = {
        name: mixer.standard_normal((n_factors, width), np.float32) / (4 * n_factors) ** 0.5
        for name, width in widths.items()
    }
    rng, size = np.random.default_rng([1, seed]), BLOCK_CELLS // sum(widths.values())
    for start in range(0, n_rows, size):
        shared, views = rng.standard_normal((min(size, n_rows - start), N_SHARED), np.float32), {}
        for name, mix in mixes.items():
            own = rng.standard_normal((len(shared), N_PRIVATE), np.float32)
            linear = np.hstack([shared, own]) @ mix
            noise = 0.6 * rng.standard_normal(linear.shape, np.float32)
            views[name] = linear + 0.5 * np.tanh(3 * linear) + noise
        yield shared, views


def dense_views(n_rows, widths, seed=0):
    parts = [views for _, views in blocks(n_rows, widths, seed)]
    return {name: np.vstack([part.pop(name) for part in parts]) for name in widths}


def sparse_views(n_rows, widths, floor, seed=0):
    """CSR matrices that keep only the cells above ``floor``."""
    parts = [
        {name: sparse.csr_array(cells * (cells > floor)) for name, cells in views.items()}
        for _, views in blocks(n_rows, widths, seed)
    ]
    return {name: sparse.vstack([part.pop(name) for part in parts]) for name in widths}


def incomplete_views(n_rows, widths):
    """A tenth of the cells are missing, and each view is absent from another tenth of the rows."""
    views, rng = dense_views(n_rows, widths), np.random.default_rng(2)
    for number, cells in enumerate(views.values()):
        cells[rng.random(cells.shape, np.float32) < 0.1] = np.nan
        cells[number::10] = np.nan
    return views
