"""The container: one safetensors file with a JSON document in its header, written atomically."""

from __future__ import annotations

import json
import os
import secrets
import shutil
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

FORMAT, VERSION = "vpcca", 2


def require_folder(path: Path) -> None:
    if not path.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path.name}: there is no folder {path.parent}.")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A temporary file that takes the place of ``path`` once the block ends without error."""
    path = path.resolve()
    require_folder(path)
    partial = path.with_name(f".vpcca-{secrets.token_hex(6)}.partial")
    try:
        partial.touch()
        if path.is_file():
            shutil.copymode(path, partial)
        yield partial
        with partial.open("r+b") as file:
            os.fsync(file.fileno())
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def write(path: Path, document: Any, tensors: Mapping[str, Tensor]) -> None:
    # Copies, since safetensors refuses tensors that share memory or are not contiguous.
    tensors = {
        name: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in tensors.items()
    }
    text = json.dumps(document, allow_nan=False, separators=(",", ":"))
    header = {
        "format": FORMAT,
        "version": str(VERSION),
        "document": text,
        "crc32": _checksum(text, tensors),
    }
    with replacing(path) as partial:
        partial.write_bytes(safetensors.torch.save(tensors, header))


def read(path: Path) -> tuple[Any, dict[str, Tensor], int]:
    """The document, the tensors and the format's version."""
    with path.open("rb") as file:
        start = file.read(64)
    try:
        with safe_open(path, "pt") as file:
            header = file.metadata() or {}
            _check_format(path, header)
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        if start[8:].startswith(b'{"'):
            raise ValueError(f"{path} is cut off or damaged ({error}).") from None
        raise ValueError(f"{path} is {'not' if start else 'empty, not'} a vpcca fit.") from None
    text = header.get("document", "")
    if header.get("crc32") != _checksum(text, tensors):
        raise ValueError(f"{path} is damaged: its contents do not match their checksum.")
    return json.loads(text), tensors, int(header["version"])


def _check_format(path: Path, header: Mapping[str, str]) -> None:
    version = header.get("version", "")
    if header.get("format") != FORMAT or not version.isdecimal():
        raise ValueError(f"{path} is a safetensors file, but not a vpcca fit.")
    if int(version) > VERSION:
        raise ValueError(
            f"{path} has format version {version}, from a newer vpcca. This one reads up to "
            f"version {VERSION}: upgrade it."
        )


def _checksum(text: str, tensors: Mapping[str, Tensor]) -> str:
    total = zlib.crc32(text.encode())
    for name in sorted(tensors):
        if tensors[name].numel():
            total = zlib.crc32(tensors[name].reshape(-1).view(torch.uint8).numpy().data, total)
    return f"{total:08x}"
