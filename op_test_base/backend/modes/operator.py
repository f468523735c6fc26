"""Run a classic test's operator: through an executor to be judged, or directly to serve as a reference."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from op_test_base import dtypes
from op_test_base.backend import Device, internals
from op_test_base.backend.memory import LARGEST_GUARDED, Embedded, GuardBands, poison_free_memory
from op_test_base.backend.modes.guards import dygraph_on, stride_kernels
from op_test_base.backend.tensors import to_host, to_paddle
from op_test_base.backend.trace import Trace
from op_test_base.core.call import Case, Observation
from op_test_base.core.legacy_operator import LegacyOperator, Named
from op_test_base.core.variant import Variant
from op_test_base.core.vocabulary import Layout, Mode

import paddle

__unittest = __tracebackhide__ = True

_GRAD = "@GRAD"


class Graph:
    """An operator and its backward ones in a block. With `free`, its first input's first axis is -1."""

    def __init__(
        self, block: Any, call: LegacyOperator, backward: bool, prefix: str = "", free: bool = False
    ) -> None:
        self._block, self._prefix = block, prefix
        inputs: dict[str, list[Any]] = {}
        self.input_names = [self._prefix + tensor.name for tensor in call.inputs]
        for position, (name, tensor) in enumerate(zip(self.input_names, call.inputs)):
            shape = [-1, *tensor.array.shape[1:]] if free and not position else tensor.array.shape
            inputs.setdefault(tensor.slot, []).append(self._variable(name, tensor, shape))
        outputs: dict[str, list[Any]] = {}
        self.output_names = [self._prefix + tensor.name for tensor in call.outputs]
        for name, tensor in zip(self.output_names, call.outputs):
            outputs.setdefault(tensor.slot, []).append(self._variable(name, tensor, None))
        for slot in internals.legacy.operator_proto(call.op_type).outputs:
            if slot.name not in outputs and not slot.dispensable:
                outputs[slot.name] = [block.create_var(name=self._prefix + slot.name, dtype="float32")]
        self.operator = block.append_op(
            type=call.op_type, inputs=inputs, outputs=outputs, attrs=dict(call.attributes)
        )
        self.backward: list[Any] = []
        if backward:
            without = {self._prefix + name for name in call.without}
            self.backward = internals.legacy.gradient_operators(self.operator, without)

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
            internals.legacy.append_description(self._block, description)
        return feed

    def gradient_names(self, wrt: Sequence[int]) -> list[str | None]:
        written = {name for description in self.backward for name in description.output_arg_names()}
        names = [self.input_names[position] + _GRAD for position in wrt]
        return [name if name in written else None for name in names]


def run(case: Case, device: Device, trace: Trace, variants: Sequence[Variant]) -> list[Observation]:
    """One program that holds the operator once for each variant."""
    assert case.operator
    call = case.operator.with_arrays(case.inputs)
    with internals.programs.legacy_programs(), internals.programs.without_stacks():
        main = paddle.static.Program()
        graphs = [
            Graph(main.global_block(), call, bool(case.wrt), f"{at}." if at else "", variant.dynamic)
            for at, variant in enumerate(variants)
        ]
        upstream = [graph.append_backward(case.cotangents) if case.wrt else {} for graph in graphs]
        for variable in main.global_block().vars.values():
            variable.persistable = True
    trace.operators = {each.type() for each in graphs[0].backward} if case.wrt else {call.op_type}
    if not device.is_cpu:
        poison_free_memory(device.place)
    views: list[dict[str, Embedded | None]] = []
    with internals.programs.scope() as scope:
        # Variables that persist in the scope spare the executor a feed or fetch operator for each.
        for graph, feed, variant in zip(graphs, upstream, variants):
            given = [*zip(graph.input_names, call.inputs)]
            given += [(name, Named(name, name, array)) for name, array in feed.items()]
            if variant.layout is Layout.OFFSET:
                views.append({tensor.name: _set_view(scope, name, tensor, device) for name, tensor in given})
            else:
                views.append({})
                for name, tensor in given:
                    _set(scope, name, tensor.array, tensor.lod, device.place)
        sizes = [case.inputs[position].nbytes for position in case.wrt]
        sizes += [call.outputs[position].array.nbytes for position in call.wanted]
        guarded = [size for size in sizes if size <= LARGEST_GUARDED and not device.is_cpu]
        guards = GuardBands(guarded * len(graphs), device.place)
        with internals.programs.legacy_programs(), trace.dispatches(Mode.LEGACY):
            internals.legacy.execute(main, device.place, scope)
        seen = [_read(graph, scope, call, case.wrt) for graph in graphs]
    for observation, embedded in zip(seen, views):
        spoiled = (name for name, view in embedded.items() if view and not view.surroundings_are_intact())
        observation.damaged += [f"the memory around input {name}" for name in spoiled]
    if not guards.is_intact():
        seen[0].damaged.append("a tensor next to its result in memory")
    return seen


def _read(graph: Graph, scope: Any, call: LegacyOperator, wrt: Sequence[int]) -> Observation:
    names = [name if position in call.wanted else None for position, name in enumerate(graph.output_names)]
    outputs = [_tensor(scope, name) for name in names]
    gradients = [_array(_tensor(scope, name)) for name in graph.gradient_names(wrt)]
    damaged = [
        f"input {tensor.name}"
        for name, tensor in zip(graph.input_names, call.inputs)
        if name not in graph.output_names and not _holds(_tensor(scope, name), tensor.array)
    ]
    lods = [[np.diff(level).tolist() for level in tensor.lod()] if tensor else [] for tensor in outputs]
    return Observation(list(map(_array, outputs)), dict(zip(wrt, gradients)), damaged, lods=lods)


class Direct:
    """An operator as a function of its input arrays. A run costs a twentieth of an executor's start."""

    def __init__(self, call: LegacyOperator, place: Any, wrt: Sequence[int] = ()) -> None:
        self._call, self._place, self._wrt = call, place, wrt
        with internals.programs.legacy_programs(), internals.programs.without_stacks():
            self._program = paddle.static.Program()  # owns the descriptions
            self._graph = Graph(self._program.global_block(), call, bool(wrt))
        descriptions = [self._graph.operator.desc, *self._graph.backward]
        self._names = {name for description in descriptions for name in _variables(description)}
        self._forward, *self._backward = map(internals.legacy.runnable, descriptions)

    def forward(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray | None]:
        with internals.programs.scope() as scope:
            self._run_forward(scope, arrays)
            return [_array(_tensor(scope, name)) for name in self._graph.output_names]

    def gradients(
        self, arrays: Sequence[np.ndarray], upstream: Sequence[np.ndarray | None]
    ) -> list[np.ndarray | None]:
        with internals.programs.scope() as scope:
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


def _set_view(scope: Any, name: str, tensor: Named, device: Device) -> Embedded | None:
    """The variable lies at an offset in a larger buffer, if it has elements along an axis."""
    array = tensor.array
    if not (array.size and array.ndim and array.dtype.name in dtypes.ALL):
        _set(scope, name, array, tensor.lod, device.place)
        return None
    with dygraph_on(device), stride_kernels(True):
        view = Embedded(array, device.place, 1)
    internals.tensors.share(_tensor(scope, name), view.tensor)
    if tensor.lod:
        _tensor(scope, name).set_recursive_sequence_lengths(tensor.lod)
    return view


def _holds(tensor: Any, array: np.ndarray) -> bool:
    """Bit for bit. A kernel may take over an input's memory, which leaves nothing to compare."""
    held = _array(tensor)
    return held is None or (held.nbytes == array.nbytes and np.array_equal(_words(held), _words(array)))


def _words(array: np.ndarray) -> np.ndarray:
    return np.ravel(array).view(np.uint8 if array.nbytes % 8 else np.uint64)


def _array(tensor: Any) -> np.ndarray | None:
    return to_host(tensor) if tensor is not None and internals.tensors.is_filled(tensor) else None
