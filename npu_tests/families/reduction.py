"""Samples for operators that reduce over axes."""

import numpy as np

from op_test_base import OpTest, Sample, current_device, legacy_op


def axes(x, axis):
    """The axes that Paddle reduces: all of them for None or an empty list, and none of a 0-D input."""
    if axis is None or not np.size(axis) or not x.ndim:
        return tuple(range(x.ndim))
    return tuple(int(one) % x.ndim for one in np.ravel(axis))


def spread(reduced, x, axis):
    """A result or its upstream gradient, repeated along the reduced axes."""
    kept = [1 if position in axes(x, axis) else size for position, size in enumerate(x.shape)]
    return np.broadcast_to(np.reshape(reduced, kept), x.shape)


def random_axis(make, shape):
    return int(make.rng.integers(-len(shape), len(shape)))


def limit_on_the_cpu():
    """For `make.lengths`, where the time of the CPU's kernel grows with the square of an axis."""
    return "..2049" if current_device().is_cpu else ""


def with_nan(array):
    """A NaN in one row: it must reach that row's results and no others."""
    array[(1,) * array.ndim] = np.nan
    return array


def swamped(make, *shape):
    """One large term and then thousands of small ones, which a half-precision accumulator drops."""
    terms = np.full(shape, 0.5 if make.dtype == "bfloat16" else 0.0625)
    terms.flat[0] = 2048 if make.dtype not in ("int8", "uint8") else 100
    return make.array(terms)


class Reduction(OpTest):
    """A subclass gives `function`, a NumPy reduction, and may choose the `values` and `special_samples`."""

    function = None
    has_identity = True  # whether an axis of length 0 may be reduced
    has_slow_gradient = False  # on Paddle's CPU

    def reference(self, x, axis=None, keepdim=False):
        return np.asarray(self.function(x, axis=axes(x, axis), keepdims=keepdim)).astype(x.dtype)

    def values(self, make, *shape):
        return make(*shape)

    def special_samples(self, make):
        return ()

    def sample(self, make, *shape, **attributes):
        return Sample(self.values(make, *shape), **attributes)

    def samples(self, make):
        yield self.sample(make, 3, 17, 5, axis=-1)
        yield self.sample(make, 3, 17, 5, axis=1, keepdim=True)
        yield self.sample(make, 3, 17, 5, axis=[0, -1])
        yield self.sample(make, 3, 17, 5, axis=[])
        yield self.sample(make, 16, 32, axis=0)
        yield self.sample(make, 1031, 2, axis=1)
        yield self.sample(make, 2, 3, 1, 2, 5, 3, axis=[-5, 3])
        yield self.sample(make, 2, 3, 1, 2, 5, axis=-4, keepdim=True)
        yield self.sample(make, 33)
        yield self.sample(make, axis=-1)
        yield self.sample(make, 0, 3, axis=1).named("empty result")
        if self.has_identity:
            yield self.sample(make, 0, 3, axis=0).named("empty axis").wrt()
        yield from self.special_samples(make)

    def real_size_samples(self, make):
        limit = limit_on_the_cpu() * (self.has_slow_gradient and make.gradient)
        for kept, reduced in make.lengths(f"kept=3 reduced=3{limit}"):
            yield self.sample(make, kept, reduced, axis=-1)
            yield self.sample(make, reduced, kept, axis=0)
        for shape in make.lengths(f"; a b={limit} c={limit}" + "; a b c d e f" * (not limit)):
            yield self.sample(make, *shape, axis=list(range(1, len(shape))))

    def random_sample(self, make):
        shape = make.shape()
        chosen = make.rng.permutation(len(shape))[: make.rng.integers(1, len(shape), endpoint=True)]
        axis = [int(one) - len(shape) * make.choice([0, 1]) for one in chosen]
        return self.sample(make, *shape, axis=axis, keepdim=make.choice([False, True]))

    def invalid_samples(self, make):
        yield Sample(make(2, 3), axis=2)
        yield Sample(make(2, 3), axis=-3)


def legacy_reduction(op_type, reduce_all):
    """`reduce_all` overrides the axes, and makes Paddle choose the `_raw` kernel."""
    operator = legacy_op(op_type, inputs=["X"], outputs=["Out"])

    def api(x, axis=None, keepdim=False):
        dim = [0] if axis is None else np.ravel(axis).tolist()
        return operator(x, dim=dim, keep_dim=keepdim, reduce_all=reduce_all)

    api.__name__ = op_type
    return api


class RawReduction(Reduction):
    """Put this before an operator's samples to reduce everything, whatever the axis."""

    modes = ["legacy"]
    random_sample = invalid_samples = None

    def reference(self, x, axis=None, keepdim=False):
        return super().reference(x, keepdim=keepdim)

    def samples(self, make):
        yield self.sample(make, 3, 17, axis=0)
        yield self.sample(make, 3, 17, axis=-1, keepdim=True)
        yield self.sample(make, 3, 17, axis=[])
        yield self.sample(make, 16, 32)
        yield self.sample(make, 2, 3, 1, 2, 5, keepdim=True)
        yield self.sample(make, 1031)
        yield self.sample(make, 1)
        yield self.sample(make)
        if self.has_identity:
            yield self.sample(make, 0, 3).named("empty").wrt()
        yield from self.special_samples(make)

    def real_size_samples(self, make):
        for shape in make.lengths("rows columns; a b c d e"):
            yield self.sample(make, *shape)
