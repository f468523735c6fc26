"""Rotary embedding and weight-only linear. Paddle has neither for the CPU."""

import numpy as np

from op_test_base import OpTest, Sample
from op_test_base.dtypes import FLOATS, HALVES

import paddle.incubate.nn.functional as fused
from paddle.nn import quant


def turned(x, use_neox_rotary_style):
    """Each pair (a, b) of a head becomes (-b, a). Paddle's neox style pairs neighbours, the other halves."""
    if use_neox_rotary_style:
        return np.stack([-x[..., 1::2], x[..., ::2]], -1).reshape(x.shape)
    front, back = np.split(x, 2, -1)
    return np.concatenate([-back, front], -1)


def angles(length, size, base=10000.0):
    return np.outer(np.arange(length), base ** -(np.arange(0, size, 2) / size))


class TestFusedRotaryPositionEmbedding(OpTest):
    kernels = ["fused_rotary_position_embedding", "fused_rotary_position_embedding_grad"]
    shares_operands = True
    dtypes = FLOATS
    differentiable = [0, 1, 2]

    def api(self, *operands, **arguments):
        return fused.fused_rotary_position_embedding(*operands, **arguments)[: len(operands)]

    def rotated(self, operands, sign, sin=None, cos=None, position_ids=None, time_major=False, **attributes):
        length, size = operands[0].shape[1 - time_major], operands[0].shape[-1]
        if sin is None:
            table = np.repeat(angles(length, size, attributes.get("rotary_emb_base", 10000.0)), 2, -1)
            sin, cos = np.sin(table), np.cos(table)
        positions = np.arange(length)[None] if position_ids is None else position_ids
        sin, cos = (t.reshape(-1, 1, size)[positions.T if time_major else positions] for t in (sin, cos))
        return [
            x * cos + sign * turned(x, attributes.get("use_neox_rotary_style", True)) * sin for x in operands
        ]

    def reference(self, *operands, **arguments):
        return self.rotated(operands, 1, **arguments)

    def reference_grad(self, upstream, *operands, **arguments):
        upstreams = upstream if len(operands) > 1 else [upstream]
        constants = [value for value in arguments.values() if isinstance(value, np.ndarray)]
        return self.rotated(upstreams, -1, **arguments) + [None] * len(constants)

    def tables(self, make, length, size, neox=True):
        half = angles(length, size)
        table = (np.repeat(half, 2, -1) if neox else np.tile(half, 2)).reshape(1, length, 1, size)
        return {
            "sin": make.array(np.sin(table)),
            "cos": make.array(np.cos(table)),
            "use_neox_rotary_style": neox,
        }

    def samples(self, make):
        for neox in (True, False):
            yield Sample(*make(3, 2, 5, 3, 8), **self.tables(make, 5, 8, neox))
        yield Sample(*make(3, 2, 5, 3, 8), position_ids=make.indices(9, 2, 5), **self.tables(make, 9, 8))
        yield Sample(*make(3, 5, 5, 1, 6), time_major=True, **self.tables(make, 5, 6))
        yield Sample(make(1, 17, 4, 128), make(1, 17, 2, 128), **self.tables(make, 17, 128, False)).named(
            "grouped heads"
        )
        yield Sample(make(1, 3, 1, 6), **self.tables(make, 3, 6))
        yield Sample(make.array([[[[np.nan, 1, 2, 3]]]]), **self.tables(make, 1, 4)).named("nan")
        if make.dtype != "float64":  # a kernel may work out the angles in float32
            for base in (10000.0, 16.0):
                yield Sample(*make(3, 2, 3, 2, 8), rotary_emb_base=base).named("without tables")

    def real_size_samples(self, make):
        for batch, length, heads, half in make.lengths("batch length heads half"):
            yield Sample(*make(2, batch, length, heads, 2 * half), **self.tables(make, length, 2 * half))


class TestWeightOnlyLinear(OpTest):
    """A device packs its weights as it likes, so they come from its own weight_quantize.

    Each weight is a whole multiple of a power of two, and so is kept exactly.
    """

    kernels = ["weight_only_linear", "weight_only_linear_grad"]
    dtypes = HALVES
    differentiable = [0]

    def api(self, x, weight, bias, weight_dtype, group_size):
        packed, scale = quant.weight_quantize(weight, f"weight_only_{weight_dtype}", 80, group_size)
        return quant.weight_only_linear(x, packed, bias, scale, weight_dtype, 80, group_size)

    def reference(self, x, weight, bias, weight_dtype, group_size):
        return x @ weight + (0 if bias is None else bias)

    def reference_grad(self, upstream, x, weight, bias, weight_dtype, group_size):
        return [upstream @ weight.T, None] + [None] * (bias is not None)

    def sample(self, make, rows, inputs, outputs, weight_dtype="int8", group_size=-1, biased=True):
        most, group = {"int8": 127, "int4": 7}[weight_dtype], group_size if group_size > 0 else inputs
        levels = make.rng.integers(-most, most + 1, (inputs, outputs))
        levels[::group] = most
        scales = 2.0 ** make.rng.integers(-2, 1, (inputs // group, outputs)) / (most + 1)
        weight = make.array(levels * np.repeat(scales, group, 0))
        return Sample(
            make(*rows, inputs), weight, make(outputs) if biased else None, weight_dtype, group_size
        )

    def samples(self, make):
        """Paddle has no gradient for weights in groups."""
        for weight_dtype in ("int8", "int4"):
            yield self.sample(make, [3], 128, 64, weight_dtype)
            yield self.sample(make, [3], 128, 64, weight_dtype, group_size=64).wrt()
        yield self.sample(make, [1], 1024, 64, biased=False)
        yield self.sample(make, [2, 17], 64, 128)
        yield self.sample(make, [2, 17], 256, 128, group_size=128).wrt()

    def real_size_samples(self, make):
        for rows, inputs, outputs in ((4097, 64, 64), (2, 11_008, 64), (2, 64, 11_008), (1, 65_792, 16)):
            yield self.sample(make, [rows], inputs, outputs)
