"""What tells one fit from another: for a checkpoint, and for processes that fit together."""

from __future__ import annotations

import math
import re
from typing import Any, NamedTuple

import torch

from vpcca.data import Dataset
from vpcca.model.batch import rows_per_chunk, total_outputs

INCIDENTAL = "device", "progress", "warm_start"


class Identity(NamedTuple):
    settings: dict[str, str]
    checksums: list[float]

    def difference(self, other: Identity) -> str | None:
        """What ``other`` has in place of what this has, or None if they are the same fit."""
        for name, text in other.settings.items():
            if self.settings.get(name) != text:
                return f"another {name}"
        same_data = all(map(is_same_checksum, self.checksums, other.checksums))
        return None if same_data else "other data"


def identify(estimator: Any, data: Dataset, start: Any) -> Identity:
    settings = {"estimator": type(estimator).__name__, **estimator.get_params(deep=False)}
    settings["start"] = None if start is None else len(start.history_)
    texts = {
        name: re.sub(r" at 0x\w+", "", repr(value))
        for name, value in settings.items()
        if name not in INCIDENTAL
    }
    # Even and odd rows apart, so that their order counts too.
    return Identity(texts, [checksum(data.subset(slice(first, None, 2))) for first in (0, 1)])


def checksum(data: Dataset) -> float:
    """A positive number that changes with the cells and their pairing, but not the rows' order."""
    total = float(len(data))
    for batch in data.batches(rows_per_chunk(total_outputs(data.schema.layouts))):
        rows = torch.cat([*(view.values for view in batch.views.values()), batch.covariates], 1)
        total += (rows @ torch.arange(rows.shape[1]).cos()).double().square().sum().item()
    return total


def is_same_checksum(first: float, second: float) -> bool:
    return math.isclose(first, second, rel_tol=1e-6)
