"""Random moves of training images, which keep an encoder from learning pairs by heart."""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from vpcca.model.networks import as_channels


class Jitter(NamedTuple):
    amount: float  # the most that an entry of the affine map changes
    turn: float = 0.0  # the most that the image is then turned, in radians
    fade: float = 0.0  # the share of both that is gone when training ends

    def at(self, done: float) -> Jitter:
        """The jitter when the share ``done`` of the training is over."""
        left = 1 - self.fade * done**2
        return Jitter(left * self.amount, left * self.turn)

    def __call__(self, x: Tensor) -> Tensor:
        """Each image scaled, sheared, shifted and turned, at random."""
        images, identity = x.reshape(-1, *as_channels(x.shape[1:])), torch.eye(2, 3).to(x)
        maps = identity + self.amount * (2 * torch.rand(len(x), 2, 3, device=x.device) - 1)
        if self.turn:
            maps = _rotations(self.turn * (2 * torch.rand(len(x), device=x.device) - 1)) @ maps
        # One matrix product moves every image's grid, several times as fast as `affine_grid` would.
        still = F.affine_grid(identity[None], [1, *images.shape[1:]], align_corners=False)[0]
        grid = torch.einsum("nij,hwj->nhwi", maps, F.pad(still, (0, 1), value=1.0))
        return F.grid_sample(images, grid, padding_mode="border", align_corners=False).view_as(x)


MILD = Jitter(0.1)
STRONG = Jitter(0.15, turn=0.35, fade=0.5)  # it fades so that training ends near the real images


def _rotations(angles: Tensor) -> Tensor:
    cos, sin = angles.cos(), angles.sin()
    return torch.stack([cos, -sin, sin, cos], -1).unflatten(-1, (2, 2))
