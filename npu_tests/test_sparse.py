"""Kernels on sparse tensors. Each gradient kernel is called directly, so that it needs no other kernel.

Where a kernel is free to order or to merge its entries, the dense tensor that they make is compared.
"""

import numpy as np

from npu_tests.families.kinds import state_dtype
from npu_tests.families.sparse import OnSparse, assembled, coordinates, dense, parts, positions_of
from op_test_base import Sample, sparse_op
from op_test_base.dtypes import HALVES

import paddle

HARD = ["infinite", "nan", "sparse"]  # what a product with a mask, or a search for zeros, would alter


class ByEntry(OnSparse):
    """The result has its entries where the operand has. A subclass gives `operator` and `function`."""

    exact = True

    def api(self, values, positions, shape, *args):
        return parts(type(self).operator(assembled(values, positions, shape), *args))

    def reference(self, values, positions, shape, *args):
        return self.function(values, *args), positions, np.array(shape)

    def random_sample(self, make):
        return Sample(*self.operand(make, HARD))

    def samples(self, make):
        if self.exact:
            yield Sample(*self.extremes(make))


class TestIsNanCoo(ByEntry):
    kernels, operator, function = ["isnan_coo"], sparse_op("isnan"), np.isnan

    def random_sample(self, make):
        values, *rest = self.operand(make, HARD)
        if make.is_float:
            values = np.where(make(*values.shape, dtype="bool"), make.array(np.nan), values)
        return Sample(values, *rest)


class TestIsNanCsr(TestIsNanCoo):
    kernels = ["isnan_csr"]


class TestDivideScalarCoo(ByEntry):
    kernels, operator, function, exact = ["divide_scalar_coo"], sparse_op("divide_scalar"), np.divide, False

    def random_sample(self, make):
        return Sample(*self.operand(make, ["tiny", "nan", "infinite"]), make.choice([3.0, -1.25], "divisor"))


class TestDivideScalarCsr(TestDivideScalarCoo):
    kernels = ["divide_scalar_csr"]


def another_dtype(make):
    options = [name for name in ("float32", "int32", "int64", "bool") if name != make.dtype]
    return make.choice([*options, make.dtype], "other dtype")


def wide_enough(make):
    return [make.dtype, *["float32"] * (make.dtype in HALVES)]


def as_attribute(dtype):
    return getattr(paddle, dtype) if dtype else paddle.base.core.DataType.UNDEFINED


class TestCastCoo(OnSparse):
    kernels, exact = ["cast_coo"], True

    def api(self, values, positions, shape, index_dtype, dtype):
        x = assembled(values, positions, shape)
        return parts(sparse_op("cast")(x, as_attribute(index_dtype), as_attribute(dtype)))

    def reference(self, values, positions, shape, index_dtype, dtype):
        positions = [part.astype(index_dtype or part.dtype) for part in positions]
        return values.astype(dtype), positions, np.array(shape)

    def random_sample(self, make):
        index_dtype = make.choice(["int32", "int64", None], "new index dtype")
        dtype = another_dtype(make)
        return Sample(*self.operand(make, ["negative", "sparse"]), index_dtype, dtype).returns(dtype)

    def samples(self, make):
        for dtype in wide_enough(make):
            yield Sample(*self.extremes(make), "int32", dtype).returns(dtype)


class TestCastCsr(TestCastCoo):
    kernels = ["cast_csr"]


class TestCastCooGrad(OnSparse):
    """The upstream gradient selects the kernel, and goes back to the operand's dtype."""

    kernels, exact = ["cast_coo_grad"], True

    def api(self, upstream, positions, shape, x):
        cast_to = as_attribute(None) if x.dtype == upstream.dtype else upstream.dtype
        tensors = (assembled(values, positions, shape) for values in (x, upstream))
        return parts(sparse_op("cast_grad")(*tensors, cast_to))

    def reference(self, upstream, positions, shape, x):
        return upstream.astype(x.dtype), positions, np.array(shape)

    def random_sample(self, make):
        upstream, positions, shape = self.operand(make, ["negative", "sparse"])
        dtype = another_dtype(make)
        return Sample(upstream, positions, shape, make(*upstream.shape, dtype=dtype)).returns(dtype)

    def samples(self, make):
        for dtype in wide_enough(make):
            yield Sample(*self.extremes(make), make(22, dtype=dtype)).returns(dtype)


class TestCastCsrGrad(TestCastCooGrad):
    kernels = ["cast_csr_grad"]


class TestSparseCooTensor(ByEntry):
    kernels, function = ["sparse_coo_tensor"], staticmethod(np.copy)

    def api(self, values, positions, shape):
        return parts(sparse_op("sparse_coo_tensor")(values, *positions, list(shape)))


class TestSparseCooTensorGrad(OnSparse):
    """Each entry of the operand takes the upstream gradient at its place, which may have none.

    Paddle gives the result the shape of the upstream values, so there are as many of those as entries.
    """

    kernels, exact = ["sparse_coo_tensor_grad"], True

    def api(self, upstream, positions, shape, indices):
        return sparse_op("sparse_coo_tensor_grad")(indices, assembled(upstream, positions, shape))

    def reference(self, upstream, positions, shape, indices):
        return dense(upstream, positions, shape)[tuple(indices)]

    def random_sample(self, make):
        upstream, (indices,), shape = self.operand(make, HARD)
        places = make.choice(["the same", "repeated", "others too"], "places")
        asked = indices if places == "the same" else indices[:, make.indices(len(upstream), len(upstream))]
        if places == "others too":
            asked[:, 1::2] = [make.indices(size, asked.shape[1] // 2) for size in shape[: len(asked)]]
        return Sample(upstream, [indices], shape, asked.copy())


class TestValuesCoo(ByEntry):
    kernels = ["values_coo"]

    def api(self, values, positions, shape):
        return sparse_op("values")(assembled(values, positions, shape))

    def reference(self, values, positions, shape):
        return values


class TestValuesCooGrad(OnSparse):
    kernels, exact = ["values_coo_grad"], True

    def api(self, upstream, positions, shape, x):
        return parts(sparse_op("values_grad")(assembled(x, positions, shape), upstream))

    def reference(self, upstream, positions, shape, x):
        return upstream, positions, np.array(shape)

    def random_sample(self, make):
        upstream, positions, shape = self.operand(make, HARD)
        return Sample(upstream, positions, shape, make(*upstream.shape))


class TestCoalesceCoo(OnSparse):
    kernels = ["coalesce_coo"]

    def api(self, values, positions, shape):
        return parts(sparse_op("coalesce")(assembled(values, positions, shape)))

    def reference(self, values, positions, shape):
        places = np.unique(positions[0], axis=1)
        return dense(values, positions, shape)[tuple(places)], [places], np.array(shape)

    def random_sample(self, make):
        values, (indices,), shape = self.operand(make)
        order = np.repeat(
            np.arange(len(values)), make.rng.integers(1, make.choice([4, 2], "repeats"), len(values))
        )
        order = make.rng.permutation(order) if make.flag("shuffled", True) else order
        values = make.values("entries", (len(order), *values.shape[1:]), ["negative", "nan"])
        return Sample(values, [np.ascontiguousarray(indices[:, order])], shape)


class TestMaskAsCoo(OnSparse):
    kernels, exact = ["mask_as_coo"], True

    def api(self, x, mask, positions):
        return parts(sparse_op("mask_as")(x, assembled(mask, positions, x.shape)))

    def reference(self, x, mask, positions):
        return x[coordinates(positions, x.shape)], positions, np.array(x.shape)

    def random_sample(self, make):
        mask, positions, shape = self.operand(make)
        return Sample(make.values("x", shape, HARD), mask, positions)


class TestMaskAsCsr(TestMaskAsCoo):
    kernels = ["mask_as_csr"]


class TestMaskAsCooGrad(OnSparse):
    kernels, exact = ["mask_as_coo_grad"], True

    def api(self, x, mask, upstream, positions):
        return sparse_op("mask_as_grad")(
            x, *(assembled(each, positions, x.shape) for each in (mask, upstream))
        )

    def reference(self, x, mask, upstream, positions):
        return dense(upstream, positions, x.shape)

    def random_sample(self, make):
        upstream, positions, shape = self.operand(make, HARD)
        return Sample(make(*shape), make(*upstream.shape), upstream, positions)


class TestMaskAsCsrGrad(TestMaskAsCooGrad):
    kernels = ["mask_as_csr_grad"]


class TestTransposeCoo(OnSparse):
    kernels, exact, operator = ["transpose_coo"], True, sparse_op("transpose")
    has_dense_axes, index_dtypes = False, ["int64"]  # Paddle's kernels know no others

    def api(self, values, positions, shape, order):
        values, *rest = parts(type(self).operator(assembled(values, positions, shape), order))
        return dense(values, *rest), np.array(len(values))

    def reference(self, values, positions, shape, order):
        return dense(values, positions, shape).transpose(order), np.array(len(values))

    def random_sample(self, make):
        values, positions, shape = self.operand(make, HARD)
        return Sample(values, positions, shape, list(make.order("order", len(shape))))


class TestTransposeCsr(TestTransposeCoo):
    kernels = ["transpose_csr"]


class TestTransposeCooGrad(TestTransposeCoo):
    kernels, operator = ["transpose_coo_grad"], sparse_op("transpose_grad")

    def reference(self, values, positions, shape, order):
        return super().reference(values, positions, shape, np.argsort(order))


class TestTransposeCsrGrad(TestTransposeCooGrad):
    kernels = ["transpose_csr_grad"]


class Summing(OnSparse):
    def axes_and_keepdim(self, make, shape):
        """CSR is summed over all or over its rows."""
        if make.flag("over all"):
            return [], make.flag("keepdim")
        return [-1 if self.form == "csr" else make.axis(len(shape))], make.flag("keepdim")

    def summed_shape(self, shape, sparse_axes, axes, keepdim):
        """A sparse tensor keeps one sparse axis at least, and in CSR two."""
        kept = [1 if not axes or axis == axes[0] % len(shape) else size for axis, size in enumerate(shape)]
        if keepdim:
            return kept
        if not axes:
            return [1, 1] if self.form == "csr" else [1]
        is_needed = len(shape) == 2 if self.form == "csr" else sparse_axes == 1 and axes[0] % len(shape) == 0
        return kept if is_needed else np.delete(kept, axes[0]).tolist()


class TestSumCoo(Summing):
    kernels = ["sum_coo"]

    def api(self, values, positions, shape, axes, keepdim):
        x = assembled(values, positions, shape)
        return dense(*parts(sparse_op("sum")(x, axes, as_attribute(self.total_dtype(values)), keepdim)))

    def total_dtype(self, values):
        return None if values.is_floating_point() else "int64"

    def reference(self, values, positions, shape, axes, keepdim):
        totals = dense(values, positions, shape).sum(
            tuple(axes) or None, "int64" if values.dtype.kind != "f" else None
        )
        return totals.reshape(self.summed_shape(shape, len(positions[0]), axes, keepdim))

    def random_sample(self, make):
        values, positions, shape = self.operand(make, ["negative", "nan", "infinite"])
        axes, keepdim = self.axes_and_keepdim(make, shape)
        return Sample(values, positions, shape, axes, keepdim)


class TestSumCsr(TestSumCoo):
    kernels, index_dtypes = ["sum_csr"], ["int64"]
    ranks_of_csr = (2,)

    def random_sample(self, make):
        if not make.flag("rows of a batch"):
            return super().random_sample(make)
        # Paddle's CPU takes a batch to have one column more than rows, and else writes outside its tensors.
        batch, rows = make.length("batch", least=1, most=257), make.length("rows", least=1, most=65)
        stored = make.rng.random((batch, rows, rows + 1)) < 0.4
        stored[-1, -1, -1] = True
        return Sample(make(int(stored.sum())), self.positions(make, stored), stored.shape, [-1], True)


class TestSumCooGrad(Summing):
    kernels, exact, index_dtypes = ["sum_coo_grad"], True, ["int64"]

    def api(self, x, upstream, axes, keepdim):
        return parts(sparse_op("sum_grad")(assembled(*x), assembled(*upstream), axes, keepdim))

    def reference(self, x, upstream, axes, keepdim):
        _, positions, shape = x
        slopes = dense(*upstream).reshape(self.summed_shape(shape, 0, axes, True))
        return np.broadcast_to(slopes, shape)[coordinates(positions, shape)], positions, np.array(shape)

    def random_sample(self, make):
        stored, shape = self.pattern(make)
        axes, keepdim = self.axes_and_keepdim(make, shape)
        keepdim = keepdim or (self.form == "csr" and bool(axes))
        summed = self.summed_shape(shape, stored.ndim, axes, keepdim)
        sparse_axes = stored.ndim
        if not keepdim:
            is_lost = bool(axes) and axes[0] % len(shape) < stored.ndim
            sparse_axes = max(stored.ndim - is_lost, 1) if axes else len(summed)
        reached = stored.any(tuple(at for at in range(stored.ndim) if not axes or at == axes[0] % len(shape)))
        reached = reached.reshape(summed[:sparse_axes])
        x = make(int(stored.sum()), *shape[stored.ndim :]), self.positions(make, stored), shape
        slopes = make.values("upstream", (int(reached.sum()), *summed[sparse_axes:]), HARD)
        sample = Sample(x, (slopes, positions_of(reached, self.form), summed), axes, keepdim)
        return sample.tagged("rows of a matrix", axes and len(shape) == 2)


class TestSumCsrGrad(TestSumCooGrad):
    kernels, ranks_of_csr = ["sum_csr_grad"], (3, 2)


class TestSoftmaxCooGrad(OnSparse):
    """A place without an entry has the probability 0."""

    kernels = ["softmax_coo_grad"]

    def api(self, out, upstream, positions, shape, axis):
        tensors = (assembled(values, positions, shape) for values in (out, upstream))
        return parts(sparse_op("softmax_grad")(*tensors, axis))

    def reference(self, out, upstream, positions, shape, axis):
        means = np.broadcast_to(dense(out * upstream, positions, shape).sum(axis, keepdims=True), shape)
        return out * (upstream - means[coordinates(positions, shape)]), positions, np.array(shape)

    def random_sample(self, make):
        upstream, positions, shape = self.operand(make, ["negative", "nan"])
        axis = -1 if self.form == "csr" else make.axis(len(shape))
        weights = np.exp(make(*upstream.shape, dtype="float64"))
        totals = np.broadcast_to(dense(weights, positions, shape).sum(axis, keepdims=True), shape)
        out = make.array(weights / totals[coordinates(positions, shape)])
        return Sample(out, upstream, positions, shape, axis)


class TestSoftmaxCsrGrad(TestSoftmaxCooGrad):
    kernels = ["softmax_csr_grad"]


class TestBatchNormCooGrad(OnSparse):
    """Over the entries of a point cloud, whose channels come last."""

    kernels = ["batch_norm_coo_grad"]

    def api(self, x, upstream, positions, shape, scale, bias, mean, variance, epsilon, frozen):
        attributes = 0.875, epsilon, "NHWC", False, frozen, False
        # Each back end saves the statistics in its own way, and the sparse forward kernel is the dense one.
        _, *saved = paddle._C_ops.batch_norm(
            x, mean.clone(), variance.clone(), scale, bias, False, *attributes[:3], frozen, False
        )
        x, upstream = (assembled(values, positions, shape) for values in (x, upstream))
        of_x, *others = sparse_op("batch_norm_grad")(x, scale, bias, *saved, upstream, *attributes)
        return parts(of_x), others

    def reference(self, x, upstream, positions, shape, scale, bias, mean, variance, epsilon, frozen):
        mean, variance = (mean, variance) if frozen else (x.mean(0), x.var(0))
        deviation = np.sqrt(variance + epsilon)
        normal = (x - mean) / deviation
        shared = 0 if frozen else upstream.mean(0) + normal * (upstream * normal).mean(0)
        of_x = scale / deviation * (upstream - shared)
        return of_x, positions, np.array(shape), (upstream * normal).sum(0), upstream.sum(0)

    def random_sample(self, make):
        count, channels = make.length("entries", 11, least=4), make.length("channels", 5, least=1)
        stored = make.rng.permutation(8 * count).reshape(2, 2, 2, count) < count
        state = state_dtype(make)
        return Sample(
            make(count, channels),
            make.values("upstream", (count, channels), ["negative", "nan"]),
            self.positions(make, stored),
            (*stored.shape, channels),
            *(make(channels, dtype=state) for _ in range(3)),
            make(channels, low=0.5, dtype=state),
            make.choice([2.0**-10, 0.25], "epsilon"),
            make.flag("global statistics"),
        ).returns(make.dtype, None, None, state, state)
