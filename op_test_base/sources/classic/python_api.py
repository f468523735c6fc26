"""A classic test's `python_api` as a function of its inputs, to run in dygraph and as a PIR program."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from op_test_base.backend import CPUPlace, cpu, internals
from op_test_base.backend.modes.guards import dygraph_on
from op_test_base.backend.tensors import to_device
from op_test_base.core.call import flatten
from op_test_base.core.legacy_operator import LegacyOperator, Named

import paddle

_ABSENT: Any = object()
_BY_NAME = ("name", "dtype", "out", "output")  # never filled by position


def as_function(
    call: LegacyOperator, api: Callable[..., Any], result_slots: Sequence[str] | None
) -> Callable[[Sequence[Any]], list[Any]]:
    """Its results stand as in `call.outputs`, with None for those that `api` does not return.

    As files expect, the function's parameters are filled in the order of the kernel's arguments.
    """
    with dygraph_on(cpu()):
        inputs = _by_slot(call.inputs, [to_device(array, CPUPlace()) for array in call.arrays])
        outputs = _by_slot(call.outputs, [paddle.Tensor() for _ in call.outputs])
        slots, settings, results = internals.legacy.kernel_signature(
            call.op_type, inputs, outputs, call.attributes
        )
    parameters = list(inspect.signature(api).parameters.values())
    places = [
        [position for position, tensor in enumerate(call.outputs) if tensor.slot == slot]
        for slot in result_slots or results
    ]

    def function(tensors: Sequence[Any]) -> list[Any]:
        given = {
            slot: each[0] if len(each) == 1 else each for slot, each in _by_slot(call.inputs, tensors).items()
        }
        given.update(call.attributes)
        result = api(*_arguments(parameters, [given.get(key, _ABSENT) for key in (*slots, *settings)], given))
        parts = list(result) if isinstance(result, (list, tuple)) and len(places) > 1 else [result]
        found = {
            position: tensor
            for positions, part in zip(places, parts)
            for position, tensor in zip(positions, flatten(part))
        }
        return [found.get(position) for position in range(len(call.outputs))]

    return function


def updated(call: LegacyOperator) -> frozenset[int]:
    """Optimizers and running statistics update in place the input that an output is named after."""
    written = {tensor.slot.removesuffix("Out") for tensor in call.outputs if tensor.slot != "Out"}
    return frozenset(position for position, tensor in enumerate(call.inputs) if tensor.slot in written)


def _by_slot(named: Sequence[Named], tensors: Sequence[Any]) -> dict[str, list[Any]]:
    slots: dict[str, list[Any]] = {}
    for entry, tensor in zip(named, tensors):
        slots.setdefault(entry.slot, []).append(tensor)
    return slots


def _arguments(
    parameters: list[inspect.Parameter], in_order: list[Any], by_name: dict[str, Any]
) -> list[Any]:
    arguments = []
    for position, parameter in enumerate(parameters):
        if parameter.kind == parameter.VAR_POSITIONAL:
            arguments += [value for value in in_order[position:] if value is not _ABSENT]
        if parameter.kind not in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD):
            break
        is_positional = position < len(in_order) and parameter.name not in _BY_NAME
        value = in_order[position] if is_positional else by_name.get(parameter.name, _ABSENT)
        if value is _ABSENT:
            value = None if parameter.default is parameter.empty else parameter.default
        arguments.append(value)
    return arguments
