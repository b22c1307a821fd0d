"""Predict held-out cells' proteins from their RNA, from sparse raw counts in a MuData.

python benchmarks/citeseq.py [seed ...]
"""

import sys
import time

import anndata
import mudata
import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.decomposition import PCA
from sklearn.linear_model import RidgeCV

from vpcca import DeepPCCA
from vpcca.datasets import data_folder


def load_cells():
    with np.load(data_folder() / "citeseq_pbmc.npz") as file:
        modalities = {
            view: anndata.AnnData(
                sparse.csr_matrix(file[view].astype(np.float32)),
                obs=pd.DataFrame(index=file["barcodes"]),
                var=pd.DataFrame(index=file[names]),
            )
            for view, names in [("rna", "gene_names"), ("protein", "protein_names")]
        }
    with mudata.set_options(pull_on_update=False):
        return mudata.MuData(modalities)


def mean_correlation(truth, prediction):
    return np.mean([np.corrcoef(a, b)[0, 1] for a, b in zip(truth.T, prediction.T, strict=True)])


def ridge_on_components(rna, log_protein, new_rna):
    """RidgeCV on log-normalised components, as many as leave-one-out prefers."""
    known, new = (np.log1p(1e4 * x / x.sum(1, keepdims=True)) for x in (rna, new_rna))
    pca = PCA(200, random_state=0).fit(known)
    known, new = pca.transform(known), pca.transform(new)
    fits = [RidgeCV(np.logspace(-2, 5, 30)).fit(known[:, :k], log_protein) for k in (20, 50, 200)]
    best = max(fits, key=lambda ridge: ridge.best_score_)
    return best.predict(new[:, : best.n_features_in_])


def run(cells, seed):
    order = np.random.default_rng(seed).permutation(cells.n_obs)
    test, train = (cells[np.sort(rows)].copy() for rows in np.split(order, [cells.n_obs // 4]))
    truth = np.log1p(test["protein"].X.toarray())

    began = time.perf_counter()
    counts = {"rna": "negative_binomial", "protein": "negative_binomial"}
    fit = DeepPCCA(likelihoods=counts, random_state=seed, progress=False).fit(train)
    seconds = time.perf_counter() - began
    ours = np.log1p(np.asarray(fit.predict({"rna": test["rna"]}, "protein")))
    ridge = ridge_on_components(
        train["rna"].X.toarray(), np.log1p(train["protein"].X.toarray()), test["rna"].X.toarray()
    )
    return {
        "DeepPCCA": mean_correlation(truth, ours),
        "RidgeCV": mean_correlation(truth, ridge),
        "fit seconds": seconds,
    }


if __name__ == "__main__":
    cells = load_cells()
    table = pd.DataFrame({seed: run(cells, int(seed)) for seed in sys.argv[1:] or "012"}).T
    table.loc["mean"] = table.mean()
    print(table.rename_axis("split").round(3).to_string())
