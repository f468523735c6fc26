"""The least that a call has to do: the bytes that it moves, and its multiplications and additions."""

from __future__ import annotations

import math
from collections.abc import Sequence

from op_test_base.core.call import Call
from op_test_base.operators import facts

Shape = Sequence[int]


def bytes_of(call: Call, kernel: str) -> int:
    """Every tensor counts once. A backward call reads the upstream gradients, and writes the inputs'."""
    case = call.case
    if case.wrt:
        upstream = sum(array.nbytes for array in case.cotangents if array is not None)
        return upstream + sum(case.inputs[position].nbytes for position in case.wrt)
    read, written = [array.nbytes for array in case.inputs], sum(call.result_sizes())
    if kernel in facts.SELECTING and read:
        read[read.index(max(read))] = min(max(read), written)
    return sum(read) + written


def operations_of(call: Call, kernel: str) -> int | None:
    """Defined for matrix products and convolutions. The gradient of each factor costs as much again."""
    name, inputs = kernel.removesuffix("_grad"), [array.shape for array in call.case.inputs]
    factors = (1, 2) if name in facts.ADDS_TO_A_PRODUCT else (0, 1)
    if len(inputs) <= factors[1] or not call.outputs or not call.outputs[0]:
        return None
    products = _products(name, inputs[factors[0]], inputs[factors[1]], call.outputs[0].shape)
    passes = len(set(factors) & set(call.case.wrt)) if call.case.wrt else 1
    return 2 * products * passes or None


def _products(name: str, left: Shape, right: Shape, result: Shape) -> int:
    if not all((math.prod(left), math.prod(right), left, right)):
        return 0
    if name in facts.CONVOLUTIONS:
        return math.prod(result) * math.prod(right[1:])
    if name.removesuffix("_transpose") in facts.CONVOLUTIONS:
        return math.prod(left) * math.prod(right[1:])
    if name not in facts.MATRIX_PRODUCTS:
        return 0
    if name == "dot" or len(left) == 1:
        return math.prod(result) * left[-1]
    if len(right) == 1:
        return math.prod(result) * right[0]
    # (m k)(k n) / (m n) is k squared, however the factors are transposed.
    inner = math.isqrt(math.prod(left[-2:]) * math.prod(right[-2:]) // math.prod(result[-2:]))
    return math.prod(result) * inner
