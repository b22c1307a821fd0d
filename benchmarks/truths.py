"""The deep model's defaults where the truth is known, and on two curved real tables.

    python benchmarks/truths.py [density] [posterior] [coverage] [priors] [real]

Simulations have 5,000 rows. Times are processor seconds on one thread.
"""

import functools
import sys

import numpy as np
import pyro
import pyro.distributions as dist
import references
import torch
import worlds
from reporting import print_row, print_table_head, timed
from sklearn.base import clone
from sklearn.ensemble import ExtraTreesRegressor, HistGradientBoostingClassifier
from sklearn.mixture import GaussianMixture
from sklearn.model_selection import cross_val_score
from sklearn.neural_network import MLPRegressor
from worlds import WORLDS

import vpcca
from vpcca.priors import Horseshoe

N_ROWS, QUIET = 5000, {"progress": False, "random_state": 0}
LINEAR, CURVED = "linear, 2 views", "curved, 20 + 12"
REAL = {  # the views, and the rows in a block of neighbours
    "sarcos": (["position", "velocity", "acceleration", "torque"], 200),
    "gas_turbine": (["ambient", "turbine", "emissions"], 500),
}


def deep(views, **settings):
    return vpcca.DeepPCCA(**QUIET | settings).fit(views)


@functools.cache
def fitted(world):
    fit = vpcca.DeepPCCA(**QUIET)
    return fit, timed(fit.fit, WORLDS[world].draw(N_ROWS, 0))


def joined(views):
    return np.hstack([*views.values()])


def with_holes(views, share, seed):
    rng = np.random.default_rng(seed)
    return {v: np.where(rng.random(x.shape) < share, np.nan, x) for v, x in views.items()}


def inside(fit, given, view, truth):
    lower, upper = fit.predict_interval(given, view)
    return (lower <= truth) & (truth <= upper)


def coverage_by_view(fit, test):
    shares = [inside(fit, vpcca.Views(test).drop(v), v, x).mean() for v, x in test.items()]
    return f"{min(shares):.1%} to {max(shares):.1%}"


def density():
    print_table_head(
        *["World", "Fit, s", "Score of 10,000 rows, s", "Nats short", "Sparse, nats short"],
        *["Shared: found, true", "Told apart", "Coverage by view"],
    )
    for name, world in WORLDS.items():
        (fit, seconds), test, more = fitted(name), world.draw(500, 1), world.draw(10_000, 2)
        sparse = vpcca.SparsePCCA(**QUIET).fit(world.draw(N_ROWS, 0))
        truth = world.log_density(test).mean()
        rows, is_new = np.r_[joined(more)[:3000], joined(fit.sample(3000))], np.arange(6000) >= 3000
        judge = HistGradientBoostingClassifier(max_iter=60, random_state=0)
        print_row(
            name,
            *[f"{seconds:.1f}", f"{timed(fit.score, more):.1f}"],
            *[f"{truth - each.score(test):.2f}" for each in (fit, sparse)],
            f"{(fit.correlations_ > 0.3).sum()}, {world.n_shared}",
            f"{cross_val_score(judge, rows, is_new, cv=2).mean():.1%}",
            coverage_by_view(fit, test),
        )
    largest = deep(worlds.unrelated(N_ROWS, 0)).correlations_.max()
    print(f"\nThe largest correlation among unrelated views: {largest:.3f}")


def posterior():
    print_table_head("World", "Given", "Width over NUTS's", "NUTS's mass inside", "AIS − score")
    for name in LINEAR, CURVED:
        (fit, _), test = fitted(name), WORLDS[name].draw(30, 3)
        shared = fit.correlations_ > 0.3
        ways = {
            "All": test,
            "Half the cells": with_holes(test, 0.5, 0),
            "One view": {"a": test["a"]},
        }
        for way, given in ways.items():
            torch.manual_seed(0)
            exact = references.nuts(fit, given, 240)[..., shared]
            ours = fit.sample_posterior(given, 2000)["phi"].to_numpy()[0][..., shared]
            lower, upper = np.quantile(ours, [0.05, 0.95], axis=0)
            widths = (upper - lower) / np.ptp(
                np.quantile(exact, [0.05, 0.95], 0, method="weibull"), 0
            )
            gap = references.annealed(fit, given, 8, 600).mean() - fit.score(given)
            mass = ((lower < exact) & (exact < upper)).mean()
            print_row(name, way, f"{np.median(widths):.2f}", f"{mass:.1%}", f"{gap:.2f}")
    drawn = deep(worlds.square(N_ROWS, 0)).sample_predictive({"b": np.full((1, 3), 2.25)}, 4000)
    t = drawn["a"].to_numpy().mean(-1)
    print(f"\nGiven t² = 2.25: |t| < 1 in {np.mean(abs(t) < 1):.1%}, t > 0 in {np.mean(t > 0):.1%}")


def coverage():
    print_table_head(
        "World", "Training holes", "Hidden", "Coverage", "Error over the sparse model's"
    )
    for name in LINEAR, CURVED:
        world, test = WORLDS[name], WORLDS[name].draw(400, 4)
        width = test["b"].shape[1]
        single = np.random.default_rng(0).integers(width, size=(400, 1)) == np.arange(width)
        column = np.broadcast_to(np.arange(width) == 0, single.shape)
        for share in 0, 0.5, 0.9:
            train = with_holes(world.draw(N_ROWS, 0), share, 1)
            fit = deep(train) if share else fitted(name)[0]
            sparse, holed = vpcca.SparsePCCA(**QUIET).fit(train), with_holes(test, share, 2)
            ways = {"As in training": np.isnan(holed["b"]), "A view": np.ones_like(single)}
            for way, hidden in (
                ways if share else {"One cell": single, "A column": column}
            ).items():
                given = holed | {"b": np.where(hidden, np.nan, test["b"])}
                errors = [
                    ((f.predict(given, "b") - test["b"])[hidden] ** 2).mean() for f in (fit, sparse)
                ]
                held = inside(fit, given, "b", test["b"])[hidden].mean()
                print_row(name, f"{share:.0%}", way, f"{held:.1%}", f"{errors[0] / errors[1]:.2f}")
    fit, (test, t) = deep(worlds.fan(N_ROWS, 0)[0]), worlds.fan(1500, 1)
    held, third = (
        inside(fit, {"a": test["a"]}, "b", test["b"]),
        np.digitize(t[:, 0], [-1 / 3, 1 / 3]),
    )
    print("\nBy third of a tenfold noise:", *(f"{held[third == k].mean():.1%}" for k in range(3)))


def unknown_tails(shape):
    df = pyro.sample("df", dist.Pareto(2.0, 0.5))
    return dist.StudentT(df, 0.0, ((df - 2) / df).sqrt())


def priors():
    print_table_head("Factors", "90% interval of df, by seed", "compare's first")
    for df in None, 5:
        train, test = (WORLDS[LINEAR].draw(N_ROWS, seed, df) for seed in (0, 1))
        fits = [deep(train, priors={"phi": unknown_tails}, random_state=seed) for seed in range(3)]
        ends = [f.sample_posterior(test, 1000, None)["df"].quantile([0.05, 0.95]) for f in fits]
        families = {"Normal": dist.Normal(0.0, 1.0), "Student-t": dist.StudentT(5.0)}
        rivals = {name: deep(train, priors={"phi": prior}) for name, prior in families.items()}
        intervals = "; ".join("{:.1f} to {:.1f}".format(*each.values) for each in ends)
        print_row(
            f"Student-t({df})" if df else "Normal", intervals, vpcca.compare(rivals, test).index[0]
        )

    print_table_head("Swap on curved data", "Share of a fresh fit's time", "Swapped − fresh score")
    train, test = (WORLDS[CURVED].draw(N_ROWS, seed) for seed in (0, 1))
    for site, prior in {"phi": dist.StudentT(4.0), "loadings": Horseshoe()}.items():
        swapped = fitted(CURVED)[0].with_priors(**{site: prior})
        fresh = clone(swapped)
        share = timed(swapped.fit, train) / timed(fresh.fit, train)
        gap = swapped.score(test) - fresh.score(test)
        print_row(f"{site}={type(prior).__name__}", f"{share:.2f}", f"{gap:.2f}")


def real():
    print_table_head(
        *["Table", "Fit, s", "Error", "MLPRegressor", "Extra trees", "Score", "GaussianMixture"],
        *["SparsePCCA", "Coverage by view"],
    )
    for name, (names, block) in REAL.items():
        with np.load(vpcca.datasets.data_folder() / f"{name}.npz") as file:
            views = {view: file[view].astype(float) for view in names}
        part = np.arange(len(views[names[0]])) // block % 5
        views = {v: (x - x[part != 2].mean(0)) / x[part != 2].std(0) for v, x in views.items()}
        train, test = ({v: x[rows] for v, x in views.items()} for rows in (part != 2, part == 2))
        fit, target = vpcca.DeepPCCA(**QUIET), names[-1]
        seconds = timed(fit.fit, train)
        known, new = ({v: each[v] for v in names[:-1]} for each in (train, test))
        network = MLPRegressor(hidden_layer_sizes=(128, 128), early_stopping=True, random_state=0)
        peers = network, ExtraTreesRegressor(random_state=0)
        forecasts = [peer.fit(joined(known), train[target]).predict(joined(new)) for peer in peers]
        inner, validation = (joined(views)[rows] for rows in (~np.isin(part, [2, 4]), part == 4))
        mixtures = [GaussianMixture(size, random_state=0) for size in (4, 8, 16, 24, 48)]
        mixture = max(mixtures, key=lambda each: each.fit(inner).score(validation))
        scores = [fit.score(test), mixture.fit(joined(train)).score(joined(test))]
        print_row(
            name,
            f"{seconds:.0f}",
            *[
                f"{((x - test[target]) ** 2).mean():.3f}"
                for x in (fit.predict(new, target), *forecasts)
            ],
            *[f"{x:.2f}" for x in (*scores, vpcca.SparsePCCA(**QUIET).fit(train).score(test))],
            coverage_by_view(fit, {v: x[:: len(x) // 800] for v, x in test.items()}),
        )


if __name__ == "__main__":
    torch.set_num_threads(1)
    parts = {part.__name__: part for part in (density, posterior, coverage, priors, real)}
    for name in sys.argv[1:] or parts:
        parts[name]()
