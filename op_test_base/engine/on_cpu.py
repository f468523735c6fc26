"""Run a call on Paddle's CPU: as a reference in float64, or as a second opinion on a failure."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from op_test_base import dtypes
from op_test_base.backend import Device, cpu
from op_test_base.backend.errors import Caught, missing_kernel
from op_test_base.backend.modes import dygraph, static
from op_test_base.backend.modes.guards import dygraph_on, stride_kernels
from op_test_base.backend.places import require_runnable_on_cpu
from op_test_base.backend.trace import Trace
from op_test_base.core.call import Call, Case, Observation
from op_test_base.core.variant import Variant
from op_test_base.core.vocabulary import Mode
from op_test_base.engine.executor import Execution, Executor
from op_test_base.oracle.gradient import Arrays, Cotangents
from op_test_base.oracle.judge import is_right

SINGLE_FOR_HALVES = dict.fromkeys(dtypes.HALVES, "float32")  # the CPU has few kernels in half precision


class CpuFunction:
    """A Case as a function of float64 arrays: Paddle's own kernels, in the widest dtype that they take."""

    def __init__(self, case: Case, modes: Sequence[Mode], kernels: Sequence[str]) -> None:
        self._case, self._kernels = replace(case, keeps_layout=False, passes=()), kernels
        self._mode = Mode.DYGRAPH if Mode.DYGRAPH in modes else modes[0]
        self._retypings = [_as_given, _single, _wide_integers, self._as_sampled]
        self.is_single = False

    def forward(self, arrays: Arrays) -> list[np.ndarray | None]:
        seen = self._run(replace(self._case, inputs=arrays, wrt=(), cotangents=()))
        return [dtypes.widen(out) if self.is_single and out is not None else out for out in seen.outputs]

    def backward(self, arrays: Arrays, cotangents: Cotangents) -> list[np.ndarray]:
        seen = self.observe(arrays, cotangents)
        return [
            np.zeros_like(arrays[position]) if found is None else dtypes.widen(found)
            for position, found in seen.gradients.items()
        ]

    def observe(self, arrays: Arrays, cotangents: Cotangents) -> Observation:
        """Outputs and gradients from one run."""
        return self._run(replace(self._case, inputs=arrays, cotangents=cotangents))

    def _run(self, case: Case) -> Observation:
        require_runnable_on_cpu(self._kernels)
        first: Exception | None = None
        for retype in self._retypings:
            with Caught() as caught:  # no kernel for this dtype, or it insists on float32 somewhere
                seen = self._evaluate(retype(case))
            if caught.error:
                first = caught.error if first is None or missing_kernel(first) else first
                continue
            self._retypings, self.is_single = [retype], retype in (_single, self._as_sampled)
            return seen
        assert first
        raise first

    def _evaluate(self, case: Case) -> Observation:
        if self._mode is not Mode.DYGRAPH:
            return static.run([case], cpu(), Trace(is_on=False), legacy=self._mode is Mode.LEGACY)[0]
        with dygraph_on(cpu()), stride_kernels(True):
            return dygraph.evaluate(case, cpu())

    def _as_sampled(self, case: Case) -> Case:
        inputs = [array.astype(given.dtype) for array, given in zip(case.inputs, self._case.inputs)]
        return replace(_single(case), inputs=inputs)


def retyped(case: Case, types: Mapping[str, str]) -> Case:
    def convert(array: np.ndarray) -> np.ndarray:
        return array.astype(types[array.dtype.name]) if array.dtype.name in types else array

    upstream = [None if array is None else convert(array) for array in case.cotangents]
    return replace(case, inputs=list(map(convert, case.inputs)), cotangents=upstream)


def in_float32(case: Case) -> Case:
    return retyped(case, SINGLE_FOR_HALVES)


def run_on_cpu(
    case: Case, variant: Variant, kernels: Sequence[str], types: Mapping[str, str] = SINGLE_FOR_HALVES
) -> Execution:
    """The same run as on the device, with these dtypes in the place of others."""
    return Executor(cpu(), kernels).run([(retyped(case, types), variant)])


def raises_on_cpu(call: Call, variant: Variant, kernels: Sequence[str]) -> bool:
    error = run_on_cpu(call.case, variant, kernels).error
    return error is not None and not missing_kernel(error)


def passes_on_cpu(call: Call, variant: Variant, kernels: Sequence[str], like: Observation | None) -> bool:
    """`like` is the device's own result, whose dtypes the wider run is rounded to."""
    run = run_on_cpu(call.case, variant, kernels)
    if run.error:
        return False
    half = next((array.dtype for array in call.case.inputs if array.dtype.name in dtypes.HALVES), None)

    def rounded(array: np.ndarray | None, model: np.ndarray | None) -> np.ndarray | None:
        if half is None or array is None or array.dtype != "float32":
            return array
        is_modelled = model is not None and dtypes.is_inexact(model.dtype)
        return dtypes.narrow(array, model.dtype if model is not None and is_modelled else half)

    seen, models = run.seen[0], itertools.chain(like.outputs if like else (), itertools.repeat(None))
    outputs = list(map(rounded, seen.outputs, models))
    gradients = {at: rounded(array, call.case.inputs[at]) for at, array in seen.gradients.items()}
    return is_right(call, replace(seen, outputs=outputs, gradients=gradients), may_omit=True)


def aliases_on_cpu(call: Call, variant: Variant, kernels: Sequence[str]) -> bool:
    """Views and no-ops return their input's memory there as well."""
    seen = run_on_cpu(call.case, variant, kernels, {}).seen or run_on_cpu(call.case, variant, kernels).seen
    return bool(seen and seen[0].aliases)


def saved_on_cpu(
    save: Callable[[Case, Device], list[np.ndarray | None]], case: Case, kernels: Sequence[str]
) -> list[np.ndarray | None] | None:
    """What `save` takes from a forward pass. None if the CPU cannot make the call."""
    with Caught(), Trace(is_on=False), stride_kernels(False), dygraph_on(cpu()):
        require_runnable_on_cpu(kernels)
        return save(in_float32(case), cpu())
    return None


def _as_given(case: Case) -> Case:
    return case


def _single(case: Case) -> Case:
    return retyped(case, {"float64": "float32", "complex128": "complex64"})


def _wide_integers(case: Case) -> Case:
    return retyped(case, dict.fromkeys(("uint8", "int8", "int16"), "int64"))
