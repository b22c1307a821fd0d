"""Do the factors of 200 leukaemia patients predict their IGHV status, which the fit never sees?

The drug and mutation files of Dietrich et al. (2018) go from disk through the command line, with
the IGHV column left out. Run: VPCCA_DATA=folder python benchmarks/cll.py [options of vpcca fit]
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import pandas as pd
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import RepeatedStratifiedKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from vpcca.datasets import data_folder

N_FOLDS, N_REPEATS = 5, 20


def fit_factors(options: list[str]) -> pd.DataFrame:
    files = [str(data_folder() / f"cll_{view}.csv.gz") for view in ("drugs", "mutations")]
    with tempfile.TemporaryDirectory() as out:
        command = ["vpcca", "fit", *files, "--drop", "IGHV", "--out", out, *options]
        subprocess.run([sys.executable, "-m", *command], check=True)
        return pd.read_csv(Path(out, "factors.csv"), index_col=0)


def main() -> None:
    factors = fit_factors(sys.argv[1:])
    status = pd.read_csv(data_folder() / "cll_metadata.csv.gz", index_col="sample")["IGHV"].dropna()
    scores = cross_val_score(
        make_pipeline(StandardScaler(), LogisticRegression()),
        factors.loc[status.index],
        status,
        scoring="roc_auc",
        cv=RepeatedStratifiedKFold(n_splits=N_FOLDS, n_repeats=N_REPEATS, random_state=0),
    )
    repeats = scores.reshape(N_REPEATS, N_FOLDS).mean(axis=1)
    print(
        f"IGHV from {factors.shape[1]} factors, {len(status)} patients with a known status: "
        f"AUC {repeats.mean():.3f} ({repeats.min():.3f} to {repeats.max():.3f} over "
        f"{N_REPEATS} repeats of {N_FOLDS} folds)"
    )


if __name__ == "__main__":
    main()
