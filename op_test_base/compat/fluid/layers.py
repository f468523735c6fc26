"""`fluid.layers`. A name that is not here is looked up in Paddle 3, with fluid's `input=` read as `x=`."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from op_test_base.backend import internals
from op_test_base.compat.fluid.append import FLOATS, NUMBERS, Removed, append

import paddle
from paddle.nn import functional
from paddle.static.nn import control_flow

_RENAMED = {
    "elementwise_floordiv": "floor_divide",
    "reverse": "flip",
    "size": "numel",
    "hard_swish": "hardswish",
    "range": "arange",
    "where": "nonzero",
}
_OLD_KEYWORDS = {"input": "x", "dim": "axis", "keep_dim": "keepdim"}
_ELEMENTWISE = {
    "add": "add",
    "sub": "subtract",
    "mul": "multiply",
    "div": "divide",
    "max": "maximum",
    "min": "minimum",
    "mod": "remainder",
    "pow": "pow",
}
_OPERATORS = {"smooth_l1": "smooth_l1_loss"}
While = control_flow.While


def __getattr__(name: str) -> Any:
    kind, _, operation = name.partition("_")
    if name.startswith("_"):
        raise AttributeError(name)
    if kind == "elementwise" and operation in _ELEMENTWISE:
        return functools.partial(_elementwise, operation)
    if kind == "reduce" and hasattr(paddle, operation):
        return _reduction(operation)
    if name in ("equal", "not_equal", "less_than", "less_equal", "greater_than", "greater_equal"):
        return functools.partial(_compare, name)
    for home in (paddle.static.nn, paddle.tensor, paddle, functional, paddle.static, paddle.vision.ops):
        if callable(found := getattr(home, _RENAMED.get(name, name), None)):
            return _with_old_keywords(found)
    if internals.legacy.operator_proto(op_type := _OPERATORS.get(name, name)) is None:
        return functools.partial(_removed, op_type)
    raise AttributeError(f"fluid.layers.{name} is not supplied, though Paddle still has the operator")


def _removed(op_type: str, /, *args: Any, **keywords: Any) -> None:
    raise Removed(op_type)


def _with_old_keywords(function: Callable[..., Any]) -> Callable[..., Any]:
    if inspect.isclass(function):
        return function
    known = inspect.signature(function).parameters

    @functools.wraps(function)
    def call(*args: Any, **keywords: Any) -> Any:
        renamed = {key if key in known else _OLD_KEYWORDS.get(key, key): keywords[key] for key in keywords}
        return function(*args, **renamed)

    return call


def _activated(x: Any, act: str | None) -> Any:
    return getattr(functional, act)(x) if act else x


def _at_least_1d(x: Any) -> Any:
    """fluid had no tensors without dimensions."""
    return x if len(x.shape) else paddle.reshape(x, [1])


def _elementwise(operation: str, x: Any, y: Any, axis: int = -1, act: Any = None, name: Any = None) -> Any:
    if not paddle.in_dynamic_mode():
        return _activated(
            append(f"elementwise_{operation}", {"X": x, "Y": y}, NUMBERS, name=name, axis=axis), act
        )
    if axis != -1:
        y = y.reshape(y.shape + [1] * (x.ndim - y.ndim - axis))
    return _activated(getattr(paddle, _ELEMENTWISE[operation])(x, y), act)


def _reduction(operation: str) -> Callable[..., Any]:
    def function(input: Any, dim: Any = None, keep_dim: bool = False, name: Any = None) -> Any:
        return _at_least_1d(getattr(paddle, operation)(input, axis=dim, keepdim=keep_dim, name=name))

    return function


def _compare(op_type: str, x: Any, y: Any, force_cpu: Any = None, cond: Any = None, name: Any = None) -> Any:
    if paddle.in_dynamic_mode():
        return getattr(paddle, op_type)(x, y)
    result = append(op_type, {"X": x, "Y": y}, result_dtype="bool", name=name)
    result.stop_gradient = True
    return result if cond is None else paddle.assign(result, cond)


def data(
    name: str,
    shape: Sequence[int | None],
    append_batch_size: bool = True,
    dtype: Any = "float32",
    lod_level: int = 0,
    type: Any = None,
    stop_gradient: bool = True,
) -> Any:
    sizes = [-1 if size is None else size for size in shape]
    variable = paddle.static.data(
        name, [-1] * (append_batch_size and -1 not in sizes) + sizes, dtype, lod_level
    )
    variable.desc.set_need_check_feed(False)
    variable.stop_gradient = stop_gradient
    return variable


def fc(
    input: Any,
    size: int,
    num_flatten_dims: int = 1,
    param_attr: Any = None,
    bias_attr: Any = None,
    act: str | None = None,
    name: str | None = None,
) -> Any:
    return paddle.static.nn.fc(input, size, num_flatten_dims, param_attr, bias_attr, act, name)


def mean(x: Any, name: str | None = None) -> Any:
    return _at_least_1d(paddle.mean(x, name=name))


def cross_entropy(input: Any, label: Any, soft_label: bool = False, ignore_index: int = -100) -> Any:
    if paddle.in_dynamic_mode():
        return functional.cross_entropy(
            input, label, None, ignore_index, "none", soft_label, use_softmax=False
        )
    inputs = {"X": input, "Label": label}
    if soft_label:
        return append("cross_entropy", inputs, FLOATS, ["Y"], soft_label=True, ignore_index=ignore_index)
    return append("cross_entropy2", inputs, FLOATS, ["Y", "MatchX", "XShape"], ignore_index=ignore_index)


def mul(x: Any, y: Any, x_num_col_dims: int = 1, y_num_col_dims: int = 1, name: str | None = None) -> Any:
    settings: dict[str, Any] = {"x_num_col_dims": x_num_col_dims, "y_num_col_dims": y_num_col_dims}
    return append("mul", {"X": x, "Y": y}, FLOATS, name=name, **settings)


def matmul(
    x: Any, y: Any, transpose_x: bool = False, transpose_y: bool = False, alpha: float = 1.0, name: Any = None
) -> Any:
    product = paddle.matmul(x, y, transpose_x, transpose_y, name)
    return product if alpha == 1 else product * alpha


def softmax(input: Any, use_cudnn: bool = True, name: str | None = None, axis: int = -1) -> Any:
    return functional.softmax(input, axis, name=name)


def dropout(
    x: Any,
    dropout_prob: float,
    is_test: bool | None = None,
    seed: int | None = None,
    name: str | None = None,
    dropout_implementation: str = "downgrade_in_infer",
) -> Any:
    mode = dropout_implementation.replace("downgrade", "downscale")
    return functional.dropout(x, dropout_prob, training=not is_test, mode=mode, name=name)


def hard_sigmoid(x: Any, slope: float = 0.2, offset: float = 0.5, name: str | None = None) -> Any:
    return functional.hardsigmoid(x, slope, offset, name)


def leaky_relu(x: Any, alpha: float = 0.02, name: str | None = None) -> Any:
    return functional.leaky_relu(x, alpha, name)


def huber_loss(input: Any, label: Any, delta: float) -> Any:
    return append("huber_loss", {"X": input, "Y": label}, FLOATS, ["Out", "Residual"], delta=delta)


def l2_normalize(x: Any, axis: int, epsilon: float = 1e-12, name: str | None = None) -> Any:
    return append("norm", {"X": x}, FLOATS, ["Out", "Norm"], name=name, axis=axis, epsilon=epsilon)


def pad(x: Any, paddings: Sequence[int], pad_value: float = 0.0, name: str | None = None) -> Any:
    return append("pad", {"X": x}, NUMBERS, name=name, paddings=paddings, pad_value=float(pad_value))


def expand(x: Any, expand_times: Any, name: str | None = None) -> Any:
    return paddle.tile(x, expand_times, name)


def gather(input: Any, index: Any, overwrite: bool = True) -> Any:
    return paddle.gather(input, index)


def sums(input: Sequence[Any], out: Any = None) -> Any:
    return paddle.add_n(input) if out is None else paddle.assign(paddle.add_n(input), out)


def increment(x: Any, value: float = 1.0, in_place: bool = True) -> Any:
    return paddle.increment(x if in_place else paddle.assign(x), value)


def zeros(shape: Any, dtype: Any, force_cpu: bool = False, name: str | None = None) -> Any:
    return paddle.tensor.fill_constant(shape, dtype, 0.0, force_cpu, name=name)


def ones(shape: Any, dtype: Any, force_cpu: bool = False) -> Any:
    return paddle.tensor.fill_constant(shape, dtype, 1.0, force_cpu)


def eye(
    num_rows: int,
    num_columns: int | None = None,
    batch_shape: Any = None,
    dtype: Any = "float32",
    name: Any = None,
) -> Any:
    identity = paddle.eye(num_rows, num_columns, dtype, name=name)
    return identity if batch_shape is None else paddle.tile(identity, [*batch_shape, 1, 1])


def resize_nearest(
    input: Any,
    out_shape: Any = None,
    scale: Any = None,
    name: str | None = None,
    actual_shape: Any = None,
    align_corners: bool = True,
    data_format: str = "NCHW",
) -> Any:
    if data_format not in ("NCHW", "NHWC"):
        raise ValueError(f"data_format is {data_format!r}; a 4-D input takes NCHW or NHWC")
    inputs = {"X": input, "OutSize": actual_shape}
    settings: dict[str, Any] = {
        "interp_method": "nearest",
        "align_corners": align_corners,
        "data_layout": data_format,
    }
    if isinstance(out_shape, (list, tuple)) and all(isinstance(size, int) for size in out_shape):
        settings.update(zip(("out_h", "out_w"), out_shape))
    elif isinstance(out_shape, (list, tuple)):
        inputs["SizeTensor"] = [paddle.full([1], n, "int32") if isinstance(n, int) else n for n in out_shape]
    elif out_shape is not None:
        inputs["OutSize"] = out_shape
    elif isinstance(scale, (int, float)):
        if scale <= 0:
            raise ValueError("scale must be greater than zero")
        settings["scale"] = float(scale)
    else:
        inputs["Scale"] = scale
    return append("nearest_interp", inputs, FLOATS, name=name, **settings)
