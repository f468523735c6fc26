"""The state of automatic mixed precision."""

from __future__ import annotations

import contextlib
import sys
import types
from collections.abc import Iterator
from typing import Any

import paddle
from paddle.base import core, framework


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


def gradient_widener() -> tuple[Any, str]:
    """The owner and name of what casts the gradients of parameters to float32, for `master_grad`."""
    return core.eager, "set_master_grads"


def widen_gradients(parameters: list[Any]) -> None:
    """As that does, but through the operator's own function."""
    for gradient in (each._grad_ivar() for each in parameters):
        is_half = gradient is not None and gradient.dtype in (paddle.float16, paddle.bfloat16)
        if is_half and gradient.is_dense() and gradient._is_initialized():
            with paddle.no_grad():
                widened = paddle.cast(gradient, "float32")
            gradient.get_tensor()._share_data_with(widened.get_tensor())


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
