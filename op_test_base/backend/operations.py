"""The operators that a Case uses, with their arguments. A program is built to learn them, and never run."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from op_test_base.backend import current, internals, signatures
from op_test_base.backend.errors import Caught
from op_test_base.backend.modes.guards import static_on
from op_test_base.backend.modes.operator import Graph
from op_test_base.backend.tensors import to_paddle
from op_test_base.core.call import Case, flatten
from op_test_base.core.operation import RESULT, UPSTREAM, Operation, TensorInfo
from op_test_base.dtypes import widen
from op_test_base.operators import facts

import paddle

_UNKNOWN: Any = object()


def operations_of(case: Case, is_legacy: bool, results: Sequence[np.ndarray | None] = ()) -> list[Operation]:
    """The function must be one that works in a program: making an eager tensor there kills the process.

    `results` are the right values of what it returns.
    """
    names = (
        [each.name for each in case.operator.inputs]
        if case.operator
        else [f"input_{name}" for name in range(len(case.inputs))]
    )
    with static_on(current()), internals.programs.without_stacks():
        program, returned = (_translated(case, names), []) if is_legacy else _built(case, names)
        ops = [op for op in program.global_block().ops if op.name().startswith("pd_op.")] if program else []
        known = list(itertools.zip_longest(returned, results, case.cotangents))
        return [_operation(op, dict(zip(names, case.inputs)), known) for op in ops]


def _built(case: Case, names: Sequence[str]) -> tuple[Any, list[Any]]:
    """The program, and what the function returned."""
    program, returned = paddle.static.Program(), []
    # A program may not take these arguments. The operators up to the error still count.
    with Caught(), paddle.static.program_guard(program, paddle.static.Program()):
        if case.operator:
            Graph(program.global_block(), case.operator.with_arrays(case.inputs), backward=False)
        else:
            dtypes = (to_paddle(np.empty(0, array.dtype)).dtype for array in case.inputs)
            shapes = (list(array.shape) for array in case.inputs)
            returned = flatten(
                case.function(list(map(internals.programs.program_input, names, shapes, dtypes)))
            )
    return program, returned


def _translated(case: Case, names: Sequence[str]) -> Any:
    """Paddle's own translation gives a legacy operator's slots and attributes today's names."""
    with internals.programs.legacy_programs():
        legacy, _ = _built(case, names)
        for name in filter(legacy.global_block().has_var, names):
            legacy.global_block().var(name).persistable = True  # else nothing would define it
    with Caught():  # Paddle has no newer form of it
        return paddle.pir.translate_to_pir(legacy.desc)
    return None


def _operation(op: Any, given: Mapping[str, np.ndarray], known: Sequence[tuple[Any, Any, Any]]) -> Operation:
    """`known` has each value that the function returns, with its right elements and its upstream gradient."""
    name = op.name().removeprefix("pd_op.").rstrip("_")
    kinds = signatures.parameters(name)
    arguments = {key: plain(value) for key, value in _attributes(op).items() if key in kinds}
    for key, value in zip(op.get_input_names() if kinds else (), op.operands_source()):
        kind = kinds.get(key, "Tensor")
        arguments[key] = (
            _tensor(value, given) if "Tensor" in kind else as_attribute(_numbers(value, given), kind)
        )
    if kinds and op.num_results() and RESULT not in kinds and op.result(0).is_dense_tensor_type():
        arguments[RESULT] = info = _tensor(op.result(0), {})
        for value, *arrays in known:
            if isinstance(value, paddle.pir.Value) and value.is_same(op.result(0)):
                for key, array in zip((RESULT, UPSTREAM), arrays):
                    if array is not None and key not in kinds:
                        arguments[key] = TensorInfo(info.dtype, array.shape, *value_range(array))
    return Operation(name, {key: value for key, value in arguments.items() if value is not _UNKNOWN})


def _attributes(op: Any) -> dict[str, Any]:
    with Caught():  # Paddle cannot hand a complex one to Python, and then gives none
        return op.attrs()
    return {}


def plain(value: Any) -> Any:
    """An attribute as a condition spells it."""
    if isinstance(value, (list, tuple)):
        return list(map(plain, value))
    if internals.tensors.is_dtype(value):
        return dtype_text(value)
    with np.errstate(over="ignore"):  # a program keeps 1e-5 in single precision
        return (
            float(str(np.float32(value)))
            if type(value) is float and float(np.float32(value)) == value
            else value
        )


def as_attribute(numbers: list[Any] | None, kind: str) -> Any:
    """Of the tensors that stand for an attribute of this C++ type."""
    is_list = "IntArray" in kind or "vector" in kind
    if numbers is None or not (is_list or len(numbers) == 1):
        return _UNKNOWN
    return plain(numbers if is_list else numbers[0])


def _tensor(value: Any, given: Mapping[str, np.ndarray]) -> Any:
    if not value.initialized():
        return None
    if (maker := value.get_defining_op()).name() == "builtin.combine":
        return [_tensor(each, given) for each in maker.operands_source()]
    if not (value.is_dense_tensor_type() or value.is_selected_row_type()):
        return _UNKNOWN
    shape = None if -1 in value.shape else tuple(value.shape)
    return TensorInfo(dtype_text(value.dtype), shape, *_range(value, given))


def _range(value: Any, given: Mapping[str, np.ndarray]) -> tuple[Any, ...]:
    """Of an input of the call, also where the function has reshaped or broadcast it on the way."""
    maker = value.get_defining_op()
    name, operands = maker.name().partition(".")[2], maker.operands_source()
    if name in facts.KEEPS_VALUES:
        return () if dtype_text(value.dtype) == "bool" else _range(operands[0], given)
    if name in facts.FILLS:
        return tuple(_numbers(operands[-1] if operands else value, given) or ())[:1] * 2
    if name == facts.ADDS:
        left, right = (_range(each, given) for each in operands)
        return left if right == (0, 0) else right if left == (0, 0) else ()
    return value_range(_given_array(maker, given))


def _given_array(maker: Any, given: Mapping[str, np.ndarray]) -> np.ndarray | None:
    attributes = _attributes(maker)
    return given.get(attributes.get("parameter_name") or attributes.get("name", ""))


def value_range(array: np.ndarray | None) -> tuple[Any, ...]:
    if array is None or array.dtype.kind in "cb":
        return ()
    values = widen(array)
    values = values[np.isfinite(values)]
    return (values.min().item(), values.max().item()) if values.size else ()


def _numbers(value: Any, given: Mapping[str, np.ndarray]) -> list[Any] | None:
    """None for values that the program computes."""
    if not value.initialized():
        return None
    maker = value.get_defining_op()
    name, attributes = maker.name().partition(".")[2], _attributes(maker)
    if name in facts.HOLDS_AN_ATTRIBUTE and attributes:
        whole = "int" in dtype_text(attributes["dtype"])
        return [int(each) if whole else each for each in np.ravel(attributes["value"]).tolist()]
    if (array := _given_array(maker, given)) is not None:
        return array.ravel().tolist()
    if name not in facts.JOINS_AN_ATTRIBUTE:
        return None
    parts = [_numbers(each, given) for each in maker.operands_source()]
    return None if None in parts else [number for part in parts for number in part or ()]


def dtype_text(dtype: Any) -> str:
    name = dtype.name.lower()
    return {"fp16": "float16", "fp32": "float32", "fp64": "float64", "bf16": "bfloat16"}.get(name, name)
