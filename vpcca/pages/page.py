"""`report`: one self-contained page of a fit's main plots and its diagnostics."""

from __future__ import annotations

from os import PathLike
from pathlib import Path
from typing import Any

from sklearn.utils.validation import check_is_fitted

import vpcca
from vpcca.data import Views
from vpcca.diagnostics import Diagnosis, diagnose
from vpcca.diagnostics.probes import enough_rows
from vpcca.pages.markup import Html, stylesheet, table, tag
from vpcca.pages.summary import fit_html


def report(
    fit: Any, views: Any, path: str | PathLike[str], covariates: Any = None, labels: Any = None
) -> Path:
    """Write the fit, its diagnosis and its main plots as one HTML file, and return its path.

    The page needs no other file and has no script. ``labels`` colours the plot of the latents.
    """
    from vpcca.pages.sections import sections
    from vpcca.saving.files import replacing

    check_is_fitted(fit)
    path, views = Path(path).expanduser(), Views(views, covariates)
    if path.suffix.lower() not in (".html", ".htm"):
        raise ValueError(
            f"A report is a web page, so its name ends in .html, unlike {path.name!r}."
        )
    title = f"{type(fit).__name__} report"
    with replacing(path) as partial:
        diagnosis = diagnose(fit, views)
        body = [tag("h1", title), Html(fit_html(fit)), *_checks(diagnosis)]
        body += sections(fit, views, diagnosis, labels)
        body.append(tag("footer", _footer(fit, len(views))))
        head = tag(
            "head",
            tag("meta", charset="utf-8"),
            tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
            tag("title", title),
            stylesheet("page.css"),
        )
        page = tag("html", head, tag("body", *body), lang="en")
        partial.write_text(f"<!doctype html>\n{page}\n", encoding="utf-8")
    return path


def _checks(diagnosis: Diagnosis) -> list[Html]:
    rows = [
        (name, tag("span", status, class_=status), message)
        for name, (status, message) in diagnosis.checks.items()
    ]
    return [
        tag("h2", "Diagnostics"),
        tag("p", "If these rows were fitted, coverage and correlations look better than they are."),
        tag("div", table(["check", "status", "finding"], rows), class_="checks"),
    ]


def _footer(fit: Any, n_rows: int) -> str:
    sampled = " Most plots and checks use a sample of them." if n_rows > enough_rows(fit) else ""
    return f"Made by vpcca {vpcca.__version__} from {n_rows:,} rows.{sampled}"
