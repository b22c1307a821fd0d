"""HTML that is safe by default: a string is text unless it was made here."""

from __future__ import annotations

from collections.abc import Iterable
from html import escape
from importlib.resources import files


class Html(str):
    """Markup, which `tag` does not escape again."""


def tag(name: str, /, *children: object, **attributes: object) -> Html:
    """An element. Write ``class_`` for ``class``."""
    opening = "".join(f' {key.rstrip("_")}="{escape(str(v))}"' for key, v in attributes.items())
    if name in ("img", "meta"):
        return Html(f"<{name}{opening}>")
    inner = "".join(part if isinstance(part, Html) else escape(str(part)) for part in children)
    return Html(f"<{name}{opening}>{inner}</{name}>")


def table(header: Iterable[object], rows: Iterable[Iterable[object]]) -> Html:
    head = tag("tr", *(tag("th", name) for name in header))
    body = (tag("tr", *(tag("td", cell) for cell in row)) for row in rows)
    return tag("table", tag("thead", head), tag("tbody", *body))


def stylesheet(name: str) -> Html:
    return tag("style", Html(files("vpcca.pages").joinpath(name).read_text("utf-8")))
