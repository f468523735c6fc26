"""Turn a classic test's checks into Calls, and have the engine judge them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from op_test_base import dtypes
from op_test_base.backend.errors import Caught
from op_test_base.backend.modes.operator import Direct
from op_test_base.backend.operations import operations_of
from op_test_base.core.call import Call, Case, Depth, Observation
from op_test_base.core.errors import StopTest
from op_test_base.core.legacy_operator import LegacyOperator
from op_test_base.core.outcome import Outcome
from op_test_base.core.subject import Subject
from op_test_base.core.vocabulary import Mode, ReferenceKind
from op_test_base.engine import endings
from op_test_base.engine.conclusion import Unproven
from op_test_base.engine.context import Context
from op_test_base.oracle.accuracy import Accuracy
from op_test_base.oracle.compare import Difference, Expected
from op_test_base.oracle.gradient import NoGradient, draw_cotangent
from op_test_base.sources.checker import Checker
from op_test_base.sources.classic import expected, python_api
from op_test_base.sources.classic.description import half_of, likely_kernels
from op_test_base.sources.classic.reference import WiderOperator, with_zeros
from op_test_base.sources.source import Source

__unittest = __tracebackhide__ = True

# A kernel sees the real sizes whatever the graph declared, so a large call is not made a second time.
_LARGEST_DYNAMIC = 1 << 16
_LARGEST_VARIED = 1 << 22  # the program holds the tensors once for each variant
STATED_ONLY = "no random upstream gradient: the CPU does not confirm user_defined_grads"


@dataclass
class _Stated(Source):
    """One call of a check. The next one, if there is any, depends on how it went."""

    subject: Subject
    call: Call
    reasons: Callable[[], Sequence[str]]
    reference: ReferenceKind | None = None

    def calls(self, context: Context) -> list[Call]:
        return [self.call]

    def relaxed(self) -> Sequence[str]:
        return self.reasons()

    @contextlib.contextmanager
    def environment(self) -> Iterator[None]:
        """A file's own checker runs in the mode that the file has set."""
        yield

    def conclude(self, checker: Checker) -> None:
        checker.conclude(Unproven.GOES_ON)
        if checker.tally.result.problems:
            raise StopTest


class OperatorCheck:
    """`api` is the test's `python_api` and `python_out_sig`, for dygraph and PIR."""

    def __init__(
        self, operator: LegacyOperator, checker: Checker, api: tuple[Any, Any], is_gradient: bool = False
    ) -> None:
        self.operator, self.checker, self._api, self._device = operator, checker, api, checker.context.device
        floats = [array.dtype for array in operator.arrays if dtypes.is_inexact(array.dtype)]
        given = [*floats, *(array.dtype for array in operator.arrays), np.dtype("float32")]
        dtype = (half_of(operator) or given[0]).name
        kernels = likely_kernels(operator.op_type, is_gradient)
        if kernels and not any(map(self._device.has, kernels)):
            checker.add(Outcome(subject=Subject(kernels[:1], dtype)))
            reason = f"{self._device.name} has no kernel {kernels[0]}"
            checker.add(endings.unsupported(checker.context, kernels[:1], reason))
        forward = likely_kernels(operator.op_type, False) if is_gradient else ()
        subject = Subject(kernels, dtype, forward=forward, is_guess=True)
        checker.add(Outcome(subject=subject))
        self._accuracy = Accuracy(subject.all_kernels, dtype if dtype in dtypes.ALL else "float32")

    def outputs(self, wanted: Sequence[int], atol: float, rtol: float, has_scalars: bool) -> None:
        self.operator = replace(self.operator, wanted=wanted)
        stated = expected.StatedOutputs(self.operator, self._device, self._accuracy, atol, rtol, has_scalars)
        outputs = [stated.expected(at) if at in wanted else None for at in range(len(self.operator.outputs))]
        has_lod = any(self.operator.outputs[at].lod for at in wanted)
        call = self._call(outputs, verify=self._verify_lods if has_lod else None)
        self._judge(call, ReferenceKind.STATED, stated.relaxed)

    def observe(self, verify: Callable[[Observation], None] | None = None) -> Observation:
        self.operator = replace(self.operator, wanted=range(len(self.operator.outputs)))
        return self._judge(self._call(verify=verify, is_plain=True))

    def _verify_lods(self, seen: Observation) -> None:
        for at, (tensor, lod) in enumerate(zip(self.operator.outputs, seen.lods)):
            if at in self.operator.wanted and tensor.lod and lod != [list(level) for level in tensor.lod]:
                raise AssertionError(f"output {tensor.name} has the LoD {lod}, expected {tensor.lod}")

    def _call(
        self,
        outputs: Sequence[Expected | None] = (),
        wrt: Sequence[int] = (),
        upstream: Sequence[np.ndarray | None] = (),
        is_plain: bool = False,
        **more: Any,
    ) -> Call:
        """A plain call is run only as the operator, with fixed sizes."""
        operator = self.operator
        function = None if is_plain or any(tensor.lod for tensor in operator.inputs) else self._function()
        others = (Mode.DYGRAPH, Mode.STATIC) if function else ()
        names = [tensor.name for tensor in operator.inputs]
        case = Case(
            function or list,
            operator.arrays,
            names,
            tuple(wrt),
            upstream,
            python_api.updated(operator),
            operator=operator,
        )
        size = sum(tensor.array.size for tensor in (*operator.inputs, *operator.outputs))
        return Call(
            case,
            str(operator),
            (Mode.LEGACY, *others),
            outputs or [None] * len(operator.outputs),
            depth=Depth.EACH_MODE if is_plain or size > _LARGEST_VARIED else Depth.EVERY_VARIANT,
            dynamic=not is_plain and size <= _LARGEST_DYNAMIC,
            output_names=[tensor.name for tensor in operator.outputs],
            unconfirmed=others,  # vendors never call python_api on a device, so it is often out of step
            find_operations=partial(operations_of, case, is_legacy=True),
            **more,
        )

    def _function(self) -> Callable[[Sequence[Any]], list[Any]] | None:
        with Caught():
            return python_api.as_function(self.operator, *self._api) if callable(self._api[0]) else None
        self.checker.add(Outcome.of_loss("python_api was left out: it does not fit the operator's arguments"))
        return None

    def _judge(
        self, call: Call, reference: ReferenceKind | None = None, relaxed: Sequence[str] = ()
    ) -> Observation:
        """`relaxed` grows as the call is judged."""
        source = _Stated(
            self.checker.context.subject, call, lambda: [*self._accuracy.reasons, *relaxed], reference
        )
        outcomes = source.judge(self.checker)
        source.conclude(self.checker)
        return next((each.observation for each in outcomes if each.observation), Observation([]))


class GradientCheck(OperatorCheck):
    def prepare(self, wrt: Sequence[int], heads: Sequence[int], without: set[str]) -> None:
        """Upstream gradients take the shapes and dtypes of the real outputs; files' are often dummies."""
        self.operator = replace(self.operator, wanted=heads, without=without)
        self._wrt, self._heads, checker = wrt, heads, self.checker
        call = self._call(is_plain=True)
        self._outputs: list[np.ndarray | None] = [None] * len(self.operator.outputs)
        if checker.may_try(call):
            with Caught(), checker.trying(call):
                self._outputs = Direct(self.operator, self._device.place).forward(self.operator.arrays)
        if any(self._outputs[head] is None for head in heads):  # the engine says what is wrong, and with whom
            forward = likely_kernels(self.operator.op_type, False)
            checker.add(Outcome(subject=replace(checker.context.subject, kernels=forward, forward=())))
            absent = [
                Expected(each.array.shape, each.array.dtype) if at in heads else None
                for at, each in enumerate(self.operator.outputs)
            ]
            self._judge(self._call(absent, is_plain=True))
            checker.add(
                endings.faulty_test(checker.context, "the operator gives no output outside an executor.")
            )

    def upstream(self, arrays: Sequence[np.ndarray] | None) -> list[np.ndarray | None]:
        """The file's upstream gradients, or else those of its loss: the mean of the outputs' means."""
        outputs = [output for head in self._heads if (output := self._outputs[head]) is not None]
        if arrays is None:
            arrays = [np.full(out.shape, 1 / (max(out.size, 1) * len(outputs))) for out in outputs]
        if len(arrays) != len(outputs):
            raise ValueError(f"{len(arrays)} upstream gradients were given for {len(outputs)} outputs")
        given: list[np.ndarray | None] = [None] * len(self._outputs)
        for head, array, output in zip(self._heads, arrays, outputs):
            given[head] = dtypes.narrow(
                array.reshape(output.shape) if array.size == output.size else array, output.dtype
            )
        return with_zeros(given, self._outputs)

    def gradients(self, upstream: Sequence[np.ndarray | None]) -> Observation:
        return self._judge(self._call((), self._wrt, upstream, is_plain=True))

    def against_stated(
        self,
        upstream: Sequence[np.ndarray | None],
        stated: Sequence[np.ndarray],
        relative: float,
        atol: float,
    ) -> bool:
        """Whether Paddle's CPU agrees with the file, and so may speak for other upstream gradients."""
        arrays = self.operator.arrays
        gradients = {
            position: expected.stated_gradient(values, arrays[position], self._accuracy, relative, atol)
            for position, values in zip(self._wrt, stated)
        }
        is_float = all(dtypes.is_inexact(arrays[position].dtype) for position in self._wrt)
        wider = self._wider(upstream) if is_float else None
        try:
            for wanted, values in zip(gradients.values(), wider.first_gradients if wider else ()):
                replace(wanted).judge(dtypes.narrow(values, wanted.dtype))
        except Difference:
            wider = None
        if wider and any(each.is_too_loose() for each in gradients.values()):
            return True  # the check against the CPU says all that this one could
        gradients = {at: expected.never_too_loose(each, self._accuracy) for at, each in gradients.items()}
        call = self._call((), self._wrt, upstream, is_plain=bool(wider), find_gradients=lambda: gradients)
        self._judge(call, ReferenceKind.STATED)
        if is_float and wider is None:
            self.checker.add(Outcome.of_loss(STATED_ONLY))
        return wider is not None

    def against_the_cpu(self, relative: float, rng: np.random.Generator) -> None:
        """Raises NoGradient if the CPU has no gradient that central differences confirm."""
        heads = [output for head in self._heads if (output := self._outputs[head]) is not None]
        upstream = self.upstream([draw_cotangent(head.shape, head.dtype, rng) for head in heads])
        wider = self._wider(upstream)
        if wider is None:
            self.gradients(upstream)  # says so if the device lacks the kernel, or if it raises
            raise NoGradient("neither the CPU nor the device computes this gradient in float32")
        shapes = [
            Expected(wide.shape, seen.dtype)
            if position in self._heads and wide is not None and seen is not None
            else None
            for position, (wide, seen) in enumerate(zip(wider.outputs, self._outputs))
        ]
        call = self._call(shapes, self._wrt, upstream)
        case = replace(
            call.case, cotangents=[up if at in self._heads else None for at, up in enumerate(upstream)]
        )
        find = partial(expected.true_gradients, case, wider, self._accuracy, relative, rng)
        call = replace(call, find_gradients=find)
        if wider.on_cpu:
            try:
                self.checker.context.watchdog.leave_step()
                call.gradients  # noqa: B018
            except NoGradient:
                self.gradients(upstream)
                raise
        self._judge(call, ReferenceKind.PADDLE_CPU)

    def _wider(self, upstream: Sequence[np.ndarray | None]) -> WiderOperator | None:
        self.checker.context.watchdog.leave_step()
        return WiderOperator.find(self.operator, self._device, self._wrt, upstream)
