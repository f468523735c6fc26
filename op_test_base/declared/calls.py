"""Turn a sample of a declared operator into the Trials that check its outputs."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from op_test_base import dtypes
from op_test_base.checks import gradient
from op_test_base.checks.compare import Expected
from op_test_base.checks.gradient import draw_cotangent
from op_test_base.checks.tolerance import Sensitivity, Unspecified
from op_test_base.device import cpu
from op_test_base.engine.accuracy import Accuracy
from op_test_base.engine.trial import Trial
from op_test_base.modes import dygraph
from op_test_base.modes.guards import dygraph_on
from op_test_base.records.case import Case, flatten
from op_test_base.records.sample import Sample

if TYPE_CHECKING:
    from op_test_base.op_test import OpTest


def declared_function(test: OpTest, name: str) -> Any:
    """A class attribute that may be a plain function (`api = paddle.abs`) or a method."""
    function = inspect.getattr_static(test, name)
    is_method = inspect.isfunction(function) and function.__code__.co_varnames[:1] == ("self",)
    return getattr(test, name) if is_method or isinstance(function, staticmethod) else function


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

    def has_empty_tensor(self) -> bool:
        shapes = [array.shape for array in self._inputs] + [out.shape for out in self._outputs if out]
        return any(0 in shape for shape in shapes)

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
        return f"{name if is_telling else f'{type(self.test).__name__}.{api_name}'}{self._signature}"

    @cached_property
    def _signature(self) -> str:
        return repr(self.sample)

    def _modes(self) -> tuple[str, ...]:
        return self.sample.modes or tuple(self.test.modes)

    def _trial(self, case: Case, in_place: bool = False) -> Trial:
        others = self._decoy_inputs
        upstream = [
            None if array is None else draw_cotangent(array.shape, array.dtype, self.rng)
            for array in case.cotangents
        ]
        verify = self.test.verify
        return Trial(
            case,
            self._describe("inplace_api" if in_place else "api"),
            ("dygraph",) if in_place else self._modes(),
            self._outputs[:1] if in_place else self._outputs,
            sample=self.sample,
            form="in place" if in_place else "plain",
            decoy=replace(case, inputs=others, cotangents=upstream) if others else None,
            verify=verify
            and (lambda outputs: self.sample.call(partial(verify, as_real(outputs, False)), self._wide)),
        )

    @cached_property
    def _decoy_inputs(self) -> list[np.ndarray]:
        """Its indices and bounds are valid for this call only if all else about the two is the same."""
        if self.decoy is None or repr(self.decoy) != self._signature:
            return []
        return [array for _, _, array in self.decoy.arrays()]

    def _fits_in_place(self) -> bool:
        if self.test.inplace_api is None or not self._inputs or "dygraph" not in self._modes():
            return False
        result = self._outputs[0]
        return bool(result and (result.shape, result.dtype) == (self._inputs[0].shape, self._inputs[0].dtype))

    def _reference(self, arrays: gradient.Arrays) -> list[Any]:
        if self.test.reference is None:
            with dygraph_on(cpu()):
                return dygraph.evaluate(replace(self._case("api"), inputs=arrays), cpu()).outputs
        with np.errstate(all="ignore"):
            results = flatten(self.sample.call(declared_function(self.test, "reference"), read_only(arrays)))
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


def as_real(arrays: Sequence[Any], integers_too: bool = True) -> list[Any]:
    def convert(array: np.ndarray) -> np.ndarray:
        return (
            array.astype(np.float64)
            if integers_too and not dtypes.is_inexact(array.dtype)
            else dtypes.widen(array)
        )

    return [None if array is None else convert(array) for array in arrays]


def read_only(arrays: gradient.Arrays) -> list[np.ndarray]:
    """A reference that wrote into its argument would change the sample."""
    views = [array.view() for array in arrays]
    for view in views:
        view.flags.writeable = False
    return views
