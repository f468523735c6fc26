"""Keep a model's run on the device comparable with its run on the CPU, where it draws random numbers."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from op_test_base import dtypes
from op_test_base.backend import cpu, internals, signatures
from op_test_base.backend.errors import Caught
from op_test_base.backend.modes.guards import dygraph_on
from op_test_base.backend.tensors import overwrite, to_device, to_host
from op_test_base.capture import precision
from op_test_base.capture.invocation import Invocation
from op_test_base.capture.watcher import ModelCall
from op_test_base.core.call import Call, flatten
from op_test_base.oracle.compare import Expected
from op_test_base.sources.captured.random_operators import rate_and_scale

import paddle


@contextlib.contextmanager
def cpu_generator_kept(is_random: bool) -> Iterator[None]:
    """Only the draws that stand in for the device's may move it, or it would leave the CPU's run."""
    state = paddle.get_rng_state("cpu") if is_random else None
    try:
        yield
    finally:
        if state:
            paddle.set_rng_state(state, "cpu")


@dataclass
class Masks:
    """What a dropout kept on the device, and what the model went on with. A mask's format is the plugin's."""

    scale: float
    on_device: np.ndarray
    on_cpu: np.ndarray
    is_telling: np.ndarray  # where the result shows whether the element was kept

    def held_to(self, call: Call) -> Call:
        """The call, with the gradient that follows from the device's own mask."""
        usual, upstream = call.gradients[0], call.case.cotangents[0]
        assert isinstance(usual, Expected) and upstream is not None
        values = dtypes.widen(upstream) * self.scale * self.on_device
        gradient = Expected(usual.shape, usual.dtype, values, usual.rule, undecided=~self.is_telling)
        return replace(call, find_gradients=lambda: {0: gradient})

    def redo(self, upstream: Any, gradient: Any) -> None:
        overwrite(gradient, dtypes.narrow(dtypes.widen(upstream) * self.scale * self.on_cpu, upstream.dtype))


def follow_the_cpu(made: ModelCall, arrays: Sequence[np.ndarray], got: Sequence[Any]) -> Masks | None:
    """Put the CPU's draw in the place of the device's, so that the two runs of a model stay comparable."""
    invocation, is_dropout = made.invocation, signatures.stem(made.invocation.op) == "dropout"
    # Of a dropout, only a result for ones shows the whole mask.
    given = [np.ones_like(arrays[0]), *arrays[1:]] if is_dropout else arrays
    with Caught() as caught, dygraph_on(cpu()):
        drawn = _on_cpu(invocation, [to_device(array, cpu().place) for array in given])
    if caught.error:  # the CPU lacks it, so it has no run to follow
        return None
    if not is_dropout:
        # With a gradient, the device's backward pass would go by its own draw.
        for tensor, array in zip(() if made.sources else made.outputs, drawn):
            if tensor is not None and array is not None and list(array.shape) == tensor.shape:
                overwrite(tensor, array)
        return None
    scale, kept = rate_and_scale(invocation, arrays)[1], drawn[0] != 0
    overwrite(made.outputs[0], dtypes.narrow(dtypes.widen(arrays[0]) * scale * kept, got[0].dtype))
    return Masks(scale, got[0] != 0, kept, arrays[0] != 0)


def _on_cpu(invocation: Invocation, tensors: list[Any]) -> list[Any]:
    if half := precision.imitated_half(invocation, tensors):
        results = flatten(precision.in_single(invocation, signatures.function(invocation.op), tensors, half))
    else:
        results = invocation.apply(tensors)
    return [
        to_host(each) if isinstance(each, paddle.Tensor) and internals.tensors.has_memory(each) else None
        for each in results
    ]
