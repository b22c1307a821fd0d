"""One input file, with the reading options that apply to it."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

from vpcca.cli.names import describes_features
from vpcca.data.labels import composed


@dataclass(frozen=True)
class Source:
    """A file to read. An option that is None is worked out from the file."""

    name: str
    path: Path
    drop: tuple[str, ...] = ()
    missing: tuple[str, ...] = ()
    features_in_rows: bool | None = None
    labels: str | None = None
    header: str | None = None
    separator: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    sheet: str | None = None

    @property
    def suffix(self) -> str:
        return _unzipped(self.path).suffix.lower()

    def drops(self, label: object) -> bool:
        return composed(label) in self.drop

    def annotates(self, heading: object) -> bool:
        """Whether this column describes the features, as featureCounts' Start and Length do."""
        return bool(self.features_in_rows) and describes_features(heading)

    def option(self, flag: str, value: object) -> str:
        """How to write an option for this file, for a message."""
        text = f"{self.name}:{value}"
        return f"--{flag} {text}" if text.replace(":", "_").isidentifier() else f"--{flag} '{text}'"


def name_and_path(argument: str) -> tuple[str, Path]:
    """From ``FILE`` or ``NAME=FILE``."""
    name, _, path = argument.partition("=")
    if name and path and not Path(argument).exists():
        return name, Path(path)
    return _unzipped(Path(argument)).stem, Path(argument)


def make_source(name: str, path: Path, arguments: Namespace, names: Collection[str]) -> Source:
    """``names`` are all the views, by which ``VIEW:VALUE`` is told from a value with a colon."""

    def last(values: Iterable[str]) -> str | None:
        return next(reversed(values_for(name, values, names)), None)

    layout = True if name in arguments.features_in_rows else None
    return Source(
        name,
        path,
        drop=composed(values_for(name, arguments.drop, names)),
        missing=values_for(name, arguments.missing, names),
        features_in_rows=False if name in arguments.samples_in_rows else layout,
        labels=last(arguments.labels),
        header=last(arguments.header),
        separator=last(arguments.separator),
        decimal=last(arguments.decimal),
        encoding=last(arguments.encoding),
        sheet=last(arguments.sheet),
    )


def values_for(name: str, values: Iterable[str], names: Collection[str]) -> tuple[str, ...]:
    """The values that apply to one view: those for every file, then its own."""
    pairs = [split_view(value, names) for value in values]
    return tuple(value for owner in (None, name) for view, value in pairs if view == owner)


def split_view(text: str, names: Collection[str]) -> tuple[str | None, str]:
    view, colon, value = text.partition(":")
    return (view, value) if colon and view in names else (None, text)


def _unzipped(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() == ".gz" else path
