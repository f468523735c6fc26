"""Running sums, products and extremes."""

from dataclasses import replace

import numpy as np

from npu_tests.families.adjust import FROM_ROUNDED_RESULT
from npu_tests.families.gradient import WithRealUpstream
from npu_tests.families.kinds import INDEX_TYPES
from npu_tests.families.reduction import swamped, with_nan
from op_test_base import OpTest, Sample, Tolerance, device_test, value_classes

import paddle


def scan(operation, x, axis, exclusive, reverse):
    rows = np.moveaxis(np.atleast_1d(x), axis, -1)[..., :: -1 if reverse else 1]
    if exclusive:
        rows = np.insert(rows, 0, operation.identity, axis=-1)[..., :-1]
    result = operation.accumulate(rows, axis=-1, dtype=x.dtype)
    return np.moveaxis(result[..., :: -1 if reverse else 1], -1, axis).reshape(x.shape)


class Scan(OpTest):
    operation = None
    kinds = ()  # the classes of values that it takes, beside those of `values`
    has_exclusive = True
    longest = None  # a limit on the scanned axis in a check of gradients

    def reference(self, x, axis, exclusive=False, reverse=False):
        return scan(self.operation, x, axis, exclusive, reverse)

    def values(self, make, *shape):
        return make(*shape)

    def random_sample(self, make):
        make.allow(1 / 32 if self.longest and make.gradient else 1)
        shape, axis = make.dims_and_axis((3, 1, 2, 4, 5), most_along=self.longest if make.gradient else None)
        x = make.varied("x", self.values(make, *shape), self.kinds)
        exclusive = self.has_exclusive and make.flag("exclusive")
        sample = Sample(x, axis, exclusive, make.flag("reverse"))
        return sample.tagged("exclusive, of one element", exclusive and x.size == 1)

    def samples(self, make):
        yield Sample(self.values(make), 0).named("0-D")
        if make.is_float:
            yield Sample(with_nan(make(3, 5)), 1).named("nan")
            yield Sample(make.array([[1, np.inf, 2, -np.inf], [2, -np.inf, 0, 1]]), 1).named("infinite")

    def invalid_samples(self, make):
        yield Sample(make(2, 3), 2)


class TestCumsum(Scan):
    operation = np.add
    kinds = value_classes.ANY
    kernels = ["cumsum", "cumsum_grad"]

    def api(self, x, axis, exclusive=False, reverse=False):
        """`paddle.cumsum` has neither flag, and turns int32 into int64 first."""
        return paddle._C_ops.cumsum(x, axis, False, exclusive, reverse)

    def reference_grad(self, upstream, x, axis, exclusive=False, reverse=False):
        return scan(np.add, upstream, axis, exclusive, not reverse)

    def samples(self, make):
        yield from super().samples(make)
        yield Sample(swamped(make, 4099), 0).named("long")
        yield Sample(make(1, avoid=[0]), 0, True).named("exclusive, of one element")
        if make.dtype in INDEX_TYPES:
            yield Sample(make.array([make.limits.max // 2, 3, -1, 2**24 + 1]), 0)


class TestCumsumFunction(OpTest):
    api = paddle.cumsum
    inplace_api = paddle.cumsum_
    kernels = ["cumsum"]
    dtypes = ["float32", "int64"]

    def reference(self, x, axis=None, dtype=None):
        return np.cumsum(x, axis)

    def random_sample(self, make):
        shape, axis = make.dims_and_axis()
        return Sample(make(*shape), None if make.flag("flatten") else axis)

    def samples(self, make):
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
    longest = 513  # the time of Paddle's gradient kernel grows with the square of it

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
    kinds = ("tiny", "negative", "ties")
    has_exclusive = (
        False  # it begins with the logarithm of an empty sum, for which any very low number will do
    )
    kernels = ["logcumsumexp"]

    def api(self, x, axis, exclusive=False, reverse=False):
        return paddle._C_ops.logcumsumexp(x, axis, x.ndim == 1 and axis < 0, exclusive, reverse)

    def reference_grad(self, upstream, x, axis, exclusive=False, reverse=False):
        return np.exp(x) * scan(
            np.add, upstream * np.exp(-scan(np.logaddexp, x, axis, False, reverse)), axis, False, not reverse
        )

    def samples(self, make):
        yield from super().samples(make)
        yield Sample(make(4099, low=-0.25, high=0), 0).named("long").wrt()
        yield Sample(make.array(make(3, 17, dtype="float64") + [[100], [-120], [0]]), 1).wrt()


class TestLogcumsumexpGrad(WithRealUpstream, TestLogcumsumexp):
    """Paddle's own kernel loses a NaN in the upstream gradient, which the usual gradient test would plant."""

    kernels = ["logcumsumexp_grad"]
    tolerance = Tolerance(reason="the sums of the positive and the negative upstream terms cancel", floor=2)

    def forward(x, axis, exclusive=False, reverse=False):
        return TestLogcumsumexp.api(None, x, axis, exclusive, reverse)

    def random_sample(self, make):
        # Along a long axis the result nears 12, and its rounding goes into an exponent.
        tolerance = replace(FROM_ROUNDED_RESULT, gradient=None)  # this test's output is the gradient
        return super().random_sample(make).within(tolerance)


class RunningExtreme(OpTest):
    """The values and their indices. Of equal values, the last counts."""

    exact = True
    differentiable_outputs = [0]

    def reference(self, x, axis, dtype="int64"):
        rows = np.atleast_1d(x)
        values = self.operation.accumulate(rows, axis)
        steps = np.indices(rows.shape)[axis]
        indices = np.maximum.accumulate(np.where((rows == values) | (rows != rows), steps, 0), axis)
        return values.reshape(x.shape), indices.reshape(x.shape).astype(dtype)

    def random_sample(self, make):
        shape, axis = make.dims_and_axis()
        x, dtype = make.distinct(*shape), make.choice(["int64", "int32"], "index dtype")
        if make.gradient:  # among many, two may be too close for differences
            return Sample(x, axis, dtype=dtype).on_kink()
        return Sample(make.varied("x", x, value_classes.FINITE), axis, dtype=dtype)

    def reference_grad(self, upstream, x, axis, dtype="int64"):
        where, gradient = list(np.indices(x.shape)), np.zeros_like(x)
        where[axis] = self.reference(x, axis)[1]
        np.add.at(gradient, tuple(where), upstream[0])
        return gradient

    def samples(self, make):
        yield Sample(make.array([[1, 1, 3, 3, -2, -2]]), 1).named("ties").wrt()
        yield Sample(make.extremes()[::-1].copy(), 0).named("extremes").wrt()


class TestCummax(RunningExtreme):
    api, operation = paddle.cummax, np.maximum
    kernels = ["cummax", "cummax_grad"]


class TestCummin(RunningExtreme):
    api, operation = paddle.cummin, np.minimum
    kernels = ["cummin", "cummin_grad"]
