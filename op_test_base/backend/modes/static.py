"""Run Cases as one static program. Starting an executor costs more than most kernels, so they share it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from op_test_base import dtypes
from op_test_base.backend import Device, internals
from op_test_base.backend.memory import GuardBands
from op_test_base.backend.modes.guards import static_on
from op_test_base.backend.tensors import to_host, to_paddle
from op_test_base.backend.trace import Trace
from op_test_base.core.call import Case, Observation
from op_test_base.core.vocabulary import Mode

import paddle


def run(
    cases: Sequence[Case],
    device: Device,
    trace: Trace,
    *,
    dynamic: Sequence[bool] = (),
    legacy: bool = False,
    result_sizes: Sequence[int] = (),
) -> list[Observation]:
    """Where `dynamic` is set for a Case, the leading dimension of its first input is declared as -1."""
    run_as = functools.partial(_run, cases, device, trace, dynamic, legacy, result_sizes)
    try:
        return run_as(False)
    except RuntimeError as error:
        if not internals.programs.refuses_to_keep(error):
            raise
    return run_as(True)


def _run(
    cases: Sequence[Case],
    device: Device,
    trace: Trace,
    dynamic: Sequence[bool],
    legacy: bool,
    result_sizes: Sequence[int],
    by_kernel: bool,
) -> list[Observation]:
    with static_on(device), internals.programs.legacy_programs() if legacy else contextlib.nullcontext():
        program = _Program(device)
        with (
            paddle.static.program_guard(program.main, paddle.static.Program()),
            internals.programs.without_stacks(),
        ):
            graphs = [program.add(case, free) for case, free in zip(cases, dynamic or [False] * len(cases))]
            forward = program.operators() if cases[0].forward else []
            program.differentiate(graphs)
            if cases[0].forward:
                program.give_forward(graphs[0], forward)
        wanted = [value for graph in graphs for value in graph.results() if value is not None]
        # Else an unwritten result could hold the right answer that an earlier run left behind.
        guards = GuardBands(() if device.is_cpu else result_sizes, device.place)
        with internals.programs.without_stacks(), trace.dispatches(Mode.LEGACY if legacy else Mode.STATIC):
            fetched = iter(
                internals.programs.fetch(program.main, device.place, program.feed, wanted, by_kernel)
            )
    observations = [graph.read(fetched, program.feed) for graph in graphs]
    if not guards.is_intact():
        observations[0].damaged.append("a tensor next to a result of this program in memory")
    return observations


def saved_for_backward(case: Case, device: Device) -> list[np.ndarray | None]:
    with static_on(device), internals.programs.without_stacks():
        program = _Program(device)
        with paddle.static.program_guard(program.main, paddle.static.Program()):
            graph = program.add(case, False)
            forward = program.operators()
            program.differentiate([graph])
        saved = _read_later(forward, program.operators())
        return list(map(to_host, internals.programs.fetch(program.main, device.place, program.feed, saved)))


def _read_later(forward: list[Any], operators: list[Any]) -> list[Any]:
    """The tensors that the forward operators compute and the others read, alone or in a list."""
    known = {operator.id() for operator in forward}
    readers = {operator.id() for operator in operators} - known

    def is_read(value: Any) -> bool:
        return any(
            user.id() in readers or (user.name() == "builtin.combine" and is_read(user.result(0)))
            for user in value.all_used_ops()
        )

    return [
        value
        for operator in forward
        if operator.num_operands()
        for value in operator.results()
        if value.initialized() and value.is_dense_tensor_type() and is_read(value)
    ]


def gradients(outputs: list[Any], inputs: list[Any], cotangents: list[Any]) -> list[Any]:
    """Gradients that can be differentiated again, in whichever mode Paddle is."""
    if paddle.in_dynamic_mode():
        return paddle.grad(outputs, inputs, cotangents, create_graph=True, allow_unused=True)
    if paddle.framework.in_pir_mode():
        return internals.programs.pir_gradients(outputs, inputs, cotangents)
    return paddle.static.gradients(outputs, inputs, cotangents)


class _Graph:
    """One Case's part of the program."""

    def __init__(self, case: Case, feed_names: list[str], inputs: list[Any]) -> None:
        self.case, self.inputs = case, inputs
        # The fed arrays that must come through unchanged, by feed name.
        self.read_only = {
            name: (f"input {case.names[position]}", case.inputs[position])
            for position, name in enumerate(feed_names)
            if position not in case.updated
        }
        self.outputs = case.function(inputs)
        self.gradients: dict[int, Any] = dict.fromkeys(case.wrt)

    def results(self) -> list[Any]:
        return [*self.outputs, *self.gradients.values()]

    def read(self, fetched: Iterator[Any], feed: dict[str, Any]) -> Observation:
        held = [None if value is None else next(fetched) for value in self.results()]
        arrays = [None if value is None else to_host(value) for value in held]
        damaged = [
            label
            for name, (label, array) in self.read_only.items()
            if array.size and internals.tensors.dense_bytes(feed[name]) != array.tobytes()
        ]
        count = len(self.outputs)
        return Observation(arrays[:count], dict(zip(self.gradients, arrays[count:])), damaged)


class _Program:
    def __init__(self, device: Device) -> None:
        self.main = paddle.static.Program()
        self.feed: dict[str, Any] = {}
        self._device = device

    def add(self, case: Case, dynamic: bool) -> _Graph:
        names, inputs = [], []
        for position, array in enumerate(case.inputs):
            shape = [-1, *array.shape[1:]] if dynamic and position == 0 and array.ndim else array.shape
            name, value = self._data(array, shape)
            value.stop_gradient = position not in case.wrt
            names.append(name)
            inputs.append(value)
        return _Graph(case, names, inputs)

    def differentiate(self, graphs: list[_Graph]) -> None:
        """One backward pass for all graphs: each pass walks the whole program."""
        heads, cotangents = [], []
        for graph in graphs:
            for output, array in zip(graph.outputs, graph.case.cotangents):
                if array is not None and not output.stop_gradient:
                    heads.append(output)
                    name, cotangent = self._data(array, output.shape)
                    cotangents.append(cotangent)
                    graph.read_only[name] = ("the upstream gradient", array)
        if heads:
            slots = [(graph, position) for graph in graphs for position in graph.case.wrt]
            found = gradients(heads, [graph.inputs[position] for graph, position in slots], cotangents)
            for (graph, position), gradient in zip(slots, found):
                graph.gradients[position] = gradient

    def operators(self) -> list[Any]:
        return list(self.main.global_block().ops)

    def give_forward(self, graph: _Graph, forward: list[Any]) -> None:
        """Feed the right forward results, and drop the operators that are then not needed."""
        assert graph.case.forward
        saved = _read_later(forward, self.operators())
        right = graph.case.forward.fitting([value.shape for value in saved]) or ()
        paddle.pir.set_insertion_point(forward[0])
        for value, array in (*zip(graph.outputs, graph.case.forward.outputs), *zip(saved, right)):
            if array is not None and value is not None and value.get_defining_op().num_operands():
                dtype = internals.tensors.dtype_name(value.dtype).replace("uint16", "bfloat16")
                value.replace_all_uses_with(self._data(dtypes.narrow(array, dtype), value.shape)[1])
        paddle.pir.reset_insertion_point_to_end()
        graph.outputs = [None] * len(graph.outputs)
        for operator in reversed(forward):
            if operator.num_operands() and all(value.use_empty() for value in operator.results()):
                self.main.global_block().remove_op(operator)

    def _data(self, array: np.ndarray, shape: Sequence[int]) -> tuple[str, Any]:
        name = f"input_{len(self.feed)}"
        raw = to_paddle(array)
        self.feed[name] = internals.tensors.dense_tensor(raw, self._device.place)
        return name, internals.programs.program_input(name, list(shape), raw.dtype)
