"""What surrounds any computation: its device, its random numbers and its isolation from others."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import pyro
import torch
from sklearn.utils import check_random_state

RandomState = int | np.random.RandomState | None


def choose_device(choice: str | torch.device | None) -> torch.device:
    """The device that was asked for, or else CUDA when it is present."""
    if choice is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    device = torch.device(choice)
    if device.type == "cuda" and not torch.cuda.is_available():
        raise ValueError(f"device={choice!r} was asked for, but torch finds no CUDA device.")
    return device


def as_seed(random_state: RandomState) -> int:
    """A seed for torch or NumPy. None takes fresh entropy, and leaves global generators alone."""
    source = np.random.RandomState() if random_state is None else check_random_state(random_state)
    return int(source.randint(2**31))


@contextmanager
def isolated(seed: int) -> Iterator[None]:
    """Run with torch seeded, an empty parameter store and validation off; then put all back."""
    unchecked = pyro.settings.context(
        validate_distributions_pyro=False,
        validate_distributions_torch=False,
        validate_poutine=False,
        validate_infer=False,
    )
    gpus = range(torch.cuda.device_count())
    with torch.random.fork_rng(devices=gpus), pyro.get_param_store().scope(), unchecked:
        torch.manual_seed(seed)
        yield
