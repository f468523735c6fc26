"""What files import from `op`: `Operator("scale", X="x", Out="out", scale=2.0).run(scope, place)`."""

from __future__ import annotations

import unittest
from typing import Any

from op_test_base.backend import internals

import paddle


def get_all_op_protos() -> list[Any]:
    return internals.legacy.operator_protos()


def _proto(op_type: str) -> Any:
    proto = internals.legacy.operator_proto(op_type)
    if proto is None:
        raise unittest.SkipTest(f"Paddle {paddle.__version__} has no operator {op_type}")
    return proto


class OperatorFactory:
    def __call__(self, op_type: str | None = None, /, **arguments: Any) -> Any:
        """Slots take the names of variables in a scope; all other keywords are attributes."""
        op_type = op_type or arguments.pop("type")
        known = {*self.get_op_attr_names(op_type), *self.get_op_extra_attr_names(op_type)}
        attributes = {key: value for key, value in arguments.items() if key in known and value is not None}
        return internals.legacy.loose_operator(op_type, arguments, attributes)

    def types(self) -> list[str]:
        return [proto.type for proto in get_all_op_protos()]

    def get_op_inputs(self, op_type: str) -> list[tuple[str, bool]]:
        return [(slot.name, slot.duplicable) for slot in _proto(op_type).inputs]

    def get_op_outputs(self, op_type: str) -> list[tuple[str, bool]]:
        return [(slot.name, slot.duplicable) for slot in _proto(op_type).outputs]

    def get_op_input_names(self, op_type: str) -> list[str]:
        return [slot.name for slot in _proto(op_type).inputs]

    def get_op_output_names(self, op_type: str) -> list[str]:
        return [slot.name for slot in _proto(op_type).outputs]

    def get_op_attr_names(self, op_type: str) -> list[str]:
        return [attribute.name for attribute in _proto(op_type).attrs]

    def get_op_extra_attr_names(self, op_type: str) -> list[str]:
        return internals.legacy.extra_attributes(op_type)


Operator = OperatorFactory()
