"""The progress of a fit: its history, bar and checkpoints, the user's callback and Ctrl-C."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm import tqdm

from vpcca.inference.checkpoints import Bookmark, Checkpoints
from vpcca.model import ranks

Record = dict[str, float]
Callback = Callable[[Record, int], object]


class Monitor:
    """Collects one record an epoch or sweep.

    ``callback(record, total)`` sees each record and the most steps that the stage may take. It may
    raise `KeyboardInterrupt` to stop the fit, as Ctrl-C does.
    """

    def __init__(
        self,
        progress: bool = False,
        callback: Callback | None = None,
        checkpoints: Checkpoints | None = None,
    ) -> None:
        self.progress = progress
        self.checkpoints = checkpoints
        self.callback = callback
        self.records: list[Record] = []
        self.interrupted = False

    def bookmark(self) -> Bookmark:
        """For a long loop that is about to begin. Without checkpoints, it does nothing."""
        if self.checkpoints is None or self.interrupted:  # a fit cut short takes another course
            return Bookmark(None, 0, self.records)
        return self.checkpoints.bookmark(self.records)

    @contextmanager
    def stage(self, description: str, total: int) -> Iterator[Callable[[Record], None]]:
        """Give a function that takes each record. Ctrl-C ends the block, and the fit goes on."""

        def note(record: Record) -> None:
            self.records.append(record)
            bar.set_postfix(record, refresh=False)
            bar.update()
            if self.callback is not None:
                self.callback(record, total)

        with progress_bar(description, total, self.progress) as bar:
            try:
                yield note
            except KeyboardInterrupt:
                self.interrupted = True


def progress_bar(description: str, total: int, show: bool) -> tqdm:
    """A bar that appears only once the work has taken a second, and is gone afterwards."""
    hidden = not show or ranks.rank() > 0
    return tqdm(
        desc=description, total=total, disable=hidden, delay=1.0, mininterval=0.5, leave=False
    )
