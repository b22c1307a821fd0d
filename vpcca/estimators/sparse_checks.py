"""What each of the sparse model's methods can serve."""

from __future__ import annotations

from collections.abc import Mapping

from torch.distributions import Distribution

from vpcca.data import Schema
from vpcca.guides.sparse import check_support
from vpcca.model.likelihoods import Normal
from vpcca.model.priors import PriorChoice, check_names
from vpcca.model.sparse import prior_sites, view_prior
from vpcca.model.sparse_priors import ARD, GammaPrecision

MAX_NUTS_CELLS = 2**25
NUTS_BYTES_A_CELL = 40  # the cell, and what a gradient keeps of it


def all_normal(schema: Schema) -> bool:
    return all(type(view.likelihood) is Normal for view in schema.views.values())


def obstacle(schema: Schema, priors: Mapping[str, PriorChoice]) -> str | None:
    """Why there is no closed form, or None if there is."""
    for view, layout in schema.layouts.items():
        if type(layout.likelihood) is not Normal:
            return f"the likelihood of view {view!r}, {layout.likelihood!r}"
    if "factors" in priors:
        return "a prior on 'factors'"
    for kind, conjugate in ("loadings", ARD), ("noise", GammaPrecision):
        first, *others = (view_prior(priors, kind, view) for view in schema.views)
        if type(first) is not conjugate or any(other != first for other in others):
            return f"a prior on {kind!r} other than one vpcca.priors.{conjugate.__name__} for all"
    return None


def check_priors(
    schema: Schema, priors: Mapping[str, PriorChoice], method: str, n_regions: int
) -> None:
    """Raise if a prior has no site, or the method or the regions cannot serve it."""
    noiseless = [f"noise_{v}" for v, at in schema.views.items() if not at.likelihood.has_noise]
    noiseless += ["noise"] * (len(noiseless) == len(schema.views))
    check_names(priors, [s for s in prior_sites(schema.views) if s not in noiseless], "site")
    for site, prior in priors.items():
        if isinstance(prior, Distribution):
            check_support(site, prior)
    if n_regions > 1:
        _check_regions(schema, priors, method)
    if method in ("variational", "map") and (cause := obstacle(schema, priors)):
        raise ValueError(f"method={method!r} cannot serve {cause}. Use 'auto', 'svi' or 'nuts'.")


def _check_regions(schema: Schema, priors: Mapping[str, PriorChoice], method: str) -> None:
    """Raise unless forecasts can come from regions."""
    needs = {
        "two or more views": len(schema.views) > 1,
        "Normal views": all_normal(schema),
        "the default prior on 'factors'": "factors" not in priors,
        "a method other than 'nuts'": method != "nuts",
    }
    if unmet := [need for need, met in needs.items() if not met]:
        raise ValueError(f"n_regions above 1 needs {' and '.join(unmet)}.")


def check_size(method: str, n_rows: int, width: int) -> None:
    """Raise if the method needs more rows at once than memory is likely to hold."""
    if method == "nuts" and n_rows * width > MAX_NUTS_CELLS:
        raise ValueError(
            f"method='nuts' needs all rows at once, and {n_rows:,} × {width:,} cells would take "
            f"about {NUTS_BYTES_A_CELL * n_rows * width / 2**30:,.1f} GiB. Give it at most "
            f"{MAX_NUTS_CELLS // width:,} rows, or use method='auto', which reads them in parts."
        )
