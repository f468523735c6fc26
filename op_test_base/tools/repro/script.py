"""Write a Call out as a script for the kernel's author."""

from __future__ import annotations

import base64
import inspect
import io
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from importlib.resources import files
from string import Template
from typing import Any

import numpy as np

from op_test_base.backend import current
from op_test_base.backend.modes.run import narrowed
from op_test_base.backend.tensors import to_paddle
from op_test_base.capture import signatures
from op_test_base.capture.invocation import Invocation
from op_test_base.core.call import Call, Case, Expectation, Form
from op_test_base.core.traits import is_view
from op_test_base.core.variant import Variant
from op_test_base.core.vocabulary import Kind, Layout
from op_test_base.engine.executor import Executor
from op_test_base.formats.text import visible
from op_test_base.oracle.compare import Expected, Overflowed
from op_test_base.oracle.errors import after_overflow, element_errors
from op_test_base.sources.declared.description import Declared, function_of
from op_test_base.tools.repro.source import Code, Source

_LONGEST_LITERAL = 256  # elements


def script(
    write_body: Callable[[Source], str],
    write_verify: Callable[[Source], str],
    kernels: Sequence[str],
    call: Call,
    message: str,
    variant: Variant,
    kind: str,
) -> str:
    source, case, device = Source(), narrowed(call.case, variant), current()
    wrt = list(case.wrt)
    results = {f"output {position}": expected for position, expected in enumerate(call.outputs)}
    results |= {f"gradient {position}": call.gradients[position] for position in wrt}
    body = write_body(source)
    verify = write_verify(source) if kind == Kind.INVALID else "pass"
    return Template(files(__package__).joinpath("script.template").read_text("utf-8")).substitute(
        failure=visible(message.replace("\\", "\\\\").replace('"', '\\"'), lines=True),
        comparison=f"{inspect.getsource(element_errors)}\n\n{inspect.getsource(after_overflow)}",
        verify=verify,
        outputs=None if call.verify else len(call.outputs),
        may_alias=kind != Kind.ALIASED,
        definitions=source.text(),
        body=body,
        device=repr(device.paddle_name),
        modes=[variant.mode.value],
        dynamic=variant.dynamic,
        view_step=list(Layout).index(variant.layout),
        stride_kernels=Executor(device, kernels).makes_views([array.dtype.name for array in case.inputs]),
        inputs=_lines(map(_array, case.inputs)),
        earlier=_lines(map(_array, (call.warm_up or case).inputs)),
        views=_views(case),
        updated=sorted(case.updated),
        wrt=wrt,
        upstream=_lines("None" if array is None else _array(array) for array in case.cotangents),
        expected=_lines(f"{name!r}: {_expected(result)}" for name, result in results.items() if result),
    )


def declared_body(test: Declared, call: Call, source: Source) -> str:
    assert call.sample
    count = len(call.sample.arrays())
    api = source.expression(
        function_of(test, "inplace_api" if call.form in (Form.IN_PLACE, Form.IN_PLACE_ON_A_COPY) else "api")
    )
    tensors = [Code(f"x[{position}]") for position in range(count)]
    if call.form is Form.IN_PLACE_ON_A_COPY:
        tensors[0] = Code("x[0].clone()")
    made = f"{api}({call.sample.call(source.arguments, tensors)})"
    if call.form is Form.IN_PLACE:
        return f"{made}\n    return [x[0]]"
    if call.form is not Form.SECOND_ORDER:
        return f"return flatten({made})"
    heads = [int(name.removeprefix("upstream ")) for name in call.case.names[count:]]
    sources = [position for position in call.case.wrt if position < count]
    return (
        f"for i in {sources}:\n        x[i].stop_gradient = False\n    out = flatten({made})\n"
        f"    return gradients([out[i] for i in {heads}], [x[i] for i in {sources}], x[{count}:], again=True)"
    )


def declared_verify(test: Declared, call: Call, source: Source) -> str:
    assert call.sample
    tensors = [Code(f"x[{position}]") for position in range(len(call.sample.arrays()))]
    arguments = call.sample.call(partial(source.arguments, Code("outputs")), tensors)
    return f"{source.expression(test.verify)}({arguments})"


def captured_body(invocation: Invocation, overwritten: Iterable[int], call: Call, source: Source) -> str:
    case, op = call.case, invocation.op
    tensors = [Code(f"x[{position}]") for position in range(len(case.inputs))]
    args, kwargs = invocation.arguments(tensors, spelled=Code)
    if op in signatures.METHODS:
        made = f"({source.expression(args[0])}).{op.removeprefix('Tensor.')}({source.arguments(*args[1:])})"
    else:
        made = f"paddle._C_ops.{op}({source.arguments(*args, **kwargs)})"
    # A leaf may not be overwritten.
    copies = [f"x[{at}] = x[{at}].clone()" for at in overwritten if case.wrt]
    ending = [made, "return [x[0]]"] if op == signatures.SETITEM else [f"return flatten({made})"]
    return "\n    ".join(["x = list(x)"] * bool(copies) + copies + ending)


def _views(case: Case) -> dict[int, tuple[int, int, list[int], int]]:
    """For each input that is a view: the buffer it lies in, that buffer's size, its strides and offset."""
    views = {at: array for at, array in enumerate(case.inputs) if case.keeps_layout and is_view(array)}
    bases: list[Any] = [array.base for array in views.values()]
    return {
        at: (
            [id(each) for each in bases].index(id(base)),
            base.size,
            list(array.strides),
            array.ctypes.data - base.ctypes.data,
        )
        for (at, array), base in zip(views.items(), bases)
    }


def _lines(items: Iterable[str]) -> str:
    return "".join(f"\n    {item}," for item in items) + "\n"


def _expected(expected: Expectation) -> str:
    fields = {"shape": str(expected.shape), "dtype": repr(to_paddle(np.empty(0, expected.dtype)).dtype.name)}
    if isinstance(expected, Expected) and expected.values is not None:
        values, allowed = expected.bounds()
        stated = {**expected.comparison(values), "allowed": allowed}
        stated |= {"reaches": np.asarray(expected.reaches)} if isinstance(expected, Overflowed) else {}
        fields |= {
            key: _array(each) if isinstance(each, np.ndarray) else repr(each) for key, each in stated.items()
        }
    return f"dict({', '.join(f'{key}={text}' for key, text in fields.items())})"


def _array(array: np.ndarray) -> str:
    array = to_paddle(array)
    if array.size <= _LONGEST_LITERAL and array.dtype.kind != "c":
        return f"np.array({array.ravel().tolist()}, {array.dtype.name!r}).reshape({array.shape})"
    packed = io.BytesIO()
    np.savez_compressed(packed, array)
    return f"unpack({base64.b64encode(packed.getvalue()).decode()!r})"
