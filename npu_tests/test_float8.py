"""8-bit floats: conversions, quantisation in blocks of 128, and products."""

import numpy as np

from npu_tests.test_fused import gelu
from op_test_base import OpTest, Sample, Unspecified, device_test, dtypes
from op_test_base.dtypes import E4M3, FLOAT8, HALVES

import paddle
from paddle import _C_ops

BLOCK, TOP = 128, 448  # the largest value of e4m3


def scaled_blocks(x, height, least=0, by_powers_of_two=False):
    """x with each block of `height` by 128 stretched to fit e4m3, and the scales that undo it."""
    blocks = x.reshape(len(x) // height, height, x.shape[1] // BLOCK, BLOCK)
    largest = np.fmax.reduce(abs(blocks), (1, 3), keepdims=True, initial=least)  # NaN takes no part
    scales = np.where(largest > 0, largest / TOP, 1)
    scales = 2 ** np.ceil(np.log2(scales)) if by_powers_of_two else scales
    return (blocks / scales).reshape(x.shape), scales[:, 0, :, 0]


def rounded(values):
    return dtypes.narrow(values, E4M3).astype("float32")


def as_float32(codes):
    return _C_ops.cast(codes, paddle.float32)


def draw_matrix(make, rows, columns):
    """Neighbouring blocks differ in size, and one may be all zeros."""
    row_sizes, column_sizes = (2.0 ** (np.arange(length) // BLOCK % 3) for length in (rows, columns))
    sizes = row_sizes[:, None] * make.rng.uniform(0.1, 1, (rows, 1)) / column_sizes**2
    x = make.array(make.rng.normal(size=(rows, columns)) * sizes)
    if make.choice([False, True], "a block of zeros", minor=True) and max(rows, columns) > BLOCK:
        x[-BLOCK:, -BLOCK:] = 0
    return make.varied("x", x, ["nan"])


class Quantising(OpTest):
    """The codes must be exact. A kernel may round its scales in its own way."""

    dtypes = ["bfloat16"]
    exact = True

    def scaled(self, *arguments):
        """For each result, its values before they are rounded, and its scales."""
        raise NotImplementedError

    def reference(self, *arguments):
        return [
            (rounded(values), scales if scales.dtype == "int32" else Unspecified(scales.shape, "float32"))
            for values, scales in self.scaled(*arguments)
        ]

    def verify(self, outputs, *arguments):
        for got, (_, scales) in zip(outputs[1::2], self.scaled(*arguments)):
            np.testing.assert_allclose(got, scales, rtol=2**-20, err_msg="the scales are wrong")


def without_ties(x, views, least=0):
    """Zeros replace the values whose code depends on how the scale was rounded.

    `views` are pairs of a function, which gives a view of x that is quantised, and the height of its blocks.
    """
    is_settled = False
    while not is_settled:
        is_settled = True
        for view, height in views:
            values, _ = scaled_blocks(dtypes.widen(view(x)), height, least)
            # Halfway between two codes lie numbers of five binary digits, and below 2^-6 those of fewer.
            steps = np.ldexp(values, 4 - np.maximum(np.frexp(values)[1], -5))
            is_tie = abs(steps % 1 - 0.5) < 2**-14
            view(x)[is_tie] = 0
            is_settled &= not is_tie.any()
    return x


class TestFp8QuantBlockwise(Quantising):
    kernels = ["fp8_quant_blockwise"]
    modes = ["dygraph", "static"]  # Paddle cannot build it with a -1 in one shape alone
    dtypes = HALVES

    def api(self, x, least, height, forms, transposes_scales, by_powers_of_two, packs):
        flags = height == 1, "transposed" in forms, transposes_scales, "plain" not in forms
        results = _C_ops.fp8_quant_blockwise(x, least, *flags, False, by_powers_of_two, packs)
        pairs = {"plain": results[:2], "transposed": results[2:]}
        return [(as_float32(pairs[form][0]), pairs[form][1]) for form in forms]

    def scaled(self, x, least, height, forms, transposes_scales, by_powers_of_two, packs):
        for form in forms:
            values, scales = scaled_blocks(
                x if form == "plain" else x.T, height, least, by_powers_of_two or packs
            )
            if packs:  # each row gets the biased exponents of its scales, four to a word
                scales = np.repeat(np.log2(scales) + 127, height, 0).astype("uint8", order="C").view("<i4")
            yield values, scales.T if transposes_scales else scales

    def random_sample(self, make):
        height = make.choice([1, BLOCK], "block height")
        forms = make.choice([("plain",), ("plain", "transposed"), ("transposed",)], "results")
        rows, columns = make.choice([(1, 2), (2, 1), (1, 1)], "blocks", minor=True)
        is_short = height == 1 and forms == ("plain",)
        x = draw_matrix(make, rows * (12 if is_short else BLOCK), columns * BLOCK)
        least, by_powers_of_two = make.choice([0.0, 0.75], "epsilon"), make.flag("powers of two")
        if not by_powers_of_two:
            without_ties(x, [(np.asarray, height), (np.transpose, height)][: 2 - is_short], least)
        transposes_scales = make.choice([True, False], "transposed scales")
        return Sample(x, least, height, forms, transposes_scales, by_powers_of_two, False)

    def samples(self, make):
        for rows, columns, height, is_transposed in (
            (4, 1024, 1, True),
            (4, 1024, 1, False),
            (128, 512, 128, True),
        ):
            x = make.array(make.rng.normal(size=(rows, columns)) * 3.0 ** (np.arange(columns) // BLOCK))
            yield Sample(x, 0.0, height, ("plain",), is_transposed, True, True).named("ue8m0").once()


class TestFusedStackTransposeQuant(Quantising):
    kernels = ["fused_stack_transpose_quant"]
    modes = ["dygraph", "static"]  # Paddle cannot build it with a -1 in one shape alone

    def api(self, matrices):
        codes, scales = _C_ops.fused_stack_transpose_quant(matrices)
        return as_float32(codes), scales

    def scaled(self, matrices):
        return [scaled_blocks(np.concatenate([matrix.T for matrix in matrices]), BLOCK)]

    def random_sample(self, make):
        options = [(2, 1, 1), (1, 2, 1), (1, 1, 3), (2, 2, 2), (5, 1, 1)]
        count, *blocks = make.choice(options, "matrices and their blocks")
        matrices = [draw_matrix(make, *(each * BLOCK for each in blocks)) for _ in range(count)]
        return Sample([without_ties(matrix, [(np.asarray, BLOCK)]) for matrix in matrices])


class TestFusedTransposeSplitQuant(Quantising):
    """A block is 128 tokens of one feature, and each expert has whole blocks."""

    kernels = ["fused_transpose_split_quant"]
    modes = ["dygraph"]  # a program gives the counts another type than Paddle's kernel takes

    def api(self, x, counts, by_powers_of_two):
        return self.pairs(*_C_ops.fused_transpose_split_quant(x, None, counts, by_powers_of_two))

    def pairs(self, codes, scales):
        return [(as_float32(one), other) for one, other in zip(codes, scales, strict=True) if one.shape[1]]

    def scaled(self, x, counts, by_powers_of_two):
        for run in filter(len, np.split(x, np.cumsum(counts)[:-1])):
            values, scales = scaled_blocks(run.T, 1, 0, by_powers_of_two)
            yield values, scales.T

    def random_sample(self, make):
        make.allow(1 / 128)
        blocks = make.choice([[1, 2], [0, 2, 0, 1], [3], [1] * 6], "blocks of each expert", minor=True)
        x = draw_matrix(make, sum(blocks) * BLOCK, make.length("width", 6, least=1, most=259, minor=True))
        by_powers_of_two = make.flag("powers of two")
        x = x if by_powers_of_two else without_ties(x, [(np.transpose, 1)])
        return Sample(x, [count * BLOCK for count in blocks], by_powers_of_two)


class TestFusedTransposeWlchSplitQuant(TestFusedTransposeSplitQuant):
    """Of [ranks, local experts, capacity, width], whose tokens are taken expert by expert."""

    kernels = ["fused_transpose_wlch_split_quant"]

    def api(self, *arguments):
        return self.pairs(*_C_ops.fused_transpose_wlch_split_quant(*arguments))

    def scaled(self, x, *others):
        return super().scaled(x.swapaxes(0, 1).reshape(-1, x.shape[-1]), *others)

    def random_sample(self, make):
        x, *others = super().random_sample(make).args
        ranks, experts = make.choice([(2, 3), (1, 3), (4, 1), (32, 2)], "ranks and experts", minor=True)
        return Sample(x.reshape(experts, ranks, -1, x.shape[1]).swapaxes(0, 1).copy(), *others)


def finite_values(dtype):
    values = np.arange(256, dtype="uint8").view(dtype).astype("float64")
    return np.unique(values[np.isfinite(values)])


class TestFloat8(OpTest):
    """The kernels that a float8 tensor selects. Their operands are rounded from float32 on the device."""

    def results(self, api, *arguments, mode="dygraph"):
        return self.observe(api, Sample(*arguments), mode).outputs

    @device_test(["cast"], FLOAT8)
    def test_rounding(self, make):
        values = finite_values(make.dtype)
        ties = (values[1:] + values[:-1]) / 2
        nan = [np.nan] * (make.dtype != E4M3)  # Paddle's CPU turns it into 448, and its GPU does not
        for source in ("float32", *HALVES):
            x = make.array([*values, *ties, *ties * (1 - 2**-7), *ties * (1 + 2**-7), *nan], source)
            (got,) = self.results(
                lambda x: _C_ops.cast(_C_ops.cast(x, getattr(paddle, make.dtype)), x.dtype), x
            )
            self.assert_close(
                got, x.astype("float32").astype(make.dtype).astype("float32").astype(source), exact=True
            )

    @device_test(["fp8_fp8_half_gemm_fused"], [E4M3])
    def test_product(self, make):
        activations = {"identity": np.asarray, "relu": lambda x: np.maximum(x, 0), "gelu": gelu}
        for rows, inner, columns, scale, dtype, activation in (
            (3, 16, 32, 1.0, "float16", "identity"),
            (3, 16, 32, 0.125, "float16", "relu"),
            (17, 48, 16, 0.375, "bfloat16", "relu"),
            (1, 1040, 48, 0.125, "float16", "gelu"),
            (259, 32, 272, 0.375, "bfloat16", "identity"),
        ):

            def api(x, y, bias, scale=scale, dtype=dtype, activation=activation):
                x, y = (_C_ops.cast(each, paddle.float8_e4m3fn) for each in (x, y))
                return _C_ops.fp8_fp8_half_gemm_fused(x, y, bias, False, True, scale, dtype, activation)

            x, y = (rounded(make(count, inner, dtype="float32")) for count in (rows, columns))
            bias = None if rows == 3 else make(columns, dtype=dtype)
            product = scale * dtypes.widen(x) @ y.T + (0 if bias is None else dtypes.widen(bias))
            for mode in ("dygraph", "static"):
                (got,) = self.results(api, x, y, bias, mode=mode)
                self.assert_close(got, activations[activation](product), dtype=dtype)

    @device_test(["fused_transpose_split_quant"], ["float32"])
    def test_quantised_again(self, make):
        """Here the scales of the codes select the kernel."""
        test, counts = TestFusedTransposeSplitQuant(), [BLOCK, 0, 2 * BLOCK]

        def api(x, scales):
            codes = _C_ops.cast(x, paddle.float8_e4m3fn)
            return test.pairs(*_C_ops.fused_transpose_split_quant(codes, scales, counts, True))

        x = rounded(make(sum(counts), 2 * BLOCK, low=-TOP, high=TOP, dtype="float32"))
        scales = make.array(2.0 ** make.rng.integers(-9, -3, (len(x), 2)), "float32")
        expected = test.scaled(dtypes.widen(x) * np.repeat(scales, BLOCK, 1), counts, True)
        results = self.results(api, x, scales)
        for codes, new_scales, (values, right) in zip(results[::2], results[1::2], expected, strict=True):
            self.assert_close(codes, rounded(values), "the codes", exact=True)
            np.testing.assert_allclose(new_scales, right, rtol=2**-20, err_msg="the scales are wrong")

    @device_test(["moe_permute"], [E4M3])
    def test_permuted_with_scales(self, make):
        ids = np.array([[2, 0], [-1, 2], [0, -1], [2, -1]], "int32")  # the second expert is idle
        sources = np.array([0, 2, -1, -1, 0, 1, 3, -1])

        def api(x, scales, ids, shares):
            codes = _C_ops.cast(x, paddle.float8_e4m3fn)
            results = _C_ops.moe_permute(codes, scales, ids, shares, 3, [2, 0, 3], 4, True, False, False, -1)
            return as_float32(results[0]), results[3]

        x, scales, shares = (make(4, width, dtype="float32") for width in (2 * BLOCK, 2, 2))
        for got, given in zip(self.results(api, x, scales, ids, shares), (rounded(x), scales), strict=True):
            self.assert_close(got, np.where(sources[:, None] < 0, 0, given[sources]), exact=True)
