"""Files as people save them give the clean table, or a message with the option that mends it."""

import gzip
import re
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vpcca.cli.arguments import make_parser
from vpcca.cli.inputs import read_views
from vpcca.cli.numbers import CellParser

CLEAN = pd.DataFrame(
    {"CD3": [0.5, -1.25, np.nan], "Größe": [1234.5, 2.0, 3.0]}, ["NA", "s 2", "007"]
)
CSV = "sample,CD3,Größe\nNA,0.5,1234.5\ns 2,-1.25,2\n007,,3\n"
SEMICOLONS = "sample;CD3;Größe\r\nNA;0,5;1.234,5\r\ns 2;-1,25;2\r\n007;;3\r\n"
R_ROWS = '"NA" 0.5 1234.5\n"s 2" -1.25 2\n"007" NA 3\n'


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(command, categorical=(), **files):
    for name, content in files.items():
        Path(f"{name}.csv").write_bytes(content.encode() if isinstance(content, str) else content)
    arguments = make_parser().parse_args(["fit", *shlex.split(command), "--out", "out"])
    return read_views(arguments, categorical)


def assert_clean(table):
    pd.testing.assert_frame_equal(table, CLEAN, check_names=False)


SAVED_AS = {
    "plain": CSV,
    "Excel UTF-8": CSV.replace("\n", "\r\n").encode("utf-8-sig"),
    "Excel Unicode text": CSV.replace(",", "\t").encode("utf-16"),
    "Excel in German": SEMICOLONS.encode("cp1252"),
    "Excel in French": SEMICOLONS.replace("1.234", "1\u202f234"),
    "Excel with thousands": CSV.replace("1234.5", '"1,234.50"'),
    "Excel's error": CSV.replace(",,", ",#DIV/0!,"),
    "old Mac": CSV.replace("\n", "\r"),
    "sep line": "sep=;\r\n" + SEMICOLONS,
    "title and margins": "Run 4;;;;\n;;;;\n" + "".join(f";{x};\n" for x in SEMICOLONS.splitlines()),
    "title with a comma": "Plasma, second run\n\n" + CSV,
    "comments": "# made by a script\n" + CSV + "# end\n",
    "typed": CSV.replace(",", " , ").replace("\n", "\n\n"),
    "trailing commas": CSV.replace("\n", ",\n").replace(",\n", "\n", 1),
    "labels last": "CD3,Größe,sample\n0.5,1234.5,NA\n-1.25,2,s 2\n,3,007\n",
    "write.csv": '"","CD3","Größe"\n"NA",0.5,1234.5\n"s 2",-1.25,2\n"007",NA,3\n',
    "write.csv2": '"";"CD3";"Größe"\n"NA";0,5;1234,5\n"s 2";-1,25;2\n"007";NA;3\n',
    "write.csv of a tibble": '"","id","CD3","Größe"\n"1","NA",0.5,1234.5\n"2","s 2",-1.25,2\n'
    '"3","007",NA,3\n',
    "write.table": '"CD3" "Größe"\n' + R_ROWS,
    "write.table with tabs": "CD3\tGröße\nNA\t0.5\t1234.5\ns 2\t-1.25\t2\n007\tNA\t3\n",
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_text_files_give_the_clean_table(form):
    assert_clean(read("a.csv", a=SAVED_AS[form])["a"])


def test_other_formats_give_the_clean_table():
    pytest.importorskip("openpyxl"), pytest.importorskip("pyarrow")
    anndata = pytest.importorskip("anndata")
    Path("a.CSV.gz").write_bytes(gzip.compress(CSV.encode()))
    with pd.ExcelWriter("b.xlsx") as book:
        pd.DataFrame({"Read me": ["Plasma"]}).to_excel(book, sheet_name="Notes", index=False)
        CLEAN.to_excel(book, startrow=2, startcol=1)
    CLEAN.to_parquet("c.parquet")
    CLEAN.reset_index(names="sample").to_parquet("d.parquet")
    anndata.AnnData(CLEAN).write_h5ad("e.h5ad")
    np.save("f.npy", CLEAN.to_numpy())
    views = read("a.CSV.gz b.xlsx c.parquet d.parquet e.h5ad f.npy")
    for name in "abcde":
        assert_clean(views[name])
    np.testing.assert_array_equal(views["f"], CLEAN)


@pytest.mark.parametrize("label", ["s1", "5\u00b5M", "a\u2212b", "\u00b1\u2264\u2192", "\u03b1"])
def test_utf_8_with_few_symbols_is_not_taken_for_another_encoding(label):
    table = read("a.csv", a=f"sample,CD3,CD4\n{label},0.5,1234.5\ns2,\u22121.25,2.75\n")["a"]
    assert table["CD3"].to_dict() == {label: 0.5, "s2": -1.25}


OTHER = "sample,x\ns1,0.5\ns2,0.25\n"


@pytest.mark.parametrize(
    ("text", "option", "rows", "values"),
    [
        ("id;n\ns1;1.234\ns2;17\n", "--decimal a:,", ["s1", "s2"], [[1234], [17]]),
        ("id;n\ns1;1,234\ns2;17\n", "--decimal a:,", ["s1", "s2"], [[1.234], [17]]),
        ("id,n\ns1,n.d.\ns2,17\n", "--missing a:n.d.", ["s1", "s2"], [[np.nan], [17]]),
        ("id,n,note\ns1,1,ok\ns2,2,ok\n", "--drop a:note", ["s1", "s2"], [[1], [2]]),
        ("id,n\ns1,1\ns2,2\nTotal,3\n", "--drop a:Total", ["s1", "s2"], [[1], [2]]),
        ("Proband,n\n11,1\n12,2\n", "--labels a:Proband", ["11", "12"], [[1], [2]]),
        ("u,v\n11,1\n12,2\n", "--labels a:none", [0, 1], [[11, 1], [12, 2]]),
        ("0.5,1\n1.5,2\n", "--header a:none", [0, 1], [[0.5, 1], [1.5, 2]]),
        ("s1,5,1\ns2,7,2\n", "--header a:none", ["s1", "s2"], [[5, 1], [7, 2]]),
        ("nm,400,410\ns1,1,2\n", "--header a:1", ["s1"], [[1, 2]]),
        ("Gene ID,s1,s2\ng,1,2\nh,3,4\n", "--features-in-rows a", ["s1", "s2"], [[1, 3], [2, 4]]),
        ("protein,u\np1,1\np2,2\n", "--samples-in-rows a", ["p1", "p2"], [[1], [2]]),
    ],
)
def test_an_ambiguous_file_is_refused_with_the_option_that_mends_it(text, option, rows, values):
    with pytest.raises(ValueError, match=r"a\.csv") as refusal:
        read("a.csv", a=text)
    assert option in str(refusal.value).replace("'", "")
    table = read(f"a.csv {option}")["a"]
    assert list(table.index) == rows
    np.testing.assert_array_equal(table, values)


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        (",s1,s2\ng,1,2\nh,3,4\n", OTHER, "--features-in-rows a"),
        (",s1,s2\ng,1,2\n", ",s2,s1\nh,1,2\n", "--features-in-rows a --features-in-rows b"),
        ("sample,y\ns1,1\nS2,2\n", OTHER, "'S2' and b.csv has 's2'"),
        ("id,y\n007,1\n8,2\n", "id,x\n7,1\n8,2\n", "'007' and b.csv has '7'"),
        ("id,y\n1e+05,1\n8,2\n", 'id,x\n"100,000",1\n8,2\n', "'1e+05' and b.csv has '100,000'"),
        (",y\n1,5\n2,6\n", ",x\n1,5\n2,6\n3,7\n", "cannot be paired"),
        (",y\n0,5\n1,6\n", ",x\n1,5\n2,6\n", "cannot be paired"),
        ("y,z\n0.5,1\n0.7,2\n", OTHER, "a.csv has no row labels"),
        ("sample,y,z\ns1,1,2\ns2,3,4\ns3,5", OTHER, "line 4 has 2 cells"),
        ("sample,y\ns1,1\ns2,2\ns3,3,5\ns4,4\n", OTHER, "line 4 has 3 cells"),
        ("sample;y\ns1;0,5\ns2;1.25\n", OTHER, "holds '1.25'"),
        ("sample,y\ns1,1_1\ns2,2\n", OTHER, "holds '1_1'"),
        ("sample,y,y\ns1,1,2\n", OTHER, "repeated column names: 'y'"),
        ("sample,y\ns1,1\ns1,2\n", OTHER, "repeated row labels: 's1'"),
        ("sample,y\n", OTHER, "no rows of data"),
        ("\n", OTHER, "a.csv: it is empty"),
        (b"PK\x03\x04\x00\x00\x81", OTHER, "not text"),
    ],
)
def test_files_that_would_be_misread_are_refused(first, second, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        read("a.csv b.csv", a=first, b=second)


def test_covariates_and_categorical_views_keep_their_text():
    files = {"a": "id,site\ns1,gut\ns2,NA\n", "c": "id,batch,age,x\ns2,B,40,\ns1,A,30.5,\n"}
    views = read("a.csv --covariates c.csv --drop c:x", ["a"], **files)
    assert views["a"]["site"].isna().tolist() == [False, True]
    assert views.covariates.to_numpy().tolist() == [["A", 30.5], ["B", 40]]


def test_a_misspelt_column_to_drop_is_an_error():
    with pytest.raises(ValueError, match="--drop cd3: no row or column"):
        read("a.csv --drop cd3", a=CSV)


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.floats(-1e12, 1e12), st.sampled_from(["", ",.3f", ".4E"]), st.booleans())
def test_numbers_survive_either_locale(value, style, european):
    text = format(value, style)
    written = text.translate(str.maketrans(".,", ",.")) if european else text
    parser = CellParser("," if european else ".")
    assert parser.row([written])[0] == parser.cell(written) == float(text.replace(",", ""))


def test_numeric_ids_beside_row_numbers_are_asked_about_and_then_pair_the_files():
    files = {
        "a": '"","eid","x"\n"1",1e+05,0.5\n"2",17,1.5\n"3",23,2.5\n',
        "b": '"","eid","y"\n"1",23,2.5\n"2",1e+05,0.5\n"3",17,1.5\n',
    }
    with pytest.raises(ValueError, match=r"'eid' or by their row numbers.*--labels a:eid"):
        read("a.csv b.csv", **files)
    views = read("a.csv b.csv --labels eid")
    np.testing.assert_array_equal(views["a"], views["b"])
    assert list(read("a.csv --labels a:")["a"]) == ["eid", "x"]


@pytest.mark.parametrize("numbers", [("", "", ""), (",", "2,", "1,")])
def test_a_column_of_ids_that_two_files_share_is_not_fitted(numbers):
    a, b = "{}x,eid\n{}0.5,17\n{}1.5,23\n", "{}y,eid\n{}1.5,23\n{}0.5,17\n"
    with pytest.raises(ValueError, match="--labels a:eid"):
        read("a.csv b.csv", a=a.format(*numbers), b=b.format(*numbers))
    np.testing.assert_array_equal(*dict(read("a.csv b.csv --labels eid")).values())


FEATURE_COUNTS = (
    '# Program:featureCounts v2.0.1; Command:"featureCounts" "-a" "genes.gtf" "u.bam" "v.bam"\n'
    "Geneid\tChr\tStart\tEnd\tStrand\tLength\tu.bam\tv.bam\n"
    "g\tchr1;chr1;chr1\t11869;12010;12179\t12227;12057;12227\t+;+;+\t1735\t0\t4\n"
    "h\tchr1\t17369\t17436\t-\t68\t12\t7\n"
)


def test_columns_that_describe_features_are_not_samples():
    with pytest.raises(ValueError, match="--features-in-rows a"):
        read("a.csv", a=FEATURE_COUNTS)
    with pytest.warns(UserWarning, match="left out 'Chr', 'Start', 'End', 'Strand', 'Length'"):
        table = read("a.csv --features-in-rows a")["a"]
    assert table.T.to_dict("list") == {"u.bam": [0, 12], "v.bam": [4, 7]}


@pytest.mark.parametrize(
    "footer", [{"Gesamt": "sum"}, {"All reads": "sum"}, {"Mean": "mean", "SD": "std"}]
)
@pytest.mark.parametrize("layout", ["samples", "features"])
def test_totals_are_refused_by_name(footer, layout):
    table = pd.DataFrame(np.random.default_rng(0).gamma(2, size=(9, 3)), list("abcdefghi"))
    table = pd.concat([table, table.agg(list(footer.values())).set_axis(list(footer))]).round(2)
    command = f"a.csv --{layout}-in-rows a"
    with pytest.raises(ValueError, match="sum up") as refusal:
        read(command, a=(table if layout == "samples" else table.T).to_csv())
    options = re.search("Give (.*), or", str(refusal.value))[1]
    assert list(read(f"{command} {options}").index) == list("abcdefghi")


@pytest.mark.parametrize(
    ("rows", "columns"),
    [
        ("ENSG00000000003.15 ENSG00000000005.6", "u,v"),
        ("1007_s_at 1053_at", "u,v"),
        ("A1BG Rpl13 ZNF3 GAPDH NOC2L", "u,v"),
        ("g h", "Sample_1,Sample_2"),
        ("g h", "TCGA.A1.A0SB,TCGA.A1.A0SD"),
    ],
)
def test_features_in_the_rows_of_a_lone_file_are_known_by_their_names(rows, columns):
    text = f",{columns}\n" + "".join(f"{row},0.5,1\n" for row in rows.split())
    with pytest.raises(ValueError, match=r"named like.*--features-in-rows a"):
        read("a.csv", a=text)
    table = read("a.csv --features-in-rows a")["a"]
    assert list(table.index) == columns.split(",")
    assert read("b.csv", b=table.to_csv())["b"].shape == table.shape


def test_either_spelling_of_an_accent_matches():
    a, b = "id,x,\u00e9\nZo\u00eb,1,ok\nAl,2,ok\n", "id,y,e\u0301\nAl,2,ok\nZoe\u0308,1,ok\n"
    views = read("a.csv b.csv --drop \u00e9", a=a, b=b)
    np.testing.assert_array_equal(views["a"], views["b"])
