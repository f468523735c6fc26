"""Read the lines that `paddle.api_tracer` writes, and make each call on the CPU to learn its operators.

A line is parsed, and never evaluated. It gives shapes and dtypes but no values, so several kinds of
values are tried until Paddle takes one.
"""

from __future__ import annotations

import ast
import functools
import itertools
import math
import os
import re
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any

import numpy as np

from op_test_base import backend, dtypes
from op_test_base.backend import signatures
from op_test_base.backend.errors import Caught
from op_test_base.backend.modes.guards import static_on
from op_test_base.backend.tensors import to_device
from op_test_base.capture import hooks
from op_test_base.capture.capturing import MOST_ELEMENTS, Request
from op_test_base.capture.recorder import Recorder
from op_test_base.core.call import flatten
from op_test_base.core.errors import first_line
from op_test_base.formats.captures import Capture, Operand
from op_test_base.supervisor import child

import paddle

# Where the functions are defined that only compute. `paddle.save` and `paddle.load` are not among them.
_HOMES = re.compile(
    r"paddle\.(tensor|nn\.(functional|quant|utils|clip)|fft|signal|geometric|audio\.functional|vision\.ops|sparse"
    r"|incubate\.(nn\.functional|operators|tensor)|base\.dygraph\.(math_op|generated_\w+)_patch)(\.\w+)*"
)
_NOT_COMPUTING = ("read_file", "from_dlpack", "set_printoptions")
_NAMES = {"Ellipsis": ..., "math.inf": math.inf, "math.nan": math.nan, "inf": math.inf, "nan": math.nan}
_ALIASES = {"uint16": "bfloat16", "bool_": "bool", "int": "int64", "float": "float64"}
_ONE_STEP_WIDER = {**dict.fromkeys(dtypes.HALVES, "float32"), "float32": "float64"}
_LONGEST_LINE = 1 << 16
_SECONDS = 120.0


class Unusable(Exception):
    """A line that is not run, and why."""


class _Values(Enum):
    """In the order in which they are tried."""

    SMALL_INDICES = auto()  # floats of either sign; integers below the shortest axis in the line
    POSITIVE = auto()  # floats from 0 to 1; integers from 1 on
    SORTED = auto()  # integers that count up from 0, square matrices that are positive definite
    ONES = auto()
    ZEROS = auto()


@dataclass
class _Line:
    name: str
    call: ast.Call
    operands: list[Operand]
    types: Mapping[str, str] = field(default_factory=dict)  # dtypes to use in the place of others


def record(request: Request, send: Callable[[Capture], None]) -> None:
    """Sends a capture for each line."""
    file = os.path.basename(request.job.source)
    recorder = Recorder(backend.cpu() if request.on_cpu else backend.current(), with_data=request.with_data)
    warnings.simplefilter("ignore")
    with hooks.installed(recorder), np.errstate(all="ignore"):
        for number, text in request.lines or ():
            child.allow(_SECONDS)
            recorder.position.here.stated, recorder.position.step = ("", f"{file}:{number}"), 1
            try:
                _make(_parsed(text), recorder)
            except Unusable as reason:
                recorder.forget()
                recorder.leave_out(text[:200], str(reason))
            recorder.position.step = 1
            send(recorder.capture(file))
            recorder.forget()


def _parsed(text: str) -> _Line:
    if len(text) > _LONGEST_LINE:
        raise Unusable(f"it is longer than the limit of {_LONGEST_LINE:,} characters")
    try:
        call = ast.parse(text.replace("list[]", "list[()]"), mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise Unusable("it is not a call as paddle.api_tracer writes one") from None
    if not isinstance(call, ast.Call) or not re.fullmatch(r"paddle(\.\w+)+", name := ast.unparse(call.func)):
        raise Unusable("it is not a call as paddle.api_tracer writes one")
    operands: list[Operand] = []
    _arguments(call, operands.append)
    if sum(each.size for each in operands) > MOST_ELEMENTS:
        raise Unusable(f"its tensors have more than the limit of {MOST_ELEMENTS:,} elements")
    return _Line(name, call, operands)


def _function(name: str) -> Callable[..., Any]:
    _, *path, last = name.split(".")
    if path == ["_C_ops"] and not signatures.refusal(last):
        return signatures.function(last)
    is_method = path == ["Tensor"]
    is_operator = is_method and (f"Tensor.{last}" in signatures.METHODS or last in _METHODS)
    try:
        found = functools.reduce(getattr, [*path, last], paddle)
    except (AttributeError, ImportError):
        raise Unusable(f"Paddle {paddle.__version__} has no {name}") from None
    home = getattr(found, "__module__", None) or ""
    computes = _HOMES.fullmatch(home) or not signatures.refusal(getattr(found, "__name__", ""))
    is_private = any(part.startswith("_") for part in path) or (
        last.startswith("_") and not last.endswith("__")
    )
    if not is_operator and (is_private or last in _NOT_COMPUTING or isinstance(found, type) or not computes):
        raise Unusable(f"{name} is not one of Paddle's functions on tensors")
    return found  # type: ignore[return-value]


def _make(line: _Line, recorder: Recorder) -> None:
    """Keeps the first attempt whose results are finite, or else the first that Paddle takes."""
    function, taken, refusal = _function(line.name), [], None
    given = {each.dtype for each in line.operands}
    is_mixed = "float32" in given and given & set(dtypes.HALVES) and "norm" not in line.name
    with recorder.busy():
        _refuse_huge_results(function, line)
    for kind in _Values:
        with Caught() as caught:
            # The CPU imitates half precision in float32, where it would take a mix that no kernel takes.
            if is_mixed:
                _attempt(function, replace(line, types=_ONE_STEP_WIDER), kind, recorder)
            if _attempt(function, line, kind, recorder):
                return
            taken.append(kind)
        if isinstance(caught.error, Unusable):
            raise caught.error
        refusal = refusal or caught.error
    if not taken:
        raise Unusable(f"Paddle's CPU refuses it: {first_line(refusal)}")  # type: ignore[arg-type]
    _attempt(function, line, taken[0], recorder)


def _refuse_huge_results(function: Callable[..., Any], line: _Line) -> None:
    """Before any memory is taken: a program infers the shapes, and computes nothing."""
    numbers = [each.value for each in ast.walk(line.call) if isinstance(each, ast.Constant)]
    factors = [max(abs(each), 1 / abs(each)) for each in numbers if isinstance(each, (int, float)) and each]
    if sum(map(math.log2, factors)) <= math.log2(MOST_ELEMENTS):
        return
    program, names = paddle.static.Program(), map("input_{}".format, itertools.count())

    def placeholder(operand: Operand) -> Any:
        return paddle.static.data(next(names), operand.shape, operand.dtype)

    # Some functions work only on real tensors; their results are measured after they have run.
    with Caught(), static_on(backend.cpu()), paddle.static.program_guard(program):
        args, kwargs = _arguments(line.call, placeholder)
        function(*args, **kwargs)
    for operator in program.global_block().ops:
        dense = (each for each in operator.results() if each.initialized() and each.is_dense_tensor_type())
        _refuse_more_than_the_limit(each.shape for each in dense)


def _refuse_more_than_the_limit(shapes: Iterable[Sequence[int]]) -> None:
    if sum(abs(math.prod(shape)) for shape in shapes) > 4 * MOST_ELEMENTS:
        raise Unusable(f"its results have more than the limit of {4 * MOST_ELEMENTS:,} elements")


def _attempt(function: Callable[..., Any], line: _Line, kind: _Values, recorder: Recorder) -> bool:
    rng, in_place = np.random.default_rng(0), re.search(r"[^_]_$|__(i[a-z]+|setitem)__", line.name)
    shortest = min((size for each in line.operands for size in each.shape if size > 1), default=1)
    leaves = []

    def tensor(operand: Operand) -> Any:
        operand = replace(operand, dtype=line.types.get(operand.dtype, operand.dtype))
        made = to_device(_drawn(operand, kind, shortest, rng), recorder.device.place)
        if dtypes.is_inexact(np.dtype(operand.dtype)):
            made.stop_gradient = False
            leaves.append(made)
        return made.clone() if in_place else made  # a leaf may not be overwritten

    def results(with_gradients: bool) -> list[Any]:
        with paddle.set_grad_enabled(with_gradients):
            with recorder.busy():
                args, kwargs = _arguments(line.call, tensor)
            recorder.forget()
            returned = function(*args, **kwargs)
        given = flatten(args[0] if line.name.endswith("__setitem__") else returned)
        found = [each for each in given if isinstance(each, paddle.Tensor) and each.is_dense()]
        _refuse_more_than_the_limit(each.shape for each in found)
        return found

    outputs = results(True)
    if heads := [each for each in outputs if not each.stop_gradient and each.grad_fn]:
        with Caught() as caught:
            with recorder.busy():
                ones = [to_device(np.ones(each.shape, _dtype(str(each.dtype))), each.place) for each in heads]
            paddle.grad(heads, leaves, ones, allow_unused=True)
        if caught.error:  # it has no gradient, or none on the CPU
            outputs = results(False)
    with recorder.busy(), Caught():
        return all(np.isfinite(each.numpy()).all() for each in outputs)
    return True


def _drawn(operand: Operand, kind: _Values, shortest: int, rng: np.random.Generator) -> np.ndarray:
    dtype, shape = np.dtype(operand.dtype), operand.shape
    if dtype.kind == "b":
        return np.asarray(
            rng.random(shape) < 0.5
            if kind is _Values.SMALL_INDICES
            else np.full(shape, kind is not _Values.ZEROS)
        )
    if not dtypes.is_inexact(dtype):
        choices: dict[_Values, Callable[[], Any]] = {
            _Values.SMALL_INDICES: lambda: rng.integers(0, shortest, shape),
            _Values.POSITIVE: lambda: rng.integers(1, max(2, min(shortest, 8)), shape),
            _Values.SORTED: lambda: np.arange(operand.size).reshape(shape),
            _Values.ONES: lambda: np.ones(shape),
            _Values.ZEROS: lambda: np.zeros(shape),
        }
        return np.asarray(choices[kind]()).astype(dtype)
    values: Any = (
        rng.standard_normal(shape) if kind is _Values.SMALL_INDICES else rng.uniform(0.05, 0.95, shape)
    )
    if kind is _Values.SORTED and len(shape) > 1 and shape[-1] == shape[-2]:
        values = values + values.swapaxes(-1, -2) + 2 * shape[-1] * np.eye(shape[-1])
    values = values + (kind is _Values.ONES)
    return dtypes.narrow(values + 1j * rng.standard_normal(shape) if dtype.kind == "c" else values, dtype)


def _arguments(call: ast.Call, tensor: Callable[[Operand], Any]) -> tuple[list[Any], dict[str, Any]]:
    def read(node: ast.AST) -> Any:
        match node:
            case ast.Constant(value=value):
                return value
            case ast.UnaryOp(op=ast.USub(), operand=ast.Constant() | ast.Name() | ast.Attribute()):
                return -read(node.operand)
            case ast.Name() | ast.Attribute() if ast.unparse(node) in _NAMES:
                return _NAMES[ast.unparse(node)]
            case ast.List(elts=items) | ast.Subscript(value=ast.Name(id="list"), slice=ast.Tuple(elts=items)):
                return list(map(read, items))
            case ast.Subscript(value=ast.Name(id="list"), slice=item):
                return [read(item)]
            case ast.Tuple(elts=items) | ast.Call(func=ast.Name(id="tuple"), args=items):
                return tuple(map(read, items))
            case ast.Call(func=ast.Name(id="slice" | "complex" as kind), args=items):
                return (slice if kind == "slice" else complex)(*map(read, items))
            case ast.Call(func=ast.Name(id="Dtype" | "VarType" | "type"), args=[name]):
                return getattr(paddle, _dtype(ast.unparse(name)))
            case ast.Call(func=ast.Name(id="Tensor"), args=[ast.Call(args=[shape]) | shape, name, *_]):
                return tensor(Operand(_dtype(read(name)), [int(size) for size in read(shape)]))
        raise ValueError

    try:
        return list(map(read, call.args)), {str(each.arg): read(each.value) for each in call.keywords}
    except (ValueError, TypeError, AttributeError, OverflowError, RecursionError):
        raise Unusable("one of its arguments is not as paddle.api_tracer writes them") from None


def _dtype(text: str) -> str:
    name = text.rpartition(".")[2]
    if (name := _ALIASES.get(name, name)) not in dtypes.ALL:
        raise Unusable(f"it has the dtype {name[:40]}, for which there is no reference")
    return name


# Those that Paddle defines elsewhere than its other functions on tensors.
_METHODS = re.findall(
    r"\w+", "astype detach dim item numel tolist zero_ __bool__ __len__ __neg__ __abs__ __deepcopy__"
)
