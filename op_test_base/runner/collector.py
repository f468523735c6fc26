"""Find a file's tests as unittest does, and run them with their class's and module's set-up."""

from __future__ import annotations

import contextlib
import gc
import inspect
import os
import sys
import unittest
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from op_test_base.capture import catalogue
from op_test_base.compat import places
from op_test_base.compat.isolation import Isolation
from op_test_base.core.subject import Subject
from op_test_base.model import suite
from op_test_base.runner.importing import Importer
from op_test_base.runner.targets import Target
from op_test_base.sources.classic.methods import seed_everything
from op_test_base.sources.classic.traced import traced
from op_test_base.sources.device_test_case import DeviceTestCase
from op_test_base.supervisor.watchdog import Watchdog


@dataclass(frozen=True)
class Test:
    target: Target
    module: ModuleType
    class_name: str  # its name in the module: generated classes often share a __name__
    test_class: type[unittest.TestCase]
    method: str

    @property
    def id(self) -> str:
        return f"{self.target.name}::{self.class_name}::{self.method}"

    @property
    def is_declared(self) -> bool:
        return hasattr(getattr(self.test_class, self.method), "subject")

    @property
    def subject(self) -> Subject:
        return getattr(getattr(self.test_class, self.method), "subject", None) or Subject()

    @property
    def is_plain(self) -> bool:
        return not self.subject.kernels and not hasattr(self.test_class, "probe_kernels")

    def judged(self) -> tuple[str, ...] | None:
        """The kernels and callbacks under test, or None if a classic test's setUp failed to name them."""
        if self.is_declared or self.is_plain:
            return self.subject.kernels + self.subject.callbacks
        try:
            return tuple(self.test_class.probe_kernels(self.method))  # type: ignore[attr-defined]
        except unittest.SkipTest:
            return ()
        except Exception:  # in the user's setUp
            return None

    def case(self, watchdog: Watchdog) -> unittest.TestCase:
        is_traced = self.is_plain and not self.is_declared and places.are_used_by(self.test_class)
        test_class: type = self.test_class
        case = (traced(test_class) if is_traced else test_class)(self.method)
        if isinstance(case, DeviceTestCase):
            case._supervise(watchdog)
            suite.fit_to_the_model(case)
        return case

    def is_named(self, name: str) -> bool:
        """Whether `Class` or `Class::method` means this test."""
        classes = [self.class_name]
        if not hasattr(self.module, name.partition("::")[0]):
            classes.append(self.test_class.__name__)
        return any(name in (each, f"{each}::{self.method}") for each in classes)

    def marks(self) -> list[Any]:
        """Those of pytest."""
        found = [
            getattr(owner, "pytestmark", [])
            for owner in (self.module, self.test_class, getattr(self.test_class, self.method))
        ]
        return [
            getattr(mark, "mark", mark)
            for each in found
            for mark in (each if isinstance(each, list) else [each])
        ]


@dataclass(frozen=True)
class Task:
    """What a function gets that a worker runs instead of a test."""

    argument: str
    watchdog: Watchdog
    collector: Collector
    test: Test | None = None

    def case(self) -> unittest.TestCase:
        assert self.test
        return self.test.case(self.watchdog)


class Collector:
    """Each file has the modes, flags and sibling modules that a process of its own would give it."""

    def __init__(self) -> None:
        self._importer, self._isolation = Importer(), Isolation()
        self._files: dict[str, dict[str, Test]] = {}
        self._module, self._class = contextlib.ExitStack(), contextlib.ExitStack()
        self._current: tuple[ModuleType | None, type | None] = None, None

    def tests(self, target: Target) -> dict[str, Test]:
        """By id. Raises whatever stops the import."""
        if target.name not in self._files:
            path = Path(target.path)
            with self._isolation.importing(path):
                module = (
                    suite.module_of(path) if path.suffix == catalogue.SUFFIX else self._importer.load(path)
                )
            tests = list(_tests_in(target, module))
            # unittest takes a file's classes by name, and some count on the mode that the last one left.
            if not any(test.is_declared for test in tests):
                tests.sort(key=lambda test: test.class_name)
            self._files[target.name] = {test.id: test for test in tests}
            gc.freeze()  # else every full collection walks all of the suite again
        return self._files[target.name]

    def enter(self, test: Test) -> None:
        """Set up the test's module and class, unless the test before has."""
        _obey_skip_marks(test)
        self.leave(test)
        path, test_class = Path(test.target.path), test.test_class
        self._isolation.enter(path)
        if self._current[0] is not test.module:
            if path.suffix != catalogue.SUFFIX:  # nothing that lies beside a capture may be imported
                self._importer.enter(path)
            self._module.callback(unittest.case.doModuleCleanups)
            getattr(test.module, "setUpModule", bool)()
            self._module.callback(getattr(test.module, "tearDownModule", bool))
            self._current = test.module, None
        if self._current[1] is not test_class and not getattr(test_class, "__unittest_skip__", False):
            self._class.callback(test_class.doClassCleanups)
            test_class.setUpClass()
            self._class.callback(test_class.tearDownClass)
            self._current = test.module, test_class
        if not test.is_declared:
            seed_everything(f"{path.name} {test.class_name} {test.method}")

    def leave(self, following: Test | None = None) -> None:
        """Tear down all that the following test does not share."""
        module, test_class = self._current
        keeps_module = following is not None and following.module is module
        if not (keeps_module and following and following.test_class is test_class):
            self._current = module if keeps_module else None, None
            with contextlib.nullcontext() if keeps_module else self._module:
                self._class.close()


def _tests_in(target: Target, module: ModuleType) -> Iterator[Test]:
    for name, value in list(vars(module).items()):
        is_test = isinstance(value, type) and issubclass(value, unittest.TestCase)
        if is_test and value is not unittest.FunctionTestCase and not inspect.isabstract(value):
            methods = unittest.TestLoader().getTestCaseNames(value) or ["runTest"] * hasattr(value, "runTest")
            yield from (Test(target, module, name, value, method) for method in methods)


def _obey_skip_marks(test: Test) -> None:
    holds: Callable[[Any], object] = lambda condition: (  # noqa: E731
        eval(condition, {"os": os, "sys": sys, **vars(test.module)})
        if isinstance(condition, str)
        else condition
    )
    for mark in test.marks():
        conditions = [mark.kwargs["condition"]] if "condition" in mark.kwargs else mark.args
        if mark.name == "skip":
            raise unittest.SkipTest(mark.kwargs.get("reason") or next(iter(mark.args), "unconditional skip"))
        if mark.name == "skipif" and (not conditions or any(map(holds, conditions))):
            raise unittest.SkipTest(mark.kwargs.get("reason", "its condition holds"))
