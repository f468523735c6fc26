"""Mixed precision in a watched model: its casts become calls of their own, and the CPU imitates halves."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from op_test_base import dtypes
from op_test_base.backend import Device, cpu, internals, signatures
from op_test_base.capture import master_weights
from op_test_base.capture.invocation import Invocation, dtype_name, outputs_of
from op_test_base.operators import facts

import paddle

_CASTABLE = ("float32", *dtypes.HALVES)


def amp_casts(op: str, tensors: Sequence[Any], device: Device) -> dict[int, str]:
    """The dtype to which `auto_cast` would turn each input that it touches."""
    state, stem = internals.amp.amp_state(), signatures.stem(op)
    is_in_place = op.endswith("_") and op not in signatures.METHODS
    if state is None or is_in_place or stem in facts.AMP_NEVER_CASTS:
        return {}
    level, half, promotes = state
    given = {at: name for at, each in enumerate(tensors) if (name := dtype_name(each.dtype)) in _CASTABLE}
    first = {at: name for at, name in given.items() if at == 0 or stem not in facts.AMP_CASTS_ONLY_FIRST}
    allowed, blocked = (_kernels(frozenset(names)) for names in internals.amp.amp_lists())
    if stem in allowed:
        wanted = half
    elif stem in blocked or level == "OD":
        wanted = "float32"
    else:
        has_single = any(name == "float32" and tensors[at].ndim for at, name in first.items())
        has_half = any(name != "float32" for name in first.values())
        wanted = "float32" if (promotes or level == "O1") and (has_single or not has_half) else half
    if not device.is_cpu and device.has(stem) and not device.has(stem, wanted):
        wanted = "float32"
    return {at: wanted for at, name in (given if wanted == "float32" else first).items() if name != wanted}


@cache
def _kernels(legacy_names: frozenset[str]) -> frozenset[str]:
    return frozenset(map(internals.registry.kernel_name, legacy_names))


def imitated_half(invocation: Invocation, tensors: Sequence[Any]) -> str | None:
    """The half dtype of a call that the CPU has to compute in float32."""
    names = [*(dtype_name(tensor.dtype) for tensor in tensors), *invocation.dtype_attributes]
    half, stem = next((name for name in names if name in dtypes.HALVES), None), signatures.stem(invocation.op)
    return (
        None
        if half is None or (stem in facts.NO_ARITHMETIC and (cpu().has(stem, half) or not cpu().has(stem)))
        else half
    )


def is_promoted(invocation: Invocation, tensors: Sequence[Any]) -> bool:
    """Whether a call with operands in half precision is one of a float32 kernel all the same."""
    if invocation.dtype_attributes and invocation.dtype_attributes[0] != "undefined":
        return invocation.dtype_attributes[0] not in dtypes.HALVES
    floats = [name for each in tensors if each.ndim and (name := dtype_name(each.dtype)) in _CASTABLE]
    is_operator = invocation.op in signatures.METHODS or len(signatures.parameters(invocation.op)) == 2
    return "float32" in floats[:1] or (is_operator and len(set(floats)) > 1)


def in_single(invocation: Invocation, function: Callable[..., Any], tensors: Sequence[Any], half: str) -> Any:
    """Widen the inputs, compute, and round the results once, as a device does."""
    table, op = internals.registry.operator_table(), invocation.op
    wide = [
        table.cast(each, paddle.float32) if dtype_name(each.dtype) in dtypes.HALVES else each
        for each in tensors
    ]
    args, kwargs = invocation.arguments(wide, dict.fromkeys(dtypes.HALVES, "float32"))
    result = master_weights.step(op, function, args, kwargs)
    owners = {each.data_ptr(): given for each, given in zip(wide, tensors) if each.data_ptr()}
    is_in_place = signatures.is_in_place(op)
    stays_single, first = is_promoted(invocation, tensors), next(iter(outputs_of(op, args, result)), None)

    def narrow(value: Any) -> Any:
        if isinstance(value, (list, tuple)):
            return type(value)(map(narrow, value))
        if not isinstance(value, paddle.Tensor) or value.dtype != paddle.float32 or not value.is_dense():
            return value
        if not (internals.tensors.has_memory(value) or 0 in value.shape):
            return value
        owner = owners.get(value.data_ptr())
        if is_in_place and owner is not None:
            if owner.dtype != value.dtype:
                with paddle.set_grad_enabled(paddle.is_grad_enabled() and not signatures.is_update(op)):
                    table.assign_out_(table.cast(value, owner.dtype), owner)
            return owner
        is_statistic = signatures.stem(op) in facts.FLOAT32_PARAMETERS and value is not first
        return value if stays_single or is_statistic else table.cast(value, getattr(paddle, half))

    if op == signatures.SETITEM:
        narrow(args[0])
    return narrow(result)
