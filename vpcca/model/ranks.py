"""Sums over the processes of `torch.distributed`, while they share out the rows.

Outside `sharing` there is one process as far as this module knows, and each sum is its argument.
So the same formula serves a shared batch and a whole one.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as distributed
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

T = TypeVar("T")

_group: ContextVar[Any] = ContextVar("group", default=None)


def count() -> int:
    """How many processes there are."""
    return distributed.get_world_size() if _is_joined() else 1


def rank() -> int:
    return distributed.get_rank() if _is_joined() else 0


def own(rows: Tensor) -> Tensor:
    """This process's run of ``rows``. The runs' lengths differ by at most 1."""
    return rows[len(rows) * rank() // count() : len(rows) * (rank() + 1) // count()]


def of_all(value: T) -> list[T]:
    """Every process's ``value``, by rank. It is for small things."""
    values = [value] * count()
    if count() > 1:
        distributed.all_gather_object(values, value)
    return values


def of_first(value: T) -> T:
    """The first process's ``value``, so that all take one course."""
    values = [value]
    if count() > 1:
        distributed.broadcast_object_list(values)
    return values[0]


@contextmanager
def sharing() -> Iterator[None]:
    """Make `total` sum over the processes. Each must then call it equally often."""
    token = _group.set(_second_group(distributed.group.WORLD) if count() > 1 else None)
    try:
        yield
    finally:
        _group.reset(token)


def is_sharing() -> bool:
    return _group.get() is not None


def total(part: Tensor) -> Tensor:
    """The sum of every process's ``part``. Gradients flow back to each."""
    return _Total.apply(part, _group.get()) if is_sharing() else part


def total_array(part: Any) -> Any:
    """`total` for a NumPy array or number."""
    return total(torch.tensor(np.asarray(part))).numpy()[()] if is_sharing() else part


def total_length(rows: Tensor) -> int:
    """The number of every process's ``rows``."""
    return int(total(torch.tensor(len(rows), device=rows.device))) if is_sharing() else len(rows)


class SharedNormalisation(TorchFunctionMode):
    """Within it, batch normalisation in any network takes its moments from every process's rows.

    `nn.SyncBatchNorm` would need a GPU, and a change to the user's modules.
    """

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return (_batch_norm if function is F.batch_norm else function)(*args, **kwargs or {})


def _batch_norm(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Tensor:
    if not training:
        return F.batch_norm(x, running_mean, running_var, weight, bias, eps=eps)
    channels_last = x.float().movedim(1, -1)
    cells = channels_last.flatten(0, -2)
    n_cells = total_length(cells)
    center = total(cells.sum(0)) / n_cells
    squares = total((cells - center).square().sum(0))
    if running_mean is not None and running_var is not None:
        running_mean.lerp_(center.detach(), momentum)
        running_var.lerp_(squares.detach() / (n_cells - 1), momentum)
    gain = (squares / n_cells + eps).rsqrt() * (1 if weight is None else weight)
    normal = (channels_last - center) * gain + (0 if bias is None else bias)
    return normal.movedim(-1, 1).to(x.dtype)


class _Total(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, part: Tensor, group: Any) -> Tensor:
        context.group, whole = group, part.clone(memory_format=torch.contiguous_format)
        distributed.all_reduce(whole, group=group)
        return whole

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _Total.apply(gradient, context.group), None


@functools.cache
def _second_group(world: Any) -> Any:
    """In the gradients' own group, a sum could overtake theirs in one process and not another."""
    return distributed.new_group()


def _is_joined() -> bool:
    return distributed.is_available() and distributed.is_initialized()
