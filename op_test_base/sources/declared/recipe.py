"""A call of a declared class, for a reproducer."""

from __future__ import annotations

from functools import partial

from op_test_base.core.call import Call, Form
from op_test_base.core.sample import Sample
from op_test_base.core.spelling import Code
from op_test_base.sources.declared.description import Check, Declared, function_of
from op_test_base.sources.declared.plan import Plan
from op_test_base.sources.python_writer import PythonWriter
from op_test_base.sources.source import Recipe


class DeclaredRecipe(Recipe):
    def __init__(self, test: Declared, check: Check, plan: Plan, call: Call) -> None:
        self._test, self._check, self._plan = test, check, plan
        self.call, self.kernels = call, test.kernels

    def like(self, model: Call, sample: Sample, warm_up: Sample | None) -> Call:
        if not (builder := self._plan.builder(sample, "smaller", model.depth, warm_up)):
            raise ValueError("this Paddle takes no such sample")
        is_extreme = model.form is Form.EXTREME_UPSTREAM
        built = builder.extreme_upstreams() if is_extreme else builder.of(self._check)
        return next(call for call in built if call.form is model.form)

    def body(self, call: Call, writer: PythonWriter) -> str:
        assert call.sample
        count = len(call.sample.arrays())
        api = writer.expression(
            function_of(
                self._test, "inplace_api" if call.form in (Form.IN_PLACE, Form.IN_PLACE_ON_A_COPY) else "api"
            )
        )
        tensors = [Code(f"x[{position}]") for position in range(count)]
        if call.form is Form.IN_PLACE_ON_A_COPY:
            tensors[0] = Code("x[0].clone()")
        made = f"{api}({call.sample.call(writer.arguments, tensors)})"
        if call.form is Form.IN_PLACE:
            return f"{made}\n    return [x[0]]"
        if call.form is not Form.SECOND_ORDER:
            return f"return flatten({made})"
        heads = [int(name.removeprefix("upstream ")) for name in call.case.names[count:]]
        sources = [position for position in call.case.wrt if position < count]
        lines = [
            f"for i in {sources}:\n        x[i].stop_gradient = False",
            f"out = flatten({made})",
            f"heads, sources = [out[i] for i in {heads}], [x[i] for i in {sources}]",
            f"return gradients(heads, sources, x[{count}:], again=True)",
        ]
        return "\n    ".join(lines)

    def verify(self, call: Call, writer: PythonWriter) -> str:
        assert call.sample
        tensors = [Code(f"x[{position}]") for position in range(len(call.sample.arrays()))]
        arguments = call.sample.call(partial(writer.arguments, Code("outputs")), tensors)
        return f"{writer.expression(self._test.verify)}({arguments})"
