"""From a model's capture, its results and its points to model.json."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterator

from op_test_base.core.result import Result
from op_test_base.core.vocabulary import Status
from op_test_base.formats import files, schema
from op_test_base.formats.captures import Capture
from op_test_base.formats.header import Environment
from op_test_base.formats.model import (
    CLASS_NAME,
    LIVE_TEST,
    Comparison,
    Divergence,
    Job,
    Loss,
    Missing,
    Point,
    Summary,
    Unjudged,
)
from op_test_base.formats.results import Run
from op_test_base.operators import facts
from op_test_base.report.verdict import some_of

_MOST_DEPTH = 50_000  # points of one step


def launches(capture: Capture) -> Counter[tuple[str, str]]:
    counts: Counter[tuple[str, str]] = Counter()
    for call in capture.calls:
        for kernel, dtype, count in call.launches():
            counts[kernel, dtype] += count
    return +counts


def missing(counts: Counter[tuple[str, str]], device: Environment) -> list[Missing]:
    return [
        Missing(kernel, dtype, count)
        for (kernel, dtype), count in sorted(counts.items(), key=lambda item: (-item[1], item[0]))
        if dtype not in (*device.kernels.get(kernel, ()), *device.kernels_from_paddle.get(kernel, ()))
        and kernel not in device.custom_operators
        and kernel not in facts.SAVES_AND_LOADS
    ]


def left_out(capture: Capture) -> dict[str, int]:
    """A call that was left out before it could launch anything counts as one launch."""
    counts: Counter[str] = Counter()
    for call in capture.calls:
        if call.left_out:
            counts[call.left_out] += sum(count for _, _, count in call.launches()) or call.count
    return dict(counts.most_common())


def total(capture: Capture) -> int:
    return sum(sum(count for _, _, count in call.launches()) or call.count for call in capture.calls)


def summary(job: Job, capture: Capture, run: Run, whole: Comparison) -> Summary:
    found = Summary(source=job.name, steps=capture.heading.steps, left_out=left_out(capture))
    found.launches, found.first_divergence = total(capture), _first_divergence(run, capture)
    found.first_step = whole.first_step
    found.wrong = sorted({kernel for result in run.results for kernel in result.at_fault})
    fell_back: Counter[tuple[str, str]] = Counter()
    unjudged: Counter[tuple[str, str, str]] = Counter()
    first, longest = found.first_divergence, 0
    for step, group in itertools.groupby(_points(job), lambda point: point.step):
        depth: list[Point] = []
        for point in group:
            fell_back.update(tuple(each.split()) for each in point.fell_back)  # type: ignore[misc]
            unjudged.update(
                {(each.kernel, each.dtype, each.reason): each.launches for each in point.unjudged}
            )
            found.judged += point.error is not None
            found.own_draws += [point.op] * (point.own_draw and point.op not in found.own_draws)
            if point.loss:
                found.losses.append(Loss(step, _finite(point.loss), _finite(point.cpu_loss)))
            elif point.op and (len(depth) < _MOST_DEPTH or point.wrong):
                depth.append(point)
        # The step that went wrong, or else the last one that is more than a script's closing lines.
        longest = max(longest, len(depth))
        if step == first.step if first and not first.replayed else len(depth) * 4 > longest:
            found.depth = depth
    found.missing = missing(launches(capture) | fell_back, run.header.environment)
    found.unjudged = [
        Unjudged(kernel, dtype, count, reason) for (kernel, dtype, reason), count in unjudged.most_common()
    ]
    return found


def gaps(found: Summary, run: Run) -> list[str]:
    """Why the model is not shown to run on the device, beyond the tests that went wrong."""
    lacking = {each.kernel for each in found.missing} | {
        name for each in run.results for name in each.missing
    }
    sentences = (
        [f"the device lacks {len(lacking)} of the model's kernels: {some_of(sorted(lacking))}"]
        if lacking
        else []
    )
    if found.unjudged and not found.first_divergence:
        sentences.append(f"{sum(each.launches for each in found.unjudged):,} of its launches were not judged")
    return sentences + [
        f"the model was not run to its end: {result.headline}"
        for result in run.results
        if _is_whole(result) and result.status in (Status.SKIPPED, Status.UNSUPPORTED)
    ]


def ran_right(run: Run) -> bool:
    """Whether the model has run to its end on the device, with no wrong call."""
    return any(
        _is_whole(each) and each.id.endswith(LIVE_TEST) and each.status is Status.PASS for each in run.results
    )


def random_kernels(capture: Capture) -> set[tuple[str, str]]:
    return {
        pair for pair in launches(capture) if pair[0] in facts.RANDOM or pair[0] in facts.RANDOM_IN_TRAINING
    }


def _is_whole(result: Result) -> bool:
    return f"::{CLASS_NAME}::" in result.id


def _first_divergence(run: Run, capture: Capture) -> Divergence | None:
    """A test of the suite knows nothing of the model, so its failure is put at the kernel's first call."""
    origins = {kernel: call.origin for call in capture.calls[::-1] for kernel, _, _ in call.launches()}
    found = [
        Divergence(
            next(iter(problem.blamed), None),
            origin.step,
            origin.where,
            origin.is_backward,
            problem.suspects,
            problem.sample,
            problem.message,
            not _is_whole(result),
        )
        for result in run.results
        for problem in result.problems
        if problem.named and (origin := problem.origin or origins.get(problem.named[0]))
    ]
    first = min(
        found, key=lambda each: (each.replayed, not each.kernel, each.step, each.backward), default=None
    )
    if first and len(shown := {each.kernel for each in found}.intersection(first.suspects)) == 1:
        first.kernel, first.suspects = shown.pop(), []
    return first


def _points(job: Job) -> Iterator[Point]:
    for _, fields in files.json_lines(job.points, may_be_cut=True) if job.points.exists() else ():
        yield schema.load(Point, fields)


def _finite(text: str) -> float | None:
    return float(text) if text and math.isfinite(float(text)) else None
