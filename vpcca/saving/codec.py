"""Python values as JSON, with their arrays set aside as tensors.

None, booleans, finite numbers, strings and lists are themselves. Anything else is an object whose
one key names its kind.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from vpcca.data.labels import plain
from vpcca.saving.classes import allowed, arguments_of, name_of


class NotData(TypeError):
    """The value holds code, or is of a class that is not on the allow-list."""


class Own(tuple[str, str]):
    """Stands for the user's own object under a setting and a key, such as ("encoders", "rna")."""


def encode(value: Any, tensors: dict[str, Tensor]) -> Any:
    """The JSON form of ``value``. Its arrays are added to ``tensors``."""

    def each(items: Any) -> list[Any]:
        return [encode(item, tensors) for item in items]

    def aside(tensor: Tensor) -> str:
        name = f"data/{len(tensors)}"
        tensors[name] = tensor
        return name

    match value:
        case np.generic():
            return encode(plain(value), tensors)
        case float() if not math.isfinite(value):
            return {"float": str(value)}
        case None | bool() | int() | float() | str():
            return value
        case Own():
            return {"own": list(value)}
        case list() | range():
            return each(value)
        case tuple():
            return {"tuple": each(value)}
        case Mapping():
            return {"dict": [each(pair) for pair in value.items()]}
        case Tensor():
            return {"tensor": aside(value)}
        case np.ndarray() if value.dtype.kind in "biuf":
            return {"array": aside(torch.from_numpy(value.copy()))}
        case pd.Index():
            return {"index": each(map(plain, value))}
        case pd.DataFrame():
            return {"table": each([value.index.name, {c: _cells(value[c]) for c in value}])}
        case torch.device():
            return str(value)
        case np.random.RandomState():
            return {"random_state": each(value.get_state())}
    if (name := name_of(value)) and (arguments := arguments_of(value)) is not None:
        return {"object": [name, encode(arguments, tensors)]}
    raise NotData(f"{type(value).__name__} cannot be stored as data.")


def _cells(column: pd.Series) -> Any:
    cells = column.to_numpy()
    return cells if cells.dtype.kind in "biuf" else list(cells)


def decode(node: Any, tensors: Mapping[str, Tensor], own: Mapping[Own, Any]) -> Any:
    """Undo `encode`. The only code that runs is the constructors of allow-listed classes."""

    def each(items: Any) -> list[Any]:
        return [decode(item, tensors, own) for item in items]

    match node:
        case list():
            return each(node)
        case {"float": str(text)}:
            return float(text)
        case {"own": place}:
            return own[Own(place)]
        case {"tuple": items}:
            return tuple(each(items))
        case {"dict": pairs}:
            return dict(each(pairs))
        case {"tensor": name}:
            return tensors[name]
        case {"array": name}:
            return tensors[name].numpy()
        case {"index": labels}:
            return pd.Index(each(labels))
        case {"table": parts}:
            index_name, columns = each(parts)
            return pd.DataFrame(columns).rename_axis(index_name)
        case {"random_state": state}:
            generator = np.random.RandomState()
            generator.set_state(tuple(each(state)))
            return generator
        case {"object": [name, arguments]} if name in allowed():
            return allowed()[name](**decode(arguments, tensors, own))
        case dict():
            raise ValueError(f"it holds {str(node)[:60]}, which is not on the allow-list")
    return node
