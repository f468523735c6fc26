"""Arrays of tensors, which the loops of a static graph keep their steps in."""

import numpy as np

from npu_tests.families.gradient import gradients
from npu_tests.families.legacy import new_tensor
from npu_tests.families.movement import Movement, verbatim
from op_test_base import Sample

import paddle
from paddle import _C_ops


def apply(op_type, inputs, out, **attributes):
    block = paddle.static.default_main_program().current_block()
    block.append_op(type=op_type, inputs=inputs, outputs={"Out": out}, attrs=attributes)
    return out


def new_array(dtype):
    array = paddle.tensor.create_array(dtype)
    array.stop_gradient = False
    return array


def array_of(tensors):
    array = new_array(tensors[0].dtype)
    for position, tensor in enumerate(tensors):
        apply("write_to_array", {"X": tensor, "I": paddle.full([1], position, "int64")}, array)
    return array


def contents(array, like):
    """The array's tensors, which should have the shapes of those in `like`, and then its length."""
    tensors = []
    for position, model in enumerate(like):
        index = paddle.full([1], position, "int64")
        tensors.append(apply("read_from_array", {"X": array, "I": index}, new_tensor(model.dtype)))
        tensors[-1].desc.set_shape(model.shape)  # an array declares one shape for all its tensors
    return [*tensors, paddle.tensor.array_length(array)]


def held(tensors):
    """What `contents` should find."""
    return [*tensors, np.array([len(tensors)])]


def tensor_lists(make):
    """Each has four tensors, of any shapes. None is empty: Paddle does not write those into an array."""
    yield [make(3, 17) for _ in range(4)]
    yield [make(2), make(5, 257), make(16, 16), make(2, 1, 3, 2, 2)]
    yield [make(), make(), make(2, 2, 1, 3), make(1)]


def plain_bounds(window):
    return {"axes": [0], "starts": [window.start], "ends": [window.stop], "infer_flags": [1]}


class Selection(Movement):
    """The operator picks `tensors[window]`, and leaves its input as it was."""

    modes = ["legacy"]
    axes = "*"

    def api(self, tensors, window):
        source, part = array_of(tensors), new_array(tensors[0].dtype)
        apply(self.op_type, {"Input": source}, part, **self.bounds(window))
        return contents(part, tensors[window]), contents(source, tensors)

    def reference(self, tensors, window):
        return held(tensors[window]), held(tensors)

    def samples(self, make):
        for tensors in tensor_lists(make):
            yield Sample(tensors, self.windows[0])
        for window in self.windows[1:]:
            yield Sample([make(3) for _ in range(4)], window)
        yield Sample([make(7)], slice(0, 1, 1)).named("a list of one")
        yield verbatim([make.extremes(), make.extremes()], slice(0, 2, 1))


class SelectionGradient:
    """Called directly: a backward pass would add arrays up, for which few plugins have a kernel."""

    def api(self, tensors, window, upstream):
        inputs = {"Input": array_of(tensors), "Out@GRAD": array_of(upstream)}
        gradients, block = new_array(tensors[0].dtype), paddle.static.default_main_program().current_block()
        operator = block.desc.append_op()
        operator.set_type(f"{self.op_type}_grad")
        for slot, array in inputs.items():
            operator.set_input(slot, [array.name])
        operator.set_output("Input@GRAD", [gradients.name])
        for name, value in self.bounds(window).items():
            operator._set_attr(name, value)
        block._sync_with_cpp()
        return contents(gradients, tensors)

    def reference(self, tensors, window, upstream):
        gradients = [np.zeros_like(tensor) for tensor in tensors]
        gradients[window] = upstream
        return held(gradients)

    def samples(self, make):
        for sample in super().samples(make):
            tensors, window = sample.args
            draw = make.extremes if sample.label == "extremes" else make
            sample.args += ([draw(*tensor.shape) for tensor in tensors[window]],)
            yield sample


class TestSliceArray(Selection):
    op_type, kernels = "slice", ["slice_array"]
    windows = [slice(1, 4), slice(-3, -1), slice(0, 1)]

    def bounds(self, window):
        return plain_bounds(window) | {"decrease_axis": []}


class TestStridedSliceArray(TestSliceArray):
    op_type, kernels = "strided_slice", ["strided_slice_array"]
    windows = [slice(1, 4, 2), slice(3, 0, -2), slice(-4, -1, 1)]

    def bounds(self, window):
        return plain_bounds(window) | {"strides": [window.step], "decrease_axis": []}


class TestSliceArrayGrad(SelectionGradient, TestSliceArray):
    kernels = ["slice_array_grad"]


class TestStridedSliceArrayGrad(SelectionGradient, TestStridedSliceArray):
    kernels = ["strided_slice_array_grad"]


class TestSliceArrayDense(Movement):
    kernels = ["slice_array_dense", "slice_array_dense_grad"]
    modes = ["legacy"]
    axes = "*"

    def api(self, tensors, position):
        bounds = {"axes": [0], "starts": [position], "ends": [position + 1], "infer_flags": [1]}
        out = new_tensor(tensors[0].dtype)
        apply("slice", {"Input": array_of(tensors)}, out, decrease_axis=[0], **bounds)
        out.desc.set_shape(tensors[position].shape)
        return out

    def reference(self, tensors, position):
        return tensors[position]

    def reference_grad(self, upstream, tensors, position):
        gradients = [np.zeros_like(tensor) for tensor in tensors]
        gradients[position] = upstream
        return gradients

    def samples(self, make):
        for tensors in tensor_lists(make):
            yield Sample(tensors, 1)
        yield Sample([make(3, 17) for _ in range(4)], -2)
        yield Sample([make(2, 4, 4, 4, 2)], 0).named("a list of one")
        yield verbatim([make(2), make.extremes()], 1)


class ArrayCopy(Movement):
    modes = ["legacy"]
    axes = "*"

    def api(self, tensors):
        source = array_of(tensors)
        copy = apply(self.op_type, {"X": source}, new_array(tensors[0].dtype), **self.attributes)
        return contents(copy, tensors), contents(source, tensors)

    def reference(self, tensors):
        return held(tensors), held(tensors)

    def samples(self, make):
        for tensors in tensor_lists(make):
            yield Sample(tensors)
        yield verbatim([make.extremes()])


class TestAssignArray(ArrayCopy):
    op_type, attributes = "assign", {}
    kernels = ["assign_array"]


class TestArrayToHost(ArrayCopy):
    op_type, attributes = "memcpy_d2h", {"dst_place_type": 0}
    kernels = ["memcpy_d2h_multi_io"]


class TestReverseArray(ArrayCopy):
    op_type, attributes = "reverse", {"axis": [0]}
    kernels = ["reverse_array"]

    def api(self, tensors):
        flipped = apply(
            self.op_type, {"X": array_of(tensors)}, new_array(tensors[0].dtype), **self.attributes
        )
        return contents(flipped, tensors[::-1])

    def reference(self, tensors):
        return held(tensors[::-1])


def index(position):
    return paddle.full([1], position, "int64")


def written(tensors):
    array = _C_ops.create_array(tensors[0].dtype)
    for position, tensor in enumerate(tensors):
        _C_ops.array_write_(array, tensor, index(position))
    return array


def read(array, count):
    return [_C_ops.array_read(array, index(position)) for position in range(count)]


class InPir(Movement):
    """The arrays of today's programs. Their tensors have one shape."""

    modes = ["static"]
    axes = "*"

    def samples(self, make):
        for count, shape in ((3, (3, 17)), (2, (5, 257)), (2, (2, 4, 1, 4, 8))):
            yield Sample([make(*shape) for _ in range(count)])
        yield verbatim([make.extremes(11), make.extremes(11)[::-1]])


class TestWriteAndRead(InPir):
    kernels = ["create_array", "array_write", "array_read"]

    def api(self, tensors):
        array = written(tensors)
        _C_ops.array_write_(array, tensors[-1], index(0))
        return read(array, len(tensors))

    def reference(self, tensors):
        return [tensors[-1], *tensors[1:]]


class TestArrayPop(InPir):
    kernels = ["array_pop"]

    def api(self, tensors):
        array = written(tensors)
        return _C_ops.array_pop(array, 0), read(array, len(tensors) - 1)

    def reference(self, tensors):
        return tensors


class TestCreateArrayLike(InPir):
    kernels = ["create_array_like"]

    def api(self, tensors):
        return read(_C_ops.create_array_like(written(tensors), 1.0), len(tensors))

    def reference(self, tensors):
        return [np.ones_like(tensor) for tensor in tensors]


class TestAddNArray(InPir):
    kernels, exact = ["add_n_array"], False

    def api(self, tensors):
        return read(_C_ops.add_n_array([written(tensors), written(tensors[::-1])]), len(tensors))

    def reference(self, tensors):
        return [one + other for one, other in zip(tensors, tensors[::-1])]

    def samples(self, make):
        return (sample for sample in super().samples(make) if sample.label != "extremes")


class TestArrayToTensor(InPir):
    kernels = ["array_to_tensor"]

    def api(self, tensors):
        return [
            _C_ops.array_to_tensor(written(tensors), axis, stacked)[0]
            for axis, stacked in ((0, False), (1, True))
        ]

    def reference(self, tensors):
        return np.concatenate(tensors), np.stack(tensors, 1)


class TestTensorToArray(InPir):
    """The gradient of array_to_tensor."""

    kernels = ["tensor_to_array"]
    axes = "Rc Rc Rc Rc R=1"

    def api(self, tensors, upstream):
        array = written(tensors)
        array.stop_gradient = False
        (gradient,) = gradients([_C_ops.array_to_tensor(array, 0, False)[0]], [array], [upstream])
        gradient.stop_gradient = True  # or the next backward pass in this program tries to go through it
        block = paddle.static.default_main_program().global_block()
        while block.ops[-1].name() != "pd_op.tensor_to_array":  # the rest of the pass would zero the array
            block.remove_op(block.ops[-1])
        return read(gradient, len(tensors))

    def reference(self, tensors, upstream):
        return np.split(upstream, len(tensors))

    def samples(self, make):
        return (
            Sample(*each.args, np.concatenate(each.args[0][::-1])).named(each.label)
            for each in super().samples(make)
        )
