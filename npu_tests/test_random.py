"""Random kernels have no single right answer: they are judged by their distribution and by their seeds."""

import numpy as np
import scipy.special
import scipy.stats

from npu_tests.families.kinds import INDEX_TYPES
from npu_tests.families.legacy import dtype_code
from op_test_base import OpTest, Sample, Unspecified, device_test, distributions, legacy_op
from op_test_base.dtypes import COMPLEX, FLOATS, HALVES, finfo

import paddle
import paddle.nn.functional as F
from paddle import _C_ops

MANY = 39_375  # no multiple of 16, and quick to Fourier-transform
SHAPES = [[3, 17], [16, 32], [2, 3, 1, 2, 5], [], [0, 3]]


def rounding(dtype, *magnitudes):
    """A value is scaled, shifted and rounded in its dtype: a few roundings at the size of the operands."""
    return 3 * float(finfo(np.dtype(dtype)).eps) * max(map(abs, magnitudes))


def parts(values):
    """The real and imaginary parts of a complex draw are draws of their own."""
    return np.stack([values.real, values.imag], -1) if np.iscomplexobj(values) else values


def seed_test(kernels, dtypes=("float32",)):
    """The class's first sample, which must be large, under `paddle.seed` and under its own `seed`."""

    def test(self, make):
        sample = next(self.samples(make))
        one, other = (int(seed) + 1 for seed in make.rng.choice(2**31 - 1, 2, replace=False))

        def draw(mode, **attributes):
            call = Sample(*sample.args, **sample.kwargs, **attributes)
            return parts(self.observe(self.api, call, mode).outputs[0])

        for mode in [mode for mode in self.modes if mode != "dynamic"]:
            draws = []
            for seed in (one, one, other):
                paddle.seed(seed)
                draws.append((draw(mode), draw(mode)))
            (first, second), (first_again, second_again), (unrelated, _) = draws
            self.assert_close(first_again, first, "a draw after the same seed", **same(first))
            self.assert_close(second_again, second, "the second draw after the same seed", **same(first))
            assert_unrelated(first, second, f"{mode}, two calls in a row")
            assert_unrelated(first, unrelated, f"{mode}, two seeds")
            if self.takes_seed:
                first, again, unrelated = (draw(mode, seed=seed) for seed in (one, one, other))
                self.assert_close(again, first, "a draw with the same seed attribute", **same(first))
                assert_unrelated(first, unrelated, f"{mode}, two seed attributes")

    return device_test(kernels, dtypes, quick=False)(test)


def same(array):
    return {"dtype": str(array.dtype), "exact": True}


def assert_unrelated(first, second, context):
    try:
        distributions.assert_independent(first, second)
    except AssertionError as error:
        raise AssertionError(f"{context}: {error}") from None


def assert_follows(values, law, slack):
    distributions.assert_distributed(values, law.cdf, law.ppf, slack)
    distributions.assert_unordered(values)


class Random(OpTest):
    takes_seed = False

    def reference(self, shape, dtype, *args, **kwargs):
        return Unspecified(shape, dtype)


class Uniform(Random):
    takes_seed = True
    axes = "0:n; 0:ab"

    def samples(self, make):
        yield Sample([MANY], make.dtype, -1.5, 3.0)
        yield Sample([MANY], make.dtype, 0.0, 1.0)
        for shape in SHAPES:
            yield Sample(shape, make.dtype, -8.5, -8.0)
        yield Sample(SHAPES[0], make.dtype, 1000.0, 1001.0)
        if make.dtype == "float64":
            yield Sample([1031], make.dtype, 2.0**30, 2.0**30 + 128)  # neighbours in float32

    def verify(self, outputs, shape, dtype, low, high):
        assert_follows(parts(outputs[0]), scipy.stats.uniform(low, high - low), rounding(dtype, low, high))


class TestUniform(Uniform):
    kernels = ["uniform"]
    test_seeds = seed_test(kernels, ["float32", "float64"])

    def api(self, shape, dtype, low, high, seed=0):
        return paddle.uniform(shape, dtype, low, high, seed)


class TestUniformRaw(Uniform):
    """Sets `count` elements, `step` + 1 apart, to a given value."""

    kernels = ["uniform_raw"]
    modes = ["legacy"]
    test_seeds = seed_test(kernels)

    def api(self, shape, dtype, low, high, count=1, step=0, value=7.0, seed=0):
        operator = legacy_op("uniform_random", inputs=[], outputs=["Out"])
        diagonal = {"diag_num": count, "diag_step": step, "diag_val": value}
        return operator(shape=shape, dtype=dtype_code(dtype), min=low, max=high, seed=seed, **diagonal)

    def samples(self, make):
        yield from (sample for sample in super().samples(make) if 0 not in sample.args[0])
        yield Sample([17, 17], make.dtype, 0.0, 1.0, count=17, step=17, value=-2.5)
        yield Sample([17, 17], make.dtype, 0.0, 1.0, count=3, step=4, value=-2.5)

    def verify(self, outputs, shape, dtype, low, high, count=1, step=0, value=7.0):
        diagonal = np.arange(count) * (step + 1)
        np.testing.assert_allclose(outputs[0].ravel()[diagonal], value, rtol=rounding(dtype, 1))
        super().verify([np.delete(outputs[0], diagonal)], shape, dtype, low, high)


class TestUniformLikeABatch(Uniform):
    """The result's last axis is as long as the input's first."""

    kernels = ["uniform_random_batch_size_like"]
    modes = ["dygraph", "static"]
    axes = "n. 1:n"

    def api(self, x, shape, dtype, low, high):
        return _C_ops.uniform_random_batch_size_like(
            x, [*shape[:-1], 1], 0, len(shape) - 1, low, high, 0, 0, 0, 1.0, x.dtype
        )

    def reference(self, x, *args):
        return super().reference(*args)

    def verify(self, outputs, x, *args):
        super().verify(outputs, *args)

    def samples(self, make):
        return (
            Sample(make(each.args[0][-1], 1), *each.args) for each in super().samples(make) if each.args[0]
        )


class Refill:
    """Put this before a generator's test: the kernel draws new values for a tensor, whose gradient is
    zero.
    """

    def api(self, shape, dtype, *args, seed=0):
        blank = paddle.zeros if dtype in COMPLEX else paddle.empty  # which puts complex tensors on the CPU
        return self.refill(blank(shape, dtype), *args, seed)

    def check_gradient(self, make):
        for shape in [[1031], *SHAPES[:-1], *make.lengths("; a b")]:
            seen = self.observe(
                lambda x: self.refill(x.clone(), 0, 1, 0), Sample(make(*shape)), upstream=[make(*shape)]
            )
            self.assert_close(seen.gradients[0], np.zeros(shape, make.dtype), "the gradient", exact=True)


class TestUniformInPlace(Refill, Uniform):
    kernels = ["uniform_inplace"]
    test_seeds = seed_test(kernels)
    test_gradient = device_test(["uniform_inplace_grad"], [...])(Refill.check_gradient)

    def refill(self, x, low, high, seed):
        return _C_ops.uniform_inplace_(x, low, high, seed, 0, 0, 1.0)


class TestGaussian(Random):
    kernels = ["gaussian"]
    takes_seed = True
    test_seeds = seed_test(kernels, FLOATS)
    axes = "0:n; 0:ab"

    def api(self, shape, dtype, mean, std, seed=0):
        return paddle.tensor.random.gaussian(shape, mean, std, seed, dtype)

    def samples(self, make):
        yield Sample([MANY], make.dtype, 0.0, 1.0)
        yield Sample([MANY], make.dtype, -1.5, 3.0)
        for shape in SHAPES:
            yield Sample(shape, make.dtype, -8.0, 2.0**-10)
        yield Sample(SHAPES[0], make.dtype, 100.0, 0.25)
        if make.dtype == "float64":
            yield Sample([1031], make.dtype, 2.0**30, 1.0)  # float32 has no values between

    def verify(self, outputs, shape, dtype, mean, std):
        law = scipy.stats.norm(mean, std / np.sqrt(1 + (dtype in COMPLEX)))
        assert_follows(parts(outputs[0]), law, rounding(dtype, abs(mean) + 3 * std))


class TestGaussianInPlace(Refill, TestGaussian):
    kernels = ["gaussian_inplace"]
    test_seeds = seed_test(kernels)
    test_gradient = device_test(["gaussian_inplace_grad"], [...])(Refill.check_gradient)

    def refill(self, x, mean, std, seed):
        return _C_ops.gaussian_inplace_(x, mean, std, seed)


class TestTruncatedGaussian(Random):
    """The bounds are values, not multiples of the standard deviation."""

    kernels = ["truncated_gaussian_random"]
    takes_seed = True
    test_seeds = seed_test(kernels)
    axes = "0:n; 0:ab"

    def api(self, shape, dtype, mean, std, low, high, seed=0):
        place = paddle.framework._current_expected_place()
        return _C_ops.truncated_gaussian_random(
            shape, mean, std, seed, low, high, getattr(paddle, dtype), place
        )

    def samples(self, make):
        yield Sample([MANY], make.dtype, 0.0, 1.0, -2.0, 2.0)
        yield Sample([MANY], make.dtype, 1.5, 3.0, -1.0, 8.0)
        for shape in SHAPES:
            yield Sample(shape, make.dtype, -8.0, 0.125, -8.125, -7.75)

    def verify(self, outputs, shape, dtype, mean, std, low, high):
        law = scipy.stats.truncnorm((low - mean) / std, (high - mean) / std, mean, std)
        assert_follows(outputs[0], law, rounding(dtype, low, high))


def assert_within(values, low, high):
    assert ((low <= values) & (values < high)).all(), f"not every value lies in [{low}, {high})"


class TestRandint(Random):
    kernels = ["randint"]
    test_seeds = seed_test(kernels, INDEX_TYPES)
    axes = "0:n; 0:ab"

    def api(self, shape, dtype, low, high):
        return paddle.randint(low, high, shape, dtype)

    def samples(self, make):
        yield Sample([MANY], make.dtype, -3, 14)
        # 2^32 is no multiple of this width, so a remainder of 32 random bits is visibly uneven.
        yield Sample([MANY], make.dtype, 0, 3 * 2**29)
        for shape in SHAPES:
            yield Sample(shape, make.dtype, -(2**24) - 3, -(2**24) - 1)
        yield Sample(SHAPES[0], make.dtype, 7, 8)

    def verify(self, outputs, shape, dtype, low, high):
        assert_within(outputs[0], low, high)
        offsets, width = outputs[0].ravel().astype(np.int64) - low, high - low
        groups = min(width, 24)  # divides the width
        # The high digits, and the low ones, which a detour through float32 would clear.
        for digits in (offsets // (width // groups), offsets % groups):
            distributions.assert_frequencies(np.bincount(digits, minlength=groups), offsets.size, 1 / groups)
        distributions.assert_unordered(offsets)

    def invalid_samples(self, make):
        yield Sample([3], make.dtype, 5, 5).raises(ValueError)


class TestRandintWithSeed(TestRandint):
    kernels = ["randint_with_seed"]
    modes = ["legacy"]
    test_seeds = invalid_samples = None

    def api(self, shape, dtype, low, high):
        return legacy_op("randint", [], ["Out"])(
            shape=shape, dtype=dtype_code(dtype), low=low, high=high, seed=7
        )


class TestRandomInPlace(Refill, TestRandint):
    kernels = ["random"]
    test_seeds = seed_test(kernels)
    test_gradient = device_test(["random_grad"], [...])(Refill.check_gradient)
    invalid_samples = None

    def refill(self, x, low, high, seed):
        return _C_ops.random_(x, low, high)

    def samples(self, make):
        if make.is_integer:
            yield from super().samples(make)
        else:
            yield from (Sample(shape, make.dtype, -3, 14) for shape in ([MANY], *SHAPES))


class TestRandperm(Random):
    kernels = ["randperm"]
    test_seeds = seed_test(kernels, ["float32", "float64", *INDEX_TYPES])

    def api(self, size, dtype):
        return paddle.randperm(size, dtype)

    def reference(self, size, dtype):
        return Unspecified([size], dtype)

    def samples(self, make):
        for size in (256 if make.dtype in HALVES else 4099, 256, 17, 2, 1, 0):
            yield Sample(size, make.dtype)

    def real_size_samples(self, make):
        return (Sample(size, make.dtype) for (size,) in make.lengths("size") if make.dtype not in HALVES)

    def verify(self, outputs, size, dtype):
        np.testing.assert_array_equal(np.sort(outputs[0]), np.arange(size), "not a permutation")
        distributions.assert_unordered(outputs[0])

    @device_test(kernels, ["int64"])
    def test_every_order_is_as_likely(self, make):
        """Swapping each element with any other, or never with itself, looks right on a long permutation."""
        with self.on_device():
            orders = np.array([paddle.randperm(3).numpy() for _ in range(1500)])
        counts = [(orders == value).sum(axis=0) for value in range(3)]
        distributions.assert_frequencies(counts, len(orders), 1 / 3)


class TestMultinomial(Random):
    kernels = ["multinomial"]
    test_seeds = seed_test(kernels, ["float16", "float32", "float64"])

    def api(self, weights, count, replacement):
        return paddle.multinomial(weights, count, replacement)

    def reference(self, weights, count, replacement):
        return Unspecified([*weights.shape[:-1], count], "int64")

    def samples(self, make):
        yield Sample(make.array([0, 3, 0.25, 0, 8, 1, 5, 0]), MANY, True)
        yield Sample(make(3, 17, low=0.1), 4099, True)
        yield Sample(make.array(np.eye(1031)[[1030, 0, 512]]), 16, True)
        same_rows = make.array(np.tile([1, 0, 6, 2, 3], (4099, 1)))
        yield Sample(same_rows, 1, False).named("an id for each row")
        yield Sample(same_rows, 2, False)
        yield Sample(make(16, 16, low=0.1), 16, False)
        yield Sample(make.array([0, 2, 0, 1e-3, 5]), 3, False)
        yield Sample(make(0, 3), 2, True).named("empty")
        if make.dtype == "float64":
            yield Sample(make.array([1e-60, 0, 3e-60]), 1031, True)

    def real_size_samples(self, make):
        for rows, size, count in make.lengths("rows size=3 count"):
            weights = np.zeros((rows, size))
            weights[np.arange(rows), size - 1 - np.arange(rows) % size] = 1  # so that each draw is certain
            yield Sample(make.array(weights), count, True)
        yield Sample(make(2, 32_000, low=0.1), 300, False)

    def verify(self, outputs, weights, count, replacement):
        ids, chances = np.atleast_2d(outputs[0], weights / weights.sum(-1, keepdims=True))
        if not ids.size:
            return
        size = chances.shape[1]
        assert_within(ids, 0, size)
        assert np.take_along_axis(chances, ids, 1).all(), "drew a category whose weight is 0"
        counts = np.array([np.bincount(row, minlength=size) for row in ids[: 8 if replacement else None]])
        slack = rounding("float16", 1)  # of the running sum of the weights; far below what the counts resolve
        if replacement:
            distributions.assert_frequencies(counts, count, chances[:8], slack)
            distributions.assert_unordered(ids[0])
            return
        assert counts.max() == 1, "drew a category twice without replacement"
        if count <= 2 and (chances == chances[0]).all():
            first = chances[0]
            odds = first / (1 - first)
            second = first * (odds.sum() - odds)
            distributions.assert_frequencies(counts.sum(0), len(ids), first + (count - 1) * second, slack)
            distributions.assert_unordered(ids.sum(1))

    def invalid_samples(self, make):
        yield Sample(make(2, 2, 2, low=1), 1, True).raises(ValueError)
        yield Sample(make(3, low=1), 0, True).raises(ValueError)
        yield Sample(make(3, low=1), 4, False).raises(ValueError)


def assert_kept(kept, chance, slack=0.0):
    distributions.assert_frequencies(kept.sum(), kept.size, chance, slack)
    distributions.assert_unordered(kept)


class TestBernoulli(Random):
    kernels = ["bernoulli"]
    test_seeds = seed_test(kernels)
    axes = "n; ab"

    def api(self, chances):
        return paddle.bernoulli(chances)

    def reference(self, chances):
        return Unspecified(chances.shape)

    def samples(self, make):
        yield Sample(make.array(np.full(MANY, 0.375)))
        yield Sample(make.array(make.rng.choice([0, 0.0625, 0.5, 0.875, 1], (3, 4099))))
        for shape in SHAPES:
            yield Sample(make.array(make(*shape, dtype="bool")))

    def verify(self, outputs, chances):
        assert np.isin(outputs[0], (0, 1)).all(), "not every value is 0 or 1"
        for chance in np.unique(chances):
            assert_kept(outputs[0][chances == chance], chance)


class OfParameters(Random):
    """Each element is drawn under its own parameters. `law` gives the distribution for one set of them."""

    def reference(self, dtype, *parameters):
        return Unspecified(parameters[0].shape)

    def samples(self, make):
        table = np.array(self.parameters)
        yield Sample(make.dtype, *(make.array(np.full(MANY, value)) for value in table[0]))
        for shape in ([3, 4099], *SHAPES):
            chosen = table[make.indices(len(table), *shape)]
            yield Sample(make.dtype, *(make.array(values) for values in np.moveaxis(chosen, -1, 0)))

    def real_size_samples(self, make):
        for shape in make.lengths("rows=1 columns=1"):
            yield Sample(make.dtype, *(make.array(np.full(shape, value)) for value in self.parameters[0]))

    def verify(self, outputs, dtype, *parameters):
        for row in self.parameters:
            values = outputs[0][np.all([each == value for each, value in zip(parameters, row)], 0)]
            law = type(self).law(*row)
            if hasattr(law, "pmf"):
                support = np.arange(law.ppf(1 - 1e-15) + 1)
                assert np.isin(values, support).all(), "a value lies outside the support"
                distributions.assert_frequencies(
                    (values[:, None] <= support).sum(0), values.size, law.cdf(support)
                )
                distributions.assert_unordered(values)
            else:
                assert_follows(values, law, rounding(dtype, law.mean()))


class TestPoisson(OfParameters):
    kernels, law, parameters = ["poisson"], scipy.stats.poisson, [(3.5,), (0.25,), (40,)]
    test_seeds = seed_test(kernels)
    test_gradient = device_test(["poisson_grad"], [...])(Refill.check_gradient)

    def api(self, dtype, rates):
        return paddle.poisson(rates)

    def refill(self, x, *ignored):
        return paddle.poisson(x * x)


class TestBinomial(OfParameters):
    kernels, law, parameters = ["binomial"], scipy.stats.binom, [(9, 0.375), (100, 0.75), (3, 0.125)]
    modes = ["dygraph", "static"]
    test_seeds = seed_test(kernels)

    def api(self, dtype, counts, chances):
        return _C_ops.binomial(counts, chances)

    def reference(self, dtype, counts, chances):
        return Unspecified(counts.shape, "int64")


class TestStandardGamma(OfParameters):
    kernels, law, parameters = ["standard_gamma"], scipy.stats.gamma, [(2.5,), (0.75,), (20,)]
    test_seeds = seed_test(kernels)

    def api(self, dtype, shapes):
        return paddle.standard_gamma(shapes)


class TestExponential(Random):
    kernels = ["exponential"]
    test_seeds = seed_test(kernels)
    axes = "0:n; 0:ab"

    def api(self, shape, dtype, rate):
        return _C_ops.exponential_(paddle.empty(shape, dtype), rate)

    def samples(self, make):
        yield Sample([MANY], make.dtype, 0.375)
        yield from (Sample(shape, make.dtype, 64.0) for shape in ([MANY], *SHAPES))

    def verify(self, outputs, shape, dtype, rate):
        assert_follows(outputs[0], scipy.stats.expon(0, 1 / rate), rounding(dtype, 1 / rate))


class OnTheSimplex(Random):
    """Each row of the result adds up to 1. All rows have the same parameters."""

    axes = "rc c=3..3"

    def real_size_samples(self, make):
        yield from super().real_size_samples(make)
        for (classes,) in make.lengths("; classes=2"):
            yield Sample(make.array(np.tile(make(classes, low=1), (2, 1))), make.dtype, **self.variants[0])

    def reference(self, x, dtype, **attributes):
        return Unspecified(x.shape)

    def samples(self, make):
        for attributes in self.variants:
            yield Sample(make.array(np.tile([0.75, 3, 1.5], (4099, 1))), make.dtype, **attributes)
        for rows in ((16, 32), (2, 3, 1, 2, 5)):
            yield Sample(
                make.array(np.broadcast_to(make(rows[-1], low=1), rows)), make.dtype, **self.variants[0]
            )

    def verify(self, outputs, x, dtype, **attributes):
        roundings = 4 + x.shape[-1] // 256  # the kernel's own sum of a long row
        np.testing.assert_allclose(outputs[0].sum(-1), 1, rtol=roundings * rounding(dtype, 1))
        self.verify_rows(
            outputs[0].reshape(-1, x.shape[-1]), x.reshape(-1, x.shape[-1])[0], dtype, **attributes
        )


class TestDirichlet(OnTheSimplex):
    kernels, variants = ["dirichlet"], [{}]

    def api(self, concentrations, dtype):
        return _C_ops.dirichlet(concentrations)

    def verify_rows(self, rows, concentrations, dtype):
        for column, own in list(zip(rows.T, concentrations))[:3]:
            assert_follows(column, scipy.stats.beta(own, concentrations.sum() - own), rounding(dtype, 1))


class TestGumbelSoftmax(OnTheSimplex):
    kernels = ["gumbel_softmax"]
    variants = [{"temperature": 2.0}, {"temperature": 4.0}, {"hard": True}]

    def api(self, logits, dtype, **attributes):
        return F.gumbel_softmax(logits, **attributes)

    def verify_rows(self, rows, logits, dtype, temperature=1.0, hard=False):
        if hard:
            assert np.isin(rows, (0, 1)).all(), "not every value is 0 or 1"
            distributions.assert_frequencies(rows.sum(0), len(rows), scipy.special.softmax(logits))
        else:  # the difference of two Gumbel draws is logistic
            law = scipy.stats.logistic((logits[0] - logits[-1]) / temperature, 1 / temperature)
            assert_follows(np.log(rows[:, 0] / rows[:, -1]), law, rounding(dtype, 2))

    @device_test(["gumbel_softmax_grad"], [...])
    def test_gradient_follows_the_draw(self, make):
        long = [(shape, -1) for shape in make.lengths("; rows classes")]
        for shape, axis in (([3, 17], -1), ([33, 35], 0), ([2, 4, 2, 4, 4], 1), *long):
            upstream = make(*shape)
            seen = self.observe(F.gumbel_softmax, Sample(make(*shape), axis=axis), upstream=[upstream])
            out, upstream = seen.outputs[0].astype(float), upstream.astype(float)
            expected = out * (upstream - (out * upstream).sum(axis, keepdims=True))
            self.assert_close(seen.gradients[0], expected, "the gradient")


class TestRrelu(Random):
    """Negative elements get a random slope between the bounds, or in inference their mean."""

    kernels = ["rrelu"]
    axes = "n; ab"

    def api(self, x, dtype, lower, upper, training=True):
        return F.rrelu(x, lower, upper, training)

    def reference(self, x, dtype, lower, upper, training=True):
        return Unspecified(x.shape) if training else np.where(x > 0, x, x * (lower + upper) / 2)

    def samples(self, make):
        yield Sample(make(MANY, avoid=[0]), make.dtype, 0.125, 0.75)
        for shape in SHAPES:
            yield Sample(make(*shape, avoid=[0]), make.dtype, 0.25, 0.375)
        yield Sample(make(3, 17), make.dtype, 0.125, 0.75, training=False)

    def verify(self, outputs, x, dtype, lower, upper, training=True):
        np.testing.assert_array_equal(outputs[0][x > 0], x[x > 0])
        if training:
            assert_follows(
                (outputs[0] / x)[x < 0], scipy.stats.uniform(lower, upper - lower), rounding(dtype, 1)
            )

    @device_test(["rrelu_grad"], [...])
    def test_gradient_has_the_same_slopes(self, make):
        for shape in [[1031], *SHAPES[:-1], *make.lengths("; a b")]:
            x, upstream = make(*shape, avoid=[0]), make(*shape)
            seen = self.observe(self.api, Sample(x, make.dtype, 0.125, 0.75), upstream=[upstream])
            self.assert_close(
                seen.gradients[0],
                seen.outputs[0].astype(float) / x.astype(float) * upstream.astype(float),
                "the gradient",
            )


class TestShuffleBatch(Random):
    """Row i goes to the place that index i names."""

    kernels = ["shuffle_batch"]
    modes = ["dygraph"]
    axes = "rw - r=..4097"  # Paddle's time grows with the square of the rows

    def api(self, x, seed):
        return _C_ops.shuffle_batch(x, seed, 0)[:2]

    def reference(self, x, seed):
        return Unspecified(x.shape), Unspecified([x.size // x.shape[-1]], "int64")

    def samples(self, make):
        for shape in ((17, 3), (1031, 2), (2, 4, 2, 4, 4)):
            yield Sample(make(*shape), make.indices(1000, 1))

    def verify(self, outputs, x, seed):
        rows, places = outputs[0].reshape(-1, x.shape[-1]), outputs[1]
        np.testing.assert_array_equal(np.sort(places), np.arange(len(rows)), "not a permutation")
        np.testing.assert_array_equal(rows[places], x.reshape(rows.shape), "rows and indices differ")
        distributions.assert_unordered(places)

    @device_test(["shuffle_batch_grad"], [...])
    def test_gradient_goes_back(self, make):
        for sample in (*self.samples(make), *self.real_size_samples(make)):
            upstream = make(*sample.args[0].shape)
            seen = self.observe(self.api, sample, upstream=[upstream, None])
            expected = upstream.reshape(-1, upstream.shape[-1])[seen.outputs[1]].reshape(upstream.shape)
            self.assert_close(seen.gradients[0], expected, "the gradient", exact=True)


class TestClassCenterSample(Random):
    """Keeps every class that occurs, fills up with others, and renumbers the labels."""

    api = F.class_center_sample
    kernels = ["class_center_sample"]
    modes = ["dygraph"]
    axes = "n<c 1:c 2:c c=30"

    def reference(self, labels, classes, count):
        present, renumbered = np.unique(labels, return_inverse=True)
        return renumbered.astype(labels.dtype), Unspecified([max(count, len(present))])

    def samples(self, make):
        for size, classes, count in ((17, 50, 30), (17, 50, 3), (1031, 2053, 1031), (256, 16, 16)):
            yield Sample(make.indices(classes, size, dtype=make.dtype), classes, count)

    def verify(self, outputs, labels, classes, count):
        renumbered, kept = outputs
        assert_within(kept, 0, classes)
        assert len(np.unique(kept)) == len(kept), "a class is kept twice"
        np.testing.assert_array_equal(kept[renumbered], labels, "the labels do not name their classes")


UPSCALE, DOWNSCALE = "upscale_in_train", "downscale_in_infer"


def dropout(x, p, mode, is_test=False, seed=0):
    """`F.dropout` returns its input without a kernel where p is 0."""
    mode = "downgrade_in_infer" if mode == DOWNSCALE else mode
    out = _C_ops.dropout(x, None, p, is_test, mode, seed, bool(seed))
    return out[0] if isinstance(out, (list, tuple)) else out


class TestDropout(Random):
    """The mask is read off the output, since plugins store the mask tensor in layouts of their own."""

    kernels = ["dropout"]
    takes_seed = True
    test_seeds = seed_test(kernels, ["float16", "float32", "float64"])
    axes = "n; ab"

    def api(self, x, dtype, p, mode, seed=0):
        return dropout(x, p, mode, seed=seed) if seed else F.dropout(x, p, mode=mode)

    def reference(self, x, dtype, p, mode):
        return Unspecified(x.shape)

    def samples(self, make):
        yield Sample(make.array(np.ones(MANY)), make.dtype, 0.375, UPSCALE)
        yield Sample(make(MANY, avoid=[0]), make.dtype, 0.875, DOWNSCALE)
        for shape in SHAPES:
            yield Sample(make(*shape, avoid=[0]), make.dtype, 0.125, UPSCALE)

    def verify(self, outputs, x, dtype, p, mode):
        kept = outputs[0] != 0
        np.testing.assert_allclose(outputs[0], x * kept * self.scale(p, mode), rtol=2 * rounding(dtype, 1))
        assert_kept(kept, 1 - p)

    def scale(self, p, mode):
        return 1 / (1 - p) if mode == UPSCALE else 1

    @device_test(["dropout", "dropout_grad"], [...])
    def test_gradient_follows_the_mask(self, make):
        for mode in ("dygraph", "static"):
            for shape in [*SHAPES[:-1], [1031]]:
                for p, scaling in [(0.375, UPSCALE), (0.25, DOWNSCALE)]:
                    x, upstream = make(*shape, avoid=[0]), make(*shape, avoid=[0])
                    seen = self.observe(self.api, Sample(x, make.dtype, p, scaling), mode, [upstream])
                    factor = np.float64(self.scale(p, scaling)) * (seen.outputs[0] != 0)
                    self.assert_close(seen.outputs[0], x.astype(float) * factor, "the output")
                    self.assert_close(seen.gradients[0], upstream.astype(float) * factor, "the gradient")

    @device_test(["dropout", "dropout_grad"])
    def test_backward_keeps_the_mask(self, make):
        with self.on_device():
            x = self.tensor(make(3, 17, avoid=[0]), requires_grad=True)
            out, upstream = F.dropout(x, 0.5), make(3, 17, avoid=[0])
            for _ in range(2):
                (gradient,) = paddle.grad(out, x, self.tensor(upstream), retain_graph=True)
                self.assert_close(gradient, 2.0 * upstream * (out.numpy() != 0), "the gradient")

    def invalid_samples(self, make):
        yield Sample(make(3), make.dtype, 1.5, UPSCALE).raises(ValueError)


class TestDropoutWithoutChance(OpTest):
    """In inference, and where all or nothing is dropped, there is one right answer."""

    api = dropout
    kernels = ["dropout", "dropout_grad"]
    axes = "*; ab"

    def reference(self, x, p, mode, is_test=False):
        return x * (1 if is_test and mode == UPSCALE else 1 - p)

    def reference_grad(self, upstream, x, p, mode, is_test=False):
        return self.reference(upstream, p, mode, is_test)

    def samples(self, make):
        for shape in [[1031], *SHAPES]:
            yield Sample(make(*shape), 0.0, UPSCALE)
        for mode in (UPSCALE, DOWNSCALE):
            yield Sample(make(3, 17), 1.0, mode)
            yield Sample(make(3, 17), 0.375, mode, is_test=True).wrt()
        yield Sample(make.extremes(), 0.0, DOWNSCALE).named("extremes").on_kink()
