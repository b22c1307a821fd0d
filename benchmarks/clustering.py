"""Clustering by φ: MNIST with USPS, five views of Yale-B faces, and mfeat's six views.

    python benchmarks/clustering.py {mnist_usps,yale_b,mfeat} [--seeds 0 1 2]

No label enters a fit. Yale-B and mfeat have no split of their own, so settings were chosen by the
labels of one half, and the last column has the accuracy on the other half.
"""

import argparse
from collections import defaultdict

import numpy as np
from mnist_draws import generation
from reporting import SEEDS, print_row, print_table_head, timed

from vpcca import DeepPCCA, datasets, metrics
from vpcca.preprocessing import normalise_contrast

PAPER_DEGREE, DEGREES = 5, (5, 10, 20, 30, 50)
FITTED_ROWS = 10_000
FACE_PARTS = "face", "left_eye", "right_eye", "nose", "mouth"
MISSING_SHARE = 0.3


def mnist_usps(seed):
    train, _, test = datasets.mnist_usps()
    fit = fitted(train.views, seed)
    generation(fit, train, test)
    for name, part in {"Fitted rows": train, "Test rows": test}.items():
        phi = fit.transform(part.views[:FITTED_ROWS])
        yield name, scores(phi, part.labels[:FITTED_ROWS])


def yale_b(seed):
    with np.load(datasets.data_folder() / "yale_b.npz") as file:
        whole = ~file["corrupted"]
        people, images = file["labels"][whole], {part: file[part][whole] for part in FACE_PARTS}
    for name, prepare in {"raw": np.float32, "normalised": normalise_contrast}.items():
        # As tables, the faces get a linear start, which so few rows need.
        views = {part: prepare(x).reshape(len(x), -1) for part, x in images.items()}
        fit = fitted(views, seed, max_epochs=30)
        sources = {
            "Pixels": np.hstack([*views.values()]),
            "φ × mean ρ": fit.transform(views) * weights(fit),
        }
        for source, features in sources.items():
            yield f"{source}, {name}", scores(features, people, people % 2 == 1, "cosine", DEGREES)


def mfeat(seed):
    tables, labels = datasets.mfeat()
    digits, other_half = labels["digit"].to_numpy(), np.arange(len(labels)) % 2 == 1
    complete = {name: tables[name].to_numpy() for name in tables.names}

    pictured = complete | {"pixels": complete["pixels"].reshape(-1, 16, 15)}
    fit = fitted(pictured, seed, n_shared=50, augment=0.2, max_epochs=80)
    yield "φ, pixels as an image", scores(fit.transform(pictured), digits, other_half)

    for name, views in {"complete": complete, "missing": without_some(complete, seed)}.items():
        joined = np.hstack([*views.values()])
        standardised = np.nan_to_num((joined - np.nanmean(joined, 0)) / np.nanstd(joined, 0))
        yield f"Standardised features, {name}", scores(standardised, digits, other_half)
        fit = fitted(views, seed)
        phi = fit.transform(views)
        yield f"φ, {name}", scores(phi, digits, other_half)
        yield f"φ × mean ρ, {name}", scores(phi * weights(fit), digits, other_half)


def weights(fit):
    return fit.view_correlations_.mean(axis=1).to_numpy()


def without_some(views, seed):
    """Each row loses each view by chance. A row that would lose all keeps one."""
    rng = np.random.default_rng(seed)
    lost = rng.random((len(views["pixels"]), len(views))) < MISSING_SHARE
    empty = np.flatnonzero(lost.all(1))
    lost[empty, rng.integers(len(views), size=len(empty))] = False
    return {name: np.where(lost[:, [m]], np.nan, x) for m, (name, x) in enumerate(views.items())}


def fitted(views, seed, **settings):
    fit = DeepPCCA(**settings, progress=False, random_state=seed)
    print(f"seed {seed}, {settings or 'defaults'}: {timed(fit.fit, views):.0f} s", flush=True)
    return fit


def scores(features, labels, other_half=None, metric="euclidean", degrees=None):
    """ACC, NMI and ARI; ACC on the paper's graph; and ACC on the half that chose nothing."""
    clusters, on_paper_graph = (
        metrics.spectral_clusters(features, len(set(labels)), degree, metric=metric)
        for degree in (degrees, PAPER_DEGREE)
    )
    found = [*metrics.clustering_scores(labels, clusters)]
    found.append(metrics.matched_accuracy(labels, on_paper_graph))
    if other_half is not None:
        found.append(metrics.matched_accuracy(labels[other_half], clusters[other_half]))
    return found


if __name__ == "__main__":
    experiments = {experiment.__name__: experiment for experiment in (mnist_usps, yale_b, mfeat)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("experiment", choices=experiments)
    parser.add_argument("--seeds", type=int, nargs="+", default=SEEDS)
    arguments = parser.parse_args()
    experiment = experiments[arguments.experiment]

    results = defaultdict(list)
    for seed in arguments.seeds:
        for name, found in experiment(seed):
            results[name].append(found)
    headings = ["ACC", "NMI", "ARI", f"ACC, {PAPER_DEGREE} neighbours", "ACC, other half"]
    print_table_head("Features", *headings[: len(found)])
    for name, by_seed in results.items():
        print_row(name, *np.transpose(by_seed))
