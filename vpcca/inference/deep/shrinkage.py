"""Two corrections to the linear start on few rows, whose strengths held-out rows choose.

The sparse model drops weak directions that do help to predict, so its covariance is *blended* with
the sample's. And it takes its own sharing of factors as certain, so *caution* shrinks W_m.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from vpcca.inference.deep.factors import Factors, Table, ViewStart, closed_form, joined, principal

GRIDS = {"blend": (0.0, 0.15, 0.3, 0.4, 0.5), "caution": (0.0, 0.3, 1.0, 3.0, 10.0, 30.0)}
MOST_COMPONENTS = 256
MORE_SHARED = 32  # coordinates of φ for the weak directions that a blend brings
N_FOLDS, ENOUGH_ROWS = 5, 200  # folds are tried until so many rows have been held out

Arrange = Callable[[Factors, float, float], list[ViewStart]]  # given the caution and the blend


def components(factors: Factors, table: Table) -> tuple[Tensor, Tensor]:
    """The sample covariance, as leading loadings and the variance that they leave.

    Holes are filled by draws, since means would understate it. Rows that lack a view are left out
    if most have all, as their draws would only repeat the fit's own beliefs.
    """
    has_all = torch.stack([seen.any(1) for seen in table.seen.split(table.widths, 1)]).all(0)
    table = table.rows(has_all if has_all.float().mean() > 0.5 else table.seen.any(1))
    drawn = factors.draw(table) @ factors.loadings.T + factors.noise * torch.randn_like(table.cells)
    cells = (table.cells - factors.offsets).where(table.seen > 0, drawn) / len(drawn) ** 0.5
    _, sizes, axes = torch.svd_lowrank(cells / factors.noise, min(MOST_COMPONENTS, *cells.shape))
    leading = axes * sizes * factors.noise[:, None]
    return leading, (cells.square().sum(0) - leading.square().sum(1)).relu()


def blended(factors: Factors, sample: tuple[Tensor, Tensor], blend: float) -> Factors:
    """Factors for (1 − blend) of this covariance plus ``blend`` of the sample's."""
    if not blend:
        return factors
    leading, rest = sample
    loadings = torch.cat([(1 - blend) ** 0.5 * factors.loadings, blend**0.5 * leading], 1)
    noise = ((1 - blend) * factors.noise**2 + blend * rest).sqrt()
    loadings = principal(loadings, torch.ones_like(noise), loadings.shape[1])
    return Factors(loadings, noise, factors.offsets, torch.full(loadings.shape[1:], -1))


def choose(table: Table, arrange: Arrange, given: Mapping[str, Any]) -> tuple[float, float]:
    """The most blend that keeps half of the best gain in density; then the best caution for it.

    Forecasts go on gaining from the blend after the density has peaked.
    """
    folds = []
    order = torch.randperm(len(table.cells))
    for fold in range(min(N_FOLDS, math.ceil(ENOUGH_ROWS * N_FOLDS / len(order)))):
        is_held = order % N_FOLDS == fold
        training, held_out = table.rows(~is_held), table.rows(is_held).rows(slice(ENOUGH_ROWS))
        if len(held_out.cells) and _has_every_view(training):
            factors = closed_form(training)
            folds.append((factors, components(factors, training), _whole(factors, held_out)))

    def fits(blend: float, caution: float) -> Iterator[tuple[Factors, Table]]:
        for factors, sample, held_out in folds:
            starts = arrange(blended(factors, sample, blend), caution, blend)
            yield joined(starts, factors.offsets), held_out

    blends, cautions = ([given[n]] if n in given else GRIDS[n] for n in ("blend", "caution"))
    density = {x: sum(f.log_density(t).sum().item() for f, t in fits(x, 0.0)) for x in blends}
    enough = (density[blends[0]] + max(density.values())) / 2
    blend = max(x for x in blends if not density[x] < enough)
    return blend, min(
        cautions, key=lambda x: sum(_cross_view_error(*fit) for fit in fits(blend, x))
    )


def _cross_view_error(factors: Factors, table: Table) -> float:
    """Of each view from the others, with all views counting equally."""
    error = 0.0
    for view in range(len(table.widths)):
        target = table.columns_of(view)
        u = factors.posterior(table._replace(seen=table.seen * ~target)).mean
        misses = (table.cells - factors.offsets - u @ factors.loadings.T) * table.seen
        error += misses[:, target].square().mean(1).sum().item()
    return error


def _whole(factors: Factors, table: Table) -> Table:
    """With each view's holes filled from that view alone, so that rows share their posteriors."""
    cells, seen = table.cells.clone(), table.seen.clone()
    for view in range(len(table.widths)):
        own = table.columns_of(view)
        present = table.seen[:, own].amax(1, keepdim=True)
        if (holes := (table.seen < present) & own).any():
            u = factors.posterior(table._replace(seen=table.seen * own)).mean
            cells, seen = (
                (factors.offsets + u @ factors.loadings.T).where(holes, cells),
                seen + holes,
            )
    return table._replace(cells=cells, seen=seen)


def _has_every_view(table: Table) -> bool:
    return all(seen.any(1).sum() > 1 for seen in table.seen.split(table.widths, 1))
