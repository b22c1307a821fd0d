"""Saving and loading an estimator."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

import vpcca
from vpcca.data import Schema
from vpcca.inference.runtime import isolated
from vpcca.model import ranks
from vpcca.saving import files
from vpcca.saving.codec import NotData, Own, decode, encode
from vpcca.saving.migrations import from_version_1

ESTIMATORS = ("DeepPCCA", "SparsePCCA")
MAY_HOLD_CODE = ("priors", "likelihoods", "encoders", "decoders")
WEIGHTS = "weights/"


def save(fit: Any, path: str | PathLike[str]) -> None:
    """Write a fitted estimator to one file. If that fails, a file already there is unharmed."""
    check_is_fitted(fit)
    name = type(fit).__name__
    if name not in ESTIMATORS or type(fit) is not getattr(vpcca, name):
        raise TypeError(f"Only {' and '.join(ESTIMATORS)} can be saved, not the subclass {name}.")
    # The weights belong to the settings that made them, whatever `set_params` did afterwards.
    settings, own = _without_code(fit._fitted_settings)
    changed = {
        key: value
        for key, value in fit.get_params(deep=False).items()
        if value is not fit._fitted_settings[key] and _is_data(value)
    }
    contents = {
        "settings": settings,
        "changed_settings": changed,
        "schema": _schema_without_code(fit.schema_, own),
        "recipe": fit._choices(),
        "history": fit.history_,
        "converged": fit.converged_,
        "output": getattr(fit, "_sklearn_output_config", {}).get("transform"),
    }
    tensors = {WEIGHTS + key: tensor for key, tensor in fit._state().items()}
    document = {
        "estimator": name,
        "written_by": vpcca.__version__,
        "needs": [[*place, kind] for place, kind in own.items()],
        **{key: encode(value, tensors) for key, value in contents.items()},
    }
    if ranks.rank() == 0:
        files.write(Path(path).expanduser(), document, tensors)


def load(
    path: str | PathLike[str],
    *,
    device: str | None = None,
    priors: Mapping[str, Any] | None = None,
    likelihoods: Mapping[str, Any] | None = None,
    encoders: Mapping[str, Any] | None = None,
    decoders: Mapping[str, Any] | None = None,
) -> Any:
    """The estimator that ``fit.save(path)`` wrote. No code in the file is run, as it holds none.

    Parameters
    ----------
    device
        Where to put the model. By default, where it was fitted if that exists here.
    priors, likelihoods, encoders, decoders
        Your own callables, classes and networks, under the names they had in the fit. A network
        may be untrained: a copy of it gets the saved weights.
    """
    path = Path(path).expanduser()
    document, tensors, version = files.read(path)
    handed = dict(zip(MAY_HOLD_CODE, (priors, likelihoods, encoders, decoders), strict=True))
    own = {Own((kind, key)): v for kind, by in handed.items() for key, v in (by or {}).items()}
    try:
        needs = {Own((setting, key)): kind for setting, key, kind in document["needs"]}
        if own.keys() == needs.keys():
            fit, changed = _unfitted(document, tensors, own)
    except (AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is not a fit that this vpcca can read: {error}.") from error
    _require_same(path, needs, own)

    fit.device = device or _if_present(fit.device)
    weights = {k.removeprefix(WEIGHTS): v for k, v in tensors.items() if k.startswith(WEIGHTS)}
    try:
        with isolated(0):
            if version == 1:
                fit._restore(*from_version_1(fit, weights))
            else:
                fit._restore(weights, decode(document["recipe"], tensors, {}))
    except (KeyError, RuntimeError, TypeError) as error:
        cause = "what was handed to load" if own else "the model that it describes"
        raise ValueError(f"The weights in {path} do not match {cause}. {error}") from error
    fit._fitted_settings = fit.get_params(deep=False)
    return fit.set_params(**{key: value for key, value in changed.items() if key != "device"})


def _unfitted(
    document: Any, tensors: Mapping[str, Tensor], own: Mapping[Own, Any]
) -> tuple[Any, dict[str, Any]]:
    """The estimator with all but its weights, and the settings changed since it was fitted."""

    def part(key: str) -> Any:
        return decode(document[key], tensors, own)

    if document["estimator"] not in ESTIMATORS:
        raise ValueError(f"it names the unknown estimator {document['estimator']!r}")
    fit = getattr(vpcca, document["estimator"])(**part("settings"))
    fit.schema_, fit.history_, fit.converged_ = part("schema"), part("history"), part("converged")
    return fit.set_output(transform=part("output")), part("changed_settings")


def _is_data(value: Any) -> bool:
    try:
        encode(value, {})
    except NotData:
        return False
    return True


def _without_code(settings: Mapping[str, Any]) -> tuple[dict[str, Any], dict[Own, str]]:
    """The settings with a placeholder for each of the user's own objects, and what those were."""
    settings, own = dict(settings), {}
    for setting in filter(settings.get, MAY_HOLD_CODE):
        settings[setting] = dict(settings[setting])
        for key, value in settings[setting].items():
            if not _is_data(value):
                settings[setting][key] = place = Own((setting, key))
                own[place] = getattr(value, "__name__", type(value).__name__)
    return settings, own


def _schema_without_code(schema: Schema, own: Mapping[Own, str]) -> Schema:
    views: dict[str, Any] = dict(schema.views)
    for place in own:
        if place[0] == "likelihoods":
            views[place[1]] = replace(views[place[1]], likelihood=place)
    return replace(schema, views=views)


def _require_same(path: Path, needs: Mapping[Own, str], own: Mapping[Own, Any]) -> None:
    if needs.keys() - own.keys():
        by_setting: dict[str, list[str]] = {}
        for (setting, key), kind in needs.items():
            by_setting.setdefault(setting, []).append(f"{key!r}: <your {kind}>")
        call = ", ".join(f"{name}={{{', '.join(items)}}}" for name, items in by_setting.items())
        raise ValueError(
            f"{path} was fitted with your own code, which a file does not hold. "
            f"Hand it over again: vpcca.load(path, {call})."
        )
    for setting, key in own.keys() - needs.keys():
        raise ValueError(
            f"{path} was not fitted with your own {setting}[{key!r}], so load does not take it. "
            "To change a prior, load the fit and call with_priors."
        )


def _if_present(device: str | None) -> str | None:
    """The saved device, or None, which lets the estimator choose, if this machine lacks it."""
    if device is None or (saved := torch.device(device)).type == "cpu":
        return device
    accelerator = (
        torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    )
    here = accelerator is not None and accelerator.type == saved.type
    return device if here and (saved.index or 0) < torch.accelerator.device_count() else None
