"""Conditions say *when*: comparisons over an operator's own parameters. They are parsed, and never run."""

from __future__ import annotations

import ast
import itertools
import math
import operator
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import Any

from op_test_base.core.errors import did_you_mean
from op_test_base.core.operation import Operation, TensorInfo
from op_test_base.core.vocabulary import DTYPES, Trait

MOST_CHARACTERS = 200
_RELATIONS: dict[type, Callable[[Any, Any], bool]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Is: operator.eq,
    ast.IsNot: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_WORDS = {"true": True, "false": False, "none": None, **{name: name for name in DTYPES}}
_PROPERTIES: dict[str, Callable[[Any], Any]] = {
    "ndim": lambda tensor: len(tensor.shape),
    "size": lambda tensor: math.prod(tensor.shape),
    "shape": lambda tensor: list(tensor.shape),
    **{name: operator.attrgetter(name) for name in ("dtype", "min", "max", "absmax")},
}

Arguments = Mapping[str, Any]
_Comparison = tuple[ast.expr, Callable[[Any, Any], bool], ast.expr]


class Use(Enum):
    """How a term uses a parameter, so that one which does not suit the parameter can be refused."""

    VALUE = auto()
    TENSOR = auto()
    LIST = auto()
    LIST_OF_TENSORS = auto()
    PRESENCE = auto()


class _Undefined(Exception):
    """The call has no such axis, element or tensor."""


@dataclass(frozen=True)
class Condition:
    """All of its clauses must hold. A clause is a comparison, or the name of a trait."""

    clauses: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        """Raises ValueError."""
        self.uses  # noqa: B018

    @cached_property
    def _traits(self) -> list[str]:
        return [clause for clause in self.clauses if clause in list(Trait)]

    @cached_property
    def _comparisons(self) -> list[_Comparison]:
        return [each for clause in self.clauses if clause not in list(Trait) for each in _parsed(clause)]

    def __str__(self) -> str:
        return " and ".join(self.clauses)

    @cached_property
    def uses(self) -> list[tuple[str, Use]]:
        """Each parameter that it names, and how."""
        return [
            use
            for left, _, right in self._comparisons
            for term, other in ((left, right), (right, left))
            for use in _uses(term, Use.PRESENCE if _is_none(other) else Use.VALUE)
        ]

    def fits(self, traits: Collection[str], operations: Callable[[], Iterable[Operation]]) -> bool:
        """Whether it holds for one of a call's operations. They are dear to find."""
        return self.fits_traits(traits) and (
            not self.uses or any(self.fits_arguments(each.arguments) for each in operations())
        )

    def fits_traits(self, traits: Collection[str]) -> bool:
        return all(trait in traits for trait in self._traits)

    def fits_arguments(self, arguments: Arguments) -> bool:
        """A comparison with something that the call does not have is false."""
        try:
            return all(
                relation(_value(left, arguments), _value(right, arguments))
                for left, relation, right in self._comparisons
            )
        except (_Undefined, TypeError):  # TypeError: a list or a string has no order among numbers
            return False


def _parsed(clause: str) -> Iterator[_Comparison]:
    if len(clause) > MOST_CHARACTERS:
        raise ValueError(f"it is longer than the limit of {MOST_CHARACTERS} characters")
    try:
        tree = ast.parse(clause, mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise ValueError("it is not a comparison, such as x.shape[-1] > 256 or axis == 0") from None
    if isinstance(tree, ast.BoolOp):
        raise ValueError("write each part of an `and` as a string of its own, and an `or` as two entries")
    if not isinstance(tree, ast.Compare) or any(type(each) not in _RELATIONS for each in tree.ops):
        hint = did_you_mean(clause, [trait.value for trait in Trait])
        raise ValueError(f"it is no trait, and no comparison with ==, !=, <, <=, > or >={hint}")
    for (left, right), relation in zip(itertools.pairwise([tree.left, *tree.comparators]), tree.ops):
        if not [*_uses(left, Use.VALUE), *_uses(right, Use.VALUE)]:
            raise ValueError("it names no parameter")
        yield left, _RELATIONS[type(relation)], right


def _is_none(term: ast.expr) -> bool:
    return ast.unparse(term).lower() == "none"


def _uses(term: ast.expr, use: Use) -> Iterable[tuple[str, Use]]:
    """Raises ValueError for what is no term, so `_value` meets only these forms."""
    match term:
        case ast.Name(id=name):
            return [] if name in _WORDS else [(name, use)]
        case ast.Constant(value=None | bool() | int() | float() | str()):
            return []
        case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int() | float())):
            return []
        case ast.List(elts=items):
            return [each for item in items for each in _uses(item, Use.VALUE)]
        case ast.Attribute(value=ast.Name() | ast.Subscript(value=ast.Name()) as tensor, attr=name):
            if name not in _PROPERTIES:
                raise ValueError(f"a tensor has {', '.join(_PROPERTIES)}, and no {name}")
            return _uses(tensor, Use.TENSOR)
        case ast.Subscript(value=ast.Name() | ast.Attribute(attr="shape") as items, slice=index):
            return [
                *_uses(items, Use.LIST_OF_TENSORS if use is Use.TENSOR else Use.LIST),
                *_uses(index, Use.VALUE),
            ]
        case ast.Call(func=ast.Name(id="len"), args=[items], keywords=[]):
            return _uses(items, Use.LIST)
        case ast.BinOp(left=number, op=ast.Mod(), right=ast.Constant(value=int(divisor))) if divisor > 0:
            return _uses(number, Use.VALUE)
    raise ValueError(f"{ast.unparse(term)} is not a term")


def _value(term: ast.expr, arguments: Arguments) -> Any:
    match term:
        case ast.Name(id=name) if name in _WORDS or name in arguments:
            return _WORDS[name] if name in _WORDS else arguments[name]
        case ast.Constant() | ast.UnaryOp():
            return ast.literal_eval(term)
        case ast.List(elts=items):
            return [_value(item, arguments) for item in items]
        case ast.Attribute(value=owner, attr=name):
            tensor = _value(owner, arguments)
            is_known = isinstance(tensor, TensorInfo) and (name == "dtype" or tensor.shape is not None)
            if is_known and (found := _PROPERTIES[name](tensor)) is not None:
                return found
        case ast.Subscript(value=owner, slice=position):
            items, index = _value(owner, arguments), _value(position, arguments)
            if isinstance(items, list) and type(index) is int and -len(items) <= index < len(items):
                return items[index]
        case ast.Call(args=[owner]) if isinstance(items := _value(owner, arguments), list):
            return len(items)
        case ast.BinOp(left=left, right=ast.Constant(value=divisor)):
            if isinstance(number := _value(left, arguments), (int, float)):
                return number % divisor  # type: ignore[operator]
    raise _Undefined
