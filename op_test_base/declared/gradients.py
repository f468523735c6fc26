"""The Trials that check the gradients of a declared operator."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from op_test_base import dtypes
from op_test_base.checks import gradient
from op_test_base.checks.compare import Expected, Overflowed
from op_test_base.checks.gradient import draw_cotangent
from op_test_base.checks.tolerance import Sensitivity
from op_test_base.declared.calls import Call, as_real, declared_function, read_only
from op_test_base.device import cpu
from op_test_base.engine.trial import Trial
from op_test_base.modes import dygraph, static
from op_test_base.modes.guards import dygraph_on
from op_test_base.records.case import Case, flatten

_OVERFLOW_ATTEMPTS = 8  # to find an element that the gradient depends on
_LARGEST_DIFFERENTIABLE_INTEGER = 10_000  # differences cannot resolve the terms of a larger one's sum


class DifferentiatedCall(Call):
    def grad_trials(self) -> Iterator[Trial]:
        if not self._wrt:
            return
        gradients = self._gradients
        case = replace(self._case("api"), wrt=self._wrt, cotangents=self._cotangents)
        yield replace(self._trial(case), gradients=gradients)
        if self._fits_in_place() and 0 in self._wrt:
            in_place = self._case("inplace_api").function
            # A leaf may not be overwritten.
            case = replace(case, function=lambda tensors: in_place([tensors[0].clone(), *tensors[1:]]))
            yield replace(self._trial(case, in_place=True), gradients=gradients, form="on a copy")

    def overflow_trials(self) -> Iterator[Trial]:
        """NaN or infinity in an upstream gradient must reach what depends on it, for loss scaling."""
        heads = [head for head, array in enumerate(self._cotangents) if array is not None and array.size]
        if self._wrt and heads and self.dtype == "int64":
            yield from self._wide_integer_trials()
        if not (self._wrt and heads and self.dtype in dtypes.FLOATS and self._truth.backward):
            return
        head, upstream = heads[0], self._cotangents[heads[0]]
        assert upstream is not None
        for element in self.rng.permutation(upstream.size)[:_OVERFLOW_ATTEMPTS]:
            unit = [None if array is None else np.zeros(array.shape) for array in self._cotangents]
            unit[head].flat[element] = 1  # type: ignore[union-attr]
            weights = [np.abs(found) for found in self._truth.backward(self._real_inputs, unit)]
            if any(weight.any() for weight in weights):
                break
        gradients = {
            position: _overflowed(self._gradients[position], weight)
            for position, weight in zip(self._wrt, weights)
        }
        for value in (np.nan, np.inf):
            cotangents = list(self._cotangents)
            cotangents[head] = spoiled = upstream.copy()
            spoiled.flat[element] = value
            trial = self._trial(replace(self._case("api"), wrt=self._wrt, cotangents=cotangents))
            description = f"{trial.description} with {value} in the upstream gradient"
            modes = tuple(mode for mode in trial.modes if mode != "dynamic")[:1]
            yield replace(
                trial, description=description, modes=modes, gradients=gradients, decoy=None, form="overflow"
            )

    def _wide_integer_trials(self) -> Iterator[Trial]:
        """A gradient is linear in its upstream, so one past 2^32 has an exact answer too."""
        values = self._truth.values
        if self.sample.is_on_kink or not all(
            np.allclose(found, np.round(found), 0, 1e-4) for found in values
        ):
            return
        factor = 2**33 + 1
        cotangents = [None if array is None else np.asarray(array * factor) for array in self._cotangents]
        trial = self._trial(replace(self._case("api"), wrt=self._wrt, cotangents=cotangents))
        masks = self._truth.undecided or [np.zeros(found.shape, bool) for found in values]
        gradients = {
            position: Expected(
                found.shape,
                np.dtype("int64"),
                np.asarray(np.round(found).astype("int64") * factor),
                undecided=mask,
            )
            for position, found, mask in zip(self._wrt, values, masks)
        }
        description = f"{trial.description} with an upstream gradient past 2^32"
        yield replace(trial, description=description, gradients=gradients, decoy=None, form="overflow")

    def second_grad_trials(self) -> Iterator[Trial]:
        """The gradient is itself an operator, of the inputs and the cotangents, and is checked like one."""
        if not self._wrt or self.sample.is_on_kink or not all(array.size for array in self._inputs):
            return
        first_order, api, count = self._truth.backward, self._case("api").function, len(self._inputs)
        if first_order is None:
            return
        heads = [position for position, array in enumerate(self._cotangents) if array is not None]

        def function(tensors: Sequence[Any]) -> list[Any]:
            for position in self._wrt:
                tensors[position].stop_gradient = False
            outputs = api(tensors[:count])
            sources = [tensors[position] for position in self._wrt]
            return static.gradients([outputs[head] for head in heads], sources, list(tensors[count:]))

        def forward(arrays: gradient.Arrays) -> list[np.ndarray]:
            upstream = dict(zip(heads, arrays[count:]))
            return first_order(arrays[:count], [upstream.get(head) for head in range(len(self._cotangents))])

        inputs = [*self._inputs, *(array for array in self._cotangents if array is not None)]
        wrt = (*self._wrt, *range(count, len(inputs)))
        cotangents = [
            draw_cotangent(self._inputs[position].shape, self._inputs[position].dtype, self.rng)
            for position in self._wrt
        ]
        case = Case(
            function, inputs, [*self._names, *(f"upstream {head}" for head in heads)], wrt, cotangents
        )
        wide = [dtypes.widen(array) for array in inputs]
        truth = gradient.true_gradient(
            forward, partial(_on_cpu, case), wide, wrt, as_real(cotangents), self.rng
        )
        description = f"the gradient of {self._describe('api')}"
        gradients = self._expected_gradients(truth, wide, wrt, cotangents, inputs)
        yield Trial(
            case,
            description,
            tuple(mode for mode in self._modes() if mode != "dynamic"),  # the inner upstream has fixed sizes
            [None] * len(self._wrt),
            gradients,
            sample=self.sample,
            form="gradient",
        )

    @cached_property
    def _wrt(self) -> tuple[int, ...]:
        chosen = (
            self.test.differentiable if self.sample.differentiable is None else self.sample.differentiable
        )
        tested = np.dtype(self.dtype)
        wrt = tuple(
            position
            for position, (argument, array) in enumerate(zip(self._arguments, self._inputs))
            if (chosen is None or argument in chosen)
            and (dtypes.is_inexact(array.dtype) if dtypes.is_inexact(tested) else array.dtype == tested)
        )
        largest = np.inf if dtypes.is_inexact(tested) else _LARGEST_DIFFERENTIABLE_INTEGER
        is_smooth = all((np.abs(as_real([self._inputs[position]])[0]) < largest).all() for position in wrt)
        return wrt if is_smooth or self.sample.is_on_kink else ()

    @cached_property
    def _real_inputs(self) -> list[np.ndarray]:
        """Integers too are differentiated as float64."""
        return [
            as_real([array])[0] if position in self._wrt else array
            for position, array in enumerate(self._wide)
        ]

    @cached_property
    def _cotangents(self) -> list[np.ndarray | None]:
        heads = self.test.differentiable_outputs
        tested = np.dtype(self.dtype)
        return [
            draw_cotangent(output.shape, output.dtype, self.rng)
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
    def _truth(self) -> gradient.TrueGradient:
        cotangents = as_real(self._cotangents)
        if self.test.reference_grad is None:
            if self.sample.is_on_kink:
                raise gradient.NoGradient("a sample on a kink needs a reference_grad to state the convention")
            case = replace(self._case("api"), wrt=self._wrt)
            backward: gradient.Backward = partial(_on_cpu, case, legacy=self._modes() == ("legacy",))
        else:
            backward = self._stated_gradient
            if self.sample.is_on_kink:
                return gradient.TrueGradient(backward(self._real_inputs, cotangents), backward)
        return gradient.true_gradient(
            self._forward, backward, self._real_inputs, self._wrt, cotangents, self.rng
        )

    @cached_property
    def _gradients(self) -> dict[int, Expected]:
        return self._expected_gradients(self._truth, self._real_inputs, self._wrt, self._cotangents)

    def _stated_gradient(self, arrays: gradient.Arrays, cotangents: gradient.Cotangents) -> list[np.ndarray]:
        upstream = cotangents[0] if len(cotangents) == 1 else list(cotangents)
        function = partial(declared_function(self.test, "reference_grad"), upstream)
        with np.errstate(all="ignore"):
            stated = flatten(self.sample.call(function, read_only(arrays)))
        return as_real([np.asarray(stated[position]) for position in self._wrt])

    def _expected_gradients(
        self,
        truth: gradient.TrueGradient,
        wide: Sequence[np.ndarray],
        wrt: Sequence[int],
        cotangents: gradient.Cotangents,
        inputs: Sequence[np.ndarray] = (),
    ) -> dict[int, Expected]:
        count, backward = len(wide), truth.backward
        heads = [position for position, array in enumerate(cotangents) if array is not None]

        def recompute(arrays: list[np.ndarray]) -> list[np.ndarray]:
            assert backward
            upstream = dict(zip(heads, arrays[count:]))
            return backward(arrays[:count], [upstream.get(head) for head in range(len(cotangents))])

        # An operator that selects has a gradient that only jumps when its inputs move; that is no rounding.
        held = frozenset(range(count) if self.test.exact or self.sample.is_on_kink else ())
        everything = [*wide, *as_real([cotangents[head] for head in heads])]
        moved: dict[float, Sensitivity] = {}
        gradients = {}
        for index, position in enumerate(wrt):
            dtype, values = (inputs or self._inputs)[position].dtype, truth.values[index]
            rule = self.accuracy.rule(
                dtype, False, (self.test.tolerance, self.sample.tolerance), is_gradient=True
            )
            if dtypes.is_inexact(dtype):
                rule = rule.with_eps(truth.eps)
            else:
                values = np.trunc(np.round(values, 4))
            sensitivity = moved.setdefault(
                rule.eps, Sensitivity(recompute, everything, truth.values, rule.eps, held)
            )
            spread = partial(sensitivity.spread, index) if backward else None
            undecided = truth.undecided[index] if truth.undecided else None
            if undecided is not None and undecided.size and undecided.mean() > 0.5:
                raise gradient.NoGradient(
                    f"most elements of {self._describe('api')} lie on a kink or in a tie"
                )
            gradients[position] = Expected(values.shape, dtype, values, rule, spread, undecided)
        return gradients


def _overflowed(usual: Expected, weight: np.ndarray) -> Expected:
    """`weight` is how much each element depends on the spoiled one. A slight dependence may underflow."""
    reaches = np.asarray(weight > max(1e-2 * weight.max(initial=0), 1e-6))
    undecided = np.asarray((weight > 0) | (False if usual.undecided is None else usual.undecided))
    return Overflowed(
        usual.shape, usual.dtype, usual.values, usual.rule, usual.spread, undecided, reaches=reaches
    )


def _on_cpu(
    case: Case, arrays: gradient.Arrays, cotangents: gradient.Cotangents, legacy: bool = False
) -> list[np.ndarray]:
    """Paddle's own gradient, in float64 on the CPU."""
    case = replace(case, inputs=arrays, cotangents=cotangents)
    if legacy:
        seen = static.run([case], cpu(), launches=[], legacy=True)[0]
    else:
        with dygraph_on(cpu()):
            seen = dygraph.evaluate(case, cpu())
    return [
        np.zeros_like(arrays[position]) if found is None else dtypes.widen(found)
        for position, found in seen.gradients.items()
    ]


BUILDERS: dict[str, Callable[[DifferentiatedCall], Iterator[Trial]]] = {
    "output": DifferentiatedCall.output_trials,
    "inplace": DifferentiatedCall.inplace_trials,
    "grad": DifferentiatedCall.grad_trials,
    "second_grad": DifferentiatedCall.second_grad_trials,
}
