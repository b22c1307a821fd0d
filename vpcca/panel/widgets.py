"""The panel's controls."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable
from typing import Any, Self

import ipywidgets as widgets
import pandas as pd

from vpcca.estimators.base import MultiViewEstimator
from vpcca.model.priors import check_names
from vpcca.panel import cards
from vpcca.panel.families import Choice, Parameter, sites_of
from vpcca.panel.trials import Shown, Trials
from vpcca.panel.worker import Job, Stopped

N_LATEST = 3  # pictures beside those of the first fit and the chosen one
LOG_STEP = 0.05
LABELLED: dict[str, Any] = {"style": {"description_width": "96px"}, "layout": {"width": "330px"}}


class Panel:
    """What `vpcca.explore` returns. A notebook shows it, and its methods work its controls."""

    def __init__(self, trials: Trials) -> None:
        self._trials, self._sites = trials, sites_of(trials[0].fit)
        self._running = threading.Lock()  # held from the start of a job to its end
        self._job: Job | None = None
        self._error: Exception | None = None
        self._sliders: dict[str, widgets.ValueWidget] = {}
        self._is_updating = False

        n_latents = len(trials[0].fit.get_feature_names_out())
        coordinates = [*((str(i), i) for i in range(n_latents)), ("all, pooled", None)]
        self._site = widgets.Dropdown(options=list(self._sites), description="Site", **LABELLED)
        self._family = widgets.Dropdown(description="Prior", **LABELLED)
        self._parameters, self._sketch, self._advice = (
            widgets.VBox(),
            widgets.HTML(),
            widgets.HTML(),
        )
        self._refit = widgets.Button(description="Refit", button_style="primary")
        self._stop = widgets.Button(description="Stop", disabled=True)
        self._bar = widgets.FloatProgress(max=1, layout={"width": "120px", "flex": "none"})
        self._status, self._table, self._pictures, self._code = (widgets.HTML() for _ in range(4))
        self._chosen = widgets.Dropdown(options=[0], description="Chosen fit", **LABELLED)
        self._variable = widgets.Dropdown(description="Plot", **LABELLED)
        self._coordinate = widgets.Dropdown(
            options=coordinates, description="Coordinate", index=0, **LABELLED
        )
        for button in self._refit, self._stop:
            button.layout = {"width": "90px", "flex": "none"}
        choices = widgets.VBox([self._site, self._family]), self._parameters, self._sketch
        running = self._refit, self._stop, self._bar, self._status
        self.widget = widgets.VBox(
            [
                _row(*choices),
                self._advice,
                widgets.HBox(running, layout={"align_items": "center"}),
                self._table,
                self._pictures,
                _row(self._chosen, self._variable, self._coordinate),
                self._code,
            ]
        )

        self._site.observe(self._on_site, "value")
        self._family.observe(self._on_family, "value")
        for control in self._chosen, self._variable, self._coordinate:
            control.observe(self._on_shown, "value")
        self._refit.on_click(lambda _: self._start(self._refit_job()))
        self._stop.on_click(lambda _: self.stop())
        self._on_site()

    @property
    def fit(self) -> MultiViewEstimator:
        """The chosen fit: the latest, unless you picked another."""
        return self._trials[self._chosen.value].fit

    @property
    def code(self) -> str:
        """The line that makes the chosen fit, after ``import pyro.distributions as dist``."""
        return self._trials.code(self._trials[self._chosen.value])

    @property
    def fits(self) -> list[MultiViewEstimator]:
        """Every fit, by its number in the panel."""
        return [trial.fit for trial in self._trials]

    @property
    def scores(self) -> pd.DataFrame:
        """The held-out scores, in the columns of `vpcca.compare`, with gaps from fit 0."""
        return self._trials.scores()

    def refit(self, site: str, family: str, **values: float) -> Self:
        """Set the controls and press Refit. This waits for an earlier job, but not for its own."""
        check_names([site], self._sites, "site")
        check_names([family], self._sites[site].families, "family")
        parameters = self._sites[site].families[family].parameters
        check_names(values, parameters, "parameter")
        for name, value in values.items():
            _, low, high = parameters[name]
            if not low <= value <= high:
                raise ValueError(f"The slider of {name} runs from {low} to {high}, not to {value}.")
        self.wait()
        self._site.value, self._family.value = site, family
        for name, slider in self._sliders.items():
            slider.value = values.get(name, parameters[name].start)
        self._finish()
        self._start(self._refit_job())
        return self

    def stop(self) -> None:
        """End the running job at once, and drop its fit. Earlier fits stay."""
        if job := self._job:
            job.stop()

    def wait(self) -> Self:
        """Return when the running job has ended, and raise its error if it had one."""
        self._finish()
        if error := self._error:
            self._error = None
            raise error
        return self

    def _repr_mimebundle_(self, **options: Any) -> dict[str, Any]:
        """The live widget, and its present results for viewers that have no kernel."""
        still = self._table.value + self._pictures.value + self._code.value
        live = self.widget._repr_mimebundle_(**options)
        return {**live, "text/html": still, "text/plain": repr(self)}

    def __repr__(self) -> str:
        return f"<Panel that has chosen fit {self._chosen.value}: {self.code}>"

    # Reactions to the controls. They run no Pyro code, since any thread may call them.

    def _on_site(self, _: Any = None) -> None:
        site = self._sites[self._site.value]
        self._offer(self._family, list(site.families), 0)
        self._offer(self._variable, site.drawn_as, 0)
        self._on_family()
        self._on_shown()

    def _on_family(self, _: Any = None) -> None:
        site = self._sites[self._site.value]
        if self._family.value not in site.families:  # while the list is being replaced
            return
        for slider in self._sliders.values():
            slider.close()
        family = site.families[self._family.value]
        self._sliders = {name: _slider(name, span) for name, span in family.parameters.items()}
        for slider in self._sliders.values():
            slider.observe(self._on_slider, "value")
        self._parameters.children = list(self._sliders.values())
        self._advice.value = cards.note(f"{family.note} {site.note * ('loc' in self._sliders)}")
        self._on_slider()

    def _on_slider(self, _: Any = None) -> None:
        self._sketch.value = cards.sketch(self._choice())

    def _on_shown(self, _: Any = None) -> None:
        if not self._is_updating:
            self._show()
            self._start(self._draw_job)

    def _offer(self, dropdown: widgets.Dropdown, options: list[Any], index: int) -> None:
        """Replace a list's options, without the reactions that its passing states would cause."""
        self._is_updating = True
        dropdown.options, dropdown.index = options, index
        self._is_updating = False

    def _choice(self) -> Choice:
        family = self._sites[self._site.value].families[self._family.value]
        # The prior gets the three digits that the slider shows.
        values = {name: type(s.value)(float(f"{s.value:.3g}")) for name, s in self._sliders.items()}
        return Choice(family, values)

    def _shown(self) -> Shown:
        return self._variable.value, self._coordinate.value

    def _pictured(self) -> list[int]:
        return sorted({0, self._chosen.value, *range(len(self._trials))[-N_LATEST:]})

    def _show(self) -> None:
        trials, chosen = self._trials, self._chosen.value
        self._table.value = cards.score_table(trials, chosen)
        self._pictures.value = cards.pictures(trials, self._pictured(), chosen, self._shown())
        self._code.value = cards.note(
            "The chosen fit is this panel's .fit, and the next refit builds on its priors. "
            "This line makes it, after import pyro.distributions as dist:"
        ) + cards.code(self.code)

    # Jobs. A thread waits for each, so that the kernel stays free for clicks and other cells.

    def _draw_job(self, job: Job) -> None:
        for number in self._pictured():
            self._trials.draw(job, self._trials[number], self._shown())
        self._trials.score_first(job)

    def _refit_job(self) -> Callable[[Job], None]:
        changes = {**self._trials[self._chosen.value].changes, self._site.value: self._choice()}

        def refit(job: Job) -> None:
            self._trials.append(self._trials.refit(job, changes))
            self._offer(self._chosen, list(range(len(self._trials))), len(self._trials) - 1)
            self._draw_job(job)

        return refit

    def _start(self, work: Callable[[Job], None]) -> None:
        if self._running.acquire(blocking=False):
            job = self._job = Job(self._report)
            self._error = None
            self._set_busy(True)
            self._report("Starting", 0)
            threading.Thread(target=self._run, args=(work, job), daemon=True).start()

    def _run(self, work: Callable[[Job], None], job: Job) -> None:
        try:
            work(job)
            self._report("Ready", 0)
        except Stopped:
            self._report("Stopped. The finished fits are kept.", 0)
        except Exception as error:
            self._error = error
            self._bar.value, self._status.value = 0, cards.note(str(error), is_error=True)
        finally:
            try:
                self._show()
                self._set_busy(False)
            finally:
                self._running.release()

    def _finish(self) -> None:
        try:
            with self._running:
                pass
        except KeyboardInterrupt:
            self.stop()
            raise

    def _report(self, text: str, share: float) -> None:
        self._bar.value, self._status.value = share, cards.note(text)

    def _set_busy(self, is_busy: bool) -> None:
        self._stop.disabled = not is_busy
        for control in self._refit, self._site, self._chosen, self._variable, self._coordinate:
            control.disabled = is_busy


def _row(*children: widgets.Widget) -> widgets.Box:
    return widgets.Box(children, layout={"flex_flow": "row wrap"})


def _slider(name: str, parameter: Parameter) -> widgets.ValueWidget:
    start, low, high = parameter
    shared = {"value": start, "description": name, **LABELLED}
    if isinstance(start, int):
        return widgets.IntSlider(min=low, max=high, **shared)
    if low > 0 and high / low > 100:
        # The slider snaps to steps from its low end, and one of them must be the start.
        lowest = math.log10(start) - LOG_STEP * math.ceil(math.log10(start / low) / LOG_STEP)
        exponents = {"min": lowest, "max": math.log10(high), "step": LOG_STEP}
        return widgets.FloatLogSlider(readout_format=".3g", **exponents, **shared)
    step = 0.5 if high - low > 20 else 0.1
    return widgets.FloatSlider(min=low, max=high, step=step, readout_format=".3g", **shared)
