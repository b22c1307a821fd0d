"""What a fit remembers of its data: names, likelihoods and scaling, and no rows."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from vpcca.data.align import align_covariates
from vpcca.data.covariates import Covariate, design_matrix, learn_covariates
from vpcca.data.dataset import Dataset
from vpcca.data.labels import composed, listing, unknown_view
from vpcca.data.scaled import ScaledView
from vpcca.data.view_schema import ViewSchema
from vpcca.data.views import LONE, Views
from vpcca.model.batch import Batch, Layout
from vpcca.model.likelihoods import Likelihood, as_likelihood


@dataclass(frozen=True, eq=False)
class Schema:
    """The views and covariates of a fit. It turns the user's data into the model's tensors."""

    views: dict[str, ViewSchema]
    covariates: tuple[Covariate, ...] = ()
    covariates_in_obs: bool = False

    @classmethod
    def learn(
        cls,
        views: Any,
        covariates: Any = None,
        likelihoods: Mapping[str, str | Likelihood] | None = None,
        scale: str = "feature",
    ) -> Schema:
        """Read training data once. ``scale`` is by "feature", or by "view" with one for all."""
        if scale not in ("feature", "view"):
            raise ValueError(f"scale is 'feature' or 'view', not {scale!r}.")
        if not isinstance(likelihoods, Mapping | None):
            raise TypeError(
                f"likelihoods is a dict by view, such as {{'rna': 'poisson'}}, not {likelihoods!r}."
            )
        views = Views(views, covariates)
        if len(views) < 2:
            raise ValueError(f"A fit needs at least 2 rows, and the views have {len(views)}.")
        chosen = {name: as_likelihood(choice) for name, choice in (likelihoods or {}).items()}
        for name in chosen:
            if name not in views.stored:
                raise ValueError(f"likelihoods: {unknown_view(name, views)}")
        learned = {
            name: ViewSchema.learn(view, chosen.get(name), scale)
            for name, view in views.stored.items()
        }
        return cls(learned, learn_covariates(views.covariates), views.covariates_in_obs)

    @property
    def layouts(self) -> dict[str, Layout]:
        return {name: view.layout for name, view in self.views.items()}

    @property
    def covariate_names(self) -> list[str]:
        """The columns of the design matrix, such as ``age`` and ``batch=B``."""
        return [term for covariate in self.covariates for term in covariate.terms]

    @property
    def n_covariates(self) -> int:
        return len(self.covariate_names)

    def view(self, name: str) -> ViewSchema:
        if not isinstance(name, Hashable) or name not in self.views:
            raise ValueError(unknown_view(name, self.views))
        return self.views[name]

    def views_with(self, columns: pd.Index) -> list[str]:
        """The views that have exactly these columns, or else those that have them among others."""
        given = set(composed(columns))
        sizes = {
            name: len(view.columns)
            for name, view in self.views.items()
            if view.columns is not None and given <= set(composed(view.columns))
        }
        return [name for name, size in sizes.items() if size == len(given)] or list(sizes)

    def arrange(self, views: Any, covariates: Any = None) -> Views:
        """The views under the fit's names, with the columns of ``obs`` that it was fitted with."""
        views = Views(views, covariates)
        if views.covariates is None and self.covariates_in_obs:
            views = Views(views, [covariate.name for covariate in self.covariates])
        columns = views.stored[LONE].columns if views.names == [LONE] else None
        if columns is None:
            return views
        names = self.views_with(columns)
        if len(names) == 1:
            return views.renamed({LONE: names[0]})
        if LONE not in self.views:
            raise ValueError(
                f"The data's columns do not tell which of the views {listing(names or self.views)} "
                "it is. Give it by name, as {NAME: adata}, with only columns that were fitted."
            )
        return views

    def read(self, views: Any, covariates: Any = None) -> Dataset:
        """Check every cell of any subset of the views, and ready them for the model."""
        if isinstance(views, Dataset):
            return views
        views = self.arrange(views, covariates)
        if not len(views):
            raise ValueError("The views have no rows.")
        given = {name: self.view(name) for name in views}
        design = design_matrix(self.covariates, views.covariates, len(views))
        scaled = {
            name: ScaledView(given[name], views.stored[name])
            for name in self.views
            if name in given
        }
        return Dataset(self, scaled, torch.from_numpy(design), views.index, views.index is not None)

    def __call__(self, views: Any, covariates: Any = None) -> Batch:
        """All rows as one `Batch`."""
        return views if isinstance(views, Batch) else self.read(views, covariates).batch()

    def blank(self, n_rows: int, covariates: Any = None) -> Dataset:
        """Rows with no view. Covariates that are not given stand at their training mean."""
        design = np.zeros((n_rows, self.n_covariates), np.float32)
        if covariates is not None:
            table = align_covariates(covariates, n_rows, None)
            design = design_matrix(self.covariates, table, n_rows)
        tables = any(view.columns is not None for view in self.views.values())
        return Dataset(self, {}, torch.from_numpy(design), None, tables)

    def log_jacobian(self, batch: Batch) -> Tensor:
        """What turns a log density on the model's scale into one in the user's units, (rows,)."""
        total = batch.covariates.new_zeros(len(batch))
        for name, (_, mask) in batch.views.items():
            log_scale = torch.from_numpy(np.log(self.views[name].scale)).to(total)
            total -= log_scale.sum() if mask is None else mask.to(total) @ log_scale
        return total
