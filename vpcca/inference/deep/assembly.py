"""Putting a model and its guide together from a recipe, with random weights."""

from __future__ import annotations

import copy
from collections.abc import Mapping

import pyro
import pyro.distributions as dist
import torch
from torch import nn
from torch.distributions import constraints

from vpcca.guides.deep.encoders import MAX_AXES, Encoder, ImageEncoder
from vpcca.guides.deep.jitter import MILD, STRONG, Jitter
from vpcca.guides.deep.joint import JointGuide
from vpcca.guides.deep.moved import Mover, Movers
from vpcca.guides.deep.per_view import PerViewGuide
from vpcca.guides.deep.published import PublishedGuide
from vpcca.guides.deep.standardiser import Features
from vpcca.inference.deep.recipe import Recipe, Settings, gives_loadings
from vpcca.model.batch import Layout, Reader
from vpcca.model.deep.decoders import Decoder, ImageDecoder, TableDecoder, VarianceDecoder
from vpcca.model.deep.diagonal import DiagonalModel
from vpcca.model.deep.matrix import MatrixModel
from vpcca.model.deep.published import PublishedModel
from vpcca.model.mixture import GaussianMixture
from vpcca.model.networks import LINEAR_PACE, Dense
from vpcca.model.priors import SitePrior, check_names, coordinatewise, innermost_support
from vpcca.model.sparse import view_prior

INPUT_DROPOUT, HIDDEN_DROPOUT = 0.2, 0.1
NARROW_TABLE = 32  # it has no columns to spare for dropout
PUBLISHED_VARIANCES = {"phi": 500.0, "eps": 2.0}  # the authors' choice for noisy MNIST


def joint(
    settings: Settings, recipe: Recipe, reader: Reader, ranks: Mapping[str, int]
) -> JointGuide:
    """``ranks`` has each view's rank of Ψ_m."""
    layouts, n_latents = reader.layouts, recipe.n_shared + settings.n_private
    decoders: dict[str, Decoder] = {}
    pace = 2.0 if recipe.flexible else LINEAR_PACE
    for view, layout in layouts.items():
        network = _users_decoder(settings, view, layout.n_outputs, n_latents)
        if network is None:
            # A bent decoder also says how a continuous cell's noise varies.
            n_out = layout.n_outputs * (1 + (recipe.curved and layout.likelihood.continuous))
            network = Dense(
                n_latents, n_out, recipe.width * recipe.curved, (0.0, recipe.dropout), pace
            )
        decoders[view] = TableDecoder(
            network, layout._replace(shape=_flat(layout)), reader.n_covariates
        )
    model = MatrixModel(reader, decoders, site_priors(settings, recipe, layouts), ranks)

    encoders, n_in = {}, 0
    for view, layout in layouts.items():
        n_in += 2 * layout.n_outputs if recipe.reads_cells else 1
        if view in settings.encoders:
            body = copy.deepcopy(settings.encoders[view])
            width = _output_width(body, layout.input_shape, f"encoder of {view!r}")
            encoders[view], n_in = Features(body, layout.input_shape, width), n_in + width
    shape = n_in, recipe.n_shared + sum(ranks.values()), recipe.width, recipe.dropout
    mover: Mover | Movers | None = None
    if recipe.moved:
        mover = Mover(*shape, recipe.modes, 2.0 if recipe.curved else 0.2, recipe.flexible)
        mover = (
            Movers(mover, Mover(*shape, 1, 0.0, recipe.flexible)) if recipe.whole_rows else mover
        )
    guide = JointGuide(model, encoders, mover, settings.agreement)
    guide.recipe = recipe
    for weight in guide.linear_loadings, guide.linear_log_noise:
        weight.requires_grad_(recipe.flexible)
    for posterior in guide.loadings:
        posterior.loc.requires_grad_(recipe.flexible or gives_loadings(settings))
    if not recipe.curved:
        model.decoders.requires_grad_(False)
    return guide


def per_view(settings: Settings, recipe: Recipe, reader: Reader) -> PerViewGuide:
    layouts, training = reader.layouts, (settings.primary_view, settings.agreement)
    priors = site_priors(settings, recipe, layouts)
    decoders = {view: _decoder(settings, recipe, reader, view) for view in layouts}

    def encoders() -> dict[str, Encoder]:
        return {view: _encoder(settings, recipe, reader, view) for view in layouts}

    guide: PerViewGuide
    if settings.published:
        published = PublishedModel(reader, decoders, priors, tie_correlations=True)
        guide = PublishedGuide(published, encoders(), encoders(), *training)
    else:
        flowing = [view for view, layout in layouts.items() if recipe.flow and layout.is_picture]
        model = DiagonalModel(reader, decoders, priors, recipe.tie_correlations, flowing)
        guide = PerViewGuide(model, encoders(), *training)
    guide.recipe = recipe
    return guide


def site_priors(
    settings: Settings, recipe: Recipe, layouts: Mapping[str, Layout]
) -> dict[str, SitePrior]:
    n_shared, given = recipe.n_shared, settings.priors
    sizes = {"phi": n_shared, **{f"eps_{view}": n_shared + settings.n_private for view in layouts}}
    check_names(given, [*sizes, "loadings", *(f"loadings_{view}" for view in layouts)], "site")
    if recipe.guide != "joint" and gives_loadings(settings):
        raise ValueError(
            "This fit has the per-view guide, whose loadings follow the views' measured "
            "correlations and take no prior. A new fit of tables has the joint guide, which does."
        )
    priors = {}
    for site, size in sizes.items():
        variance = PUBLISHED_VARIANCES[site[:3]] if settings.published else 1.0
        clustered = site == "phi" and recipe.clusters > 1
        default = GaussianMixture(recipe.clusters) if clustered else dist.Normal(0.0, variance**0.5)
        choice = given.get(site, default)
        used_twice = sum(choice == other for other in given.values()) > 1
        priors[site] = SitePrior(site, choice, [size], f"{site}_" if used_twice else "")
        _check_support(priors[site])
    for view in layouts if recipe.guide == "joint" else ():
        site, choice = f"loadings_{view}", view_prior(given, "loadings", view)
        priors[site] = SitePrior(site, choice, [n_shared, n_shared], f"{site}_")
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


def _encoder(settings: Settings, recipe: Recipe, reader: Reader, view: str) -> Encoder:
    layout, n_shared = reader.layouts[view], recipe.n_shared
    n_latents = n_shared + settings.n_private
    n_out = 2 * n_latents + n_shared
    body, jitter = copy.deepcopy(settings.encoders.get(view)), None
    if settings.augment and layout.is_picture:
        jitter = Jitter(float(settings.augment)) if settings.augment < 1 else STRONG
    if body is None and layout.is_picture:
        body = ImageEncoder(layout.shape, deeper=bool(settings.augment))
        jitter = jitter or (None if settings.published else MILD)
    network: nn.Module
    project = body is None and layout.n_outputs > 2 * MAX_AXES
    if body is None:
        n_in = MAX_AXES if project else layout.n_outputs
        network = _dense(n_in, n_out, INPUT_DROPOUT if n_in > NARROW_TABLE else 0.0)
    else:
        head = nn.Linear(_output_width(body, layout.input_shape, f"encoder of {view!r}"), n_out)
        network = nn.Sequential(body, nn.Flatten(), head)
    return Encoder(network, layout, reader.n_covariates, n_shared, n_latents, project, jitter)


def _decoder(settings: Settings, recipe: Recipe, reader: Reader, view: str) -> Decoder:
    layout, n_latents = reader.layouts[view], recipe.n_shared + settings.n_private
    copies = 2 if settings.published and layout.likelihood.has_noise else 1
    hint = ": the means, then the variances" if copies == 2 else ""
    network = _users_decoder(settings, view, copies * layout.n_outputs, n_latents, hint)
    if network is None and layout.is_picture:
        network = ImageDecoder(n_latents, layout.shape, copies)
    elif network is None:
        network = _dense(n_latents, copies * layout.n_outputs, 0.0)
    return (VarianceDecoder if copies == 2 else Decoder)(network, layout, reader.n_covariates)


def _dense(n_in: int, n_out: int, input_dropout: float) -> Dense:
    return Dense(n_in, n_out, 256 if max(n_in, n_out) > 64 else 64, (input_dropout, HIDDEN_DROPOUT))


def _flat(layout: Layout) -> tuple[int]:
    return (layout.n_features,)


def _users_decoder(
    settings: Settings, view: str, n_out: int, n_latents: int, hint: str = ""
) -> nn.Module | None:
    if view not in settings.decoders:
        return None
    network = copy.deepcopy(settings.decoders[view])
    if (width := _output_width(network, (n_latents,), f"decoder of {view!r}")) != n_out:
        raise ValueError(
            f"The decoder of view {view!r} gives {width} numbers a row, but must give "
            f"{n_out}{hint}."
        )
    return network


@torch.no_grad()
def _output_width(network: nn.Module, shape: tuple[int, ...], role: str) -> int:
    try:
        return int(network.cpu().eval()(torch.zeros(2, *shape))[0].numel())
    except Exception as error:
        error.add_note(f"The {role} must be an nn.Module that takes rows of shape {shape}.")
        raise
