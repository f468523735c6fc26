"""What a model's run amounts to: the first wrong call, the missing kernels, and the curves."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterator, Sequence

from op_test_base.formats.model import Missing, Point, Summary, Unjudged
from op_test_base.report import markup
from op_test_base.report.markup import Markup, joined, section, tag
from op_test_base.report.plot import Axis, Dot, Series, plot
from op_test_base.report.verdict import some_of

_WIDTH = 900
_LEAST_DECADE, _MOST_DECADE = -9, 3  # of a relative error; what lies beyond is drawn on the edge
_MOST_DOTS = 1500


def lines(summary: Summary) -> Iterator[str]:
    """For the terminal."""
    yield from missing_lines(summary.missing)
    if summary.wrong:
        yield f"Wrong kernels: {', '.join(summary.wrong)}"
    yield from _unjudged_lines(summary)
    yield from _findings(summary)


def _unjudged_lines(summary: Summary) -> Iterator[str]:
    by_reason: dict[str, list[Unjudged]] = {}
    for each in summary.unjudged:
        by_reason.setdefault(each.reason, []).append(each)
    for reason, entries in by_reason.items():
        kernels = some_of(dict.fromkeys(each.kernel for each in entries))
        count = sum(each.launches for each in entries)
        yield f"Not judged: {count:,} {'launch' if count == 1 else 'launches'} of {kernels}, since {reason}."


def missing_lines(missing: Sequence[Missing]) -> Iterator[str]:
    width = max((len(each.kernel) for each in missing), default=0) + 2
    yield from ["Missing kernels, most launched first:"] * bool(missing)
    yield from (f"    {each.kernel:{width}}{each.dtype:12}{each.launches:>8,}" for each in missing)


def left_out_lines(left_out: dict[str, int], launches: int) -> Iterator[str]:
    for reason, count in left_out.items():
        yield f"{count:,} of {launches:,} launches are not replayed: {reason}."


def page(summary: Summary) -> Markup:
    rows = ((each.kernel, each.dtype, f"{each.launches:,}") for each in summary.missing)
    missing = tag("h3", "Missing kernels"), markup.table(("Kernel", "Dtype", "Launches"), rows)
    unjudged = [(each.kernel, each.dtype, f"{each.launches:,}", each.reason) for each in summary.unjudged]
    first = summary.first_divergence
    return section(
        "model",
        f"The model {summary.source}",
        (tag("p", markup.with_code(sentence)) for sentence in _findings(summary)),
        first and tag("pre", f"{first.call}\n{first.message}".strip()),
        _depth(summary),
        _losses(summary),
        missing if summary.missing else tag("p", "The device has every kernel that the model launches."),
        bool(unjudged) and tag("h3", "Launches that were not judged"),
        bool(unjudged) and markup.table(("Kernel", "Dtype", "Launches", "Reason"), unjudged),
    )


def _findings(summary: Summary) -> Iterator[str]:
    yield from left_out_lines(summary.left_out, summary.launches)
    first, drifts = summary.first_divergence, [each.drift for each in summary.depth if each.drift]
    if first:
        who = first.kernel or (f"one of {', '.join(first.suspects)}" if first.suspects else "a call")
        place = [f"step {first.step}", "backward" * first.backward, first.where]
        yield f"First wrong call: {who}, in {', '.join(filter(None, place))}."
        if first.replayed:
            yield "It went wrong in a test on drawn inputs, and not as the model itself ran."
    if summary.judged and (not first or first.replayed):
        yield f"As the model ran, all {summary.judged:,} judged calls were right on their own inputs."
    if summary.own_draws:
        yield f"{', '.join(summary.own_draws)} drew other random numbers than on the CPU, so the runs part."
    elif summary.judged and not first and any(drifts):
        yield f"Half of its results lie within {statistics.median(drifts):.1e} of those on the CPU."
    if whole := summary.first_step:
        cause = "That is rounding piled up" if whole.distance <= whole.allowed else "That is no rounding"
        yield (
            f"In the first step, {whole.result} is {whole.distance:.1e} off the CPU's. "
            f"{cause}: this model is allowed {whole.allowed:.1e}."
            if whole.distance
            else "The losses and outputs of the first step equal the CPU's."
        )
    elif summary.judged and not first:
        yield "No loss or output of the first step was compared with the CPU's."


def _depth(summary: Summary) -> Markup:
    def dots(name: str) -> list[Dot]:
        return [
            Dot(
                depth,
                min(max(math.log10(value) if value > 0 else -math.inf, _LEAST_DECADE), _MOST_DECADE),
                f"{point.op}{' backward' * point.backward}, {point.where}: {value:.1e}",
                is_marked=point.wrong and name == "error",
            )
            for depth, point in enumerate(summary.depth, 1)
            if (value := getattr(point, name)) is not None
        ]

    series = {
        "distance from the run on the CPU": dots("drift"),
        "error on the call's own inputs": dots("error"),
    }
    if not any(series.values()):
        return joined()
    top = max(0, math.ceil(max(dot.y for each in series.values() for dot in each)))
    ticks = {float(decade): f"1e{decade}" for decade in range(_LEAST_DECADE, top + 1)}
    ticks[_LEAST_DECADE] = f"≤ 1e{_LEAST_DECADE}"
    title = f"Relative error against depth, in step {summary.depth[0].step}"
    return _plot(title, "calls, in the order of the run", series, ticks, False, _phases(summary.depth))


def _phases(points: Sequence[Point]) -> list[tuple[float, str]]:
    """Where each part of the step begins. What follows its last backward call is the optimizer's."""
    backward = [at for at, point in enumerate(points, 1) if point.backward]
    judged = [at for at, point in enumerate(points, 1) if point.error is not None or point.wrong]
    starts = {"forward": 1}
    if backward:
        starts |= {"backward": backward[0], "optimizer": backward[-1] + 1}
    if judged and any(point.wrong for point in points):
        starts["judging stopped"] = min(judged[-1], len(points))
    return [(at, name) for name, at in starts.items() if at <= len(points)]


def _losses(summary: Summary) -> Markup:
    series = {
        title: [
            Dot(loss.step, value, f"step {loss.step}: {value:.7g}")
            for loss in summary.losses
            if (value := getattr(loss, name)) is not None
        ]
        for name, title in (("cpu", "CPU"), ("device", "device"))
    }
    if not (values := [dot.y for each in series.values() for dot in each]):
        return joined()
    low, span = min(values), max(values) - min(values) or abs(values[0]) or 1
    ticks = {(value := low + span * part / 4): f"{value:.4g}" for part in range(5)}
    lost = next((loss.step for loss in summary.losses if loss.device is None), None)
    title = "Loss" + (f"; in step {lost} it is not finite on the device" if lost else "")
    first = summary.first_divergence
    marks = [(first.step, "judging stopped")] if first and not first.replayed else []
    return _plot(title, "steps", series, ticks, True, marks)


def _plot(
    title: str,
    axis: str,
    series: dict[str, list[Dot]],
    ticks: dict[float, str],
    is_line: bool,
    marks: Sequence[tuple[float, str]] = (),
) -> Markup:
    last = max([*(dot.x for each in series.values() for dot in each), *(at for at, _ in marks)])
    drawn = [
        Series(_thinned(dots), look, is_line, name)
        for (name, dots), look in zip(series.items(), ("first", "second"))
    ]
    if marked := [dot for each in drawn for dot in each.dots if dot.is_marked]:
        drawn.append(Series(marked, "fail", name="the first wrong call"))
    across = Axis({1: "1", last: f"{last:,.0f}"}, (1, last), axis)
    return plot(title, across, Axis(ticks, (min(ticks), max(ticks))), drawn, width=_WIDTH, marks=marks)


def _thinned(dots: list[Dot]) -> list[Dot]:
    """The highest of each stretch, so that no peak is lost."""
    width = math.ceil(len(dots) / _MOST_DOTS) or 1
    stretches = (dots[start : start + width] for start in range(0, len(dots), width))
    return [max(stretch, key=lambda dot: (dot.is_marked, dot.y)) for stretch in stretches]
