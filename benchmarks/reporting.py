"""What the benchmarks report: times, and markdown tables of results over seeds."""

import time

import numpy as np

SEEDS = (0, 1, 2)


def timed(function, *arguments):
    """Seconds: the processor's on one thread, where other work may share the machine, else wall."""
    began = np.array([time.process_time(), time.perf_counter()])
    function(*arguments)
    return min([time.process_time(), time.perf_counter()] - began)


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
