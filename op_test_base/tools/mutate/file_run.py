"""Run one test file under its mutants. This happens in a forked process, which a fault may kill."""

from __future__ import annotations

import gc
import time
import unittest
from collections import defaultdict
from collections.abc import Iterable, Sequence
from multiprocessing.connection import Connection

from op_test_base.backend import current
from op_test_base.compat.state import State
from op_test_base.probes import basics as probes
from op_test_base.runner.collector import Collector
from op_test_base.runner.targets import Target
from op_test_base.sim import control, faults
from op_test_base.sources.declared import plan
from op_test_base.supervisor import child, progress
from op_test_base.supervisor.process import Died, Process
from op_test_base.tools.mutate.journal import Baseline, Journal
from op_test_base.tools.mutate.mutants import Mutant

# A test under a fault has hung once it takes this much longer than it did without.
_SLOWER, _GRACE_SECONDS = 20, 10.0


class FileRun:
    def __init__(self, target: Target, journal: Journal, timeout: float) -> None:
        self._file, self._journal, self._timeout = target.name, journal, timeout
        self._strikes = control.strike_counter()
        self._forkable: dict[str, bool] = {}
        self._begin("", "", max(timeout, 300))
        self._collector = Collector()
        self._tests = {
            test.id.partition("::")[2]: test
            for test in self._collector.tests(target).values()
            if not target.only or any(map(test.is_named, target.only))
        }
        self._state: State | None = None
        probes.findings(current())  # now, while no fault is planted
        progress.attempt().stops_early = True

    def survey(self) -> None:
        """Find each test's kernels. Only a test that does not declare them has to run for that."""
        for name, test in self._tests.items():
            if name not in self._baselines and not test.subject.large:
                if test.subject.kernels or test.subject.callbacks or test.subject.needs:
                    self._journal.write_baseline(self._file, name, Baseline(list(test.subject.kernels)))
                else:
                    self._run_baseline(name, [])

    def mutate(self, mutants: Iterable[Mutant]) -> None:
        by_kernel = defaultdict(list)
        for mutant in mutants:
            by_kernel[mutant.kernel].append(mutant)
        # Kernel by kernel, while the engine still holds the references of its tests.
        with plan.remembering():
            self._mutate(by_kernel)

    def _mutate(self, by_kernel: dict[str, list[Mutant]]) -> None:
        for kernel, own in by_kernel.items():
            names = [name for name, baseline in self._baselines.items() if kernel in baseline.kernels]
            killers: list[str] = []
            for mutant in own:
                self._journal.read()
                done = str(mutant) in self._journal.caught or (self._file, str(mutant)) in self._journal.tried
                if names and not done:
                    self._try(mutant, names, killers)

    @property
    def _baselines(self) -> dict[str, Baseline]:
        return self._journal.tests.setdefault(self._file, {})

    def _run_baseline(self, name: str, kernels: list[str]) -> None:
        self._begin(name, "", self._timeout)
        started = time.perf_counter()
        with control.trace() as calls:
            passed, test = self._run(name)
        triggers: dict[str, set[str]] = defaultdict(set)
        for call in calls:
            triggers[call.kernel].update(call.triggers)
        # A test on another base class does not say what it judges: take every kernel that it ran.
        kernels = kernels or list(getattr(getattr(test, "evidence", None), "kernels", None) or triggers)
        met = {kernel: sorted(triggers[kernel]) for kernel in kernels if kernel in triggers}
        self._journal.write_baseline(
            self._file, name, Baseline(kernels, passed, time.perf_counter() - started, met)
        )

    def _try(self, mutant: Mutant, names: Sequence[str], killers: list[str]) -> None:
        """Tests that caught an earlier mutant go first, then the quickest, then those not yet run."""

        def order(name: str) -> tuple[bool, bool, bool, float]:
            baseline = self._baselines[name]
            return name not in killers, baseline.passed is None, "float32" not in name, baseline.seconds

        struck = False
        for name in sorted(names, key=order):
            if self._baselines[name].passed is None:
                self._run_baseline(name, self._baselines[name].kernels)
            baseline = self._baselines[name]
            if not baseline.passed or mutant.kernel not in baseline.triggers:
                continue
            if not mutant.may_strike(baseline.triggers[mutant.kernel]):
                continue
            self._strikes.value = 0
            passed = self._passes_under(mutant, name, baseline.seconds * _SLOWER + _GRACE_SECONDS)
            # A failure counts only if the fault struck: otherwise the test is flaky.
            if self._strikes.value or mutant.name == "cpu_fallback":
                struck = True
                if not passed:
                    killers.append(name)
                    self._journal.write("caught", self._file, test=name, mutant=str(mutant))
                    return
        self._journal.write("survived", self._file, mutant=str(mutant), struck=struck)

    def _passes_under(self, mutant: Mutant, name: str, seconds: float) -> bool:
        if not faults.FAULTS[mutant.name].fatal:
            self._begin(name, str(mutant), seconds)
            with control.planted(str(mutant)):
                return self._run(name)[0]
        if self._passes_in_fork(str(mutant), name, seconds):
            return True
        if name not in self._forkable:  # a fork lacks this process's threads, which alone can break a test
            self._forkable[name] = self._passes_in_fork("", name, seconds)
        return not self._forkable[name]

    def _passes_in_fork(self, fault: str, name: str, seconds: float) -> bool:
        def run(channel: Connection) -> None:
            gc.disable()  # an earlier test's executor would wait for its threads as it is freed
            with control.planted(fault):
                channel.send(self._run(name)[0])

        child.allow(None)
        process = Process.fork(run)
        try:  # the planted hang never ends, so there is no need to wait for it
            return process.receive(seconds, lambda: "hang" in fault.split(":") and bool(self._strikes.value))
        except Died:
            return False
        finally:
            process.close()

    def _begin(self, name: str, mutant: str, seconds: float) -> None:
        """If the process dies now, by the watchdog or otherwise, the journal shows in what."""
        self._journal.write("begin", self._file, test=name, mutant=mutant)
        child.allow(seconds)

    def _run(self, name: str) -> tuple[bool, unittest.TestCase]:
        test, result = self._tests[name], _Verdict()
        case = test.test_class(test.method)
        if self._state and not test.is_declared:
            # Else a test could fail from the mode that an earlier failure left, and pass for a catch.
            self._state.restore()
        try:
            self._collector.enter(test)
            self._state = self._state or State()
            case(result)
        except Exception:
            return False, case
        return result.passed and not result.spoiled, case


class _Verdict(unittest.TestResult):
    """Pass or not, without the cost of formatting a traceback."""

    passed = spoiled = False

    def addSuccess(self, test: unittest.TestCase) -> None:
        self.passed = True

    def addError(self, test: unittest.TestCase, err: object) -> None:
        self.spoiled = True

    addFailure = addError

    def addSubTest(self, test: unittest.TestCase, subtest: unittest.TestCase, err: object) -> None:
        self.spoiled |= err is not None
