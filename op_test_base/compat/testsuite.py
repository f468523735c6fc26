"""What files import from `testsuite`, and differences element by element for tests that take their own."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from op_test_base import dtypes
from op_test_base.backend.tensors import to_host, to_paddle
from op_test_base.compat.operator import Operator
from op_test_base.sources.classic.description import operator_of


def create_op(
    scope: Any, op_type: str, inputs: Any, outputs: Any, attrs: Mapping[str, Any], cache_list: Any = None
) -> Any:
    call = operator_of(SimpleNamespace(op_type=op_type, inputs=inputs, outputs=outputs))
    slots: dict[str, list[str]] = {}
    for tensor in (*call.inputs, *call.outputs):
        scope.var(tensor.name).get_tensor()
        slots.setdefault(tensor.slot, []).append(tensor.name)
    return Operator(op_type, **slots, **attrs)


def set_input(scope: Any, op: Any, inputs: Any, place: Any) -> None:
    for tensor in operator_of(SimpleNamespace(op_type=op.type(), inputs=inputs)).inputs:
        target = scope.find_var(tensor.name).get_tensor()
        target.set(to_paddle(tensor.array), place)
        target.set_recursive_sequence_lengths(tensor.lod)


def get_numeric_gradient(
    place: Any,
    scope: Any,
    op: Any,
    inputs: Any,
    input_to_check: str,
    output_names: Sequence[str],
    delta: float = 0.005,
    in_place: bool = False,
) -> np.ndarray:
    """Central differences of the mean of the outputs' means: two runs for each element."""
    set_input(scope, op, inputs, place)
    target = scope.find_var(input_to_check).get_tensor()
    centre = np.array(to_host(target))

    def loss(index: tuple[int, ...], step: float) -> float:
        if in_place:
            set_input(scope, op, inputs, place)
        moved = centre.copy()
        moved[index] += step
        target.set(to_paddle(moved), place)
        op.run(scope, place)
        outputs = [dtypes.widen(to_host(scope.find_var(name).get_tensor())) for name in output_names]
        return float(np.mean([output.mean() for output in outputs]))

    slopes = [(loss(index, delta) - loss(index, -delta)) / (2 * delta) for index in np.ndindex(centre.shape)]
    target.set(to_paddle(centre), place)
    return np.reshape(slopes, centre.shape).astype(np.promote_types(to_paddle(centre).dtype, np.float32))
