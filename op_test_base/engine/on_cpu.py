"""What a call should give, from a function that computes it in float64."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from op_test_base import dtypes
from op_test_base.backend import cpu, internals
from op_test_base.backend.errors import missing_kernel
from op_test_base.backend.modes import dygraph, static
from op_test_base.backend.modes.guards import dygraph_on, stride_kernels
from op_test_base.backend.trace import Trace
from op_test_base.core.call import Case, Observation
from op_test_base.core.vocabulary import Mode
from op_test_base.oracle.gradient import Arrays, Cotangents


def require_runnable_on_cpu(kernels: Iterable[str]) -> None:
    """Raises, as for a missing kernel, where the run would end in an illegal instruction."""
    if fatal := internals.registry.fatal_cpu_kernels().intersection(
        name.removesuffix("_grad") for name in kernels
    ):
        raise RuntimeError(f"Paddle's CPU kernel of {min(fatal)} needs AVX-512, which this processor lacks")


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
            try:
                seen = self._evaluate(retype(case))
            except Exception as error:  # no kernel for this dtype, or it insists on float32 somewhere
                first = error if first is None or missing_kernel(first) else first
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


def retyped(case: Case, types: dict[str, str]) -> Case:
    def convert(array: np.ndarray) -> np.ndarray:
        return array.astype(types[array.dtype.name]) if array.dtype.name in types else array

    upstream = [None if array is None else convert(array) for array in case.cotangents]
    return replace(case, inputs=list(map(convert, case.inputs)), cotangents=upstream)


def in_float32(case: Case) -> Case:
    """Paddle's CPU has few kernels in half precision."""
    return retyped(case, dict.fromkeys(dtypes.HALVES, "float32"))


def _as_given(case: Case) -> Case:
    return case


def _single(case: Case) -> Case:
    return retyped(case, {"float64": "float32", "complex128": "complex64"})


def _wide_integers(case: Case) -> Case:
    return retyped(case, dict.fromkeys(("uint8", "int8", "int16"), "int64"))
