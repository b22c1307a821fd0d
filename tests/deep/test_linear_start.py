import pytest
import torch
from sklearn.linear_model import RidgeCV

from vpcca.inference.linear_start import RIDGES, _leave_one_out


@pytest.mark.parametrize(("n_rows", "width"), [(4, 3), (30, 200), (50, 49), (300, 20)])
def test_the_leave_one_out_ridge_is_scikit_learns(n_rows, width):
    torch.manual_seed(0)
    inputs = 3 * torch.randn(n_rows, width) + 1
    targets = inputs[:, :3] @ torch.randn(3, 5) + 5 * torch.randn(n_rows, 5)
    search = RidgeCV(RIDGES * n_rows).fit(inputs.double(), targets.double())
    expected = search.alpha_ / n_rows, -5 * search.best_score_
    assert _leave_one_out(inputs, targets) == pytest.approx(expected, rel=1e-4)
