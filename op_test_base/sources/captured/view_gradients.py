"""For the gradient of a partial view, Paddle fills a tensor and copies into it, and logs neither kernel."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from op_test_base.backend import Device
from op_test_base.backend.errors import Caught
from op_test_base.backend.modes.guards import dygraph_on
from op_test_base.backend.tensors import to_device, to_host
from op_test_base.backend.trace import Trace
from op_test_base.operators import facts


def kernel_at_fault(device: Device, shapes: Sequence[Sequence[int]], dtype: np.dtype) -> str:
    """Of the two, for a failure that repeats. The one that fills can be tried alone."""
    with Caught(), Trace(is_on=False), dygraph_on(device):
        if not any(
            to_host(to_device(np.ones(each, dtype), device.place).fill_(0.0)).any() for each in shapes
        ):
            return facts.WRITES_INTO_VIEWS
    return (
        facts.FILLS_AROUND_VIEWS
        if device.has(facts.FILLS_AROUND_VIEWS, dtype.name)
        else facts.WRITES_INTO_VIEWS
    )
