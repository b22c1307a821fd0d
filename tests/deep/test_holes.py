import numpy as np
import pytest
import torch
from sklearn.linear_model import RidgeCV

import vpcca
from vpcca.guides.deep import holes


def table(n_rows, width, rank, noise):
    """Rows, and their principal axes and variances."""
    torch.manual_seed(0)
    loadings = torch.randn(rank, width) * 0.8 ** torch.arange(rank)[:, None] / 2
    x = torch.randn(n_rows, rank) @ loadings + noise * torch.randn(n_rows, width)
    _, singular, axes = torch.linalg.svd(x, full_matrices=False)
    return x, axes.T, singular**2 / n_rows


@pytest.mark.parametrize("share", [0.05, 0.95])
def test_filling_is_the_conditional_mean_with_few_holes_or_few_seen_cells(share):
    x, axes, variances = table(100, 60, 30, 0.01)
    mask, noise = torch.rand_like(x) < share, 0.01
    covariance = x.T @ x / len(x) + noise * torch.eye(60)
    filled = holes.fill(x, mask, axes, variances / (variances + noise))
    for row, seen, found in zip(x, mask, filled, strict=True):
        weights = torch.linalg.solve(covariance[seen][:, seen], row[seen])
        torch.testing.assert_close(found, covariance[:, seen] @ weights, atol=0.02, rtol=0)


@pytest.mark.parametrize("noise", [0.01, 0.15, 0.3, 1.0])
def test_the_noise_level_is_the_best_ridge_of_each_column_on_the_others(noise):
    x, axes, variances = table(40, 12, 3, noise)
    levels = 0.2 / 2.0 ** np.arange(holes.NOISE_HALVINGS + 1)
    search = RidgeCV(levels * len(x), fit_intercept=False, store_cv_results=True)
    cells = x.double().numpy()
    errors = sum(
        search.fit(np.delete(cells, j, 1), cells[:, j]).cv_results_.sum(0) for j in range(12)
    )
    assert holes.noise_level(x, axes, variances, len(x), 0.2) == levels[errors.argmin()]


def test_a_fit_fills_a_nearly_noiseless_table_nearly_exactly():
    x = table(400, 40, 20, 0.001)[0].numpy()
    fit = vpcca.DeepPCCA(2, 1, recipe={"guide": "per_view"}, progress=False, random_state=0)
    _, guide = fit.build({"a": x[:300]})
    encoder, batch = guide.encoders["a"], guide.model.reader({"a": x[300:]})
    whole = encoder.standardised(batch.views["a"], batch.covariates)
    mask = torch.rand_like(whole.values) > 0.1
    filled = encoder.filled(whole._replace(mask=mask))
    assert (filled - whole.values)[~mask].square().mean() < 0.003
