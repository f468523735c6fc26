"""Turn a declared operator and its samples into Trials."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from op_test_base import device_file, dtypes
from op_test_base.case import Case, flatten
from op_test_base.checks import gradient
from op_test_base.checks.compare import Expected, NotFinite
from op_test_base.checks.tolerance import Rule, Sensitivity, Tolerance, Unspecified
from op_test_base.device import cpu
from op_test_base.modes import dygraph, static
from op_test_base.modes.guards import dygraph_on
from op_test_base.sample import Sample
from op_test_base.trial import Trial

if TYPE_CHECKING:
    from op_test_base.op_test import OpTest

_OVERFLOW_ATTEMPTS = 8  # to find an element that the gradient depends on
_LARGEST_DIFFERENTIABLE_INTEGER = 10_000  # differences cannot resolve the terms of a larger one's sum


def declared_function(test: OpTest, name: str) -> Any:
    """A class attribute that may be a plain function (`api = paddle.abs`) or a method."""
    function = inspect.getattr_static(test, name)
    is_method = inspect.isfunction(function) and function.__code__.co_varnames[:1] == ("self",)
    return getattr(test, name) if is_method or isinstance(function, staticmethod) else function


class Accuracy:
    """The rules for one test, and the reasons for every way in which they were loosened."""

    def __init__(self, kernels: Sequence[str], dtype: str) -> None:
        self._dtype = dtype
        self._relaxations = device_file.current().relaxations(kernels, dtype)
        self.reasons = [str(relaxation) for relaxation in self._relaxations]

    def rule(
        self, result: np.dtype, exact: bool, tolerances: Sequence[Tolerance | None], is_gradient: bool = False
    ) -> Rule:
        if not dtypes.is_inexact(result):
            return Rule()
        rule = Rule() if exact else Rule.of(result, np.dtype(self._dtype))
        for relaxation in self._relaxations:
            if relaxation.mantissa_bits is not None and not exact:
                rule = rule.with_eps(2.0**-relaxation.mantissa_bits)
            if relaxation.flush_denormals:
                rule = replace(rule, smallest=float(dtypes.finfo(result).tiny)).loosened(1)
            if not exact:
                rule = rule.loosened(relaxation.units)
        for tolerance in tolerances:
            if tolerance and not exact and tolerance.applies(self._dtype, is_gradient):
                rule = rule.loosened(tolerance.units, tolerance.floor)
                self.reasons.append(f"set by the test: {tolerance.reason}")
        return rule


@dataclass
class Call:
    """One sample of a declared operator, in one dtype."""

    test: OpTest
    sample: Sample
    dtype: str
    accuracy: Accuracy
    rng: np.random.Generator
    decoy: Sample | None = None

    def __post_init__(self) -> None:
        arrays = self.sample.arrays()
        self._arguments = [argument for argument, _, _ in arrays]
        self._names = [name for _, name, _ in arrays]
        self._inputs = [array for _, _, array in arrays]
        self._wide = [dtypes.widen(array) for array in self._inputs]

    def output_trials(self) -> Iterator[Trial]:
        yield self._trial(self._case("api"))

    def inplace_trials(self) -> Iterator[Trial]:
        if self._fits_in_place():
            case = self._case("inplace_api")

            def function(tensors: Sequence[Any]) -> list[Any]:
                case.function(tensors)
                return [tensors[0]]

            yield self._trial(replace(case, function=function, updated=frozenset({0})), in_place=True)

    def grad_trials(self) -> Iterator[Trial]:
        if not self._wrt:
            return
        gradients = self._expected_gradients(self._truth, self._real_inputs, self._wrt, self._cotangents)
        case = replace(self._case("api"), wrt=self._wrt, cotangents=self._cotangents)
        yield replace(self._trial(case), gradients=gradients)
        if self._fits_in_place() and 0 in self._wrt:
            in_place = self._case("inplace_api").function
            # A leaf may not be overwritten.
            case = replace(case, function=lambda tensors: in_place([tensors[0].clone(), *tensors[1:]]))
            yield replace(self._trial(case, in_place=True), gradients=gradients, form="on a copy")

    def overflow_trials(self) -> Iterator[Trial]:
        """NaN or infinity in an upstream gradient must reach what depends on it: loss scaling relies on that."""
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
        else:
            return
        gradients: dict[int, Expected] = {
            position: NotFinite(
                weight.shape,
                self._inputs[position].dtype,
                np.full(weight.shape, np.nan),
                undecided=np.asarray(weight <= max(1e-2 * weight.max(initial=0), 1e-6)),
            )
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
        masks = self._truth.undecided or [None] * len(values)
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
            self._draw(self._inputs[position].shape, self._inputs[position].dtype) for position in self._wrt
        ]
        case = Case(
            function, inputs, [*self._names, *(f"upstream {head}" for head in heads)], wrt, cotangents
        )
        wide = [dtypes.widen(array) for array in inputs]
        truth = gradient.true_gradient(
            forward, partial(_on_cpu, case), wide, wrt, _real(cotangents), self.rng
        )
        description = f"the gradient of {self._describe('api')}"
        gradients = self._expected_gradients(truth, wide, wrt, cotangents, inputs)
        yield Trial(
            case,
            description,
            self._modes(),
            [None] * len(self._wrt),
            gradients,
            sample=self.sample,
            form="gradient",
        )

    def _case(self, api_name: str) -> Case:
        api = declared_function(self.test, api_name)
        updated = frozenset(
            position for position, argument in enumerate(self._arguments) if argument in self.test.updates
        )
        return Case(
            lambda values: flatten(self.sample.call(api, values)), self._inputs, self._names, updated=updated
        )

    def _describe(self, api_name: str) -> str:
        name = getattr(declared_function(self.test, api_name), "__name__", "").lstrip("_")
        is_telling = name.isidentifier() and name != api_name
        return f"{name if is_telling else f'{type(self.test).__name__}.{api_name}'}{self.sample!r}"

    def _modes(self) -> tuple[str, ...]:
        return self.sample.modes or tuple(self.test.modes)

    def _trial(self, case: Case, in_place: bool = False) -> Trial:
        others = [array for _, _, array in self.decoy.arrays()] if self.decoy else []
        # Its indices and bounds are valid for this call only if all else about the two is the same.
        is_twin = bool(others) and repr(self.decoy) == repr(self.sample)
        upstream = [
            None if array is None else self._draw(array.shape, array.dtype) for array in case.cotangents
        ]
        verify = self.test.verify
        return Trial(
            case,
            self._describe("inplace_api" if in_place else "api"),
            ("dygraph",) if in_place else self._modes(),
            self._outputs[:1] if in_place else self._outputs,
            sample=self.sample,
            form="in place" if in_place else "plain",
            decoy=replace(case, inputs=others, cotangents=upstream) if is_twin else None,
            verify=verify
            and (lambda outputs: self.sample.call(partial(verify, _real(outputs, False)), self._wide)),
        )

    def _fits_in_place(self) -> bool:
        if self.test.inplace_api is None or not self._inputs or "dygraph" not in self._modes():
            return False
        result = self._outputs[0]
        return bool(result and (result.shape, result.dtype) == (self._inputs[0].shape, self._inputs[0].dtype))

    def _reference(self, arrays: gradient.Arrays) -> list[Any]:
        with np.errstate(all="ignore"):
            results = flatten(self.sample.call(declared_function(self.test, "reference"), _read_only(arrays)))
        return [
            item if item is None or isinstance(item, Unspecified) else np.asarray(item) for item in results
        ]

    def _forward(self, arrays: gradient.Arrays) -> list[np.ndarray | None]:
        return [
            dtypes.widen(item) if isinstance(item, np.ndarray) else None for item in self._reference(arrays)
        ]

    @cached_property
    def _outputs(self) -> list[Expected | None]:
        results = self._reference(self._wide)
        values = [dtypes.widen(item) if isinstance(item, np.ndarray) else None for item in results]
        stated = (*self.sample.output_dtypes, *[None] * len(results))
        exact = self.test.exact or self.sample.is_exact
        moved: dict[float, Sensitivity] = {}
        outputs: list[Expected | None] = []
        for position, result in enumerate(results):
            if result is None:
                outputs.append(None)
            elif isinstance(result, Unspecified):
                outputs.append(Expected(tuple(result.shape), np.dtype(result.dtype or self.dtype)))
            else:
                dtype = np.dtype(stated[position] or self._usual_dtype(result.dtype))
                rule = self.accuracy.rule(dtype, exact, (self.test.tolerance, self.sample.tolerance))
                rule = replace(rule, signed_zeros=self.sample.has_signed_zeros)
                sensitivity = moved.setdefault(
                    rule.eps, Sensitivity(self._forward, self._wide, values, rule.eps)
                )
                outputs.append(
                    Expected(
                        result.shape, dtype, values[position], rule, partial(sensitivity.spread, position)
                    )
                )
        return outputs

    def _usual_dtype(self, computed: np.dtype) -> np.dtype:
        """The reference computes in double precision what the kernel returns in the dtype under test."""
        tested = np.dtype(self.dtype)
        if computed == np.float64:
            return dtypes.finfo(tested).dtype if dtypes.is_inexact(tested) else np.dtype("float32")
        if computed == np.complex128:
            return np.result_type(np.complex64, tested if tested.kind in "fc" else np.float32)
        return computed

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
        is_smooth = all((np.abs(_real([self._inputs[position]])[0]) < largest).all() for position in wrt)
        return wrt if is_smooth or self.sample.is_on_kink else ()

    @cached_property
    def _real_inputs(self) -> list[np.ndarray]:
        """Integers too are differentiated as float64."""
        return [
            _real([array])[0] if position in self._wrt else array for position, array in enumerate(self._wide)
        ]

    @cached_property
    def _cotangents(self) -> list[np.ndarray | None]:
        heads = self.test.differentiable_outputs
        tested = np.dtype(self.dtype)
        return [
            self._draw(output.shape, output.dtype)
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

    def _draw(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        return draw_cotangent(shape, dtype, self.rng)

    @cached_property
    def _truth(self) -> gradient.TrueGradient:
        cotangents = _real(self._cotangents)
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

    def _stated_gradient(self, arrays: gradient.Arrays, cotangents: gradient.Cotangents) -> list[np.ndarray]:
        upstream = cotangents[0] if len(cotangents) == 1 else list(cotangents)
        function = partial(declared_function(self.test, "reference_grad"), upstream)
        with np.errstate(all="ignore"):
            stated = flatten(self.sample.call(function, _read_only(arrays)))
        return _real([np.asarray(stated[position]) for position in self._wrt])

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
        everything = [*wide, *_real([cotangents[head] for head in heads])]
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


def draw_cotangent(shape: tuple[int, ...], dtype: np.dtype, rng: np.random.Generator) -> np.ndarray:
    """Random, so that a kernel which ignores, permutes or averages it shows; never near zero."""
    if dtype.kind == "b":
        return np.asarray(rng.random(shape) < 0.7)
    signs = 1 if dtype.kind == "u" else 2 * rng.integers(0, 2, shape) - 1
    if not dtypes.is_inexact(dtype):
        return np.asarray(signs * rng.integers(1, 6, shape)).astype(dtype)
    values = signs * rng.uniform(0.25, 1.5, shape)
    return dtypes.narrow(values + 1j * rng.uniform(-1, 1, shape) if dtype.kind == "c" else values, dtype)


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


def _real(arrays: Sequence[Any], integers_too: bool = True) -> list[Any]:
    def convert(array: np.ndarray) -> np.ndarray:
        return (
            array.astype(np.float64)
            if integers_too and not dtypes.is_inexact(array.dtype)
            else dtypes.widen(array)
        )

    return [None if array is None else convert(array) for array in arrays]


def _read_only(arrays: gradient.Arrays) -> list[np.ndarray]:
    """A reference that wrote into its argument would change the sample."""
    views = [array.view() for array in arrays]
    for view in views:
        view.flags.writeable = False
    return views


BUILDERS: dict[str, Callable[[Call], Iterator[Trial]]] = {
    "output": Call.output_trials,
    "inplace": Call.inplace_trials,
    "grad": Call.grad_trials,
    "second_grad": Call.second_grad_trials,
}
