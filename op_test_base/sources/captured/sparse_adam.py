"""Other right results of Adam on a sparse gradient, where Paddle's CPU departs from its own dense kernel.

It corrects the bias with the next step's powers, and places epsilon otherwise in rows without a gradient.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from op_test_base.backend import internals, signatures
from op_test_base.backend.tensors import overwrite, to_device, to_host
from op_test_base.capture.invocation import Invocation, outputs_of
from op_test_base.operators import facts

_STATE = ("param", "moment1", "moment2", "moment2_max", "master_param")


def other_readings(invocation: Invocation) -> list[Invocation]:
    is_sparse = any(isinstance(each, dict) and "rows" in each for each in invocation.args)
    if not is_sparse or signatures.stem(invocation.op) not in facts.ADAM:
        return []
    parts = invocation.op, invocation.args, invocation.kwargs, invocation.constants
    return [_WithPresentPowers(*parts), _AsDense(*parts)]


@dataclass
class _WithPresentPowers(Invocation):
    def apply(self, tensors: Sequence[Any], retype: Mapping[str, str] | None = None) -> list[Any]:
        given = signatures.named(self.op, *self.arguments(tensors, retype))
        result = signatures.function(self.op)(*(given | {"use_global_beta_pow": True}).values())
        for name in () if given["use_global_beta_pow"] else ("beta1", "beta2"):
            power = to_host(given[f"{name}_pow"])
            overwrite(given[f"{name}_pow"], (power * float(given[name])).astype(power.dtype))
        return outputs_of(self.op, [], result)


@dataclass
class _AsDense(Invocation):
    def apply(self, tensors: Sequence[Any], retype: Mapping[str, str] | None = None) -> list[Any]:
        given = signatures.named(self.op, *self.arguments(tensors, retype))
        _, rows, height = internals.tensors.rows_of(given["grad"])
        idle = np.setdiff1d(np.arange(height), rows)
        before = {
            name: to_host(given[name])
            for name in _STATE
            if given["lazy_mode"] and given.get(name) is not None
        }
        dense = to_device(to_host(given["grad"]), given["param"].place)
        result = signatures.function(self.op)(*(given | {"grad": dense}).values())
        for name, old in before.items():
            new = to_host(given[name])
            new[idle] = old[idle]
            overwrite(given[name], new)
        return outputs_of(self.op, [], result)
