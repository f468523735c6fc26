"""Copies on the device and to and from the host, and the kernels behind strided views."""

import numpy as np

from npu_tests.families.kinds import INDEX_TYPES
from npu_tests.families.movement import Movement, verbatim
from op_test_base import OpTest, Sample, device_test, legacy_op
from op_test_base.dtypes import FLOATS

import paddle

TO_HOST, TO_DEVICE = 0, 1  # values of dst_place_type


class Copy(Movement):
    def reference(self, x):
        return x

    def random_sample(self, make):
        return Sample(make.values("x", make.dims()))

    def samples(self, make):
        yield Sample(make(0, 3)).named("empty")
        yield verbatim(make.extremes())


class TestAssign(Copy):
    api = paddle.assign
    kernels = ["assign"]
    modes = ["dygraph"]

    @device_test(["assign"])
    def test_detach_shares_memory_and_stops_the_gradient(self, make):
        x, other, upstream = make(3, 17), make(3, 17), make(3, 17)
        with self.on_device():
            leaf = self.tensor(x, requires_grad=True)
            copy = leaf.clone()
            detached = copy.detach()
            self.assertTrue(detached.clone().stop_gradient)
            self.assert_close(paddle.grad(copy, leaf, self.tensor(upstream))[0], upstream, exact=True)
            paddle.assign(self.tensor(other), detached)
            self.assert_close(copy, other, "the tensor that was detached", exact=True)
            self.assert_close(leaf, x, "the tensor that was cloned", exact=True)


class TestAssignRaw(Copy):
    api = paddle.assign
    kernels = ["assign_raw"]
    modes = ["static", "dynamic"]


class TestNpuIdentity(Copy):
    kernels = ["npu_identity"]

    def api(self, x):
        return paddle._C_ops.npu_identity(x, -1)  # the other storage formats are each vendor's own


class TestCIdentity(Copy):
    kernels = ["c_identity"]
    dtypes = [..., *FLOATS, *INDEX_TYPES]  # the CPU has none

    def api(self, x):
        return paddle._C_ops.c_identity(x, 0, True, True)


class TestShareData(Copy):
    kernels = ["share_data"]

    def api(self, x):
        return paddle._C_ops.share_data(x)


class TestCheckModelNanInf(Copy):
    """A copy that switches the checks for NaN on or off on its way. Here it leaves them off."""

    kernels = ["check_model_nan_inf"]

    def api(self, x):
        return paddle._C_ops.disable_check_model_nan_inf(x, 0)


class TestOnednnToPaddleLayout(Copy):
    """A tensor that is in Paddle's layout already passes through."""

    kernels = ["onednn_to_paddle_layout"]
    modes = ["static"]

    def api(self, x):
        return paddle._C_ops.onednn_to_paddle_layout(x, 2)


class TestMemcpy(Copy):
    """To the host only: plugins do not agree on the number that stands for the device."""

    kernels = ["memcpy"]
    modes = ["static", "dynamic"]

    def api(self, x):
        return paddle._C_ops.memcpy(x, TO_HOST)


class TestCopyToHost(Copy):
    kernels = ["memcpy_d2h"]
    modes = ["dygraph", "legacy"]

    def api(self, x):
        if paddle.in_dynamic_mode():
            return paddle._C_ops.memcpy_d2h(x, TO_HOST)
        return legacy_op("memcpy_d2h", ["X"], ["Out"])(x, dst_place_type=TO_HOST)


class TestCopyToDevice(Copy):
    kernels = ["memcpy_h2d"]
    modes = ["legacy"]  # the other modes choose the kernel by the input's place, which is the CPU

    def api(self, x):
        # Paddle has this one for every plugin, so the test does not rest on the plugin's memcpy_d2h.
        (on_host,) = legacy_op("memcpy", ["X"], ["Out"])(x, dst_place_type=TO_HOST)
        return legacy_op("memcpy_h2d", ["X"], ["Out"])(on_host, dst_place_type=TO_DEVICE)


class TestRoundTrip(OpTest):
    @device_test(["assign"], dtypes=["float16", "float32", "int64", "bool"])
    def test_from_the_cpu_and_back(self, make):
        for x in (make(5, 257), make.extremes(), make()):
            with self.on_device():
                on_host = paddle.to_tensor(x, place=paddle.CPUPlace())
                on_device = on_host.to(paddle.get_device())
                self.assertEqual(str(on_device.place), str(self.tensor(x).place))
                back = on_device.clone().cpu()
                self.assertTrue(back.place.is_cpu_place())
                self.assert_close(back, x, exact=True)


class TestCoalesceTensor(Movement):
    kernels = ["coalesce_tensor"]
    modes = ["dygraph", "static"]
    axes = "ab c -"

    def api(self, tensors, constant=None, align_size=0):
        copy, is_aligned = constant is None, align_size > 0
        parts, whole = paddle._C_ops.coalesce_tensor(
            tensors,
            tensors[0].dtype,
            copy,
            not copy,
            False,
            constant or 0.0,
            is_aligned,
            align_size or -1,
            -1,
            [],
            [],
        )
        # How much padding an aligned buffer has is up to the device.
        return parts if is_aligned else [*parts, whole]

    def reference(self, tensors, constant=None, align_size=0):
        parts = [x if constant is None else np.full_like(x, constant) for x in tensors]
        return parts if align_size else [*parts, np.concatenate([x.ravel() for x in parts])]

    def samples(self, make):
        for options in ({}, {"constant": 3.0}, {"constant": -5.0}, {"align_size": 256}):
            yield Sample([make(3, 17), make(5), make(2, 3)], **options)
        yield Sample([make(5, 257), make(2, 4, 4, 4, 2), make()])
        yield Sample([make(), make(3)])
        yield Sample([make(7)]).named("a list of one")
        yield verbatim([make.extremes(), make.extremes()])


def positions(shape, strides, offset):
    """Where in the buffer each element of a view lies."""
    return offset + np.tensordot(np.array(strides, int), np.indices(shape), 1)


def view_of(buffer, shape, strides, offset):
    """`paddle.as_strided` counts from the start of the memory, and the buffer may be a view itself."""
    (step,) = buffer.get_strides()
    start = buffer.offset + offset * step * buffer.element_size()
    return paddle.as_strided(buffer, shape, [step * stride for stride in strides], start)


class Viewing(Movement):
    """A layout is the size of a buffer, and the shape, strides and offset of a view into it."""

    modes = ["dygraph"]
    layouts = [
        (120, [3, 17], [40, 2], 5),
        (120, [3, 17], [1, 3], 0),
        (2600, [5, 257], [1, 10], 3),
        (512, [16, 16], [32, 1], 16),
        (120, [3, 17], [17, 1], 5),
        (100, [2, 3, 1, 2, 2], [1, 30, 7, 4, 12], 2),
        (100, [2, 2, 3, 1, 2, 2], [50, 1, 4, 1, 2, 20], 1),
    ]

    def reference(self, buffer, shape, strides, offset):
        return buffer[positions(shape, strides, offset)]

    def samples(self, make):
        for size, *view in self.layouts:
            yield Sample(make(size), *view)
        yield Sample(make(9), [4, 3], [2, 1], 0).named("overlapping windows")
        yield Sample(make(9), [4, 3], [0, 2], 1).named("a stride of 0")
        yield Sample(make(9), [], [], 4)
        yield Sample(make(9), [0, 2], [1, 2], 0).named("empty")
        yield verbatim(make.extremes(22), [11], [2], 1)

    def real_size_samples(self, make):
        for rows, columns in make.lengths("rows columns"):
            yield Sample(make(2 * rows * columns + 1), [rows, columns], [2, 2 * rows], 1)


class TestAsStrided(Viewing):
    api = view_of
    kernels = ["as_strided"]


class TestSet(Viewing):
    """Makes a tensor a view into another's memory."""

    kernels = ["set"]

    def api(self, buffer, shape, strides, offset):
        buffer = buffer.clone()
        return paddle._C_ops.set_(
            paddle.empty([1], buffer.dtype), buffer, shape, strides, offset * buffer.element_size()
        )


class TestContiguous(Viewing):
    kernels = ["contiguous"]

    def api(self, buffer, shape, strides, offset):
        return view_of(buffer, shape, strides, offset).contiguous()


class TestStridedCopy(Viewing):
    """The gradient of a view is the upstream gradient, copied into the same view of a zeroed buffer."""

    kernels = ["strided_copy"]

    def api(self, values, size, strides, offset):
        buffer = paddle.empty([size], values.dtype)
        buffer.stop_gradient = False
        return paddle.grad(view_of(buffer, values.shape, strides, offset), buffer, values)

    def reference(self, values, size, strides, offset):
        buffer = np.zeros(size, values.dtype)
        buffer[positions(values.shape, strides, offset)] = values
        return buffer

    def samples(self, make):
        for size, shape, strides, offset in self.layouts:
            yield Sample(make(*shape), size, strides, offset)
        yield Sample(make(), 9, [], 4)
        yield Sample(make(0, 2), 9, [1, 2], 0).named("empty")
        yield verbatim(make.extremes(11), 22, [2], 1)

    def real_size_samples(self, make):
        for sample in super().real_size_samples(make):
            buffer, shape, *view = sample.args
            yield Sample(make(*shape), buffer.size, *view)
