"""The roofline plots: a dot for each call under the line of the device's best rates, on logarithmic axes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from op_test_base.formats.timings import BYTES, Timing
from op_test_base.report.markup import Markup, anchor, tag
from op_test_base.report.plot import Axis, Dot, Series, plot
from op_test_base.tools.bench import figures
from op_test_base.tools.bench.roofline import Roofline

Point = tuple[float, float]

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
    across = _decades([x for _, (x, _) in dots], x_unit, name)
    up = _decades(
        [y for _, (_, y) in dots] + [roof(10.0 ** across.span[1]) for roof in roofs.values()], y_unit
    )
    calls = [
        Dot(math.log10(x), math.log10(y), timing.description, f"#{anchor('calls', timing.kernel)}")
        for timing, (x, y) in dots
    ]
    series, labels, (first, last) = [Series(calls[::-1])], [], across.span
    # A roof may have a step at any of the calls.
    steps = sorted(
        {*(10.0 ** (first + (last - first) * step / 100) for step in range(101)), *(x for _, (x, _) in dots)}
    )
    for label, roof in roofs.items():
        line = [Dot(math.log10(x), math.log10(roof(x))) for x in steps if roof(x) >= 10.0 ** up.span[0]]
        series.append(Series(line, "roof", is_joined=True))
        labels.append(line[-1]._replace(title=label))
    costliest: dict[str, Dot] = {}
    for (timing, _), dot in zip(dots, calls):
        costliest.setdefault(timing.kernel, dot._replace(title=timing.kernel))
    return plot(title, across, up, series, labels + list(costliest.values())[:_LABELLED])


def _decades(values: Sequence[float], unit: str, title: str = "") -> Axis:
    first = math.floor(math.log10(min(values)))
    powers = range(first, max(first + 1, math.ceil(math.log10(max(values)))) + 1)
    shown = powers[:: math.ceil(len(powers) / _MOST_TICKS)]
    ticks = {
        float(power): figures.amount(10.0**power, unit) if unit else f"{10.0**power:g}" for power in shown
    }
    return Axis(ticks, (powers[0], powers[-1]), title)
