"""Samples for operators that reduce over axes."""

import numpy as np

from op_test_base import OpTest, Sample, current_device, legacy_op


def axes(x, axis):
    """The axes that Paddle reduces: all of them for None or an empty list, and none of a 0-D input."""
    if axis is None or not np.size(axis) or not x.ndim:
        return tuple(range(x.ndim))
    return tuple(int(one) % x.ndim for one in np.ravel(axis))


def as_list(axis):
    return np.ravel(() if axis is None else axis).tolist()


def spread(reduced, x, axis):
    """A result or its upstream gradient, repeated along the reduced axes."""
    kept = [1 if position in axes(x, axis) else size for position, size in enumerate(x.shape)]
    return np.broadcast_to(np.reshape(reduced, kept), x.shape)


def shape_and_axes(make, least_along=0, most_along=None):
    """A shape and the axes to reduce: one, several, or all of them in either spelling."""
    shape, axis = make.dims_and_axis((3, 1, 2, 4, 5, 6, 0), least_along=least_along, most_along=most_along)
    others = [each for each in range(len(shape)) if each != axis % len(shape)]
    lists = {"one": axis, "all": None, "an empty list": [], "a list of one": [axis]}
    if others:
        lists |= {"with the first": [others[0], axis], "all but the first": [axis, *others[1:]]}
        lists |= {"all, by name": [*others, axis]}
    axis = make.choice(lists, "axes")
    reduced = axes(np.broadcast_to(0, shape), axis)
    return tuple(max(size, least_along) if at in reduced else size for at, size in enumerate(shape)), axis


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
    kinds = ()  # the classes of values that it takes, beside those of `values`

    def reference(self, x, axis=None, keepdim=False):
        return np.asarray(self.function(x, axis=axes(x, axis), keepdims=keepdim)).astype(x.dtype)

    def values(self, make, *shape):
        return make(*shape)

    def special_samples(self, make):
        return ()

    def sample(self, make, *shape, **attributes):
        return Sample(make.varied("x", self.values(make, *shape), self.kinds), **attributes)

    def samples(self, make):
        return self.special_samples(make)

    def random_sample(self, make):
        is_slow = self.has_slow_gradient and make.gradient and limit_on_the_cpu()
        least = 0 if self.has_identity and not make.gradient else 1
        shape, axis = shape_and_axes(make, least, 2049 if is_slow else None)
        return self.sample(make, *shape, axis=axis, keepdim=make.flag("keepdim"))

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
    invalid_samples = None

    def reference(self, x, axis=None, keepdim=False):
        return super().reference(x, keepdim=keepdim)

    def random_sample(self, make):
        shape = make.dims(least=0 if self.has_identity and not make.gradient else 1)
        axis = make.choice({"first": 0, "-1": -1, "last": max(0, len(shape) - 1), "none": []}, "axis")
        return self.sample(make, *shape, axis=axis, keepdim=make.flag("keepdim"))
