"""The same Call in the highest precision that Paddle's CPU has for it: the reference of a classic test."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from op_test_base import dtypes
from op_test_base.checks import gradient
from op_test_base.checks.gradient import Arrays, Cotangents, NoGradient, TrueGradient
from op_test_base.classic.call import Call, dtype_code
from op_test_base.classic.program import Backward, Direct
from op_test_base.device import CPUPlace, Device

_FLOAT32_EPS = float(np.finfo(np.float32).eps)
_SETTING_SIZE = 4  # a float tensor this small may be a setting, such as a scale, that has to stay float32


class Twin:
    """Takes and returns float64 arrays, whatever it computes in."""

    def __init__(self, call: Call, place: Any, backward: Backward | None) -> None:
        self._types = [array.dtype for array in call.arrays]
        self._direct = Direct(call, place, backward)
        self._wrt = backward.wrt if backward else ()
        self.on_cpu = isinstance(place, CPUPlace)
        self.raw_outputs = self._direct.forward(call.arrays)
        self.inputs = [dtypes.widen(array) for array in call.arrays]
        self.outputs = _wide(self.raw_outputs)

    @classmethod
    def find(cls, call: Call, device: Device, backward: Backward | None = None) -> Twin | None:
        """For an operator that only the device has, its own float32 kernel is all that there is."""
        candidates = [(wider, CPUPlace()) for wider in _wider_calls(call, backward.wrt if backward else ())]
        if backward or call.half:
            candidates.append((candidates[-1][0], device.place))
        for wider, place in candidates:
            try:
                twin = cls(wider, place, backward)
                if backward:
                    twin.first_gradients = twin.backward(twin.inputs, backward.upstream)
            except Exception:  # no kernel for this dtype, or it insists on float32 somewhere
                continue
            return twin
        return None

    first_gradients: list[np.ndarray]  # for the upstream gradients that `find` was given

    def forward(self, arrays: Arrays) -> list[np.ndarray | None]:
        return _wide(self._direct.forward(self._typed(arrays)))

    def backward(self, arrays: Arrays, cotangents: Cotangents) -> list[np.ndarray]:
        upstream = [
            None if output is None or array is None else array.astype(output.dtype).reshape(output.shape)
            for array, output in zip(cotangents, self.raw_outputs)
        ]
        found = _wide(self._direct.gradients(self._typed(arrays), upstream))
        return [
            np.zeros(arrays[position].shape) if values is None else values.reshape(arrays[position].shape)
            for position, values in zip(self._wrt, found)
        ]

    def true_gradient(self, cotangents: Cotangents, rng: np.random.Generator) -> TrueGradient:
        """Link 1. `cotangents` are None for the outputs that are not differentiated."""
        used = [(array, out) for array, out in zip(cotangents, self.raw_outputs) if array is not None]
        types = [self._types[position] for position in self._wrt] + [
            out.dtype for _, out in used if out is not None
        ]
        is_double = all(dtype in (np.float64, np.complex128) for dtype in types)
        values = self.first_gradients
        if is_double and gradient.agrees(self.forward, self.inputs, self._wrt, cotangents, values, rng):
            return TrueGradient(values, self.backward)
        # Some float64 kernels hold a float32 inside, which drowns a fine step.
        if gradient.agrees(self.forward, self.inputs, self._wrt, cotangents, values, rng, gradient.SINGLE):
            return TrueGradient(values, self.backward, eps=_FLOAT32_EPS)
        if not is_double:
            where = "the CPU" if self.on_cpu else "the device"
            raise NoGradient(f"the float32 gradient on {where} disagrees with central differences")

        def backward(arrays: Arrays, given: Cotangents) -> list[np.ndarray]:
            return self.backward(arrays, self.with_zeros(given))

        return gradient.true_gradient(self.forward, backward, self.inputs, self._wrt, cotangents, rng)

    def with_zeros(self, cotangents: Cotangents) -> list[np.ndarray | None]:
        return with_zeros(cotangents, self.outputs)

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


def _wider_calls(call: Call, wrt: Sequence[int]) -> Iterator[Call]:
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


def _retyped(call: Call, arrays: Arrays, dtype: str) -> Call:
    """Attributes that name a float type follow the inputs."""
    attributes = {**call.attributes, **dict.fromkeys(call.float_attributes(), dtype_code(dtype))}
    return replace(call.with_arrays(arrays), attributes=attributes)


def _wide(arrays: Cotangents) -> list[np.ndarray | None]:
    return [None if array is None else dtypes.widen(array) for array in arrays]
