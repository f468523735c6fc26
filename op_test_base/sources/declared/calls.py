"""Turn a sample of a declared operator into the Calls that check its outputs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from op_test_base import dtypes
from op_test_base.backend.operations import operations_of
from op_test_base.core.call import Call, Case, Depth, Form, Observation, flatten
from op_test_base.core.operation import Operation
from op_test_base.core.sample import Sample, Unspecified
from op_test_base.core.vocabulary import Mode
from op_test_base.engine.on_cpu import CpuFunction
from op_test_base.oracle import gradient
from op_test_base.oracle.accuracy import Accuracy
from op_test_base.oracle.compare import Expected
from op_test_base.oracle.rounding import Rounding
from op_test_base.oracle.tolerance import Rule
from op_test_base.sources.declared.description import Declared, function_of

_DYNAMIC = "dynamic"  # in `modes`: static, with a -1


def case_of(sample: Sample, api: Any, updates: Sequence[Any] = ()) -> Case:
    arrays = sample.arrays()
    return Case(
        lambda values: flatten(sample.call(api, values)),
        [array for _, _, array in arrays],
        [name for _, name, _ in arrays],
        updated=frozenset(
            position for position, (argument, _, _) in enumerate(arrays) if argument in updates
        ),
        keeps_layout=sample.keeps_layout,
    )


@dataclass
class OutputCalls:
    """One sample of a declared operator, in one dtype, in these of the modes that a class may name."""

    test: Declared
    sample: Sample
    dtype: str
    accuracy: Accuracy
    find_seed: Callable[[], int]  # only gradients need one
    mode_names: Sequence[str]
    depth: Depth = Depth.EVERY_VARIANT
    warm_up: Sample | None = None
    turn: int | None = None
    may_crash_cpu: bool = False  # as some of its gradient kernels do, if a gradient is not asked for

    def __post_init__(self) -> None:
        self._inputs = [array for _, _, array in self.sample.arrays()]
        self._modes = tuple(
            dict.fromkeys(Mode.STATIC if name == _DYNAMIC else Mode(name) for name in self.mode_names)
        )
        if self.test.passes:  # they rewrite programs, and each run takes a predictor of its own
            self._modes = tuple(mode for mode in self._modes if mode is not Mode.DYGRAPH)
            self.depth = Depth.EACH_MODE

    def output(self) -> Iterator[Call]:
        yield self._call(self._case("api"))

    def in_place(self) -> Iterator[Call]:
        if self._fits_in_place():
            case = self._case("inplace_api")

            def function(tensors: Sequence[Any]) -> list[Any]:
                case.function(tensors)
                return [tensors[0]]

            yield self._call(replace(case, function=function, updated=frozenset({0})), Form.IN_PLACE)

    def invalid(self) -> Iterator[Call]:
        yield Call(
            self._case("api"),
            self._describe("api"),
            self._modes,
            [],
            sample=self.sample,
            form=Form.INVALID,
            find_operations=self._operations,
        )

    def has_empty_tensor(self) -> bool:
        shapes = [array.shape for array in self._inputs] + [out.shape for out in self._outputs if out]
        return any(0 in shape for shape in shapes)

    def _case(self, api_name: str) -> Case:
        case = case_of(self.sample, function_of(self.test, api_name), self.test.updates)
        if not self.test.passes:
            return case
        weights = (at for at, (name, _, _) in enumerate(self.sample.arrays()) if name in self.test.weights)
        return replace(case, passes=tuple(self.test.passes), weights=frozenset(weights))

    def _describe(self, api_name: str) -> str:
        name = getattr(function_of(self.test, api_name), "__name__", "").lstrip("_")
        is_telling = name.isidentifier() and name != api_name
        return f"{name if is_telling else f'{type(self.test).__name__}.{api_name}'}{self._signature}"

    @cached_property
    def rng(self) -> np.random.Generator:
        return np.random.default_rng(self.find_seed())

    @cached_property
    def _signature(self) -> str:
        return repr(self.sample)

    @cached_property
    def _wide(self) -> list[np.ndarray]:
        return [dtypes.widen(array) for array in self._inputs]

    def _call(self, case: Case, form: Form = Form.PLAIN) -> Call:
        others = self._warm_up_inputs
        upstream = [
            None if array is None else gradient.draw_cotangent(array.shape, array.dtype, self.rng)
            for array in (case.cotangents if others else ())
        ]
        in_place = form in (Form.IN_PLACE, Form.IN_PLACE_ON_A_COPY)
        return Call(
            case,
            self._describe("inplace_api" if in_place else "api"),
            (Mode.DYGRAPH,) if in_place else self._modes,
            self._outputs[:1] if in_place else self._outputs,
            depth=self.depth,
            turn=self.turn,
            dynamic=_DYNAMIC in self.mode_names and self.depth is Depth.EVERY_VARIANT,
            warm_up=replace(case, inputs=others, cotangents=upstream) if others else None,
            verify=self.test.verify and self._verify,
            sample=self.sample,
            form=form,
            find_operations=partial(self._operations, self._outputs, case.cotangents),
        )

    def _operations(
        self, outputs: Sequence[Expected | None] = (), upstream: gradient.Cotangents = ()
    ) -> list[Operation]:
        """Those of the plain form stand for all. Only a function that is declared for programs can tell."""
        in_programs = set(self.test.modes) - {Mode.DYGRAPH}
        case = replace(self._case("api"), cotangents=upstream)
        results = [each.values if each else None for each in outputs]
        return operations_of(case, in_programs == {Mode.LEGACY}, results) if in_programs else []

    def _verify(self, seen: Observation) -> None:
        outputs = [None if array is None else dtypes.widen(array) for array in seen.outputs]
        self.sample.call(partial(self.test.verify, outputs), self._wide)

    @cached_property
    def _warm_up_inputs(self) -> list[np.ndarray]:
        """Its indices and bounds are valid for this call only if all else about the two is the same."""
        if self.warm_up is None or repr(self.warm_up) != self._signature:
            return []
        return [array for _, _, array in self.warm_up.arrays()]

    def _fits_in_place(self) -> bool:
        if (
            self.test.inplace_api is None
            or not self._inputs
            or Mode.DYGRAPH not in self._modes
            or (
                self.sample.keeps_layout and len(self._inputs) > 1
            )  # as in x.add_(x), it may be every operand
        ):
            return False
        result = self._outputs[0]
        return bool(result and (result.shape, result.dtype) == (self._inputs[0].shape, self._inputs[0].dtype))

    @cached_property
    def _on_cpu(self) -> CpuFunction:
        return self._as_on_cpu(self._case("api"))

    def _as_on_cpu(self, case: Case) -> CpuFunction:
        # Without its passes, a function does not launch the kernels that they bring in.
        return CpuFunction(case, self._modes, () if self.test.passes else self.test.kernels)

    def _reference(self, arrays: gradient.Arrays) -> list[Any]:
        if self.test.reference is None:
            return self._on_cpu.forward(arrays)
        with np.errstate(all="ignore"):
            results = flatten(self.sample.call(function_of(self.test, "reference"), read_only(arrays)))
        return [
            item if item is None or isinstance(item, Unspecified) else np.asarray(item) for item in results
        ]

    def _forward(self, arrays: gradient.Arrays) -> list[np.ndarray | None]:
        return [
            dtypes.widen(item) if isinstance(item, np.ndarray) else None for item in self._reference(arrays)
        ]

    def _rule(self, dtype: np.dtype, eps: float = 0.0, is_gradient: bool = False) -> Rule:
        exact = not is_gradient and (self.test.exact or self.sample.is_exact)
        tolerances = self.test.tolerance, self.sample.tolerance
        return self.accuracy.rule(dtype, exact, tolerances, is_gradient, eps)

    @cached_property
    def _outputs(self) -> list[Expected | None]:
        results = self._reference(self._wide)
        values = [dtypes.widen(item) if isinstance(item, np.ndarray) else None for item in results]
        stated = (*self.sample.output_dtypes, *[None] * len(results))
        is_single = self.test.reference is None and self._on_cpu.is_single
        rounding = Rounding(self._forward, self._wide, values, is_single)
        outputs: list[Expected | None] = []
        for position, result in enumerate(results):
            if result is None:
                outputs.append(None)
            elif isinstance(result, Unspecified):
                outputs.append(Expected(tuple(result.shape), np.dtype(result.dtype or self.dtype)))
            else:
                dtype = np.dtype(stated[position] or self._usual_dtype(result.dtype))
                rule = self._rule(dtype, float(np.finfo(np.float32).eps) * is_single)
                rule = replace(rule, signed_zeros=self.sample.has_signed_zeros)
                expected = Expected(result.shape, dtype, values[position], rule)
                outputs.append(rounding.allowed_in(expected, position, self.sample.has_exact_inputs))
        return outputs

    def _usual_dtype(self, computed: np.dtype) -> np.dtype:
        """The reference computes in double precision what the kernel returns in the dtype under test."""
        tested = np.dtype(self.dtype)
        is_widened = any(
            dtypes.is_inexact(each) for each in (tested, *(array.dtype for array in self._inputs))
        )
        if self.test.reference is None and not (is_widened or self._on_cpu.is_single):
            return computed  # the CPU was given the very same integers
        if computed == np.float64:
            return dtypes.finfo(tested).dtype if dtypes.is_inexact(tested) else np.dtype("float32")
        if computed == np.complex128:
            return np.result_type(np.complex64, tested if tested.kind in "fc" else np.float32)
        return computed


def read_only(arrays: gradient.Arrays) -> list[np.ndarray]:
    """A reference that wrote into its argument would change the sample."""
    views = [array.view() for array in arrays]
    for view in views:
        view.flags.writeable = False
    return views
