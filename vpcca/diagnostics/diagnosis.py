"""`diagnose`, and the values that it returns."""

from __future__ import annotations

import textwrap
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from pyro.ops.stats import split_gelman_rubin

from vpcca.data import Dataset
from vpcca.diagnostics import verdicts
from vpcca.diagnostics.coverage import across_views, coverage_table, predictive_ranks
from vpcca.diagnostics.latents import information, private_information
from vpcca.diagnostics.pareto import pareto_k
from vpcca.diagnostics.probes import SEED, is_deep, some_of, some_rows
from vpcca.diagnostics.verdicts import Check

REPEATS = 4  # of the draws that `score` takes
WEIGHED_CELLS, FEWEST_WEIGHED, MOST_WEIGHED = 30_000, 8, 100


@dataclass(frozen=True, repr=False, eq=False)
class Diagnosis:
    """What `diagnose` found.

    Attributes
    ----------
    checks
        The status and message of each check, by its name.
    latents
        The share of each latent's variance that lies between rows. Under 0.01 it has collapsed.
    private
        The same of a deep fit's private latents, by view. It is empty for a sparse fit.
    coverage
        By view: the share of hidden cells inside their 90% intervals, and its standard error.
    ranks
        By view: where each hidden cell lay in its predictive distribution, from 0 to 1.
    pareto_k
        Of the importance weights of some rows, or None if `score` uses none.
    r_hat
        By site: the split R-hat that 95% of its values are under. None unless NUTS made the fit.
    """

    checks: dict[str, Check]
    latents: pd.Series
    private: pd.DataFrame
    coverage: pd.DataFrame
    ranks: dict[str, np.ndarray]
    pareto_k: pd.Series | None
    r_hat: pd.Series | None

    @property
    def warnings(self) -> dict[str, str]:
        """The message of each check that failed."""
        return {name: text for name, (status, text) in self.checks.items() if status == "warning"}

    @property
    def ok(self) -> bool:
        return not self.warnings

    def __repr__(self) -> str:
        count = len(self.warnings)
        lines = [f"Diagnosis: {count or 'no'} warning{'s' * (count != 1)}"]
        for name, (status, message) in self.checks.items():
            start = f"  {status.upper() if status == 'warning' else status:<9}{name:<13}"
            indent = " " * len(start)
            lines += textwrap.wrap(message, 96, initial_indent=start, subsequent_indent=indent)
        return "\n".join(lines)


def diagnose(fit: Any, views: Any, covariates: Any = None) -> Diagnosis:
    """Check convergence, collapsed latents, importance weights and the coverage of intervals.

    Give rows that were not fitted if you have any, as coverage on fitted rows is optimistic. Large
    data is subsampled with a fixed seed, so the result is the same each time.
    """
    data = some_rows(fit, views, covariates)
    seen = np.any([data.present(view) for view in data.names], axis=0)
    if not seen.any():
        raise ValueError("Every cell of these rows is missing, so there is nothing to check.")
    latents = information(fit, data.subset(seen))
    private = private_information(fit, data)
    ranks = predictive_ranks(fit, data)
    coverage = coverage_table(ranks, verdicts.LEVEL)
    k, drift = _weigh(fit, data, np.flatnonzero(seen))
    r_hat = _r_hat(fit)
    checks = {
        "convergence": verdicts.convergence(fit),
        "latents": verdicts.collapse(fit, latents, int(seen.sum())),
        **({} if private.empty else {"private": verdicts.private_collapse(private)}),
        "coverage": verdicts.intervals(coverage, across_views(fit, data)),
        "Pareto k": verdicts.importance_weights(fit, k, drift),
        **({} if r_hat is None else {"R-hat": verdicts.mixing(r_hat, fit.history_)}),
    }
    return Diagnosis(checks, latents, private, coverage, ranks, k, r_hat)


def _r_hat(fit: Any) -> pd.Series | None:
    """A high quantile, since the largest of thousands of R-hats is high by chance alone."""
    if is_deep(fit) or not (draws := fit.guide_.draws):
        return None
    by_site = {site: split_gelman_rubin(draws[site]).cpu() for site in fit.guide_.sites.names}
    return pd.Series({site: np.quantile(r, 0.95) for site, r in by_site.items()}, name="r_hat")


def _weigh(fit: Any, data: Dataset, rows: np.ndarray) -> tuple[pd.Series | None, float]:
    """Some rows' Pareto k, and how far their mean score moves when the repeats are pooled."""
    most = np.clip(WEIGHED_CELLS // fit._n_cells(), FEWEST_WEIGHED, MOST_WEIGHED)
    data, repeats = data.subset(rows[some_of(len(rows), int(most))]), []
    with fit._drawing(SEED):
        for _ in range(REPEATS):
            parts = []
            for batch in data.batches(fit._chunk_rows(fit._score_draws)):
                if (part := fit._log_weights(batch.to(fit._device), fit._score_draws)) is None:
                    return None, 0.0
                parts.append(part.cpu())
            repeats.append(torch.cat(parts, 1))
    weights = torch.stack(repeats).double()
    scores = weights.logsumexp(1)
    pooled = scores.logsumexp(0) - np.log(REPEATS)
    drift = (pooled - scores).mean(1).square().mean().sqrt()
    k = pareto_k(weights.flatten(0, 1).numpy())
    return pd.Series(k, data.index, name="pareto_k"), float(drift)
