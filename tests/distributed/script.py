"""A user's script, which the tests run both alone and under torchrun."""

import json
import os
import sys
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import torch
from torch import nn

from vpcca import DeepPCCA, SparsePCCA, metrics
from vpcca.cli import main
from vpcca.inference.gradients import Gradients
from vpcca.inference.objectives import Elbo
from vpcca.model import ranks


def simulate(n_rows, seed=0):
    """Three views of one factor, of which the last is only in the first 40% of the rows."""
    rng, loadings = np.random.default_rng(seed), np.random.default_rng(9)
    z = rng.normal(size=(n_rows, 1))
    a, b, c = (z * loadings.normal(size=4) + 0.3 * rng.normal(size=(n_rows, 4)) for _ in "abc")
    c[2 * n_rows // 5 :] = np.nan
    return {"a": a, "b": b, "c": c}


def estimator(**settings):
    torch.manual_seed(0)
    body = {name: nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh()) for name in "abc"}
    decoders = {name: nn.Linear(2, 4) for name in "abc"}
    return DeepPCCA(1, 1, encoders=body, decoders=decoders, random_state=0, **settings)


def one_step():
    """The gradients and statistics of 41 rows, of which only the first 16 have view c."""
    views = simulate(41)
    model, guide = estimator(recipe={"guide": "per_view"}).build(views)
    rows = model.reader(views)
    # Without noise, the step does not depend on the shards.
    with (
        patch("torch.distributions.normal._standard_normal", torch.zeros),
        patch("torch.randn", torch.ones),
        patch("torch.randn_like", torch.ones_like),
        patch("torch.rand_like", torch.ones_like),
    ):
        elbo = Gradients(Elbo(guide, 41), rows.__getitem__)(torch.arange(41))
    pair = guide.with_model()
    gradients = [weight.grad for weight in pair.parameters() if weight.grad is not None]
    parts = elbo, *gradients, *pair.state_dict().values()
    return torch.cat([part.flatten() for part in parts]).tolist()


def whole_fit(folder):
    fit = estimator(max_epochs=16, batch_size=51, learning_rate=0.03)
    fit.fit(simulate(601), checkpoint=folder / "checkpoint")
    fit.save(folder / f"fit_{os.environ.get('RANK', 0)}.vpcca")
    new = simulate(500, seed=1)
    error = metrics.smse(new["b"], fit.predict({"a": new["a"]}, "b"))
    return {"error": error, "phi": fit.transform(new)[:, 0].tolist()}


def images():
    views = simulate(21) | {"c": simulate(21)["c"].reshape(-1, 2, 2)}
    return DeepPCCA(1, 1, max_epochs=1, batch_size=7).fit(views).transform(views)[:, 0].tolist()


def sparse_fits(folder):
    """Of 301 rows, the second process's half has no view c. There are holes, but not in it."""
    views, new = simulate(301), simulate(20, seed=1)
    views["a"][:100:7, 0] = np.nan
    results = {}
    for method in "variational", "map", "svi":
        fit = SparsePCCA(method=method, n_regions=2, random_state=0)
        for _ in range(1 if method == "svi" else 2):  # the second time it resumes
            fit.fit(views, checkpoint=folder / method)
            ranks.of_all(None)  # the first process has written
        cells = fit.predict({"a": new["a"]}, "c").ravel().tolist()
        results[method] = {
            "cells": cells,
            "score": fit.score(new),
            "last": fit.history_.iloc[-1, 0],
        }
    return results


def own_rows():
    try:
        estimator(max_epochs=1).fit(simulate(50, seed=int(os.environ.get("RANK", 0))))
    except ValueError as error:
        return str(error)


def command(folder):
    files = [folder.parent / f"{name}.csv" for name in "ab"]
    options = ["--model", "deep", "--epochs", "2", "--out", folder / "out"]
    with patch("vpcca.report", lambda fit, views, path: path.write_text("")):
        return main(["fit", *map(str, files + options)])


def write_tables(folder):
    for name in "ab":
        table = pd.DataFrame(simulate(41)[name]).add_prefix(name).add_prefix("row", axis=0)
        table.to_csv(folder / f"{name}.csv")


def run(folder):
    results = {"fit": whole_fit(folder), "step": one_step(), "images": images()}
    return results | {
        "sparse": sparse_fits(folder),
        "own_rows": own_rows(),
        "command": command(folder),
    }


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    (folder / f"{os.environ['RANK']}.json").write_text(json.dumps(run(folder)))
