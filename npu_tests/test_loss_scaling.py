"""Dynamic loss scaling, and the kernels that look for overflows and differences."""

import numpy as np

from npu_tests.families.elementwise import ALIGNED, LARGE, USUAL, without_gaps
from npu_tests.families.kinds import state_dtype
from op_test_base import OpTest, Sample, Unspecified

from paddle import _C_ops


class TestCheckFiniteAndUnscale(OpTest):
    kernels = ["check_finite_and_unscale"]
    modes = ["dygraph", "static"]
    updates = [0]

    def api(self, grads, scale):
        return _C_ops.check_finite_and_unscale_(without_gaps(grads), scale)

    def reference(self, grads, scale):
        if all(np.isfinite(grad).all() for grad in grads):
            return [grad / scale[0] for grad in grads], np.array([False])
        # The step is dropped, so what becomes of its gradients is open.
        return [Unspecified(grad.shape) for grad in grads], np.array([True])

    def random_sample(self, make):
        shape, count = make.dims(), make.choice([3, 1, 2, 17], "count")
        grads = [make(*shape), *(make(33) for _ in range(count - 1))][:: make.choice([1, -1], "order")]
        if (value := make.choice([None, np.nan, np.inf, -np.inf], "overflow")) and all(shape):
            spoilt = grads[make.choice({"first": 0, "last": -1}, "in tensor")]
            spoilt.flat[make.choice({"last": -1, "first": 0, "inner": spoilt.size // 2}, "in element")] = (
                value
            )
        return Sample(grads, make(1, low=3, high=100, dtype=state_dtype(make)))

    def real_size_samples(self, make):
        scale = make(1, low=3, high=100, dtype=state_dtype(make))
        yield Sample([make(3) for _ in range(259)], scale).only_in("dygraph")

    def samples(self, make):
        def scale():
            return make(1, low=3, high=100, dtype=state_dtype(make))

        yield Sample([make.array([make.limits.max] * 3)], scale()).named("finite, though their sum is not")


class TestUpdateLossScaling(OpTest):
    """The scale grows after `patience` good steps in a row and shrinks, to 1 at least, after bad ones."""

    kernels = ["update_loss_scaling"]
    modes = ["dygraph", "static"]
    updates = [0, 2, 3, 4]
    exact = True

    def api(self, grads, overflow, scale, good, bad, patience=(5, 3), ratios=(1.5, 0.25), frozen=False):
        tensors = without_gaps([grads, overflow, scale, good, bad])
        return _C_ops.update_loss_scaling_(*tensors, *patience, *ratios, frozen)

    def reference(self, grads, overflow, scale, good, bad, patience=(5, 3), ratios=(1.5, 0.25), frozen=False):
        if overflow:
            grads = [np.zeros_like(grad) for grad in grads]
        if frozen:
            return grads, scale, good, bad
        good, bad = (0 * good, bad + 1) if overflow else (good + 1, 0 * bad)
        if bad == patience[1]:
            scale, bad = np.maximum(scale * ratios[1], 1), 0 * bad
        if good == patience[0]:
            scale, good = scale * ratios[0], 0 * good
        return grads, scale, good, bad

    def sample(self, make, overflow, good, bad, scale=1024, shapes=(USUAL, (33,)), **attributes):
        grads = [make(*shape) for shape in shapes]
        if overflow:
            grads[0].flat[0], grads[-1].flat[-1] = np.inf, np.nan
        counts = make.array([good], "int32"), make.array([bad], "int32")
        return Sample(
            grads, np.array([overflow]), make.array([scale], state_dtype(make)), *counts, **attributes
        ).returns(*[None] * len(grads), state_dtype(make))

    def random_sample(self, make):
        shapes = [make.dims(least=1), *[(33,)] * make.choice([1, 0, 8], "further tensors")]
        patience = make.choice([5, 1, 1000], "good steps needed"), make.choice([3, 1, 2], "bad steps needed")
        ratios = make.choice([1.5, 2.0, 4.0], "growth"), make.choice([0.25, 0.5], "shrinkage")
        good, bad = ((each - 1) * make.flag("is due", True) for each in patience)
        attributes = {"patience": patience, "ratios": ratios, "frozen": make.flag("frozen")}
        return self.sample(make, make.flag("overflow", True), good, bad, shapes=shapes, **attributes)

    def real_size_samples(self, make):
        yield self.sample(make, True, 0, 2, shapes=[(3,)] * 259).only_in("dygraph")

    def samples(self, make):
        yield self.sample(make, True, 0, 2, scale=2).named("stops at 1")
        yield self.sample(make, False, 1, 0, shapes=[(0, 3), (2,)]).named("empty")


class TestCheckNumerics(OpTest):
    """How many elements are NaN, infinite and zero; and the largest, the smallest and the mean."""

    kernels = ["check_numerics"]
    axes = "*"

    def api(self, x, is_finite):
        counts, values = _C_ops.check_numerics(x, "operator", "tensor", 1, -1, "")  # 1: report, do not abort
        return (counts, values) if is_finite else counts

    def reference(self, x, is_finite):
        counts = np.array([np.isnan(x).sum(), np.isinf(x).sum(), (x == 0).sum()])
        return (counts, np.array([x.real.max(), x.real.min(), x.real.mean()])) if is_finite else counts

    def samples(self, make):
        for shape in (USUAL, LARGE, ALIGNED, ()):
            x = make.array(np.round(make(*shape, dtype="float32") * 4))
            yield Sample(x, is_finite=make.is_float).returns(None, "float32")
        yield Sample(make.array([np.nan, np.inf, -np.inf, 0, 0, 0, 1]), is_finite=False).named("nan")


class TestAccuracyCheck(OpTest):
    """Whether each pair of elements is close. It raises if one is not."""

    kernels = ["accuracy_check"]

    def api(self, x, y, rtol, atol):
        return _C_ops.accuracy_check(x, y, "check", rtol, atol, False)

    def reference(self, x, y, rtol, atol):
        return np.ones(x.shape, bool)

    def samples(self, make):
        for shape in (USUAL, LARGE, ALIGNED, ()):
            x = make(*shape)
            yield Sample(x, x.copy(), 0.0, 0.0)
        for tolerances in ((0.625, 0.0), (0.0, 4.5)):
            yield Sample(make.array([4, 8]), make.array([8, 8]), *tolerances)

    def invalid_samples(self, make):
        yield Sample(make.array([4, 8]), make.array([8, 8]), 0.25, 1.0)

    def real_size_samples(self, make):
        for shape in make.lengths("rows columns"):
            yield Sample(x := make(*shape), x.copy(), 0.0, 0.0)
