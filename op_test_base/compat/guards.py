"""What files import from `utils`: guards for Paddle's modes, and the places to test on."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from op_test_base.backend.modes.guards import flags
from op_test_base.compat.places import convert_place as convert_place
from op_test_base.compat.places import get_places as get_places

import paddle


@contextlib.contextmanager
def _mode(dynamic: bool) -> Iterator[None]:
    was_dynamic = paddle.in_dynamic_mode()
    (paddle.disable_static if dynamic else paddle.enable_static)()
    try:
        yield
    finally:
        (paddle.disable_static if was_dynamic else paddle.enable_static)()


def dygraph_guard() -> contextlib.AbstractContextManager[None]:
    return _mode(dynamic=True)


def static_guard() -> contextlib.AbstractContextManager[None]:
    return _mode(dynamic=False)


@contextlib.contextmanager
def paddle_static_guard() -> Iterator[None]:
    """Unlike `static_guard`, it always ends in dygraph."""
    paddle.enable_static()
    try:
        yield
    finally:
        paddle.disable_static()


def pir_executor_guard() -> contextlib.AbstractContextManager[None]:
    return flags(FLAGS_enable_pir_in_executor=True)


def compare_legacy_with_pt(test: Callable[..., Any]) -> Callable[..., Any]:
    """Run a test as it is, and again with legacy programs translated to PIR."""

    @functools.wraps(test)
    def twice(*args: Any, **keywords: Any) -> Any:
        result = test(*args, **keywords)
        with pir_executor_guard():
            test(*args, **keywords)
        return result

    return twice


def to_pir_pt_test(test: Callable[..., Any]) -> Callable[..., Any]:
    """Run a test only with legacy programs translated to PIR."""
    return pir_executor_guard()(test)  # type: ignore[operator]
