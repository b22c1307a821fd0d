"""Cheap questions to a fit of either kind, which diagnostics and plots share."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np

from vpcca.data import Dataset, Views
from vpcca.data.labels import listing

SEED = 0  # so that a plot or a diagnosis is the same each time


def is_deep(fit: Any) -> bool:
    return hasattr(fit, "n_shared")


def latent_site(fit: Any) -> str:
    """The site whose posterior mean `transform` gives."""
    return "phi" if is_deep(fit) else "factors"


def some_of(count: int, most: int) -> np.ndarray:
    """All of ``range(count)``, or a fixed random choice of ``most``, in order."""
    if count <= most:
        return np.arange(count)
    return np.sort(np.random.default_rng(SEED).choice(count, most, replace=False))


def some_rows(fit: Any, views: Any, covariates: Any, most: int) -> Dataset:
    """At most ``most`` rows, read for this fit. The others are never touched."""
    if isinstance(views, Dataset):
        return views.subset(some_of(len(views), most))
    views = Views(views, covariates)
    return fit._read(views[some_of(len(views), most)], None)


def position(choice: Any, names: Sequence[Any], kind: str) -> int:
    """Where a name lies among ``names``. A whole number that is not a name is a position."""
    names = list(names)
    if choice in names:
        return names.index(choice)
    if isinstance(choice, Integral) and 0 <= int(choice) < len(names):
        return int(choice)
    raise ValueError(
        f"There is no {kind} {choice!r}. Give a position below {len(names):,} or a name: "
        f"{listing(names)}."
    )
