"""Build, run and load static programs."""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from op_test_base.backend.internals.tensors import dense_array, is_filled, twin

import paddle
from paddle.base import core

_NO_STACK = traceback.StackSummary()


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
    program: Any,
    place: Any,
    feed: dict[str, Any],
    wanted: list[Any],
    by_kernel: bool = False,
    persistent: dict[str, Any] | None = None,
) -> list[Any]:
    """Run a program once, and keep nothing. Paddle's own executor would stay, threads and all, in a cycle.

    Dense results stay on the device and are read by a plain copy, unless `by_kernel`: a fetch would make
    every result depend on the plugin's `memcpy_d2h`.
    `persistent` has arrays for the scope, and gets their new values.
    """
    kept = (
        {}
        if by_kernel
        else {at: name for at, value in enumerate(wanted) if (name := _keep(program, value, at))}
    )
    with scope() as variables:
        runner = paddle.static.Executor(place)
        for name, array in (persistent or {}).items():
            variables.var(name).get_tensor().set(array, place)
        try:
            others = [value for at, value in enumerate(wanted) if at not in kept]
            fetched = iter(runner.run(program, dict(feed), others, scope=variables))
            for name in persistent or ():
                persistent[name] = _held(variables, name)  # type: ignore[index]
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


def program_input(name: str, shape: list[int], dtype: np.dtype) -> Any:
    """`paddle.static.data` without its search for the top of the program, which grows with each input."""
    if not paddle.framework.in_pir_mode():
        return paddle.static.data(name, shape, dtype)
    return paddle._pir_ops.data(name, shape, paddle.pir.core.convert_np_dtype_to_dtype_(dtype), core.Place())


def static_function() -> tuple[type, Callable[..., Any]]:
    """The class of what `to_static` returns, and its method that runs the function eagerly."""
    kind = paddle.jit.dy2static.program_translator.StaticFunction
    return kind, kind._call_dygraph_function


def saved_program(path: Path, weights: Path, executor: Any) -> Any:
    """A saved inference model of either format, in PIR. Its parameters go into the current scope."""
    named = {"model_filename": path.name, "params_filename": weights.name if weights.exists() else None}
    if path.suffix == ".json":
        return paddle.static.load_inference_model(str(path.with_suffix("")), executor)[0]
    with legacy_programs():
        program = paddle.static.load_inference_model(str(path.parent), executor, **named)[0]
    return paddle.pir.translate_to_pir(program.desc)


def as_pir(program: Any, feed: dict[str, Any], wanted: list[Any]) -> tuple[Any, list[Any]]:
    """What an executor was given, as a program in PIR with the values that are fetched from it."""
    if isinstance(program, paddle.pir.Program):
        results = (each for op in program.global_block().ops for each in op.results() if each.initialized())
        named = {each.name: each for each in results if each.has_name} if str in map(type, wanted) else {}
        return program, [named[each] if isinstance(each, str) else each for each in wanted]
    with legacy_programs():
        whole = paddle.base.executor._add_feed_fetch_ops(program, feed, wanted, "feed", "fetch", True)
    translated = paddle.pir.translate_to_pir(whole.desc)
    return translated, fetched_values(translated)


def uncompiled(program: Any) -> Any:
    return program._program if isinstance(program, paddle.static.CompiledProgram) else program


def fetched_values(program: Any) -> list[Any]:
    fetches = (op for op in program.global_block().ops if op.name() == "pd_op.fetch")
    return [op.operand_source(0) for op in sorted(fetches, key=lambda op: op.attrs()["col"])]


def scheduled_rate(program: Any) -> dict[str, float]:
    """By the name of its variable, the learning rate that an executor would set before this run."""
    if not (scheduler := getattr(program, "lr_scheduler", None)):
        return {}
    return {getattr(program, "lr_name", None) or scheduler._var_name: scheduler()}


def loaded_layer_entries() -> list[Any]:
    """The modules whose function `_run_dygraph(layer, inputs, holder)` runs a method of a loaded layer."""
    return [paddle.jit.pir_translated_layer, paddle.jit.translated_layer]


def loaded_program(layer: Any, holder: Any) -> tuple[Any, list[str], dict[str, Any], list[Any]]:
    """Of such a method: its program, the names of its inputs, its parameters, and what is to be fetched."""
    tensors = {**layer._parameters, **layer._buffers}
    parameters = {name: tensors[own] for name, own in layer._persistable_var_name_dict.items()}
    if isinstance(holder.infer_program, paddle.pir.Program):
        renamed = {name: parameters[holder._suffix_varname_dict[name]] for name in holder.persistable_names}
        return holder.infer_program, [each.name for each in holder.input_vars], renamed, holder.output_vars
    inputs, outputs = ([each.name() for each in side] for side in (holder.input_descs, holder.output_descs))
    with legacy_programs():
        desc = holder.infer_program if layer._is_test else holder.forward_program
        program = paddle.jit.translated_layer._build_program_by_desc(core.ProgramDesc(desc))
    return program, inputs, parameters, outputs


def predictor_class() -> type:
    return core.PaddleInferPredictor


def in_scope(variables: Any, name: str) -> Any:
    """A tensor on the memory of a variable in a scope, if that has any."""
    dense = (variable := variables.find_var(name)) and variable.get_tensor()
    return twin(dense) if dense and dense._is_initialized() else None


def held(variables: Any, name: str) -> np.ndarray | None:
    """The values of a variable in a scope, if it has any."""
    tensor = (variable := variables.find_var(name)) and variable.get_tensor()
    return np.array(tensor) if tensor and tensor._is_initialized() else None
