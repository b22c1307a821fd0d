"""The peak memory of a default fit, beyond the imports and the data. This needs Linux.

python benchmarks/sparse_memory.py
"""

import multiprocessing
import re
import time
from pathlib import Path

import numpy as np
from sparse_cases import PATTERN

from vpcca import SparsePCCA

# Rows, features, and the shares of cells and of views that are missing.
SHAPES = [
    (10_000, (400, 300, 100), 0.0, 0.0),
    (100_000, (400, 300, 100), 0.0, 0.0),
    (200, (5000, 4000, 300), 0.0, 0.2),
    (200, (50_000, 40_000, 3000), 0.0, 0.2),
    (3000, (400, 300, 100), 0.2, 0.0),
    (30_000, (400, 300, 100), 0.2, 0.0),
    (87, (50_000, 50_000, 50_000), 0.6, 0.0),
]


def megabytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def measure(n_rows: int, widths: tuple[int, ...], cells: float, whole: float) -> None:
    rng = np.random.default_rng(0)
    factors, views = rng.normal(size=(n_rows, PATTERN.shape[1])), {}
    for number, (width, used) in enumerate(zip(widths, PATTERN, strict=True)):
        values = factors @ (rng.normal(0, 0.5, (width, len(used))) * used).T
        values += rng.standard_normal(values.shape, np.float32)
        values[rng.random(values.shape, np.float32) < cells] = np.nan
        values[rng.random(n_rows) < whole] = np.nan
        views[f"view{number}"] = values
    size = sum(values.nbytes for values in views.values()) / 2**20
    Path("/proc/self/clear_refs").write_text("5")  # restarts the high-water mark
    before, start = megabytes("VmRSS"), time.process_time()
    SparsePCCA(progress=False, random_state=0).fit(views)
    seconds, peak = time.process_time() - start, megabytes("VmHWM") - before
    print(
        f"{n_rows:,} × {widths}, {cells:.0%} of cells and {whole:.0%} of views missing: "
        f"data {size:.0f} MB, fit {peak:.0f} MB more, {seconds:.1f} s",
        flush=True,
    )


if __name__ == "__main__":
    for shape in SHAPES:
        process = multiprocessing.get_context("spawn").Process(target=measure, args=shape)
        process.start()
        process.join()
