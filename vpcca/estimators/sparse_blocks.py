"""From a `Dataset` to the blocks of the closed form and MAP, held in memory or streamed."""

from __future__ import annotations

import numpy as np
import torch

from vpcca.data import Dataset
from vpcca.inference.sparse.blocks import Blocks, cut
from vpcca.inference.sparse.cells import Cells, Dense, Shifted
from vpcca.inference.sparse.linearised import linearised_cells
from vpcca.model.batch import total_outputs
from vpcca.model.likelihoods import Normal

HELD_CELLS = 2**26  # 256 MB, and as much again for a mask
MIN_HELD_ROWS = 512  # fewer rows take little memory beside their loadings
SAMPLE_ROWS = 2**16
MAX_DENSITY = 0.1  # above it, dense products are the faster
MAX_SHIFT = 10.0  # a centre that is more standard deviations from 0 would cost too many digits


def most_held_rows(data: Dataset) -> int:
    return max(HELD_CELLS // total_outputs(data.schema.layouts), MIN_HELD_ROWS)


def presence(data: Dataset) -> np.ndarray:
    """Which rows have which views, (rows, views)."""
    return np.column_stack([data.present(view) for view in data.schema.views])


def as_blocks(data: Dataset, device: torch.device) -> Blocks:
    names = list(data.schema.views)
    return cut(
        lambda view, rows: _cells(data, names[view], rows),
        presence(data),
        [layout.n_outputs for layout in data.schema.layouts.values()],
        data.covariates.numpy(),
        hold=len(data) <= most_held_rows(data),
        device=device,
    )


def some_rows(data: Dataset) -> Dataset:
    """A random sample that can be held, with a fair number of rows of even the rarest view."""
    order, size = torch.randperm(len(data)).numpy(), min(most_held_rows(data) // 2, SAMPLE_ROWS)
    has_view = presence(data)[order].T
    by_view = [order[has][: max(size // len(has_view), 2)] for has in has_view]
    return data.subset(np.unique(np.concatenate([order[:size], *by_view])))


def _cells(data: Dataset, name: str, rows: np.ndarray) -> Cells:
    """The view on the model's scale. A sparse one stays so, where it has no holes to mask."""
    view = data.schema.view(name)
    values = data.sparse_rows(name, rows) if type(view.likelihood) is Normal else None
    if values is not None and values.nnz <= MAX_DENSITY * np.prod(values.shape):
        shift = (view.center / view.scale).astype(np.float32)[:, None]
        if np.abs(shift).max() <= MAX_SHIFT and not np.isnan(values.data).any():
            scaled = (values.data / view.scale[values.indices]).astype(np.float32)
            values = type(values)((scaled, values.indices, values.indptr), values.shape)
            return Shifted(values, np.ones((len(rows), 1), np.float32), shift)
    return Dense.of(linearised_cells(view.likelihood, data.matrix(name, rows, np.float32)))
