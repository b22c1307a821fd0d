"""The deep model's `with_priors` beside a fresh fit: processor seconds and held-out score.

python benchmarks/warm_start.py
"""

import time

import pandas as pd
import pyro.distributions as dist
from sklearn.base import clone
from sklearn.model_selection import train_test_split

from vpcca import DeepPCCA, datasets
from vpcca.priors import GaussianMixture

SWAPS = {"Student-t": dist.StudentT(4.0), "mixture": GaussianMixture(10)}


def cases():
    digits = datasets.noisy_digits()
    yield "noisy digits", digits.train.views, digits.test.views
    tables = datasets.mfeat().views.select(["fourier", "zernike"])
    yield "mfeat, two views", *train_test_split(tables, random_state=0)


def timed(estimator, train, test):
    began = time.process_time()
    estimator.fit(train)
    return time.process_time() - began, estimator.score_samples(test)


if __name__ == "__main__":
    rows = {}
    for case, train, test in cases():
        first = DeepPCCA(random_state=0, progress=False).fit(train)
        for name, prior in SWAPS.items():
            swapped = first.with_priors(phi=prior)
            fresh_seconds, fresh = timed(clone(swapped), train, test)
            warm_seconds, warm = timed(swapped, train, test)
            rows[case, name] = {
                "fresh s": fresh_seconds,
                "warm s": warm_seconds,
                "time ratio": warm_seconds / fresh_seconds,
                "fresh score": fresh.mean(),
                "warm − fresh": (warm - fresh).mean(),
                "s.e.": pd.Series(warm - fresh).sem(),
            }
    print(pd.DataFrame(rows).T.round(2).to_string())
