"""What ``vpcca fit``, ``vpcca predict`` and ``vpcca transform`` do."""

from __future__ import annotations

import sys
from argparse import Namespace
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import vpcca
from vpcca.cli.inputs import read_views
from vpcca.cli.outputs import claim, file_name, write_table
from vpcca.cli.source import name_and_path
from vpcca.data import Views
from vpcca.data.labels import is_default, listing
from vpcca.inference.runtime import join_processes
from vpcca.model import ranks
from vpcca.model.likelihoods import Categorical, Likelihood, as_likelihood

FIT, REPORT, FACTORS = "fit.vpcca", "report.html", "factors.csv"
SUMMARIES = ("loadings.csv", "variance_explained.csv", "correlations.csv")


def fit(arguments: Namespace) -> None:
    join_processes()
    out = arguments.out
    _claim(arguments, out, [FIT, FACTORS, *SUMMARIES, REPORT])
    likelihoods = dict(map(_parse_likelihood, arguments.likelihood))
    estimator = _make_estimator(arguments, likelihoods)
    views = _read(arguments, likelihoods)
    out.mkdir(parents=True, exist_ok=True)
    estimator.fit(views, checkpoint=arguments.checkpoint)
    if ranks.rank() > 0:
        return

    tables = {FACTORS: _factors(estimator, views), **_summaries(estimator)}
    estimator.save(out / FIT)
    for name in {*SUMMARIES, REPORT} - set(tables):
        (out / name).unlink(missing_ok=True)  # an earlier fit's, which --overwrite replaces
    _tell(arguments, f"Found {tables[FACTORS].shape[1]} factors. Wrote {out / FIT}")
    _write(arguments, out, tables)
    _tell(arguments, f"Wrote {vpcca.report(estimator, views, out / REPORT)}")
    _conclude(views)


def transform(arguments: Namespace) -> None:
    _claim(arguments, arguments.out, [FACTORS])
    estimator = vpcca.load(arguments.fit)
    views = _read_for(estimator, arguments)
    _write(arguments, arguments.out, {FACTORS: _factors(estimator, views)})
    _conclude(views)


def predict(arguments: Namespace) -> None:
    out, view = arguments.out or arguments.fit.parent, arguments.view
    names = [f"{file_name(view)}_{part}.csv" for part in ("predicted", "lower", "upper")]
    _claim(arguments, out, names)
    estimator = vpcca.load(arguments.fit)
    target = estimator.schema_.view(view)
    views = _read_for(estimator, arguments)
    if view in views.names:
        _tell(arguments, f"{view} is among the inputs, so its own cells inform its prediction.")
    results = [estimator.predict(views, view)]
    if not isinstance(target.likelihood, Categorical):
        results += estimator.predict_interval(views, view, arguments.level)
    tables = (_by_sample(result, views, target.columns) for result in results)
    _write(arguments, out, dict(zip(names, tables, strict=False)))
    _conclude(views)


def _parse_likelihood(text: str) -> tuple[str, Likelihood]:
    view, _, name = text.replace("=", ":").rpartition(":")
    if not view:
        raise ValueError(f"--likelihood takes VIEW:NAME, such as rna:poisson, not {text!r}.")
    return view, as_likelihood(name)


def _make_estimator(arguments: Namespace, likelihoods: Mapping[str, Likelihood]) -> Any:
    settings = {
        "likelihoods": likelihoods or None,
        "progress": not arguments.quiet,
        "random_state": arguments.seed,
    }
    if arguments.model == "deep":
        sizes = {"n_shared": arguments.factors, "max_epochs": arguments.epochs}
        return vpcca.DeepPCCA(**settings, **{name: size for name, size in sizes.items() if size})
    if arguments.epochs:
        raise ValueError("--epochs goes with --model deep.")
    return vpcca.SparsePCCA(n_factors=arguments.factors, **settings)


def _read_for(estimator: Any, arguments: Namespace) -> Views:
    schema = estimator.schema_
    if schema.covariates and not arguments.covariates:
        raise ValueError("The fit has covariates. Give those of these samples with --covariates.")
    return _read(arguments, {name: view.likelihood for name, view in schema.views.items()}, schema)


def _read(arguments: Namespace, likelihoods: Mapping[str, Likelihood], schema: Any = None) -> Views:
    categorical = [name for name, kind in likelihoods.items() if isinstance(kind, Categorical)]
    views = read_views(arguments, categorical, schema)
    for name, view in views.stored.items():
        sizes = f"{view.n_held:,} samples, {view.width:,} features"
        _tell(arguments, f"{name}: {sizes}. Samples: {_samples(view.index)}")
    return views


def _samples(index: pd.Index | None) -> str:
    if index is None or is_default(index):
        return "the rows, by position"
    shown = listing(index) if len(index) < 4 else f"{listing(index[:2])} ... {listing(index[-1:])}"
    return f"{shown}, from the column {index.name!r}" if index.name else shown


def _conclude(views: Views) -> None:
    """Even under --quiet, since no check can tell every table of features from one of samples."""
    if ranks.rank() == 0:
        print(f"Took {len(views):,} samples in all: {_samples(views.index)}", file=sys.stderr)


def _factors(estimator: Any, views: Views) -> pd.DataFrame:
    return _by_sample(estimator.transform(views), views, estimator.get_feature_names_out())


def _by_sample(values: Any, views: Views, columns: Any) -> pd.DataFrame:
    table = pd.DataFrame(np.asarray(values).reshape(len(views), -1), views.index, columns)
    return table.rename_axis(index=table.index.name or "sample", columns=None)


def _summaries(estimator: Any) -> dict[str, pd.DataFrame]:
    """The tables that describe the factors, which differ between the two models."""
    loadings, variance, correlations = SUMMARIES
    factors = pd.Index(estimator.get_feature_names_out(), name="factor")
    if not hasattr(estimator, "loadings_"):
        return {correlations: pd.DataFrame({"correlation": estimator.correlations_}, factors)}
    by_view = {
        name: pd.DataFrame(values).set_axis(factors.rename(None), axis=1)
        for name, values in estimator.loadings_.items()
    }
    return {
        loadings: pd.concat(by_view, names=["view", "feature"]),
        variance: estimator.variance_explained_.set_axis(factors),
    }


def _claim(arguments: Namespace, folder: Path, names: Iterable[str]) -> None:
    files = filter(None, [*arguments.files, arguments.covariates])
    claim(folder, names, arguments.overwrite, (name_and_path(file)[1] for file in files))


def _write(arguments: Namespace, folder: Path, tables: Mapping[str, pd.DataFrame]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, table in tables.items():
        write_table(table, folder / name)
        _tell(arguments, f"Wrote {folder / name}")


def _tell(arguments: Namespace, message: str) -> None:
    if not arguments.quiet and ranks.rank() == 0:
        print(message, file=sys.stderr)
