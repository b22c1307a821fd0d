"""Default fits of data that is never made dense whole: time, memory and quality. This needs Linux.

python benchmarks/streaming.py [--models sparse deep] [--cases mapped sparse backed] [--folder F]
"""

import argparse
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
from calls import MODELS, in_fresh_process, megabytes
from reporting import print_row, print_table_head
from scipy import sparse
from synthetic_tables import blocks, sparse_views

import vpcca
from vpcca.metrics import smse

FLOOR = 2.1  # which about one cell in fifty exceeds
NEW_ROWS, DRAWS = 2000, 10_000
CASES = {
    "mapped": ("float32 .npy, memory-mapped", 1_000_000, {"a": 1200, "b": 800}),
    "sparse": ("CSR matrices in memory", 100_000, {"a": 12_000, "b": 8000}),
    "backed": ("CSR in .h5ad, backed", 100_000, {"a": 3000, "b": 2000}),
}
METHOD = """Default settings, a fresh process for each row, and seconds by the clock.
Memory is the process's peak, imports and CSR matrices included, besides the pages of mapped files.
On {new_rows:,} new rows, R² is that of the true shared factors regressed on `transform`, and SMSE
is the error of the second view predicted from the first, where its mean would give 1."""


def write_files(case, n_rows, widths, folder):
    """Make the case's files, unless an earlier run has."""
    if folder.exists():
        return
    partial = Path(tempfile.mkdtemp(dir=folder.parent))
    if case == "mapped":
        _write_arrays(n_rows, widths, partial)
    else:
        for name, matrix in sparse_views(n_rows, widths, FLOOR).items():
            if case == "sparse":
                sparse.save_npz(partial / name, matrix, compressed=False)
            else:
                import anndata

                anndata.AnnData(matrix).write_h5ad(partial / f"{name}.h5ad")
    partial.rename(folder)


def _write_arrays(n_rows, widths, folder):
    files = {
        name: np.lib.format.open_memmap(folder / f"{name}.npy", "w+", np.float32, (n_rows, width))
        for name, width in widths.items()
    }
    start = 0
    for shared, views in blocks(n_rows, widths):
        for name, file in files.items():
            file[start : start + len(shared)] = views[name]
        start += len(shared)
    for file in files.values():
        file.flush()


def open_view(path):
    if path.suffix == ".npy":
        return np.load(path, mmap_mode="r")
    if path.suffix == ".npz":
        return sparse.load_npz(path)
    import anndata

    return anndata.read_h5ad(path, backed="r")


def watch_memory():
    """A list that holds the peak so far. The kernel's own would count a mapped file's pages."""
    peak = [0.0]

    def watch():
        while True:
            peak[0] = max(peak[0], megabytes("RssAnon"))
            time.sleep(0.01)

    threading.Thread(target=watch, daemon=True).start()
    return peak


def quality(fit, case, widths):
    parts = list(blocks(NEW_ROWS, widths, seed=1))
    shared = np.vstack([factors for factors, _ in parts])
    new = {name: np.vstack([views[name] for _, views in parts]) for name in widths}
    if case != "mapped":
        new = {name: cells * (cells > FLOOR) for name, cells in new.items()}
    latents = np.c_[fit.transform(new), np.ones(NEW_ROWS)]
    known, other = np.s_[::2], np.s_[1::2]
    slopes = np.linalg.lstsq(latents[known], shared[known])[0]
    r2 = 1 - smse(shared[other], latents[other] @ slopes)
    return r2, smse(new["b"], fit.predict({"a": new["a"]}, "b"))


def measure(model, case, widths, folder):
    """The cells of one row of the table, and what the fit says to a request that cannot fit."""
    peak, seconds = watch_memory(), []
    views = {path.stem: open_view(path) for path in sorted(folder.iterdir())}
    fit = getattr(vpcca, MODELS[model])(progress=False, random_state=0)
    for call in fit.fit, fit.transform:
        began = time.perf_counter()
        call(views)
        seconds.append(f"{time.perf_counter() - began:.1f}")
    memory = f"{peak[0]:,.0f}"
    refusal = _refusal(fit, views) if views["a"].shape[0] >= 1_000_000 else ""
    return [*seconds, memory, *(f"{x:.3f}" for x in quality(fit, case, widths))], refusal


def _refusal(fit, views):
    began = time.perf_counter()
    try:
        fit.sample_posterior(views, DRAWS)
    except ValueError as error:
        return f"{type(fit).__name__} refuses in {time.perf_counter() - began:.2f} s: {error}"
    raise AssertionError("The draws were not refused.")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--folder", type=Path, help="keeps the 8.5 GB of files for another run")
    parser.add_argument("--scale", type=float, default=1, help="the share of the rows to make")
    options, refusals = parser.parse_args(), []
    print(METHOD.format(new_rows=NEW_ROWS))
    print_table_head("Data", "Size", "Model", "fit, s", "transform, s", "Peak MB", "R²", "SMSE")
    with tempfile.TemporaryDirectory() as temporary:
        for case in options.cases:
            title, n_rows, widths = CASES[case]
            n_rows = round(options.scale * n_rows)
            folder = (options.folder or Path(temporary)) / f"{case}_{n_rows}"
            folder.parent.mkdir(parents=True, exist_ok=True)
            in_fresh_process(write_files, case, n_rows, widths, folder)
            for model in options.models:
                cells, refusal = in_fresh_process(measure, model, case, widths, folder)
                print_row(title, f"{n_rows:,} × {sum(widths.values()):,}", MODELS[model], *cells)
                refusals.append(refusal)
    for refusal in filter(None, refusals):
        print(f"\n{refusal}")


if __name__ == "__main__":
    main()
