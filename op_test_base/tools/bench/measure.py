"""What a worker does for `bench`: check a test's calls in the engine, and later time them round by round."""

from __future__ import annotations

import time
import unittest
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from op_test_base.backend import current
from op_test_base.backend.errors import Caught
from op_test_base.backend.modes.guards import dygraph_on, stride_kernels
from op_test_base.core.attempt import Step
from op_test_base.core.call import Call, Case, Depth
from op_test_base.core.outcome import Outcome
from op_test_base.core.problem import call_hash
from op_test_base.core.variant import Variant
from op_test_base.core.vocabulary import Layout, Mode, Status
from op_test_base.engine.conclusion import Unproven, unseen_kernels
from op_test_base.engine.context import Context
from op_test_base.engine.executor import Executor
from op_test_base.formats import schema
from op_test_base.formats.timings import Timing
from op_test_base.operators import facts
from op_test_base.runner.collector import Task
from op_test_base.sources.checker import Checker
from op_test_base.sources.source import Source, source_of
from op_test_base.tools.bench import clock, work
from op_test_base.tools.bench.orders import Checked

_cases: dict[tuple[type, str], list[Case]] = {}  # by test, between its check and its last round


def check(test: Any) -> str:
    """As the body of a test. The answer is a list of Checked."""
    found: list[Checked] = []
    if (
        not (source := source_of(test))
        or (calls := source.timed_calls(test._context(source.subject))) is None
    ):
        raise unittest.SkipTest("only declared and captured calls are timed")
    with test._reporting():
        source.checks_names, source.expected_failure = False, None
        checker = source.open(test)
        with dygraph_on(current()):
            found += _Survey(checker, source, _cases.setdefault(_key(test), [])).all(calls)
        doubt = unseen_kernels(checker.tally)
        nothing = doubt or "its results have no elements" if found else "it has no call that runs in dygraph"
        checker.conclude(Unproven.IS_SKIPPED, doubt, nothing)
    return schema.dumps(found)


def time_round(task: Task) -> str:
    """The answer has a Reading for each Checked of the request. An empty request ends the test's rounds."""
    wanted, test, device, rounds = schema.loads(list[Checked], task.argument), task.case(), current(), []
    if not wanted:
        _cases.pop(_key(test), None)
    with dygraph_on(device):
        if wanted and _key(test) not in _cases and (source := source_of(test)):  # a fresh worker
            calls = source.timed_calls(Context(device, source.subject, watchdog=task.watchdog)) or ()
            _cases[_key(test)] = [each.case for each in _eager(calls) if isinstance(each, Call)]
        for each in wanted:
            case, timing = _allowed(_cases[_key(test)][each.position], each.makes_views), each.timing
            step = _step([timing.kernel], timing, call_hash(timing.call, "timed"), each.position)
            with task.watchdog.taking(step, timing.first_seconds or 0.0), stride_kernels(each.makes_views):
                rounds.append(
                    clock.read(partial(clock.prepared, case, device, timing.layout), each.batch, device)
                )
    return schema.dumps(rounds)


def _key(test: Any) -> tuple[type, str]:
    """Generated classes often share a name, and so their tests an id."""
    return type(test), test._testMethodName


def _step(kernels: list[str], timing: Timing, name: str, index: int) -> Step:
    variant = Variant(Mode.DYGRAPH, timing.layout, repeated=True)
    return Step(kernels, timing.dtype, timing.call, name, variant=variant, call=index)


def _allowed(case: Case, makes_views: bool) -> Case:
    return case if makes_views else replace(case, keeps_layout=False)


def _eager(calls: Iterable[Call | Outcome]) -> Iterator[Call | Outcome]:
    for each in calls:
        if isinstance(each, Outcome):
            yield each
        elif Mode.DYGRAPH in each.modes:
            yield replace(each, modes=(Mode.DYGRAPH,), warm_up=None)


class _Survey:
    """Checks each call, and measures what has to be known before its rounds."""

    def __init__(self, checker: Checker, source: Source, cases: list[Case]) -> None:
        self._checker, self._source, self._cases = checker, source, cases
        self._context, self._subject = checker.context, source.subject

    def all(self, calls: Iterable[Call | Outcome]) -> Iterator[Checked]:
        self._cases.clear()
        names = Counter[str]()
        for call in _eager(calls):
            if isinstance(call, Outcome):
                self._checker.add(call)
                continue
            position = len(self._cases)
            self._cases.append(call.case)
            names[call.description] += 1
            if self._context.attempt.isolating:
                self._checker.judge([call.at_depth(self._depth(position, call))])
            else:
                yield from self._checked(position, call, self._described(call, names[call.description]))

    def _depth(self, position: int, call: Call) -> Depth:
        """One call of each kernel is timed on views too, so it is checked on them."""
        has_views = position == 0 and self._subject.dtype == "float32" and not call.case.wrt
        return Depth.EVERY_VARIANT if has_views and not call.case.keeps_layout else Depth.ONE_MODE

    def _checked(self, position: int, call: Call, timing: Timing) -> Iterator[Checked]:
        checker, context, depth = self._checker, self._context, self._depth(position, call)
        views = context.executor.makes_views([array.dtype.name for array in call.case.inputs])
        case = _allowed(call.case, views)
        if checker.may_try(call):  # before the check, which would leave the kernel compiled
            with checker.trying(call), stride_kernels(views), Caught():
                timing.first_seconds = clock.once(
                    [clock.prepared(case, context.device)], context.device
                ).total
        *of_views, outcome = checker.judge([call.at_depth(depth)])
        timing.on_cpu = list(dict.fromkeys(name for each in outcome.dispatches for name in each.fallbacks))
        launched = dict.fromkeys(name for each in outcome.dispatches for name in each.launched)
        timing.launched = [name for name in launched if name != facts.GATHERS_VIEWS]
        timing.status = outcome.status or Status.SKIPPED
        if timing.status != Status.PASS:
            timing.first_seconds, timing.reason = None, outcome.reason
            yield Checked(timing, position)
            return
        if len(judged := [name for name in timing.launched if name in self._subject.kernels]) == 1:
            timing.kernel = judged[0]
        elif judged and not self._source.is_a_model:
            return  # its time is no single kernel's, and each of them has tests of its own
        has_views = depth is Depth.EVERY_VARIANT and not (of_views or outcome.lost)
        name, index = call_hash(context.name, timing.call), checker.tally.result.samples - 1
        for layout in _layouts(case, context.executor, self._subject.dtype) if has_views else [Layout.DENSE]:
            shown = timing if layout is Layout.DENSE else replace(timing, layout=layout, first_seconds=None)
            with (
                context.watchdog.taking(_step(self._subject.all_kernels, shown, name, index)),
                stride_kernels(views),
            ):
                yield self._surveyed(case, shown, position, views)

    def _surveyed(self, case: Case, timing: Timing, position: int, views: bool) -> Checked:
        device, started = self._context.device, time.perf_counter()
        launch = clock.prepared(case, device, timing.layout)
        timing.peak_memory = clock.peak_memory(launch, device)
        clock.wait(device)
        seconds = time.perf_counter() - started
        if not clock.is_long(seconds / 2):
            seconds = min(clock.once([launch], device).total for _ in range(2))
        if timing.layout is Layout.DENSE:
            timing.blocks_host = clock.blocks_host(launch, timing.bytes, device)
        return Checked(timing, position, clock.batch_size(seconds, timing.bytes or 1, device), views)

    def _described(self, call: Call, occurrence: int) -> Timing:
        tested, case = self._subject.kernels, call.case
        kernel = next((name for name in tested if call.description.startswith(f"{name}(")), tested[0])
        arguments = call.sample.call(lambda *a, **k: (a, k), [None] * len(case.inputs)) if call.sample else ""
        return Timing(
            "",
            call.description + f" ({occurrence})" * (occurrence > 1),
            kernel,
            self._subject.dtype or "",
            bool(case.wrt),
            Status.SKIPPED,
            Layout.DENSE,
            shapes=[list(array.shape) for array in case.inputs],
            attributes=repr(arguments),
            count=call.count,
            bytes=work.bytes_of(call, kernel),
            operations=work.operations_of(call, kernel),
        )


def _layouts(case: Case, executor: Executor, dtype: str | None) -> list[Layout]:
    has_axes = any(array.size and array.ndim for array in case.inputs)
    return [
        layout
        for layout in (Layout if has_axes else [Layout.DENSE])
        if executor.takes(layout, dtype) and not executor.obstacle(case, Variant(Mode.DYGRAPH, layout))
    ]
