"""Containers that have labels are read by them, or refused."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_array_equal
from scipy import sparse

from vpcca import Views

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


def test_a_lazily_read_sparse_anndata_stays_sparse(tmp_path):
    pytest.importorskip("dask")
    adata = anndata.AnnData(B[::-1])
    adata.X, adata.obs["batch"] = sparse.csr_matrix(adata.X), list("AB") * 20
    adata.write_h5ad(tmp_path / "b.h5ad")
    views = Views({"a": A, "b": anndata.experimental.read_lazy(tmp_path / "b.h5ad")})
    assert_array_equal(views["b"].toarray(), B)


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
