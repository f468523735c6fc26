"""Linear systems, determinants, powers and ranks."""

import numpy as np

from npu_tests.families.adjust import all_gradients_together, each_sample
from npu_tests.families.kinds import real_dtype
from npu_tests.families.matrices import (
    Square,
    adjoint,
    any_pivots,
    hermitian,
    invertible,
    permutation,
    wide,
    with_singular_values,
)
from op_test_base import OpTest, Sample

import paddle
from paddle import _C_ops, linalg


class Determinant(Square):
    def matrix(self, make, *shape):
        """With a diagonal near 1, so that half precision holds the product."""
        return make.array(invertible(make, *shape) * (0.5625 if shape[-1] < 99 else 0.5))


class TestDet(Determinant):
    api, reference = linalg.det, np.linalg.det
    kernels = ["determinant", "determinant_grad"]


class TestSlogdet(Determinant):
    """The sign and the logarithm of the size. Paddle defines a gradient for the second alone."""

    kernels = ["slogdet", "slogdet_grad"]
    modes = ["dygraph"]  # a program declares another shape for the result than it gets
    differentiable_outputs = [1]

    def api(self, x):
        both = _C_ops.slogdet(x)
        return both[0], paddle.real(both[1]) if x.is_complex() else both[1]

    def reference(self, x):
        return tuple(np.linalg.slogdet(x))

    def matrix(self, make, *shape):
        return make.array(invertible(make, *shape) / (2 if shape[-1] > 99 else 1))

    def samples(self, make):
        yield from super().samples(make)
        yield Sample(make.array(invertible(make, 17) * 256)).named("the determinant overflows").wrt()


class TestSlogdetV2(TestSlogdet):
    kernels = ["slogdet_v2", "slogdet_v2_grad"]
    modes = Square.modes

    def api(self, x):
        return _C_ops.slogdet_v2(x)


@each_sample(lambda sample, make: sample.named("a product") if sample.kwargs["n"] not in (0, 1) else sample)
class TestMatrixPower(Determinant):
    api, reference = linalg.matrix_power, np.linalg.matrix_power
    kernels = ["matrix_power", "matrix_power_grad"]
    variants = [{"n": n} for n in (3, 0, 1, 2, 4, 7, -1, -3)]

    def reference_grad(self, upstream, x, n):
        base = adjoint(x if n > 0 else np.linalg.inv(x))
        powers = [np.linalg.matrix_power(base, count) for count in range(abs(n))]
        total = sum((left @ upstream @ right for left, right in zip(powers, powers[::-1])), 0 * upstream)
        return total if n >= 0 else -base @ total @ base


def solved(x, y):
    """NumPy 1 takes a right-hand side of one axis fewer for a batch of vectors."""
    return np.linalg.solve(x, y.reshape((1,) * (x.ndim - y.ndim) + y.shape))


@all_gradients_together
class System(Square):
    """A matrix and a right-hand side.

    Asked for the matrix's gradient alone, Paddle's kernels crash or err.
    """

    def sample(self, make, *shape, **attributes):
        return Sample(self.matrix(make, *shape), make(*shape, 32 if shape[-1] > 15 else 3), **attributes)

    def samples(self, make):
        yield from super().samples(make)
        usual = self.variants[0]
        yield Sample(self.matrix(make, 2, 1, 4), make(3, 4, 2), **usual).named("broadcast")

    def real_size_samples(self, make):
        yield from super().real_size_samples(make)
        for (columns,) in make.lengths("columns"):
            x, _, *rest = self.sample(make, 2, **self.variants[0]).args
            yield Sample(x, make(2, columns), *rest, **self.variants[0])


class TestSolve(System):
    api, reference = linalg.solve, staticmethod(solved)
    kernels = ["solve", "solve_grad"]


def triangle(x, upper):
    return np.triu(x) if upper else np.tril(x)


class Triangular(System):
    def matrix(self, make, *shape):
        """The other triangle is filled too, and must be ignored."""
        return make.array(wide(make, *shape, shape[-1]) / (2 * shape[-1]) + 2 * np.eye(shape[-1]))


class TestTriangularSolve(Triangular):
    api = linalg.triangular_solve
    kernels = ["triangular_solve", "triangular_solve_grad"]
    variants = [{}, {"upper": False}, {"transpose": True}, {"unitriangular": True}]

    def reference(self, x, y, upper=True, transpose=False, unitriangular=False):
        x = np.where(np.eye(x.shape[-1]) * unitriangular, 1, triangle(x, upper))
        return solved(x.swapaxes(-1, -2) if transpose else x, y)


def with_a_clean_triangle(sample, make):
    sample.args[0][...] = triangle(sample.args[0], sample.kwargs["upper"])
    return sample


@each_sample(with_a_clean_triangle)
class TestCholeskySolve(Triangular):
    kernels = ["cholesky_solve", "cholesky_solve_grad"]
    variants = [{"upper": False}, {"upper": True}]
    random_sample = None

    def api(self, factor, y, upper):
        return linalg.cholesky_solve(y, factor, upper)

    def reference(self, factor, y, upper):
        lower = np.tril(adjoint(factor) if upper else factor)
        return solved(lower @ adjoint(lower), y)


class TestLuSolve(Triangular):
    kernels = ["lu_solve", "lu_solve_grad"]
    variants = [{"trans": "N"}, {"trans": "T"}]
    differentiable = [1]

    def api(self, factors, y, pivots, trans):
        return linalg.lu_solve(y, factors, pivots, trans)

    def reference(self, factors, y, pivots, trans):
        matrix = (
            permutation(pivots, y.shape[-2]) @ (np.tril(factors, -1) + np.eye(y.shape[-2])) @ np.triu(factors)
        )
        return np.linalg.solve(matrix if trans == "N" else matrix.swapaxes(-1, -2), y)

    def reference_grad(self, upstream, factors, y, pivots, trans):
        """Of the factors only without `trans`."""
        of_y = self.reference(factors.conj(), upstream, pivots, "T" if trans == "N" else "N")
        size = y.shape[-2]
        of_product = (
            -adjoint(permutation(pivots, size)) @ of_y @ adjoint(self.reference(factors, y, pivots, trans))
        )
        of_lower, of_upper = (
            of_product @ adjoint(np.triu(factors)),
            adjoint(np.tril(factors, -1) + np.eye(size)) @ of_product,
        )
        return np.tril(of_lower, -1) + np.triu(of_upper), of_y, None

    def sample(self, make, *shape, trans):
        return Sample(*super().sample(make, *shape).args, any_pivots(make, *shape), trans=trans)

    def samples(self, make):
        yield from Square.samples(self, make)
        real = self.sample(make, 5, trans="N")
        yield Sample(make.array(real.args[0].real), *real.args[1:], trans="N").named("real factors")
        yield self.sample(make, 3, trans="N").wrt(0, 1).named("gradient of the factors")


class TestLstsq(OpTest):
    """The solution, the squared residuals, the rank and the singular values, as far as the driver gives
    them.
    """

    kernels = ["lstsq"]
    modes = ["dygraph", "static"]

    def api(self, x, y, driver):
        """`linalg.lstsq` refuses every device but the CPU and CUDA."""
        solution, *rest = _C_ops.lstsq(x, y, 2.0**-20, driver)
        return (solution, *rest[1:]) if driver == "gelsd" else solution

    def reference(self, x, y, driver):
        solution, rank = np.linalg.pinv(x) @ y, np.full(x.shape[:-2], min(x.shape[-2:]), "int32")
        return (solution, rank, np.linalg.svd(x, compute_uv=False)) if driver == "gelsd" else solution

    def samples(self, make):
        for shape, columns, driver in (
            ((3, 7, 5), 3, "gels"),
            ((3, 7, 5), 3, "gelsd"),
            ((3, 7, 5), 3, "gelsy"),
            ((5, 7), 3, "gelsd"),
            ((35, 33), 33, "gels"),
            ((2, 1, 2, 8, 8), 8, "gels"),
        ):
            yield Sample(with_singular_values(make, *shape), make(*shape[:-1], columns), driver)

    def real_size_samples(self, make):
        for batch, rows, columns in make.lengths("batch=2 rows=3 columns"):
            yield Sample(with_singular_values(make, batch, rows, 2), make(batch, rows, columns), "gels")


class Rank(OpTest):
    """The singular values are 3, 1 and 1/4, and all others exactly zero."""

    def reference(self, x, bound, hermitian=False):
        return (np.linalg.svd(x, compute_uv=False) > np.asarray(bound)[..., None]).sum(-1)

    def samples(self, make):
        for shape in ((3, 5, 7), (33, 35), (2, 1, 2, 16, 4)):
            x = np.zeros(shape, make.dtype)
            x[..., 1:4, -3:] = with_singular_values(make, *shape[:-2], 3, 3, values=[3, 1, 0.25])
            for bound in (0.5, 0.125, 2.0)[: len(shape) % 5 or 1]:
                yield Sample(x, self.bound(make, bound, shape[:-2]))
        yield Sample(hermitian(make, 2, 5, low=-3), self.bound(make, 2.0, (2,)), hermitian=True)

    def bound(self, make, value, batch):
        return make.array(np.resize([value, 4 * value / 3], batch), real_dtype(make))


class TestMatrixRank(Rank):
    kernels = ["matrix_rank"]
    axes = "b.. b=..4097; b.."

    def api(self, x, bound, hermitian=False):
        return _C_ops.matrix_rank(x, bound, False, hermitian)

    def bound(self, make, value, batch):
        return value


class TestMatrixRankTol(Rank):
    kernels = ["matrix_rank_tol"]
    axes = "b.. b b=..4097; b.. b"

    def api(self, x, bound, hermitian=False):
        return _C_ops.matrix_rank_tol(x, bound, False, hermitian)


class TestMatrixRankAtolRtol(Rank):
    """The bound is the larger of atol, and rtol times the largest singular value."""

    kernels = ["matrix_rank_atol_rtol"]
    axes = "b.. b b b=..4097; b.. b b"

    def api(self, x, atol, rtol, hermitian=False):
        return _C_ops.matrix_rank_atol_rtol(x, atol, rtol, hermitian)

    def reference(self, x, atol, rtol, hermitian=False):
        return super().reference(x, np.maximum(atol, rtol * np.linalg.norm(x, 2, (-2, -1))))

    def samples(self, make):
        for sample in super().samples(make):
            x, bound = sample.args
            for atol, rtol in ((bound, 0 * bound), (0 * bound, bound / 3)):
                yield Sample(x, *(np.asarray(each, bound.dtype) for each in (atol, rtol)), **sample.kwargs)
