"""The helpers that carry a call's tensors to its kernel and back, tried with no operator between them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from op_test_base.backend import Device
from op_test_base.backend.errors import Caught, missing_kernel
from op_test_base.backend.memory import Embedded
from op_test_base.backend.modes.guards import dygraph_on
from op_test_base.backend.modes.run import run
from op_test_base.backend.tensors import to_device
from op_test_base.backend.trace import Trace
from op_test_base.core.call import Call, Case
from op_test_base.core.variant import Variant
from op_test_base.core.vocabulary import Layout, Mode
from op_test_base.operators import facts

import paddle


def carried(arrays: Sequence[np.ndarray], variant: Variant, device: Device) -> list[Any]:
    """The arrays as they come back from a run in this variant that has no operator in it."""

    def function(tensors: Sequence[Any]) -> list[Any]:
        return [tensor.contiguous() if variant.layout is Layout.STRIDED else tensor for tensor in tensors]

    case = Case(function, arrays, list(map(str, range(len(arrays)))))
    return run(
        [(case, Variant(variant.mode, variant.layout))],
        device,
        Trace(is_on=False),
        views=variant.layout is Layout.STRIDED,
    )[0].outputs


def scattered(array: np.ndarray, device: Device) -> np.ndarray:
    """The array after it was written into a strided view; nothing if that spoiled the view's surroundings."""
    target = Embedded(np.zeros_like(array), device.place, 2)
    paddle.assign(to_device(array, device.place), target.tensor)
    return target.values().reshape(array.shape) if target.surroundings_are_intact() else np.empty(0)


def wrong_carriers(call: Call, variant: Variant, device: Device) -> list[str]:
    """Those that spoil tensors like the call's in this variant."""
    case = call.case
    arrays = [array for array in (*case.inputs, *case.cotangents) if array is not None]
    arrays += [np.ones(output.shape, output.dtype) for output in call.outputs if output]
    if case.operator or device.is_cpu or not (arrays := [array for array in arrays if array.size]):
        return []
    updated = [case.inputs[at] for at in case.updated if case.inputs[at].size and case.inputs[at].ndim]

    def spoils(carry: Callable[[], list[Any]], given: list[np.ndarray]) -> bool:
        with Caught() as caught, Trace(is_on=False), dygraph_on(device):
            return not all(one is not None and one.tobytes() == x.tobytes() for one, x in zip(carry(), given))
        return not (caught.error and missing_kernel(caught.error))

    copies = ["memory_copy_h2d", "memory_copy_d2h"]
    if spoils(lambda: carried(arrays, Variant(Mode.DYGRAPH), device), arrays):
        return copies
    if spoils(lambda: carried(arrays, variant, device), arrays):
        helpers = {
            Layout.DENSE: [facts.TO_HOST, facts.TO_DEVICE],
            Layout.OFFSET: [facts.MAKES_VIEWS],
            Layout.STRIDED: [facts.GATHERS_VIEWS],
        }
        return list(filter(device.has, helpers[variant.layout])) or copies
    is_scattered = variant.layout is Layout.STRIDED
    if is_scattered and spoils(lambda: [scattered(array, device) for array in updated], updated):
        return [facts.WRITES_INTO_VIEWS]
    return []
