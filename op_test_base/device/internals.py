"""Everything that depends on Paddle's private names. `missing()` tells which of them a build lacks."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import math
import os
import re
import sys
import traceback
import types
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from op_test_base.records.errors import SetupError

import paddle
from paddle.base import core, executor, framework, libpaddle, unique_name

# By their owner under `paddle`. Most tests need these, so nothing runs without them.
_NEEDED = {
    "base.core": """AttrType DataType Job Operator Place Plan Scope StandaloneExecutor VarDesc
        _get_phi_kernel_name _get_registered_phi_kernels _set_has_grad clear_executor_cache
        clear_device_manager clear_kernel_factory init_devices
        get_custom_device_count get_grad_op_desc globals eager.ops eager.Tensor _Scope._remove_from_pool
        supports_avx512f""",
    "base.core.DenseTensor": "_clear _is_initialized _mutable_data _ptr _set_dims _share_data_with",
    "base.dygraph": "guard",
    "base.executor": "_ExecutorCache()._get_cached_program_and_executor_pir_mode _switch_scope global_scope",
    "base.framework": """Block._sync_with_cpp OpProtoHolder Program _current_expected_place_ _dygraph_tracer
        _main_program_ _set_expected_place _startup_program_ canonicalize_attrs process_type_promotion""",
    "base.unique_name": "UniqueNameGenerator generator switch",
    "pir.core": """_main_program_ _startup_program_ convert_np_dtype_to_dtype_ datatype_to_vartype
        switch_main_program switch_startup_program""",
    "pir_utils": "OldIrGuard _switch_to_old_ir_ _switch_to_pir_",
    "Tensor": "_is_initialized",
    "_pir_ops": "data set_persistable_value",
    "autograd.ir_backward": "grad",
    "device": "_convert_to_place",
}
# Without one of these, only the tests that use it go wrong.
_WANTED = {
    "base.core": """OpDesc._set_attr OpDesc._set_float32_attr Tracer._get_kernel_signature supports_bfloat16
        create_or_get_global_tcp_store device_memory_stat_current_value get_op_extra_attrs
        _get_all_register_op_kernels AmpLevel
        eager.run_backward eager.run_partial_grad GradNodeBase._register_post_hook
        device_memory_stat_peak_value
        Tracer._amp_level Tracer._amp_dtype Tracer._use_promote Tracer._get_amp_op_list""",
    "jit.dy2static.program_translator": "StaticFunction._call_dygraph_function",
    "base": "data_feeder.convert_dtype framework.get_all_op_protos",
    "Tensor": "_copy_to _slice _offset _clear _register_grad_hook",
    "_C_ops": "memcpy_d2h _run_custom_op",
    "_legacy_C_ops": "run_program",
}
_shown_gradients: list[Any] = []
# Paddle 3.0 has no Python call for these, but every build exports glog's own.
_SET_LOG_LEVEL = "_ZN6google12SetVLOGLevelEPKci"
_LEAST_SEVERITY = "_ZN3fLI17FLAGS_minloglevelE"
_DEFAULT_LOG_LEVEL = "_ZN3fLI7FLAGS_vE"
_PIR = "FLAGS_enable_pir_api"
_NO_STACK = traceback.StackSummary()
_PLUGIN_VERSIONS = (
    "_ZN3phi13DeviceManager16GetDriverVersionERKNS_5PlaceE",
    "_ZN3phi13DeviceManager17GetRuntimeVersionERKNS_5PlaceE",
)


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(libpaddle.__file__)


def missing() -> list[str]:
    return _absent(_NEEDED) + _absent(_WANTED)


def require() -> None:
    glog = (_SET_LOG_LEVEL, _LEAST_SEVERITY, _DEFAULT_LOG_LEVEL)
    if absent := [f"glog's {name}" for name in glog if not hasattr(_library(), name)] + _absent(_NEEDED):
        raise SetupError(f"Paddle {paddle.__version__} lacks what the checks need: {', '.join(absent)}")


def _absent(table: dict[str, str]) -> list[str]:
    def step(owner: Any, part: str) -> Any:
        found = getattr(owner, part.removesuffix("()"), None)
        return found() if found and part.endswith("()") else found

    names = [f"{owner}.{name}" for owner, members in table.items() for name in members.split()]
    return [f"paddle.{name}" for name in names if functools.reduce(step, name.split("."), paddle) is None]


@functools.cache
def registered_kernels() -> dict[str, list[tuple[str, str, str]]]:
    """Every kernel's (backend, layout, dtype) registrations."""
    key = re.compile(r"\((.+?), (.+), (\w+)\)")
    return {
        name: key.findall("\n".join(keys)) for name, keys in core._get_registered_phi_kernels("all").items()
    }


@functools.cache
def kernel_names() -> frozenset[str]:
    """Of every kernel that this Paddle could dispatch, whether or not any device has registered it."""
    operators = [*dir(core.eager.ops), *framework.OpProtoHolder.instance().op_proto_map]
    stems = {name.rstrip("_") for name in operators}
    return frozenset({*registered_kernels(), *stems, *(f"{stem}_grad" for stem in stems)})


@functools.cache
def fatal_cpu_kernels() -> frozenset[str]:
    """Paddle builds these for AVX-512, and registers them also on a processor where they kill the process."""
    if core.supports_avx512f():
        return frozenset()
    rms_norm = "fused_rms_norm_quant" if "fused_rms_norm_quant" in kernel_names() else "rms_norm"
    return frozenset({rms_norm, "fused_bias_residual_layernorm", "self_dp_attention"})


def load_custom_operators(library: str) -> None:
    paddle.utils.cpp_extension.load_op_meta_info_and_register_op(library)


def custom_operators() -> list[str]:
    """Those loaded so far, with their gradients. They take any dtype, which no kernel of Paddle's does."""
    found = core._get_all_register_op_kernels("fluid")
    return sorted(name for name, keys in found.items() if any("data_type[RAW" in key for key in keys))


def run_custom_operator(name: str, arguments: Sequence[Any]) -> list[Any]:
    return paddle._C_ops._run_custom_op(name, *arguments)


def plugin_versions(place: Any) -> tuple[int, int]:
    """Of the driver and the runtime; 0 where the plugin gives none. Python has no call for them."""
    # pybind11 keeps the C++ object's address right after the header of the Python one.
    address = ctypes.c_void_p.from_address(id(place) + object.__basicsize__)
    query = ctypes.CFUNCTYPE(ctypes.c_size_t, ctypes.c_void_p)
    driver, runtime = (
        query((name, _library()))(address) if hasattr(_library(), name) else 0 for name in _PLUGIN_VERSIONS
    )
    return driver, runtime


def card_count(device_type: str) -> int:
    return core.get_custom_device_count(device_type)


def set_log_level(source_files: str, level: int) -> None:
    """Set glog's verbosity for the C++ files that match a glob."""
    getattr(_library(), _SET_LOG_LEVEL)(source_files.encode(), level)


def least_log_severity() -> ctypes.c_int:
    """glog's threshold: 0 shows information, 1 warnings, 2 errors."""
    return ctypes.c_int.in_dll(_library(), _LEAST_SEVERITY)


def default_log_level() -> ctypes.c_int:
    """glog's verbosity for log lines that first ran before their file had a level of its own."""
    return ctypes.c_int.in_dll(_library(), _DEFAULT_LOG_LEVEL)


def eager_tensor(array: np.ndarray, place: Any) -> Any:
    """A plain copy to the place: `paddle.to_tensor` runs a cast kernel for some dtypes."""
    # Not persistable, copied, unnamed, without a gradient. Given by keyword, these leak.
    return core.eager.Tensor(array, place, False, False, None, True)


def dense_tensor(array: np.ndarray, place: Any) -> Any:
    """What an executor can be fed without a further copy."""
    tensor = core.DenseTensor()
    tensor.set(array, place)
    return tensor


def dense_array(tensor: Any) -> np.ndarray:
    """Through an eager tensor, since `np.array` adds some 60 µs to each copy from a device."""
    if not tensor._is_initialized() or 0 in tensor.shape():
        return np.array(tensor)
    window, dense = _window()
    dense._share_data_with(tensor)
    try:
        return window.numpy()
    finally:
        dense._clear()


def dense_bytes(tensor: Any) -> bytes:
    return dense_array(tensor).tobytes()


@functools.cache
def _window() -> tuple[Any, Any]:
    with paddle.base.dygraph.guard(paddle.CPUPlace()):  # making one in static mode crashes
        window = eager_tensor(np.empty(1), paddle.CPUPlace())
    return window, window.get_tensor()


def allocate(size: int, place: Any) -> Any:
    """So many bytes, left as they are."""
    tensor = core.DenseTensor()
    tensor._set_dims([size])
    tensor._mutable_data(place, core.VarDesc.VarType.UINT8)
    return tensor


def pir_gradients(outputs: list[Any], inputs: list[Any], cotangents: list[Any]) -> list[Any]:
    return paddle.autograd.ir_backward.grad(outputs, inputs, cotangents, allow_unused=True)


@contextlib.contextmanager
def legacy_programs() -> Iterator[None]:
    with paddle.pir_utils.OldIrGuard():
        yield


@contextlib.contextmanager
def without_stacks() -> Iterator[None]:
    """Paddle records the Python stack with every operator, which is slow, and never frees the record."""
    original, traceback.extract_stack = traceback.extract_stack, lambda *_, **__: _NO_STACK
    try:
        yield
    finally:
        traceback.extract_stack = original


@contextlib.contextmanager
def scope() -> Iterator[Any]:
    """Paddle keeps every scope, with its tensors, until told otherwise. No executor may outlive it."""
    variables = core.Scope()
    try:
        yield variables
    finally:
        variables._remove_from_pool()


def fetch(
    program: Any, place: Any, feed: dict[str, Any], wanted: list[Any], by_kernel: bool = False
) -> list[Any]:
    """Run a program once, and keep nothing. Paddle's own executor would stay, threads and all, in a cycle.

    Dense results stay on the device and are read by a plain copy, unless `by_kernel`: a fetch would make
    every result depend on the plugin's `memcpy_d2h`.
    """
    kept = (
        {}
        if by_kernel
        else {at: name for at, value in enumerate(wanted) if (name := _keep(program, value, at))}
    )
    with scope() as variables:
        runner = paddle.static.Executor(place)
        try:
            others = [value for at, value in enumerate(wanted) if at not in kept]
            fetched = iter(runner.run(program, dict(feed), others, scope=variables))
            return [_held(variables, kept[at]) if at in kept else next(fetched) for at in range(len(wanted))]
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # they hold it too
            raise
        finally:
            runner._executor_cache._get_cached_program_and_executor_pir_mode.cache_clear()
            runner._executor_cache.clear()


def refuses_to_keep(error: Exception) -> bool:
    """The executor makes the variables of a few operators in a scope of its own, and says so first."""
    return "Original variable with name" in str(error)


def _keep(program: Any, value: Any, position: int) -> str | None:
    """The name under which a dense result outlives the run."""
    if not isinstance(value, paddle.pir.Value):
        if isinstance(value, str) or value.type != core.VarDesc.VarType.DENSE_TENSOR:
            return None
        value.persistable = True
        return value.name
    if not value.is_dense_tensor_type() or value.get_defining_op().name().startswith("builtin."):
        return None
    shadows = [op for op in value.all_used_ops() if op.name() == "builtin.shadow_output"]
    if value.get_defining_op().name() == "pd_op.data":
        return value.name
    value.persistable = True
    if shadows:
        return shadows[0].attrs()["output_name"]
    with paddle.static.program_guard(program):
        paddle._pir_ops.set_persistable_value(value, f"result_{position}")
    return f"result_{position}"


def _held(variables: Any, name: str) -> Any:
    tensor = variables.find_var(name).get_tensor()
    return dense_array(tensor) if is_filled(tensor) else None


def release_executors() -> None:
    """Those behind `to_static`, which Paddle keeps until the process ends."""
    core.clear_executor_cache()


def release_devices() -> None:
    """What Paddle does as a process ends: the plugin gets to close its driver."""
    for clear in (core.clear_executor_cache, core.clear_kernel_factory, core.clear_device_manager):
        clear()


def has_memory(tensor: Any) -> bool:
    return tensor._is_initialized()


def program_input(name: str, shape: list[int], dtype: np.dtype) -> Any:
    """`paddle.static.data` without its search for the top of the program, which grows with each input."""
    if not paddle.framework.in_pir_mode():
        return paddle.static.data(name, shape, dtype)
    return paddle._pir_ops.data(name, shape, paddle.pir.core.convert_np_dtype_to_dtype_(dtype), core.Place())


def address(dense: Any) -> int:
    return dense._ptr()


def release_free_memory() -> None:
    if hasattr(core, "device_empty_cache"):  # not in Paddle 3.0
        core.device_empty_cache()


def elements(tensor: Any, start: int, stop: int) -> Any:
    """A flat window on a contiguous tensor's memory. No kernel runs, so none can get the offset wrong."""
    flat = tensor._slice(0, tensor.shape[0])
    flat.get_tensor()._set_dims([math.prod(tensor.shape)])
    return flat._slice(start, stop)


def overwrite(tensor: Any, array: np.ndarray, place: Any) -> None:
    """Copy from the host into the memory that the tensor already has."""
    tensor.get_tensor().set(array, place)


def operator_proto(op_type: str) -> Any:
    """The slots and attributes of a legacy operator; None if this Paddle has no such operator."""
    return framework.OpProtoHolder.instance().op_proto_map.get(op_type)


def kernel_name(op_type: str) -> str:
    return core._get_phi_kernel_name(op_type)


def with_legacy_names(kernels: Sequence[str]) -> list[str]:
    """Paddle's black list knows `add` only as `elementwise_add`, and so every kernel that was renamed."""
    forward = framework.OpProtoHolder.instance().op_proto_map
    operators = (f"{name}{ending}" for name in forward for ending in ("", "_grad", "_grad_grad"))
    return [*kernels, *(name for name in operators if kernel_name(name) in kernels)]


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


def operator_protos() -> list[Any]:
    return framework.get_all_op_protos()


def extra_attributes(op_type: str) -> list[str]:
    return list(core.get_op_extra_attrs(op_type))


def kernel_signature(op_type: str, inputs: Any, outputs: Any, attributes: Any) -> list[list[str]]:
    """The slots and attributes in the order of the kernel's arguments: inputs, attributes, outputs."""
    attributes = framework.canonicalize_attrs(attributes, operator_proto(op_type))
    return framework._dygraph_tracer()._get_kernel_signature(op_type, inputs, outputs, attributes)


def legacy_attribute(value: Any) -> Any:
    """`paddle.float32` and its like as a legacy program spells them."""
    return paddle.pir.core.datatype_to_vartype[value] if isinstance(value, core.DataType) else value


def is_filled(tensor: Any) -> bool:
    """Whether a kernel gave this DenseTensor memory, or a shape that needs none."""
    return tensor._is_initialized() or 0 in tensor.shape()


def connect_to_store() -> None:
    """Join the store at PADDLE_MASTER. Rank 0 would open one itself, so it poses as another meanwhile."""
    rank = os.environ["PADDLE_TRAINER_ID"]
    os.environ["PADDLE_TRAINER_ID"] = "1"
    try:
        core.create_or_get_global_tcp_store()
    finally:
        os.environ["PADDLE_TRAINER_ID"] = rank


def allocated_bytes(card: int) -> int:
    """What live tensors hold on a card. `paddle.device.memory_allocated` came after Paddle 3.0."""
    return core.device_memory_stat_current_value("Allocated", card)


def reset_peak_bytes(card: int) -> bool:
    """Whether this Paddle can."""
    if reset := getattr(core, "device_memory_stat_reset_peak_value", None):
        reset("Allocated", card)
    return bool(reset)


def peak_bytes(card: int) -> int:
    return core.device_memory_stat_peak_value("Allocated", card)


def copy_to(tensor: Any, place: Any, blocking: bool = True) -> Any:
    """Always a new tensor of just these elements. `.numpy()` copies the whole buffer behind a view."""
    return tensor._copy_to(place, blocking)


def fetched_by_kernel(tensor: Any) -> Any:
    """A copy on the host, made as a program makes it."""
    return paddle._C_ops.memcpy_d2h(tensor, 0)


def dtype_name(dtype: Any) -> str:
    return paddle.base.data_feeder.convert_dtype(dtype)


def cpu_has_bfloat16() -> bool:
    return core.supports_bfloat16()


def rename_places(rename: Callable[[Any], Any]) -> None:
    """Pass through `rename` every device name that Paddle is given from now on."""
    parse = paddle.device._convert_to_place
    paddle.device._convert_to_place = lambda name: parse(rename(name))


def operator_table() -> Any:
    """The module through which Paddle's Python code reaches its operators."""
    return paddle._C_ops


@functools.cache
def operator_names() -> frozenset[str]:
    return frozenset(name for name in dir(core.eager.ops) if name[0] != "_" and name != "legacy")


def opaque_entries() -> list[tuple[Any, str, str]]:
    """The other functions that launch kernels: the owner and name of each, and what it runs."""
    legacy = [name for name in dir(core.eager.ops.legacy) if name[0] != "_" and "core_ops" not in name]
    return [
        *((paddle._legacy_C_ops, name, "a legacy operator") for name in legacy),
        (paddle._C_ops, "_run_custom_op", "a custom operator"),
        (core.eager, "_run_custom_op", "a custom operator"),
    ]


def backward_entries() -> list[tuple[Any, str]]:
    """Those behind `Tensor.backward` and `paddle.grad`. Each takes first what is differentiated."""
    return [(core.eager, "run_backward"), (core.eager, "run_partial_grad")]


def static_function() -> tuple[type, Callable[..., Any]]:
    """The class of what `to_static` returns, and its method that runs the function eagerly."""
    kind = paddle.jit.dy2static.program_translator.StaticFunction
    return kind, kind._call_dygraph_function


def before_gradient(tensor: Any, hook: Callable[[Any], None]) -> None:
    tensor._register_grad_hook(hook)


def backward_node(tensor: Any) -> Any:
    """`tensor.grad_fn`, which in some releases keeps the node, and all that it has saved, for ever."""
    if (node := tensor.grad_fn) is not None and _leaks_nodes():
        ctypes.pythonapi.Py_DecRef(ctypes.py_object(node))
    return node


@functools.cache
def _leaks_nodes() -> bool:
    leaf = eager_tensor(np.ones(1, np.float32), paddle.CPUPlace())
    leaf.stop_gradient = False
    with paddle.set_grad_enabled(True):
        result = _PassOn.apply(leaf)
    node, ordinary = result.grad_fn, object()
    return node is not None and sys.getrefcount(node) == sys.getrefcount(ordinary) + 1


class _PassOn(paddle.autograd.PyLayer):
    """Makes a node of the backward graph without a kernel."""

    @staticmethod
    def forward(_: Any, tensor: Any) -> Any:
        return eager_tensor(np.ones(1, np.float32), paddle.CPUPlace())

    @staticmethod
    def backward(_: Any, gradient: Any) -> Any:
        return gradient


def after_gradient(node: Any, hook: Callable[[Any], None]) -> bool:
    """Show the hook what a node of the backward graph returns. False if this Paddle cannot."""

    def shown(gradients: Any, upstream: Any) -> Any:
        # Paddle never frees these arguments. They are handles of their own, and it has done with the last.
        while _shown_gradients:
            _shown_gradients.pop()._clear()
        hook(gradients)
        _shown_gradients.extend(each for each in (*gradients, *upstream) if isinstance(each, paddle.Tensor))
        return gradients

    if can := hasattr(node, "_register_post_hook"):
        node._register_post_hook(shown)
    return can


def offset(tensor: Any) -> int:
    """Of a view in its buffer, in bytes."""
    return tensor._offset()


def amp_state() -> tuple[str, str, bool] | None:
    """Under `auto_cast`: the level, the dtype, and whether operands of mixed dtypes are promoted."""
    tracer = framework._dygraph_tracer()
    if tracer._amp_level == core.AmpLevel.O0:
        return None
    return tracer._amp_level.name, tracer._amp_dtype, tracer._use_promote


def amp_lists() -> tuple[set[str], set[str]]:
    """By their legacy names, the operators that run in half precision, and those that run in float32."""
    return framework._dygraph_tracer()._get_amp_op_list()


@contextlib.contextmanager
def without_amp() -> Iterator[None]:
    tracer = framework._dygraph_tracer()
    level, tracer._amp_level = tracer._amp_level, core.AmpLevel.O0
    try:
        yield
    finally:
        tracer._amp_level = level


def amp_on_the_cpu() -> list[tuple[Any, str, Any]]:
    """What to set, by owner and name, so that `paddle.amp` takes the CPU for a plugin's device."""
    place = types.SimpleNamespace(is_gpu_place=bool, is_xpu_place=bool, is_custom_place=lambda: True)

    class Tracer:
        def __getattr__(self, name: str) -> Any:
            return place if name == "_expected_place" else getattr(framework._dygraph_tracer(), name)

        def __setattr__(self, name: str, value: Any) -> None:
            setattr(framework._dygraph_tracer(), name, value)

    casting, scaling = (sys.modules[f"paddle.amp.{name}"] for name in ("auto_cast", "grad_scaler"))
    return [
        (casting, "_dygraph_tracer", Tracer),
        (scaling, "_dygraph_tracer", Tracer),
        (casting, "_is_custom_device_bfloat16_supported", lambda: True),
    ]


def saved_program(path: Path, weights: Path, executor: Any) -> Any:
    """A saved inference model of either format, in PIR. Its parameters go into the current scope."""
    named = {"model_filename": path.name, "params_filename": weights.name if weights.exists() else None}
    if path.suffix == ".json":
        return paddle.static.load_inference_model(str(path.with_suffix("")), executor)[0]
    with legacy_programs():
        program = paddle.static.load_inference_model(str(path.parent), executor, **named)[0]
    return paddle.pir.translate_to_pir(program.desc)


def held(variables: Any, name: str) -> np.ndarray | None:
    """The values of a variable in a scope, if it has any."""
    tensor = (variable := variables.find_var(name)) and variable.get_tensor()
    return np.array(tensor) if tensor and tensor._is_initialized() else None


def is_place(value: Any) -> bool:
    return isinstance(value, (core.Place, paddle.CPUPlace, paddle.CustomPlace))


def is_dtype(value: Any) -> bool:
    return isinstance(value, (core.DataType, core.VarDesc.VarType))


def current_place() -> Any:
    return framework._current_expected_place_()


def flag(name: str) -> Any:
    return core.globals()[name]


def uses_pir() -> bool:
    return flag(_PIR)


def use_pir(wanted: bool) -> None:
    if uses_pir() != wanted:
        paddle.set_flags({_PIR: wanted})
        (paddle.pir_utils._switch_to_pir_ if wanted else paddle.pir_utils._switch_to_old_ir_)()


@functools.cache
def _flag_names() -> list[str]:
    flags = core.globals()
    return list(filter(flags.is_public, flags.keys()))


def _flags() -> dict[str, Any]:
    flags = core.globals()
    return {name: flags[name] for name in _flag_names()}


def _programs() -> tuple[Any, ...]:
    legacy = framework._main_program_, framework._startup_program_
    return *legacy, paddle.pir.core._main_program_, paddle.pir.core._startup_program_


@dataclass(frozen=True)
class Globals:
    """`Globals()` takes a snapshot of Paddle's modes, flags and defaults."""

    is_dynamic: bool = field(default_factory=paddle.in_dynamic_mode)
    place: Any = field(default_factory=lambda: framework._current_expected_place_())
    dtype: str = field(default_factory=paddle.get_default_dtype)
    has_grad: bool = field(default_factory=paddle.is_grad_enabled)
    flags: dict[str, Any] = field(default_factory=_flags)
    programs: tuple[Any, ...] = field(default_factory=_programs)
    scope: Any = field(default_factory=lambda: executor.global_scope())
    names: Any = field(default_factory=lambda: unique_name.generator)

    def emptied(self) -> Globals:
        """The same settings, with programs, variables and names of its own."""
        programs = framework.Program(), framework.Program(), paddle.pir.Program(), paddle.pir.Program()
        return replace(self, programs=programs, scope=core.Scope(), names=unique_name.UniqueNameGenerator())

    def restore(self) -> None:
        use_pir(self.flags[_PIR])
        for name, value in _flags().items():
            if self.flags[name] != value:
                core.globals()[name] = self.flags[name]
        (paddle.disable_static if self.is_dynamic else paddle.enable_static)()
        framework._set_expected_place(self.place)
        paddle.set_default_dtype(self.dtype)
        core._set_has_grad(self.has_grad)
        framework._main_program_, framework._startup_program_, main, startup = self.programs
        paddle.pir.core.switch_main_program(main)
        paddle.pir.core.switch_startup_program(startup)
        executor._switch_scope(self.scope)
        unique_name.switch(self.names)
