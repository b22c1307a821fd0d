"""Writing a fit's results into an AnnData or MuData, where scanpy and muon look for them."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from vpcca.data.containers import gene_names, is_anndata, is_mudata, modalities
from vpcca.data.labels import find
from vpcca.data.views import Views


def write_back(
    fit: Any,
    data: Any,
    views: Any = None,
    *,
    covariates: Any = None,
    key: str = "vpcca",
    overwrite: bool = False,
) -> None:
    """Store factors and loadings in ``data``, in place, matched to it by label.

    - ``obsm["X_vpcca"]``: the factors, for ``scanpy.pp.neighbors(use_rep="X_vpcca")``.
    - ``varm["vpcca_loadings"]``: the sparse model's loadings, in each AnnData that is a view.
    - ``uns["vpcca"]``: the factors' names, and the variance explained or the correlations.

    Parameters
    ----------
    data
        A MuData, or an AnnData.
    views
        What to compute the factors from. By default ``data`` itself: the modalities that the fit
        knows, or the view that has the AnnData's columns. Rows that it lacks get NaN.
    key
        The name in place of ``vpcca``, to keep several fits side by side.
    overwrite
        Whether results that are already under this key may be replaced.
    """
    if not is_mudata(data) and not is_anndata(data):
        raise TypeError(f"write_back takes an AnnData or a MuData, not {type(data).__name__}.")
    names = list(fit.get_feature_names_out())
    parts = _modalities(fit, data, views)
    given = Views(parts if views is None else views)
    if views is None and covariates is None and fit.schema_.covariates_in_obs:
        covariates = fit.schema_.arrange(data).covariates  # a MuData's obs is in none of its parts
    factors = np.asarray(fit.transform(given, covariates=covariates))
    entries = [
        (data.obsm, f"X_{key}", _by_label(factors, given.index, data.obs_names)),
        (data.uns, key, {"factors": names, **_summary(fit)}),
    ]
    for name, adata in parts.items() if hasattr(fit, "loadings_") else ():
        view = fit.schema_.view(name)
        if view.levels is None:  # labels have a loading for each level, which varm cannot hold
            loadings = _by_label(np.asarray(fit.loadings_[name]), view.columns, gene_names(adata))
            entries.append((adata.varm, f"{key}_loadings", loadings))
    for slot, name, _ in entries:
        if name in slot and not overwrite:
            raise ValueError(f"The data already has {name!r}. Give another key, or overwrite=True.")
    for slot, name, value in entries:
        slot[name] = value


def _modalities(fit: Any, data: Any, views: Any) -> dict[str, Any]:
    """The AnnData objects in ``data`` that are views of the fit, by the views' names."""
    known = fit.schema_.views
    if is_mudata(data):
        found = {name: adata for name, adata in modalities(data).items() if name in known}
    else:
        found = dict.fromkeys(fit.schema_.views_with(gene_names(data)), data)
        if len(found) > 1 and isinstance(views, dict):
            found = {name: data for name in found if views.get(name) is data}
        found = found if len(found) == 1 else {}
    if not found and views is None:
        raise ValueError(
            f"It is unclear which of the fit's views ({', '.join(known)}) the data holds. Give "
            "the views to compute the factors from: write_back(fit, data, views)."
        )
    return found


def _by_label(values: np.ndarray, labels: pd.Index | None, wanted: pd.Index) -> np.ndarray:
    if labels is None and len(values) == len(wanted):
        return values
    if labels is None or ((rows := find(wanted, labels)) < 0).all():
        raise ValueError("The results have neither the data's labels nor its length.")
    return pd.DataFrame(values).reindex(rows).to_numpy()


def _summary(fit: Any) -> dict[str, Any]:
    if hasattr(fit, "variance_explained_"):
        explained = fit.variance_explained_
        return {"views": list(explained.columns), "variance_explained": explained.to_numpy()}
    return {"correlations": np.asarray(fit.correlations_)}
