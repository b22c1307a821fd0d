"""From the prior that a user gives for a site to a distribution of the site's shape."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Iterable
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.poutine.messenger import Messenger
from torch import Tensor, nn
from torch.distributions import Distribution, constraints, transform_to

PriorChoice = Distribution | Callable[[torch.Size], Distribution]

NORMAL_IQR = 1.349


def check_names(given: Iterable[str] | None, known: Collection[str], kind: str) -> None:
    """Raise if a site or view that the user named does not exist."""
    for name in given or ():
        if name not in known:
            raise ValueError(f"Unknown {kind} {name!r}. Choose from: {', '.join(known)}.")


def with_event_shape(prior: Any, shape: torch.Size, site: str) -> Distribution:
    """``prior`` as one distribution over ``shape``. A scalar one applies to each coordinate."""
    if not isinstance(
        prior, dist.TorchDistribution | dist.torch_distribution.TorchDistributionMixin
    ):
        raise TypeError(
            f"The prior of {site!r} must be a distribution from pyro.distributions, or a callable "
            f"that takes the site's shape and returns one. Got {type(prior).__module__}."
            f"{type(prior).__name__}."
        )
    own = prior.batch_shape + prior.event_shape
    # Under a plate of particles, the prior's own sites give it further axes in front.
    outer = own[: -len(shape)] if poutine.runtime.get_plates() else torch.Size()
    own = own[len(outer) :]
    n_batch = len(shape) - len(prior.event_shape)
    fits = len(own) <= len(shape) and prior.event_shape == shape[n_batch:]
    if not fits or any(a not in (1, b) for a, b in zip(own[::-1], shape[::-1], strict=False)):
        raise ValueError(
            f"The prior of {site!r} has shape {tuple(own)}, but the site has shape {tuple(shape)}."
        )
    return prior.expand(outer + shape[:n_batch]).to_event(n_batch)


def coordinatewise(prior: Distribution) -> Distribution:
    """The distribution inside any `Independent` wrappers."""
    while isinstance(prior, torch.distributions.Independent):
        prior = prior.base_dist
    return prior


def is_normal(prior: Any) -> bool:
    """Whether this is a fixed Normal with independent coordinates."""
    return isinstance(coordinatewise(prior), torch.distributions.Normal)


def innermost_support(prior: Any) -> constraints.Constraint:
    """The support of one coordinate."""
    support = prior.support
    while hasattr(support, "base_constraint"):
        support = support.base_constraint
    return support


def moved(value: Any, device: torch.device) -> Any:
    """A distribution with float32 tensors on ``device``, since distributions have no ``.to()``."""
    if isinstance(value, Tensor):
        return value.to(device, torch.float32 if value.is_floating_point() else None)
    if isinstance(value, list):
        return [moved(item, device) for item in value]
    if isinstance(value, Distribution | torch.distributions.Transform):
        value = copy.copy(value)
        vars(value).update({name: moved(part, device) for name, part in vars(value).items()})
    return value


class SitePrior(nn.Module):
    """The prior of one site: a fixed distribution, or a callable with sites or weights of its own.

    Calling it runs the callable's `pyro.sample` statements and returns the site's distribution.
    ``hyperpriors`` lists those statements. What the callable makes with `pyro.param` is kept here
    and not in the global store. ``prefix`` goes before its names, for a callable used twice.
    """

    given: PriorChoice

    def __init__(self, site: str, choice: PriorChoice, shape: Iterable[int], prefix: str = ""):
        super().__init__()
        self.site, self.shape, self.prefix = site, torch.Size(shape), prefix
        self.is_fixed = isinstance(choice, Distribution) or not callable(choice)
        vars(self)["given"] = choice  # the user's own object, which is never trained
        self.choice: Any = copy.deepcopy(choice) if isinstance(choice, nn.Module) else choice
        self.anchor: Tensor
        self.register_buffer("anchor", torch.zeros(()), persistent=False)
        self._cache: dict[torch.device, Distribution] = {}

        with pyro.get_param_store().scope(), poutine.block(), _Prefix(prefix):
            nodes = poutine.trace(self._distribution).get_trace().nodes
        self.ties_coordinates = bool(coordinatewise(nodes["_RETURN"]["value"]).event_shape)
        found = {node["name"]: node for node in nodes.values()}
        self.hyperpriors: dict[str, dist.TorchDistribution] = {
            name: node["fn"]
            for name, node in found.items()
            if node["type"] == "sample"
            and not node["is_observed"]
            and not poutine.util.site_is_subsample(node)
        }
        parameters = {name: node for name, node in found.items() if node["type"] == "param"}
        self.constraints = {
            name: node["kwargs"].get("constraint", constraints.real)
            for name, node in parameters.items()
        }
        self.unconstrained = nn.ParameterList(
            transform_to(self.constraints[name]).inv(node["value"].detach()).clone()
            for name, node in parameters.items()
        )

    def forward(self) -> Distribution:
        device = self.anchor.device
        if self.is_fixed:
            if device not in self._cache:
                self._cache[device] = moved(self._distribution(), device)
            return self._cache[device]
        # The block keeps `SVI` from looking for these weights in the store.
        hide_weights = poutine.block(hide_types=["param"])
        with hide_weights, poutine.substitute(data=self.learned()), _Prefix(self.prefix), device:
            return self._distribution()

    def learned(self) -> dict[str, Tensor]:
        """The current value of each `pyro.param` of the callable."""
        pairs = zip(self.constraints.items(), self.unconstrained, strict=True)
        return {name: transform_to(constraint)(value) for (name, constraint), value in pairs}

    @torch.no_grad()
    def set_learned(self, **values: Tensor) -> None:
        for (name, constraint), kept in zip(
            self.constraints.items(), self.unconstrained, strict=True
        ):
            kept.copy_(transform_to(constraint).inv(values[name.removeprefix(self.prefix)]))

    @torch.no_grad()
    def center_and_spread(self) -> tuple[Tensor, Tensor]:
        """Each coordinate's mean and standard deviation, or robust ones where those are unknown."""
        with poutine.block():
            # A prior with sites of its own is measured at their typical values.
            tries = [finite_moments(self()) for _ in range(31 if self.hyperpriors else 1)]
            if 2 * len(found := [torch.stack(x) for x in tries if x]) > len(tries):
                mean, variance = torch.stack(found).median(0).values
                return mean, variance.sqrt()
            draws = torch.cat([self().sample((16,)) for _ in range(256)])
        low, median, high = draws.quantile(draws.new_tensor([0.25, 0.5, 0.75]), dim=0)
        return median, (high - low) / NORMAL_IQR

    def _distribution(self) -> Distribution:
        prior = self.choice if self.is_fixed else self.choice(self.shape)
        return with_event_shape(prior, self.shape, self.site)


def finite_moments(prior: Distribution) -> tuple[Tensor, Tensor] | None:
    """The mean and variance, if the distribution has them and can tell them."""
    try:
        mean, variance = prior.mean, prior.variance
    except NotImplementedError:
        return None
    return (mean, variance) if variance.isfinite().all() and mean.isfinite().all() else None


class _Prefix(Messenger):
    def __init__(self, prefix: str) -> None:
        self.prefix = prefix

    def _pyro_sample(self, message: dict[str, Any]) -> None:
        message["name"] = self.prefix + message["name"]

    _pyro_param = _pyro_sample
