"""Putting the deep model together: which networks a view gets, and where they start."""

from __future__ import annotations

import copy
import pyro
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

import pyro.distributions as dist
import torch
from torch import Tensor, nn
from torch.distributions import constraints

from vpcca.data import Schema
from vpcca.guides.deep import DeepGuide
from vpcca.guides.encoders import Encoder, ImageEncoder, Jitter, input_shape
from vpcca.guides.published import PublishedGuide
from vpcca.model.batch import Batch, Layout, Observed
from vpcca.model.decoders import Decoder, ImageDecoder
from vpcca.model.deep import DeepModel
from vpcca.model.networks import Dense
from vpcca.model.priors import SitePrior, check_names, coordinatewise, innermost_support
from vpcca.model.published import PublishedModel

if TYPE_CHECKING:
    from vpcca.estimators.deep import DeepPCCA

HIDDEN = (256, 256)
DROPOUT = 0.1
PUBLISHED_VARIANCES = {"phi": 500.0, "eps": 2.0}  # the authors' choice for noisy MNIST


def assemble(settings: DeepPCCA, schema: Schema) -> DeepGuide:
    """A guide, and the model that it holds, with random weights."""
    for given in (settings.encoders, settings.decoders):
        check_names(given, schema.views, "view")
    check_names([settings.primary_view] if settings.primary_view else [], schema.views, "view")
    priors = site_priors(settings, schema)
    decoders = {view: _decoder(settings, schema, view) for view in schema.views}
    encoders = {view: _encoder(settings, schema, view) for view in schema.views}
    weight = settings.agreement
    if not settings.published:
        model = DeepModel(schema, decoders, priors, settings.tie_correlations)
        return DeepGuide(model, encoders, settings.primary_view, weight)
    model = PublishedModel(schema, decoders, priors, tie_correlations=True)
    correlation_encoders = {view: _encoder(settings, schema, view) for view in schema.views}
    return PublishedGuide(model, encoders, correlation_encoders, settings.primary_view, weight)


def site_priors(settings: DeepPCCA, schema: Schema) -> dict[str, SitePrior]:
    n_latents = settings.n_shared + settings.n_private
    sizes = {"phi": settings.n_shared, **{f"eps_{view}": n_latents for view in schema.views}}
    given = settings.priors or {}
    check_names(given, sizes, "site")
    priors = {}
    for site, size in sizes.items():
        variance = PUBLISHED_VARIANCES[site[:3]] if settings.published else 1.0
        choice = given.get(site, dist.Normal(0.0, variance**0.5))
        used_twice = sum(choice == other for other in given.values()) > 1
        priors[site] = prior = SitePrior(site, choice, [size], f"{site}_" if used_twice else "")
        _check_support(prior)
    return priors


def _check_support(prior: SitePrior) -> None:
    with pyro.poutine.block():
        example = prior()
    if (support := innermost_support(example)) is not constraints.real:
        raise ValueError(
            f"The prior of {prior.site!r}, {type(coordinatewise(example)).__name__}, has the "
            f"support {support}. The guide draws {prior.site!r} from the whole real line, so "
            "choose a prior that covers it, such as Normal, StudentT or Laplace."
        )


def _is_picture(layout: Layout) -> bool:
    return len(input_shape(layout)) > 1


def _encoder(settings: DeepPCCA, schema: Schema, view: str) -> Encoder:
    layout = schema.layouts[view]
    n_latents = settings.n_shared + settings.n_private
    n_out = 2 * n_latents + settings.n_shared
    body = copy.deepcopy((settings.encoders or {}).get(view))
    if body is None and _is_picture(layout):
        body = ImageEncoder(layout.shape)
    network: nn.Module
    if body is None:
        network = Dense(layout.n_outputs, HIDDEN, n_out, DROPOUT)
    else:
        head = nn.Linear(_output_width(body, input_shape(layout)), n_out)
        network = nn.Sequential(body, nn.Flatten(), head)
    augment = Jitter() if settings.augment and _is_picture(layout) else None
    sizes = settings.n_shared, n_latents
    return Encoder(network, layout, schema.n_covariates, sizes, augment, not settings.published)


def _decoder(settings: DeepPCCA, schema: Schema, view: str) -> Decoder:
    layout = schema.layouts[view]
    n_latents = settings.n_shared + settings.n_private
    noise_from_network = settings.published and layout.likelihood.has_noise
    copies = 2 if noise_from_network else 1
    network = copy.deepcopy((settings.decoders or {}).get(view))
    if network is None and _is_picture(layout):
        network = ImageDecoder(n_latents, layout.shape, copies)
    elif network is None:
        network = Dense(n_latents, HIDDEN, copies * layout.n_outputs, DROPOUT)
    elif (width := _output_width(network, (n_latents,))) != copies * layout.n_outputs:
        raise ValueError(
            f"The decoder of view {view!r} gives {width} numbers a row, but must give "
            f"{copies * layout.n_outputs}"
            + (": the means, then the variances." * (copies - 1) or ".")
        )
    return Decoder(network, layout, schema.n_covariates, noise_from_network)


@torch.no_grad()
def _output_width(network: nn.Module, shape: tuple[int, ...]) -> int:
    return int(network.cpu().eval()(torch.zeros(2, *shape))[0].numel())


@torch.no_grad()
def start_from_data(guide: DeepGuide, sample: Batch) -> None:
    """Set every view's intercept, input scale and covariate effects from a sample of rows."""
    for view, observed in sample.views.items():
        layout, decoder = guide.model.layouts[view], guide.model.decoders[view]
        working = layout.likelihood.linearise(observed)
        center, effects, spread = _regress(working, sample.covariates, pooled=layout.is_image)
        decoder.intercept.copy_(layout.likelihood.intercept(observed))
        decoder.effects.copy_(effects)
        for encoders in (guide.encoders, getattr(guide, "correlation_encoders", guide.encoders)):
            encoders[view].center.copy_(center)
            encoders[view].effects.copy_(effects)
            encoders[view].spread.copy_(spread)


def _regress(observed: Observed, covariates: Tensor, pooled: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Each column's intercept, covariate effects and residual spread, on its observed cells."""
    design = torch.cat([torch.ones(len(covariates), 1), covariates], 1).double()
    seen = observed.masked(torch.ones_like(observed.values)).double()
    grams = (seen.T @ (design[:, :, None] * design[:, None]).flatten(1)).unflatten(
        1, (-1, design.shape[1])
    )
    sums = (observed.values.double().T @ design)[..., None]
    weights = torch.linalg.solve(grams + 1e-3 * torch.eye(design.shape[1]), sums)[..., 0].T
    squares = (seen * (observed.values - design @ weights)) ** 2
    variance = squares.sum(0) / seen.sum(0).clamp(min=1)
    # Rare counts have a tiny spread, and dividing by it would turn their noise into outliers.
    floor = variance.mean() * (1 if pooled else 0.1) + 1e-12
    spread = (floor.expand_as(variance) if pooled else variance.maximum(floor)).sqrt()
    center = weights[0].mean().expand_as(spread) if pooled else weights[0]
    return center, weights[1:], spread
