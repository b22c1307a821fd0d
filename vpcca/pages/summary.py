"""The whole model at a glance: its views, likelihoods and priors, and what it found."""

from __future__ import annotations

import re
from dataclasses import is_dataclass
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator
from torch.distributions import Distribution

from vpcca.data import ViewSchema
from vpcca.diagnostics.probes import is_deep
from vpcca.model.likelihoods import Categorical
from vpcca.model.priors import coordinatewise
from vpcca.pages.markup import Html, stylesheet, table, tag

SHOWN_FACTORS, LONGEST = 12, 120


def fit_text(fit: Any) -> str:
    """The lines that go under a fit's plain repr. An estimator that is not fitted has none."""
    if not fit.__sklearn_is_fitted__():
        return ""
    views = [(name, f"{size}, {kind}") for name, size, kind in _views(fit)]
    sections = {"views": views, "priors": _priors(fit)}
    width = min(max(len(name) for rows in sections.values() for name, _ in rows), 30)
    lines = [f"  {_status(fit)}"]
    for title, rows in sections.items():
        lines += [
            f"  {'' if i else title:<8}{name:<{width}}  {text}"
            for i, (name, text) in enumerate(rows)
        ]
    return "\n".join(lines)


def fit_html(fit: Any) -> str:
    """An HTML fragment for a notebook. It takes its colours from the page, light or dark."""
    fitted = fit.__sklearn_is_fitted__()
    parts = [table(["view", "size", "likelihood"], _views(fit))] if fitted else []
    if priors := _priors(fit):
        parts.append(table(["site", "prior"], priors))
    if fitted:
        parts += _findings(fit)
    # Without the last class, MathJax would typeset a name that has dollar signs.
    return tag(
        "div",
        stylesheet("summary.css"),
        tag("div", tag("code", " ".join(BaseEstimator.__repr__(fit).split()))),
        tag("div", _status(fit) if fitted else "not fitted", class_="vpcca-status"),
        tag("div", *(tag("div", part) for part in parts), class_="vpcca-tables"),
        class_="vpcca-fit tex2jax_ignore mathjax_ignore",
    )


def _status(fit: Any) -> str:
    if is_deep(fit):
        parts = [f"{fit.model_.n_shared} shared and {fit.model_.n_private} private latents"]
    else:
        count = fit.active_.any(axis=1).sum()
        parts = [f"{count} active factor{'s' * int(count != 1)}", f"method {fit.method_}"]
    if fit.converged_ or len(fit.history_):
        parts.append("converged" if fit.converged_ else "NOT converged")
    if covariates := [str(covariate.name) for covariate in fit.schema_.covariates]:
        parts.append(_cut(f"covariates {', '.join(covariates)}"))
    return "; ".join(parts)


def _views(fit: Any) -> list[tuple[str, str, str]]:
    views = fit.schema_.views.values()
    return [(view.name, _size(view), _describe(view.likelihood)) for view in views]


def _size(view: ViewSchema) -> str:
    if len(view.shape) > 1:
        return " × ".join(map(str, view.shape))
    width, left_out = len(view.modelled), len(view.constants)
    size = f"{width:,} feature{'s' * (width > 1)}"
    return f"{size} ({left_out:,} constant or empty)" if left_out else size


def _priors(fit: Any) -> list[tuple[str, str]]:
    """Every site's prior in a fit, and before the fit those that were given."""
    if not fit.__sklearn_is_fitted__():
        given = fit.priors if isinstance(fit.priors, dict) else {}
        return [(site, _describe(prior)) for site, prior in given.items()]
    priors = {site: _describe(prior.given) for site, prior in fit.model_.priors.items()}
    rows: list[tuple[str, str]] = []
    for kind in ("phi", "eps", "factors", "loadings", "noise"):
        own = {site: text for site, text in priors.items() if site.partition("_")[0] == kind}
        # The loadings, or the noise, of all views have one name.
        alike = len(set(own.values())) == 1 and kind != "eps"
        rows += [(kind, own.popitem()[1])] if alike else own.items()
    return rows


def _describe(choice: Any) -> str:
    """A prior or likelihood, much as it was typed."""
    if isinstance(choice, Categorical):
        return "Categorical"
    if isinstance(choice, Distribution):
        choice = coordinatewise(choice)
    if not isinstance(choice, Distribution) and not is_dataclass(choice):
        return getattr(choice, "__name__", type(choice).__name__)
    text = re.sub(r"\d+\.\d+", lambda number: f"{float(number[0]):.4g}", repr(choice))
    text = re.sub(r"torch\.Size\(\[(.*?)\]\)", r"<shape \1>", text).replace(": ", "=")
    return _cut(" ".join(text.split()).replace("( ", "(").removesuffix("()"))


def _cut(text: str) -> str:
    return text if len(text) <= LONGEST else text[: LONGEST - 1] + "…"


def _findings(fit: Any) -> list[Html]:
    """The first factors as bars: their correlations, or the variance that they explain."""
    if is_deep(fit):
        if len(fit.schema_.views) < 2:
            return []
        shares = pd.DataFrame({"correlation": fit.correlations_}, fit.get_feature_names_out())
        corner, form, longest = "latent", ".2f", 1.0
    else:
        shares = fit.variance_explained_
        corner, form, longest = "variance explained", ".1%", np.max(shares.to_numpy(), initial=0.01)
    rows: list[list[object]] = [
        [name, *(_bar(format(share, form), share / longest) for share in row)]
        for name, row in shares.iloc[:SHOWN_FACTORS].iterrows()
    ]
    if len(shares) > SHOWN_FACTORS:
        rows.append([f"and {len(shares) - SHOWN_FACTORS} more", *[""] * shares.shape[1]])
    return [table([corner, *shares], rows)] if rows else []


def _bar(text: str, length: float) -> Html:
    return tag("div", text, class_="vpcca-bar", style=f"background-size: {length:.0%} 100%")
