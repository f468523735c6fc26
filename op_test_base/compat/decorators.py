"""What files import from `decorator_helper`."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import paddle


@contextlib.contextmanager
def prog_scope() -> Iterator[None]:
    """As a decorator, it gives each call programs and a scope of its own."""
    static = paddle.static
    with static.scope_guard(static.Scope()), static.program_guard(static.Program(), static.Program()):
        yield


def many_times(times: int) -> Callable[[Callable[..., object]], Callable[..., None]]:
    def decorator(function: Callable[..., object]) -> Callable[..., None]:
        @functools.wraps(function)
        def repeated(*args: Any, **keywords: Any) -> None:
            for _ in range(times):
                function(*args, **keywords)

        return repeated

    return decorator
