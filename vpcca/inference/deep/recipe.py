"""Every automatic choice of a deep fit, made in one place."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from numbers import Integral, Real
from typing import Any, NamedTuple

from torch import nn
from torch.distributions import Distribution

from vpcca.inference.svi import parts_of_epoch
from vpcca.model.batch import Layout, total_outputs
from vpcca.model.likelihoods import Normal
from vpcca.model.priors import PriorChoice, check_names, is_normal

GUIDES = "joint", "per_view"
PAPER_SHARED = 30
MIN_EPOCHS, MAX_EPOCHS = 3, 200
MIN_HELD_OUT, MAX_HELD_OUT, HELD_OUT_CELLS = 4, 1500, 2**23
ROWS_PER_COLUMN = 10  # with fewer, a table's covariance is noisy and networks learn it by heart
WIDE = 512  # columns
STEP_CELLS = 2000  # wider rows get fewer steps
AUGMENTED_VARIETY = 2.3  # plain rows that an augmented one is worth
MUON_ROWS = 2000  # for each epoch: on fewer, Muon overfits before image decoders have learned


class Settings(NamedTuple):
    """What the user chose. `vpcca.DeepPCCA` describes each."""

    n_shared: int | None
    n_private: int
    priors: Mapping[str, PriorChoice]
    encoders: Mapping[str, nn.Module]
    decoders: Mapping[str, nn.Module]
    primary_view: str | None
    agreement: float
    tie_correlations: bool | None
    augment: bool | float
    published: bool
    max_epochs: int | None
    batch_size: int
    learning_rate: float
    num_particles: int
    recipe: Mapping[str, Any]


@dataclass(frozen=True)
class Recipe:
    """What a deep fit chose for itself. ``DeepPCCA(recipe={name: value})`` overrides any part."""

    # The programs.
    guide: str  # "joint" for tables, or "per_view"
    n_shared: int
    curved: bool = True  # whether the decoders are trained networks, or the linear start itself
    moved: bool = True  # whether the joint guide has a network
    flexible: bool = False  # whether training may take the linear parts far from their start
    reads_cells: bool = True  # whether that network sees the cells, or only the linear posterior
    modes: int = 4  # of the joint guide, in a row with holes
    whole_rows: bool = True  # whether rows without holes are many enough for a network of their own
    blend: float = 0.0  # the sample covariance's share in the linear start
    caution: float = 0.0  # the ridge that shrinks W_m in the linear start
    width: int = 128  # of a table's hidden layers
    dropout: float = 0.0
    tie_correlations: bool = False
    clusters: int = 0  # of the learned prior on φ, where the user gave no prior
    flow: bool = False  # whether an image's decoder begins with a flow
    # Their training.
    held_out: int = 0  # rows
    epochs: int = MIN_EPOCHS
    agreement_epochs: int = 0  # the first of those, in which the encoders train alone
    learning_rate: float = 0.0
    muon: float = 0.0  # Muon's rate as a multiple of that, or 0 for AdamW alone
    weight_decay: float = 0.05
    predictive: bool = False  # whether forecasts of hidden cells come before the density
    clip: float = 0.0  # the longest gradient of one row's loss, or 0 for any
    annealing: float = 1.0  # the weight at which the ELBO's KL terms start


def check_overrides(overrides: Any) -> None:
    if not isinstance(overrides, Mapping):
        raise TypeError(f"recipe must be a dict, such as {{'curved': True}}, not {overrides!r}.")
    kinds = {field.name: field.type for field in fields(Recipe)}
    check_names(overrides, kinds, "part of the recipe")
    for name, value in overrides.items():
        if name == "guide":
            check_names([value], GUIDES, "guide")
            continue
        kind = {"bool": bool, "int": Integral, "float": Real}[str(kinds[name])]
        least = 1 if name in ("n_shared", "width", "modes", "epochs", "annealing") else 0
        most = 1 if name in ("blend", "dropout") else math.inf
        if not isinstance(value, kind) or not least <= float(value) < most:  # type: ignore[arg-type]
            span = "" if kind is bool else f" in [{least}, {most})"
            raise ValueError(
                f"recipe[{name!r}] must be of type {kinds[name]}{span}, not {value!r}."
            )


def choose_guide(settings: Settings, layouts: Mapping[str, Layout]) -> str:
    """Eq. 9 and a tied ρ are parts of the per-view guide, so asking for them chooses it."""
    has_images = any(layout.is_picture for layout in layouts.values())
    asked = settings.published or settings.primary_view or settings.tie_correlations
    guide = settings.recipe.get("guide", "per_view" if has_images or asked else "joint")
    if asked and guide == "joint":
        raise ValueError("published, primary_view and tie_correlations need the per_view guide.")
    return str(guide)


def fixed_n_shared(settings: Settings) -> int | None:
    """The user's number, or the size of their prior, or the one that their decoders expect."""
    if n_shared := settings.recipe.get("n_shared", settings.n_shared):
        return int(n_shared)
    prior = settings.priors.get("phi")
    if isinstance(prior, Distribution) and (shape := prior.batch_shape + prior.event_shape):
        return int(shape[-1])
    return PAPER_SHARED if settings.decoders else None


def needs_networks(settings: Settings, layouts: Mapping[str, Layout]) -> bool:
    """Whether the closed form is no fit of this model, however straight the data is."""
    return bool(settings.decoders) or any(
        type(x.likelihood) is not Normal for x in layouts.values()
    )


def has_few_rows(layouts: Mapping[str, Layout], n_rows: int) -> bool:
    return n_rows < ROWS_PER_COLUMN * total_outputs(layouts)


def for_tables(
    settings: Settings, layouts: Mapping[str, Layout], n_rows: int, curved: bool, n_shared: int
) -> Recipe:
    """The linear start supplies ``blend`` and ``caution``, and ``n_shared`` once it is known."""
    few, width = has_few_rows(layouts, n_rows), total_outputs(layouts)
    gaussian = all(map(is_normal, settings.priors.values())) and not gives_loadings(settings)
    moved = curved or bool(settings.encoders) or needs_networks(settings, layouts) or not gaussian
    # More rows repay more steps, and so does a function of more latents.
    steps = min(18 * n_rows**0.5 * min(max(n_shared / 7, 1), 2.5), 8000)
    steps = (800 if few else steps) if curved else 400 * moved
    recipe = Recipe(
        guide="joint",
        n_shared=n_shared,
        curved=curved,
        moved=moved,
        reads_cells=curved and not few and width <= WIDE,
        dropout=0.2 if few else 0.0,
        flexible=moved and not few and width <= WIDE,
        modes=1 if few else 4,
        held_out=_held_out(0.1, n_rows, width) if moved else 0,
        epochs=_epochs(settings, 0.9 * n_rows, steps * min(STEP_CELLS / width, 1)),
        learning_rate=settings.learning_rate * (0.5 if few else 1),
        muon=2.0,
        weight_decay=0.1 if few else 0.01,
        predictive=curved and few,
        clip=20.0,
        annealing=2.0 if curved and not few else 1.0,
    )
    return replace(recipe, **settings.recipe)


def for_images(
    settings: Settings, layouts: Mapping[str, Layout], n_rows: int, n_shared: int
) -> Recipe:
    has_images, width = any(x.is_picture for x in layouts.values()), total_outputs(layouts)
    variety = AUGMENTED_VARIETY if settings.augment and has_images else 1.0
    held_out = _held_out(0.15, n_rows, width)
    epochs = _epochs(settings, n_rows - held_out, variety * 3500 * min(STEP_CELLS / width, 1))
    agrees = bool(settings.agreement) and len(layouts) > 1 and not settings.published
    recipe = Recipe(
        guide="per_view",
        n_shared=n_shared,
        tie_correlations=settings.published or settings.tie_correlations is not False,
        clusters=min(n_rows // 50, 20) if agrees and has_images else 0,
        flow=has_images and settings.n_private > 1 and not settings.published,
        held_out=held_out,
        epochs=epochs,
        agreement_epochs=epochs // 7 if agrees else 0,
        learning_rate=settings.learning_rate,
        muon=float(variety * (n_rows - held_out) >= MUON_ROWS * epochs),
    )
    return replace(recipe, **settings.recipe)


def for_going_on(earlier: Recipe, fresh: Recipe, settings: Settings, most: int | None) -> Recipe:
    """The earlier fit's programs, and a gentle run of at most ``most`` epochs."""
    recipe = replace(
        earlier,
        held_out=fresh.held_out,
        epochs=min(fresh.epochs, most or fresh.epochs),
        agreement_epochs=0,
        learning_rate=fresh.learning_rate / 4,
        muon=fresh.muon if fresh.guide == "joint" else 0.0,
        annealing=1.0,
    )
    return replace(recipe, **settings.recipe)


def gives_loadings(settings: Settings) -> bool:
    return any(site.startswith("loadings") for site in settings.priors)


def _held_out(share: float, n_rows: int, width: int) -> int:
    count = min(int(share * n_rows), MAX_HELD_OUT, max(HELD_OUT_CELLS // width, 256))
    return count if count >= MIN_HELD_OUT else 0


def _epochs(settings: Settings, n_rows: float, steps: float) -> int:
    """The user's epochs, or enough for ``steps``, with each of `parts_of_epoch` counted as one."""
    parts = parts_of_epoch(n_rows, settings.batch_size)
    if settings.max_epochs:
        return settings.max_epochs * parts
    epochs = steps * parts / math.ceil(n_rows / settings.batch_size)
    return max(min(int(epochs), MAX_EPOCHS), MIN_EPOCHS)
