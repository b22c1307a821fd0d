"""`python -m vpcca.demo [figure.png]`: two noisy views of digits, beside linear CCA."""

from __future__ import annotations

import sys
from collections.abc import Callable

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from sklearn.cross_decomposition import CCA
from sklearn.decomposition import PCA
from sklearn.manifold import TSNE

from vpcca import datasets, metrics
from vpcca.data import Views
from vpcca.estimators.deep import DeepPCCA

N_SHARED, N_DRAWS = 10, 4


def main(path: str = "demo.png") -> None:
    train, _, test = datasets.noisy_digits()
    print(f"Fitting {len(train.views):,} pairs of a rotated digit and another, noisy one...")
    fit = DeepPCCA(N_SHARED, 10, max_epochs=50, batch_size=100, random_state=0)
    fit.fit(train.views)
    embedders = {
        "linear CCA": _linear_cca(train.views),
        "DeepPCCA": lambda views: fit.transform(views.select(["rotated"])),
    }
    table = pd.DataFrame({name: _quality(embed, train, test) for name, embed in embedders.items()})
    print(f"\nFrom the rotated view alone, on {len(test.views)} held-out rows (%):\n")
    print((100 * table.T).round(1).to_string())
    _figure(fit, test).savefig(path, dpi=130)
    print(f"\nWrote {path}")


def _linear_cca(train: Views) -> Callable[[Views], np.ndarray]:
    """CCA on leading principal components, since on raw pixels it overfits."""

    def flat(views: Views, name: str) -> np.ndarray:
        return views[name].reshape(len(views), -1)

    first, second = (PCA(25).fit(flat(train, name)) for name in train.names)
    cca = CCA(N_SHARED - 1, max_iter=5000)
    cca.fit(first.transform(flat(train, "rotated")), second.transform(flat(train, "noisy")))
    return lambda views: cca.transform(first.transform(flat(views, "rotated")))


def _quality(
    embed: Callable[[Views], np.ndarray], train: datasets.Labelled, test: datasets.Labelled
) -> dict[str, float]:
    known, new = (embed(train.views), train.labels), (embed(test.views), test.labels)
    clusters = metrics.clustering_scores(test.labels, metrics.spectral_clusters(new[0], 10))
    return {
        "SVM error": metrics.linear_svm_error(known, new),
        "cluster accuracy": clusters.accuracy,
        "NMI": clusters.nmi,
    }


def _figure(fit: DeepPCCA, test: datasets.Labelled) -> Figure:
    figure = Figure(figsize=(10, 4.2), layout="constrained")
    space, digits = figure.subplots(1, 2, width_ratios=[2, 3])
    given = test.views.select(["rotated"])

    points = TSNE(random_state=0).fit_transform(fit.transform(given))
    space.scatter(*points.T, c=test.labels, cmap="tab10", s=9, linewidths=0)
    for digit in range(10):
        middle = np.median(points[test.labels == digit], axis=0)
        space.annotate(str(digit), middle, xytext=(9, 9), textcoords="offset points", size=14)
    space.set(title="Shared space φ of held-out rows (t-SNE)", xticks=[], yticks=[])
    space.margins(0.12)

    examples = given[np.unique(test.labels, return_index=True)[1]]
    drawn = fit.sample_predictive(examples, N_DRAWS, noise=False)["noisy"][0].to_numpy()
    rows = np.stack([examples["rotated"], fit.predict(examples, "noisy"), *drawn])
    framed = np.pad(rows, [(0, 0), (0, 0), (1, 1), (1, 1)], constant_values=np.nan)
    digits.imshow(np.block([list(row) for row in framed]), cmap="gray", vmin=0, vmax=1)
    labels = ["given", "mean", *["draw"] * len(drawn)]
    digits.set(
        title="The second view, generated from the first (before pixel noise)",
        xticks=[],
        frame_on=False,
    )
    digits.set_yticks(framed.shape[2] * (np.arange(len(labels)) + 0.5) - 0.5, labels)
    digits.tick_params(length=0)
    return figure


if __name__ == "__main__":
    main(*sys.argv[1:2])
