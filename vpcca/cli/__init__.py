"""The ``vpcca`` command."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Sequence

from vpcca.cli.arguments import make_parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command and return its exit status."""
    arguments = make_parser().parse_args(argv)
    try:
        with warnings.catch_warnings():
            for library_upkeep in (FutureWarning, DeprecationWarning):
                warnings.simplefilter("ignore", library_upkeep)
            warnings.showwarning = lambda message, *_: _say("warning", message)
            from vpcca.cli import commands  # only now, so that --help need not wait for torch

            getattr(commands, arguments.command)(arguments)
    except KeyboardInterrupt:
        _say("error", "Interrupted.")
        return 130
    except Exception as error:
        _say("error", _describe(error))
        return 1
    return 0


def _describe(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}."
    if isinstance(error, ValueError | TypeError | OSError | ImportError):
        return str(error)
    return f"{type(error).__name__}: {error}"


def _say(kind: str, message: object) -> None:
    print(f"vpcca: {kind}: {' '.join(str(message).split())}", file=sys.stderr)
