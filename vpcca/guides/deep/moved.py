"""A linear posterior that a network has moved, sheared and split into modes."""

from __future__ import annotations

import math
from typing import Any, ClassVar, NamedTuple

import pyro.distributions as dist
import torch
from torch import Tensor, nn
from torch.distributions import constraints

from vpcca.guides.deep.linear import Gaussian, times
from vpcca.model.networks import Perceptron, Quick

MOST_SHEARED = 32  # latents; the shear has an output for each pair of them
MAX_LOG_STRETCH = 5.0


class Moves(NamedTuple):
    """In a Gaussian's own axes: w = shift + shear⁻¹ (stretch · e), for one of the modes."""

    log_weights: Tensor  # (rows, modes)
    shift: Tensor  # (rows, modes, latents)
    log_stretch: Tensor  # (rows, modes, latents)
    shear: Tensor | None  # (rows, latents, latents), lower triangular with a diagonal of 1


class Mover(nn.Module):
    """Gives the `Moves`. Its modes start ``parting`` apart, or they would stay alike."""

    pairs: Tensor
    apart: Tensor

    def __init__(
        self,
        n_in: int,
        size: int,
        width: int,
        dropout: float,
        n_modes: int,
        parting: float,
        far: bool,
    ) -> None:
        super().__init__()
        self.far = far
        rows, columns = torch.tril_indices(size, size, -1)
        pairs = (rows * size + columns)[: None if size <= MOST_SHEARED else 0]
        self.register_buffer("pairs", pairs, persistent=False)
        apart = torch.linspace(-parting, parting, n_modes)[:, None] / torch.arange(1, size + 1)
        self.register_buffer("apart", apart)
        self.widths = [n_modes, *[n_modes * size] * 3, len(pairs)]
        self.network = Quick(Perceptron(n_in + size, sum(self.widths), width, (dropout, dropout)))

    def forward(self, features: Tensor, linear: Gaussian, seen_share: Tensor) -> Moves:
        """A row with no cell has no moves."""
        has_cells = seen_share > 0
        output = self.network(torch.cat([features, linear.mean], -1)) * has_cells
        logits, *by_mode, below = output.split(self.widths, -1)
        near, far, log_stretch = (x.unflatten(1, self.apart.shape) for x in by_mode)
        near = near + self.apart * ((1 - seen_share) * has_cells)[..., None]
        # A mean needs a nudge within a tight posterior, and perhaps a move on the prior's scale.
        shift, size, shear = near + far @ linear.whiten * self.far, near.shape[-1], None
        if len(self.pairs):
            identity = torch.eye(size, device=below.device).flatten().expand(len(below), -1)
            shear = identity.index_copy(1, self.pairs, below).unflatten(1, (size, size))
        log_stretch = log_stretch.clamp(-MAX_LOG_STRETCH, MAX_LOG_STRETCH)
        return Moves(logits.log_softmax(-1), shift, log_stretch, shear)


class Movers(nn.Module):
    """One network for rows with holes, and one with a single mode for ``whole`` rows.

    The first is trained by the agreement term and the second by the ELBO. In one network, the
    noise of either gradient would spoil the other's fit.
    """

    def __init__(self, partial: Mover, whole: Mover) -> None:
        super().__init__()
        self.partial, self.whole = partial, whole

    def forward(self, features: Tensor, linear: Gaussian, seen_share: Tensor) -> Moves:
        is_whole = seen_share[:, 0] == 1
        if is_whole.all() or not is_whole.any():
            return (self.whole if is_whole[0] else self.partial)(features, linear, seen_share)
        whole, partial = (m(features, linear, seen_share) for m in (self.whole, self.partial))
        either: list[Any] = [
            x if x is None else x.where(is_whole.view(-1, *[1] * (x.dim() - 1)), y)
            for x, y in zip(whole, partial, strict=True)
        ]
        return Moves(either[0].log_softmax(-1), *either[1:])


class MovedGaussian(dist.TorchDistribution):
    """A `Gaussian` after its `Moves`, if it has any.

    In `log_prob`, gradients pass through the value alone. The part that this leaves out has mean
    0 under the distribution's own draws (Roeder et al. 2017). `log_density` keeps it.
    """

    arg_constraints: ClassVar[dict[str, constraints.Constraint]] = {}
    support = constraints.real_vector
    has_rsample = True

    def __init__(self, linear: Gaussian, moves: Moves | None) -> None:
        self.linear, self.moves = linear, moves
        super().__init__(linear.mean.shape[:-1], linear.mean.shape[-1:], validate_args=False)

    @property
    def mean(self) -> Tensor:
        if self.moves is None:
            return self.linear.mean
        shift = (self.moves.log_weights.exp()[..., None] * self.moves.shift).sum(1)
        return self.linear.mean + times(shift, self.linear.spread)

    def from_noise(self, uniform: Tensor, normal: Tensor) -> Tensor:
        """The draws that ``uniform`` (draws, rows or 1, 1) and ``normal`` stand for."""
        w = normal
        if self.moves is not None:
            log_weights, shift, log_stretch, shear = self.moves
            mode = (uniform > log_weights.exp().cumsum(-1)[:, :-1]).sum(-1).T
            mode = mode[..., None].expand(-1, -1, w.shape[-1])
            w = log_stretch.exp().gather(1, mode) * w.transpose(0, 1)
            if shear is not None:
                w = torch.linalg.solve_triangular(shear, w.mT, upper=False, unitriangular=True).mT
            w = (shift.gather(1, mode) + w).transpose(0, 1)
        return self.linear.mean + times(w, self.linear.spread)

    def rsample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        normal = torch.randn(math.prod(sample_shape), *self.shape(), device=self.linear.mean.device)
        return self.from_noise(torch.rand_like(normal[..., :1]), normal).reshape(
            self.shape(sample_shape)
        )

    def log_prob(self, value: Tensor) -> Tensor:
        fixed = self.moves and Moves(*(x if x is None else x.detach() for x in self.moves))  # type: ignore[arg-type]
        return MovedGaussian(Gaussian(*(x.detach() for x in self.linear)), fixed).log_density(value)

    def log_density(self, value: Tensor) -> Tensor:
        w = times(value - self.linear.mean, self.linear.whiten)
        constant = -self.linear.log_volume - w.shape[-1] * math.log(2 * math.pi) / 2
        if self.moves is None:
            return constant - w.square().sum(-1) / 2
        log_weights, shift, log_stretch, shear = self.moves
        if shear is not None:
            w, shift = times(w, shear.mT), shift @ shear.mT
        normal = (w.unsqueeze(-2) - shift) * (-log_stretch).exp()
        each = log_weights - log_stretch.sum(-1) - normal.square().sum(-1) / 2
        return constant + each.logsumexp(-1)
