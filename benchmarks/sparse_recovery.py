"""What the sparse model recovers of simulated data: the structure, and honest intervals.

python benchmarks/sparse_recovery.py
"""

import numpy as np
from sparse_cases import PATTERN, simulated

from vpcca import SparsePCCA
from vpcca.datasets import sinusoids

SEEDS = range(20)
SIMULATIONS = {
    "500 × (200, 100, 50), 20% of cells": (500, (200, 100, 50), {"cells": 0.2}),
    "500 × (200, 100, 50), 20% of views": (500, (200, 100, 50), {"whole": 0.2}),
    "150 × (60, 40, 30), 20% of cells": (150, (60, 40, 30), {"cells": 0.2}),
    "200 × (2000, 1000, 300), 20% of views": (200, (2000, 1000, 300), {"whole": 0.2}),
}


def has_pattern(fit: SparsePCCA, views_by_factors) -> bool:
    return sorted(fit.active_.to_numpy().tolist()) == sorted(
        np.transpose(views_by_factors).tolist()
    )


def toy(method: str) -> None:
    """The paper's section 5.1, started with 15 columns."""
    found, correlations = 0, []
    for seed in SEEDS:
        views, signals = sinusoids(seed)
        fit = SparsePCCA(15, method=method, progress=False, random_state=seed).fit(views)
        found += has_pattern(fit, [[1, 1, 0], [1, 0, 1]])
        between = np.corrcoef(signals.T, fit.transform(views).T)[:3, 3:]
        correlations.append(np.abs(between).max(1).min())
    print(
        f"toy, {method}: structure {found}/{len(SEEDS)}, least correlation {min(correlations):.4f}"
    )


def hidden_cells(name: str, n_rows: int, widths: tuple[int, ...], hidden: dict) -> None:
    found, inside = 0, []
    for seed in SEEDS:
        given, wanted = simulated(n_rows, widths, seed, **hidden)
        fit = SparsePCCA(progress=False, random_state=seed).fit(given)
        found += has_pattern(fit, PATTERN)
        for view, truth in wanted.items():
            lower, upper = fit.predict_interval(given, view, level=0.9)
            inside.append(((lower <= truth) & (truth <= upper))[~np.isnan(truth)])
    coverage = np.concatenate(inside).mean()
    print(f"{name}: pattern {found}/{len(SEEDS)}, 90% intervals cover {coverage:.1%}")


if __name__ == "__main__":
    toy("variational")
    toy("map")
    for name, simulation in SIMULATIONS.items():
        hidden_cells(name, *simulation)
