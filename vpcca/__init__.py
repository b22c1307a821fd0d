"""Deep and sparse probabilistic CCA on Pyro, for several views of the same rows."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vpcca.data import Views as Views
    from vpcca.estimators.deep import DeepPCCA as DeepPCCA

__version__ = "0.2.0"

# Names are imported on first use, so that `vpcca --help` need not wait for torch.
_HOMES = {
    "DeepPCCA": "estimators.deep",
    "SparsePCCA": "estimators.sparse",
    "Views": "data",
    "compare": "comparison",
    "diagnose": "diagnostics",
    "explore": "panel",
    "load": "saving",
    "probabilistic_cca": "classical",
    "report": "pages",
    "write_back": "data",
}
_MODULES = ("datasets", "likelihoods", "metrics", "plots", "preprocessing", "priors")
__all__ = [*_HOMES, *_MODULES]


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return import_module(f"vpcca.{name}")
    if name in _HOMES:
        return getattr(import_module(f"vpcca.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'vpcca' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
