"""Load a saved inference model, draw inputs for it, and evaluate it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from op_test_base import dtypes
from op_test_base.backend import cpu, internals, signatures
from op_test_base.backend.modes.guards import static_on
from op_test_base.backend.tensors import to_device
from op_test_base.capture.catalogue import Source
from op_test_base.capture.interpreter import INPUTS, Interpreter
from op_test_base.capture.invocation import dtype_name
from op_test_base.capture.position import Position
from op_test_base.core import settings
from op_test_base.core.errors import SetupError, did_you_mean, first_line

import paddle


@dataclass
class Model:
    source: Source
    program: Any
    feed: dict[str, np.ndarray]
    weights: dict[str, np.ndarray]
    outputs: list[Any]  # values of the program

    @property
    def is_legacy(self) -> bool:
        return self.source.path.suffix == ".pdmodel"

    @property
    def is_random(self) -> bool:
        ops = self.program.global_block().ops
        return any(
            signatures.is_random(op.name().partition(".")[2], [], {"p": 1, **op.attrs()}) for op in ops
        )


def opened(source: Source) -> Model:
    """The model, with nothing to feed it yet. Raises SetupError."""
    with internals.programs.scope() as variables, paddle.static.scope_guard(variables), static_on(cpu()):
        try:
            program = internals.programs.saved_program(
                source.path, source.weights, paddle.static.Executor(cpu().place)
            )
        except Exception as error:  # of Paddle, on the user's file
            raise SetupError(f"{source.path} is not a saved inference model: {first_line(error)}") from None
        ops = program.global_block().ops
        names = [op.attrs()["parameter_name"] for op in ops if op.name() == "builtin.parameter"]
        names += [op.attrs()["name"] for op in ops if op.name() in INPUTS and op.result(0).persistable]
        weights = {
            name: array for name in names if (array := internals.programs.held(variables, name)) is not None
        }
    if names and not weights:
        raise SetupError(f"{source.path} has parameters, and {source.weights} holds none of them")
    return Model(source, program, {}, weights, internals.programs.fetched_values(program))


def load(source: Source, shapes: Mapping[str, Sequence[int]]) -> Model:
    """The model, with inputs drawn for it. Raises SetupError."""
    model = opened(source)
    given = (op for op in model.program.global_block().ops if op.name() in INPUTS)
    inputs = {op.attrs()["name"]: op.result(0) for op in given if not op.result(0).persistable}
    for name in shapes.keys() - inputs.keys():
        hint = did_you_mean(name, inputs) or f"; it has {', '.join(inputs) or 'none'}"
        raise SetupError(f"{source.path} has no input {name}{hint}")
    rng = np.random.default_rng(settings.seed())
    feed = {name: _drawn(value, _shape(source, name, value, shapes), rng) for name, value in inputs.items()}
    return replace(model, feed=feed)


def _shape(source: Source, name: str, value: Any, shapes: Mapping[str, Sequence[int]]) -> list[int]:
    """An open batch size is 1 unless it is given. Nothing can be guessed of another dimension."""
    stated = list(value.shape)
    shape = list(shapes.get(name, [abs(size) if size == -1 else size for size in stated[:1]] + stated[1:]))
    if len(shape) != len(stated) or any(
        size < 0 or fixed not in (-1, size) for size, fixed in zip(shape, stated)
    ):
        example = ",".join("N" if size < 0 else str(size) for size in stated)
        raise SetupError(
            f"{source.path}: its input {name} has the shape {stated}; give --shape {name}={example}"
        )
    return shape


def _drawn(value: Any, shape: list[int], rng: np.random.Generator) -> np.ndarray:
    """Values that nearly any model takes: floats from 0 to 1, and integers that fit the table they index."""
    dtype = np.dtype(dtype_name(value.dtype))
    if dtypes.is_inexact(dtype):
        return dtypes.narrow(rng.random(shape), dtype)
    users = value.all_used_ops()
    rows = [op.operand_source(1).shape[0] if op.name() == "pd_op.embedding" else 2 for op in users]
    return rng.integers(0, max(1, min(rows, default=2)), shape).astype(dtype)


def evaluate(model: Model, feed: Mapping[str, np.ndarray], position: Position | None = None) -> list[Any]:
    """The outputs, computed in dygraph on the current device."""
    arrays = {**model.weights, **feed}

    def find(name: str, value: Any) -> Any:
        array = arrays.get(name)
        if array is None:  # a buffer that the model fills itself
            array = np.zeros([max(size, 0) for size in value.shape], dtype_name(value.dtype))
        return to_device(array, internals.runtime.current_place())

    return Interpreter(find, model.source.path.name, position).evaluate(model.program, model.outputs)
