"""`fluid.optimizer`: Paddle 3's optimizers under fluid's keywords."""

from __future__ import annotations

from typing import Any

import paddle

_RENAMED = {"parameter_list": "parameters", "regularization": "weight_decay"}
# They chose a memory layout, and did not change the result.
_DROPPED = ("use_global_beta_pow", "flatten_param_grads", "align_size")


def __getattr__(name: str) -> Any:
    modern = getattr(paddle.optimizer, name.removesuffix("Optimizer") or name)
    if not isinstance(modern, type):
        raise AttributeError(name)

    def __init__(self: Any, *args: Any, **keywords: Any) -> None:
        kept = {_RENAMED.get(key, key): value for key, value in keywords.items() if key not in _DROPPED}
        modern.__init__(self, *args, **kept)  # type: ignore[misc]

    def minimize(
        self: Any, loss: Any, startup_program: Any = None, parameter_list: Any = None, no_grad_set: Any = None
    ) -> Any:
        return modern.minimize(self, loss, startup_program, parameter_list, no_grad_set)  # type: ignore[attr-defined]

    members = {
        "__init__": __init__,
        "minimize": minimize,
        "clear_gradients": getattr(modern, "clear_grad", None),
    }
    globals()[name] = type(name, (modern,), members)
    return globals()[name]
