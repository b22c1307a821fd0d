"""The priors that the panel offers for each site, and the sliders of their parameters."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import pyro.distributions as dist

from vpcca import priors
from vpcca.diagnostics.probes import is_deep
from vpcca.model.priors import PriorChoice


class Parameter(NamedTuple):
    """A slider. It is whole if ``start`` is, and logarithmic if it spans over two decades."""

    start: float
    low: float
    high: float


class Family(NamedTuple):
    make: Callable[..., PriorChoice]
    parameters: Mapping[str, Parameter]
    note: str


class Choice(NamedTuple):
    """A family with values for its parameters."""

    family: Family
    values: Mapping[str, float]

    def prior(self) -> PriorChoice:
        return self.family.make(**self.values)

    @property
    def label(self) -> str:
        arguments = ", ".join(f"{name}={value!r}" for name, value in self.values.items())
        return f"{self.family.make.__name__}({arguments})"

    @property
    def code(self) -> str:
        is_shipped = self.family.make.__name__ in priors.__all__
        return f"{'vpcca.priors' if is_shipped else 'dist'}.{self.label}"


PLACED = {"loc": Parameter(0.0, -5, 5), "scale": Parameter(1.0, 0.01, 100)}
REAL_LINE = {
    "Student-t": Family(
        dist.StudentT,
        {"df": Parameter(4.0, 1, 30), **PLACED},
        "Heavy tails, for a few extreme values. The smaller df is, the heavier they are.",
    ),
    "Laplace": Family(dist.Laplace, PLACED, "A sharp peak and fairly heavy tails."),
    "Normal": Family(dist.Normal, PLACED, "Light tails."),
}
CLUSTERS = {
    "Gaussian mixture": Family(
        priors.GaussianMixture,
        {"n_components": Parameter(5, 1, 50)},
        "Clusters of rows, with learned weights, means and scales.",
    )
}
COLUMN_PRECISION = {"shape": Parameter(0.5, 1e-3, 10), "rate": Parameter(1e-3, 1e-5, 10)}
LOADINGS = {
    "Horseshoe": Family(
        priors.Horseshoe,
        {"scale": Parameter(0.1, 1e-3, 10)},
        "Most loadings near zero, and a few left large.",
    ),
    "Spike and slab": Family(
        priors.SpikeAndSlab,
        {"spike": Parameter(0.03, 1e-3, 0.5)},
        "Each loading is on or off. Those that are off are spike times as wide.",
    ),
    "ARD": Family(priors.ARD, COLUMN_PRECISION, "The default. Switches whole factors off by view."),
    "Non-negative": Family(priors.NonNegative, COLUMN_PRECISION, "ARD with no negative loading."),
}
NOISE = {
    "Half-normal": Family(
        dist.HalfNormal, {"scale": PLACED["scale"]}, "Lets a feature's noise be close to zero."
    ),
    "Half-Cauchy": Family(dist.HalfCauchy, {"scale": PLACED["scale"]}, "Allows almost any noise."),
    "Log-normal": Family(dist.LogNormal, PLACED, "Keeps the noise near exp(loc)."),
    "Gamma precision": Family(
        priors.GammaPrecision,
        {"shape": Parameter(4.0, 0.1, 100)},
        "The default. The larger shape is, the more alike are a view's noise levels.",
    ),
}
STANDARDISED = "The prior describes standardised data."
ONLY_UNITS = "loc and scale set this site's units, and do not change the model of the data."


class Site(NamedTuple):
    families: Mapping[str, Family]
    drawn_as: list[str]  # its variables in `sample_posterior`
    note: str = ""


def sites_of(fit: Any) -> dict[str, Site]:
    """The sites whose priors can be swapped."""
    if is_deep(fit):
        note = "" if fit.published else ONLY_UNITS
        rows = {
            site: Site(REAL_LINE | CLUSTERS if site == "phi" else REAL_LINE, [site], note)
            for site in fit.model_.row_sites
        }
        return rows | {site: Site(LOADINGS, [site]) for site in fit.model_.loading_sites}
    sites = {}
    for kind, families in ("loadings", LOADINGS | REAL_LINE), ("noise", NOISE):
        by_view = [site for site in fit.model_.priors.names if site.startswith(f"{kind}_")]
        # A view's own prior goes before the common one, which would then change nothing there.
        if common := [site for site in by_view if site not in (fit.priors or {})]:
            sites[kind] = Site(families, common, STANDARDISED)
        sites |= {site: Site(families, [site], STANDARDISED) for site in by_view}
    return sites | {"factors": Site(REAL_LINE, ["factors"])}
