"""The Calls that check the gradients of a declared operator."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from op_test_base import dtypes
from op_test_base.backend.modes import static
from op_test_base.core.call import Call, Case, Form, flatten
from op_test_base.oracle import gradient
from op_test_base.oracle.compare import Expected, Overflowed
from op_test_base.oracle.expected_gradients import (
    Reference,
    as_real,
    expected_gradients,
    require_smooth,
    true_gradient,
)
from op_test_base.oracle.gradient import NoGradient, Precision, TrueGradient, draw_cotangent
from op_test_base.oracle.tolerance import Rule, finite_size
from op_test_base.sampling.rescaling import moved
from op_test_base.sources.declared.calls import OutputCalls, read_only
from op_test_base.sources.declared.description import Check, function_of, has_custom_operator

_OVERFLOW_ATTEMPTS = 8  # to find an element that the gradient depends on
_LARGEST_DIFFERENTIABLE_INTEGER = 10_000  # differences cannot resolve the terms of a larger one's sum


class SampleCalls(OutputCalls):
    def of(self, check: Check) -> Iterator[Call]:
        builders = {
            Check.OUTPUT: self.output,
            Check.IN_PLACE: self.in_place,
            Check.GRAD: self.grad,
            Check.SECOND_GRAD: self.second_grad,
        }
        return builders[check]()

    def grad(self) -> Iterator[Call]:
        if not self._wrt:
            return
        yield replace(self._call(self._differentiated), find_gradients=lambda: self._gradients)
        if self._fits_in_place() and 0 in self._wrt and not self.sample.keeps_layout:
            in_place = self._case("inplace_api").function
            case = replace(
                self._differentiated, function=lambda given: in_place([given[0].clone(), *given[1:]])
            )
            yield replace(self._call(case, Form.IN_PLACE_ON_A_COPY), find_gradients=lambda: self._gradients)

    def extreme_upstreams(self) -> Iterator[Call]:
        """NaN or infinity in an upstream gradient must reach what depends on it, for loss scaling."""
        heads = [head for head, array in enumerate(self._cotangents) if array is not None and array.size]
        try:
            if not (self._wrt and heads and self._gradients):
                return
        except NoGradient:  # the plain call says so
            return
        if self.dtype == "int64":
            yield from self._wide_upstream()
        if self.dtype not in dtypes.FLOATS or not self._truth.backward:
            return
        head, upstream = heads[0], self._cotangents[heads[0]]
        assert upstream is not None
        for element in self.rng.permutation(upstream.size)[:_OVERFLOW_ATTEMPTS]:
            unit = [None if array is None else np.zeros(array.shape) for array in self._cotangents]
            unit[head].flat[element] = 1  # type: ignore[union-attr]
            weights = [np.abs(found) for found in self._truth.backward(self._real_inputs, unit)]
            if any(weight.any() for weight in weights):
                break
        gradients = {at: _overflowed(self._gradients[at], weight) for at, weight in zip(self._wrt, weights)}
        for value in (np.nan, np.inf):
            cotangents = list(self._cotangents)
            cotangents[head] = spoiled = upstream.copy()
            spoiled.flat[element] = value
            call = self._with_upstream(cotangents, gradients, f"{value} in the upstream gradient")
            yield replace(call, modes=call.modes[:1], dynamic=False)

    def _wide_upstream(self) -> Iterator[Call]:
        """A gradient is linear in its upstream, so one past 2^32 has an exact answer too."""
        values = self._truth.values
        if self.sample.is_on_kink or not all(
            np.allclose(found, np.round(found), 0, 1e-4) for found in values
        ):
            return
        factor = 2**33 + 1
        cotangents = [None if array is None else np.asarray(array * factor) for array in self._cotangents]
        gradients = {
            position: replace(
                usual, values=np.asarray(np.round(found).astype("int64") * factor), _accepted=None
            )
            for (position, usual), found in zip(self._gradients.items(), values)
        }
        yield self._with_upstream(cotangents, gradients, "an upstream gradient past 2^32")

    def _with_upstream(
        self, cotangents: gradient.Cotangents, gradients: dict[int, Expected], what: str
    ) -> Call:
        call = self._call(replace(self._differentiated, cotangents=cotangents), Form.EXTREME_UPSTREAM)
        description = f"{call.description} with {what}"
        return replace(call, description=description, find_gradients=lambda: gradients, warm_up=None)

    def second_grad(self) -> Iterator[Call]:
        """The gradient is itself an operator, of the inputs and the cotangents, and is checked like one."""
        if not self._wrt or self.sample.is_on_kink or not all(array.size for array in self._inputs):
            return
        if self.sample.keeps_layout and self.sample.is_once:  # shared operands: the first order shows it all
            return
        first_order, first, count = self._truth.backward, self._differentiated, len(self._inputs)
        if first_order is None:
            return
        heads = [position for position, array in enumerate(self._cotangents) if array is not None]

        def function(tensors: Sequence[Any]) -> list[Any]:
            for position in self._wrt:
                tensors[position].stop_gradient = False
            outputs = first.function(tensors[:count])
            sources = [tensors[position] for position in self._wrt]
            return static.gradients([outputs[head] for head in heads], sources, list(tensors[count:]))

        def forward(arrays: gradient.Arrays) -> list[np.ndarray]:
            upstream = dict(zip(heads, arrays[count:]))
            return first_order(arrays[:count], [upstream.get(head) for head in range(len(self._cotangents))])

        upstream = [array for array in self._cotangents if array is not None]
        case = Case(
            function,
            [*self._inputs, *upstream],
            [*first.names, *(f"upstream {head}" for head in heads)],
            (*self._wrt, *range(count, count + len(heads))),
            [draw_cotangent(self._inputs[at].shape, self._inputs[at].dtype, self.rng) for at in self._wrt],
        )

        def gradients() -> dict[int, Expected]:
            wide = [*self._real_inputs, *as_real(upstream)]
            reference = Reference(
                forward, self._as_on_cpu(case).backward, wide, is_confirmed=self.sample.is_real_size
            )
            return self._expected(true_gradient(reference, case.wrt, case.cotangents, self.rng), wide, case)

        # It is not run with a -1, since the inner upstream gradient has fixed sizes.
        yield Call(
            case,
            f"the gradient of {self._describe('api')}",
            self._modes,
            [None] * len(self._wrt),
            gradients,
            self.depth,
            self.turn,
            sample=self.sample,
            form=Form.SECOND_ORDER,
            find_operations=self._operations,
        )

    @cached_property
    def _has_one_tensor_twice(self) -> bool:
        return len(self.sample.sources()) > len(self._inputs)

    @cached_property
    def _wrt(self) -> tuple[int, ...]:
        chosen = (
            self.test.differentiable if self.sample.differentiable is None else self.sample.differentiable
        )
        tested = np.dtype(self.dtype)
        if self._has_one_tensor_twice and not dtypes.is_inexact(tested):
            return ()  # Paddle cannot add up two gradients in every integer type
        wrt = tuple(
            position
            for position, (argument, name, array) in enumerate(self.sample.arrays())
            if (chosen is None or argument in chosen)
            and name not in self.sample.frozen
            and (dtypes.is_inexact(array.dtype) if dtypes.is_inexact(tested) else array.dtype == tested)
        )
        largest = np.inf if dtypes.is_inexact(tested) else _LARGEST_DIFFERENTIABLE_INTEGER
        is_smooth = all((np.abs(as_real([self._wide[position]])[0]) < largest).all() for position in wrt)
        return wrt if is_smooth or self.sample.is_on_kink else ()

    @cached_property
    def _real_inputs(self) -> list[np.ndarray]:
        return [as_real([array])[0] if at in self._wrt else array for at, array in enumerate(self._wide)]

    @cached_property
    def _cotangents(self) -> list[np.ndarray | None]:
        heads = self.test.differentiable_outputs
        tested = np.dtype(self.dtype)
        return [
            moved(draw_cotangent(output.shape, output.dtype, self.rng), *self.sample.upstream_change)
            if output
            and output.values is not None
            and (heads is None or position in heads)
            and (
                dtypes.is_inexact(output.dtype)
                if dtypes.is_inexact(tested)
                else heads or position == 0 or output.dtype == tested
            )
            else None
            for position, output in enumerate(self._outputs)
        ]

    @cached_property
    def _differentiated(self) -> Case:
        return replace(self._case("api"), wrt=self._wrt, cotangents=self._cotangents)

    @cached_property
    def _backward(self) -> gradient.Backward:
        if self.test.reference_grad is not None:
            return self._stated_gradient
        if not self.may_crash_cpu or self.sample.differentiable is None:
            return self._as_on_cpu(self._differentiated).backward
        every = tuple(at for at, array in enumerate(self._real_inputs) if dtypes.is_inexact(array.dtype))
        backward = self._as_on_cpu(replace(self._differentiated, wrt=every)).backward
        return lambda *arrays: [found for at, found in zip(every, backward(*arrays)) if at in self._wrt]

    @cached_property
    def _largest_part(self) -> float:
        """A tensor that stands in several places gets a sum of gradients, which may cancel, as in x / x."""
        if not self._has_one_tensor_twice:
            return 0.0
        sample = copy.copy(self.sample)
        sample.keeps_layout = False
        apart = replace(self, sample=sample)
        parts = apart._backward(apart._real_inputs, as_real(self._cotangents))
        return max(float(finite_size(part).max(initial=0)) for part in parts)

    @cached_property
    def _truth(self) -> TrueGradient:
        is_stated, backward = self.test.reference_grad is not None, self._backward
        if self.sample.is_on_kink:
            if not is_stated and self.test.reference is not None:
                raise NoGradient("a sample on a kink needs a reference_grad to state the convention")
            return TrueGradient(backward(self._real_inputs, as_real(self._cotangents)), backward)
        if is_stated and self.sample.is_real_size:  # the ordinary samples have verified the formula
            return TrueGradient(backward(self._real_inputs, as_real(self._cotangents)), backward)
        precision = Precision.DOUBLE
        if self.test.reference is None:
            precision = Precision.SINGLE if self._on_cpu.is_single else Precision.MIXED
        is_usable = is_stated or not has_custom_operator(type(self.test))
        reference = Reference(
            self._forward,
            backward if is_usable else None,
            self._real_inputs,
            precision,
            self.sample.is_real_size,
        )
        return true_gradient(reference, self._wrt, self._cotangents, self.rng)

    @cached_property
    def _gradients(self) -> dict[int, Expected]:
        return self._expected(self._truth, self._real_inputs, self._differentiated)

    def _expected(self, truth: TrueGradient, inputs: gradient.Arrays, case: Case) -> dict[int, Expected]:
        is_selection = self.test.exact or self.sample.is_on_kink or self.sample.has_exact_inputs

        def rule_of(dtype: np.dtype, eps: float) -> Rule:
            return self._rule(dtype, eps, is_gradient=True).loosened(floor=self._largest_part)

        return require_smooth(expected_gradients(truth, inputs, case, rule_of, is_selection))

    def _stated_gradient(self, arrays: gradient.Arrays, cotangents: gradient.Cotangents) -> list[np.ndarray]:
        upstream = cotangents[0] if len(cotangents) == 1 else list(cotangents)
        function = partial(function_of(self.test, "reference_grad"), upstream)
        with np.errstate(all="ignore"):
            stated = flatten(self.sample.call(function, read_only(arrays)))
        # A tensor that stands in several places gets the sum of their gradients.
        parts = [
            [each for each, source in zip(stated, self.sample.sources()) if source == at] for at in self._wrt
        ]
        return as_real([np.asarray(sum(each[1:], each[0])) for each in parts])


def _overflowed(usual: Expected, weight: np.ndarray) -> Expected:
    """`weight` is how much each element depends on the spoiled one. A slight dependence may underflow."""
    reaches = np.asarray(weight > max(1e-2 * weight.max(initial=0), 1e-6))
    undecided = np.asarray((weight > 0) | (False if usual.undecided is None else usual.undecided))
    return Overflowed(
        usual.shape,
        usual.dtype,
        usual.values,
        usual.rule,
        usual.spread,
        undecided,
        terms=usual.terms,
        reaches=reaches,
    )
