"""Give Paddle 3 the names of the fluid era, and make legacy programs the default as they were then."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from types import ModuleType
from typing import Any

import numpy as np

from op_test_base.backend import current, internals
from op_test_base.compat import operator
from op_test_base.compat.fluid import functions, layers, optimizer
from op_test_base.compat.fluid.append import Removed
from op_test_base.compat.modules import make_module
from op_test_base.compat.op_test import OpTest

import paddle
from paddle import base
from paddle.base import core, framework
from paddle.static import amp

_SELECTED = "FLAGS_selected_npus"
_SAME_IN_BASE = (
    "backward",
    "compiler",
    "core",
    "data_feeder",
    "executor",
    "layer_helper",
    "param_attr",
    "unique_name",
)


class _PlaceType(type):
    def __call__(cls, card: int = 0) -> Any:
        device = current()
        return device.place if device.is_cpu else paddle.CustomPlace(device.device_type, card)

    def __instancecheck__(cls, place: object) -> bool:
        return isinstance(place, paddle.CustomPlace)


class NPUPlace(metaclass=_PlaceType):
    """A card of the chosen device."""


@functools.cache
def install() -> None:
    internals.state.use_pir(False)
    functions.install()
    for home in (paddle, paddle.device, paddle.framework, base, core):
        home.NPUPlace, home.is_compiled_with_npu = NPUPlace, lambda: True
    core.get_npu_device_count = lambda: len(current().cards)
    core.ops = paddle._legacy_C_ops
    OpTest._has_scalars = False
    _restore_numpy_aliases()
    _allow_item_assignment()
    _skip_removed_operators()
    _accept_selected_npus()
    _add_modules()


def _restore_numpy_aliases() -> None:
    for builtin in (bool, float, int, object, str):
        vars(np).setdefault(builtin.__name__, builtin)
    vars(np).setdefault("product", np.prod)


def _allow_item_assignment() -> None:
    """In a program, `x[index] = value` used to change x."""

    def assign_item(variable: Any, index: Any, value: Any) -> None:
        paddle.assign(paddle.static.setitem(variable, index, value), variable)

    framework.Variable.__setitem__ = assign_item


def _skip_removed_operators() -> None:
    def get_op_proto(holder: Any, op_type: str) -> Any:
        if op_type not in holder.op_proto_map:
            raise Removed(op_type)
        return holder.op_proto_map[op_type]

    framework.OpProtoHolder.get_op_proto = get_op_proto


def _accept_selected_npus() -> None:
    """The flag lives in the environment, where files look for it too."""
    set_flags, get_flags = paddle.set_flags, paddle.get_flags

    def set_with_selected(flags: dict[str, Any]) -> None:
        if _SELECTED in flags:
            os.environ[_SELECTED] = str(flags[_SELECTED])
        set_flags({name: value for name, value in flags.items() if name != _SELECTED})

    def get_with_selected(flags: Any) -> dict[str, Any]:
        names = [flags] if isinstance(flags, str) else flags
        selected = {_SELECTED: os.environ.get(_SELECTED, "0")} if _SELECTED in names else {}
        return {**get_flags([name for name in names if name != _SELECTED]), **selected}

    for home in (paddle, base):
        home.set_flags, home.get_flags = set_with_selected, get_with_selected


def _add(name: str, module: ModuleType) -> None:
    parent, _, last = f"paddle.{name}".rpartition(".")
    sys.modules[f"paddle.{name}"] = module
    setattr(sys.modules[parent], last, module)


def _extend(name: str, *homes: Any, **names: Any) -> None:
    """A package with these names, and those of its homes in Paddle 3 as they are when asked for."""

    def find(attribute: str) -> Any:
        for home in homes:
            if not attribute.startswith("__") and hasattr(home, attribute):
                return getattr(home, attribute)
        raise AttributeError(f"paddle.{name} has no attribute {attribute!r}")

    _add(name, make_module(f"paddle.{name}", __path__=[], __getattr__=find, **names))


def _to_variable(value: Any, name: str | None = None, zero_copy: Any = None, dtype: Any = None) -> Any:
    return value if isinstance(value, paddle.Tensor) else paddle.to_tensor(value, dtype)


def _one_hot(input: Any, depth: Any, allow_out_of_range: bool = False) -> Any:
    return paddle.nn.functional.one_hot(input, depth)


def _add_modules() -> None:
    modes = {
        "_non_static_mode": paddle.in_dynamic_mode,
        "_in_legacy_dygraph": lambda: False,
        "_test_eager_guard": lambda place=None: contextlib.nullcontext(),
    }
    tensors = {"LoDTensor": core.DenseTensor, "LoDTensorArray": core.DenseTensorArray}
    _extend("fluid", base, paddle.static, paddle.static.nn, one_hot=_one_hot, **modes, **tensors)
    for name in _SAME_IN_BASE:
        _add(f"fluid.{name}", getattr(base, name))
    for name, module in {"layers": layers, "optimizer": optimizer, "op": operator}.items():
        _add(f"fluid.{name}", module)
    _extend("fluid.framework", framework, **modes)
    _extend("fluid.dygraph", base.dygraph, paddle.nn, to_variable=_to_variable)
    _extend("fluid.dygraph.base", base.dygraph.base, to_variable=_to_variable)
    _extend("fluid.dygraph.nn", paddle.nn)
    _extend("fluid.io", base.io, paddle.static, paddle.static.io, paddle.io)
    _extend("fluid.clip", paddle.nn.clip, GradientClipByGlobalNorm=paddle.nn.ClipGradByGlobalNorm)
    _extend("fluid.regularizer", paddle.regularizer, L2DecayRegularizer=paddle.regularizer.L2Decay)
    initializer = paddle.nn.initializer
    _extend(
        "fluid.initializer",
        initializer,
        ConstantInitializer=initializer.Constant,
        NumpyArrayInitializer=initializer.Assign,
        UniformInitializer=initializer.UniformInitializer,
        Uniform=initializer.UniformInitializer,
        Normal=initializer.NormalInitializer,
        Xavier=initializer.XavierInitializer,
    )
    _extend("fluid.contrib")
    _add("fluid.contrib.optimizer", optimizer)
    _extend("fluid.contrib.mixed_precision", amp)
    for name in ("amp_nn", "fp16_utils"):
        _add(f"fluid.contrib.mixed_precision.{name}", getattr(amp, name))
    _extend("fluid.tests")
    _extend("compat", get_exception_message=str, to_text=os.fsdecode, to_bytes=os.fsencode)
