"""Putting the deep model together: its size, its priors and each view's networks."""

from __future__ import annotations

import copy
from numbers import Real
from typing import TYPE_CHECKING

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from torch import nn
from torch.distributions import Distribution, constraints

from vpcca.data import Schema
from vpcca.guides.deep import DeepGuide
from vpcca.guides.encoders import MAX_AXES, Encoder, ImageEncoder, input_shape
from vpcca.guides.jitter import MILD, STRONG, Jitter
from vpcca.guides.published import PublishedGuide
from vpcca.model.batch import Layout
from vpcca.model.decoders import Decoder, ImageDecoder
from vpcca.model.deep import DeepModel
from vpcca.model.networks import Dense
from vpcca.model.priors import SitePrior, check_names, coordinatewise, innermost_support
from vpcca.model.published import PublishedModel

if TYPE_CHECKING:
    from vpcca.estimators.deep import DeepPCCA

PAPER_SHARED, MAX_SHARED, ROWS_PER_SHARED = 30, 100, 3
MAX_JITTER = 0.5  # from here on, the map can flatten an image or mirror it
INPUT_DROPOUT, NARROW_TABLE = 0.2, 32  # a narrow table has no columns to spare
PUBLISHED_VARIANCES = {"phi": 500.0, "eps": 2.0}  # the authors' choice for noisy MNIST


def choose_n_shared(settings: DeepPCCA, schema: Schema, n_rows: int) -> int:
    """The user's number, or the size of their prior, or else one that suits the data.

    A coordinate needs two views to share it, so the second widest table sets the limit.
    """
    if settings.n_shared is not None:
        return settings.n_shared
    prior = (settings.priors or {}).get("phi")
    if isinstance(prior, Distribution) and (shape := prior.batch_shape + prior.event_shape):
        return shape[-1]
    if not starts_linear(settings, schema):
        return PAPER_SHARED
    widths = sorted(layout.n_outputs for layout in schema.layouts.values())
    return max(min(widths[-2:][0], MAX_SHARED, n_rows // ROWS_PER_SHARED), 1)


def check_augment(augment: object) -> None:
    is_amount = isinstance(augment, Real) and 0 <= float(augment) < MAX_JITTER
    if not (is_amount or isinstance(augment, bool | np.bool_)):
        raise ValueError(
            f"augment must be True, False or an amount below {MAX_JITTER}, not {augment!r}."
        )


def starts_linear(settings: DeepPCCA, schema: Schema) -> bool:
    """Whether every network is one of our dense ones, which start from linear CCA."""
    has_images = any(map(_is_picture, schema.layouts.values()))
    return not (has_images or settings.encoders or settings.decoders or settings.published)


def assemble(settings: DeepPCCA, schema: Schema, n_shared: int) -> DeepGuide:
    """A guide, and the model that it holds, with random weights."""
    for given in (settings.encoders, settings.decoders):
        check_names(given, schema.views, "view")
    check_names([settings.primary_view] if settings.primary_view else [], schema.views, "view")
    priors = site_priors(settings, schema, n_shared)
    decoders = {view: _decoder(settings, schema, view, n_shared) for view in schema.views}
    encoders = {view: _encoder(settings, schema, view, n_shared) for view in schema.views}
    training = settings.primary_view, settings.agreement
    if not settings.published:
        # Among three or more tables, much is shared by only some. The linear start finds that,
        # and the latent penalty and a tied ρ, which treat all pairs alike, would undo it.
        all_pairs_alike = len(schema.views) < 3 or not starts_linear(settings, schema)
        tie = all_pairs_alike if settings.tie_correlations is None else settings.tie_correlations
        model = DeepModel(schema, decoders, priors, tie)
        return DeepGuide(model, encoders, *training, all_pairs_alike)
    model = PublishedModel(schema, decoders, priors, tie_correlations=True)
    correlation_encoders = {
        view: _encoder(settings, schema, view, n_shared) for view in schema.views
    }
    return PublishedGuide(model, encoders, correlation_encoders, *training)


def site_priors(settings: DeepPCCA, schema: Schema, n_shared: int) -> dict[str, SitePrior]:
    n_latents = n_shared + settings.n_private
    sizes = {"phi": n_shared, **{f"eps_{view}": n_latents for view in schema.views}}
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


def _encoder(settings: DeepPCCA, schema: Schema, view: str, n_shared: int) -> Encoder:
    layout = schema.layouts[view]
    n_latents = n_shared + settings.n_private
    n_out = 2 * n_latents + n_shared
    body = copy.deepcopy((settings.encoders or {}).get(view))
    jitter = None
    if settings.augment and _is_picture(layout):
        jitter = Jitter(float(settings.augment)) if settings.augment < 1 else STRONG
    if body is None and _is_picture(layout):
        body = ImageEncoder(layout.shape, deeper=bool(settings.augment))
        jitter = jitter or (None if settings.published else MILD)
    network: nn.Module
    project = body is None and layout.n_outputs > 2 * MAX_AXES
    if body is None:
        n_in = MAX_AXES if project else layout.n_outputs
        network = Dense(n_in, n_out, INPUT_DROPOUT if n_in > NARROW_TABLE else 0.0)
    else:
        head = nn.Linear(_output_width(body, input_shape(layout), f"encoder of {view!r}"), n_out)
        network = nn.Sequential(body, nn.Flatten(), head)
    return Encoder(network, layout, schema.n_covariates, n_shared, n_latents, project, jitter)


def _decoder(settings: DeepPCCA, schema: Schema, view: str, n_shared: int) -> Decoder:
    layout = schema.layouts[view]
    n_latents = n_shared + settings.n_private
    noise_from_network = settings.published and layout.likelihood.has_noise
    copies = 2 if noise_from_network else 1
    network = copy.deepcopy((settings.decoders or {}).get(view))
    if network is None and _is_picture(layout):
        network = ImageDecoder(n_latents, layout.shape, copies)
    elif network is None:
        network = Dense(n_latents, copies * layout.n_outputs)
    else:
        width = _output_width(network, (n_latents,), f"decoder of {view!r}")
        if width != copies * layout.n_outputs:
            layout_hint = ": the means, then the variances" if noise_from_network else ""
            raise ValueError(
                f"The decoder of view {view!r} gives {width} numbers a row, but must give "
                f"{copies * layout.n_outputs}{layout_hint}."
            )
    return Decoder(network, layout, schema.n_covariates, noise_from_network)


@torch.no_grad()
def _output_width(network: nn.Module, shape: tuple[int, ...], role: str) -> int:
    try:
        return int(network.cpu().eval()(torch.zeros(2, *shape))[0].numel())
    except Exception as error:
        error.add_note(f"The {role} must be an nn.Module that takes rows of shape {shape}.")
        raise
