"""A plain test that takes its places from `op_test`. The dispatch trace says which kernels it tests."""

from __future__ import annotations

import contextlib
import functools
import unittest
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import numpy as np

from op_test_base.backend import internals
from op_test_base.backend.errors import Caught
from op_test_base.backend.trace import Trace
from op_test_base.core.attempt import Step
from op_test_base.core.errors import StopTest, explain
from op_test_base.core.launches import Launch
from op_test_base.core.outcome import Outcome
from op_test_base.core.problem import call_hash
from op_test_base.core.subject import Subject
from op_test_base.core.vocabulary import Kind, Mode, Status
from op_test_base.engine import endings
from op_test_base.engine.dispatches import dispatched
from op_test_base.engine.executor import Execution
from op_test_base.operators import facts
from op_test_base.oracle.judge import Failure
from op_test_base.sources.checker import Checker
from op_test_base.sources.classic.placed import PlacedTest

import paddle

__unittest = __tracebackhide__ = True

_COMPARISONS = {
    np: "allclose array_equal",
    np.testing: """assert_allclose assert_array_equal assert_equal assert_almost_equal
        assert_array_almost_equal""",
}


@functools.cache
def traced(test_class: type) -> type[unittest.TestCase]:
    names = {name: getattr(test_class, name) for name in ("__module__", "__qualname__")}
    return type(test_class.__name__, (test_class, _Traced), names)


class _Comparisons:
    """Those of arrays that a test makes with NumPy. One that zeros would pass too is no evidence."""

    def __init__(self) -> None:
        self.elements, self.has_failed, self._is_inside = 0, False, False

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for owner, names in _COMPARISONS.items():
                for name in names.split():
                    watched = functools.partial(self._compare, getattr(owner, name))
                    stack.enter_context(mock.patch.object(owner, name, watched))
            yield

    def _compare(self, function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        pair = arguments[:2] or [keywords.pop(name) for name in ("actual", "desired") if name in keywords]
        compare = lambda *arrays: function(*arrays, *arguments[2:], **keywords)  # noqa: E731
        if self._is_inside or len(pair) < 2 or not any(map(_is_array, pair)):
            return compare(*pair)
        self._is_inside, holds = True, False
        try:
            holds = (answer := compare(*pair)) is None or bool(answer)
            if holds:
                self.elements += _telling_elements(compare, *pair)
            return answer
        finally:
            self._is_inside = False
            self.has_failed |= not holds


def _is_array(value: Any) -> bool:
    return isinstance(value, (np.ndarray, np.generic, paddle.Tensor)) or (
        isinstance(value, list) and any(map(_is_array, value[:1]))
    )


def _telling_elements(compare: Callable[..., Any], got: Any, expected: Any) -> int:
    zeros = None
    with Caught():  # a ragged list has no size
        zeros = np.zeros_like(got)
    try:
        is_blind = zeros is None or got is expected or compare(zeros, expected) is not False
    except AssertionError:
        is_blind = False
    return 0 if is_blind or zeros is None else zeros.size


class _Traced(PlacedTest):
    def run(self, result: Any = None) -> Any:
        body = getattr(self, self._testMethodName)
        setattr(self, self._testMethodName, functools.wraps(body)(lambda: self._run_traced(body)))
        return super().run(result)

    def _run_traced(self, body: Callable[[], object]) -> None:
        comparisons, trace, mismatch = _Comparisons(), Trace(), None
        try:
            with trace, trace.dispatches(*Mode), comparisons.watching():
                body()
        except AssertionError as error:
            if not comparisons.has_failed or self._tally.result.samples:
                raise
            mismatch = error
        finally:
            print(trace.output())
        if (mismatch or comparisons.elements) and not self._tally.result.samples:
            with self._checker_on(None) as checker:
                _account_for(checker, trace.launches(), comparisons.elements, mismatch)
        if mismatch:
            raise mismatch


def _account_for(
    checker: Checker, launches: Sequence[Launch], elements: int, mismatch: AssertionError | None
) -> None:
    context, device = checker.context, checker.context.device
    known = [launch for launch in launches if launch.kernel in internals.registry.registered_kernels()]
    ran = dispatched(context, Mode.DYGRAPH, Execution(launches=known))
    if lacking := [kernel for each in ran.dispatches for kernel in each.fallbacks]:
        reason = f"Paddle ran {', '.join(dict.fromkeys(lacking))} on the CPU"
        checker.add(Outcome(subject=Subject(tuple(dict.fromkeys(lacking)))))
        checker.add(endings.unsupported(context, list(dict.fromkeys(lacking)), reason))
    # What a random kernel draws is the test's input, which nothing is compared with.
    kernels = [kernel for kernel in device.own_kernels(launches) if kernel not in facts.RANDOM]
    kernels = [kernel for kernel in kernels if kernel not in facts.PLUMBING]
    if not kernels and not (context.attempt.isolating and not mismatch):
        return
    dtypes = {each.dtype for each in launches if each.kernel in kernels and each.is_on(device.backend)}
    subject = Subject(tuple(kernels), dtypes.pop() or None if len(dtypes) == 1 else None)
    checker.add(Outcome(subject=subject))
    checker.tally.next_index()
    if mismatch is None:
        return checker.add(Outcome(Status.PASS, compared=elements))
    step = Step(kernels, subject.dtype, context.name, call_hash(context.name, ""))
    checker.add(checker.context.failed(step, Failure(Kind.INVALID, explain(mismatch)), kernels))
    raise StopTest
