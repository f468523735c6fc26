"""An optimizer's step with master weights, on Paddle's CPU, whose kernels would leave those untouched."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from op_test_base.backend import signatures
from op_test_base.core.call import flatten

import paddle

_PARAMETER_OF = {"master_param": "param", "master_params": "params"}


def positions(op: str, args: list[Any]) -> list[tuple[int, int]]:
    """Among the tensors of a recorded call, each parameter and the master weight that it is rounded from."""
    given = signatures.named(op, args, {})
    return [
        (parameter["tensor"], master["tensor"])
        for name in _PARAMETER_OF.keys() & given.keys()
        for parameter, master in zip(flatten(given[_PARAMETER_OF[name]]), flatten(given[name]))
        if master and "tensor" in master
    ]


def step(op: str, function: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]) -> Any:
    """Update the master weights as if they were the parameters, and copy them into those."""
    given = dict(zip(signatures.parameters(op), args))
    name = next((name for name in _PARAMETER_OF if given.get(name) is not None), None)
    is_skipped = given.get("skip_update") is not None and bool(given["skip_update"])
    if name is None or not given.get("multi_precision") or is_skipped:
        return function(*args, **kwargs)
    masters, parameters = given[name], given[_PARAMETER_OF[name]]
    changed = given | {_PARAMETER_OF[name]: masters, name: None, "multi_precision": False}
    _, *states, _ = function(*changed.values(), **kwargs)
    with paddle.no_grad():
        for master, parameter in zip(flatten(masters), flatten(parameters)):
            paddle.assign(master.astype(parameter.dtype), parameter)
    return parameters, *states, masters
