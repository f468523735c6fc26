"""The kernels and operators that are registered."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from typing import Any

import paddle
from paddle.base import core, framework

# The CPU registers these only to raise that they need a card.
_PLACEHOLDERS = """batch_fc c_split correlation cudnn_lstm decode_jpeg distributed_fused_lamb_init
    fused_seqpool_cvm fused_seqpool_cvm_grad fused_softmax_mask_upper_triangle margin_cross_entropy
    rank_attention"""
CPU_PLACEHOLDERS = frozenset(_PLACEHOLDERS.split())
# It clears four bytes for each element, whatever the dtype, and so corrupts the heap in float16.
OVERRUNS_ON_THE_CPU = "c_embedding_grad"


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


def kernel_name(op_type: str) -> str:
    return core._get_phi_kernel_name(op_type)


def with_legacy_names(kernels: Sequence[str]) -> list[str]:
    """Paddle's black list knows `add` only as `elementwise_add`, and so every kernel that was renamed."""
    forward = framework.OpProtoHolder.instance().op_proto_map
    operators = (f"{name}{ending}" for name in forward for ending in ("", "_grad", "_grad_grad"))
    return [*kernels, *(name for name in operators if kernel_name(name) in kernels)]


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
