"""The text of a first test of an operator, from what the device and Paddle say about it."""

from __future__ import annotations

import inspect
import keyword
import re
from dataclasses import dataclass, field
from pkgutil import resolve_name

from op_test_base.backend import cpu, current, internals
from op_test_base.core.errors import SetupError, did_you_mean

_GRADIENTS = ("_double_grad", "_grad_grad", "_grad")
_NAMESPACES = ("paddle", "paddle.nn.functional", "paddle.linalg", "paddle.incubate.nn.functional")
# The public functions say in their annotations which arguments are tensors.
_TENSOR = re.compile(r"(\w+\.)*Tensor\b")


@dataclass
class _Operator:
    api: str
    inputs: list[str] = field(default_factory=lambda: ["x"])
    attributes: list[str] = field(default_factory=list)
    factory: str = ""  # the public name that `api` needs


def starting_file(kernel: str) -> tuple[str, str]:
    """The name of the forward operator, and the file."""
    device = current()
    if not device.has(kernel):
        hint = did_you_mean(kernel, [*device.kernels, *device.custom_operators()])
        raise SetupError(f"{device.name} has no kernel or custom operator `{kernel}`{hint}")
    name = re.sub(f"({'|'.join(_GRADIENTS)})$", "", kernel)
    kernels = [each for each in (name, *(name + end for end in _GRADIENTS[::-1])) if device.has(each)]
    operator = _describe(name)
    arguments = [*operator.inputs, *operator.attributes]
    sample = ["make(*shape)"] * len(operator.inputs) + ["..."] * len(operator.attributes)
    lines = [
        "import numpy as np\n",
        f"from op_test_base import OpTest, Sample{operator.factory and f', {operator.factory}'}\n",
        "import paddle\n\n",
        f"class Test{name.title().replace('_', '')}(OpTest):",
        f"    api = {operator.api}",
        f"    kernels = {kernels}".replace("'", '"'),
    ]
    if device.is_custom(name):
        lines.append('    dtypes = ["float32"]  # list all that it takes')
    else:
        lines.append(
            f"    # Each registered dtype is tested: {', '.join(sorted(device.kernels.get(name, ())))}."
        )
    if operator.factory == "legacy_op":
        lines.append('    modes = ["legacy"]')
    if not cpu().kernels.get(name):
        lines += [
            f"\n    def reference(self, {', '.join(arguments)}):",
            '        raise NotImplementedError("compute the result with NumPy; the inputs are in float64")',
        ]
    lines += [
        "\n    def samples(self, make):",
        "        for shape in [(5,), (3, 17), (2, 3, 33)]:",
        f"            yield Sample({', '.join(sample)})  # {', '.join(arguments)}\n",
    ]
    text = "\n".join(lines)
    for module, use in (("numpy as np", "def reference"), ("paddle", "= paddle.")):
        text = text if use in text else text.replace(f"import {module}\n\n", "")
    return name, text


def _describe(name: str) -> _Operator:
    proto = internals.legacy.operator_proto(name)
    slots = [slot.name for slot in proto.inputs if not slot.dispensable] if proto else []
    if current().is_custom(name):
        attributes = [each.name for each in proto.attrs if not each.extra]
        return _Operator(f'custom_op("{name}")', _names(slots), _names(attributes), "custom_op")
    for namespace in _NAMESPACES:
        if callable(function := getattr(resolve_name(namespace), name, None)):
            return _Operator(f"{namespace}.{name}", *_required_arguments(function))
    if proto:
        outputs = [slot.name for slot in proto.outputs if not slot.dispensable]
        api = f"legacy_op({name!r}, {slots}, {outputs})".replace("'", '"')
        return _Operator(api, _names(slots), factory="legacy_op")
    return _Operator(f"paddle._C_ops.{name}")


def _required_arguments(function: object) -> tuple[list[str], list[str]]:
    """The tensors that come first, and the rest. A function written in C++ shows one tensor."""
    try:
        parameters = inspect.signature(function).parameters.values()  # type: ignore[arg-type]
    except ValueError:
        return ["x"], []
    required = [each for each in parameters if each.default is each.empty and each.kind < each.VAR_POSITIONAL]
    count = next(
        (at for at, each in enumerate(required) if not _TENSOR.match(str(each.annotation))), len(required)
    )
    names = [each.name for each in required] or ["x"]
    return names[: count or 1], names[count or 1 :]


def _names(slots: list[str]) -> list[str]:
    plain = [re.sub(r"\W", "_", slot.partition("@")[0].lower()) for slot in slots]
    return [name + "_" * keyword.iskeyword(name) for name in plain]
