"""Legacy operators on values that cannot be fed or fetched: SelectedRows, sequences, and 8-bit floats.

The values are put straight into the scope of a program with one operator, and read from it afterwards.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from npu_tests.families.legacy import append, block
from op_test_base import NPUPlace, OpTest, device_test, dtypes

import paddle
from paddle.base import core

VarType = core.VarDesc.VarType


@dataclass
class Rows:
    """SelectedRows: `values[i]` is added to row `rows[i]` of a tensor that has `height` rows."""

    values: np.ndarray
    rows: list[int]
    height: int

    def dense(self):
        total = np.zeros((self.height, *self.values.shape[1:]), dtypes.widen(self.values).dtype)
        np.add.at(total, self.rows, dtypes.widen(self.values))
        return total


def selected_rows(values, rows, height):
    """In dygraph: SelectedRows in the memory of a tensor."""
    tensor = core.eager.Tensor(VarType.FP32, [], "rows", VarType.SELECTED_ROWS, False)
    selected = tensor.get_selected_rows()
    selected.set_rows(list(rows))
    selected.set_height(height)
    values = values.contiguous()  # which must outlive the next line
    selected.get_tensor()._share_data_with(values.get_tensor())
    return tensor


@dataclass
class Sequences:
    values: np.ndarray
    offsets: list[list[int]]


@dataclass
class Array:
    tensors: list


class Operator:
    """`outputs` holds what each slot must come to.

    In place of an array, a function may assert it. None marks scratch space.
    An output updates the input whose name begins as its own does before "Out": ParamOut updates Param.
    """

    def __init__(self, op_type, inputs, outputs, /, **attributes):
        self.op_type, self.inputs, self.outputs, self.attributes = op_type, inputs, outputs, attributes
        self.blanks = {}

    def into(self, blank):
        """What "Out" holds before. Some operators leave the shape of their SelectedRows as they find it."""
        self.blanks = {"Out": blank}
        return self


def operator_test(kernel, dtypes=(...,)):
    """Make a method that yields Operators a test of this kernel. Each runs twice, on other values first."""

    def decorate(operators):
        def test(self, make):
            for pair in zip(operators(self, make), operators(self, make)):
                for operator in pair:
                    self.check(operator)

        return device_test([kernel], dtypes)(test)

    return decorate


def reinterpreted(tensor, dtype):
    """The same bytes. Only a view can do that, and tests of some kernels turn views off.

    `paddle.uint16` stands for bfloat16.
    """
    before = paddle.get_flags("FLAGS_use_stride_kernel")
    paddle.set_flags({"FLAGS_use_stride_kernel": True})
    try:
        return tensor.view(core.DataType.UINT16 if dtype == "uint16" else getattr(paddle, dtype))
    finally:
        paddle.set_flags(before)


class InScope(OpTest):
    def on_card(self, array):
        """Paddle takes no NumPy array of a dtype beyond `dtypes.ALL`."""
        if array.dtype.name in dtypes.ALL:
            return self.tensor(array)
        return reinterpreted(self.tensor(array.view(f"i{array.itemsize}")), array.dtype.name)

    def on_host(self, tensor):
        is_uint16 = tensor.dtype == core.DataType.UINT16
        return tensor.numpy().view("uint16" if is_uint16 else str(tensor.dtype).removeprefix("paddle."))

    def check(self, operator):
        scope, names = core.Scope(), {}
        for slot, value in (operator.inputs | operator.blanks).items():
            self.store(scope.var(slot), value)
        for slot in operator.outputs:
            updated = [
                name
                for name in operator.inputs
                if slot != "Out" and slot.endswith("Out") and name.startswith(slot[:-3])
            ]
            names[slot] = updated[0] if updated else slot
        with (
            self.on_device("legacy"),
            paddle.pir_utils.OldIrGuard(),
            paddle.static.program_guard(paddle.static.Program(), paddle.static.Program()),
        ):
            inputs = {slot: declared(slot, value) for slot, value in operator.inputs.items()}
            outputs = {
                slot: inputs.get(name) or declared(name, operator.outputs[slot])
                for slot, name in names.items()
            }
            append(operator.op_type, inputs, outputs, **operator.attributes)
            paddle.static.Executor(NPUPlace()).run(scope=scope)
        for slot, name in names.items():
            self.compare(scope.find_var(name), operator.outputs[slot], f"output {slot}")
        for slot in operator.inputs.keys() - names.values():
            self.compare(scope.find_var(slot), operator.inputs[slot], f"input {slot}, afterwards,")
        scope._remove_from_pool()

    def store(self, variable, value):
        if isinstance(value, Array):
            for item in value.tensors:
                variable.get_dense_tensor_array().append(self.dense(core.DenseTensor(), item))
        elif isinstance(value, Rows):
            selected = variable.get_selected_rows()
            selected.set_rows(list(map(int, value.rows)))
            selected.set_height(value.height)
            selected.sync_index()
            self.dense(selected.get_tensor(), value.values)
        else:
            self.dense(variable.get_tensor(), value)

    def dense(self, tensor, value):
        owner = self.on_card(getattr(value, "values", value))
        tensor._share_data_with(owner.get_tensor())
        if isinstance(value, Sequences):
            tensor.set_lod(value.offsets)
        return tensor

    def compare(self, variable, expected, name):
        if expected is None:
            return
        if isinstance(expected, Array):
            found = variable.get_dense_tensor_array()
            self.assertEqual(len(found), len(expected.tensors), f"the length of {name}")
            for position, item in enumerate(expected.tensors):
                self.compare_dense(found[position], item, name)
        elif isinstance(expected, Rows):
            found = variable.get_selected_rows()
            if expected.rows is not None:
                self.assertEqual(
                    (found.rows(), found.height()),
                    (list(expected.rows), expected.height),
                    f"the rows and height of {name}",
                )
            self.compare_dense(found.get_tensor(), expected.values, name)
        else:
            self.compare_dense(variable.get_tensor(), expected, name)

    def compare_dense(self, tensor, expected, name):
        """An expected array in float64 is a reference. Any other must come back bit for bit."""
        got, expected = (
            self.on_host(core.eager.Tensor(tensor, paddle.CPUPlace())),
            getattr(expected, "values", expected),
        )
        if callable(expected):
            expected(got)
        elif expected.dtype.name in dtypes.ALL:
            is_reference = expected.dtype in (np.float64, np.complex128) and not name.startswith("input")
            self.assert_close(
                got,
                expected,
                name,
                dtype=None if is_reference else expected.dtype.name,
                exact=not is_reference,
            )
        else:
            self.assertEqual(got.dtype, expected.dtype, f"the dtype of {name}")
            self.assert_close(*(array.view(f"i{array.itemsize}") for array in (got, expected)), name)


def declared(name, value):
    kind = {Rows: VarType.SELECTED_ROWS, Array: VarType.DENSE_TENSOR_ARRAY}.get(
        type(value), VarType.DENSE_TENSOR
    )
    return block().create_var(name=name, type=kind, persistable=True)
