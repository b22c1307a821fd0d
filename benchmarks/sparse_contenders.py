"""Fit one contender to one case: `python sparse_contenders.py NAME CASE.npz RESULT.npz`.

This file runs in the peers' environment as well as ours, so each contender imports its own
package. A contender returns its fit as a function, which is timed, and that returns the
reconstruction as a function, which is not. All get Normal likelihoods and at most 25 factors.
"""

import sys
import tempfile
import time
from functools import partial

import numpy as np

N_FACTORS = 25
REPEAT_FOR_SECONDS = 5.0


def ours(views, horseshoe=False):
    from vpcca import SparsePCCA, priors

    def fit():
        model = SparsePCCA(
            n_factors=N_FACTORS,
            priors={"loadings": priors.Horseshoe()} if horseshoe else None,
            progress=False,
            random_state=0,
        ).fit(views)
        return lambda: {name: model.predict(views, name) for name in views}

    return fit


def mofapy2(views, drop_below=None):
    """Its defaults in single precision. Dropping weak factors makes it faster, and less exact."""
    from mofapy2.run.entry_point import entry_point

    def fit():
        mofa = entry_point()
        mofa.set_data_options(use_float32=True)
        mofa.set_data_matrix(
            [[values.copy()] for values in views.values()], likelihoods=["gaussian"] * len(views)
        )
        mofa.set_model_options(factors=N_FACTORS)
        mofa.set_train_options(convergence_mode="fast", dropR2=drop_below, seed=1, quiet=True)
        mofa.build()
        mofa.run()
        factors = mofa.model.nodes["Z"].getExpectation()
        loadings = mofa.model.nodes["W"].getExpectation()
        return lambda: {name: factors @ w.T for name, w in zip(views, loadings, strict=True)}

    return fit


def gfa(views):
    """It takes no holes: fit with the means filled in, then project from the observed cells."""
    from cca_zoo.probabilistic import GFA

    def reconstruct(model):
        loadings = np.vstack(model.weights_)
        noise = np.hstack([model.posterior_samples_[f"noise_sd_{m}"][0] for m in range(len(views))])
        factors = []
        for row in np.hstack(list(views.values())):
            seen = ~np.isnan(row)
            whitened = loadings[seen] / noise[seen, None]
            precision = np.eye(loadings.shape[1]) + whitened.T @ whitened
            factors.append(np.linalg.solve(precision, whitened.T @ (row[seen] / noise[seen])))
        return {name: factors @ w.T for name, w in zip(views, model.weights_, strict=True)}

    def fit():
        model = GFA(N_FACTORS, n_posterior_samples=1, random_state=0)
        return partial(reconstruct, model.fit([np.nan_to_num(x) for x in views.values()]))

    return fit


def mofaflex(views):
    import anndata
    import mofaflex as flex

    tables = {name: anndata.AnnData(x.astype(np.float32)) for name, x in views.items()}
    for name, table in tables.items():
        table.obs_names = [f"row{i:07}" for i in range(table.n_obs)]
        table.var_names = [f"{name}{j:07}" for j in range(table.n_vars)]

    def reconstruct(model):
        factors = model.get_factors()["all"].loc[next(iter(tables.values())).obs_names]
        weights = model.get_weights()
        # It divides each view by its standard deviation, which is 1 here.
        return {
            name: factors.to_numpy() @ weights[name][table.var_names].to_numpy()
            for name, table in tables.items()
        }

    def fit():
        with tempfile.TemporaryDirectory() as folder:
            model = flex.MOFAFLEX(
                {"all": tables},
                flex.DataOptions(plot_data_overview=False),
                flex.ModelOptions(
                    n_factors=N_FACTORS, weight_prior="Horseshoe", likelihoods="Normal"
                ),
                flex.TrainingOptions(device="cpu", lr=0.05, seed=1, save_path=f"{folder}/fit.h5"),
            )
        return partial(reconstruct, model)

    return fit


OURS = {"default": ours, "horseshoe": partial(ours, horseshoe=True)}
PEERS = {
    "mofapy2": mofapy2,
    "mofapy2-drop": partial(mofapy2, drop_below=0.001),
    "GFA": gfa,
    "mofaflex": mofaflex,
}


def main(contender, case, result):
    """Short fits are repeated, for everyone alike, and the median time is kept.

    With one thread, processor time is what the clock would show on an idle machine.
    """
    fit = (OURS | PEERS)[contender](dict(np.load(case)))
    open(result, "wb").close()  # tells the driver that imports are over and the clock runs
    seconds = []
    while sum(seconds) < REPEAT_FOR_SECONDS:
        start = time.process_time()
        reconstruct = fit()
        seconds.append(time.process_time() - start)
    np.savez(result, seconds=np.median(seconds), **reconstruct())


if __name__ == "__main__":
    main(*sys.argv[1:])
