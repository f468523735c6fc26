"""The one kind of plot that pages have: dots and lines on two linear axes. Logarithms are the caller's."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from op_test_base.report.markup import Markup, tag

_HEIGHT, _LEFT, _BOTTOM, _MARGIN = 320, 78, 44, 14
_LETTER, _LINE = 7, 12  # the room that a label takes

_LEAST_SCALE = 0.85  # a narrower screen scrolls the plot, so that its labels can be read

Point = tuple[float, float]


class Dot(NamedTuple):
    x: float
    y: float
    title: str = ""  # without one, it is only a point of its line
    href: str | None = None
    is_marked: bool = False


@dataclass(frozen=True)
class Series:
    dots: Sequence[Dot]
    look: str = ""  # a class of page.css
    is_joined: bool = False
    name: str = ""  # in the legend


@dataclass(frozen=True)
class Axis:
    ticks: dict[float, str]
    span: tuple[float, float]
    title: str = ""

    def share(self, value: float) -> float:
        low, high = self.span
        return max(0.0, value - low) / (high - low or 1)


def plot(
    title: str,
    across: Axis,
    up: Axis,
    series: Sequence[Series],
    labels: Sequence[Dot] = (),
    width: int = 540,
    marks: Sequence[tuple[float, str]] = (),
) -> Markup:
    """Each of the `marks` is an upright line, with a word for what begins there."""
    left, right, top, bottom = _LEFT, width - 2 * _MARGIN, _MARGIN, _HEIGHT - _BOTTOM

    def at(x: float, y: float) -> Point:
        return round(left + across.share(x) * (right - left), 1), round(
            bottom - up.share(y) * (bottom - top), 1
        )

    parts = [_text(across.title, (left + right) / 2, _HEIGHT - 6, "middle")]
    for value, text in across.ticks.items():
        x = at(value, 0)[0]
        parts += [tag("path", d=f"M{x} {top}V{bottom}", class_="grid"), _text(text, x, bottom + 16, "middle")]
    for value, text in up.ticks.items():
        y = at(0, value)[1]
        parts += [tag("path", d=f"M{left} {y}H{right}", class_="grid"), _text(text, left - 6, y + 4, "end")]
    for row, (value, text) in enumerate(marks):
        x, y = at(value, 0)[0], top + _LINE * (1 + row % 4)
        is_late = x + _LETTER * len(text) > width
        label = _text(text, x - 4, y, "end", "label") if is_late else _text(text, x + 4, y, "start", "label")
        parts += [tag("path", d=f"M{x} {top}V{bottom}", class_="mark"), label]
    for each in series:
        points = [at(dot.x, dot.y) for dot in each.dots]
        line = tag("polyline", points=" ".join(f"{x},{y}" for x, y in points)) if each.is_joined else None
        circles = (_circle(dot, point) for dot, point in zip(each.dots, points) if dot.title)
        parts.append(tag("g", line, circles, class_=each.look or None))
    parts += _apart([(dot.title, at(dot.x, dot.y)) for dot in labels], width)
    drawing = tag(
        "svg",
        parts,
        viewBox=f"0 0 {width} {_HEIGHT}",
        role="img",
        aria_label=title,
        class_="plot",
        style=f"min-width: {round(width * _LEAST_SCALE)}px",
    )
    legend = [tag("span", f" ● {each.name}", class_=each.look) for each in series if each.name]
    shown = tag("p", tag("small", legend), class_="legend") if legend else None
    return tag("figure", tag("figcaption", title), tag("div", drawing, class_="wide"), shown)


def _circle(dot: Dot, point: Point) -> Markup:
    circle = tag("circle", tag("title", dot.title), cx=point[0], cy=point[1], r=6 if dot.is_marked else 3)
    return tag("a", circle, href=dot.href, tabindex=-1) if dot.href else circle


def _apart(labels: Sequence[tuple[str, Point]], width: int) -> list[Markup]:
    """Those that would not cover an earlier one."""
    placed: list[tuple[str, Point]] = []
    for label, (x, y) in labels:
        if all(
            abs(y - b) > _LINE or abs(x - a) > _LETTER * max(len(label), len(other))
            for other, (a, b) in placed
        ):
            placed.append((label, (x, y)))
    return [
        _text(label, x - 5, y - 5, "end", "label")
        if x > width / 2
        else _text(label, x + 5, y - 5, "start", "label")
        for label, (x, y) in placed
    ]


def _text(text: str, x: float, y: float, side: str, class_: str | None = None) -> Markup:
    return tag("text", text, x=x, y=y, text_anchor=side, class_=class_)
