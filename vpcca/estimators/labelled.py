"""Draws as `xarray.Dataset`s with the user's names, in the layout that ArviZ reads."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import xarray as xr
from pyro import poutine
from torch import Tensor

from vpcca.data import Dataset, ViewSchema

# An axis's name and its labels. None counts from 0, except that "row" takes the data's labels.
Axes = Mapping[str, Sequence[Any] | None]


def sites(draws: Mapping[str, Tensor], axes: Callable[[str], Axes], data: Dataset) -> xr.Dataset:
    """Latent sites from tensors shaped (chain, draw, ...)."""
    return xr.Dataset(
        {site: _array(site, value.cpu().numpy(), axes(site), data) for site, value in draws.items()}
    )


def cells(draws: Mapping[str, np.ndarray], data: Dataset) -> xr.Dataset:
    """Views from arrays (draws, rows, *shape) in the user's units."""
    arrays = {}
    for name, values in draws.items():
        # A variable cannot share its name with an axis.
        label = f"x_{name}" if name in ("chain", "draw", "row") else name
        arrays[label] = _array(name, values[None], _view_axes(data.schema.view(name)), data)
    return xr.Dataset(arrays)


def prior(
    traces: Iterable[poutine.Trace],
    shown: Callable[[str, Tensor], Tensor],
    axes: Callable[[str], Axes],
    data: Dataset,
) -> xr.Dataset:
    """Every site and view of some runs of a model."""
    schema, runs = data.schema, defaultdict(list)
    for trace in traces:
        for site, node in trace.nodes.items():
            if node["type"] == "sample" and not poutine.util.site_is_subsample(node):
                runs[site].append(node["value"].cpu())
    views = {
        name: view.restore(torch.stack(runs.pop(f"x_{name}")))
        for name, view in schema.views.items()
    }
    latents = {
        f"{site}_site" if site in views else site: shown(site, torch.stack(values)[None])
        for site, values in runs.items()
    }
    return sites(latents, axes, data).merge(cells(views, data))


def _view_axes(view: ViewSchema) -> Axes:
    if not view.shape:
        return {"row": None}
    if len(view.shape) == 1:
        return {"row": None, f"{view.name}_feature": view.columns}
    names = ("channel", "y", "x")[-len(view.shape) :]
    return {"row": None, **{f"{view.name}_{name}": None for name in names}}


def _array(name: str, values: np.ndarray, axes: Axes, data: Dataset) -> xr.DataArray:
    own = axes or {f"{name}_dim_{axis}": None for axis in range(values.ndim - 2)}
    labels: dict[str, Any] = {"chain": None, "draw": None, **own}
    if "row" in labels:
        labels["row"] = data.index
    coords = {
        axis: np.arange(size) if given is None else np.asarray(given)
        for (axis, given), size in zip(labels.items(), values.shape, strict=True)
    }
    return xr.DataArray(values, coords=coords, dims=list(coords))
