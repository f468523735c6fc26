"""Append an operator to the legacy program in hand, as fluid's layers did."""

from __future__ import annotations

import unittest
from collections.abc import Sequence
from typing import Any

from op_test_base.backend import internals

import paddle
from paddle.base.data_feeder import check_variable_and_dtype
from paddle.base.layer_helper import LayerHelper

FLOATS = ("float16", "uint16", "float32", "float64")
NUMBERS = (*FLOATS, "int32", "int64")
ANY = (*NUMBERS, "bool")


class Removed(unittest.SkipTest, ValueError):
    """A skip to unittest, and still the ValueError that Paddle's own code catches."""

    def __init__(self, op_type: str) -> None:
        super().__init__(f"Paddle {paddle.__version__} has no operator {op_type}")


def append(
    op_type: str,
    inputs: dict[str, Any],
    /,
    accepts: Sequence[str] = ANY,
    outputs: Sequence[str] = ("Out",),
    result_dtype: Any = None,
    name: str | None = None,
    **attributes: Any,
) -> Any:
    """Returns the first output. `accepts` are the dtypes that the first input may have."""
    if internals.legacy.operator_proto(op_type) is None:
        raise Removed(op_type)
    given = {slot: value for slot, value in inputs.items() if value is not None}
    for position, (slot, value) in enumerate(given.items()):
        for variable in value if position and isinstance(value, list) else [value]:
            check_variable_and_dtype(variable, slot, ANY if position else accepts, op_type)
    helper = LayerHelper(op_type, name=name)
    dtype = result_dtype or next(iter(given.values())).dtype
    results = {slot: helper.create_variable_for_type_inference(dtype) for slot in outputs}
    helper.append_op(type=op_type, inputs=given, outputs=results, attrs=attributes)
    return results[outputs[0]]


def reduce(op_type: str, x: Any, axis: Any, keepdim: bool, accepts: Sequence[str] = ANY, **more: Any) -> Any:
    axes = [axis] if isinstance(axis, int) else [] if axis is None else axis
    is_whole = isinstance(axes, (list, tuple)) and len(axes) in (0, len(getattr(x, "shape", ())))
    return append(op_type, {"X": x}, accepts, dim=axes, keep_dim=keepdim, reduce_all=is_whole, **more)
