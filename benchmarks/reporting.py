"""What the benchmarks report: times, and markdown tables of results over seeds."""

import time

import numpy as np

SEEDS = (0, 1, 2)


class Stopwatch:
    def __init__(self):
        self.began = time.process_time(), time.perf_counter()

    @property
    def seconds(self):
        """The processor's on one thread, where other work may share the machine, else wall."""
        return min(time.process_time() - self.began[0], time.perf_counter() - self.began[1])


def timed(function, *arguments):
    stopwatch = Stopwatch()
    function(*arguments)
    return stopwatch.seconds


def print_table_head(*headings):
    print()
    print_row(*headings)
    print_row(*["---"] * len(headings))


def print_row(*cells):
    """Text stays as it is. A fraction becomes a percentage, and several their mean and spread."""
    print("|", " | ".join(map(_cell, cells)), "|", flush=True)


def _cell(value):
    if isinstance(value, str):
        return value
    percent = 100 * np.atleast_1d(value)
    spread = f" ± {percent.std(ddof=1):.2f}" if len(percent) > 1 else ""
    return f"{percent.mean():.2f}{spread}"
