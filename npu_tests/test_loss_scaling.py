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

    def samples(self, make):
        def scale():
            return make(1, low=3, high=100, dtype=state_dtype(make))

        for shapes in ([USUAL, (1,), (33,)], [LARGE, ALIGNED], [ALIGNED], [(), (2,)], [(0, 3), (2,)]):
            yield Sample([make(*shape) for shape in shapes], scale())
        for value, tensor, element in [(np.nan, 0, 0), (np.inf, 1, -1), (-np.inf, 2, 17), (np.nan, 2, -1)]:
            grads = [make(*USUAL), make(*LARGE), make(33)]
            grads[tensor].flat[element] = value
            yield Sample(grads, scale()).named(f"{value} in tensor {tensor}")
        yield Sample([make.array([make.limits.max] * 3)], scale()).named("finite, though their sum is not")

    def real_size_samples(self, make):
        for shape in make.lengths("rows columns"):
            grads, scale = [make(*shape), make(3)], make(1, low=3, high=100, dtype=state_dtype(make))
            yield Sample(grads, scale)
            yield Sample([make.array(np.append(grads[0], np.inf))], scale).named("inf at the end")
        yield Sample([make(3) for _ in range(259)], scale).only_in("dygraph")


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

    def samples(self, make):
        yield self.sample(make, True, 0, 2).named("shrinks")
        yield self.sample(make, False, 4, 0).named("grows")
        yield self.sample(make, False, 2, 1).named("a good step")
        yield self.sample(make, True, 4, 0).named("a bad step")
        yield self.sample(make, True, 0, 2, scale=2).named("stops at 1")
        yield self.sample(make, False, 2, 0, patience=(3, 1), ratios=(4.0, 0.5))
        yield self.sample(make, True, 2, 0, patience=(3, 1), ratios=(4.0, 0.5))
        yield self.sample(make, True, 0, 2, frozen=True).named("frozen")
        for overflow in (True, False):
            yield self.sample(make, overflow, 4, 2, shapes=[LARGE, ALIGNED, ()])
        for shapes in ([ALIGNED], [(), (2,)]):
            yield self.sample(make, True, 1, 0, shapes=shapes)
        yield self.sample(make, False, 1, 0, shapes=[(0, 3), (2,)]).named("empty")

    def real_size_samples(self, make):
        for shape in make.lengths("rows columns"):
            yield self.sample(make, True, 0, 2, shapes=[shape])
        yield self.sample(make, True, 0, 2, shapes=[(3,)] * 259).only_in("dygraph")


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
