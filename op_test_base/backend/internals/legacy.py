"""Operators of the `op_type` era."""

from __future__ import annotations

from typing import Any

import paddle
from paddle.base import core, framework


def operator_proto(op_type: str) -> Any:
    """The slots and attributes of a legacy operator; None if this Paddle has no such operator."""
    return framework.OpProtoHolder.instance().op_proto_map.get(op_type)


def operator_protos() -> list[Any]:
    return framework.get_all_op_protos()


def gradient_operators(operator: Any, without: set[str]) -> list[Any]:
    """The descriptions of a legacy operator's backward operators, less the gradients of these variables."""
    return core.get_grad_op_desc(operator.desc, {name + "@GRAD" for name in without}, [])[0]


def append_description(block: Any, description: Any) -> None:
    copy = block.desc.append_op()
    copy.copy_from(description)
    block._sync_with_cpp()


def execute(program: Any, place: Any, variables: Any) -> None:
    """Run a legacy program once. `Executor.run` would first hash it and copy it twice, for a cache."""
    description = framework.process_type_promotion(program).desc
    where = core.Place()
    where.set_place(place)
    plan = core.Plan([core.Job("default")], {"default": description})
    core.StandaloneExecutor(where, plan, variables).run([], False)


def runnable(description: Any) -> Any:
    """An operator with `run(scope, place)`, which needs no executor."""
    return core.Operator.create(description.serialize_to_string())


def loose_operator(op_type: str, slots: dict[str, Any], attributes: dict[str, Any]) -> Any:
    """A runnable operator outside any program. `slots` gives the names of variables in a scope."""
    proto, program = operator_proto(op_type), framework.Program()
    description = program.global_block().desc.append_op()
    description.set_type(op_type)
    for own, connect in ((proto.inputs, description.set_input), (proto.outputs, description.set_output)):
        for slot in own:
            names = slots.get(slot.name, [])
            connect(slot.name, [names] if isinstance(names, str) else list(names))
    types = {attribute.name: attribute.type for attribute in proto.attrs}
    for key, value in framework.canonicalize_attrs(attributes, proto).items():
        value = legacy_attribute(value)
        if types.get(key) == int(core.AttrType.FLOAT):
            description._set_float32_attr(key, value)
        else:
            description._set_attr(key, value.tolist() if hasattr(value, "tolist") else value)
    return runnable(description)


def extra_attributes(op_type: str) -> list[str]:
    return list(core.get_op_extra_attrs(op_type))


def kernel_signature(op_type: str, inputs: Any, outputs: Any, attributes: Any) -> list[list[str]]:
    """The slots and attributes in the order of the kernel's arguments: inputs, attributes, outputs."""
    attributes = framework.canonicalize_attrs(attributes, operator_proto(op_type))
    return framework._dygraph_tracer()._get_kernel_signature(op_type, inputs, outputs, attributes)


def legacy_attribute(value: Any) -> Any:
    """`paddle.float32` and its like as a legacy program spells them."""
    return paddle.pir.core.datatype_to_vartype[value] if isinstance(value, core.DataType) else value
