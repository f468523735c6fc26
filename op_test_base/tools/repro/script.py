"""Write a Call out as a script for the kernel's author."""

from __future__ import annotations

import base64
import inspect
import io
import re
from collections.abc import Iterable
from importlib.resources import files
from string import Template
from typing import Any

import numpy as np

from op_test_base.backend import current
from op_test_base.backend.modes.run import narrowed
from op_test_base.backend.tensors import to_paddle
from op_test_base.core.call import Call, Case, Expectation
from op_test_base.core.traits import is_view
from op_test_base.core.variant import Variant
from op_test_base.core.vocabulary import Kind, Layout
from op_test_base.engine.executor import Executor
from op_test_base.formats.text import visible
from op_test_base.oracle.compare import Expected, Overflowed
from op_test_base.oracle.errors import after_overflow, element_errors
from op_test_base.sources.python_writer import PythonWriter
from op_test_base.sources.source import Recipe

_LONGEST_LITERAL = 256  # elements


def script(recipe: Recipe, call: Call, message: str, variant: Variant, kind: Kind | None) -> str:
    template = files(__package__).joinpath("script.template").read_text("utf-8")
    writer = PythonWriter(taken=re.findall(r"^(?:def )?(\w+)(?:\(| = )", template, re.MULTILINE))
    case, device = narrowed(call.case, variant), current()
    wrt = list(case.wrt)
    results = {f"output {position}": expected for position, expected in enumerate(call.outputs)}
    results |= {f"gradient {position}": call.gradients[position] for position in wrt}
    body = recipe.body(call, writer)
    verify = recipe.verify(call, writer) if kind is Kind.INVALID else "pass"
    return Template(template).substitute(
        failure=visible(message.replace("\\", "\\\\").replace('"', '\\"'), lines=True),
        comparison=f"{inspect.getsource(element_errors)}\n\n{inspect.getsource(after_overflow)}",
        verify=verify,
        outputs=None if call.verify else len(call.outputs),
        may_alias=kind is not Kind.ALIASED,
        definitions=writer.text(),
        body=body,
        device=repr(device.paddle_name),
        modes=[variant.mode.value],
        dynamic=variant.dynamic,
        view_step=list(Layout).index(variant.layout),
        stride_kernels=Executor(device, recipe.kernels).makes_views(
            [array.dtype.name for array in case.inputs]
        ),
        inputs=_lines(map(_array, case.inputs)),
        earlier=_lines(map(_array, (call.warm_up or case).inputs)),
        views=_views(case),
        updated=sorted(case.updated),
        wrt=wrt,
        upstream=_lines("None" if array is None else _array(array) for array in case.cotangents),
        expected=_lines(f"{name!r}: {_expected(result)}" for name, result in results.items() if result),
    )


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
