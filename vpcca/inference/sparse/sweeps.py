"""The loop that drives the closed form and MAP: its limit, history and checkpoints."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import fields
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch

from vpcca.inference.monitor import Monitor, Record
from vpcca.inference.sparse.blocks import Blocks
from vpcca.inference.sparse.map import Point
from vpcca.inference.sparse.regression import Gaussians
from vpcca.inference.sparse.search import Climb, Search
from vpcca.inference.sparse.variational import Gamma, State
from vpcca.model import ranks

T = TypeVar("T")

KINDS = {kind.__name__: kind for kind in (Search, Climb, State, Gamma, Gaussians, Point)}


class Solver(NamedTuple, Generic[T]):
    """A solver whose whole knowledge after a sweep is one T."""

    begin: Callable[[], T]
    go_on: Callable[[T], Iterator[T]]
    settled: Callable[[T], T]  # solves for the rows' factors, where a checkpoint left them out
    record: Callable[[T], Record]


def follow(solver: Solver[T], data: Blocks, monitor: Monitor, limit: int) -> tuple[T, bool]:
    """The last of at most ``limit`` sweeps, and whether the solver ended by itself."""
    # Otherwise the rows' factors are too many to write, or other processes have some of them.
    keeps_rows = data.is_held and ranks.count() == 1
    bookmark, converged = monitor.bookmark(), False
    if kept := bookmark.resume():
        last = _unpacked(kept["last"])
        last = last if keeps_rows else solver.settled(last)
        sweeps = solver.go_on(last)
    else:
        sweeps = solver.go_on(solver.begin())
        last = next(sweeps)

    def keep(is_last: bool = False) -> None:
        if len(monitor.records) > n_before:  # to write again would discard the later loops' states
            bookmark.keep(lambda: {"last": _packed(last, keeps_rows)}, is_last)

    n_before = len(monitor.records)
    with monitor.stage("sweeps", limit - n_before) as note:
        if not kept:
            note(solver.record(last))
        while len(monitor.records) < limit and not monitor.interrupted:
            keep()
            if (following := next(sweeps, None)) is None:
                converged = True
                break
            last = following
            note(solver.record(last))
        keep(is_last=True)
    return last, converged


def _packed(value: Any, keeps_rows: bool) -> Any:
    """As tensors, numbers, lists and dicts, which a checkpoint can hold."""
    if type(value) in KINDS.values():
        names = getattr(value, "_fields", None) or [field.name for field in fields(value)]
        parts: list[Any] = [
            getattr(value, name) if keeps_rows or name != "rows" else [] for name in names
        ]
        return {"kind": type(value).__name__, "parts": _packed(parts, keeps_rows)}
    if isinstance(value, list):
        return [_packed(part, keeps_rows) for part in value]
    if isinstance(value, np.ndarray):
        return torch.tensor(value)
    return value.item() if isinstance(value, np.generic) else value


def _unpacked(value: Any) -> Any:
    if isinstance(value, dict):
        return KINDS[value["kind"]](*_unpacked(value["parts"]))
    if isinstance(value, list):
        return list(map(_unpacked, value))
    return value.numpy() if isinstance(value, torch.Tensor) else value
