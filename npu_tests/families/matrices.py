"""Well-conditioned matrices, and the samples that operators on one square matrix share."""

import numpy as np

from npu_tests.families.kinds import is_complex
from op_test_base import OpTest, Sample, dtypes


def adjoint(matrix):
    return matrix.conj().swapaxes(-1, -2)


def wide(make, *shape):
    return make(*shape, dtype="complex128" if is_complex(make) else "float64")


def invertible(make, *shape):
    """With the large elements off the diagonal: elimination must pivot."""
    size = shape[-1]
    return make.array(np.roll(wide(make, *shape, size) / (2 * size) + 2 * np.eye(size), 1, axis=-2))


def with_singular_values(make, *shape, values=None):
    """By default they lie evenly from 1 to 3, so that each singular vector is well determined."""
    left, _, right = np.linalg.svd(wide(make, *shape), full_matrices=False)
    values = np.linspace(3, 1, min(shape[-2:])) if values is None else values
    return make.array(left * values @ right)


def hermitian(make, *shape, low=1):
    """Its eigenvalues lie evenly from `low` to 3."""
    vectors = np.linalg.qr(wide(make, *shape, shape[-1]))[0]
    matrix = vectors * np.linspace(low, 3, shape[-1]) @ adjoint(vectors)
    return make.array((matrix + adjoint(matrix)) / 2)


def any_pivots(make, *shape):
    """As LAPACK counts them: row i was swapped with row `pivots[i]`, from 1."""
    return make.rng.integers(np.arange(shape[-1]) + 1, shape[-1] + 1, shape).astype("int32")


def permutation(pivots, size):
    """The matrix P of A = P L U."""
    matrices = np.zeros((*pivots.shape[:-1], size, size))
    for batch in np.ndindex(pivots.shape[:-1]):
        rows = np.arange(size)
        for row, other in enumerate(pivots[batch] - 1):
            rows[[row, other]] = rows[[other, row]]
        matrices[batch] = np.eye(size)[:, rows]
    return matrices


def assert_near(got, expected, dtype, what, terms=1):
    """Within the rounding of a stable algorithm: a few eps of the largest element for each row.

    In half precision, a product of factors gets the 4 eps of a single result twice.
    The error of a sum over many more `terms` grows with the root of their number.
    """
    eps, size = float(dtypes.finfo(np.dtype(dtype)).eps), max(got.shape[-2:], default=1)
    allowed = eps * (8 if eps > 1e-4 else 16 * max(size, 4, terms**0.5 / 4)) * np.abs(expected).max(initial=1)
    np.testing.assert_allclose(got, np.broadcast_to(expected, got.shape), 0, allowed, err_msg=what)


class Square(OpTest):
    """A subclass may choose the `matrix`, and the `variants` of its attributes."""

    shapes = ((3, 5), (17,), (16,), (33,), (2, 1, 3, 2), (1,))  # the batch, and the size
    # The work grows with the cube of the size. A batch past 65,535 overflows the grid of a launch.
    lengths = "batch=1..4097 size=2..257; batch size=2..2"
    variants = ({},)
    modes = ["dygraph", "static"]  # they compare the sizes as the graph is built

    def matrix(self, make, *shape):
        return invertible(make, *shape)

    def sample(self, make, *shape, **attributes):
        x = self.matrix(make, *shape)
        return Sample(x, **attributes).named({2: "", 3: "a batch"}.get(x.ndim, "a batch of batches"))

    def samples(self, make):
        for attributes in self.variants:
            yield self.sample(make, *self.shapes[0], **attributes)
        for shape in self.shapes[1:]:
            yield self.sample(make, *shape, **self.variants[0])
        yield self.sample(make, 0, 3, **self.variants[0]).named("empty")

    def real_size_samples(self, make):
        for batch, *sizes in make.lengths(self.lengths):
            yield self.sample(make, *[batch] * (batch > 1), *sizes, **self.variants[0])
