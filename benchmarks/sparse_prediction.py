"""Predict each view of held-out rows from the other views, beside ridge regression.

    python benchmarks/sparse_prediction.py

The error is the mean square over that of predicting the training mean, on standardised features.
"""

import argparse

import numpy as np
import pandas as pd
from sklearn.linear_model import RidgeCV
from sparse_cases import Tables, real_views, standardised

from vpcca import SparsePCCA

SPLITS = {"nutrimouse": 40, "breast_tcga": 10, "mfeat": 2}
REGIONS = {"SparsePCCA": 1, "n_regions=32": 32}
RIDGES = {"RidgeCV()": (0.1, 1.0, 10.0), "RidgeCV, wide grid": np.logspace(-2, 5, 15)}


def split(views: Tables, absent: float, seed: int) -> tuple[Tables, Tables]:
    """Three quarters of the complete rows to train on, with views taken out, and the rest."""
    rng = np.random.default_rng(seed)
    complete = np.all([~np.isnan(values).any(1) for values in views.values()], axis=0)
    test, train = np.split(rng.permutation(np.flatnonzero(complete)), [complete.sum() // 4])
    lacks = rng.random((len(train), len(views))) < absent
    lacks[lacks.all(1)] = False
    pairs = zip(views.items(), lacks.T, strict=True)
    given = {name: np.where(rows[:, None], np.nan, x[train]) for (name, x), rows in pairs}
    return standardised(given, {name: x[test] for name, x in views.items()})


def errors(train: Tables, test: Tables) -> list[dict]:
    fits = {
        name: SparsePCCA(n_regions=count, progress=False, random_state=0).fit(train)
        for name, count in REGIONS.items()
    }
    records = []
    for view, truth in test.items():
        others = [name for name in test if name != view]
        given = {name: test[name] for name in others}
        predictions = {name: fit.predict(given, view) for name, fit in fits.items()}
        rows = ~np.isnan(train[view]).any(1)
        inputs = np.nan_to_num(np.hstack([train[name][rows] for name in others]))
        for name, penalties in RIDGES.items():
            ridge = RidgeCV(penalties).fit(inputs, train[view][rows])
            predictions[name] = ridge.predict(np.hstack([test[name] for name in others]))
        misses = {
            name: np.mean((p - truth) ** 2) / np.mean(truth**2) for name, p in predictions.items()
        }
        records.append({"view": view, **misses})
    return records


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--sets", nargs="+", choices=SPLITS, default=list(SPLITS))
    options = parser.parse_args()
    table = pd.DataFrame(
        {"set": name, "absent": absent, **record}
        for name in options.sets
        for absent in (0.0, 0.3)
        for seed in range(options.first_seed, options.first_seed + SPLITS[name])
        for record in errors(*split(real_views(name), absent, seed))
    )
    by_view = table.groupby(["set", "absent", "view"], sort=False).mean()
    by_set = by_view.groupby(["set", "absent"], sort=False).mean()
    print(by_view.round(3), by_set.round(3), by_set.mean().round(3).to_string(), sep="\n\n")


if __name__ == "__main__":
    main()
