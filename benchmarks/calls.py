"""The time and peak memory of every public call, from 100 to 1,000,000 rows. This needs Linux.

python benchmarks/calls.py [--models sparse deep] [--kinds dense sparse incomplete] [--rows N ...]
"""

import argparse
import ctypes
import math
import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import pairwise, product
from pathlib import Path
from typing import NamedTuple

import numpy as np
from reporting import print_row, print_table_head
from synthetic_tables import dense_views, incomplete_views, sparse_views

import vpcca

MODELS = {"sparse": "SparsePCCA", "deep": "DeepPCCA"}
KINDS = {
    "dense": dense_views,
    "sparse": partial(sparse_views, floor=1.4),  # which a tenth of the cells exceed
    "incomplete": incomplete_views,
}
WIDTHS = {"a": 100, "b": 50}
ROWS = [100, 1_000, 10_000, 100_000, 1_000_000]
DRAWS, COMMAND_ROWS, PROMPT_ROWS = 20, 100_000, 10_000
NOISE_SECONDS = 0.02
ALWAYS_RUN = ("fit", "save", "report")
NOT_AFTER_FIT = ("fit", "with_priors, fit", "vpcca fit", "vpcca transform", "vpcca predict")

METHOD = """Default settings, on float32 views of 100 and 50 columns, a fresh process for each size.
A cell is seconds by the clock, and the peak MB that the call adds (for a command, in all).
predict and predict_interval give the second view from the first. Draws are {draws} a row.
The commands read CSV files of dense tables, up to {command_rows:,} rows.
`vpcca fit` includes the report, and trains the deep model for one epoch only.
A call after the fit is left out (–) if, by its time on fewer rows, it would take over {limit:g} s.
The ratio is the largest for ten times the rows, with times under {noise} s counted as that."""


class Cost(NamedTuple):
    seconds: float
    megabytes: float
    user_seconds: float  # of the processors, outside the kernel


def megabytes(field):
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def restart_peak():
    """Hand freed memory back, restart the high-water mark, and give the MB that are in use."""
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    return megabytes("VmRSS")


def public_calls(estimator, views, folder):
    """Each call by name, in an order in which they can run."""
    from pyro.distributions import StudentT

    given = {"a": views["a"]}
    heavy = {"phi" if isinstance(estimator, vpcca.DeepPCCA) else "factors": StudentT(4.0)}
    return {
        "fit": lambda: estimator.fit(views),
        "transform": lambda: estimator.transform(views),
        "predict": lambda: estimator.predict(given, "b"),
        "predict_interval": lambda: estimator.predict_interval(given, "b"),
        "impute": lambda: estimator.impute(views),
        "score": lambda: estimator.score(views),
        "sample_posterior": lambda: estimator.sample_posterior(views, DRAWS),
        "sample_predictive": lambda: estimator.sample_predictive(given, DRAWS),
        "with_priors": lambda: estimator.with_priors(**heavy),
        "with_priors, fit": lambda: estimator.with_priors(**heavy).fit(views),
        "save": lambda: estimator.save(folder / "fit.vpcca"),
        "load": lambda: vpcca.load(folder / "fit.vpcca"),
        "report": lambda: vpcca.report(estimator, views, folder / "report.html"),
    }


def measure_calls(model, kind, n_rows, left_out, folder):
    warnings.simplefilter("ignore")
    estimator = getattr(vpcca, MODELS[model])(progress=False, random_state=0)
    views, costs = KINDS[kind](n_rows, WIDTHS), {}
    for name, call in public_calls(estimator, views, folder).items():
        if name in left_out:
            continue
        resting, began, user = restart_peak(), time.perf_counter(), os.times().user
        try:
            call()
            seconds = time.perf_counter() - began
            costs[name] = Cost(seconds, megabytes("VmHWM") - resting, os.times().user - user)
        except ValueError as error:
            if "would take" not in str(error):
                raise
            costs[name] = "refused"
    return costs


def write_tables(n_rows, folder):
    for name, cells in dense_views(n_rows, WIDTHS).items():
        header = ",".join(f"{name}{column}" for column in range(cells.shape[1]))
        np.savetxt(folder / f"{name}.csv", cells, "%.5f", ",", header=header, comments="")


def measure_commands(model, n_rows, folder):
    in_fresh_process(write_tables, n_rows, folder)
    commands = {
        "fit": f"a.csv b.csv --model {model}" + " --epochs 1" * (model == "deep"),
        "transform": "out/fit.vpcca a.csv b.csv",
        "predict": "out/fit.vpcca a.csv --view b",
    }
    shared = ["--out", "out", "--overwrite", "--quiet"]
    return {
        f"vpcca {name}": measure_python("-m", "vpcca", name, *rest.split(), *shared, cwd=folder)
        for name, rest in commands.items()
    }


def measure_python(*arguments, cwd=None):
    began = time.perf_counter()
    with subprocess.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL, cwd=cwd) as run:
        _, status, usage = os.wait4(run.pid, 0)
    if status:
        raise RuntimeError(f"python {' '.join(arguments)} failed.")
    return Cost(time.perf_counter() - began, usage.ru_maxrss / 1024, usage.ru_utime)


def in_fresh_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def measure_sizes(model, kind, sizes, limit):
    """The cost of each call at each size, by call."""
    table = {}
    for n_rows in sizes:
        left_out = {
            name
            for name, costs in table.items()
            if name not in ALWAYS_RUN and expected_seconds(costs, n_rows) > limit
        }
        with tempfile.TemporaryDirectory() as folder:
            found = in_fresh_process(measure_calls, model, kind, n_rows, left_out, Path(folder))
            if kind == "dense" and n_rows <= COMMAND_ROWS:
                found |= measure_commands(model, n_rows, Path(folder))
        for name, cost in found.items():
            table.setdefault(name, {})[n_rows] = cost
    return table


def seconds_by_rows(costs, clock="seconds"):
    return [(n, getattr(cost, clock)) for n, cost in costs.items() if isinstance(cost, Cost)]


def expected_seconds(costs, n_rows):
    """On the line through the last two times. Those of few rows are too noisy, and give 0."""
    times = seconds_by_rows(costs)
    if len(times) < 2 or times[-1][0] < PROMPT_ROWS or "refused" in costs.values():
        return 0
    (fewer, shorter), (rows, seconds) = times[-2:]
    return seconds + (n_rows - rows) * (seconds - shorter) / (rows - fewer)


def worst_ratio(costs, clock="seconds"):
    ratios = [
        (longer / max(seconds, NOISE_SECONDS)) ** (1 / math.log10(more / rows))
        for (rows, seconds), (more, longer) in pairwise(seconds_by_rows(costs, clock))
    ]
    return max([1.0, *ratios])


def as_text(cost):
    if not isinstance(cost, Cost):
        return cost
    digits = 2 if cost.seconds < 1 else 1 if cost.seconds < 100 else 0
    return f"{cost.seconds:.{digits}f} s, {cost.megabytes:,.0f}"


def print_starts():
    print_table_head("Start", "Cost")
    print_row("vpcca --help", as_text(measure_python("-m", "vpcca", "--help")))
    for line in (
        "import vpcca",
        "import pyro",
        *(f"from vpcca import {m}" for m in MODELS.values()),
    ):
        print_row(line, as_text(measure_python("-c", line)))


def print_verdict(tables):
    cases = {
        f"{name} ({title})": costs for title in tables for name, costs in tables[title].items()
    }
    ratios = sorted(((worst_ratio(costs), case) for case, costs in cases.items()), reverse=True)
    print("\nThe worst ratio of time for ten times the rows, and all that are over 12.")
    print("User time leaves out the kernel's, which is mostly the first touch of new memory:\n")
    for ratio, case in ratios[:1] + [pair for pair in ratios[1:] if pair[0] > 12]:
        print(
            f"- {ratio:.1f} ({worst_ratio(cases[case], 'user_seconds'):.1f} in user time): {case}"
        )
    print(f"\nCalls after the fit that take over a second on {PROMPT_ROWS:,} rows:\n")
    for title, table in tables.items():
        for name, costs in table.items():
            seconds = dict(seconds_by_rows(costs)).get(PROMPT_ROWS, 0)
            if seconds > 1 and name not in NOT_AFTER_FIT:
                print(f"- {seconds:.1f} s: {name} ({title})")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS))
    parser.add_argument("--rows", nargs="+", type=int, default=ROWS)
    parser.add_argument("--limit", type=float, default=30, help="seconds for a call after the fit")
    options = parser.parse_args()
    sizes, began, tables = sorted(set(options.rows)), time.perf_counter(), {}
    print(
        METHOD.format(
            draws=DRAWS, command_rows=COMMAND_ROWS, limit=options.limit, noise=NOISE_SECONDS
        )
    )
    print_starts()
    for model, kind in product(options.models, options.kinds):
        title = f"{MODELS[model]}, {kind}"
        tables[title] = measure_sizes(model, kind, sizes, options.limit)
        print_table_head(title, *(f"{n_rows:,}" for n_rows in sizes), "Ratio")
        for name, costs in tables[title].items():
            cells = (as_text(costs.get(n_rows, "–")) for n_rows in sizes)
            print_row(name, *cells, f"{worst_ratio(costs):.1f}")
    print_verdict(tables)
    print(f"\nAll of this took {(time.perf_counter() - began) / 60:.0f} minutes.")


if __name__ == "__main__":
    main()
