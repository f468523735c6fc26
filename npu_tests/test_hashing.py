"""Features made by hashing ids with xxHash."""

import numpy as np

from npu_tests.families.sequences import as_sequences, each
from op_test_base import OpTest, Sample

from paddle import _C_ops

PRIMES_32 = (2654435761, 2246822519, 3266489917, 668265263, 374761393)
PRIMES_64 = (
    11400714785074694791,
    14029467366897019727,
    1609587929392839161,
    9650029242287828579,
    2870177450012600261,
)


def rotated(value, count, bits):
    value %= 2**bits
    return (value << count | value >> bits - count) % 2**bits


def mixed(value, bits, shifts, factors):
    for shift, factor in zip(shifts, (*factors, 1)):
        value %= 2**bits
        value = (value ^ value >> shift) * factor
    return value


def xxh32(array, seed):
    """For less than 16 bytes, in whole words."""
    _, two, three, four, five = PRIMES_32
    value = seed + five + array.nbytes
    for word in array.view("uint32").tolist():
        value = rotated(value + word * three, 17, 32) * four
    return mixed(value, 32, (15, 13, 16), (two, three))


def xxh64(array, seed):
    """For less than 32 bytes, in whole words of eight."""
    one, two, three, four, five = PRIMES_64
    value = seed + five + array.nbytes
    for word in array.view("uint64").tolist():
        value = rotated(value % 2**64 ^ rotated(word * two, 31, 64) * one % 2**64, 27, 64) * one + four
    return mixed(value, 64, (33, 29, 32), (two, three))


class TestHash(OpTest):
    """Each row is hashed under the seeds 0, 1, ..."""

    kernels = ["hash"]
    modes = ["static"]
    axes = "n. n=..4097"  # the reference hashes only short rows

    def api(self, x, count, modulus):
        return _C_ops.hash(x, count, modulus, True)

    def reference(self, x, count, modulus):
        return np.array([[[xxh64(row, seed) % modulus] for seed in range(count)] for row in x], x.dtype)

    def samples(self, make):
        for rows, count, modulus in ((17, 3, 100_000), (17, 3, 2**31 - 1), (521, 2, 97), (256, 1, 1024)):
            yield Sample(make(rows, 2, low=make.limits.min, high=make.limits.max), count, modulus)


class TestPyramidHash(OpTest):
    """Each run of two or three ids gets an embedding of pieces, which start where its hashes point in
    the weights.
    """

    kernels = ["pyramid_hash"]
    modes, exact = ["dygraph"], True
    WIDTH, PIECE, SPACE, RATE = 8, 4, 61, 0.375

    def attributes(self):
        return self.WIDTH, self.SPACE, 3, self.PIECE, 0.0, 1, False, 0, 0, 0, self.RATE, ""

    def api(self, ids, lengths, weights):
        return _C_ops.pyramid_hash(as_sequences(ids, lengths), weights, weights, weights, *self.attributes())[
            0
        ]

    def places(self, ids, lengths):
        """Paddle hashes the ids as float32 numbers."""
        rows = each(ids[:, 0].astype("float32"), lengths)
        runs = [
            row[start : start + size]
            for row in rows
            for size in (2, 3)
            for start in range(len(row) - size + 1)
        ]
        starts = [
            [xxh32(run, seed) % self.SPACE for seed in range(0, self.WIDTH, self.PIECE)] for run in runs
        ]
        return (np.array(starts)[..., None] + np.arange(self.PIECE)).reshape(len(runs), -1)

    def reference(self, ids, lengths, weights):
        return weights[self.places(ids, lengths), 0]

    def samples(self, make):
        for lengths in ([3, 5, 2], [5, 2, 3], [41, 30], [9, 10]):
            yield Sample(
                make.indices(999, sum(lengths), 1, dtype="int32"), lengths, make(self.SPACE + self.PIECE, 1)
            )


class TestPyramidHashGrad(TestPyramidHash):
    """It returns nothing, and takes a step of SGD on the weights itself."""

    kernels = ["pyramid_hash_grad"]
    exact, updates = False, [2]

    def api(self, ids, lengths, weights, as_floats, kept, upstream):
        weights, runs = weights.contiguous(), [2 * length - 3 for length in lengths]
        tensors = (
            as_sequences(ids, lengths),
            weights,
            as_sequences(kept, runs),
            as_floats,
            as_sequences(upstream, runs),
        )
        _C_ops.pyramid_hash_grad(*tensors, *self.attributes())
        return weights

    def reference(self, ids, lengths, weights, as_floats, kept, upstream):
        steps = np.bincount(self.places(ids, lengths).ravel(), upstream.ravel(), len(weights))
        return weights - self.RATE * steps[:, None]

    def samples(self, make):
        for sample in super().samples(make):
            ids, lengths, _ = sample.args
            runs = len(self.places(ids, lengths))
            yield Sample(
                *sample.args, ids.astype("float32"), np.ones((runs, 1), "int32"), make(runs, self.WIDTH)
            )
