"""The classes that a file may name, and the constructor arguments that rebuild their instances."""

from __future__ import annotations

import dataclasses
import inspect
from functools import cache
from typing import Any

import pyro.distributions as dist
import torch
from torch.distributions import Distribution, transforms

from vpcca import likelihoods, priors
from vpcca.data import Schema, ViewSchema
from vpcca.data.covariates import Covariate

TRANSFORMS = (
    transforms.AffineTransform,
    transforms.ComposeTransform,
    transforms.ExpTransform,
    transforms.PowerTransform,
    transforms.SigmoidTransform,
    transforms.SoftplusTransform,
    transforms.TanhTransform,
)
# Constructor arguments that are kept under another name, and those that change no density.
ATTRIBUTES = {"base_distribution": "base_dist", "mask": "_mask"}
NOT_NEEDED = {"validate_args", "cache_size", "covariance_matrix", "precision_matrix"}


@cache
def allowed() -> dict[str, type]:
    """The allow-list, by the name that a file uses."""
    shipped = [getattr(module, name) for module in (likelihoods, priors) for name in module.__all__]
    own = [Schema, ViewSchema, Covariate, *filter(dataclasses.is_dataclass, shipped)]
    pyros = [kind for kind in vars(dist).values() if _is_distribution(kind)]
    return {
        f"{library}.{kind.__name__}": kind
        for library, kinds in (("vpcca", own), ("pyro", pyros), ("torch", TRANSFORMS))
        for kind in kinds
        if isinstance(kind, type)
    }


def _is_distribution(kind: Any) -> bool:
    is_class = isinstance(kind, type) and kind.__module__.startswith("pyro.distributions.")
    return is_class and issubclass(kind, Distribution)


def name_of(value: Any) -> str | None:
    """The listed name of exactly this value's class. A subclass may hold code, so it has none."""
    return next((name for name, kind in allowed().items() if kind is type(value)), None)


def arguments_of(value: Any) -> dict[str, Any] | None:
    """The arguments that give an equal instance, or None if they cannot be recovered."""
    if dataclasses.is_dataclass(value):
        return {f.name: getattr(value, f.name) for f in dataclasses.fields(value) if f.init}
    names = set(inspect.signature(type(value).__init__).parameters) - NOT_NEEDED - {"self"}
    if {"probs", "logits"} <= names:
        # The one that was given comes first; the other is there only if it has been computed.
        given = next((name for name in vars(value) if name in ("probs", "logits")), "logits")
        names -= {"probs", "logits"} - {given}
    try:
        arguments = {name: getattr(value, ATTRIBUTES.get(name, name)) for name in sorted(names)}
        rebuilt = type(value)(**arguments)
        faithful = not isinstance(value, Distribution) or _same_density(value, rebuilt)
    except (AttributeError, NotImplementedError, RuntimeError, TypeError, ValueError):
        return None
    return arguments if faithful else None


def _same_density(first: Distribution, second: Distribution) -> bool:
    if (first.batch_shape, first.event_shape) != (second.batch_shape, second.event_shape):
        return False
    with torch.random.fork_rng(devices=range(torch.cuda.device_count())):
        draws = first.sample((8,))
    return torch.allclose(first.log_prob(draws), second.log_prob(draws), atol=1e-5, equal_nan=True)
