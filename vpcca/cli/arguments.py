"""The command's options and help. Nothing here imports a numerical library."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any, NoReturn

from vpcca import __version__

FILES = (
    "one view each, named by the file's stem: CSV, TSV or text (also gzipped), .xlsx, .parquet, "
    ".npy, a sparse .npz, .h5ad, or an .h5mu of several views. NAME=FILE gives another name"
)
EXAMPLES = """examples:
  vpcca fit rna.csv protein.csv --out results
  vpcca fit counts.tsv.gz protein.xlsx --features-in-rows counts \\
      --likelihood counts:negative_binomial --covariates batches.csv --out results
  vpcca predict results/fit.vpcca rna=new_rna.csv --view protein
  vpcca transform results/fit.vpcca rna=new_rna.csv --out new"""


class _Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        super().__init__(formatter_class=argparse.RawDescriptionHelpFormatter, **settings)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"vpcca: error: {message}. See '{self.prog} --help'.\n")


def make_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="vpcca",
        description="Find the factors that several tables of the same samples share,\n"
        "and predict one table from the others.",
        epilog=EXAMPLES,
    )
    parser.add_argument("--version", action="version", version=f"vpcca {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, add_options, summary, writes in (
        (
            "fit",
            _add_fit,
            "fit a model to the views",
            "fit.vpcca, factors.csv and report.html, with loadings.csv and\n"
            "variance_explained.csv for the sparse model, or correlations.csv for the deep one",
        ),
        (
            "predict",
            _add_predict,
            "predict one view from others, with intervals",
            "VIEW_predicted.csv, VIEW_lower.csv and VIEW_upper.csv",
        ),
        ("transform", _add_transform, "give the factors of new samples", "factors.csv"),
    ):
        description = f"{summary.capitalize()}.\nWrites {writes}."
        command = commands.add_parser(name, help=summary, description=description, epilog=EXAMPLES)
        add_options(command)
        _add_shared(command)
        _add_reading(command)
    return parser


def _add_fit(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("files", nargs="+", metavar="FILE", help=FILES)
    add("--out", type=Path, required=True, metavar="FOLDER", help="where to write the results")
    add(
        "--model",
        choices=("sparse", "deep"),
        default="sparse",
        help="linear with sparse loadings (the default), or neural networks",
    )
    add(
        "--factors",
        type=_positive,
        metavar="N",
        help="the most factors (sparse), or the number of shared ones (deep); default: automatic",
    )
    add("--epochs", type=_positive, metavar="N", help="the deep model's most passes over the data")
    add(
        "--likelihood",
        action="append",
        default=[],
        metavar="VIEW:NAME",
        help="normal (the default), student_t, bernoulli, poisson, negative_binomial or "
        "categorical; repeat it for each view",
    )
    add(
        "--checkpoint",
        type=Path,
        metavar="FILE",
        help="keep a long fit's progress here; the same command then resumes from it",
    )
    add("--seed", type=int, default=0, metavar="N", help="the random seed (default: 0)")


def _add_transform(command: argparse.ArgumentParser) -> None:
    _add_fit_and_files(command)
    command.add_argument(
        "--out", type=Path, required=True, metavar="FOLDER", help="where to write the factors"
    )


def _add_predict(command: argparse.ArgumentParser) -> None:
    _add_fit_and_files(command)
    add = command.add_argument
    add("--view", required=True, help="the view to predict")
    add("--level", type=float, default=0.9, help="the intervals' probability (default: 0.9)")
    add("--out", type=Path, metavar="FOLDER", help="where to write (default: beside the fit)")


def _add_fit_and_files(command: argparse.ArgumentParser) -> None:
    command.add_argument("fit", type=Path, metavar="FIT", help="the fit.vpcca that 'fit' wrote")
    command.add_argument("files", nargs="+", metavar="FILE", help=FILES)


def _add_shared(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add(
        "--covariates",
        metavar="FILE",
        help="a table of known covariates, such as batch or age, that the factors need not explain",
    )
    add("--overwrite", action="store_true", help="replace results that are already there")
    add("--quiet", action="store_true", help="show only warnings, errors and the samples taken")


def _add_reading(command: argparse.ArgumentParser) -> None:
    group = command.add_argument_group(
        "reading the files",
        "Each may be repeated. A value applies to every file, or to one as VIEW:VALUE.\n"
        "A file that is ambiguous is refused, with the option that it needs.",
    )
    for flag, metavar, text in (
        ("--drop", "NAME", "leave out the column, or the row, of this name"),
        ("--features-in-rows", "VIEW", "this file has features in rows and samples in columns"),
        ("--samples-in-rows", "VIEW", "this file has samples in rows, whatever its names suggest"),
        ("--labels", "COLUMN", "the column of row labels, or 'none' to match rows by position"),
        ("--header", "LINE", "the line of the column names, or 'none'"),
        ("--separator", "MARK", "what separates cells: 'tab', 'space' or the character"),
        ("--decimal", "MARK", "the decimal mark: '.' or ','"),
        ("--missing", "TEXT", "more text that means missing, beside NA, NaN, N/A, null and empty"),
        ("--encoding", "NAME", "the text encoding, if not Unicode or Western European Windows"),
        ("--sheet", "NAME", "the sheet of a workbook that has several"),
    ):
        group.add_argument(flag, action="append", default=[], metavar=metavar, help=text)


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)
