"""Paddle 3 moved some functions into C++, where they refuse the variables of a legacy program."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from op_test_base.compat.fluid.append import ANY, FLOATS, NUMBERS, append, reduce

import paddle
from paddle.base import framework

_UNARY = "acos acosh asin atanh ceil cos cosh expm1 floor log log10 log1p log2 round rsqrt sigmoid sin sinh sqrt tanh"  # fmt: skip  # noqa: E501
_BINARY = {"multiply": "elementwise_mul", "maximum": "elementwise_max", "minimum": "elementwise_min"}
_REDUCTIONS = {"all": "reduce_all", "any": "reduce_any", "amax": "reduce_amax", "amin": "reduce_amin"}


def _unary(op_type: str, accepts: tuple[str, ...] = FLOATS, result: str | None = None) -> Callable[..., Any]:
    return lambda x, name=None: append(op_type, {"X": x}, accepts, result_dtype=result, name=name)


def _binary(op_type: str, result: str | None = None) -> Callable[..., Any]:
    def function(x: Any, y: Any, out: Any = None, name: str | None = None) -> Any:
        value = append(op_type, {"X": x, "Y": y}, (*ANY, "int8", "int16"), result_dtype=result, name=name)
        return value if out is None else paddle.assign(value, out)

    return function


def _reduction(op_type: str) -> Callable[..., Any]:
    accepts = ("bool",) if op_type in ("reduce_all", "reduce_any") else NUMBERS
    return lambda x, axis=None, keepdim=False, name=None: reduce(
        op_type, x, axis, keepdim, accepts, name=name
    )


def _code(dtype: Any) -> int:
    return int(framework.convert_to_proto_type(dtype))


def _sum(x: Any, axis: Any = None, dtype: Any = None, keepdim: bool = False, name: str | None = None) -> Any:
    types: dict[str, Any] = {} if dtype is None else {"in_dtype": _code(x.dtype), "out_dtype": _code(dtype)}
    return reduce("reduce_sum", x, axis, keepdim, name=name, **types)


def _arg(op_type: str) -> Callable[..., Any]:
    def function(
        x: Any, axis: Any = None, keepdim: bool = False, dtype: Any = "int64", name: Any = None
    ) -> Any:
        settings: dict[str, Any] = {
            "axis": axis or 0,
            "flatten": axis is None,
            "keepdims": keepdim,
            "dtype": _code(dtype),
        }
        return append(op_type, {"X": x}, (*NUMBERS, "int16", "uint8"), name=name, **settings)

    return function


def _triangle(lower: bool) -> Callable[..., Any]:
    def function(x: Any, diagonal: int = 0, name: str | None = None) -> Any:
        if not isinstance(diagonal, int):
            raise TypeError("diagonal must be a python Int")
        if len(x.shape) < 2:
            raise ValueError("x shape must be at least 2-D")
        return append("tril_triu", {"X": x}, name=name, diagonal=diagonal, lower=lower)

    return function


def _roll(x: Any, shifts: Any, axis: Any = None, name: str | None = None) -> Any:
    shifts, axis = ([each] if isinstance(each, int) else each or [] for each in (shifts, axis))
    return append("roll", {"X": x}, name=name, shifts=shifts, axis=axis)


def _logical_not(x: Any, out: Any = None, name: str | None = None) -> Any:
    value = append("logical_not", {"X": x}, (*ANY, "int8", "int16"), result_dtype="bool", name=name)
    return value if out is None else paddle.assign(value, out)


_LEGACY: dict[str, Callable[..., Any]] = {
    **{name: _unary(name) for name in _UNARY.split()},
    **{name: _unary(name, NUMBERS) for name in ("abs", "exp", "sign")},
    **{name: _unary(name + "_v2", NUMBERS, "bool") for name in ("isfinite", "isinf", "isnan")},
    **{name: _binary(name, "bool") for name in ("greater_than", "logical_and", "logical_or", "logical_xor")},
    **{name: _binary(name) for name in ("bmm", "dot")},
    **{name: _binary(op_type) for name, op_type in _BINARY.items()},
    **{name: _reduction(op_type) for name, op_type in _REDUCTIONS.items()},
    "argmax": _arg("arg_max"),
    "argmin": _arg("arg_min"),
    "expand_as": lambda x, y, name=None: append(
        "expand_as_v2", {"X": x, "Y": y}, name=name, target_shape=y.shape
    ),
    "gelu": lambda x, approximate=False, name=None: append("gelu", {"X": x}, FLOATS, approximate=approximate),
    "logical_not": _logical_not,
    "matmul": lambda x, y, transpose_x=False, transpose_y=False, name=None: append(
        "matmul_v2", {"X": x, "Y": y}, FLOATS, name=name, trans_x=transpose_x, trans_y=transpose_y
    ),
    "roll": _roll,
    "softplus": lambda x, beta=1, threshold=20, name=None: append(
        "softplus", {"X": x}, FLOATS, name=name, beta=float(beta), threshold=float(threshold)
    ),
    "sum": _sum,
    "tril": _triangle(lower=True),
    "triu": _triangle(lower=False),
}


def _in_either_mode(modern: Callable[..., Any], legacy: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(modern)
    def function(*args: Any, **keywords: Any) -> Any:
        return (modern if framework.in_dynamic_or_pir_mode() else legacy)(*args, **keywords)

    return function


def install() -> None:
    tensor = paddle.tensor
    homes = [paddle, tensor, tensor.math, tensor.ops, tensor.linalg, tensor.logic, paddle.nn.functional]
    for name, legacy in _LEGACY.items():
        for home in homes:
            modern = getattr(home, name, None)
            # Older versions still have them in Python, with a branch for legacy programs.
            if modern and getattr(modern, "__module__", None) in (None, _GENERATED, "paddle.base.libpaddle"):
                setattr(home, name, _in_either_mode(modern, legacy))
        if hasattr(paddle.Tensor, name):
            setattr(framework.Variable, name, getattr(paddle, name, legacy))


_GENERATED = "paddle.base.dygraph.generated_tensor_methods_patch"
