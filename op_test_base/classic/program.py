"""Run a Call as a legacy program: through an executor to be judged, or directly to serve as a reference."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from op_test_base import dtypes
from op_test_base.classic.call import Call, Named
from op_test_base.device import Device, internals
from op_test_base.device import trace as witness
from op_test_base.device.memory import Fence, poison_free_memory
from op_test_base.device.tensors import to_host, to_paddle
from op_test_base.records.case import Observation

import paddle

__unittest = __tracebackhide__ = True

FIXED, FREE = "legacy", "legacy with -1"
# A kernel sees the real sizes whatever the graph declared, so a large call is not made a second time.
_LARGEST_FREE = 1 << 16
_LARGEST_FENCED = 1 << 20
_GRAD = "@GRAD"


@dataclass(frozen=True)
class Backward:
    """Which gradients to compute, and from what."""

    wrt: Sequence[int]  # positions of inputs
    upstream: Sequence[np.ndarray | None] = ()  # for each output; None where there is no such tensor
    without: Collection[str] = ()  # names of inputs whose gradient the kernel must not be asked for


@dataclass
class Result(Observation):
    lods: list[Any] = field(default_factory=list)


class Graph:
    """A Call's operators in a block. With `free`, the leading dimension of its first input is -1."""

    def __init__(self, block: Any, call: Call, backward: Backward | None = None, free: bool = False) -> None:
        self._block, self._prefix = block, "free." * free
        inputs: dict[str, list[Any]] = {}
        self.input_names = [self._prefix + tensor.name for tensor in call.inputs]
        for position, (name, tensor) in enumerate(zip(self.input_names, call.inputs)):
            shape = [-1, *tensor.array.shape[1:]] if free and not position else tensor.array.shape
            inputs.setdefault(tensor.slot, []).append(self._variable(name, tensor, shape))
        outputs: dict[str, list[Any]] = {}
        self.output_names = [self._prefix + tensor.name for tensor in call.outputs]
        for name, tensor in zip(self.output_names, call.outputs):
            outputs.setdefault(tensor.slot, []).append(self._variable(name, tensor, None))
        for slot in internals.operator_proto(call.op_type).outputs:
            if slot.name not in outputs and not slot.dispensable:
                outputs[slot.name] = [block.create_var(name=self._prefix + slot.name, dtype="float32")]
        self.operator = block.append_op(
            type=call.op_type, inputs=inputs, outputs=outputs, attrs=dict(call.attributes)
        )
        self.backward: list[Any] = []
        if backward:
            without = {self._prefix + name for name in backward.without}
            self.backward = internals.gradient_operators(self.operator, without)

    def _variable(self, name: str, tensor: Named, shape: Sequence[int] | None) -> Any:
        if self._block.has_var(name):  # an output that updates an input, or one tensor given twice
            return self._block.var(name)
        dtype = to_paddle(tensor.array).dtype if tensor.array.dtype.name in dtypes.ALL else "float32"
        return self._block.create_var(name=name, dtype=dtype, shape=shape, lod_level=len(tensor.lod))

    def append_backward(self, upstream: Sequence[np.ndarray | None]) -> dict[str, np.ndarray]:
        """Returns the upstream gradients to feed. They come from NumPy, so no helper kernel takes part."""
        read = {name for description in self.backward for name in description.input_arg_names()}
        feed = {
            name + _GRAD: array
            for name, array in zip(self.output_names, upstream)
            if array is not None and name + _GRAD in read
        }
        for name, array in feed.items():
            self._block.create_var(name=name, dtype=to_paddle(array).dtype, shape=array.shape)
        for description in self.backward:
            for name in _variables(description):
                if not self._block.has_var(name):
                    self._block.create_var(name=name, dtype="float32")
            internals.append_description(self._block, description)
        return feed

    def gradient_names(self, wrt: Sequence[int]) -> list[str | None]:
        written = {name for description in self.backward for name in description.output_arg_names()}
        names = [self.input_names[position] + _GRAD for position in wrt]
        return [name if name in written else None for name in names]


class Program:
    """The Call with fixed dimensions and, where Paddle can infer its shapes so, with a -1 as well."""

    def __init__(self, call: Call, backward: Backward | None = None, with_free: bool = True) -> None:
        self._call, self._backward = call, backward
        first = call.arrays[:1]
        with_free &= any(array.ndim and array.size for array in first)
        with_free &= sum(tensor.array.size for tensor in (*call.inputs, *call.outputs)) <= _LARGEST_FREE
        with internals.legacy_programs(), internals.without_stacks():
            try:
                self._build([FIXED, FREE] if with_free else [FIXED])
            except Exception:
                if not with_free:
                    raise
                self._build([FIXED])

    def _build(self, modes: list[str]) -> None:
        self._main = paddle.static.Program()
        block = self._main.global_block()
        self._graphs = {mode: Graph(block, self._call, self._backward, mode == FREE) for mode in modes}
        self._upstream: dict[str, np.ndarray] = {}
        if self._backward:
            for graph in self._graphs.values():
                self._upstream.update(graph.append_backward(self._backward.upstream))
        for variable in block.vars.values():
            variable.persistable = True

    @property
    def tested_operators(self) -> set[str]:
        backward = self._graphs[FIXED].backward
        return {description.type() for description in backward} if self._backward else {self._call.op_type}

    def run(self, device: Device, launches: list[witness.Launch], wanted: Sequence[int]) -> dict[str, Result]:
        """The outputs at the `wanted` positions and the gradients, for each mode."""
        if not device.is_cpu:
            poison_free_memory(device.place)
        with internals.scope() as scope:
            return self._run_in(scope, device, launches, wanted)

    def _run_in(
        self, scope: Any, device: Device, launches: list[witness.Launch], wanted: Sequence[int]
    ) -> dict[str, Result]:
        call, wrt = self._call, self._backward.wrt if self._backward else ()
        # Variables that persist in the scope spare the executor a feed or fetch operator for each.
        for name, array in self._upstream.items():
            _set(scope, name, array, (), device.place)
        for graph in self._graphs.values():
            for name, tensor in zip(graph.input_names, call.inputs):
                _set(scope, name, tensor.array, tensor.lod, device.place)
        sizes = [call.inputs[position].array.nbytes for position in wrt]
        sizes += [call.outputs[position].array.nbytes for position in wanted]
        fence = Fence([size for size in sizes if size <= _LARGEST_FENCED and not device.is_cpu], device.place)
        with internals.legacy_programs(), witness.watch(launches, "legacy"):
            internals.execute(self._main, device.place, scope)
        results = {mode: self._read(graph, scope, wanted, wrt) for mode, graph in self._graphs.items()}
        if not fence.is_intact():
            results[FIXED].damaged.append("a tensor next to its result in memory")
        return results

    def _read(self, graph: Graph, scope: Any, wanted: Sequence[int], wrt: Sequence[int]) -> Result:
        outputs = [
            _tensor(scope, name if at in wanted else None) for at, name in enumerate(graph.output_names)
        ]
        gradients = [_array(_tensor(scope, name)) for name in graph.gradient_names(wrt)]
        damaged = [
            f"input {tensor.name}"
            for name, tensor in zip(graph.input_names, self._call.inputs)
            if name not in graph.output_names and not _holds(_tensor(scope, name), tensor.array)
        ]
        lods = [[np.diff(level).tolist() for level in tensor.lod()] if tensor else [] for tensor in outputs]
        return Result(list(map(_array, outputs)), dict(zip(wrt, gradients)), damaged, lods=lods)


class Direct:
    """A Call as a function of its input arrays. A run costs a twentieth of an executor's start."""

    def __init__(self, call: Call, place: Any, backward: Backward | None = None) -> None:
        self._call, self._place, self._wrt = call, place, backward.wrt if backward else ()
        with internals.legacy_programs(), internals.without_stacks():
            self._program = paddle.static.Program()  # owns the descriptions
            self._graph = Graph(self._program.global_block(), call, backward)
        descriptions = [self._graph.operator.desc, *self._graph.backward]
        self._names = {name for description in descriptions for name in _variables(description)}
        self._forward, *self._backward = map(internals.runnable, descriptions)

    def forward(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray | None]:
        with internals.scope() as scope:
            self._run_forward(scope, arrays)
            return [_array(_tensor(scope, name)) for name in self._graph.output_names]

    def gradients(
        self, arrays: Sequence[np.ndarray], upstream: Sequence[np.ndarray | None]
    ) -> list[np.ndarray | None]:
        with internals.scope() as scope:
            self._run_forward(scope, arrays)
            for name, array in zip(self._graph.output_names, upstream):
                if array is not None:
                    _set(scope, name + _GRAD, array, (), self._place)
            for operator in self._backward:
                operator.run(scope, self._place)
            names = self._graph.gradient_names(self._wrt)
            return [_array(_tensor(scope, name)) for name in names]

    def _run_forward(self, scope: Any, arrays: Sequence[np.ndarray]) -> None:
        for name in self._names:
            scope.var(name).get_tensor()
        for tensor, array in zip(self._call.inputs, arrays):
            _set(scope, tensor.name, array, tensor.lod, self._place)
        self._forward.run(scope, self._place)


def _variables(description: Any) -> list[str]:
    names = [*description.input_arg_names(), *description.output_arg_names()]
    return [name for name in names if name != "@EMPTY@"]


def _tensor(scope: Any, name: str | None) -> Any:
    return scope.var(name).get_tensor() if name else None


def _set(scope: Any, name: str, array: np.ndarray, lod: Sequence[Sequence[int]], place: Any) -> None:
    tensor = _tensor(scope, name)
    tensor.set(to_paddle(array), place)
    if lod:
        tensor.set_recursive_sequence_lengths(lod)


def _holds(tensor: Any, array: np.ndarray) -> bool:
    """Bit for bit. A kernel may take over an input's memory, which leaves nothing to compare."""
    held = _array(tensor)
    return held is None or (held.nbytes == array.nbytes and np.array_equal(_words(held), _words(array)))


def _words(array: np.ndarray) -> np.ndarray:
    return np.ravel(array).view(np.uint8 if array.nbytes % 8 else np.uint64)


def _array(tensor: Any) -> np.ndarray | None:
    return to_host(tensor) if tensor is not None and internals.is_filled(tensor) else None
