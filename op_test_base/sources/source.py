"""The one interface through which declared classes, classic classes and captures give their Calls."""

from __future__ import annotations

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from op_test_base.backend import current
from op_test_base.backend.modes.guards import dygraph_on
from op_test_base.core.call import Call
from op_test_base.core.outcome import Outcome
from op_test_base.core.sample import Sample
from op_test_base.core.subject import Subject
from op_test_base.core.vocabulary import ReferenceKind
from op_test_base.engine.conclusion import Unproven, unseen_kernels
from op_test_base.engine.context import Context, ExpectedFailure, Unlucky
from op_test_base.sources.checker import Checker
from op_test_base.sources.device_test_case import DeviceTestCase
from op_test_base.sources.python_writer import PythonWriter

import paddle

__unittest = __tracebackhide__ = True


class Source(ABC):
    """The calls of one test. Only `subject` and `calls` have to be given."""

    subject: Subject
    reference: ReferenceKind | None = ReferenceKind.INDEPENDENT
    seed = 0
    runs_on_cpu = True
    expected_failure: ExpectedFailure | None = None
    is_unlucky: Unlucky | None = None
    checks_names = True  # a kernel that Paddle does not know is a mistake in the test
    is_a_model = False  # its calls are timed even if they launch several kernels

    @abstractmethod
    def calls(self, context: Context) -> Iterable[Call | Outcome]:
        """An Outcome stands for a call that could not be made."""

    def relaxed(self) -> Sequence[str]:
        """The reason for every way in which a tolerance of its calls was loosened."""
        return ()

    @contextlib.contextmanager
    def environment(self) -> Iterator[None]:
        """In which its calls are made and judged."""
        with dygraph_on(current()):  # paddle.seed reaches only the current device
            paddle.seed(self.seed)
            yield

    def conclude(self, checker: Checker) -> None:
        checker.conclude(Unproven.FAILS, unseen_kernels(checker.tally))

    def timed_calls(self, context: Context) -> Iterable[Call | Outcome] | None:
        """For `bench`."""
        return None

    def recipe(self, index: int) -> Recipe | None:
        """For `repro`: of the call in this place."""
        return None

    def open(self, test: DeviceTestCase) -> Checker:
        """Ends the test if the device lacks the kernels."""
        context = test._context(self.subject)
        context = replace(
            context,
            runs_on_cpu=self.runs_on_cpu,
            expected_failure=self.expected_failure,
            is_unlucky=self.is_unlucky,
        )
        checker = Checker(context, test._tally)
        checker.require_kernels(self.checks_names)
        return checker

    def judge(self, checker: Checker) -> list[Outcome]:
        checker.tally.result.reference = self.reference or checker.tally.result.reference
        with self.environment():
            outcomes = checker.judge(self.calls(checker.context))
        checker.add(Outcome(relaxed=tuple(self.relaxed())))
        return outcomes

    def check(self, test: DeviceTestCase) -> None:
        """The whole body of a test."""
        with test._reporting():
            self.judge(checker := self.open(test))
            self.conclude(checker)


class Recipe(ABC):
    """How a call was made, so that it can be made smaller and written out."""

    call: Call
    kernels: Sequence[str]

    @abstractmethod
    def like(self, model: Call, sample: Sample, warm_up: Sample | None) -> Call:
        """The same call of other arrays."""

    @abstractmethod
    def body(self, call: Call, writer: PythonWriter) -> str:
        """Of a function that makes the call of the tensors `x`."""

    def verify(self, call: Call, writer: PythonWriter) -> str:
        """The body of a function that asserts of `outputs` what values cannot say."""
        return "pass"


def generated_test(subject: Subject, body: Callable[..., None], *arguments: Any) -> Callable[[Any], None]:
    """A test method whose subject is known before it runs."""

    def method(self: DeviceTestCase) -> None:
        body(self, *arguments)

    vars(method).update(subject=subject, body=body, arguments=arguments)
    return method


def source_test(subject: Subject, make: Callable[..., Source], *arguments: Any) -> Callable[[Any], None]:
    """A test method that checks `make(test, *arguments)`."""
    return generated_test(subject, _check, make, *arguments)


def source_of(test: Any) -> Source | None:
    method = getattr(type(test), test._testMethodName)
    if getattr(method, "body", None) is not _check:
        return None
    make, *arguments = method.arguments
    return make(test, *arguments)


def _check(test: DeviceTestCase, make: Callable[..., Source], *arguments: Any) -> None:
    make(test, *arguments).check(test)
