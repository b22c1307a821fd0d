"""The deep model's defaults on small tables: each view from the others, beside `RidgeCV`.

    python benchmarks/small_tables.py [name ...]

A quarter of the complete rows is held out. The error is the mean squared error of columns that
were standardised on the training rows, averaged over views.
"""

import sys
import time

import numpy as np
import pandas as pd
from sklearn.linear_model import RidgeCV

from vpcca import DeepPCCA, SparsePCCA
from vpcca.datasets import data_folder

CASES = {  # name: (views, splits)
    "breast_tcga": (["mrna", "mirna", "protein"], 10),
    "mfeat": (["fou", "fac", "kar", "pix", "zer", "mor"], 3),
}


def split(name, seed):
    with np.load(data_folder() / f"{name}.npz") as file:
        views = {view: file[view].astype(float) for view in CASES[name][0]}
    complete = ~np.isnan(np.hstack(list(views.values()))).any(1)
    test = np.random.default_rng(seed).permutation(np.flatnonzero(complete))[: complete.sum() // 4]
    train = np.setdiff1d(np.arange(len(complete)), test)
    views = {v: (x - np.nanmean(x[train], 0)) / np.nanstd(x[train], 0) for v, x in views.items()}
    return [{view: x[rows] for view, x in views.items()} for rows in (train, test)]


def without(views, target):
    return {view: x for view, x in views.items() if view != target}


def ridge(train, test, target):
    known, new = (np.hstack(list(without(views, target).values())) for views in (train, test))
    rows = ~np.isnan(np.c_[known, train[target]]).any(1)
    return RidgeCV(np.logspace(-2, 5, 30)).fit(known[rows], train[target][rows]).predict(new)


def run(name, seed):
    train, test = split(name, seed)
    began = time.perf_counter()
    fit = DeepPCCA(random_state=seed, progress=False).fit(train)
    seconds = time.perf_counter() - began
    scores = {
        "score": fit.score(test),
        "sparse score": SparsePCCA(random_state=seed, progress=False).fit(train).score(test),
    }
    for view, truth in test.items():
        lower, upper = fit.predict_interval(without(test, view), view)
        yield {
            "view": view,
            "DeepPCCA": np.mean((fit.predict(without(test, view), view) - truth) ** 2),
            "RidgeCV": np.mean((ridge(train, test, view) - truth) ** 2),
            "90% coverage": np.mean((lower <= truth) & (truth <= upper)),
            "fit seconds": seconds,
            **scores,
        }


if __name__ == "__main__":
    for name in sys.argv[1:] or CASES:
        records = [record for seed in range(CASES[name][1]) for record in run(name, seed)]
        table = pd.DataFrame(records).groupby("view", sort=False).mean()
        table.loc["mean"] = table.mean()
        print(
            f"\n{name}, mean of {CASES[name][1]} splits\n{table.round(3).to_string()}", flush=True
        )
