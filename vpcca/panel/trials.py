"""The fits that a panel has made, with their scores, pictures and code."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.utils.validation import check_is_fitted

from vpcca.comparison import RowScores, check_scorable, paired_table, was_trained_on
from vpcca.data import Views
from vpcca.data.labels import listing
from vpcca.estimators.base import MultiViewEstimator
from vpcca.model.priors import PriorChoice
from vpcca.panel import tasks
from vpcca.panel.families import Choice
from vpcca.panel.worker import Job

ROWS_PER_HELD_OUT, MAX_HELD_OUT, MIN_ROWS = 5, 1000, 10

Shown = tuple[str, int | None]  # a site of the posterior, and a coordinate or None for all


class Names(NamedTuple):
    """What the user calls the arguments of `explore`."""

    fit: str
    views: str
    covariates: str | None


@dataclass
class Trial:
    """One fit, and the priors in which it differs from the first."""

    fit: MultiViewEstimator
    changes: Mapping[str, Choice] = field(default_factory=dict)
    seconds: float | None = None
    warnings: list[str] = field(default_factory=list)
    scores: RowScores | None = None
    no_score: str = ""  # why there is none
    pictures: dict[Shown, bytes | str] = field(default_factory=dict)  # a PNG, or why there is none

    @property
    def label(self) -> str:
        changes = (f"{site}: {choice.label}" for site, choice in self.changes.items())
        return "; ".join(changes) or "the fit you gave"


class Trials(list[Trial]):
    """The given fit, then each refit. Every refit starts from the given one, so one line makes it.

    No score is of rows that its fit trained on. They are the user's ``held_out`` rows, or else some
    of ``views``, and then a twin that never saw those is scored in the fit's place.
    """

    def __init__(
        self, fit: MultiViewEstimator, views: Any, covariates: Any, held_out: Any, names: Names
    ) -> None:
        if not isinstance(fit, MultiViewEstimator):
            raise TypeError(f"explore takes a DeepPCCA or a SparsePCCA, not {type(fit).__name__}.")
        check_is_fitted(fit)
        super().__init__([Trial(copy.copy(fit))])  # a later `fit.fit` leaves the copy as it is
        self.views, self.names = Views(views, covariates), names
        fit.schema_.read(self.views)
        if lacking := [view for view in fit.schema_.views if view not in self.views.names]:
            raise ValueError(f"Refits need all the fit's views, and {listing(lacking)} are absent.")
        self._twin: MultiViewEstimator | None = None
        self._twin_rows: Views | None = None
        self._held_out: Views | None = None
        try:
            check_scorable(names.fit, fit, self.views)
        except ValueError as error:
            self.scoring = f"There are no scores. {error}"
        else:
            self._split() if held_out is None else self._hold_out(Views(held_out))

    def score_first(self, job: Job) -> None:
        """Score the given fit, if that needs no training."""
        if self._twin_rows is None:
            self._score(job, self[0])

    def refit(self, job: Job, changes: Mapping[str, Choice]) -> Trial:
        """A new trial, scored. It is not yet in the list, so a stopped job leaves none."""
        trained = job.call(tasks.train, "Refitting", self[0].fit, _priors(changes), self.views)
        trial = Trial(trained.fit, changes, trained.seconds, trained.warnings)
        self._score(job, self[0])
        self._score(job, trial)
        return trial

    def draw(self, job: Job, trial: Trial, shown: Shown) -> None:
        if shown not in trial.pictures:
            try:
                trial.pictures[shown] = job.call(tasks.draw, trial.fit, self.views, *shown)
            except RuntimeError as error:
                trial.pictures[shown] = str(error)

    def scores(self) -> pd.DataFrame:
        """The columns of `vpcca.compare` for each scored trial, with gaps from the first."""
        scores = {number: trial.scores for number, trial in enumerate(self) if trial.scores}
        return paired_table(scores) if 0 in scores else pd.DataFrame()

    def code(self, trial: Trial) -> str:
        """The expression that makes the trial's fit, given ``dist`` and ``vpcca``."""
        fit, views, covariates = self.names
        if not trial.changes:
            return fit
        priors = ", ".join(
            f"{site}={choice.code}" if _is_keyword(site) else f"**{{{site!r}: {choice.code}}}"
            for site, choice in trial.changes.items()
        )
        data = views if covariates is None else f"{views}, covariates={covariates}"
        return f"{fit}.with_priors({priors}).fit({data})"

    def _hold_out(self, held_out: Views) -> None:
        fit = self[0].fit
        fit.schema_.read(held_out)
        if was_trained_on(fit, held_out):
            raise ValueError("held_out holds the rows that the fit trained on. Give other rows.")
        ours, theirs = self.views.index, held_out.index
        # Whole numbers may only count the rows of two separate tables.
        named = ours is not None and theirs is not None and ours.dtype.kind not in "iu"
        if named and len(both := pd.Index(ours).intersection(theirs)):
            raise ValueError(f"The rows {listing(both)} are in both views and held_out.")
        self._held_out = held_out
        self.scoring = f"Scores are of the {len(held_out):,} rows that you held out."

    def _split(self) -> None:
        n_rows = len(self.views)
        if n_rows < MIN_ROWS:
            self.scoring = f"There are no scores: {n_rows} rows are too few to hold any out."
            return
        n_held = min(n_rows // ROWS_PER_HELD_OUT, MAX_HELD_OUT)
        held = np.random.default_rng(0).permutation(n_rows) < n_held
        self._twin_rows, self._held_out = self.views[~held], self.views[held]
        self.scoring = (
            f"These fits train on all {n_rows:,} rows. From the first refit on, each is scored "
            f"through a twin that trains on {n_rows - n_held:,} and is tested on the other "
            f"{n_held:,}."
        )

    def _score(self, job: Job, trial: Trial) -> None:
        """A fit that cannot be scored is kept, with the reason."""
        if self._held_out is not None and not (trial.scores or trial.no_score):
            try:
                trial.scores = job.call(tasks.score, self._stand_in(job, trial), self._held_out)
            except RuntimeError as error:
                trial.no_score = f"This fit has no score. {error}"

    def _stand_in(self, job: Job, trial: Trial) -> MultiViewEstimator:
        """A fit like the trial's that has not seen the held-out rows."""
        if self._twin_rows is None:
            return trial.fit
        if self._twin is None:
            stage = "Fitting a twin of fit 0, to score"
            self._twin = job.call(tasks.train, stage, self[0].fit, None, self._twin_rows).fit
        if not trial.changes:
            return self._twin
        stage, priors = "Refitting the twin, to score", _priors(trial.changes)
        return job.call(tasks.train, stage, self._twin, priors, self._twin_rows).fit


def _priors(changes: Mapping[str, Choice]) -> dict[str, PriorChoice]:
    return {site: choice.prior() for site, choice in changes.items()}


def _is_keyword(site: str) -> bool:
    return site.isascii() and site.isidentifier()
