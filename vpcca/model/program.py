"""A model or guide that owns its weights, and still trains under Pyro's own `SVI`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import pyro
import torch
from torch import nn

from vpcca.model.batch import Batch, Reader


class Program(nn.Module):
    """Subclasses write `run`, on tensors. Calling the program takes the user's own views."""

    def __init__(self, reader: Reader) -> None:
        super().__init__()
        self.reader = reader
        self.anchor: torch.Tensor
        self.register_buffer("anchor", torch.zeros(()), persistent=False)

    @property
    def device(self) -> torch.device:
        return self.anchor.device

    def run(self, batch: Batch, weight: float = 1.0) -> Any:
        """The Pyro program itself. ``weight`` is the number of rows that each row stands for."""
        raise NotImplementedError

    def forward(self, views: Any, covariates: Any = None, n_rows: int | None = None) -> Any:
        """Run on ``views``. If they are a minibatch, ``n_rows`` is the size of the whole set."""
        batch = self.reader(views, covariates).to(self.device)
        self._lend_parameters()
        # `Predictive` and `evaluate_loss` turn gradients off but would leave dropout on.
        with mode([self], training=self.training and torch.is_grad_enabled()):
            return self.run(batch, 1.0 if n_rows is None else n_rows / len(batch))

    def _lend_parameters(self) -> None:
        # The store is global. With `pyro.module`, a second model would find the first one's
        # weights under its names and never train, so the store is overwritten on every call.
        store = pyro.get_param_store()
        for name, parameter in self.named_parameters(prefix=f"vpcca.{type(self).__name__}"):
            if parameter.requires_grad:
                if name in store:
                    del store[name]
                store[name] = parameter
                pyro.param(name)

    def __getstate__(self) -> dict[str, Any]:
        for parameter in self.parameters():
            vars(parameter).pop("unconstrained", None)  # Pyro's weak reference cannot be pickled
        return super().__getstate__()


@contextmanager
def mode(modules: Iterable[nn.Module], training: bool) -> Iterator[None]:
    """Put modules in training or evaluation mode for a while."""
    changed = [module for module in modules if module.training != training]
    for module in changed:
        module.train(training)
    try:
        yield
    finally:
        for module in changed:
            module.train(not training)


@contextmanager
def frozen(module: nn.Module) -> Iterator[None]:
    """What is computed meanwhile gives the module's weights no gradient."""
    weights = [
        weight.requires_grad_(False) for weight in module.parameters() if weight.requires_grad
    ]
    try:
        yield
    finally:
        for weight in weights:
            weight.requires_grad_(True)


class ModulesByName(nn.ModuleList):
    """Modules looked up by view or site. `nn.ModuleDict` refuses names such as "train"."""

    def __init__(self, modules: dict[str, nn.Module]) -> None:
        super().__init__(modules.values())
        self.names = list(modules)

    def __getitem__(self, name: Any) -> Any:
        return super().__getitem__(self.names.index(name))

    def __iter__(self) -> Iterator[Any]:
        return super().__iter__()

    def items(self) -> Iterator[tuple[str, Any]]:
        return zip(self.names, self, strict=True)
