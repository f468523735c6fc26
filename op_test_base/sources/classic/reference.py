"""The reference of a classic test: its operator in the highest precision that Paddle's CPU has for it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from op_test_base import dtypes
from op_test_base.backend import CPUPlace, Device, internals
from op_test_base.backend.errors import Caught
from op_test_base.backend.modes.operator import Direct
from op_test_base.backend.places import require_runnable_on_cpu
from op_test_base.core.legacy_operator import LegacyOperator
from op_test_base.oracle.expected_gradients import Reference
from op_test_base.oracle.gradient import Arrays, Cotangents, Precision
from op_test_base.sources.classic.description import dtype_code, float_attributes, half_of

_SETTING_SIZE = 4  # a float tensor this small may be a setting, such as a scale, that has to stay float32


class WiderOperator:
    """Takes and returns float64 arrays, whatever it computes in."""

    first_gradients: list[np.ndarray]  # for the upstream gradients that `find` was given

    def __init__(self, call: LegacyOperator, place: Any, wrt: Sequence[int]) -> None:
        self._types = [array.dtype for array in call.arrays]
        self.on_cpu = isinstance(place, CPUPlace)
        if self.on_cpu:
            require_runnable_on_cpu([internals.registry.kernel_name(call.op_type)])
        self._direct, self._wrt = Direct(call, place, wrt), wrt
        self.raw_outputs = self._direct.forward(call.arrays)
        self.inputs = [dtypes.widen(array) for array in call.arrays]
        self.outputs = _wide(self.raw_outputs)

    @classmethod
    def find(
        cls, call: LegacyOperator, device: Device, wrt: Sequence[int] = (), upstream: Cotangents = ()
    ) -> WiderOperator | None:
        """For an operator that only the device has, its own float32 kernel is all that there is."""
        candidates = [(wider, CPUPlace()) for wider in _wider_calls(call, wrt)]
        if wrt or half_of(call):
            candidates.append((candidates[-1][0], device.place))
        for wider, place in candidates:
            with Caught():  # no kernel for this dtype, or it insists on float32 somewhere
                found = cls(wider, place, wrt)
                if wrt:
                    found.first_gradients = found.backward(found.inputs, upstream)
                return found
        return None

    def is_single(self, position: int) -> bool:
        output = self.raw_outputs[position]
        return output is None or output.dtype not in (np.float64, np.complex128)

    def forward(self, arrays: Arrays) -> list[np.ndarray | None]:
        return _wide(self._direct.forward(self._typed(arrays)))

    def backward(self, arrays: Arrays, cotangents: Cotangents) -> list[np.ndarray]:
        upstream = [
            None if output is None or array is None else array.astype(output.dtype).reshape(output.shape)
            for array, output in zip(with_zeros(cotangents, self.outputs), self.raw_outputs)
        ]
        found = _wide(self._direct.gradients(self._typed(arrays), upstream))
        return [
            np.zeros(arrays[position].shape) if values is None else values.reshape(arrays[position].shape)
            for position, values in zip(self._wrt, found)
        ]

    def reference(self, cotangents: Cotangents) -> Reference:
        """`cotangents` are None for the outputs that are not differentiated."""
        heads = [
            out.dtype
            for array, out in zip(cotangents, self.raw_outputs)
            if array is not None and out is not None
        ]
        types = {*(self._types[position] for position in self._wrt), *heads}
        is_double = all(dtype in (np.float64, np.complex128) for dtype in types)
        return Reference(
            self.forward, self.backward, self.inputs, Precision.MIXED if is_double else Precision.SINGLE
        )

    def _typed(self, arrays: Arrays) -> list[np.ndarray]:
        return [np.asarray(array).astype(dtype, copy=False) for array, dtype in zip(arrays, self._types)]


def with_zeros(cotangents: Cotangents, outputs: Cotangents) -> list[np.ndarray | None]:
    """A backward kernel reads the upstream gradient of every float output, differentiated or not."""
    return [
        np.zeros_like(output)
        if given is None and output is not None and dtypes.is_inexact(output.dtype)
        else given
        for given, output in zip(cotangents, outputs)
    ]


def _wider_calls(call: LegacyOperator, wrt: Sequence[int]) -> Iterator[LegacyOperator]:
    double = [dtypes.widen(array) for array in call.arrays]
    single = [
        array.astype(np.float32) if array.dtype.name in dtypes.HALVES else array for array in call.arrays
    ]
    yield _retyped(call, double, "float64")
    is_setting = [
        position > 0 and position not in wrt and array.dtype == np.float32 and array.size <= _SETTING_SIZE
        for position, array in enumerate(call.arrays)
    ]
    if any(is_setting):
        mixed = [kept if keep else wide for keep, kept, wide in zip(is_setting, single, double)]
        yield _retyped(call, mixed, "float64")
    yield _retyped(call, single, "float32")


def _retyped(call: LegacyOperator, arrays: Arrays, dtype: str) -> LegacyOperator:
    """Attributes that name a float type follow the inputs."""
    attributes = {**call.attributes, **dict.fromkeys(float_attributes(call), dtype_code(dtype))}
    return replace(call.with_arrays(arrays), attributes=attributes)


def _wide(arrays: Cotangents) -> list[np.ndarray | None]:
    return [None if array is None else dtypes.widen(array) for array in arrays]
