"""What a classic test's attributes say: one call of a legacy operator, and its stated outputs."""

from __future__ import annotations

import unittest
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from op_test_base import dtypes
from op_test_base.backend import internals
from op_test_base.core.legacy_operator import LegacyOperator, Named

import paddle

__unittest = __tracebackhide__ = True

# One operator may have a kernel for each of these, and its attributes choose among them.
_KERNEL_VARIANTS = ("", "_raw", "_infer", "_with_xshape", "_with_flatten", "_tensor")


def operator_of(test: Any) -> LegacyOperator:
    op_type = getattr(test, "op_type", None)
    if not op_type:
        raise AttributeError(f"{type(test).__name__} sets no op_type")
    proto = internals.legacy.operator_proto(op_type)
    if proto is None:
        raise unittest.SkipTest(f"Paddle {paddle.__version__} has no operator {op_type}")
    inputs, outputs = getattr(test, "inputs", {}), getattr(test, "outputs", {})
    slots = {slot.name for slot in proto.inputs}
    if unknown := [name for name in inputs if name not in slots]:
        raise unittest.SkipTest(f"{op_type} has no input {unknown[0]} in Paddle {paddle.__version__}")
    if absent := [slot.name for slot in proto.inputs if not slot.dispensable and slot.name not in inputs]:
        raise ValueError(f"{op_type} needs the input {absent[0]}, which is not in self.inputs")
    results = {slot.name for slot in proto.outputs}
    attributes = getattr(test, "attrs", None) or {}
    return LegacyOperator(
        op_type,
        [tensor for slot, value in inputs.items() for tensor in _tensors(slot, value)],
        {
            key: internals.legacy.legacy_attribute(value)
            for key, value in attributes.items()
            if value is not None
        },
        [tensor for slot, value in outputs.items() if slot in results for tensor in _tensors(slot, value)],
    )


def half_of(operator: LegacyOperator) -> np.dtype | None:
    """The 16-bit float type that the operator works in, if any."""
    types = [tensor.array.dtype for tensor in (*operator.inputs, *operator.outputs)]
    return next((dtype for dtype in types if dtype.name in dtypes.HALVES), None)


def float_attributes(operator: LegacyOperator) -> dict[str, np.dtype]:
    """The attributes that name a float type."""
    by_code = {dtype_code(name): np.dtype(name) for name in dtypes.FLOATS}
    return {
        key: by_code[int(value)]
        for key, value in operator.attributes.items()
        if key.endswith("dtype") and hasattr(value, "__int__") and int(value) in by_code
    }


def positions(tensors: Sequence[Named], names: str | Iterable[str], kind: str) -> list[int]:
    """Where the tensors with these names, or in these slots, stand."""
    found = []
    for name in [names] if isinstance(names, str) else names:
        matches = [index for index, tensor in enumerate(tensors) if name in (tensor.name, tensor.slot)]
        if not matches:
            raise ValueError(f"{name!r} is not among self.{kind}: {[tensor.name for tensor in tensors]}")
        found += matches
    return found


def likely_kernels(op_type: str, gradient: bool) -> tuple[str, ...]:
    """The kernels that an operator may choose. Only the dispatch trace knows which one it does."""
    stems = dict.fromkeys([internals.registry.kernel_name(op_type), op_type])
    names = [stem + variant for stem in stems for variant in _KERNEL_VARIANTS]
    known = internals.registry.registered_kernels()
    backward = [name + "_grad" for name in names if gradient and name + "_grad" in known]
    return tuple(backward or [name for name in names if name in known])


def dtype_code(name: str) -> int:
    return int(internals.legacy.legacy_attribute(getattr(paddle, name)))


def as_array(value: Any) -> np.ndarray:
    """Classic tests hold bfloat16 as uint16."""
    array = np.asarray(value)
    return array.view(dtypes.BFLOAT16) if array.dtype == np.uint16 else array


def _tensors(slot: str, value: Any) -> Iterator[Named]:
    is_named_list = isinstance(value, list) and all(
        isinstance(item, (tuple, list)) and len(item) == 2 and isinstance(item[0], str) for item in value
    )
    for name, data in value if is_named_list else [(slot, value)]:
        array, lod = data if isinstance(data, tuple) else (data, ())
        yield Named(slot, name, as_array(array), lod or ())
