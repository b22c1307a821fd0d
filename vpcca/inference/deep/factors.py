"""The linear start of tables: the sparse model's closed form, arranged as φ and the ε_m."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from itertools import chain, islice, takewhile
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from vpcca.guides.deep.linear import Gaussian, linear_posterior, times
from vpcca.inference.sparse import handover, search
from vpcca.inference.sparse.blocks import cut
from vpcca.inference.sparse.cells import Dense
from vpcca.inference.sparse.moves import ACTIVE
from vpcca.inference.sparse.variational import Settings
from vpcca.model.sparse import OFFSET_SCALE
from vpcca.model.sparse_priors import ARD, GammaPrecision

NEGLIGIBLE = 1e-3  # a factor's variance, in units of the noise that it is seen through
FAINT = 0.1  # in the same units
MOST_FACTORS = 256


class Table(NamedTuple):
    """All views side by side and standardised, (rows, cells), with 0 in the holes."""

    cells: Tensor
    seen: Tensor
    widths: list[int]
    has_counts: bool  # as logarithms, or labels as indicators

    def rows(self, rows: Tensor | slice) -> Table:
        return self._replace(cells=self.cells[rows], seen=self.seen[rows])

    def columns_of(self, view: int) -> Tensor:
        """Which cells are this view's."""
        return torch.repeat_interleave(torch.tensor(self.widths)) == view


class Factors(NamedTuple):
    """cells ~ N(offsets + loadings u, noise²), with u ~ N(0, I)."""

    loadings: Tensor  # (cells, factors)
    noise: Tensor
    offsets: Tensor
    owners: Tensor  # for each factor, the one view that uses it, or −1

    def posterior(self, table: Table) -> Gaussian:
        return linear_posterior(table.cells - self.offsets, table.seen, self.loadings, self.noise)

    def draw(self, table: Table) -> Tensor:
        """One posterior draw of each row's u."""
        q = self.posterior(table)
        return q.mean + times(torch.randn_like(q.mean), q.spread)

    def log_density(self, table: Table) -> Tensor:
        """Of each row's cells, up to a constant."""
        q = self.posterior(table)
        residuals = (table.cells - self.offsets - q.mean @ self.loadings.T) / self.noise
        cells = -(residuals**2 / 2 + self.noise.log()) * table.seen
        return cells.sum(1) - q.mean.square().sum(1) / 2 + q.log_volume


class ViewStart(NamedTuple):
    """z = [loadings φ, 0] + residual ε, and the view's cells ~ N(decoder z, noise²)."""

    loadings: Tensor  # (n_shared, n_shared)
    residual: Tensor  # (n_shared + n_private, rank)
    decoder: Tensor  # (cells, n_shared + n_private)
    noise: Tensor


def closed_form(table: Table) -> Factors:
    """The sparse model's fit with its default priors, until it tries too many factors."""
    holed = table.cells.masked_fill(table.seen == 0, torch.nan).split(table.widths, 1)
    # In float32, where the sweeps stop would depend on rounding, and so on the data's units.
    present = torch.stack([seen.any(1) for seen in table.seen.split(table.widths, 1)], 1)
    blocks = cut(
        lambda view, rows: Dense.of(holed[view][rows].double().numpy()),
        present.numpy(),
        table.widths,
        table.cells[:, :0].double().numpy(),
        hold=True,
        device=table.cells.device,
    )
    # Counts share one noise level a view: a rare column's own would let one count outvote a row.
    priors = Settings(
        ARD.shape, ARD.rate, GammaPrecision.shape, None, OFFSET_SCALE**2, table.has_counts
    )
    problem = blocks, priors, search.Limits(None, 0, search.TOLERANCE)
    sweeps = search.solve(*problem, search.begin(*problem, int(torch.randint(2**31, ())), None))
    within = takewhile(lambda now: now.climb.state.n_factors <= MOST_FACTORS, sweeps)
    (last,) = deque(chain([next(sweeps)], islice(within, search.SWEEPS)), maxlen=1)
    estimate = handover.canonical(handover.from_state(last.best)).views
    mean = torch.cat([torch.from_numpy(view.mean).float() for view in estimate])
    noise = torch.cat([torch.from_numpy(v.noise).float().expand(len(v.mean)) for v in estimate])
    loadings = mean[:, :-1][:, (mean[:, :-1] / noise[:, None]).square().sum(0) > NEGLIGIBLE]
    strength = _strengths(loadings, table.widths)
    in_use = strength > ACTIVE * F.pad(strength, (0, 1)).amax(1, keepdim=True)
    # Faint use by a second view still counts, if that view's cells can tell it from nothing.
    information = (
        _strengths(loadings / noise[:, None], table.widths)
        * table.cells.new_tensor(table.widths)[:, None]
    )
    is_shared = ((in_use | (information > FAINT)).sum(0) > 1) | (len(table.widths) == 1)
    return Factors(loadings, noise, mean[:, -1], strength.argmax(0).masked_fill(is_shared, -1))


def arranged(
    factors: Factors,
    widths: list[int],
    n_shared: int | None,
    n_private: int,
    caution: float = 0.0,
    most_rank: int | None = None,
) -> list[ViewStart]:
    """The ``n_shared`` factors that are most shared become φ, and each view's ε_m takes the rest.

    By default φ has all that are shared, and any that a view's ``n_private`` have no room for.
    """
    is_open = factors.owners < 0
    for view in range(len(widths)):
        owned = factors.owners == view
        is_open = is_open | (owned & (owned.cumsum(0) > n_private))
    strengths = _strengths(factors.loadings, widths).sort(0, descending=True).values
    sharing = strengths[min(1, len(widths) - 1)] + 1e6 * is_open.double()
    order = sharing.argsort(descending=True, stable=True)
    n_shared = n_shared or max(int(is_open.sum()), 1)
    first, rest = order.tensor_split([min(n_shared, int(is_open.sum()))])
    starts = []
    for view, (loadings, noise) in enumerate(
        zip(factors.loadings.split(widths), factors.noise.split(widths), strict=True)
    ):
        shared = F.pad(loadings[:, first], (0, n_shared - len(first)))
        own = loadings[:, rest[(factors.owners[rest] == view) | (factors.owners[rest] < 0)]]
        starts.append(_view_start(shared, own, noise, n_private, caution, most_rank))
    return starts


def joined(starts: Sequence[ViewStart], offsets: Tensor) -> Factors:
    """The same model, with φ and then each view's ε_m as its factors."""
    shared = torch.cat([s.decoder[:, : len(s.loadings)] @ s.loadings for s in starts])
    own = torch.block_diag(*(s.decoder @ s.residual for s in starts))
    sizes = torch.tensor([shared.shape[1], *(s.residual.shape[1] for s in starts)])
    noise = torch.cat([s.noise for s in starts])
    return Factors(torch.cat([shared, own], 1), noise, offsets, torch.repeat_interleave(sizes) - 1)


def principal(loadings: Tensor, noise: Tensor, most: int) -> Tensor:
    """At most ``most`` columns with about the same outer product, strongest first."""
    whitened = (loadings / noise[:, None]).double()
    variances, axes = torch.linalg.eigh(whitened.T @ whitened)
    return loadings @ axes[:, variances > NEGLIGIBLE].flip(1)[:, :most].float()


def _view_start(
    shared: Tensor, own: Tensor, noise: Tensor, n_private: int, caution: float, most: int | None
) -> ViewStart:
    """Theorem 1 with matrices: W_m carries the share ρ of each direction, and Ψ_m the rest.

    Under ``caution``, ρ falls from 1 as a ridge regression's fit of that direction would.
    """
    n_shared, variance = shared.shape[1], shared.square().sum(1) + own.square().sum(1)
    loadings = torch.eye(n_shared)
    if caution:
        strengths, axes = torch.linalg.eigh(shared.T / noise**2 @ shared)
        rho = 1 - caution / (strengths.clamp(min=0) + caution)
        loadings = axes * rho.sqrt() @ axes.T
        own = torch.cat([own, shared @ axes * (1 - rho).sqrt()], 1)
    own = principal(own, noise, min(n_shared + n_private, most or own.shape[1]))
    if own.shape[1] > n_private:  # the private coordinates take what φ's columns cannot reach
        beyond = own - shared @ (torch.linalg.pinv(shared, rtol=1e-3) @ own)
        own = own @ torch.linalg.eigh(beyond.T @ beyond).eigenvectors.flip(1)
    private, further = own[:, :n_private], own[:, n_private:]
    decoder = F.pad(torch.cat([shared, private], 1), (0, n_private - private.shape[1]))
    as_they_are = torch.eye(n_shared + n_private)[:, n_shared : n_shared + private.shape[1]]
    residual = torch.cat([as_they_are, torch.linalg.pinv(decoder, rtol=1e-3) @ further], 1)
    kept = (shared @ loadings).square().sum(1) + (decoder @ residual).square().sum(1)
    return ViewStart(loadings, residual, decoder, (noise**2 + (variance - kept).relu()).sqrt())


def _strengths(loadings: Tensor, widths: list[int]) -> Tensor:
    """Each factor's mean square loading in each view, (views, factors)."""
    return torch.stack([part.square().mean(0) for part in loadings.split(widths)])
