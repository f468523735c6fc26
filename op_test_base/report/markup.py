"""Build HTML in which all text stays text, and the frame that every page shares."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from html import escape
from importlib.resources import files
from typing import Any
from urllib.parse import quote

from op_test_base.formats.text import published

_POLICY = "default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'"


class Markup(str):
    """Text that is HTML already. Any other is escaped."""


def joined(*children: Any) -> Markup:
    """Of text, Markup, and sequences of either. None is left out."""
    return Markup("".join(map(_child, children)))


def _child(child: Any) -> str:
    if isinstance(child, Markup):
        return child
    if isinstance(child, (str, int, float)):
        return escape(published(str(child), lines=True))
    return "" if child is None else joined(*child)


def tag(name: str, /, *children: Any, **attributes: Any) -> Markup:
    """`class_` is `class`, and `data_near` is `data-near`."""
    return Markup(f"{opening(name, **attributes)}{joined(*children)}</{name}>")


def opening(name: str, /, **attributes: Any) -> Markup:
    pairs = (
        f' {key.rstrip("_").replace("_", "-")}="{escape(published(str(value)))}"'
        for key, value in attributes.items()
        if value is not None
    )
    return Markup(f"<{name}{''.join(pairs)}>")


def anchor(kind: str, name: str) -> str:
    return f"{kind}-{quote(published(name), safe=':/')}"


def with_code(sentence: str) -> Markup:
    """Our own sentences have names between backquotes."""
    parts = re.split(r"`([^`]+)`", sentence)
    return joined(tag("code", part) if number % 2 else part for number, part in enumerate(parts))


def section(name: str, title: str, *children: Any) -> Markup:
    return tag("section", tag("h2", tag("a", title, href=f"#{name}")), *children, id=name)


def table(headings: Sequence[str], rows: Iterable[Sequence[Any]], class_: str | None = None) -> Markup:
    head = tag("thead", tag("tr", (tag("th", each, scope="col") for each in headings)))
    body = tag("tbody", (tag("tr", (tag("td", cell) for cell in row)) for row in rows))
    return tag("div", tag("table", head, body, class_=class_), class_="wide")


def lists(by_title: dict[str, list[str]]) -> Markup:
    return joined(
        (tag("h3", f"{title} ({len(lines)})"), tag("ul", (tag("li", line) for line in lines)))
        for title, lines in by_title.items()
    )


def facts(rows: Iterable[tuple[str, str]]) -> Markup:
    return tag("dl", (tag("div", tag("dt", name), tag("dd", value)) for name, value in rows))


def copyable(text: str) -> Markup:
    return tag("div", tag("pre", text), tag("button", "Copy", type="button", hidden=""), class_="copyable")


def banner(word: str, device: str, sentence: str, is_good: bool, notices: Iterable[str]) -> Markup:
    heading = tag("h1", word, " ", tag("small", f"on {device}"))
    return joined(
        tag("header", heading, tag("p", with_code(sentence)), class_="good" if is_good else "bad"),
        (tag("p", with_code(notice), class_="notice") for notice in notices),
    )


def document(title: str, body: Iterable[str]) -> Iterator[str]:
    """One file with its style and script inside. All of it reads without the script."""
    style, script = (files(__package__).joinpath(name).read_text("utf-8") for name in ("page.css", "page.js"))
    yield '<!doctype html>\n<html lang="en">\n<head>\n<meta charset="utf-8">\n'
    yield '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
    yield f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">\n'
    yield f"{tag('title', f'{title}: npu-qualify')}\n<style>{style}</style>\n</head>\n<body>\n<main>\n"
    for part in body:
        yield f"{part}\n"
    yield f"</main>\n<script>{script}</script>\n</body>\n</html>\n"
