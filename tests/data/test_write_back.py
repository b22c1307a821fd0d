import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import vpcca

anndata, mudata = pytest.importorskip("anndata"), pytest.importorskip("mudata")
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


@pytest.fixture
def cells():
    rng = np.random.default_rng(0)
    values = rng.normal(size=(40, 2)) @ rng.normal(size=(2, 9)) + rng.normal(size=(40, 9)) / 3
    table = pd.DataFrame(values, [f"cell{i}" for i in range(40)], list("abcdefghi"))
    rna = anndata.AnnData(table.iloc[5:, :6].assign(silent=0.0))
    rna.X = sparse.csr_matrix(rna.X)
    return mudata.MuData({"rna": rna, "protein": anndata.AnnData(table.iloc[::-1, 6:])})


@pytest.mark.parametrize("model", ["sparse", "deep"])
def test_results_land_where_scanpy_looks_and_survive_a_file(cells, model, tmp_path):
    estimator = vpcca.SparsePCCA(3) if model == "sparse" else vpcca.DeepPCCA(2, 1, max_epochs=1)
    fit = estimator.set_params(progress=False).set_output(transform="pandas").fit(cells)
    vpcca.write_back(fit, cells)
    cells.write(tmp_path / "cells.h5mu")
    saved = mudata.read_h5mu(tmp_path / "cells.h5mu")
    np.testing.assert_array_equal(saved.obsm["X_vpcca"], fit.transform(cells).loc[saved.obs_names])
    assert list(saved.uns["vpcca"]["factors"]) == list(fit.get_feature_names_out())
    if model == "sparse":
        np.testing.assert_array_equal(saved["rna"].varm["vpcca_loadings"], fit.loadings_["rna"])
    with pytest.raises(ValueError, match="already has 'X_vpcca'"):
        vpcca.write_back(fit, cells)


def test_one_anndata_is_matched_by_its_labels(cells):
    fit = vpcca.SparsePCCA(3, progress=False).set_output(transform="pandas").fit(cells)
    rna = cells["rna"][::-1, ::-1].copy()
    vpcca.write_back(fit, rna)
    vpcca.write_back(fit, rna, cells, key="joint")
    np.testing.assert_allclose(rna.obsm["X_vpcca"], fit.transform({"rna": rna}))
    np.testing.assert_allclose(rna.obsm["X_joint"], fit.transform(cells).loc[rna.obs_names])
    np.testing.assert_array_equal(rna.varm["vpcca_loadings"], fit.loadings_["rna"][::-1])


@pytest.mark.filterwarnings("ignore:Variable names are not unique")
def test_repeated_gene_names_are_told_apart_and_left_as_they_are(cells):
    rna = cells["rna"].copy()
    rna.var_names = list("abcdeag")
    fit = vpcca.SparsePCCA(3, progress=False).fit({"rna": rna})
    vpcca.write_back(fit, rna)
    assert list(rna.var_names) == list("abcdeag")
    assert list(fit.loadings_["rna"].index[[0, 5]]) == ["a", "a-1"]
    np.testing.assert_array_equal(rna.varm["vpcca_loadings"], fit.loadings_["rna"])
