"""What a worker does for `bench`: check a test's calls in the engine, and later time them round by round."""

from __future__ import annotations

import contextlib
import time
import unittest
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from op_test_base.backend import current
from op_test_base.backend.modes.guards import dygraph_on, stride_kernels
from op_test_base.core.attempt import Step
from op_test_base.core.call import Call, Case, Depth
from op_test_base.core.problem import call_hash
from op_test_base.core.variant import Variant
from op_test_base.core.vocabulary import Layout, Mode, Status
from op_test_base.engine.examiner import Examiner
from op_test_base.engine.executor import Executor
from op_test_base.engine.session import Session
from op_test_base.formats import schema
from op_test_base.formats.timings import Timing
from op_test_base.operators import facts
from op_test_base.supervisor import progress
from op_test_base.tools.bench import clock, work
from op_test_base.tools.bench.calls import Source, source_of
from op_test_base.tools.bench.orders import Checked

_cases: dict[tuple[type, str], list[Case]] = {}  # by test, between its check and its last round


def check(test: Any) -> str:
    """As the body of a test. The answer is a list of Checked."""
    subject = getattr(type(test), test._testMethodName).subject
    found: list[Checked] = []
    if not (source := source_of(test)):
        raise unittest.SkipTest("only declared and captured calls are timed")
    with test._reporting():
        session = test._open(subject, source.forward)
        session.require_kernels(checks_names=False)
        with dygraph_on(session.device):
            found += _Checker(session, source, _cases.setdefault(_key(test), [])).all()
        doubt = session.dispatches.doubt(session.kernels_to_see, session.dtype)
        if not session.conclude_check(bool(doubt)) and (doubt or not session.evidence.compared):
            raise unittest.SkipTest(doubt if found else "it has no call that runs in dygraph")
    return schema.dumps(found)


def time_round(test: Any, request: str) -> str:
    """The answer has a Reading for each Checked of the request. An empty request ends the test's rounds."""
    wanted, device, rounds = schema.loads(list[Checked], request), current(), []
    if not wanted:
        _cases.pop(_key(test), None)
    with dygraph_on(device):
        if wanted and _key(test) not in _cases and (source := source_of(test)):  # a fresh worker
            _cases[_key(test)] = [call.case for call, _ in _eager(source)]
        for each in wanted:
            case, timing = _allowed(_cases[_key(test)][each.position], each.makes_views), each.timing
            with _running(timing, each.position), stride_kernels(each.makes_views):
                rounds.append(
                    clock.read(partial(clock.prepared, case, device, timing.layout), each.batch, device)
                )
    return schema.dumps(rounds)


def _key(test: Any) -> tuple[type, str]:
    """Generated classes often share a name, and so their tests an id."""
    return type(test), test._testMethodName


def _running(timing: Timing, position: int) -> contextlib.AbstractContextManager[None]:
    variant, name = Variant(Mode.DYGRAPH, timing.layout, repeated=True), call_hash(timing.call, "timed")
    step = Step([timing.kernel], timing.dtype, timing.call, name, variant=variant, call=position)
    return progress.taking(step, timing.first_seconds or 0.0)


def _allowed(case: Case, makes_views: bool) -> Case:
    return case if makes_views else replace(case, keeps_layout=False)


def _eager(source: Source) -> Iterator[tuple[Call, int]]:
    for call, count in source.calls:
        if Mode.DYGRAPH in call.modes:
            yield replace(call, modes=(Mode.DYGRAPH,), warm_up=None), count


@dataclass
class _Checker:
    session: Session
    source: Source
    cases: list[Case]

    def all(self) -> Iterator[Checked]:
        self.cases.clear()
        examiner, names = Examiner(self.session, self.source.asks_cpu), Counter[str]()
        for position, (call, count) in enumerate(_eager(self.source)):
            self.cases.append(call.case)
            names[call.description] += 1
            timing = self._described(call, count, names[call.description])
            if progress.attempt().isolating:
                examiner.examine([call.at_depth(self._depth(position, call))])
                continue
            yield from self._checked(examiner, position, call, timing)

    def _depth(self, position: int, call: Call) -> Depth:
        """One call of each kernel is timed on views too, so it is checked on them."""
        has_views = position == 0 and self.session.dtype == "float32" and not call.case.wrt
        return Depth.EVERY_VARIANT if has_views and not call.case.keeps_layout else Depth.ONE_MODE

    def _checked(self, examiner: Examiner, position: int, call: Call, timing: Timing) -> Iterator[Checked]:
        session, evidence = self.session, self.session.evidence
        views = session.executor.makes_views([array.dtype.name for array in call.case.inputs])
        case = _allowed(call.case, views)
        if examiner.may_try(call):  # before the check, which would leave the kernel compiled
            with examiner.trying(call), stride_kernels(views), contextlib.suppress(Exception):
                timing.first_seconds = self._first_call(case)
        before, losses, depth = Counter(evidence.calls), len(evidence.lost), self._depth(position, call)
        session.dispatches.launched.clear()
        fallbacks, evidence.fallbacks = evidence.fallbacks, []
        examiner.examine([call.at_depth(depth)])
        timing.on_cpu, evidence.fallbacks = evidence.fallbacks, sorted({*fallbacks, *evidence.fallbacks})
        timing.launched = [name for name in session.dispatches.launched if name != facts.GATHERS_VIEWS]
        endings = list(map(Status, Counter(evidence.calls) - before))
        timing.status = Status.PASS if Status.PASS in endings else endings[-1]
        if timing.status is not Status.PASS:
            omitted = [each.reason for each in evidence.omitted if each.status is timing.status]
            timing.first_seconds, timing.reason = None, omitted[-1] if omitted else ""
            yield Checked(timing, position)
            return
        if len(judged := [name for name in timing.launched if name in session.tested]) == 1:
            timing.kernel = judged[0]
        elif judged and not self.source.is_captured:
            return  # its time is no single kernel's, and each of them has tests of its own
        has_views = depth is Depth.EVERY_VARIANT and len(endings) == 1 and len(evidence.lost) == losses
        for layout in _layouts(case, session.executor, session.dtype) if has_views else [Layout.DENSE]:
            shown = timing if layout is Layout.DENSE else replace(timing, layout=layout, first_seconds=None)
            with progress.taking(self._step(timing, layout)), stride_kernels(views):
                yield self._surveyed(case, shown, position, views)

    def _step(self, timing: Timing, layout: Layout) -> Step:
        index, variant = self.session.evidence.samples - 1, Variant(Mode.DYGRAPH, layout, repeated=True)
        name = call_hash(self.session.name, timing.call)
        return Step(self.session.kernels, timing.dtype, timing.call, name, variant=variant, call=index)

    def _first_call(self, case: Case) -> float:
        return clock.once([clock.prepared(case, self.session.device)], self.session.device).total

    def _surveyed(self, case: Case, timing: Timing, position: int, views: bool) -> Checked:
        device, started = self.session.device, time.perf_counter()
        launch = clock.prepared(case, device, timing.layout)
        timing.peak_memory = clock.peak_memory(launch, device)
        clock.wait(device)
        seconds = time.perf_counter() - started
        if not clock.is_long(seconds / 2):
            seconds = min(clock.once([launch], device).total for _ in range(2))
        if timing.layout is Layout.DENSE:
            timing.blocks_host = clock.blocks_host(launch, timing.bytes, device)
        return Checked(timing, position, clock.batch_size(seconds, timing.bytes or 1, device), views)

    def _described(self, call: Call, count: int, occurrence: int) -> Timing:
        tested, case = self.session.tested, call.case
        kernel = next((name for name in tested if call.description.startswith(f"{name}(")), tested[0])
        arguments = call.sample.call(lambda *a, **k: (a, k), [None] * len(case.inputs)) if call.sample else ""
        return Timing(
            "",
            call.description + f" ({occurrence})" * (occurrence > 1),
            kernel,
            self.session.dtype or "",
            bool(case.wrt),
            Status.SKIPPED,
            Layout.DENSE,
            shapes=[list(array.shape) for array in case.inputs],
            attributes=repr(arguments),
            count=count,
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
