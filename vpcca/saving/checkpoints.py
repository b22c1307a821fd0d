"""The checkpoint file, and the check that it belongs to this very fit."""

from __future__ import annotations

from os import PathLike
from pathlib import Path

import torch

import vpcca
from vpcca.estimators.identity import Identity
from vpcca.inference.checkpoints import Checkpoints, State
from vpcca.model import ranks
from vpcca.saving.files import replacing, require_folder


def open_checkpoints(
    path: str | PathLike[str], identity: Identity, seed: int
) -> tuple[Checkpoints, int]:
    """The checkpoints at ``path``, which may be none so far, and the seed of their fit."""
    path = Path(path).expanduser()
    require_folder(path)
    earlier, seed = _read(path, identity) if path.exists() else ([], seed)
    if len(set(ranks.of_all(len(earlier)))) > 1:
        raise ValueError(f"The processes find different checkpoints at {path}. Use a shared disk.")

    def write(states: list[State]) -> None:
        header = {"vpcca": _version(), "identity": tuple(identity), "seed": seed}
        with replacing(path) as partial:
            torch.save({**header, "states": states}, partial)

    return Checkpoints(write, earlier), seed


def _read(path: Path, identity: Identity) -> tuple[list[State], int]:
    advice = "Delete it, or choose another path."
    try:
        kept = torch.load(path, "cpu", weights_only=True)
        version, earlier = kept["vpcca"], Identity(*kept["identity"])
    except OSError:
        raise
    except Exception:
        raise ValueError(f"{path} is not a vpcca checkpoint, or is damaged. {advice}") from None
    if version != _version():
        raise ValueError(f"{path} was written by {version}, and this is {_version()}. {advice}")
    if cause := identity.difference(earlier):
        raise ValueError(f"{path} is the checkpoint of a fit with {cause}. {advice}")
    return kept["states"], kept["seed"]


def _version() -> str:
    return f"vpcca {vpcca.__version__} in {ranks.count()} process{'es' * (ranks.count() > 1)}"
