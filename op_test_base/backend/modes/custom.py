"""Operators of the vendor's own, made with PD_BUILD_OP."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from op_test_base.backend import internals


def custom_op(name: str, library: str | os.PathLike[str] | None = None) -> Callable[..., list[Any]]:
    """An `api` that takes the operator's inputs and then its attributes, in the order of PD_BUILD_OP.

    `library` holds the operator, unless the plugin itself does.
    """
    if library is not None:
        internals.registry.load_custom_operators(os.path.abspath(library))

    def api(*arguments: Any) -> list[Any]:
        return internals.registry.run_custom_operator(name, arguments)

    api.__name__ = name
    return api
