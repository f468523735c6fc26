"""Dtypes that Paddle only stores, moves and converts: 8-bit floats, and the wider unsigned integers."""

import numpy as np

from npu_tests.families.scope import Array, InScope, Operator, Rows, operator_test
from op_test_base import Sample, device_test

import paddle
from paddle import _C_ops

FLOAT8 = ["float8_e4m3fn", "float8_e5m2"]
UNSIGNED = ["uint16", "uint32", "uint64"]
SHAPES = ((3, 17), (5, 257), (16, 16))
TO_HOST, TO_DEVICE = 0, 1


def patterns(make):
    """Any bits at all."""
    for rows, columns in SHAPES:
        yield make.rng.integers(0, 256, (rows, columns * np.dtype(make.dtype).itemsize), "uint8").view(
            make.dtype
        )


def copies(op_type, wrap=np.asarray, **attributes):
    return lambda self, make: (
        Operator(op_type, {"X": wrap(x)}, {"Out": wrap(x)}, **attributes) for x in patterns(make)
    )


def as_array(x):
    return Array([x, x[:1]])


class TestStorageTypesInPrograms(InScope):
    test_assign = operator_test("assign_raw", FLOAT8)(copies("assign"))
    test_assign_rows = operator_test("assign_sr", FLOAT8)(
        copies("assign", lambda x: Rows(x, range(len(x)), 99))
    )
    test_assign_array = operator_test("assign_array", FLOAT8)(copies("assign", as_array))
    test_memcpy = operator_test("memcpy", FLOAT8)(copies("memcpy", dst_place_type=TO_HOST))
    test_to_host = operator_test("memcpy_d2h", FLOAT8)(copies("memcpy_d2h", dst_place_type=TO_HOST))
    test_array_to_host = operator_test("memcpy_d2h_multi_io", FLOAT8)(
        copies("memcpy_d2h", as_array, dst_place_type=TO_HOST)
    )
    test_to_device = operator_test("memcpy_h2d", FLOAT8)(copies("memcpy_h2d", dst_place_type=TO_DEVICE))

    @operator_test("reshape_with_xshape", FLOAT8)
    def test_reshape(self, make):
        for x in patterns(make):
            yield Operator("reshape2", {"X": x}, {"Out": x.ravel(), "XShape": None}, shape=[-1])

    @operator_test("reshape_double_grad", FLOAT8)
    def test_reshape_twice(self, make):
        for x in patterns(make):
            yield Operator("reshape2_grad_grad", {"DDX": x, "DOut": x.ravel()}, {"DDOut": x.ravel()})

    @operator_test("transfer_layout", FLOAT8)
    def test_transfer_layout(self, make):
        for x in patterns(make):
            yield Operator(
                "transfer_layout",
                {"X": x[None, :, :, None]},
                {"Out": x.T[None, :, None]},
                src_layout=2,
                dst_layout=1,
            )


def eager_test(kernel, dtypes, function, reference):
    """`function` takes a tensor, and `reference` the same as an array."""

    def test(self, make):
        for x in patterns(make):
            tensor = self.on_card(x)
            with self.on_device():
                result = function(tensor).contiguous()
            self.compare_dense(result.get_tensor(), np.ascontiguousarray(reference(x)), "the result")

    return device_test([kernel], dtypes)(test)


def gradient_of(function):
    """For a function that keeps the number of elements. The upstream gradient is the input's bytes again."""

    def gradient(x):
        upstream = function(x)
        x.stop_gradient = False
        return paddle.grad(function(x), x, upstream)[0]

    return gradient


def as_transposed(x):
    return paddle.as_strided(x, x.shape[::-1], [1, x.shape[1]])


def transposed(x):
    return paddle.transpose(x, [1, 0])


def flattened(x):
    return paddle.reshape(x, [-1])


def joined(x):
    return paddle.concat([x, x.detach()], 1)


def filled(x):
    return np.full(x.shape, 3, x.dtype)


class TestStorageTypes(InScope):
    test_assign = eager_test("assign", FLOAT8, paddle.assign, np.copy)
    test_as_strided = eager_test("as_strided", FLOAT8, as_transposed, np.transpose)
    test_contiguous = eager_test("contiguous", FLOAT8, lambda x: as_transposed(x).contiguous(), np.transpose)
    test_strided_copy = eager_test("strided_copy", FLOAT8, gradient_of(as_transposed), np.copy)
    test_reshape = eager_test("reshape", FLOAT8, flattened, np.ravel)
    test_reshape_grad = eager_test("reshape_grad", FLOAT8, gradient_of(flattened), np.copy)
    test_transpose = eager_test("transpose", FLOAT8 + UNSIGNED, transposed, np.transpose)
    test_transpose_grad = eager_test("transpose_grad", UNSIGNED, gradient_of(transposed), np.copy)
    test_concat = eager_test("concat", FLOAT8, joined, lambda x: np.hstack([x, x]))
    test_concat_grad = eager_test("concat_grad", FLOAT8, gradient_of(joined), np.copy)
    test_fill = eager_test("fill", FLOAT8 + UNSIGNED, lambda x: _C_ops.fill(x, 3), filled)
    test_full = eager_test("full", FLOAT8, lambda x: paddle.full(x.shape, 3, x.dtype), filled)

    @device_test(["cast"], FLOAT8 + UNSIGNED)
    def test_cast(self, make):
        for x in patterns(make):
            tensor = self.on_card(x)
            with self.on_device():
                result = _C_ops.cast(tensor, paddle.float32)
            self.assert_close(result, x.astype("float32"), exact=True)

    @device_test(["check_numerics"], FLOAT8)
    def test_check_numerics(self, make):
        tensor = self.on_card(make.array([[np.nan, 0, 0], [1, -2, 0]]))
        with self.on_device():
            counts, _ = _C_ops.check_numerics(tensor, "operator", "tensor", 1, -1, "")
        self.assert_close(counts, [1, 0, 3], "the counts of NaN, infinities and zeros")

    @device_test(["onednn_to_paddle_layout"], FLOAT8)
    def test_onednn_to_paddle_layout(self, make):
        def api(x):
            stored = _C_ops.cast(x, getattr(paddle, make.dtype))
            return _C_ops.cast(_C_ops.onednn_to_paddle_layout(stored, 2), x.dtype)

        for shape in SHAPES:
            x = make(*shape).astype("float32")
            self.assert_close(self.observe(api, Sample(x), "static").outputs[0], x, exact=True)
