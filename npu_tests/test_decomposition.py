"""Matrix decompositions.

Factors are fixed only up to signs, phases or order. So `verify` asserts their properties, and gradients are
taken of a function of the factors that no such choice changes.
"""

import numpy as np
import scipy.linalg

from npu_tests.families.adjust import FROM_ROUNDED_RESULT, each_sample
from npu_tests.families.matrices import (
    Square,
    adjoint,
    any_pivots,
    assert_near,
    hermitian,
    permutation,
    wide,
    with_singular_values,
)
from op_test_base import Sample, Tolerance, Unspecified
from op_test_base.dtypes import ALL, FLOATS, HALVES

import paddle
from paddle import linalg

# `verify` sees only widened arrays, and needs the dtype for its tolerance.
with_dtype = each_sample(
    lambda sample, make: Sample(*sample.args, make.dtype, **sample.kwargs).named(sample.label)
)


REFLECTED = Tolerance(
    reason="reflections leave an error of eps in the first rows of a factor, however small its elements",
    floor=2,
    dtypes=[name for name in ALL if name not in HALVES],
)
# Where Paddle builds a square matrix of the longer side.
SQUARED = "batch=2..4097 rows=3..513 columns=2..513; batch rows=3..3 columns=2..2"


def assert_orthonormal(columns, dtype, name):
    product, identity = adjoint(columns) @ columns, np.eye(columns.shape[-1])
    assert_near(product, identity, dtype, f"{name} is not orthonormal", terms=columns.shape[-2])


def symmetrised(x, triangle="L"):
    """The Hermitian matrix of which x holds one triangle."""
    lower = np.tril(x if triangle == "L" else adjoint(x), -1)
    return lower + adjoint(lower) + x.real * np.eye(x.shape[-1])


def hermitian_part(x):
    """Of a tensor or an array. A gradient by a Hermitian matrix is defined only along Hermitian changes."""
    swapped = x.transpose([*range(x.ndim - 2), x.ndim - 1, x.ndim - 2])
    return (x + swapped.conj()) * 0.5


class Rectangular(Square):
    shapes = ((3, 7, 5), (2, 5, 7), (35, 33), (16, 16), (2, 1, 3, 2, 2), (1, 1))
    lengths = "batch=2..4097 rows=3 columns=2; batch rows=3..3 columns=2..2"

    def matrix(self, make, *shape):
        return with_singular_values(make, *shape) if all(shape) else make(0, 3, 3)

    def random_sample(self, make):
        return self.sample(make, *make.shape(0, 2, elements=6), *make.rng.integers(1, 9, 2))


class TestCholesky(Square):
    kernels = ["cholesky", "cholesky_grad"]
    variants = [{"upper": False}, {"upper": True}]
    matrix = staticmethod(hermitian)

    def api(self, x, upper):
        return linalg.cholesky(hermitian_part(x), upper)

    def reference(self, x, upper):
        lower = np.linalg.cholesky(hermitian_part(x))
        return adjoint(lower) if upper else lower

    def invalid_samples(self, make):
        yield Sample(make(2, 3), upper=False)
        yield Sample(make.array(-np.eye(3)), upper=False)


@with_dtype
class TestQr(Rectangular):
    kernels = ["qr"]
    variants = [{"mode": "reduced"}, {"mode": "complete"}]

    def api(self, x, dtype, mode="reduced"):
        return linalg.qr(x, mode)

    def reference(self, x, dtype, mode="reduced"):
        return [Unspecified(factor.shape) for factor in np.linalg.qr(x, mode)]

    def verify(self, outputs, x, dtype, mode="reduced"):
        q, r = outputs
        assert_orthonormal(q, dtype, "Q")
        assert not np.tril(r, -1).any(), "R is not upper triangular"
        assert_near(q @ r, x, dtype, "Q R is not the input")


class OfFactors:
    """Tests the gradient alone. The forward kernel has a test of its own."""

    except_dtypes = {"output": ALL}
    tolerance = FROM_ROUNDED_RESULT
    shapes = ((5, 4), (3, 4, 4), (4, 5), (2, 1, 2, 2, 2), (16, 16), (207, 5))
    random_sample = None

    def samples(self, make):
        return (sample for sample in super().samples(make) if sample.label != "empty")  # some raise on it


class OfLongSides(Rectangular):
    def real_size_samples(self, make):
        for sample in super().real_size_samples(make):
            yield sample.within(REFLECTED)


class TestQrGradient(OfFactors, OfLongSides):
    kernels = ["qr", "qr_grad"]
    # More columns leave the leading square ill-conditioned, and more rows drown the gradient of the first.
    lengths = "batch=2..4097 rows=3..4097 columns=2..2; batch rows=3..3 columns=2..2"

    def api(self, x):
        return [factor * factor.conj() for factor in linalg.qr(x)]

    def reference(self, x):
        return [factor * factor.conj() for factor in np.linalg.qr(x)]


@with_dtype
class TestSvd(Rectangular):
    kernels = ["svd"]
    variants = [{"full_matrices": False}, {"full_matrices": True}]

    def api(self, x, dtype, full_matrices=False):
        return linalg.svd(x, full_matrices)

    def reference(self, x, dtype, full_matrices=False):
        left, values, right = np.linalg.svd(x, full_matrices)
        return Unspecified(left.shape), values, Unspecified(right.shape)

    def verify(self, outputs, x, dtype, full_matrices=False):
        left, values, right = outputs
        assert_orthonormal(left, dtype, "U")
        assert_orthonormal(adjoint(right), dtype, "V")
        count = values.shape[-1]
        assert_near(
            left[..., :count] * values[..., None, :] @ right[..., :count, :],
            x,
            dtype,
            "U S V* is not the input",
        )


class TestSvdGradient(OfFactors, OfLongSides):
    kernels = ["svd", "svd_grad"]
    lengths = SQUARED

    def api(self, x):
        left, values, right = linalg.svd(x)
        return left * left.conj(), values, right * right.conj()

    def reference(self, x):
        left, values, right = np.linalg.svd(x, False)
        return left * left.conj(), values, right * right.conj()


class TestSvdvals(OfLongSides):
    kernels = ["svdvals", "svdvals_grad"]

    def api(self, x):
        return linalg.svdvals(x)

    def reference(self, x):
        return np.linalg.svd(x, compute_uv=False)


class Hermitian(Square):
    variants = [{"UPLO": "L"}, {"UPLO": "U"}]

    def sample(self, make, *shape, UPLO):
        """The other triangle holds other values, which must be ignored."""
        other = np.tri(shape[-1], k=-1, dtype=bool)
        x = hermitian(make, *shape, low=-2)
        return Sample(np.where(other if UPLO == "U" else other.T, make(*x.shape), x), UPLO=UPLO)


@with_dtype
class TestEigh(Hermitian):
    kernels = ["eigh"]

    def api(self, x, dtype, UPLO):
        return linalg.eigh(x, UPLO)

    def reference(self, x, dtype, UPLO):
        return np.linalg.eigvalsh(x, UPLO), Unspecified(x.shape)

    def verify(self, outputs, x, dtype, UPLO):
        values, vectors = outputs
        assert_orthonormal(vectors, dtype, "V")
        assert_near(
            vectors * values[..., None, :] @ adjoint(vectors),
            symmetrised(x, UPLO),
            dtype,
            "V W V* is not the input",
        )


class TestEigvalsh(Hermitian):
    api, reference = linalg.eigvalsh, np.linalg.eigvalsh
    kernels = ["eigvalsh"]


class OfHermitian(OfFactors, Square):
    shapes = ((5,), (3, 3), (16,), (2, 1, 2, 2), (33,))
    lengths = "batch=1..4097 size=2..65"  # eigenvectors are only as sharp as the eigenvalues lie apart
    matrix = staticmethod(hermitian)

    def samples(self, make):
        return self.resolved(make, super().samples(make))

    def real_size_samples(self, make):
        return self.resolved(make, super().real_size_samples(make))

    def resolved(self, make, samples):
        """The gradient divides by the gaps between eigenvalues, and half precision resolves only a few."""
        return (each for each in samples if make.dtype not in HALVES or each.args[0].shape[-1] <= 5)


class TestEighGradient(OfHermitian):
    kernels = ["eigh", "eigh_grad"]

    def api(self, x):
        values, vectors = linalg.eigh(hermitian_part(x))
        return values, vectors * vectors.conj()

    def reference(self, x):
        values, vectors = np.linalg.eigh(hermitian_part(x))
        return values, vectors * vectors.conj()


class TestEigvalshGradient(OfHermitian):
    kernels = ["eigvalsh", "eigvalsh_grad"]

    def api(self, x):
        return linalg.eigvalsh(hermitian_part(x))

    def reference(self, x):
        return np.linalg.eigvalsh(hermitian_part(x))


class General(Square):
    except_dtypes = {"all": HALVES}  # Paddle has no complex type for their results

    def matrix(self, make, *shape):
        """Near a normal matrix whose eigenvalues lie apart, some of them in complex pairs."""
        size = shape[-1]
        turns = np.diag(np.arange(size - 1) % 3 == 0, 1) * 1.0
        core = np.diag(np.linspace(-2, 3, size)) + turns - turns.T
        basis = np.linalg.qr(wide(make, *shape, size))[0]
        return make.array(basis @ core @ adjoint(basis))


def assert_eigenvalues(values, x, dtype):
    """In any order."""
    gaps = np.abs(values[..., None] - np.linalg.eigvals(x)[..., None, :])
    for axis in (-1, -2):
        assert_near(3 + gaps.min(axis, initial=np.inf), 3, dtype, "not the eigenvalues")


def complex_of(dtype):
    return "complex128" if dtype in ("float64", "complex128") else "complex64"


@with_dtype
class TestEigvals(General):
    kernels = ["eigvals"]

    def api(self, x, dtype):
        return linalg.eigvals(x)

    def reference(self, x, dtype):
        return Unspecified(x.shape[:-1], complex_of(dtype))

    def verify(self, outputs, x, dtype):
        assert_eigenvalues(outputs[0], x, dtype)


@with_dtype
class TestEig(General):
    kernels = ["eig"]

    def api(self, x, dtype):
        return linalg.eig(x)

    def reference(self, x, dtype):
        return Unspecified(x.shape[:-1], complex_of(dtype)), Unspecified(x.shape, complex_of(dtype))

    def verify(self, outputs, x, dtype):
        values, vectors = outputs
        assert_eigenvalues(values, x, dtype)
        assert_near(np.linalg.norm(vectors, axis=-2), 1, dtype, "an eigenvector's length is not 1")
        assert_near(x @ vectors, vectors * values[..., None, :], dtype, "A V is not V W")


class TestEigGradient(OfFactors, General):
    kernels = ["eig", "eig_grad"]
    shapes, lengths = OfHermitian.shapes, OfHermitian.lengths
    tolerance = Tolerance(
        reason="eigenvectors hold an error of eps times the norm, over the gap to the next eigenvalue",
        units=256,
    )
    except_dtypes = {"all": FLOATS, "output": ALL}  # the complex eigenvectors select the gradient kernel

    def api(self, x):
        values, vectors = linalg.eig(x)
        return paddle.as_real((vectors * vectors.conj() * values.unsqueeze(-2)).sum(-1))

    def reference(self, x):
        values, vectors = np.linalg.eig(x)
        means = (vectors * vectors.conj() * values[..., None, :]).sum(-1)
        return np.stack([means.real, means.imag], -1)


class TestLu(Rectangular):
    """Each column has one element far larger than the rest, so every way to pivot chooses the same rows."""

    kernels = ["lu", "lu_grad"]
    lengths = SQUARED
    differentiable_outputs = [0]

    def api(self, x):
        return linalg.lu(x, get_infos=True)

    def matrix(self, make, *shape):
        shape = shape if all(shape) else (0, 3, 3)
        peaks = np.eye(*shape[-2:])[make.rng.permutation(shape[-2])]
        return make.array(wide(make, *shape) / (2 * max(shape[-2:])) + 3 * peaks)

    def reference(self, x):
        factors, pivots = np.empty_like(x), np.empty((*x.shape[:-2], min(x.shape[-2:])), "int32")
        for batch in np.ndindex(x.shape[:-2]):
            factors[batch], pivots[batch] = scipy.linalg.lu_factor(x[batch])
        return factors, pivots + 1, np.zeros(x.shape[:-2], "int32")


class TestLuUnpack(Rectangular):
    api = linalg.lu_unpack
    kernels = ["lu_unpack", "lu_unpack_grad"]
    lengths = SQUARED
    exact = True
    differentiable, differentiable_outputs = [0], [1, 2]

    def sample(self, make, *shape):
        x = self.matrix(make, *shape)
        return Sample(x, any_pivots(make, *x.shape[:-1])[..., : min(x.shape[-2:])].copy())

    def reference(self, x, pivots):
        rows, count = x.shape[-2], pivots.shape[-1]
        lower = np.tril(x, -1)[..., :count] + np.eye(rows, count)
        return permutation(pivots, rows).astype(x.dtype), lower, np.triu(x)[..., :count, :]
