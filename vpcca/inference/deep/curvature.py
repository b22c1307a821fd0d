"""Whether a table has anything that its linear fit misses, and which factors that involves."""

from __future__ import annotations

import warnings

import torch
from sklearn.decomposition import FastICA
from sklearn.exceptions import ConvergenceWarning
from torch import Tensor

from vpcca.inference.deep.factors import Factors, Table

TEST_ROWS, SIGNIFICANT = 2000, 6.0  # in standard deviations; the statistics' tails are long
FEWEST_ROWS, ROWS_PER_FACTOR = 200, 7  # with fewer, networks gain less than held-out rows cost
NARROW = 2  # columns; so few cannot tell a factor of their own from noise
REGRESSION_ROWS, OPENING_GAIN = 800, 0.2


def is_curved(factors: Factors, table: Table, any_margins: bool) -> bool:
    """Under the linear model, a posterior draw u and its residuals r are independent Normals.

    So every Hermite polynomial of them has mean 0, which is tested for the third and fourth
    degrees. With ``any_margins``, independent factors of any shape count as straight too.
    """
    table = table.rows(table.seen.any(1))
    if len(table.cells) < max(FEWEST_ROWS, ROWS_PER_FACTOR * len(factors.owners)):
        return False
    table = table.rows(slice(TEST_ROWS))
    u = factors.draw(table)
    r = (table.cells - factors.offsets - u @ factors.loadings.T) / factors.noise * table.seen
    if any_margins and u.shape[1]:
        ranks = (u @ independent_axes(u)).argsort(0).argsort(0)
        u = torch.special.ndtri((ranks + 0.5) / len(u))
    u1, u2, u3, u4 = _hermite_kernels(u, torch.ones_like(u))
    r1, r2, r3, r4 = _hermite_kernels(r, table.seen)
    kernels = u3, u4, u2 * r1, u3 * r1, u1 * r2, u2 * r2, r3, r4
    return any(_z_score(kernel) > SIGNIFICANT for kernel in kernels)


def independent_axes(u: Tensor) -> Tensor:
    """The rotation after which the columns of ``u`` are most nearly independent."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # on Normal columns, any will do
        found = FastICA(whiten=False, random_state=0).fit(_whitened(u.double()).cpu().numpy())
    return u.new_tensor(found.components_.T.copy())


def opened(factors: Factors, table: Table) -> Factors:
    """The factors for networks to start from.

    A linear fit calls t and t² unrelated. So a view's own factors go to φ if, beyond the shared
    ones, they foretell another view's. Before that, a narrow view's noise becomes factors too.
    """
    narrow = torch.tensor([width <= NARROW for width in table.widths])
    views = torch.repeat_interleave(torch.tensor(table.widths))
    (columns,) = narrow[views].nonzero().T
    added = torch.zeros(len(views), len(columns))
    added[columns, range(len(columns))] = 0.9 * factors.noise[columns]
    factors = factors._replace(
        loadings=torch.cat([factors.loadings, added], 1),
        noise=(factors.noise**2 - added.square().sum(1)).sqrt(),
        owners=torch.cat([factors.owners, views[columns]]),
    )
    u, owners = factors.draw(table.rows(slice(REGRESSION_ROWS))), factors.owners
    before, to_open = _unexplained(u[:, owners < 0], u), torch.zeros_like(owners, dtype=torch.bool)
    for view in owners[owners >= 0].unique():
        known = (owners < 0) | (owners == view)
        if ((before - _unexplained(u[:, known], u))[~known] > OPENING_GAIN).any():
            to_open |= known
    return factors._replace(owners=owners.masked_fill(to_open, -1))


def _hermite_kernels(x: Tensor, seen: Tensor) -> tuple[Tensor, ...]:
    """For degrees 1 to 4, the inner products of two rows' Hermite tensors, over the shared cells.

    They are the Taylor coefficients of Mehler's formula, which obey a recurrence.
    """
    product, one_side, count = x @ x.T, x**2 @ seen.T, seen @ seen.T
    squares = one_side + one_side.T
    slopes = product, count - squares, 3 * product, count - 2 * squares
    kernels = [torch.ones(())]
    for degree in range(1, 5):
        kernels.append(sum(a * b for a, b in zip(slopes, kernels[::-1], strict=False)) / degree)  # type: ignore[arg-type]
    return tuple(kernels[1:])


def _z_score(kernel: Tensor) -> float:
    """Of a degenerate U-statistic, whose terms for different pairs of rows are uncorrelated."""
    kernel = kernel.clone().fill_diagonal_(0)
    return float(kernel.sum() / (2 * kernel.square().sum() + 1e-12).sqrt())


def _unexplained(inputs: Tensor, targets: Tensor) -> Tensor:
    """Each target's leave-one-out error under kernel ridge regression."""
    distances = torch.cdist(inputs, inputs).double().square() / max(inputs.shape[1], 1)
    inverse = torch.linalg.inv((-distances / 2).exp() + 0.1 * torch.eye(len(inputs)))
    return (inverse @ targets.double() / inverse.diagonal()[:, None]).square().mean(0)


def _whitened(x: Tensor) -> Tensor:
    """With unit covariance, and turned as little as that allows."""
    left, _, right = torch.linalg.svd(x - x.mean(0), full_matrices=False)
    return left @ right * len(x) ** 0.5
