"""The controller of `bench`. A call's rounds are spread out in time, so that passing noise spoils few."""

from __future__ import annotations

import itertools
import re
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from op_test_base.core.result import Result
from op_test_base.core.vocabulary import Layout, Status
from op_test_base.formats import device_file, schema, timings
from op_test_base.formats.timings import BYTES, Bench, BenchHeader, Timing
from op_test_base.runner import recovery
from op_test_base.runner.orders import Listed, Order
from op_test_base.runner.pool import Pool
from op_test_base.runner.session import Session
from op_test_base.runner.slot import Slot
from op_test_base.tools.bench import orders
from op_test_base.tools.bench.orders import Checked, Reading
from op_test_base.tools.bench.statistics import median_interval

_ROUNDS = 9
_FEWEST_ROUNDS, _SLOW_SECONDS = 6, 0.1  # six are the fewest that give a median's interval at 95 %
_GROUP_SECONDS, _GROUP_BYTES = 30.0, 1 << 30  # of checks, and of inputs, before the rounds begin
_USUAL_DTYPES = ("float32", "float16", "bfloat16")
_METHOD = re.compile(r"test_(output|grad)_[a-z]+\d*")
_LEAST_SHARE = 0.05  # of a call's time that is put down to the kernel, if its launch hides all of it


@dataclass
class _Test:
    result: Result
    worker: recovery.Recovery
    calls: list[Checked]
    rounds: dict[int, list[Reading]] = field(default_factory=lambda: defaultdict(list))  # by place in `calls`

    def due(self) -> list[int]:
        def is_due(rounds: list[Reading]) -> bool:
            return len(rounds) < _FEWEST_ROUNDS or rounds[-1].total < _SLOW_SECONDS

        passed = (at for at, each in enumerate(self.calls) if each.timing.status == Status.PASS)
        return [at for at in passed if is_due(self.rounds[at])]


class Schedule:
    """`earlier` is the file of a run that is being resumed."""

    def __init__(self, session: Session, earlier: Bench | None) -> None:
        self._session, self._earlier = session, earlier
        self._launch = {False: 0.0, True: 0.0}  # by whether it is backward
        self.bench: Bench | None = None
        session.choose = self._choose

    def execute(self) -> None:
        session = self._session
        with session.started() as (self._pool, tests):
            assert session.run
            done = {result.id for result in session.run.results}
            kept = [each for each in self._earlier.timings if each.test in done] if self._earlier else []
            header = BenchHeader(run=session.run.header, stated=dict(device_file.current().peaks))
            header.measured = self._earlier.header.measured if self._earlier else {}
            self.bench = Bench(header, kept)
            self._measure_device(header, {test.subject.dtype for test in tests})
            timings.save(session.out, self.bench)
            waiting = iter(tests)
            for result, found in self._pool.flowing(lambda slot: self._work(slot, waiting)):
                timings.append(session.out, found)
                self.bench.timings += found
                session.record(result)

    def _choose(self, tests: list[Listed], _: Pool) -> list[Listed]:
        """Of a declared class the dtypes that models compute in, or else its first, unless the user chose."""
        options = self._session.options
        is_named = options.keyword or any("::" in path for path in options.paths)
        timeable = [
            test for test in tests if test.declared and _METHOD.fullmatch(test.id.rpartition("::")[2])
        ]
        chosen = []
        for name, group in itertools.groupby(timeable, lambda test: test.id.rpartition("::")[0]):
            # A test of gradients runs the forward kernel too, and would take its first call.
            members = sorted(group, key=lambda test: "::test_grad_" in test.id)
            usual = [test for test in members if test.subject.dtype in _USUAL_DTYPES]
            whole = [test for test in members if test.subject.dtype == "int32"]
            chosen += members if is_named or ".calls::" in name else usual or whole or members[:1]
        return chosen

    def _measure_device(self, header: BenchHeader, dtypes: set[str | None]) -> None:
        offered = header.run.kernels

        def measured(task: str, argument: str) -> float | None:
            order = Order(task=task, argument=argument, attempt=self._pool.history.attempt())
            (reply,) = self._pool.share([order], lambda slot, each: [slot.ask(each)], alone=True)
            return float(reply.answer) if reply.answer else None

        cheap = [name for name in orders.CHEAP_KERNELS if "float32" in offered.get(name, ())]
        launches = filter(None, (measured(orders.EMPTY_LAUNCH, name) for name in cheap))
        self._launch[False] = min(launches, default=0.0)
        self._launch[True] = measured(orders.EMPTY_LAUNCH, orders.BACKWARD) or 0.0
        for kind in (BYTES, *(name for name in offered.get("matmul", ()) if name in dtypes)):
            if kind not in (*header.stated, *header.measured) and (rate := measured(orders.BEST_RATE, kind)):
                header.measured[kind] = rate

    def _work(self, slot: Slot, waiting: Iterator[Listed]) -> Iterator[tuple[Result, list[Timing]]]:
        while group := self._checked_group(slot, waiting):
            for _ in range(_ROUNDS):
                for test in group:
                    self._time_round(test)
            for test in group:
                test.worker.perform(orders.TIME_ROUND, "[]")
                for at, rounds in test.rounds.items():
                    if test.calls[at].timing.status == Status.PASS:
                        self._summarise(test.calls[at], rounds)
                yield test.result, [each.timing for each in test.calls]

    def _checked_group(self, slot: Slot, waiting: Iterator[Listed]) -> list[_Test]:
        group, size, started = [], 0, time.monotonic()
        for listed in waiting:
            worker = self._pool.recovery(slot, listed, orders.CHECK)
            result = worker.result()
            calls = schema.loads(list[Checked], worker.answer or "[]") or [_unrun(result)]
            for each in calls:
                each.timing.test = result.id
            group.append(_Test(result, worker, calls))
            size += sum(each.timing.bytes for each in calls)
            if size > _GROUP_BYTES or time.monotonic() - started > _GROUP_SECONDS:
                break
        return group

    def _time_round(self, test: _Test) -> None:
        while due := test.due():
            reply = test.worker.perform(orders.TIME_ROUND, schema.dumps([test.calls[at] for at in due]))
            if not reply.death:
                for at, each in zip(due, schema.loads(list[Reading], reply.answer)):
                    test.rounds[at].append(each)
                return
            step = reply.death.note.step
            lost = [at for at in due if step and test.calls[at].position == step.call] or due
            problem = test.worker.problem_of(reply.death)
            test.result.problems.append(
                replace(problem, call=None)
            )  # it passed its check, so only `bench` shows this
            test.result.finish(self._pool.history.environment.device)
            for at in lost:
                test.calls[at].timing.status, test.calls[at].timing.first_seconds = problem.status, None

    def _summarise(self, call: Checked, rounds: Sequence[Reading]) -> None:
        """While the device is the slower of the two, the host's launches cost nothing but the first."""
        timing, launch = call.timing, self._launch[call.timing.backward]
        timing.rounds = [each.total for each in rounds]
        timing.host_seconds = [each.host for each in rounds]
        timing.stalled = statistics.median(each.stalled for each in sorted(rounds, key=lambda r: r.total)[:3])
        total = statistics.median(timing.rounds)
        if statistics.median(each.waited for each in rounds) > total / 4:
            launch /= call.batch
        timing.launch_seconds = min(launch, (1 - _LEAST_SHARE) * min(timing.rounds))
        timing.median_seconds = total - timing.launch_seconds
        timing.interval = [bound - timing.launch_seconds for bound in median_interval(timing.rounds)]


def _unrun(result: Result) -> Checked:
    """One line for a test that got to none of its calls."""
    kernel, is_backward = next(iter(result.kernels), ""), "::test_grad_" in result.id
    is_blamed = bool(result.at_fault)
    status = result.status if is_blamed or result.status == Status.UNSUPPORTED else Status.SKIPPED
    reason = "" if is_blamed else result.headline
    return Checked(
        Timing("", kernel, kernel, result.dtype or "", is_backward, status, Layout.DENSE, reason), 0
    )
