import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import vpcca
from vpcca.cli import main
from vpcca.cli.outputs import write_table

FIT = "fit rna.csv protein.tsv --out results"


@pytest.fixture(autouse=True)
def views(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    cells = rng.normal(size=(80, 2)) @ rng.normal(size=(2, 10)) + rng.normal(size=(80, 10)) / 5
    table = pd.DataFrame(cells, [f"s{i}" for i in range(80)], [f"c{j}" for j in range(10)])
    views = {"rna": table.iloc[:, :6], "protein": table.iloc[:9:-1, 6:]}
    views["rna"].to_csv("rna.csv")
    views["protein"].to_csv("protein.tsv", sep="\t")
    return views


@pytest.fixture
def without_report(monkeypatch):
    """Drawing the report takes longer than all else, and two tests cover it."""
    monkeypatch.setattr(vpcca, "report", lambda fit, views, path: path, raising=False)


def run(command):
    return main(command.split())


def result(name, n_labels=1):
    return pd.read_csv(f"results/{name}.csv", index_col=list(range(n_labels)))


def test_fit_and_predict_give_what_the_library_gives(views, capsys):
    assert run(FIT) == 0
    assert "rna: 80 samples, 6 features" in capsys.readouterr().err
    assert "SparsePCCA report" in Path("results/report.html").read_text(encoding="utf-8")
    fit = vpcca.SparsePCCA(random_state=0, progress=False).fit(views)
    np.testing.assert_allclose(result("factors"), fit.transform(views), atol=1e-5)
    np.testing.assert_allclose(result("variance_explained"), fit.variance_explained_, atol=1e-5)
    loadings = result("loadings", 2).loc["protein"]
    pd.testing.assert_frame_equal(
        loadings, fit.loadings_["protein"], check_names=False, atol=1e-5, check_dtype=False
    )

    assert run("predict results/fit.vpcca rna.csv --view protein --level 0.8") == 0
    rna = {"rna": views["rna"]}
    expected = fit.predict(rna, "protein"), *fit.predict_interval(rna, "protein", 0.8)
    for part, table in zip(("predicted", "lower", "upper"), expected, strict=True):
        pd.testing.assert_frame_equal(
            result(f"protein_{part}"), table, check_names=False, atol=1e-4
        )

    views["rna"][:3].assign(extra=1).to_csv("new.csv")
    transform = "transform results/fit.vpcca rna=new.csv --out results --overwrite"
    assert run(transform) == 1
    assert "--drop rna:extra" in capsys.readouterr().err
    assert run(f"{transform} --drop rna:extra") == 0
    np.testing.assert_allclose(result("factors"), fit.transform(rna)[:3], atol=1e-5)


def test_the_deep_model_with_covariates_and_labels(views, capsys):
    pd.Series(["x", "y"] * 40, views["rna"].index, name="batch").to_csv("batch.csv")
    views["rna"].c0.map(lambda x: "=high" if x > 0 else "low").to_csv("grade.csv")
    options = "--model deep --factors 3 --epochs 1 --likelihood grade:categorical --quiet"
    assert run(f"fit rna.csv grade.csv --out results --covariates batch.csv {options}") == 0
    assert "Wrote" not in capsys.readouterr().err
    assert result("factors").shape == (80, 3)
    assert len(result("correlations")["correlation"]) == 3
    assert run("predict results/fit.vpcca rna.csv --view grade") == 1
    assert "--covariates" in capsys.readouterr().err
    assert run("predict results/fit.vpcca rna.csv --view grade --covariates batch.csv") == 0
    assert set(result("grade_predicted").c0) <= {"'=high", "low"}


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_an_h5mu_file_holds_several_views(views, without_report):
    anndata, mudata = pytest.importorskip("anndata"), pytest.importorskip("mudata")
    mudata.MuData({name: anndata.AnnData(view) for name, view in views.items()}).write("all.h5mu")
    assert run("fit all.h5mu --drop rna:c0 --out results") == 0
    assert list(result("loadings", 2).loc["rna"].index) == ["c1", "c2", "c3", "c4", "c5"]
    assert list(result("variance_explained")) == ["rna", "protein"]


def test_arrays_and_sparse_matrices_are_fitted_as_they_lie(views, without_report):
    cells = views["rna"].to_numpy().clip(0)
    np.save("mapped.npy", cells[:, :3])
    sparse.save_npz("thin.npz", sparse.csr_array(cells[:, 3:].T))
    assert run("fit mapped.npy thin.npz --features-in-rows thin --out results") == 0
    expected = vpcca.SparsePCCA(random_state=0).fit_transform(np.hsplit(cells, 2))
    np.testing.assert_allclose(result("factors"), expected, atol=1e-3)


def test_a_table_of_numbers_reads_back_as_it_was():
    labels = pd.MultiIndex.from_tuples([('a,"b"', "nan"), ("two\nlines", "é")], names=["u", "v"])
    table = pd.DataFrame({"x, y": [1e9 + 0.125, np.nan], "z": [-1e-300, 2.0]}, labels)
    write_table(table, Path("table.csv"))
    found = pd.read_csv("table.csv", index_col=[0, 1], keep_default_na=False, na_values=[""])
    pd.testing.assert_frame_equal(found, table, rtol=1e-13, atol=0)


def test_nothing_is_overwritten_unasked(capsys, without_report):
    Path("results").mkdir()
    for name in ("correlations.csv", "notes.txt"):
        Path("results", name).write_text("mine")
    assert run(FIT) == 1
    assert "--overwrite" in capsys.readouterr().err
    assert [path.read_text() for path in Path("results").iterdir()] == ["mine", "mine"]
    assert run(f"{FIT} --overwrite") == 0
    assert not Path("results/correlations.csv").exists()
    assert Path("results/notes.txt").read_text() == "mine"
    assert run("fit results/factors.csv rna.csv --out results --overwrite") == 1
    assert "would replace the input" in capsys.readouterr().err


def test_the_command_always_says_what_it_took_for_samples(capsys, without_report):
    assert run(FIT) == 0
    assert (
        "protein: 70 samples, 4 features. Samples: 's79', 's78' ... 's10'"
        in capsys.readouterr().err
    )
    assert run("transform results/fit.vpcca rna.csv --out new --quiet") == 0
    assert capsys.readouterr().err == "Took 80 samples in all: 's0', 's1' ... 's79'\n"


def test_names_do_not_become_formulas(views, without_report):
    names = {"s0": "=1+1", "s1": "-3", "c0": "@SUM(A1)", "c1": "+x"}
    views["rna"].rename(index=names, columns=names).rename_axis("=id").to_csv("rna.csv")
    assert run("fit rna.csv --out results") == 0
    assert list(result("factors").index[:2]) == ["'=1+1", "-3"]
    assert result("factors").index.name == "'=id"
    assert list(result("loadings", 2).loc["rna"].index[:2]) == ["'@SUM(A1)", "'+x"]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("fit absent.csv --out new", "absent.csv: No such file"),
        ("fit rna.csv rna.csv --out new", "Two views are named 'rna'"),
        ("fit rna.csv --out rna.csv", "is not a folder"),
        ("fit rna.csv --out new --likelihood rna:gauss", "Unknown likelihood"),
        ("fit rna.csv --out new --likelihood RNA:poisson", "no view 'RNA'"),
        ("fit rna.csv --out new --likelihood rna:poisson", "column 'c0'"),
        ("predict rna.csv rna.csv --view protein", "not a vpcca fit"),
        *((f"fit bad.{kind} --out new", f"bad.{kind}") for kind in ("npy", "h5ad", "xlsx", "gz")),
    ],
)
def test_an_error_is_one_line_and_leaves_no_results(command, message, capsys):
    for kind in ("npy", "h5ad", "xlsx", "gz"):
        Path(f"bad.{kind}").write_text("not what it says")
    assert run(f"{command} --quiet") == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("vpcca: error: ")
    assert message in line
    assert not list(Path().glob("new/*"))


def test_help_imports_no_numerical_library():
    command = [sys.executable, "-X", "importtime", "-m", "vpcca", "fit", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--features-in-rows" in done.stdout
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "vpcca.cli" in imported
    assert not imported & {"numpy", "pandas", "torch"}
