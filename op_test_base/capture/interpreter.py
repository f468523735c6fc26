"""Run a program one operator at a time, so that it can be watched like any script."""

from __future__ import annotations

import types
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from op_test_base.backend import cpu, internals, signatures
from op_test_base.backend.tensors import to_device, to_host
from op_test_base.capture.gradient_operators import GradientOperators
from op_test_base.capture.invocation import dtype_name
from op_test_base.capture.position import Position
from op_test_base.core.errors import SetupError
from op_test_base.operators import facts

import paddle

INPUTS = ("pd_op.data", "pd_op.feed")
_PASSED_ON = facts.Names(r"pd_op\.(fetch|shadow_feed|share_data_|print|assert|memcpy\w*)")
_WITH_VALUES = (paddle.Tensor, np.ndarray)  # while another program is built, a constant is an array
_STORING = {"builtin.shadow_output": "output_name", "builtin.set_parameter": "parameter_name"}


class Interpreter:
    """`find` gives the tensor of an input or a parameter, from its name and its value in the program."""

    def __init__(self, find: Callable[[str, Any], Any], file: str, position: Position | None) -> None:
        self.named: dict[str, Any] = {}  # the tensors that were found, and those that the program stores
        self._values: dict[int, Any] = {}  # a tensor, or a list of them
        self._find, self._file, self._position = find, file, position
        self._gradients = GradientOperators([])

    def evaluate(self, program: Any, wanted: Sequence[Any]) -> list[Any]:
        """Raises SetupError for an operator that cannot be run by itself."""
        here = self._position.here if self._position else types.SimpleNamespace(stated=None, is_static=False)
        before, here.is_static = (here.stated, here.is_static), True
        self._gradients = GradientOperators(program.global_block().ops)
        try:
            self._run(program.global_block())
        finally:
            here.stated, here.is_static = before
        return [self._values.get(value.id) for value in wanted]

    def _run(self, block: Any, arguments: Sequence[Any] = (), path: str = "") -> list[Any]:
        """Returns what the block yields."""
        self._values.update(zip((each.id for each in block.args()), arguments))
        for number, op in enumerate(block.ops):
            name, attributes = op.name(), op.attrs()
            given = [
                self._values.get(each.id) if each.initialized() else None for each in op.operands_source()
            ]
            if name == "cf.yield":
                return given
            if self._position:
                layer = attributes.get("struct_name", "").strip("/").replace("/", ".") or _parameter_of(op)
                self._position.here.stated = layer, f"{self._file}:{path}{number}"
            results = self._results(op, given, attributes, f"{path}{number}.")
            self._values.update(zip((each.id for each in op.results()), results))
        return []

    def _results(self, op: Any, given: list[Any], attributes: dict[str, Any], path: str) -> Sequence[Any]:
        name = op.name()
        if name in (*INPUTS, "builtin.parameter"):
            key = attributes.get("parameter_name") or attributes["name"]
            if key not in self.named:
                self.named[key] = self._find(key, op.result(0))
            return [self.named[key]]
        if name in _STORING:
            self.named[attributes[_STORING[name]]] = given[0]
        if name in _PASSED_ON or name in _STORING:
            return given
        if name == "pd_op.if":
            return self._run(list(op.blocks())[0 if given[0].item() else 1], (), path)
        if name == "pd_op.while":
            while given[0].item():
                given = self._run(next(iter(op.blocks())), given[1:], path)
            return given[1:]
        if name == "pd_op.full_int_array" or (name == "pd_op.full" and attributes["place"].is_cpu_place()):
            # An attribute on its way to its operator: no kernel of a device's makes it.
            array = np.asarray(attributes["value"]).astype(dtype_name(attributes["dtype"]))
            array = np.broadcast_to(array, attributes.get("shape", array.shape)).copy()
            return [to_device(array, cpu().place) if paddle.in_dynamic_mode() else array]
        if name in _ON_LISTS:
            return _ON_LISTS[name](*given, **attributes)

        def call(operands: list[Any]) -> Sequence[Any]:
            result = self._call(op, operands, attributes)
            return result if isinstance(result, tuple) else [result]

        return self._gradients.results(op, given, call)

    def _call(self, op: Any, given: list[Any], attributes: dict[str, Any]) -> Any:
        dialect, _, name = op.name().partition(".")
        name = name if name in internals.registry.operator_names() else name.rstrip("_")
        parameters = signatures.parameters(name)
        if dialect != "pd_op" or not parameters or name not in internals.registry.operator_names():
            raise SetupError(f"{self._file} has the operator {op.name()}, which Paddle cannot run by itself")
        named = {**attributes, **dict(zip(op.get_input_names(), given))}
        if name in ("argmax", "argmin"):  # their entries take the arguments of the public functions
            axis = None if named["flatten"] else _argument(named["axis"], "Scalar")
            return getattr(paddle, name)(named["x"], axis, named["keepdims"], named["dtype"])
        arguments = [_argument(named.get(key), kind) for key, kind in parameters.items()]
        return getattr(internals.registry.operator_table(), name)(*arguments)


def _argument(value: Any, kind: str) -> Any:
    """A program hands over as tensors much that a call takes as plain numbers."""
    if "Place" in kind:
        return internals.runtime.current_place()
    if "Tensor" in kind:
        return paddle.assign(value) if isinstance(value, np.ndarray) else value
    is_tensor = isinstance(value, _WITH_VALUES)
    if not (is_tensor or (isinstance(value, list) and value and isinstance(value[0], _WITH_VALUES))):
        return value
    numbers = [
        number for each in ([value] if is_tensor else value) for number in to_host(each).ravel().tolist()
    ]
    return numbers if "IntArray" in kind or "vector" in kind else numbers[0]


def _parameter_of(op: Any) -> str:
    """The older format keeps no names of layers, but a parameter is named after its layer."""
    makers = (each.get_defining_op() for each in op.operands_source() if each.initialized())
    names = (
        maker.attrs()["parameter_name"] for maker in makers if maker and maker.name() == "builtin.parameter"
    )
    return next(names, "").partition(".")[0]


def _written(array: list[Any], tensor: Any, index: Any, **_: Any) -> list[Any]:
    array[index.item() : index.item() + 1] = [tensor]
    return [array]


def _joined(array: list[Any], axis: int, use_stack: bool, **_: Any) -> list[Any]:
    sizes = np.array([1 if use_stack else each.shape[axis] for each in array], np.int32)
    return [(paddle.stack if use_stack else paddle.concat)(array, axis), to_device(sizes, cpu().place)]


# Lists of tensors are Python's here.
_ON_LISTS: dict[str, Any] = {
    "builtin.combine": lambda *tensors, **_: [list(tensors)],
    "builtin.split": lambda tensors, **_: tensors,
    "builtin.slice": lambda tensors, index, **_: [tensors[index]],
    "pd_op.select_input": lambda mask, *choices, **_: [choices[int(mask.item())]],
    "pd_op.create_array": lambda **_: [[]],
    "pd_op.assign_array": lambda array, **_: [list(array)],
    "pd_op.array_length": lambda array, **_: [to_device(np.array([len(array)]), cpu().place)],
    "pd_op.array_read": lambda array, index, **_: [array[index.item()]],
    "pd_op.slice_array_dense": lambda array, index, **_: [array[index.item()]],
    "pd_op.array_write_": _written,
    "pd_op.array_to_tensor": _joined,
}
