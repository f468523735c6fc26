"""The base class of operator tests, in both its forms: declared and classic."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from op_test_base import dtypes as known_dtypes
from op_test_base.backend import current
from op_test_base.backend.tensors import to_device, to_host
from op_test_base.core.call import Observation
from op_test_base.core.outcome import Outcome
from op_test_base.core.sample import Sample, Tolerance
from op_test_base.core.vocabulary import Mode
from op_test_base.oracle.accuracy import Accuracy
from op_test_base.oracle.compare import Expected
from op_test_base.sources.classic.methods import ClassicChecks
from op_test_base.sources.declared import defect_tests, generate
from op_test_base.sources.declared.calls import case_of
from op_test_base.sources.declared.description import Declared
from op_test_base.sources.hand_written.checks import HandWritten

__unittest = __tracebackhide__ = True


class OpTest(Declared, ClassicChecks):
    """Declare `api`, `kernels` and `samples`, and the tests are generated; docs/writing-tests.md says how.

    The methods here are for tests written by hand, under `device_test`.
    """

    _hand_written: HandWritten

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        generate.add_tests(cls)

    @classmethod
    def probe_kernels(cls, method_name: str) -> tuple[str, ...]:
        """The kernels that a test method judges, without running it."""
        subject = getattr(getattr(cls, method_name), "subject", None)
        return subject.kernels if subject else cls._probe_classic(method_name)

    def tensor(self, array: np.ndarray, requires_grad: bool = False) -> Any:
        """A copy of the array on the device."""
        if hasattr(self, "_hand_written"):
            self._hand_written.admit([np.asarray(array)])
        tensor = to_device(array, current().place)
        tensor.stop_gradient = not requires_grad
        return tensor

    def on_device(
        self, mode: str = "dygraph", blamed: Sequence[str] = ()
    ) -> contextlib.AbstractContextManager[None]:
        """Put Paddle into this mode on the device, and trace every kernel that runs in the block.

        `blamed` names the callbacks that answer for an error or a crash in it.
        """
        return self._hand_written.on_device(Mode(mode), blamed)

    def observe(
        self, api: Any, sample: Sample, mode: str = "dygraph", upstream: Sequence[np.ndarray | None] = ()
    ) -> Observation:
        """Run one call on the device. With `upstream`, also the gradients that `sample.wrt` names."""
        chosen = (sample.differentiable or (0,)) if upstream else ()
        wrt = tuple(
            position for position, (argument, _, _) in enumerate(sample.arrays()) if argument in chosen
        )
        case = replace(case_of(sample, api), wrt=wrt, cotangents=upstream)
        how = Mode.STATIC if mode == "dynamic" else Mode(mode)
        return self._hand_written.observe(case, how, f"{getattr(api, '__name__', 'api')}{sample!r}")

    def assert_close(
        self,
        got: Any,
        expected: Any,
        name: str = "the result",
        *,
        dtype: str | None = None,
        exact: bool = False,
        tolerance: Tolerance | None = None,
        blamed: Sequence[str] = (),
    ) -> None:
        """Compare shape, dtype and values. A float64 `expected` stands for the dtype under test."""
        subject, values = getattr(self, self._testMethodName).subject, np.asarray(expected)
        stands_in = values.dtype in (np.float64, np.complex128) and known_dtypes.is_inexact(
            np.dtype(subject.dtype)
        )
        result = np.dtype(dtype or (subject.dtype if stands_in else values.dtype))
        accuracy = Accuracy([*subject.kernels, *subject.needs], subject.dtype)
        rule = accuracy.rule(result, exact, [tolerance], bool(tolerance and tolerance.gradient))
        self._tally.add(Outcome(relaxed=tuple(accuracy.reasons)))
        wanted = Expected(values.shape, result, known_dtypes.widen(values), rule)
        wanted = self._hand_written.allowances.allowed_in(wanted, got)
        self._hand_written.compare(wanted, None if got is None else to_host(got), name, blamed)

    def skip_if_paddle_is_wrong(self, check: str) -> None:
        """Skip a test listed among Paddle's defects, if it goes wrong on the device as on the CPU."""
        defect_tests.skip_if_paddle_is_wrong(self, check, self._hand_written.checker)
