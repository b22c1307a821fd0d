"""`explore`: a notebook panel that swaps priors and refits."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vpcca.estimators.base import MultiViewEstimator
    from vpcca.panel.widgets import Panel

__all__ = ["explore"]


def explore(
    fit: MultiViewEstimator, views: Any, covariates: Any = None, *, held_out: Any = None
) -> Panel:
    """A panel in which to change the priors of ``fit``, refit, and compare the results.

    Fits run in another process, so other cells may run meanwhile, and ``fit`` is never changed.

    Parameters
    ----------
    views, covariates
        The rows that ``fit`` was trained on. Every refit trains on them too.
    held_out
        Other rows to score the fits on, as ``Views(data, covariates)`` if there are covariates.
        Without them, each fit gets a twin that trains on four fifths of ``views`` and is scored on
        the rest, which costs one fresh fit at the first refit.

    Returns
    -------
    A `Panel`. Its ``fit`` is the chosen fit, and its ``code`` is the line that makes it.
    """
    try:
        from vpcca.panel.trials import Names, Trials
        from vpcca.panel.widgets import Panel
    except ModuleNotFoundError as error:
        message = f"explore needs {error.name}, which comes with vpcca's 'notebook' extra."
        raise ModuleNotFoundError(message, name=error.name) from error

    # The line of code uses the caller's own names, or it might train on other rows.
    variables = sys._getframe(1).f_locals
    names = Names(
        _name_of(fit, variables, "original_fit"),
        _name_of(views, variables, "training_views"),
        None if covariates is None else _name_of(covariates, variables, "training_covariates"),
    )
    return Panel(Trials(fit, views, covariates, held_out, names))


def _name_of(value: Any, variables: dict[str, Any], fallback: str) -> str:
    names = (name for name, held in variables.items() if held is value and name[0].isalpha())
    return next(names, fallback)
