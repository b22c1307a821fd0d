"""From what was measured to a status and a sentence."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple

import pandas as pd

from vpcca.data.labels import listing
from vpcca.diagnostics.latents import FEWEST_TO_JUDGE
from vpcca.diagnostics.probes import is_deep, is_published
from vpcca.inference.sparse.nuts import GOOD_R_HAT

LEVEL, COVERAGE_SLACK = 0.9, 0.05
COLLAPSED = 0.01
HIGH_K, HIGH_K_SHARE, LARGE_DRIFT = 0.7, 0.1, 1.0


class Check(NamedTuple):
    """A warning says not to trust part of the fit. A note is worth knowing, and no more."""

    status: Literal["ok", "note", "warning", "skipped"]
    message: str


def convergence(fit: Any) -> Check:
    steps = len(fit.history_)
    if fit.converged_:
        return Check("ok", f"Converged in {steps:,} steps." if steps else "Converged.")
    if not steps:
        return Check("note", "The fit has no history, so its convergence is unknown.")
    advice = f"Raise {'max_epochs' if is_deep(fit) else 'max_iter'}, or go on with warm_start=True."
    return Check("warning", f"Not converged after {steps:,} steps. {advice}")


def collapse(fit: Any, information: pd.Series, n_rows: int) -> Check:
    if not is_deep(fit) and not fit.active_.any(axis=None):
        return Check("warning", "No factor is active: the fit takes the data for noise.")
    if n_rows < FEWEST_TO_JUDGE:
        return Check("skipped", f"This needs at least {FEWEST_TO_JUDGE} rows.")
    collapsed = information.index[information < COLLAPSED]
    if collapsed.empty and not is_deep(fit) and _is_at_limit(fit):
        return Check(
            "note", f"All {fit.n_factors} factors are in use: a higher n_factors may find more."
        )
    if collapsed.empty:
        return Check("ok", f"{len(information)} in use, and none collapsed.")
    if len(collapsed) == len(information):
        return Check("warning", "All have collapsed: every row has nearly the same posterior.")
    return Check(
        "note",
        f"{len(collapsed)} of {len(information)} have collapsed and say nothing about a row: "
        f"{listing(collapsed, 3)}. Use the others.",
    )


def private_collapse(information: pd.DataFrame) -> Check:
    in_use = (information >= COLLAPSED).sum()
    counts = " to ".join(dict.fromkeys(map(str, (in_use.min(), in_use.max()))))
    found = f"Views use {counts} of their {len(information)} private latents."
    if in_use.all():
        return Check("ok", found)
    return Check(
        "note",
        f"{found} All have collapsed in {listing(in_use.index[in_use == 0])}. If there is more "
        "than noise of its own in such a view, the fit has missed it.",
    )


def importance_weights(fit: Any, k: pd.Series | None, drift: float) -> Check:
    """``drift`` is how far the score moves, in nats a row, with four times the default draws."""
    if k is None:
        reason = "has no score" if is_published(fit) else "is scored without importance weights"
        return Check("skipped", f"This fit {reason}.")
    high = 1 - (k <= HIGH_K).mean()
    found = f"Above {HIGH_K} in {high:.0%} of {len(k):,} rows (median {k.median():.2f})."
    if high <= HIGH_K_SHARE:
        return Check("ok", found)
    return Check(
        "note" if drift < LARGE_DRIFT else "warning",
        f"{found} So the guide is not the exact posterior, and score tends to be low: with four "
        f"times the draws it moves by {drift:.2g} nats a row. Smaller differences between fits "
        "mean little.",
    )


def intervals(table: pd.DataFrame, whole_views: bool) -> Check:
    if table.empty:
        return Check("skipped", "No view here has predictive intervals.")
    share = table["coverage"]
    margin = COVERAGE_SLACK + 2 * table["standard_error"]
    narrow, wide = share[share < LEVEL - margin], share[share > LEVEL + margin]
    held = " to ".join(dict.fromkeys(f"{x:.0%}" for x in (share.min(), share.max())))
    cells = "each view, predicted from the others" if whole_views else "cells hidden at random"
    message = f"{LEVEL:.0%} intervals hold {held} of {cells}."
    for word, found in ("narrow", narrow), ("wide", wide):
        if len(found):
            views = ", ".join(f"{view!r} ({x:.0%})" for view, x in found.items())
            message += f" Too {word} for {views}."
    return Check("warning" if len(narrow) else "note" if len(wide) else "ok", message)


def mixing(r_hat: pd.Series, history: pd.DataFrame) -> Check:
    # Each chain counts its divergences as it goes, and a fit that goes on adds new chains.
    divergences = int(history.get("divergences", pd.Series()).diff().clip(lower=0).sum())
    found = f"Up to {r_hat.max():.2f} (in {r_hat.idxmax()!r}), with {divergences:,} divergences."
    if r_hat.max() >= GOOD_R_HAT:
        return Check("warning", f"{found} The chains have not mixed: raise max_iter.")
    if divergences:
        return Check("warning", f"{found} The draws may miss part of the posterior.")
    return Check("ok", found)


def _is_at_limit(fit: Any) -> bool:
    return not fit.n_private and len(fit.active_) == fit.n_factors
