"""Operators of the `op_type` era, for kernels that no public function reaches."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import paddle


def legacy_op(op_type: str, inputs: Sequence[str], outputs: Sequence[str]) -> Callable[..., list[Any]]:
    """An `api` for the mode "legacy": positional arguments fill the input slots, keywords are attributes.

    An output slot that is also an input slot with "Out" added (Param, ParamOut) updates that input.
    """

    def api(*args: Any, **attributes: Any) -> list[Any]:
        given = {slot: value for slot, value in zip(inputs, args) if value is not None}
        updated = {slot + "Out": value for slot, value in given.items()}
        results = {slot: updated[slot] if slot in updated else new_variable() for slot in outputs}
        append_op(op_type, given, results, attributes)
        return list(results.values())

    api.__name__ = op_type
    return api


def new_variable() -> Any:
    return paddle.static.default_main_program().current_block().create_var(dtype="float32")


def append_op(
    op_type: str, inputs: Mapping[str, Any], outputs: Mapping[str, Any], attributes: Mapping[str, Any]
) -> None:
    block = paddle.static.default_main_program().current_block()
    block.append_op(type=op_type, inputs=dict(inputs), outputs=dict(outputs), attrs=dict(attributes))
