"""The roofline plots: a dot for each call under the line of the device's best rates, on logarithmic axes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from op_test_base.formats.timings import BYTES, Timing
from op_test_base.report.markup import Markup, anchor, tag
from op_test_base.tools.bench import figures
from op_test_base.tools.bench.roofline import Roofline

Point = tuple[float, float]

_WIDTH, _HEIGHT, _LEFT, _BOTTOM, _MARGIN = 540, 320, 78, 44, 14
_MOST_DOTS, _MOST_TICKS, _LABELLED = 1500, 7, 5


def plots(roofline: Roofline) -> Markup:
    costliest = sorted(roofline.timings, key=lambda each: -each.count * each.seconds)
    peaks, copying = roofline.peaks, roofline.peaks.get(BYTES, math.inf)
    computing = [
        (each, (each.operations / each.bytes, each.operations / each.seconds))
        for each in costliest
        if each.operations and each.bytes
    ]
    others = [each for each in costliest if each.bytes and not each.operations]
    moving = [
        (each, (each.bytes, each.bytes / each.seconds)) for each in others if roofline.moves_its_bytes(each)
    ]
    unshown = len(others) - len(moving)
    roofs = {
        dtype: lambda x, peak=peaks[dtype]: min(peak, copying * x)
        for dtype in dict.fromkeys(each.dtype for each, _ in computing)
        if dtype in peaks
    }
    copy = {"best": roofline.byte_rate} if BYTES in peaks else {}
    return tag(
        "div",
        _figure("Matrix products and convolutions", computing, roofs, ("operations per byte", "", "op/s")),
        _figure("All other kernels", moving, copy, ("bytes moved by the call", "B", "B/s")),
        tag("p", f"Not shown: {unshown} calls that move fewer bytes than their tensors hold, as views do.")
        if unshown
        else None,
        class_="plots",
    )


def _figure(
    title: str,
    dots: Sequence[tuple[Timing, Point]],
    roofs: dict[str, Callable[..., Any]],
    axes: tuple[str, str, str],
) -> Markup | None:
    if not dots:
        return None
    dots, (name, x_unit, y_unit) = dots[:_MOST_DOTS], axes
    across = _decades([x for _, (x, _) in dots])
    heights = [roof(10.0 ** across[-1]) for roof in roofs.values()]
    up = _decades([y for _, (_, y) in dots] + heights)

    def at(x: float, y: float) -> Point:
        right, high = (max(0, math.log10(v) - d[0]) / (d[-1] - d[0]) for v, d in ((x, across), (y, up)))
        floor = _HEIGHT - _BOTTOM
        return round(_LEFT + right * (_WIDTH - _LEFT - 2 * _MARGIN), 1), round(
            floor - high * (floor - _MARGIN), 1
        )

    (left, bottom), (right, top) = (
        at(10.0 ** across[0], 10.0 ** up[0]),
        at(10.0 ** across[-1], 10.0 ** up[-1]),
    )
    parts = [_text(name, (left + right) / 2, _HEIGHT - 6, "middle")]
    for power in across[:: math.ceil(len(across) / _MOST_TICKS)]:
        x, label = (
            at(10.0**power, 1)[0],
            figures.amount(10.0**power, x_unit) if x_unit else f"{10.0**power:g}",
        )
        parts += [
            tag("path", d=f"M{x} {top}V{bottom}", class_="grid"),
            _text(label, x, bottom + 16, "middle"),
        ]
    for power in up[:: math.ceil(len(up) / _MOST_TICKS)]:
        y, label = at(1, 10.0**power)[1], figures.amount(10.0**power, y_unit)
        parts += [tag("path", d=f"M{left} {y}H{right}", class_="grid"), _text(label, left - 6, y + 4, "end")]
    for timing, point in reversed(dots):
        dot = tag("circle", tag("title", timing.description), cx=at(*point)[0], cy=at(*point)[1], r=3.5)
        parts.append(tag("a", dot, href=f"#{anchor('calls', timing.kernel)}", tabindex=-1))
    labels = []
    for label, roof in roofs.items():
        steps = [10.0 ** (across[0] + (across[-1] - across[0]) * step / 100) for step in range(101)]
        steps = sorted({*steps, *(x for _, (x, _) in dots)})  # a roof may have a step at any of them
        line = [at(x, roof(x)) for x in steps if roof(x) >= 10.0 ** up[0]]
        parts.append(tag("polyline", points=" ".join(f"{x},{y}" for x, y in line), class_="roof"))
        labels.append((label, line[-1]))
    first_dots = {timing.kernel: at(*point) for timing, point in reversed(dots)}
    named = list(dict.fromkeys(timing.kernel for timing, _ in dots))[:_LABELLED]
    parts += _apart([*labels, *((kernel, first_dots[kernel]) for kernel in named)])
    drawing = tag(
        "svg", parts, viewBox=f"0 0 {_WIDTH} {_HEIGHT}", role="img", aria_label=title, class_="plot"
    )
    return tag("figure", tag("figcaption", title), drawing)


def _decades(values: Sequence[float]) -> range:
    first = math.floor(math.log10(min(values)))
    return range(first, max(first + 1, math.ceil(math.log10(max(values)))) + 1)


def _apart(labels: Sequence[tuple[str, Point]]) -> list[Markup]:
    """Those that would not cover an earlier one."""
    placed: list[tuple[str, Point]] = []
    for label, (x, y) in labels:
        if all(abs(y - b) > 12 or abs(x - a) > 7 * max(len(label), len(other)) for other, (a, b) in placed):
            placed.append((label, (x, y)))
    return [
        _text(label, x - 5, y - 5, "end", "label")
        if x > _WIDTH / 2
        else _text(label, x + 5, y - 5, "start", "label")
        for label, (x, y) in placed
    ]


def _text(text: str, x: float, y: float, side: str, class_: str | None = None) -> Markup:
    return tag("text", text, x=x, y=y, text_anchor=side, class_=class_)
