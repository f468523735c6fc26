"""Which of the private names in use a build of Paddle lacks."""

from __future__ import annotations

import functools
from typing import Any

from op_test_base.backend.internals.native import missing_from_glog
from op_test_base.core.errors import SetupError

import paddle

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
        CommContextManager.create_xccl_comm_context
        _get_all_register_op_kernels AmpLevel
        eager.run_backward eager.run_partial_grad GradNodeBase._register_post_hook
        device_memory_stat_peak_value default_cpu_generator PaddleInferPredictor ProgramDesc
        eager.set_master_grads eager._add_backward_final_hook
        Tracer._amp_level Tracer._amp_dtype Tracer._use_promote Tracer._get_amp_op_list""",
    "jit.dy2static.program_translator": "StaticFunction._call_dygraph_function",
    "jit": """pir_translated_layer._run_dygraph translated_layer._run_dygraph
        translated_layer._build_program_by_desc""",
    "base": "data_feeder.convert_dtype framework.get_all_op_protos executor._add_feed_fetch_ops",
    "Tensor": "_copy_to _slice _offset _clear _register_grad_hook _grad_ivar",
    "_C_ops": "memcpy_d2h _run_custom_op",
    "_legacy_C_ops": "run_program",
}


def missing() -> list[str]:
    return _absent(_NEEDED) + _absent(_WANTED)


def require() -> None:
    if absent := missing_from_glog() + _absent(_NEEDED):
        raise SetupError(f"Paddle {paddle.__version__} lacks what the checks need: {', '.join(absent)}")


def _absent(table: dict[str, str]) -> list[str]:
    def step(owner: Any, part: str) -> Any:
        found = getattr(owner, part.removesuffix("()"), None)
        return found() if found and part.endswith("()") else found

    names = [f"{owner}.{name}" for owner, members in table.items() for name in members.split()]
    return [f"paddle.{name}" for name in names if functools.reduce(step, name.split("."), paddle) is None]
