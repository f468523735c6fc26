"""A call is one operator on one sample, with what must come out of it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from op_test_base.core.draw import Draw
from op_test_base.core.legacy_operator import LegacyOperator
from op_test_base.core.operation import Operation
from op_test_base.core.problem import Origin
from op_test_base.core.sample import Sample
from op_test_base.core.traits import is_view, traits_of
from op_test_base.core.vocabulary import Mode, Trait


class Expectation(Protocol):
    """What the engine needs of an expected result; `checks.compare.Expected` is the usual one."""

    shape: tuple[int, ...]
    dtype: np.dtype
    values: np.ndarray | None

    @property
    def allowed(self) -> float: ...

    @property
    def compared(self) -> int: ...

    def judge(self, got: np.ndarray | None) -> float: ...

    def is_too_loose(self) -> bool: ...

    def tells_gross_errors(self) -> bool: ...

    def bounds(self) -> tuple[np.ndarray, np.ndarray]: ...


@dataclass(frozen=True)
class ForwardResults:
    """What a backward pass is given in place of the device's own forward results."""

    outputs: Sequence[np.ndarray | None]
    saved: Sequence[np.ndarray | None] | None  # all that it reads, in the mode's order; None if unknown

    def fitting(self, shapes: Sequence[Sequence[int]]) -> Sequence[np.ndarray | None] | None:
        """The saved values, if they are those of tensors of these shapes."""
        fits = (
            self.saved is not None
            and len(self.saved) == len(shapes)
            and all(
                array is None or -1 in shape or array.shape == tuple(shape)
                for array, shape in zip(self.saved, shapes)
            )
        )
        return self.saved if fits else None


@dataclass(frozen=True)
class Case:
    """What a mode runs. `function` takes a tensor for each input and returns a flat list of tensors."""

    function: Callable[[Sequence[Any]], list[Any]]
    inputs: Sequence[np.ndarray]
    names: Sequence[str]
    wrt: tuple[int, ...] = ()  # the inputs whose gradient is asked for
    cotangents: Sequence[np.ndarray | None] = ()  # the upstream gradient of each output that has one
    updated: frozenset[int] = frozenset()  # the inputs that the operator is meant to overwrite
    keeps_layout: bool = False  # in dygraph, an input that is a NumPy view is the same view on the device
    operator: LegacyOperator | None = None  # stands in for `function` in the legacy mode
    passes: tuple[str, ...] = ()  # with any, it is saved as a model and run by `paddle.inference`
    weights: frozenset[int] = frozenset()  # the inputs that such a model holds as parameters
    forward: ForwardResults | None = None


@dataclass
class Observation:
    outputs: list[np.ndarray | None]
    gradients: dict[int, np.ndarray | None] = field(default_factory=dict)  # by position of the input
    damaged: list[str] = field(default_factory=list)  # memory that the call changed and does not own
    aliases: list[str] = field(default_factory=list)  # results that live in an input's memory
    lods: list[Any] = field(default_factory=list)  # of the outputs of a legacy operator
    is_forward_replaced: bool = False  # the backward pass read only what `Case.forward` gives


class Form(Enum):
    """How a call is made of its sample."""

    PLAIN = auto()
    IN_PLACE = auto()
    IN_PLACE_ON_A_COPY = auto()  # to be differentiated: a leaf may not be overwritten
    EXTREME_UPSTREAM = auto()
    SECOND_ORDER = auto()
    INVALID = auto()  # it must raise


class Depth(Enum):
    """How many variants a call gets."""

    ONE_MODE = auto()
    EACH_MODE = auto()
    IN_TURN = auto()  # the first mode with guard bands, and the one further variant whose turn it is
    GUARDED = auto()  # each mode, with guard bands around the results
    EVERY_VARIANT = auto()


@dataclass(frozen=True)
class Call:
    case: Case
    description: str  # the operator, with dtypes, shapes and attributes
    modes: tuple[Mode, ...]
    outputs: Sequence[Expectation | None]  # None: not checked
    # By position of the input. They cost several runs on the CPU, so only a call that is run asks for them.
    find_gradients: Callable[[], dict[int, Any]] = dict
    depth: Depth = Depth.EACH_MODE
    turn: int | None = None  # for `Depth.IN_TURN`; None gives no further variant
    dynamic: bool = False  # also run with a -1 in the first input's shape
    warm_up: Case | None = None  # the same call with other values; run first, it fills a stale cache
    verify: Callable[[Observation], None] | None = None  # asserts what values cannot say
    output_names: Sequence[str] = ()
    sample: Sample | None = None
    form: Form = Form.PLAIN
    # The modes in which the call may be described wrongly: a failure there counts only if the CPU passes.
    unconfirmed: tuple[Mode, ...] = ()
    origin: Origin | None = None  # of a captured call
    count: int = 1  # how often a model made it
    find_operations: Callable[[], list[Operation]] = list  # for conditions; only some limits ask for them

    def with_case(self, case: Case, **changes: Any) -> Call:
        """Another way to make the call, which shares its true gradients."""
        return replace(self, case=case, find_gradients=lambda: self.gradients, **changes)

    def at_depth(self, depth: Depth) -> Call:
        return replace(self, depth=depth, dynamic=self.dynamic and depth is Depth.EVERY_VARIANT)

    @cached_property
    def gradients(self) -> dict[int, Expectation]:
        return self.find_gradients()

    @cached_property
    def traits(self) -> frozenset[Trait]:
        upstream = [array for array in self.case.cotangents if array is not None]
        results = [(output.shape, output.values) for output in self.outputs if output]
        is_update = bool(self.case.updated) and self.form is not Form.IN_PLACE
        found = traits_of(self.case.inputs, results + [(array.shape, array) for array in upstream], is_update)
        has_view = self.case.keeps_layout and any(map(is_view, self.case.inputs))
        return found | {Trait.VIEW} if has_view else found

    @property
    def draw(self) -> Draw | None:
        return self.sample.draw if self.sample else None

    @cached_property
    def elements(self) -> int:
        return sum(map(math.prod, self.shapes))

    @cached_property
    def shapes(self) -> tuple[tuple[int, ...], ...]:
        """Of its inputs and outputs. A card that compiles does so at least once for each such tuple."""
        return *(array.shape for array in self.case.inputs), *(out.shape for out in self.outputs if out)

    def result_sizes(self) -> list[int]:
        results: list[Any] = [
            *filter(None, self.outputs),
            *(self.case.inputs[position] for position in self.case.wrt),
        ]
        return [math.prod(result.shape) * result.dtype.itemsize for result in results]


@dataclass(frozen=True, eq=False)
class NumberedCall:
    call: Call
    index: int  # its place among the calls of its test
    hash: str  # its name in a fingerprint
    effort: float = 0.0  # seconds that its reference took


def flatten(result: Any) -> list[Any]:
    """The results of a call as a flat list."""
    if isinstance(result, (list, tuple)):
        return [leaf for item in result for leaf in flatten(item)]
    return [result]
