"""pytest nodes that collect and run tests as unittest does: no fixtures, and no test functions."""

from __future__ import annotations

import inspect
import unittest
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import pytest

from op_test_base.records.evidence import Evidence, Subject
from op_test_base.runner.importing import Importer
from op_test_base.runner.outcome import Outcome

_importer = Importer()


def _marks(thing: object) -> list[Any]:
    marks = getattr(thing, "pytestmark", [])
    return [getattr(mark, "mark", mark) for mark in (marks if isinstance(marks, list) else [marks])]


def _children(collector: pytest.Collector) -> list[Any]:
    collector.ihook.pytest_collectstart(collector=collector)
    report = collector.ihook.pytest_make_collect_report(collector=collector)
    if not report.passed:
        raise report.call.excinfo.value
    return report.result


class FileNode(pytest.Module):
    def _getobj(self) -> ModuleType:
        return _importer.load(self.path)

    def collect(self) -> Iterator[pytest.Collector]:
        for name, value in list(vars(self.obj).items()):
            is_test = isinstance(value, type) and issubclass(value, unittest.TestCase)
            if is_test and value is not unittest.FunctionTestCase and not inspect.isabstract(value):
                # By its name in the module: generated classes often share a __name__.
                yield ClassNode.from_parent(self, name=name, test_class=value)

    def tests(self) -> list[TestNode]:
        """Raises whatever stopped the import, where pytest would only leave a report."""
        return [test for group in _children(self) for test in _children(group)]

    def setup(self) -> None:
        _importer.enter(self.path)
        self.addfinalizer(unittest.case.doModuleCleanups)
        getattr(self.obj, "setUpModule", lambda: None)()
        self.addfinalizer(getattr(self.obj, "tearDownModule", lambda: None))


class ClassNode(pytest.Collector):
    def __init__(self, *, test_class: type[unittest.TestCase], **keywords: Any) -> None:
        super().__init__(**keywords)
        self.cls = test_class
        self.own_markers += _marks(test_class)

    def collect(self) -> Iterator[pytest.Item]:
        names = unittest.TestLoader().getTestCaseNames(self.cls)
        for name in names or (["runTest"] if hasattr(self.cls, "runTest") else []):
            yield TestNode.from_parent(self, name=name, test_class=self.cls)

    def setup(self) -> None:
        if not getattr(self.cls, "__unittest_skip__", False):
            self.addfinalizer(self.cls.doClassCleanups)
            self.cls.setUpClass()
            self.addfinalizer(self.cls.tearDownClass)


class AwaitedNode(pytest.Item):
    """Holds the place of a test whose file has not been imported yet."""

    def runtest(self) -> None:
        raise RuntimeError(f"{self.nodeid} must be imported before it is run")


class TestNode(pytest.Item):
    __test__ = False
    outcome: Outcome  # there only while the test runs

    def __init__(self, *, test_class: type[unittest.TestCase], **keywords: Any) -> None:
        super().__init__(**keywords)
        self.cls = test_class
        method = getattr(test_class, self.name)
        self.own_markers += _marks(method)
        self.subject: Subject = getattr(method, "subject", None) or Subject()
        self.plain = not self.subject.kernels and not hasattr(test_class, "probe_kernels")

    @property
    def module(self) -> ModuleType:
        file = self.getparent(FileNode)
        assert file
        return file.obj

    def kernels(self) -> tuple[str, ...] | None:
        """The kernels under test, or None if a classic test's setUp failed before naming them."""
        if self.subject.kernels or self.plain:
            return self.subject.kernels
        try:
            return tuple(self.cls.probe_kernels(self.name))  # type: ignore[attr-defined]
        except unittest.SkipTest:
            return ()
        except Exception:
            return None

    def is_named(self, name: str) -> bool:
        """Whether `Class` or `Class::method` means this test."""
        assert self.parent
        classes = [self.parent.name]
        if not hasattr(self.module, name.partition("::")[0]):
            classes.append(self.cls.__name__)
        return any(name in (cls, f"{cls}::{self.name}") for cls in classes)

    def runtest(self) -> None:
        case = self.cls(self.name)
        if not self.plain and not self.subject.kernels:
            self._announce_after_set_up(case)
        try:
            case(self.outcome)
        finally:
            vars(case).pop("_callSetUp", None)  # a cycle, which would keep the test's tensors alive
            evidence = getattr(case, "evidence", None)
            self.outcome.evidence = evidence if isinstance(evidence, Evidence) else None

    def _announce_after_set_up(self, case: Any) -> None:
        set_up = case._callSetUp

        def announcing() -> None:
            set_up()
            self.outcome.announce(kernels=case.evidence.kernels, dtype=case.evidence.dtype)

        case._callSetUp = announcing
