"""Samples shared by operators that work element by element."""

import numpy as np

from npu_tests.families.kinds import is_complex, signs
from op_test_base import OpTest, Sample

import paddle

USUAL = (3, 17)
ALIGNED = (2, 1, 2, 2, 2, 16)
LARGE = (5, 257)
# Powers of two between which short cuts give way: exp overflows, a range reduction or a rounding trick runs
# out of digits, a square overflows.
FAR = ((3, 5), (5, 8), (8, 15), (15, 20), (20, 32), (32, 100), (100, 127))


def special_values(make):
    """By label. They are kept apart, since one huge result would widen the tolerance of the others."""
    limits = make.limits
    return {
        "nan": [np.nan, 0.75, np.nan],
        "overflowed": [np.inf, 0.75],
        "infinite": [np.inf, 0.75, -np.inf],
        "zeros": [0.0, -0.0, float(limits.smallest_subnormal), -float(limits.smallest_subnormal)],
        "largest": [float(limits.max), float(limits.min)],
    }


# How an operand may be smaller than the result.
_EXPANDED = {
    "leading axes absent": lambda shape: shape[-1:],
    "last axis": lambda shape: (*shape[:-1], 1)[: len(shape)],
    "first axis": lambda shape: (1, *shape[1:])[: len(shape)],
    "inner axes": lambda shape: tuple(
        1 if 0 < at < len(shape) - 1 else size for at, size in enumerate(shape)
    ),
    "all but the second": lambda shape: (*shape[1:2], *[1] * len(shape[2:])),
    "every other axis": lambda shape: tuple(1 if at % 2 else size for at, size in enumerate(shape)),
    "one element": lambda shape: (1,)[: len(shape)],
    "0-D": lambda shape: (),
}


def expanded_from(make, shape, name="expanded along"):
    """A shape that is broadcast to this one."""
    return make.choice(_EXPANDED, name)(shape)


def broadcast_shapes(make, shape):
    """Of two operands whose result has this shape."""
    which = make.choice(["neither", "y", "x", "both"], "expanded")
    if which == "neither":
        return shape, shape
    small = expanded_from(make, shape)
    padded = (1,) * (len(shape) - len(small)) + small
    rest = tuple(size if other == 1 else 1 for size, other in zip(shape, padded))
    return {"y": (shape, small), "x": (small, shape), "both": (rest, small)}[which]


def sum_to(gradient, shape):
    """The gradient of an operand that was broadcast from this shape."""
    gradient = np.sum(gradient, tuple(range(np.ndim(gradient) - len(shape))))
    return np.sum(gradient, tuple(axis for axis, size in enumerate(shape) if size == 1), keepdims=True)


def truncated(x, y):
    """The quotient, rounded towards zero as in C."""
    return x & y if x.dtype == bool else (x - np.fmod(x, y)) // y


def without_gaps(value):
    """Paddle cannot hand a strided view to a kernel that updates training state, and never has to."""
    if isinstance(value, list):
        return [without_gaps(item) for item in value]
    return value.contiguous() if isinstance(value, paddle.Tensor) and value.is_dense() else value


class Unary(OpTest):
    """A subclass gives `reference` and, if there is a gradient, `derivative(self, x, **attributes)`."""

    domain = (-2, 2)
    integer_domain = (-9, 9)
    complex_domain = (-1, 1)  # of both parts
    kinks = ()  # or jumps, under any of the variants; they get a sample of their own
    stated_kinks = ()  # those at which frameworks agree on the gradient, which `derivative` gives
    variants = ({},)  # attributes; the first is the typical one
    magnitudes = ()  # further domains, a sample each
    saturated = ()  # likewise, where a gradient computed from the rounded output cancels
    far = FAR
    has_far_gradient = True  # not where results overflow or are NaN, since a gradient kernel may read them
    is_periodic = False  # far out, an argument is taken as exact, or else any result would do
    undefined = ()  # labels of special values whose result Paddle leaves open
    nan_gradient = True  # the gradient at NaN is NaN; piecewise derivatives may take either branch

    def reference_grad(self, upstream, x, **attributes):
        return [upstream * np.conj(self.derivative(x, **attributes))]

    def values(self, make, *shape, domain=None):
        usual = self.complex_domain if is_complex(make) else self.domain
        low, high = domain or (self.integer_domain if make.is_integer else usual)
        return make(*shape, low=low, high=high, avoid=self.kinks)

    def samples(self, make):
        usual = self.variants[0]
        if is_complex(make):
            yield from self.complex_samples(make)
        elif make.is_float:
            yield from self.float_samples(make)
        elif self.exact and not make.gradient:
            # Without the lowest number, which has no opposite.
            yield Sample(np.delete(make.extremes(), 1), **usual).named("extremes")

    def complex_samples(self, make):
        """Libraries differ on infinite parts, so those are left out."""
        low, high = self.domain
        on_axis = make(33, low=low, high=high, avoid=self.kinks, dtype="float32")
        yield Sample(make.array(on_axis), **self.variants[0]).named("real axis")
        if "nan" not in self.undefined:
            yield Sample(make.array([complex(np.nan, np.nan), 0.75]), **self.variants[0]).named("complex nan")

    def float_samples(self, make):
        usual = self.variants[0]
        if self.kinks and not make.gradient:
            for attributes in self.variants:
                yield Sample(make.array(self.kinks), **attributes).named("kinks")
        for domain in (*self.magnitudes, *(() if make.gradient else self.saturated)):
            yield Sample(self.values(make, 33, domain=domain), **usual).named(f"{domain[0]} to {domain[1]}")
        yield from self.far_samples(make)
        if make.gradient:
            if self.stated_kinks:
                yield Sample(make.array(self.stated_kinks), **usual).on_kink().named("kinks")
            if self.nan_gradient:
                yield Sample(make.array([np.nan, 0.75]), **usual).on_kink().named("nan")
            return
        for label, values in special_values(make).items():
            if label not in self.undefined:
                # Long enough for the vector loop as well as its tail.
                yield Sample(np.resize(make.array(values), 19), **usual).named(label)

    def far_ranges(self, make):
        most = (15 if self.has_far_gradient else 0) if make.gradient else make.limits.maxexp - 1
        return [(low, high) for low, high in self.far if high <= min(most, make.limits.maxexp - 1)]

    def far_samples(self, make):
        for low, high in self.far_ranges(make):
            sizes = 2 ** (np.arange(low, high, 0.25) + make.rng.uniform(0, 0.25))
            far = np.concatenate([sizes, -sizes])
            x = np.concatenate([make.array(far), self.values(make, 17)])
            for attributes in self.variants[:2]:
                sample = Sample(x, **attributes).named("far out").on_kink().once()
                yield sample.at_face_value() if self.is_periodic else sample

    def takes_special_values(self, **attributes):
        return True

    def attributes(self, make):
        return make.choice(self.variants, "attributes")

    def random_sample(self, make):
        shape, attributes = make.dims(), self.attributes(make)
        domains = (*self.magnitudes, *(() if make.gradient else self.saturated)) if make.is_float else ()
        ranges = {"ordinary": None, **{f"{low} to {high}": (low, high) for low, high in domains}}
        is_defined = make.is_float and not make.gradient and self.takes_special_values(**attributes)
        special = special_values(make) if is_defined else {}
        others = [label for label in special if label not in (*self.undefined, "largest")]
        far = self.far_ranges(make) if make.is_float else []
        kind = make.kind("x", [*ranges, *others, *["far out"] * bool(far)])
        x = self.values(make, *shape, domain=ranges.get(kind))
        if ranges.get(kind) and 0 < x.size < 33:  # too few to be sure of a result that sets the scale
            x.flat[0] = self.values(make, 1)[0]
        if kind in others and x.size > 1:  # the first element sets the scale
            x.flat[make.rng.integers(1, x.size, size=3)] = np.resize(make.array(special[kind]), 3)
        if kind != "far out":
            return Sample(x, **attributes)
        # A usual value among the far ones sets the scale, where the function or its slope dies away.
        octaves = make.integer("x scale", 20, 4 * far[0][0], 4 * far[-1][1] - 4, minor=True) / 4
        sizes = signs(make, *shape) * 2 ** (octaves + make.rng.random(shape))
        x = make.array(np.where(np.arange(x.size).reshape(shape) % 2, sizes, x))
        sample = Sample(x, **attributes).on_kink()
        return sample.at_face_value() if self.is_periodic else sample


class Binary(OpTest):
    """A subclass gives `reference` and, if there is a gradient, `partials(self, x, y)`."""

    shares_operands = True
    kinds = ((), ())  # the classes of values that each operand may have, beside those of `operands`

    def reference_grad(self, upstream, x, y):
        slopes = map(np.conj, self.partials(x, y))
        return [sum_to(upstream * slope, array.shape) for slope, array in zip(slopes, (x, y))]

    def operands(self, make, x_shape, y_shape):
        return make(*x_shape), make(*y_shape)

    def edge_samples(self, make):
        """Every pair of the dtype's hardest values."""
        values = make.extremes()
        yield Sample(*(grid.copy() for grid in np.meshgrid(values, values))).named("extremes")

    def samples(self, make):
        yield Sample(*self.operands(make, (), USUAL)).named("a 0-D x with a larger y").tagged("broadcast")
        if make.gradient and make.dtype not in ("int8", "uint8"):  # which cannot hold the sum
            yield Sample(*self.operands(make, (1031, 4), (4,))).named("long sum")
        yield from self.edge_samples(make)

    def random_sample(self, make):
        return self.with_shapes(make, *broadcast_shapes(make, make.dims()))

    def with_shapes(self, make, x_shape, y_shape, **attributes):
        operands = map(make.varied, "xy", self.operands(make, x_shape, y_shape), self.kinds)
        sample = Sample(*operands, **attributes).tagged("broadcast", x_shape != y_shape)
        return sample.tagged("a 0-D x with a larger y", y_shape and not x_shape)

    def invalid_samples(self, make):
        yield Sample(*self.operands(make, (2, 3), (2, 4))).raises(ValueError)


class AtAxis:
    """The `_raw` kernels: the operand of lower rank starts at `axis` of the other, not at its end."""

    modes = ["legacy"]
    invalid_samples = None

    @staticmethod
    def aligned(x, y, axis):
        rank = max(x.ndim, y.ndim)
        return [a.reshape(a.shape + (1,) * (rank - a.ndim - axis)) for a in (x, y)]

    def reference(self, x, y, axis):
        function = super().reference
        return function(*self.aligned(x, y, axis))

    def reference_grad(self, upstream, x, y, axis):
        gradients = super().reference_grad(upstream, *self.aligned(x, y, axis))
        return [gradient.reshape(array.shape) for gradient, array in zip(gradients, (x, y))]

    def samples(self, make):
        for sample in self.edge_samples(make):
            sample.kwargs["axis"] = 0
            yield sample

    def placement(self, make):
        """The shapes of the larger and of the smaller operand, and where the smaller starts."""
        shape = make.dims(ranks=(3, 2, 1, 4, 5, 0))
        axis = make.integer("axis", 1, 0, len(shape) - 1)
        return shape, shape[axis : axis + make.integer("smaller rank", 1, 1, len(shape) - axis)], axis

    def random_sample(self, make):
        *shapes, axis = self.placement(make)
        shapes = shapes[::-1] if make.flag("x is the smaller") else shapes
        return self.with_shapes(make, *shapes, axis=axis)
