"""Noisy MNIST: what each change to the paper's objective brings, in a short run.

python benchmarks/mnist_ablation.py
"""

import numpy as np
from mnist_draws import right_share, train_judge
from mnist_protocol import HEADINGS, ONE_VIEW, SHORT_EPOCHS, representation
from reporting import SEEDS, print_row, print_table_head, timed

from vpcca import DeepPCCA, datasets

STEPS = {
    "The published objective": {"published": True, "agreement": 0, "primary_view": "rotated"},
    "+ the model owns its loadings": {"agreement": 0, "tie_correlations": False},
    "+ the agreement term": {"tie_correlations": False},
    "+ ρ tied to the running correlation": {},
}

if __name__ == "__main__":
    splits = datasets.noisy_mnist()
    judge = train_judge(splits.train.views["noisy"], splits.train.labels)
    print_table_head("Objective", "Fit", *HEADINGS, "Right digit drawn")
    for name, settings in STEPS.items():
        seconds, results = [], []
        for seed in SEEDS:
            fit = DeepPCCA(**settings, max_epochs=SHORT_EPOCHS, progress=False, random_state=seed)
            seconds.append(timed(fit.fit, splits.train.views))
            results.append([*representation(fit.transform, splits, ONE_VIEW)])
            if not fit.published:
                results[-1].append(right_share(judge, fit, splits.test, "noisy"))
        undefined = ["Not defined"] * fit.published
        print_row(name, f"{np.mean(seconds):.0f} s", *np.transpose(results), *undefined)
