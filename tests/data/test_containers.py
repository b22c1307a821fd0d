"""Containers that have labels are read by them, or refused."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import vpcca
from vpcca import SparsePCCA, Views

anndata, mudata = pytest.importorskip("anndata"), pytest.importorskip("mudata")
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")

RNG = np.random.default_rng(0)
CELLS = RNG.normal(size=(40, 2)) @ RNG.normal(size=(2, 8)) + RNG.normal(size=(40, 8)) / 3
TABLE = pd.DataFrame(CELLS, [f"s{i}" for i in range(40)], list("abcdefgh"))
A, B = TABLE.iloc[:, :4], TABLE.iloc[:, 4:]


class Lazy:
    """Holds a value as Dask does."""

    def __init__(self, value):
        self.value = value

    def compute(self):
        return self.value


def raw(table):
    adata = anndata.AnnData(table)
    adata.raw = adata
    return adata[:, :1].raw


LABELLED = {
    "DataArray": xr.DataArray,
    "coordinate": lambda t: xr.DataArray(t.to_numpy(), {"id": ("row", t.index)}, ["row", "x"]),
    "images": lambda t: xr.DataArray(t.to_numpy().reshape(-1, 2, 2), {"n": t.index}, list("nyx")),
    "Dataset": xr.Dataset.from_dataframe,
    "Arrow": lambda t: pytest.importorskip("pyarrow").Table.from_pandas(t),
    "list of rows": lambda t: [row for _, row in t.iterrows()],
    "lazy": Lazy,
    "raw": raw,
}


@pytest.mark.parametrize("container", LABELLED)
def test_rows_are_aligned_by_label(container):
    views = Views({"a": xr.DataArray(A), "b": LABELLED[container](B[::-1])})
    assert list(views.index) == list(A.index)
    assert_array_equal(views.stored["b"].cells(slice(None)), B)


def test_covariates_and_masks_are_aligned_by_label():
    column = xr.DataArray(B.e[::-1])
    for covariates in (column, column.to_dataset(), {"e": column}):
        assert_array_equal(Views([A], covariates).covariates["e"], B.e)
    assert list(Views([A])[column > 0].index) == list(A.index[B.e > 0])


def test_a_container_without_row_labels_is_an_array_that_keeps_its_column_names():
    views = Views({"a": A, "b": xr.DataArray(B.to_numpy(), {"x": B.columns}, ["row", "x"])})
    pd.testing.assert_frame_equal(views["b"], B, check_names=False)


def test_a_lazy_sparse_matrix_stays_sparse():
    assert Views({"b": Lazy(sparse.csr_array(B))}).stored["b"].is_sparse


def test_a_lazily_read_sparse_anndata_stays_sparse(tmp_path):
    pytest.importorskip("dask")
    adata = anndata.AnnData(B[::-1])
    adata.X, adata.obs["batch"] = sparse.csr_matrix(adata.X), list("AB") * 20
    adata.write_h5ad(tmp_path / "b.h5ad")
    views = Views({"a": A, "b": anndata.experimental.read_lazy(tmp_path / "b.h5ad")}, "batch")
    assert_array_equal(views["b"].toarray(), B)
    assert list(views.covariates["batch"]) == list("BA") * 20


def test_a_mudata_inside_a_mudata_gives_its_modalities():
    inner = mudata.MuData({"a": anndata.AnnData(A), "b": anndata.AnnData(B[::-1])})
    views = Views(mudata.MuData({"inner": inner, "c": anndata.AnnData(TABLE)}))
    assert views.names == ["a", "b", "c"]
    assert_array_equal(views["b"], B)
    with pytest.raises(ValueError, match="two modalities named 'a'"):
        Views(mudata.MuData({"inner": inner, "a": anndata.AnnData(TABLE)}))
    with pytest.raises(TypeError, match="'inner' is a MuData"):
        Views({"inner": inner})


def test_what_cannot_be_read_is_refused_in_the_users_terms():
    groups = {"early": anndata.AnnData(A[:20]), "late": anndata.AnnData(A[20:])}
    with pytest.raises(ValueError, match=r"'early', 'late'.* are groups of rows"):
        Views(mudata.MuData(groups, axis=1))
    with pytest.raises(TypeError, match="AnnCollection, whose labels"):
        Views([anndata.experimental.AnnCollection(groups)])
    with pytest.raises(ValueError, match="AnnData with no X"):
        Views(anndata.AnnData(obs=A))
    with pytest.raises(ValueError, match="set_index"):
        Views([xr.DataArray([1, 2], {"u": ("row", [3, 4]), "v": ("row", [5, 6])}, ["row"])])


KNOWN = pd.DataFrame(
    {"batch": pd.Categorical([7, 3] * 20), "age": np.linspace(20, 80, 40)}, A.index
)


@pytest.fixture
def mdata():
    rna = anndata.AnnData(A[5:], KNOWN[["batch"]][5:])
    mdata = mudata.MuData({"rna": rna, "protein": anndata.AnnData(B[:30], KNOWN[["batch"]][:30])})
    mdata.obs["age"] = KNOWN.age
    return mdata


def make():
    return SparsePCCA(2, random_state=0, progress=False)


def test_one_anndata_is_the_view_whose_columns_match(mdata):
    fit, rna = make().fit(mdata), mdata["rna"]
    assert_array_equal(fit.transform(rna[:, ::-1]), fit.transform({"rna": rna}))
    assert_allclose(fit.transform(mdata[-2:]), fit.transform(mdata)[-2:], atol=1e-5)
    with pytest.warns(UserWarning, match="'rna' lacks the columns 'a'"):
        fit.transform(rna[:, 1:])
    with pytest.raises(ValueError, match="which of the views 'rna', 'protein'"):
        fit.transform(anndata.AnnData(TABLE))


def test_covariates_are_named_in_obs_and_remembered(mdata, tmp_path):
    make().fit(mdata, covariates=["batch", "age"]).save(tmp_path / "fit.vpcca")
    fit, by_table = vpcca.load(tmp_path / "fit.vpcca"), make().fit(mdata, covariates=KNOWN)
    assert fit.schema_.covariate_names == ["batch=7", "age"]
    expected = by_table.transform(mdata, covariates=KNOWN)
    assert_allclose(fit.transform(Views(mdata)[::-1]), expected[::-1], atol=1e-5)
    vpcca.write_back(fit, mdata)
    assert_allclose(mdata.obsm["X_vpcca"], expected, atol=1e-5)
    with pytest.raises(ValueError, match="give them here too"):
        by_table.transform(mdata)
    with pytest.raises(ValueError, match=r"'age' is not a column of the views' obs.*'batch'"):
        fit.transform(mdata["rna"])


def test_modalities_must_agree_on_a_covariate(mdata):
    mdata["rna"].obs.loc["s6", "batch"] = 3
    with pytest.raises(ValueError, match="disagree on 'batch' for the rows 's6'"):
        Views(mdata, "batch")
