"""What surrounds any computation: its device, its random numbers and its isolation from others."""

from __future__ import annotations

import atexit
import os
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import pyro
import torch
import torch.distributed as distributed
from sklearn.utils import check_random_state

from vpcca.model import ranks

RandomState = int | np.random.RandomState | None


def choose_device(choice: str | torch.device | None) -> torch.device:
    """The device that was asked for, or else CUDA when it is present."""
    if choice is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    device = torch.device(choice)
    if device.type == "cuda" and not torch.cuda.is_available():
        raise ValueError(f"device={choice!r} was asked for, but torch finds no CUDA device.")
    return device


def join_processes() -> None:
    """Under `torchrun`, join the other processes, unless the user's script has done so."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or not distributed.is_torchelastic_launched():
        return
    if not distributed.is_initialized():
        if torch.cuda.is_available():
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        distributed.init_process_group(
            "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
        )
        atexit.register(
            lambda: distributed.is_initialized() and distributed.destroy_process_group()
        )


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


@contextmanager
def own_noise() -> Iterator[None]:
    """Give each of several processes its own random numbers, and afterwards the same ones again."""
    if ranks.count() == 1:
        yield
        return
    seed = int(torch.randint(2**31, ()))
    with torch.random.fork_rng(range(torch.cuda.device_count())):
        torch.manual_seed(seed + ranks.rank())
        yield
