"""Run one test file under its mutants. This happens in a forked process, which a fault may kill."""

from __future__ import annotations

import gc
import inspect
import os
import signal
import time
import unittest
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NoReturn

from op_test_base.classic.methods import seed_everything
from op_test_base.compat.isolation import Isolation
from op_test_base.compat.state import State
from op_test_base.mutation.journal import Baseline, Journal
from op_test_base.mutation.mutants import Mutant
from op_test_base.runner.importing import Importer
from op_test_base.runner.targets import Target
from op_test_base.sim import control, faults

# A test under a fault has hung once it takes this much longer than it did without.
_SLOWER, _GRACE_SECONDS = 20, 10.0
# The planted hang never ends, so there is no need to wait that long for it.
_POLL_SECONDS = 0.2


class FileRun:
    def __init__(self, target: Target, journal: Journal, timeout: float) -> None:
        self._file, self._journal, self._timeout = target.name, journal, timeout
        self._strikes = control.strike_counter()
        self._forkable: dict[str, bool] = {}
        self._begin("", "", max(timeout, 300))
        isolation = Isolation()
        with isolation.importing(Path(target.path)):
            self._tests = _collect(target)
        isolation.enter(Path(target.path))
        self._state = State()
        gc.freeze()  # so that collections do not copy every page in a fork

    def survey(self) -> None:
        """Find each test's kernels. Only a test that does not declare them has to run for that."""
        for name, (test_class, method) in self._tests.items():
            if name not in self._baselines:
                subject = getattr(getattr(test_class, method), "subject", None)
                if not subject or not (subject.kernels or subject.large):
                    self._run_baseline(name, [])
                elif not subject.large:
                    self._journal.write_baseline(self._file, name, Baseline(list(subject.kernels)))

    def mutate(self, mutants: Iterable[Mutant]) -> None:
        by_kernel = defaultdict(list)
        for mutant in mutants:
            by_kernel[mutant.kernel].append(mutant)
        # Kernel by kernel, while the engine still holds the references of its tests.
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

        struck, needs = False, mutant.needs
        for name in sorted(names, key=order):
            if self._baselines[name].passed is None:
                self._run_baseline(name, self._baselines[name].kernels)
            baseline = self._baselines[name]
            if not baseline.passed or mutant.kernel not in baseline.triggers:
                continue
            if not needs <= set(baseline.triggers[mutant.kernel]):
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
        signal.setitimer(signal.ITIMER_REAL, 0)
        child = os.fork()
        if not child:
            self._in_child(fault, name, seconds)
        while "hang" in fault.split(":") and not os.waitid(
            os.P_PID, child, os.WEXITED | os.WNOHANG | os.WNOWAIT
        ):
            time.sleep(_POLL_SECONDS)
            if self._strikes.value:
                os.kill(child, signal.SIGKILL)
        return os.waitpid(child, 0)[1] == 0

    def _in_child(self, fault: str, name: str, seconds: float) -> NoReturn:
        passed = False
        try:
            gc.disable()  # an earlier test's executor would wait for its threads as it is freed
            signal.setitimer(signal.ITIMER_REAL, seconds)
            with control.planted(fault):
                passed = self._run(name)[0]
        finally:
            os._exit(not passed)

    def _begin(self, name: str, mutant: str, seconds: float) -> None:
        """If the process dies now, by the alarm or otherwise, the journal shows in what."""
        self._journal.write("begin", self._file, test=name, mutant=mutant)
        signal.setitimer(signal.ITIMER_REAL, seconds)

    def _run(self, name: str) -> tuple[bool, unittest.TestCase]:
        test_class, method = self._tests[name]
        if not hasattr(getattr(test_class, method), "subject"):
            # Else a test could fail from the mode that an earlier failure left, and pass for a catch.
            self._state.restore()
            seed_everything(f"{Path(self._file).name} {name.replace('::', ' ')}")
        test, result = test_class(method), _Verdict()
        unittest.TestSuite([test]).run(result)
        return result.passed and not result.spoiled, test


class _Verdict(unittest.TestResult):
    """Pass or not, without the cost of formatting a traceback."""

    passed = spoiled = False

    def addSuccess(self, test: unittest.TestCase) -> None:
        self.passed = True

    def addError(self, test: unittest.TestCase, err: object) -> None:
        # Not for tearDownClass, where Paddle's base class complains if only one of the class's tests ran.
        self.spoiled |= isinstance(test, unittest.TestCase)

    addFailure = addError


def _collect(target: Target) -> dict[str, tuple[type[unittest.TestCase], str]]:
    tests = {}
    for class_name, value in list(vars(Importer().load(Path(target.path))).items()):
        if isinstance(value, type) and issubclass(value, unittest.TestCase) and not inspect.isabstract(value):
            for method in unittest.TestLoader().getTestCaseNames(value):
                name = f"{class_name}::{method}"
                if not target.only or {class_name, name} & set(target.only):
                    tests[name] = value, method
    return tests
