"""Checkpoints, from which a killed fit ends where an unbroken one would.

A fit is some short seeded steps with long loops between them. To resume, it runs again from the
top with the same seed, and each loop jumps to the state that it had reached.
"""

from __future__ import annotations

import copy
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from vpcca.model import ranks

State = dict[str, Any]  # of tensors, numbers, strings, lists, tuples and dicts alone

MOST_OVERHEAD = 0.05  # the share of the time that writing may take


@dataclass
class Checkpoints:
    """The states of a fit's loops, in the order in which they begin."""

    write: Callable[[list[State]], None]
    states: list[State] = field(default_factory=list)
    n_begun: int = 0
    next_due: float = 0.0

    def bookmark(self, records: list[dict[str, float]]) -> Bookmark:
        self.n_begun += 1
        return Bookmark(self, self.n_begun - 1, records)


@dataclass
class Bookmark:
    """One loop's place. It also keeps the fit's records and the random generators' states."""

    checkpoints: Checkpoints | None
    position: int
    records: list[dict[str, float]]

    def resume(self) -> State | None:
        """The state that this loop had reached, if any. Call it just before the first turn."""
        if self.checkpoints is None or self.position >= len(self.checkpoints.states):
            return None
        kept = self.checkpoints.states[self.position]
        self.records[:] = kept["records"]
        cpu, gpu = kept["random"]
        torch.set_rng_state(cpu)
        if gpu is not None and torch.cuda.is_available():
            torch.cuda.set_rng_state(gpu)
        return dict(kept["loop"])

    def keep(self, state: Callable[[], State], last: bool = False) -> None:
        """Write ``state()`` if a checkpoint is due, as it always is after the ``last`` turn."""
        book = self.checkpoints
        if book is None or ranks.rank() > 0 or not (last or time.monotonic() >= book.next_due):
            return
        began = time.monotonic()
        gpu = torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None
        random = torch.get_rng_state(), gpu
        kept = {"loop": copy.deepcopy(state()), "records": self.records[:], "random": random}
        book.states[self.position :] = [kept]
        book.write(book.states)
        book.next_due = began + (time.monotonic() - began) / MOST_OVERHEAD
