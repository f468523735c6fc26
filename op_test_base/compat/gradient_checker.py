"""What files import from `gradient_checker`. Their steps and tolerances give way to the engine's."""

from __future__ import annotations

import unittest
from collections.abc import Callable, Mapping
from typing import Any

from op_test_base.core.call import Case, flatten
from op_test_base.core.errors import Reported, StopTest
from op_test_base.core.vocabulary import Mode
from op_test_base.oracle.gradient import NoGradient
from op_test_base.sources.classic.derivatives import Derivatives, case_of_function, case_of_program
from op_test_base.sources.classic.placed import PlacedTest

import paddle

__unittest = __tracebackhide__ = True


def grad_check(
    x: Any,
    y: Any,
    fetch_list: Any = None,
    feeds: Mapping[str, Any] | None = None,
    place: Any = None,
    program: Any = None,
    eps: float = 0.0,
    atol: float = 0.0,
    rtol: float = 0.0,
    raise_exception: bool = True,
    x_init: Any = None,
) -> bool:
    if x_init is None:
        x_init = [(feeds or {}).get(each.name) for each in flatten(x)]
    return _check(_of_program(program, x, x_init, y), 1, Mode.STATIC, place, raise_exception)


def double_grad_check(
    x: Any,
    y: Any,
    x_init: Any = None,
    y_grads: Any = None,
    place: Any = None,
    program: Any = None,
    eps: float = 0.0,
    atol: float = 0.0,
    rtol: float = 0.0,
    raise_exception: bool = True,
) -> bool:
    return _check(_of_program(program, x, x_init, y), 2, Mode.STATIC, place, raise_exception)


def triple_grad_check(
    x: Any,
    y: Any,
    x_init: Any = None,
    y_grads: Any = None,
    x_grads_grads: Any = None,
    place: Any = None,
    program: Any = None,
    eps: float = 0.0,
    atol: float = 0.0,
    rtol: float = 0.0,
    raise_exception: bool = True,
) -> bool:
    return _check(_of_program(program, x, x_init, y), 3, Mode.STATIC, place, raise_exception)


def _in_dygraph(order: int) -> Callable[..., bool]:
    def check(
        func: Callable[[list[Any]], Any],
        x: Any,
        y: Any,
        x_init: Any = None,
        place: Any = None,
        program: Any = None,
        atol: float = 0.0,
        rtol: float = 0.0,
        raise_exception: bool = True,
    ) -> bool:
        paddle.enable_static()  # files count on the mode that Paddle's check leaves
        return _check(case_of_function(func, _arrays(x, x_init)), order, Mode.DYGRAPH, place, raise_exception)

    return check


double_grad_check_for_dygraph, triple_grad_check_for_dygraph = _in_dygraph(2), _in_dygraph(3)


def _arrays(x: Any, x_init: Any) -> list[Any]:
    arrays = flatten(x_init)
    if len(arrays) != len(flatten(x)) or any(array is None for array in arrays):
        raise ValueError("a gradient check needs an array in x_init for each tensor in x")
    return arrays


def _of_program(program: Any, x: Any, x_init: Any, y: Any) -> Case:
    program = program or paddle.static.default_main_program()
    return case_of_program(program, flatten(x), _arrays(x, x_init), flatten(y))


def _check(case: Case, order: int, mode: Mode, place: Any, raises: bool) -> bool:
    source = Derivatives(case, order, mode)
    try:
        with PlacedTest._in_hand()._checker_on(place) as checker:
            source.judge(checker)
            source.conclude(checker)
            if checker.tally.result.problems:
                raise StopTest
    except NoGradient as doubt:
        raise unittest.SkipTest(str(doubt)) from None
    except Reported:
        if raises:
            raise
        return False
    return True
