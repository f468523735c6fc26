"""Calls that `legacy_op` cannot spell: gradient operators, lists of outputs, and variables of other types."""

import numpy as np

import paddle


def block():
    return paddle.static.default_main_program().current_block()


def new_tensor(dtype):
    return block().create_var(dtype=dtype)


def dtype_code(dtype):
    """A dtype as an operator's attribute."""
    return int(paddle.base.framework.convert_np_dtype_to_proto_type(str(dtype).removeprefix("paddle.")))


def append(op_type, inputs, outputs, **attributes):
    """Append any operator, a gradient's too. Slots hold a variable or a list of them. Returns the outputs."""
    operator = block().desc.append_op()
    operator.set_type(op_type)
    for slots, connect in ((inputs, operator.set_input), (outputs, operator.set_output)):
        for slot, value in slots.items():
            if value is not None:
                connect(slot, [each.name for each in (value if isinstance(value, list) else [value])])
    for name, value in attributes.items():
        setters = {
            float: operator._set_float32_attr,
            bool: operator._set_bool_attr,
            np.int64: operator._set_int64_attr,
        }
        setters[np.ndarray] = lambda name, array: operator._set_int64s_attr(name, array.tolist())
        setters.get(type(value), operator._set_attr)(name, value)
    if paddle.base.framework.OpProtoHolder.instance().has_op_proto(op_type):
        operator.check_attrs()  # which fills in the defaults
    block()._sync_with_cpp()
    return list(outputs.values())


def gradient_op(op_type, *slots):
    """An `api` that calls `op_type`_grad on these slots and an upstream gradient, for the gradient of X."""

    def api(*tensors, **attributes):
        inputs = dict(zip([*slots, "Out@GRAD"], tensors))
        return append(f"{op_type}_grad", inputs, {"X@GRAD": new_tensor(tensors[0].dtype)}, **attributes)

    api.__name__ = f"{op_type}_grad"
    return api


def translated(api):
    """Turn an `api` for legacy programs into one for the mode "static", as Paddle does with a saved model."""

    def in_static_mode(self, *args, **kwargs):
        tensors = {
            f"input_{position}": arg for position, arg in enumerate(args) if isinstance(arg, paddle.pir.Value)
        }
        described = {
            name: (x.shape, paddle.base.data_feeder.convert_dtype(x.dtype)) for name, x in tensors.items()
        }
        where = paddle.pir.get_current_insertion_point()
        with (
            paddle.pir_utils.OldIrGuard(),
            paddle.static.program_guard(paddle.static.Program(), paddle.static.Program()),
        ):
            fed = {name: paddle.static.data(name, *description) for name, description in described.items()}
            result = api(
                self, *(fed.get(f"input_{position}", arg) for position, arg in enumerate(args)), **kwargs
            )
            append("fetch_v2", {"X": result}, {"Out": new_tensor(result.dtype)}, col=0)
            legacy = paddle.static.default_main_program()
        program, copies = paddle.pir.translate_to_pir(legacy.desc), paddle.pir.IrMapping()
        paddle.pir.set_insertion_point(where)
        for operator in program.global_block().ops:
            if operator.name() == "pd_op.data":
                copies.add(operator.result(0), tensors[operator.attrs()["name"]])
            elif operator.name() == "pd_op.fetch":
                return copies.look_up(operator.operand_source(0))
            else:
                copy = operator.clone(copies, paddle.pir.CloneOptions(False, True, True))
                for value in copy.results():
                    value.stop_gradient = all(x.stop_gradient for x in tensors.values())

    return in_static_mode
