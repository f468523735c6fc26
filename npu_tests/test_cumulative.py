"""Running sums, products and extremes."""

from dataclasses import replace

import numpy as np

from npu_tests.families.adjust import FROM_ROUNDED_RESULT
from npu_tests.families.gradient import WithRealUpstream
from npu_tests.families.kinds import INDEX_TYPES
from npu_tests.families.reduction import random_axis, swamped, with_nan
from op_test_base import OpTest, Sample, Tolerance, device_test

import paddle


def scan(operation, x, axis, exclusive, reverse):
    rows = np.moveaxis(np.atleast_1d(x), axis, -1)[..., :: -1 if reverse else 1]
    if exclusive:
        rows = np.insert(rows, 0, operation.identity, axis=-1)[..., :-1]
    result = operation.accumulate(rows, axis=-1, dtype=x.dtype)
    return np.moveaxis(result[..., :: -1 if reverse else 1], -1, axis).reshape(x.shape)


class Scan(OpTest):
    operation = None
    longest = ""  # a limit on the scanned axis in a check of gradients

    def reference(self, x, axis, exclusive=False, reverse=False):
        return scan(self.operation, x, axis, exclusive, reverse)

    def values(self, make, *shape):
        return make(*shape)

    def samples(self, make):
        for axis in (-1, 0):
            yield Sample(self.values(make, 3, 17, 5), axis)
        for exclusive, reverse in [(False, False), (True, False), (False, True), (True, True)]:
            yield Sample(self.values(make, 3, 17, 5), 1, exclusive, reverse)
        yield Sample(self.values(make, 16, 16), 1)
        yield Sample(self.values(make, 33, 33), -1)
        yield Sample(self.values(make, 2, 3, 1, 2, 5), -4)
        yield Sample(self.values(make), 0)
        yield Sample(make(0, 3), 1).named("empty")
        if make.is_float:
            yield Sample(with_nan(make(3, 5)), 1).named("nan")
            yield Sample(make.array([[1, np.inf, 2, -np.inf], [2, -np.inf, 0, 1]]), 1).named("infinite")

    def real_size_samples(self, make):
        steps = "steps" + self.longest * make.gradient
        for rows, length in make.lengths(f"rows {steps}"):
            yield Sample(self.values(make, rows, length), -1)
            yield Sample(self.values(make, length, rows), 0)
        for shape in make.lengths("; a b c d e"):
            yield Sample(self.values(make, *shape), shape.index(2 if 2 in shape else max(shape)))

    def random_sample(self, make):
        shape, flags = make.shape(elements=200), [make.choice([False, True]) for _ in range(2)]
        return Sample(self.values(make, *shape), random_axis(make, shape), *flags)

    def invalid_samples(self, make):
        yield Sample(make(2, 3), 2)


class TestCumsum(Scan):
    operation = np.add
    kernels = ["cumsum", "cumsum_grad"]

    def api(self, x, axis, exclusive=False, reverse=False):
        """`paddle.cumsum` has neither flag, and turns int32 into int64 first."""
        return paddle._C_ops.cumsum(x, axis, False, exclusive, reverse)

    def reference_grad(self, upstream, x, axis, exclusive=False, reverse=False):
        return scan(np.add, upstream, axis, exclusive, not reverse)

    def samples(self, make):
        yield from super().samples(make)
        yield Sample(swamped(make, 4099), 0).named("long")
        if make.dtype in INDEX_TYPES:
            yield Sample(make.array([make.limits.max // 2, 3, -1, 2**24 + 1]), 0)


class TestCumsumFunction(OpTest):
    api = paddle.cumsum
    inplace_api = paddle.cumsum_
    kernels = ["cumsum"]
    dtypes = ["float32", "int64"]

    def reference(self, x, axis=None, dtype=None):
        return np.cumsum(x, axis)

    def samples(self, make):
        for axis in (1, -2, None):
            yield Sample(make(3, 17), axis)
        yield Sample(make(2, 3, 1, 2, 5))
        yield Sample(make(3, 17, dtype="int32"), -1, dtype=make.dtype).returns(make.dtype).only_in("static")

    @device_test(kernels)
    def test_fetch_by_name(self, make):
        """Results have names only in legacy programs."""
        x = make(3, 17)
        with (
            self.on_device("legacy"),
            paddle.pir_utils.OldIrGuard(),
            paddle.static.program_guard(paddle.static.Program(), paddle.static.Program()),
        ):
            out = paddle.cumsum(paddle.static.data("x", x.shape, make.dtype), name="total")
            (fetched,) = paddle.static.Executor().run(feed={"x": x}, fetch_list=[out.name])
        self.assertIn("total", out.name)
        self.assert_close(fetched, np.cumsum(x, dtype=np.float64))


class TestCumprod(Scan):
    operation = np.multiply
    kernels = ["cumprod", "cumprod_grad"]
    longest = "=..513"  # the time of Paddle's gradient kernel grows with the square of it

    def api(self, x, axis, exclusive=False, reverse=False):
        if exclusive or reverse:
            return paddle._C_ops.cumprod(x, axis, exclusive, reverse)
        return paddle.cumprod(x, axis)

    def values(self, make, *shape):
        """Of a size near 1, so that the early products do not hide behind the late ones."""
        if make.is_integer:
            return make.array(make.rng.choice([-1, 1, -2, 3], shape, p=[0.48, 0.48, 0.02, 0.02]))
        x = make(*shape, avoid=[0])
        return make.array(x / np.abs(x) * np.exp(make.rng.uniform(-1, 1, shape) / np.sqrt(100 + x.size)))

    def samples(self, make):
        yield from super().samples(make)
        yield Sample(make.array([[2, 0, 3], [-4, 5, 0]]), 1).named("zeros")
        yield Sample(make(33, 3), 1)
        if make.is_integer:
            yield Sample(make.array([make.limits.max // 8, -7, 1]), 0)


class TestCumprodInPlace(TestCumprod):
    """Its gradient needs the input, which is gone."""

    kernels, dtypes = ["cumprod"], ["float32"]

    def inplace_api(self, x, axis, exclusive=False, reverse=False):
        return paddle._C_ops.cumprod_(x, axis, exclusive, reverse)


class TestLogcumsumexp(Scan):
    operation = np.logaddexp
    kernels = ["logcumsumexp"]

    def api(self, x, axis, exclusive=False, reverse=False):
        return paddle._C_ops.logcumsumexp(x, axis, False, exclusive, reverse)

    def reference_grad(self, upstream, x, axis, exclusive=False, reverse=False):
        return np.exp(x) * scan(
            np.add, upstream * np.exp(-scan(np.logaddexp, x, axis, False, reverse)), axis, False, not reverse
        )

    def samples(self, make):
        # An exclusive scan begins with the logarithm of an empty sum, for which any very low number will do.
        yield from (sample for sample in super().samples(make) if sample.args[2:3] != (True,))
        yield Sample(make(4099, low=-0.25, high=0), 0).named("long").wrt()
        yield Sample(make.array(make(3, 17, dtype="float64") + [[100], [-120], [0]]), 1).wrt()

    def random_sample(self, make):
        shape = make.shape(elements=200)
        return Sample(make(*shape), random_axis(make, shape), False, make.choice([False, True]))


class TestLogcumsumexpGrad(WithRealUpstream, TestLogcumsumexp):
    """Paddle's own kernel loses a NaN in the upstream gradient, which the usual gradient test would plant."""

    kernels = ["logcumsumexp_grad"]
    tolerance = Tolerance(reason="the sums of the positive and the negative upstream terms cancel", floor=2)

    def forward(x, axis, exclusive=False, reverse=False):
        return TestLogcumsumexp.api(None, x, axis, exclusive, reverse)

    def real_size_samples(self, make):
        # Along a long axis the result nears 12, and its rounding goes into an exponent.
        tolerance = replace(FROM_ROUNDED_RESULT, gradient=None)  # this test's output is the gradient
        return (sample.within(tolerance) for sample in super().real_size_samples(make))


class RunningExtreme(OpTest):
    """The values and their indices. Of equal values, the last counts."""

    exact = True
    differentiable_outputs = [0]
    axes = "*"

    def reference(self, x, axis, dtype="int64"):
        rows = np.atleast_1d(x)
        values = self.operation.accumulate(rows, axis)
        steps = np.indices(rows.shape)[axis]
        indices = np.maximum.accumulate(np.where((rows == values) | (rows != rows), steps, 0), axis)
        return values.reshape(x.shape), indices.reshape(x.shape).astype(dtype)

    def samples(self, make):
        for axis in (-1, 0, 1):
            yield Sample(make.distinct(3, 17, 5), axis)
        yield Sample(make.distinct(16, 16), 1, dtype="int32")
        yield Sample(make.distinct(1031), 0).wrt()
        yield Sample(make.distinct(33, 33), 0)
        yield Sample(make.distinct(2, 3, 1, 2, 5), -4)
        yield Sample(make(0, 3), 1).named("empty")
        yield Sample(make.array([[1, 1, 3, 3, -2, -2]]), 1).named("ties").wrt()
        yield Sample(make.extremes()[::-1].copy(), 0).named("extremes").wrt()

    def random_sample(self, make):
        shape = make.shape(elements=200)
        return Sample(make.distinct(*shape), random_axis(make, shape))


class TestCummax(RunningExtreme):
    api, operation = paddle.cummax, np.maximum
    kernels = ["cummax", "cummax_grad"]


class TestCummin(RunningExtreme):
    api, operation = paddle.cummin, np.minimum
    kernels = ["cummin", "cummin_grad"]
