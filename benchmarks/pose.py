"""Pose from two cameras, with some of the pose seen (Qu and Chen 2011, Figures 3 and 4).

    python benchmarks/pose.py

Every method is fitted on the training trials, with the settings that do best on the validation
trials. The test trials then lose pose cells at random, and the error is that of the hidden cells.

The data used in this project was obtained from mocap.cs.cmu.edu. The database was created with
funding from NSF EIA-0196217.
"""

import argparse
from itertools import product
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from pose_cameras import CAMERAS, descriptor, picture
from reporting import SEEDS, print_row, print_table_head
from sklearn.base import BaseEstimator
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import Ridge

from vpcca import DeepPCCA, SparsePCCA
from vpcca.datasets import data_folder
from vpcca.metrics import smse

Tables = dict[str, np.ndarray]
Curves = dict[str, np.ndarray]  # by method: (seeds, rates)

TRIALS = {
    "walking": {
        "train": "35_01 35_02 35_03 35_04 35_05 35_06 35_07 07_01 07_02 07_09",
        "validation": "35_08 35_09 35_10 07_10",
        "test": "35_11 35_12 35_13 07_11",
    },
    "jogging": {"train": "35_17 35_18 35_20", "validation": "35_21", "test": "35_22 35_23"},
}
FRAME_STEP = {"walking": 4, "jogging": 2}  # of 120 frames a second
RATES = np.arange(10, 0, -1) / 10
NOISES = np.logspace(-6, 1, 15)  # of a Gaussian process, against a signal variance of 1
STYLES = {
    "Linear regression": {"color": "#D9D9D9", "linewidth": 4},
    "GP, linear": {"color": "#666666", "linestyle": ":"},
    "GP, RBF": {"color": "#000000", "linestyle": "--"},
    "Sparse, MAP": {"color": "#E69F00", "marker": "s"},
    "Sparse, default": {"color": "#56B4E9", "marker": "o"},
    "Sparse, regions": {"color": "#0072B2", "marker": "D"},
    "Deep, default": {"color": "#CC79A7", "marker": "^"},
}
REGRESSIONS = list(STYLES)[:3]
FIGURE = Path(__file__).parents[1] / "docs" / "figures" / "pose.png"


def filmed(action: str, part: str) -> Tables:
    """Each camera's descriptors, and the other 30 joints' positions relative to the root."""
    mocap = dict(np.load(data_folder() / "cmu_mocap.npz"))
    chosen = np.isin(mocap["trial_names"], TRIALS[action][part].split())
    frames = np.flatnonzero(chosen[mocap["trial"]])[:: FRAME_STEP[action]]
    poses, skeleton = mocap["positions"][frames], (mocap["parents"], mocap["joint_names"])
    rng = np.random.default_rng(frames[0])
    views = {
        name: np.array([descriptor(picture(pose, *skeleton, camera), rng) for pose in poses])
        for name, camera in CAMERAS.items()
    }
    return {**views, "pose": (poses[:, 1:] - poses[:, :1]).reshape(len(poses), -1).astype(float)}


class Regression(BaseEstimator):
    """A regression of the pose on both cameras, with inputs scaled by feature or all alike."""

    def __init__(self, regressor, by_feature: bool = False) -> None:
        self.regressor, self.by_feature = regressor, by_feature

    def fit(self, views: Tables) -> "Regression":
        inputs = np.hstack([views[name] for name in CAMERAS])
        self.center, variances = inputs.mean(0), inputs.var(0)
        self.scale = np.sqrt(len(variances) * variances if self.by_feature else variances.sum())
        self.mean_pose = views["pose"].mean(0)
        self.regressor.fit(self._inputs(views), views["pose"] - self.mean_pose)
        return self

    def predict(self, views: Tables, view: str) -> np.ndarray:
        return self.regressor.predict(self._inputs(views)) + self.mean_pose

    def _inputs(self, views: Tables) -> np.ndarray:
        return (np.hstack([views[name] for name in CAMERAS]) - self.center) / self.scale


def candidates() -> dict[str, list]:
    """Each method's settings to choose among. A GP's predictive mean is kernel ridge regression."""
    quiet = {"progress": False, "random_state": 0}
    grid = list(product(NOISES.tolist(), (False, True)))
    return {
        "Linear regression": [Regression(Ridge(noise), by) for noise, by in grid],
        "GP, linear": [Regression(KernelRidge(noise), by) for noise, by in grid],
        "GP, RBF": [
            Regression(KernelRidge(noise, kernel="rbf", gamma=gamma), by)
            for gamma in (0.01, 0.03, 0.1, 0.2, 0.3, 0.5, 1.0)
            for noise, by in grid
        ],
        "Sparse, MAP": [SparsePCCA(method="map", alpha=alpha, **quiet) for alpha in (1e-3, 1.0)],
        "Sparse, default": [SparsePCCA(**quiet)],
        "Sparse, regions": [
            SparsePCCA(n_regions=count, scale=by, noise=by, **quiet)
            for count, by in product((8, 16, 32, 64), ("feature", "view"))
        ],
    }


def error(fit, views: Tables, rate: float, n_draws: int) -> float:
    """The hidden cells' mean squared error over the pose's mean variance, averaged over draws."""
    truth, errors = views["pose"], []
    if rate == 1 or isinstance(fit, Regression):
        return smse(truth, fit.predict({name: views[name] for name in CAMERAS}, "pose"))
    for draw in range(n_draws):
        hidden = np.random.default_rng(draw).random(truth.shape) < rate
        predicted = fit.predict({**views, "pose": np.where(hidden, np.nan, truth)}, "pose")
        errors.append(smse(truth, np.where(hidden, predicted, truth)) / hidden.mean())
    return float(np.mean(errors))


def measure(action: str, part: str, n_draws: int) -> Curves:
    train, validation, scored = (filmed(action, name) for name in ("train", "validation", part))
    print(f"\n{action}:", *(len(x["pose"]) for x in (train, validation, scored)), "frames")

    def validation_error(fit) -> float:
        return error(fit, validation, 1, 1) + error(fit, validation, 0.9, 2)

    fits = {}
    for method, choices in candidates().items():
        fits[method] = [min((choice.fit(train) for choice in choices), key=validation_error)]
        print(f"- {method}:", *BaseEstimator.__repr__(fits[method][0]).split())
    fits["Deep, default"] = [DeepPCCA(progress=False, random_state=s).fit(train) for s in SEEDS]
    return {
        method: np.array([[error(fit, scored, rate, n_draws) for rate in RATES] for fit in seeds])
        for method, seeds in fits.items()
    }


def tabulate(action: str, curves: Curves) -> None:
    """SMSE in per cent, and the error with a tenth seen against two errors with none seen."""
    best = min(curves[method][0, 0] for method in REGRESSIONS)
    rates = [f"{rate:g}" for rate in RATES]
    print_table_head(action.capitalize(), *rates, "0.9 / own 1", "0.9 / best regression")
    for method, errors in curves.items():
        unseen, tenth = errors.mean(0)[:2]
        print_row(method, *errors.T, f"{tenth / unseen:.2f}", f"{tenth / best:.2f}")


def draw(results: dict[str, Curves]) -> Figure:
    figure = Figure((9, 4), layout="constrained")
    for ax, (action, curves) in zip(figure.subplots(1, 2), results.items(), strict=True):
        for method, errors in curves.items():
            mean, style = errors.mean(0), STYLES[method]
            ax.plot(RATES, mean, label=method, markersize=4, **style)
            if len(errors) > 1:
                low, high = mean + np.outer([-1, 1], errors.std(0, ddof=1))
                ax.fill_between(RATES, low, high, color=style["color"], alpha=0.2, linewidth=0)
        ax.set(xlabel="Missing rate of the pose", ylabel="SMSE of the hidden cells", xticks=RATES)
        ax.set_title(action.capitalize(), loc="left")
        ax.set_ylim(bottom=0)
        ax.invert_xaxis()
        ax.spines[["top", "right"]].set_visible(False)
    figure.legend(*ax.get_legend_handles_labels(), loc="outside right center", frameon=False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--score", choices=("test", "validation"), default="test")
    parser.add_argument("--draws", type=int, default=20)
    parser.add_argument("--figure", type=Path, default=FIGURE)
    options = parser.parse_args()
    results = {}
    for action in TRIALS:
        results[action] = measure(action, options.score, options.draws)
        tabulate(action, results[action])
    draw(results).savefig(options.figure, dpi=100)


if __name__ == "__main__":
    main()
