"""From the contents of an older file to what the present version would have written."""

from __future__ import annotations

from typing import Any

from torch import Tensor


def from_version_1(
    fit: Any, weights: dict[str, Tensor]
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The weights and the recipe. Every deep fit had the per-view guide, with no flow."""
    if "model.correlation_logits" not in weights:
        return weights, {}
    layouts = fit.schema_.layouts.values()
    own_networks = fit.encoders or fit.decoders or any(layout.is_picture for layout in layouts)
    tie = fit.tie_correlations
    recipe = {
        "guide": "per_view",
        "n_shared": weights["model.correlation_logits"].shape[1],
        "tie_correlations": bool(len(layouts) < 3 or own_networks) if tie is None else tie,
        "epochs": max(len(fit.history_), 1),
        "learning_rate": fit.learning_rate,
    }
    return {name: x for name, x in weights.items() if name != "guide.linear_checksum"}, recipe
