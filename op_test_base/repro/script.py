"""Write a Trial out as a script for the kernel's author."""

from __future__ import annotations

import base64
import io
import re
from collections.abc import Iterable
from importlib.resources import files
from string import Template

import numpy as np

from op_test_base.checks.compare import Expected
from op_test_base.declared.calls import declared_function
from op_test_base.device import current
from op_test_base.device.tensors import to_paddle
from op_test_base.engine.trial import Trial
from op_test_base.op_test import OpTest
from op_test_base.repro.source import Code, Source

_LONGEST_LITERAL = 256  # elements


def script(test: OpTest, trial: Trial, message: str, mode: str | None) -> str:
    """With no `mode`, for a sample that killed the process, the script tries dygraph and static."""
    source, case, device = Source(), trial.case, current()
    alone = re.search(r"gradient of input (.+)", mode or "")
    wrt = [list(case.names).index(alone[1])] if alone else list(case.wrt)
    modes = [mode.split()[0].rstrip(",")] if mode else [name for name in trial.modes if name != "dynamic"]
    results = {f"output {position}": expected for position, expected in enumerate(trial.outputs)}
    results |= {f"gradient {position}": trial.gradients[position] for position in wrt}
    body = _body(test, trial, source)
    return Template(files(__package__).joinpath("script.template").read_text("utf-8")).substitute(
        failure="\n".join(f"# {line}".rstrip() for line in message.replace("\0", "").splitlines()),
        definitions=source.text(),
        body=body,
        device=repr(device.paddle_name),
        modes=modes,
        view_step=2 if "strided" in (mode or "") else int("offset" in (mode or "")),
        stride_kernels=not any(map(device.is_hidden_by_view, test.kernels)),
        inputs=_lines(map(_array, case.inputs)),
        earlier=_lines(map(_array, (trial.decoy or case).inputs)),
        updated=sorted(case.updated),
        wrt=wrt,
        upstream=_lines("None" if array is None else _array(array) for array in case.cotangents),
        expected=_lines(f"{name!r}: {_expected(result)}" for name, result in results.items() if result),
    )


def _body(test: OpTest, trial: Trial, source: Source) -> str:
    assert trial.sample
    count = len(trial.sample.arrays())
    api = source.expression(
        declared_function(test, "inplace_api" if trial.form in ("in place", "on a copy") else "api")
    )
    tensors = [Code(f"x[{position}]") for position in range(count)]
    if trial.form == "on a copy":
        tensors[0] = Code("x[0].clone()")
    call = f"{api}({trial.sample.call(source.arguments, tensors)})"
    if trial.form == "in place":
        return f"{call}\n    return [x[0]]"
    if trial.form != "gradient":
        return f"return flatten({call})"
    heads = [int(name.removeprefix("upstream ")) for name in trial.case.names[count:]]
    sources = [position for position in trial.case.wrt if position < count]
    return (
        f"for i in {sources}:\n        x[i].stop_gradient = False\n    out = flatten({call})\n"
        f"    return gradients([out[i] for i in {heads}], [x[i] for i in {sources}], x[{count}:], again=True)"
    )


def _lines(items: Iterable[str]) -> str:
    return "".join(f"\n    {item}," for item in items) + "\n"


def _expected(expected: Expected) -> str:
    head = f"{expected.shape}, {to_paddle(np.empty(0, expected.dtype)).dtype.name!r}"
    if expected.values is None:
        return f"({head}, None, None)"
    values, allowed = expected.bounds()
    return f"({head}, {_array(values)}, {_array(allowed)})"


def _array(array: np.ndarray) -> str:
    array = to_paddle(array)
    if array.size <= _LONGEST_LITERAL and array.dtype.kind != "c":
        return f"np.array({array.ravel().tolist()}, {array.dtype.name!r}).reshape({array.shape})"
    packed = io.BytesIO()
    np.savez_compressed(packed, array)
    return f"unpack({base64.b64encode(packed.getvalue()).decode()!r})"
