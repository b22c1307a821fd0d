"""Pairs of digits: how right and how like digits a fit's draws across views, and new rows, are."""

import numpy as np
import torch
from matplotlib.figure import Figure
from reporting import print_row, print_table_head
from torch import nn

DRAWN_ROWS, DRAWS = 1000, 4


def train_judge(images, labels):
    """A classifier of one view, which shares nothing with the fit. It clips to the real range."""
    torch.manual_seed(0)
    side, low, high = images.shape[1], float(images.min()), float(images.max())
    judge = nn.Sequential(
        nn.Unflatten(1, (1, side)),
        *[nn.Conv2d(1, 16, 5, 2, 2), nn.BatchNorm2d(16), nn.ReLU()],
        *[nn.Conv2d(16, 32, 3, 2, 1), nn.BatchNorm2d(32), nn.ReLU()],
        *[nn.Flatten(), nn.Linear(32 * (side // 4) ** 2, 128), nn.ReLU(), nn.Linear(128, 10)],
    )
    images, labels = torch.as_tensor(images), torch.as_tensor(labels)
    batches = [rows for _ in range(2) for rows in torch.randperm(len(labels)).split(100)]
    optimiser = torch.optim.Adam(judge.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 3e-3, total_steps=len(batches))
    for rows in batches:
        optimiser.zero_grad()
        nn.functional.cross_entropy(judge(images[rows]), labels[rows]).backward()
        optimiser.step()
        schedule.step()
    judge.eval()
    return torch.no_grad()(
        lambda x: judge(torch.as_tensor(x).float().clamp(low, high)).argmax(1).numpy()
    )


def drawn(fit, views, target, noise=True):
    """Images of one view given the other, (draws, rows, height, width)."""
    return fit.sample_predictive(views.drop(target), DRAWS, noise=noise)[target][0].to_numpy()


def right_share(judge, fit, part, target):
    views, labels = part.views[:DRAWN_ROWS], part.labels[:DRAWN_ROWS]
    return np.mean([judge(images) == labels for images in drawn(fit, views, target)])


def generation(fit, train, test):
    """How often draws, with their pixel noise, show the right digit, beside real images."""
    judges = {view: train_judge(train.views[view], train.labels) for view in train.views}
    real, made = (
        {view: judge(views[view]) for view, judge in judges.items()}
        for views in (test.views, fit.sample(len(test.views)))
    )
    shares = {
        f"{view}, given the other": (
            right_share(judge, fit, test, view),
            np.mean(real[view] == test.labels),
        )
        for view, judge in judges.items()
    }
    shares["Both views of a new row agree"] = [np.equal(*x.values()).mean() for x in (made, real)]
    print_table_head("Images", "Drawn", "Real", "Ratio")
    for name, (ours, theirs) in shares.items():
        print_row(name, ours, theirs, ours / theirs)


def save_figure(fit, test, path):
    """The first test row of each digit, draws of the other view, and new rows: before noise."""
    views = test.views[np.unique(test.labels, return_index=True)[1]]
    first, second = views.names
    blank = {first: np.full_like(views[first], np.nan)}
    new = fit.sample_predictive(blank, 2, noise=False)
    panels = {
        f"Given {given} (top), draws of {target}": [
            views[given],
            *drawn(fit, views, target, False)[:3],
        ]
        for given, target in [(second, first), (first, second)]
    }
    panels["New pairs, one above the other"] = [new[v][0, d] for d in range(2) for v in views.names]
    figure = Figure(figsize=(12, 2.0), layout="constrained")
    for axes, (title, rows) in zip(figure.subplots(1, 3), panels.items(), strict=True):
        for place, row in enumerate(rows):
            extent = 0, len(row), -place - 1, -place
            axes.imshow(np.hstack(np.asarray(row)), "gray", vmin=0, vmax=1, extent=extent)
        axes.set(title=title, xticks=[], yticks=[], ylim=(-len(rows), 0))
    figure.savefig(path, dpi=100)
