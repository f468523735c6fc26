"""What files import from `op`: `Operator("scale", X="x", Out="out", scale=2.0).run(scope, place)`."""

from __future__ import annotations

import unittest
from typing import Any

from op_test_base.device import internals

import paddle
from paddle.base import core, framework


def get_all_op_protos() -> list[Any]:
    return framework.get_all_op_protos()


def _proto(op_type: str) -> Any:
    proto = internals.operator_proto(op_type)
    if proto is None:
        raise unittest.SkipTest(f"Paddle {paddle.__version__} has no operator {op_type}")
    return proto


class OperatorFactory:
    def __call__(self, op_type: str | None = None, /, **arguments: Any) -> Any:
        """Slots take the names of variables in a scope; all other keywords are attributes."""
        op_type = op_type or arguments.pop("type")
        proto = _proto(op_type)
        with internals.legacy_programs():
            program = framework.Program()
            description = program.global_block().desc.append_op()
        description.set_type(op_type)
        for slots, connect in (
            (proto.inputs, description.set_input),
            (proto.outputs, description.set_output),
        ):
            for slot in slots:
                names = arguments.get(slot.name, [])
                connect(slot.name, [names] if isinstance(names, str) else list(names))
        known = {*self.get_op_attr_names(op_type), *self.get_op_extra_attr_names(op_type)}
        attributes = {key: value for key, value in arguments.items() if key in known and value is not None}
        types = {attribute.name: attribute.type for attribute in proto.attrs}
        for key, value in framework.canonicalize_attrs(attributes, proto).items():
            value = internals.legacy_attribute(value)
            if types.get(key) == int(core.AttrType.FLOAT):
                description._set_float32_attr(key, value)
            else:
                description._set_attr(key, value.tolist() if hasattr(value, "tolist") else value)
        return internals.runnable(description)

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
        return list(core.get_op_extra_attrs(op_type))


Operator = OperatorFactory()
