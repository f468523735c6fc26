"""In a worker: run one test with a fault planted, or with none."""

from __future__ import annotations

import copy
import functools
import gc
import itertools
import time
import unittest
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import Any

from op_test_base.compat.state import State
from op_test_base.core.call import Call
from op_test_base.core.outcome import Outcome
from op_test_base.engine.context import Context
from op_test_base.formats import schema
from op_test_base.runner.collector import Collector, Task, Test
from op_test_base.sim import control
from op_test_base.sources.device_test_case import DeviceTestCase
from op_test_base.sources.source import Source, source_of
from op_test_base.sources.unittest_result import UnittestResult
from op_test_base.supervisor import child
from op_test_base.supervisor.process import Died, Process
from op_test_base.supervisor.watchdog import Watchdog
from op_test_base.tools.mutate import on_ranks
from op_test_base.tools.mutate.orders import Trial, TrialResult

_SOURCES_KEPT = 12


def run(task: Task) -> str:
    assert task.test
    trial, trials = schema.loads(Trial, task.argument), _trials_in(task.collector)
    watchdog = Watchdog(replace(task.watchdog.attempt, stops_early=True))
    child.allow(trial.seconds)
    return schema.dumps((trials.mutated if trial.mutant else trials.baseline)(task.test, trial, watchdog))


class _Trials:
    """Of one test file, which has a worker to itself."""

    def __init__(self, collector: Collector) -> None:
        self._collector, self._strikes = collector, control.strike_counter()
        self._state: State | None = None
        self._forkable: dict[str, bool] = {}
        self._sources: dict[str, Source] = {}

    def baseline(self, test: Test, trial: Trial, watchdog: Watchdog) -> TrialResult:
        started, triggers = time.perf_counter(), defaultdict[str, set[str]](set)
        with control.trace() as calls:
            passed, case = self._run(test, watchdog)
        for call in (*calls, *on_ranks.calls(case)):
            triggers[call.kernel].update(call.triggers)
        # A test on another base class does not say what it judges: take every kernel that it ran.
        shown = case._tally.result.kernels if isinstance(case, DeviceTestCase) else []
        kernels = list(test.subject.kernels or shown or triggers)
        met = {kernel: sorted(triggers[kernel]) for kernel in kernels if kernel in triggers}
        return TrialResult(passed, False, time.perf_counter() - started, kernels, met)

    def mutated(self, test: Test, trial: Trial, watchdog: Watchdog) -> TrialResult:
        self._strikes.value = 0
        if test.subject.ranks:
            passed, case = self._run(test, watchdog, trial.mutant)
            return TrialResult(passed, on_ranks.has_struck(case))
        if not trial.is_fatal:
            with control.planted(trial.mutant):
                return TrialResult(self._run(test, watchdog)[0], bool(self._strikes.value))
        passed = self._passes_in_fork(test, trial, watchdog)
        # A fork lacks this process's threads, which alone can break a test.
        if not passed and test.id not in self._forkable:
            self._forkable[test.id] = self._passes_in_fork(test, replace(trial, mutant=""), watchdog)
        return TrialResult(passed or not self._forkable[test.id], bool(self._strikes.value))

    def _passes_in_fork(self, test: Test, trial: Trial, watchdog: Watchdog) -> bool:
        """So that the references which this process holds outlive the fault."""

        def run_test(channel: Connection) -> None:
            gc.disable()  # an earlier test's executor would wait for its threads as it is freed
            with control.planted(trial.mutant):
                channel.send(self._run(test, watchdog)[0])

        child.allow(None)
        process, hangs = Process.fork(run_test), "hang" in trial.mutant.split(":")
        try:  # the planted hang never ends, so there is no need to wait for it
            return process.receive(trial.seconds, lambda: hangs and bool(self._strikes.value))
        except Died:
            return False
        finally:
            process.close()

    def _run(self, test: Test, watchdog: Watchdog, in_ranks: str = "") -> tuple[bool, unittest.TestCase]:
        case, result = test.case(watchdog), UnittestResult()
        on_ranks.plant(case, in_ranks)
        if self._state and not test.is_declared:
            # Else a test could fail from the mode that an earlier failure left, and pass for a catch.
            self._state.restore()
        try:
            self._collector.enter(test)
        except Exception:  # in the user's set-up
            return False, case
        self._state = self._state or State()
        if (
            isinstance(case, DeviceTestCase)
            and test.method not in vars(case)
            and (source := self._source(test, case))
        ):
            setattr(
                case, test.method, functools.wraps(getattr(case, test.method))(lambda: source.check(case))
            )
        result.run(case)
        return result.has_passed, case

    def _source(self, test: Test, case: DeviceTestCase) -> Source | None:
        """The latest are kept with their calls, so that the next mutant needs no references."""
        source = self._sources.pop(test.id, None) or _keeping_its_calls(source_of(case))
        if source:
            self._sources = dict([*self._sources.items(), (test.id, source)][-_SOURCES_KEPT:])
        return source


_trials_in = functools.cache(_Trials)


def _keeping_its_calls(source: Source | None) -> Source | None:
    if source is None:
        return None
    make, made = source.calls, list[Any]()

    def calls(context: Context) -> Iterable[Call | Outcome]:
        made[:] = made or itertools.tee(make(context), 1)
        return copy.copy(made[0])  # a run that stops early makes no more calls than it needs

    vars(source)["calls"] = calls
    return source
