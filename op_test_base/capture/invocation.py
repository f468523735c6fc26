"""An operator with its arguments as JSON, apart from the tensors that go into it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import numpy as np

from op_test_base import dtypes
from op_test_base.backend import internals, signatures
from op_test_base.backend.operations import as_attribute, dtype_text, plain, value_range
from op_test_base.capture import compositions, master_weights
from op_test_base.core.call import flatten
from op_test_base.core.operation import Operation, TensorInfo
from op_test_base.core.spelling import Code, shown, signature
from op_test_base.operators import facts

import paddle

_PLAIN = (type(None), bool, int, str)
_LARGEST_ATTRIBUTE = 256  # elements


class Unwritable(ValueError):
    """An argument of a kind that a capture cannot hold."""


@dataclass
class Invocation:
    op: str
    args: list[Any]
    kwargs: dict[str, Any]
    constants: list[np.ndarray] = field(default_factory=list)

    def arguments(
        self,
        tensors: Sequence[Any],
        retype: Mapping[str, str] | None = None,
        spelled: Callable[[str], Any] | None = None,
    ) -> tuple[list[Any], dict[str, Any]]:
        """`retype` replaces dtypes among the attributes. Raises ValueError for what no capture writes.

        With `spelled`, Paddle's own objects are given as what it makes of their source text.
        """

        def decode(value: Any) -> Any:
            if type(value) is list:
                return list(map(decode, value))
            if type(value) is not dict:
                return value
            try:
                ((kind, held),) = value.items()
                return readers[kind](held)
            except (ValueError, LookupError, TypeError, AttributeError):
                raise ValueError(f"{str(value)[:60]} is not an argument") from None

        readers: dict[str, Callable[[Any], Any]] = {
            "tensor": tensors.__getitem__,
            "array": self.constants.__getitem__,
            "list": lambda at: self.constants[at].tolist(),
            "rows": lambda items: _selected_rows(spelled, *map(decode, items)),
            "tuple": lambda items: tuple(map(decode, items)),
            "slice": lambda items: slice(*map(decode, items)),
            "ellipsis": lambda _: ...,
            "float": float,
            "complex": complex,
            "dtype": lambda name: _dtype((retype or {}).get(name, name), spelled),
            "unset": lambda _: spelled("paddle.Tensor()") if spelled else paddle.Tensor(),
            "place": lambda _: (
                spelled("paddle.set_device(DEVICE)") if spelled else internals.runtime.current_place()
            ),
        }
        return list(map(decode, self.args)), {key: decode(value) for key, value in self.kwargs.items()}

    def apply(self, tensors: Sequence[Any], retype: Mapping[str, str] | None = None) -> list[Any]:
        """Only a reference is given a `retype`."""
        (args, kwargs), function = self.arguments(tensors, retype), signatures.function(self.op)
        if retype:
            result = master_weights.step(self.op, compositions.as_reference(self.op, function), args, kwargs)
        else:
            result = function(*args, **kwargs)
        return outputs_of(self.op, args, result)

    def describe(self, operands: Sequence[Any]) -> str:
        """`operands` have a dtype and a shape."""
        constants: list[Any] = [Code(f"array {shown(each)}") for each in self.constants]
        args, kwargs = replace(self, constants=constants).arguments(
            list(map(shown, operands)), spelled=_brief
        )
        return f"{self.op}({signature(*args, **kwargs)})"

    def operation(self, arrays: Sequence[np.ndarray]) -> Operation:
        """Without a program, which cannot be built in the middle of a model's step."""
        name = signatures.stem(self.op)
        marks = [TensorInfo(each.dtype.name, each.shape, *value_range(each)) for each in arrays]
        args, kwargs = self.arguments(marks, spelled=_brief)
        if self.op in signatures.METHODS:  # of their arguments, only tensors are the operator's own
            args = list(itertools.takewhile(lambda each: isinstance(each, TensorInfo), args))
            args = args[::-1] if self.op.startswith("Tensor.__r") else args
        kinds, given = signatures.parameters(name), signatures.named(name, args, kwargs)
        values = {id(mark): array for mark, array in zip(marks, arrays)}

        def argument(value: Any, kind: str) -> Any:
            if "Tensor" in kind or value is None or isinstance(value, str):
                return plain(value)
            parts = (values.get(id(each), each) for each in flatten(value))
            return as_attribute([number for part in parts for number in np.ravel(part).tolist()], kind)

        arguments = {**signatures.defaults(name), **given}
        return Operation(
            name, {key: argument(arguments[key], kinds[key]) for key in kinds.keys() & arguments}
        )

    @property
    def is_random(self) -> bool:
        return signatures.is_random(self.op, self.args, self.kwargs)

    @property
    def dtype_attributes(self) -> list[str]:
        given = [*self.args, *self.kwargs.values()]
        return [value["dtype"] for value in given if type(value) is dict and "dtype" in value]


def _brief(source: str) -> Code:
    return Code("place" if "DEVICE" in source else source.rpartition(".")[2].lower())


def _selected_rows(spelled: Callable[[str], Any] | None, values: Any, rows: Any, height: int) -> Any:
    """A description shows only the values."""
    if spelled or not isinstance(values, paddle.Tensor):
        return values
    return internals.tensors.selected_rows(values, rows.tolist(), height)


def _dtype(name: str, spelled: Callable[[str], Any] | None) -> Any:
    dtype = _paddle_dtypes()[name]
    source = "type(paddle.float32).UNDEFINED" if name == "undefined" else f"paddle.{name}"
    return spelled(source) if spelled else dtype


class Encoder:
    """Takes the arguments of a call apart. Raises Unwritable."""

    def __init__(self, op: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self.tensors: list[Any] = []
        self.attributes: set[int] = set()  # the tensors that stand for a shape or an attribute
        self.invocation = Invocation(op, [], {})
        self._positions: dict[int, int] = {}
        self.invocation.args = [self._argument(at, value) for at, value in enumerate(args)]
        self.invocation.kwargs = {
            key: self._argument(key, value) for key, value in kwargs.items() if key != "name"
        }

    def _argument(self, key: int | str, value: Any) -> Any:
        op = self.invocation.op
        self._takes_data = key in signatures.data_positions(op)
        return self._encode(value, key in signatures.attribute_positions(op))

    def _encode(self, value: Any, is_attribute: bool) -> Any:
        kind = type(value)
        if kind in _PLAIN:
            return value
        if isinstance(value, paddle.Tensor):
            return self._tensor(value, is_attribute)
        if isinstance(value, (list, tuple)):
            if self._takes_data and isinstance(value, list) and (array := self._data(value)) is not None:
                return self._constant("list", array)
            items = [self._encode(item, is_attribute) for item in value]
            return {"tuple": items} if isinstance(value, tuple) else items
        if isinstance(value, np.generic):
            return self._encode(value.item(), is_attribute)
        if isinstance(value, float):
            return value if math.isfinite(value) else {"float": str(value)}
        if internals.tensors.is_dtype(value) or isinstance(value, np.dtype):
            return {"dtype": dtype_name(value)}
        if kind is slice:
            bounds = (value.start, value.stop, value.step)
            return {"slice": [None if bound is None else int(bound) for bound in bounds]}
        if internals.runtime.is_place(value):
            return {"place": True}
        if value is ...:
            return {"ellipsis": True}
        if kind is complex:
            return {"complex": str(value)}
        if kind is range:
            return self._encode(list(value), is_attribute)
        if kind is np.ndarray and value.dtype.name in dtypes.ALL:
            return self._encode(value.tolist(), True) if is_attribute else self._constant("array", value)
        raise Unwritable(f"it takes a {kind.__name__}, which a capture cannot hold")

    def _tensor(self, tensor: Any, is_attribute: bool) -> dict[str, Any]:
        if tensor.is_selected_rows() and internals.tensors.has_memory(tensor):
            values, rows, height = internals.tensors.rows_of(tensor)
            return {"rows": [self._tensor(values, False), self._constant("array", np.array(rows)), height]}
        if not tensor.is_dense():
            raise Unwritable("its tensors are not dense")
        if not (internals.tensors.has_memory(tensor) or 0 in tensor.shape):
            return {"unset": True}  # for the operator to fill, such as the random state of an LSTM
        dtype_name(tensor.dtype)
        position = self._positions.setdefault(id(tensor), len(self.tensors))
        if position == len(self.tensors):
            self.tensors.append(tensor)
        if is_attribute and math.prod(tensor.shape) <= _LARGEST_ATTRIBUTE:
            self.attributes.add(position)
        return {"tensor": position}

    def _data(self, items: list[Any]) -> np.ndarray | None:
        leaves = flatten(items)
        if not leaves or not all(
            isinstance(leaf, (int, float, complex, np.number, np.bool_)) for leaf in leaves
        ):
            return None
        try:
            return np.array(items)
        except ValueError:  # ragged
            return None

    def _constant(self, kind: str, array: np.ndarray) -> dict[str, int]:
        self.invocation.constants.append(array)
        return {kind: len(self.invocation.constants) - 1}


def outputs_of(op: str, args: Sequence[Any], result: Any) -> list[Any]:
    """The tensors that a call gives, with None in the place of anything else."""
    results = flatten(args[0] if op == signatures.SETITEM else result)
    results = results[:1] if op in facts.RETURNS_A_CACHE else results
    return [
        _values(each) if isinstance(each, (paddle.Tensor, paddle.pir.Value)) else None for each in results
    ]


def _values(tensor: Any) -> Any:
    is_sparse = isinstance(tensor, paddle.Tensor) and tensor.is_selected_rows()
    return (
        internals.tensors.rows_of(tensor)[0] if is_sparse and internals.tensors.has_memory(tensor) else tensor
    )


@cache
def dtype_name(dtype: Any) -> str:
    name = dtype_text(dtype)
    if name not in _paddle_dtypes():
        raise Unwritable(f"it has the dtype {name}, for which there is no reference")
    return name


def _paddle_dtypes() -> dict[str, Any]:
    """Which objects these are depends on `FLAGS_enable_pir_api`."""
    return {
        "undefined": internals.tensors.undefined_dtype(),
        **{name: getattr(paddle, name) for name in dtypes.ALL},
    }
