"""The toy factorisation beside CCA (Qu and Chen 2011, Figure 2).

    python benchmarks/toy_factors.py

The table covers 20 random projections of the signals, and the figure shows the first.
"""

from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from reporting import print_row, print_table_head

from vpcca import SparsePCCA, Views, probabilistic_cca
from vpcca.datasets import sinusoids

Latents = dict[str, np.ndarray]  # by view: the latents that it uses, (rows, latents)

SEEDS = range(20)
METHODS = {"Sparse, MAP": "map", "Sparse, default": "auto"}
COLOURS = {"shared": "#0072B2", "a": "#E69F00", "b": "#009E73", "noise": "#CC79A7"}
LABELS = {
    "shared": "Shared",
    "a": "Private to a",
    "b": "Private to b",
    "noise": "Noise",
}
FIGURE = Path(__file__).parents[1] / "docs" / "figures" / "toy_factors.png"


def toy(seed: int) -> tuple[Views, pd.DataFrame]:
    """The views, and the true signals with the correlated noise among them."""
    views, signals = sinusoids(seed)
    return views, signals.assign(noise=0.02 * np.sin(3.6 * np.pi * signals.index.to_numpy()))


def latents(views: Views, seed: int) -> dict[str, Latents]:
    """CCA is told that there are three dimensions. The sparse model starts with 15."""
    cca = probabilistic_cca(views["a"], views["b"], n_components=3)
    found = {"CCA": {"a": cca.transform(first=views["a"]), "b": cca.transform(second=views["b"])}}
    for name, method in METHODS.items():
        fit = SparsePCCA(15, method=method, progress=False, random_state=seed).fit(views)
        factors = fit.transform(views)
        found[name] = {view: factors[:, fit.active_[view]] for view in "ab"}
    return found


def correlations(signals: pd.DataFrame, found: np.ndarray) -> pd.DataFrame:
    """Signals by latents."""
    count = signals.shape[1]
    return pd.DataFrame(np.corrcoef(signals.T, found.T)[:count, count:], signals.columns)


def tabulate() -> None:
    """Each signal's highest correlation with one of a view's latents."""
    records = []
    for seed in SEEDS:
        views, signals = toy(seed)
        for method, found in latents(views, seed).items():
            a, b = (correlations(signals, found[view]).abs().max(axis=1) for view in "ab")
            shared, noise = (a + b)[["shared", "noise"]] / 2
            is_right = found["a"].shape[1] == found["b"].shape[1] == 2
            is_right &= min(a["shared"], b["shared"], a["a"], b["b"]) > 0.95
            records.append((method, shared, (a["a"] + b["b"]) / 2, noise, is_right))
    print_table_head(
        "Method", "Shared signal", "Private signals", "Correlated noise", "Right structure"
    )
    table = pd.DataFrame(records, columns=["method", "shared", "private", "noise", "right"])
    for method, runs in table.groupby("method", sort=False):
        means = (f"{runs[part].mean():.3f}" for part in ("shared", "private", "noise"))
        print_row(method, *means, f"{runs['right'].sum()} of {len(runs)}")


def draw() -> Figure:
    views, signals = toy(SEEDS[0])
    found, t = latents(views, SEEDS[0]), signals.index.to_numpy()
    figure = Figure((11, 4.2), layout="constrained")
    axes = figure.subplots(2, 2 + len(found), sharex=True)
    lines = {}
    for view, (truth, observed, *panels) in zip("ab", axes, strict=True):
        for name in "shared", view, "noise":
            (lines[name],) = truth.plot(t, signals[name], color=COLOURS[name])
        truth.set_ylabel(f"View {view}")
        observed.plot(t, views[view], color="#8C8C8C", linewidth=0.5)
        for ax, by_view in zip(panels, found.values(), strict=True):
            for k, match in correlations(signals, by_view[view]).items():
                name = match.abs().idxmax()
                curve = by_view[view][:, k] * np.sign(match[name])
                if abs(match[name]) > 0.95:
                    ax.plot(t, curve, color=COLOURS[name])
                else:
                    ax.plot(t, curve, color=COLOURS["noise"], linewidth=0.6, zorder=1)
    for ax, title in zip(axes[0], ["True signals", "Observed", *found], strict=True):
        ax.set_title(title, loc="left")
    for ax in axes.flat:
        ax.spines[["top", "right"]].set_visible(False)
    for ax in axes[1]:
        ax.set_xlabel("t")
    entries = [lines[name] for name in LABELS], LABELS.values()
    figure.legend(*entries, loc="outside lower center", ncols=4, frameon=False)
    return figure


if __name__ == "__main__":
    tabulate()
    draw().savefig(FIGURE, dpi=90)
