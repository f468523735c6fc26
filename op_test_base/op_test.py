"""The base class of operator tests, in both its forms: declared and classic."""

from __future__ import annotations

import contextlib
import inspect
import shlex
from collections.abc import Iterable, Iterator, Sequence
from os import environ
from typing import Any, ClassVar

import numpy as np

from op_test_base import dtypes as known_dtypes
from op_test_base.checks.compare import Difference, Expected
from op_test_base.checks.tolerance import Tolerance
from op_test_base.classic.methods import ClassicChecks
from op_test_base.declared import generate
from op_test_base.declared.make import Make
from op_test_base.device import current
from op_test_base.device import trace as witness
from op_test_base.device.tensors import to_device, to_host
from op_test_base.engine.accuracy import Accuracy
from op_test_base.engine.ledger import Ledger
from op_test_base.modes import dygraph, static
from op_test_base.modes.guards import dygraph_on, flags, static_on
from op_test_base.records import settings
from op_test_base.records.case import Case, Observation, flatten
from op_test_base.records.evidence import Evidence, Mismatch
from op_test_base.records.sample import Argument, Sample

__unittest = __tracebackhide__ = True

witness.install()


class OpTest(ClassicChecks):
    """Declare `api`, `kernels`, `reference` and `samples`, and the tests are generated.

    docs/writing-tests.md describes every attribute.
    """

    api: ClassVar[Any] = None
    kernels: ClassVar[Sequence[str]] = ()
    reference: ClassVar[Any] = None  # (*args, **kwargs) -> arrays, from float64 inputs
    dtypes: ClassVar[Sequence[str]] = ()
    grad_dtypes: ClassVar[Sequence[str] | None] = None
    modes: ClassVar[Sequence[str]] = ("dygraph", "static", "dynamic")
    second_order: ClassVar[bool] = False
    exact: ClassVar[bool] = False
    tolerance: ClassVar[Tolerance | None] = None
    inplace_api: ClassVar[Any] = None
    updates: ClassVar[Sequence[Argument]] = ()
    differentiable: ClassVar[Sequence[Argument] | None] = None
    differentiable_outputs: ClassVar[Sequence[int] | None] = None
    reference_grad: ClassVar[Any] = None  # (upstream, *args, **kwargs) -> a gradient for each array
    verify: ClassVar[Any] = None  # (self, outputs, *args, **kwargs); asserts
    random_sample: ClassVar[Any] = None  # (self, make) -> Sample
    invalid_samples: ClassVar[Any] = None  # (self, make) -> Samples

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        generate.add_tests(cls)

    def samples(self, make: Make) -> Iterable[Sample]:
        return ()

    def run(self, result: Any = None) -> Any:
        self.evidence = Evidence()  # a test may be run more than once
        return super().run(result)

    @classmethod
    def probe_kernels(cls, method_name: str) -> tuple[str, ...]:
        """The kernels that a test method judges, without running it."""
        subject = getattr(getattr(cls, method_name), "subject", None)
        return subject.kernels if subject else cls._probe_classic(method_name)

    # For tests written by hand, under `device_test`.

    def tensor(self, array: np.ndarray, requires_grad: bool = False) -> Any:
        """A copy of the array on the device."""
        tensor = to_device(array, current().place)
        tensor.stop_gradient = not requires_grad
        return tensor

    @contextlib.contextmanager
    def on_device(self, mode: str = "dygraph") -> Iterator[None]:
        """Put Paddle into this mode on the device, and witness every kernel that runs in the block."""
        ledger = self._ledger
        launches: list[witness.Launch] = []
        self._mode = mode
        try:
            with contextlib.ExitStack() as stack:
                stack.enter_context((dygraph_on if mode == "dygraph" else static_on)(ledger.device))
                if any(map(ledger.device.is_hidden_by_view, ledger.kernels)):
                    stack.enter_context(flags(FLAGS_use_stride_kernel=False))
                stack.enter_context(witness.watch(launches, "dygraph", "static", "legacy"))
                yield
        finally:
            ledger.record(mode, launches)
        self.evidence.samples += 1

    def observe(
        self, api: Any, sample: Sample, mode: str = "dygraph", upstream: Sequence[np.ndarray | None] = ()
    ) -> Observation:
        """Run one call on the device. With `upstream`, also the gradients that `sample.wrt` names."""
        arrays, chosen = sample.arrays(), sample.differentiable
        wrt = [position for position, (argument, _, _) in enumerate(arrays) if argument in (chosen or (0,))]
        case = Case(
            lambda values: flatten(sample.call(api, values)),
            [array for _, _, array in arrays],
            [name for _, name, _ in arrays],
            tuple(wrt) if upstream else (),
            upstream,
        )
        ledger, call = self._ledger, f"{getattr(api, '__name__', 'api')}{sample!r}"
        launches: list[witness.Launch] = []
        self._mode = mode
        try:
            if mode == "dygraph":
                views = not any(map(ledger.device.is_hidden_by_view, ledger.kernels))
                with dygraph_on(ledger.device):
                    seen = dygraph.run(case, ledger.device, launches=launches, views=views)
            else:
                seen = static.run([case], ledger.device, launches=launches, legacy=mode == "legacy")[0]
        except Exception as error:
            ledger.record(mode, launches)
            ledger.fail_on(error, mode, call)
        ledger.record(mode, launches)
        if seen.damaged:
            ledger.fail(f"overwrote {seen.damaged[0]}", mode, call)
        self.evidence.samples += 1
        return seen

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
        ledger, values = self._ledger, np.asarray(expected)
        assert ledger.dtype
        stands_in = values.dtype in (np.float64, np.complex128) and known_dtypes.is_inexact(
            np.dtype(ledger.dtype)
        )
        result = np.dtype(dtype or (ledger.dtype if stands_in else values.dtype))
        accuracy = Accuracy(ledger.kernels, ledger.dtype)
        rule = accuracy.rule(result, exact, [tolerance], bool(tolerance and tolerance.gradient))
        ledger.note_relaxed(accuracy.reasons)
        wanted = Expected(values.shape, result, known_dtypes.widen(values), rule)
        try:
            ledger.note_units(wanted.judge(None if got is None else to_host(got)), rule.allowed)
        except Difference as difference:
            self.evidence.mismatch = Mismatch(self._testMethodName, self._mode, name, **difference.details)
            ledger.fail(f"{name} {difference}", self._mode, self._testMethodName, blamed)

    _mode = "dygraph"

    def _open_ledger(self, kernels: Sequence[str], dtype: str | None) -> Ledger:
        """Start judging these kernels. Raises Unsupported if the device lacks one."""
        self._ledger = Ledger(current(), kernels, dtype, self.evidence, self._rerun_command())
        self._ledger.require_kernels()
        return self._ledger

    def _rerun_command(self) -> str:
        source = getattr(inspect.getmodule(type(self)), "__file__", None) or type(self).__module__
        words = ["npu-qualify", "run", f"{source}::{type(self).__name__}::{self._testMethodName}"]
        words += ["--device", current().name, "--level", settings.level(), "--seed", str(settings.seed())]
        if environ.get(settings.DEVICE_FILE):
            words += ["--device-file", environ[settings.DEVICE_FILE]]
        return shlex.join(words + ["--fluid"] * settings.fluid())
