"""A classic gradient check: the file's stated gradients if it has any, and the two links."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from op_test_base import dtypes
from op_test_base.checks.compare import Difference, Expected
from op_test_base.checks.gradient import NoGradient, draw_cotangent
from op_test_base.classic import expected
from op_test_base.classic.examiner import CallExaminer
from op_test_base.classic.program import FIXED, Backward, Direct, Result
from op_test_base.classic.twin import Twin, with_zeros
from op_test_base.engine.ledger import KernelFailure
from op_test_base.engine.trial import Trial

__unittest = __tracebackhide__ = True

STATED_ONLY = "no random upstream gradient: the CPU does not confirm user_defined_grads"


class GradientCheck:
    def __init__(
        self, examiner: CallExaminer, wrt: Sequence[int], heads: Sequence[int], without: set[str]
    ) -> None:
        self._examiner, self._call, self._heads = examiner, examiner.call, heads
        self._backward = Backward(wrt, (), without)
        direct = Direct(self._call, examiner.device.place)
        try:  # upstream gradients take the shapes and dtypes of the real outputs; files' are often dummies
            self._outputs = direct.forward(self._call.arrays)
        except Exception:
            examiner.run_program(heads, with_free=False)  # says which kernel it was
            raise
        for head in heads:
            if self._outputs[head] is None:
                problem = f"output {self._call.outputs[head].name} is missing"
                examiner.run_program(heads, with_free=False)
                examiner.ledger.fail(problem, FIXED, str(self._call))

    def from_upstream(self, arrays: Sequence[np.ndarray] | None) -> Backward:
        """The file's upstream gradients, or else those of its loss: the mean of the outputs' means."""
        if arrays is None:
            outputs = [self._output(head) for head in self._heads]
            arrays = [np.full(out.shape, 1 / (max(out.size, 1) * len(outputs))) for out in outputs]
        return self._with(arrays)

    def observe(self, backward: Backward, with_free: bool = True) -> dict[str, Result]:
        return self._examiner.run_program(self._heads, backward, with_free)

    def against_stated(
        self, backward: Backward, stated: Sequence[np.ndarray], relative: float, atol: float
    ) -> tuple[Trial, bool]:
        """Also returns whether Paddle's CPU agrees with the file, and so may speak for other upstreams."""
        gradients = {
            position: expected.stated_gradient(values, self._call.arrays[position], relative, atol)
            for position, values in zip(backward.wrt, stated)
        }
        trial = self._examiner.judge(self.observe(backward, False), [None] * len(self._outputs), gradients)
        if not all(dtypes.is_inexact(self._call.arrays[position].dtype) for position in backward.wrt):
            return trial, False
        twin = Twin.find(self._call, self._examiner.device, backward)
        try:
            for wanted, values in zip(gradients.values(), twin.first_gradients if twin else ()):
                replace(wanted).judge(dtypes.narrow(values, wanted.dtype))
        except Difference:
            twin = None
        if twin is None:
            self._examiner.ledger.note_relaxed([STATED_ONLY])
        return trial, twin is not None

    def by_two_links(self, relative: float, rng: np.random.Generator) -> tuple[Trial, Backward]:
        """Raises NoGradient if link 1 fails."""
        heads = map(self._output, self._heads)
        backward = self._with([draw_cotangent(head.shape, head.dtype, rng) for head in heads])
        results = self.observe(backward)
        twin = Twin.find(self._call, self._examiner.device, backward)
        if twin is None:
            raise NoGradient("neither the CPU nor the device computes this gradient in float32")
        shapes = [
            Expected(wide.shape, seen.dtype)
            if position in self._heads and wide is not None and seen is not None
            else None
            for position, (wide, seen) in enumerate(zip(twin.outputs, self._outputs))
        ]
        self._examiner.judge_forward(results, shapes)
        cotangents = [
            dtypes.widen(array) if position in self._heads and array is not None else None
            for position, array in enumerate(backward.upstream)
        ]
        try:
            truth = twin.true_gradient(cotangents, rng)
        except NoGradient as doubt:
            if not twin.on_cpu:
                self._examiner.ledger.fail(str(doubt), FIXED, str(self._call))
            raise
        gradients = expected.true_gradients(self._call, twin, truth, backward, relative, rng)
        try:
            return self._examiner.judge(results, [None] * len(self._outputs), gradients), backward
        except KernelFailure:
            outputs = [
                expected.forward_output(wide, self._output(position), relative)
                if shape and wide is not None
                else None
                for position, (wide, shape) in enumerate(zip(twin.outputs, shapes))
            ]
            self._examiner.judge_forward(results, outputs)
            raise

    def _output(self, position: int) -> np.ndarray:
        output = self._outputs[position]
        assert output is not None
        return output

    def _with(self, arrays: Sequence[np.ndarray]) -> Backward:
        if len(arrays) != len(self._heads):
            raise ValueError(f"{len(arrays)} upstream gradients were given for {len(self._heads)} outputs")
        given: list[np.ndarray | None] = [None] * len(self._outputs)
        for head, array in zip(self._heads, arrays):
            output = self._output(head)
            shaped = array.reshape(output.shape) if array.size == output.size else array
            given[head] = dtypes.narrow(shaped, output.dtype)
        return replace(self._backward, upstream=with_zeros(given, self._outputs))
