"""Where Paddle's native code is given the name of a file."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import paddle
from paddle.base import core, framework

# The position of the file's name. Releases differ in which of these they have.
_POSITIONS = {
    "save_dense_tensor": 1,
    "save_lod_tensor": 1,
    "save_selected_rows": 1,
    "save_func": 2,
    "save_combine_func": 2,
    "serialize_pir_program": 1,
    "load_dense_tensor": 1,
    "load_lod_tensor": 1,
    "load_selected_rows": 1,
    "load_func": 0,
    "load_combine_func": 0,
    "deserialize_pir_program": 0,
}
_OPERATORS = ("save", "save_combine", "load", "load_combine")


def native_functions() -> Iterator[tuple[Any, int, bool]]:
    """Each with the position of its file's name, and whether it writes."""
    for name, position in _POSITIONS.items():
        if function := getattr(core, name, None):
            yield function, position, name.startswith(("save", "serialize"))


def rename_files(rename: Callable[[str, bool], str]) -> None:
    """From now on, pass the files of legacy operators and of predictors through `rename(name, writes)`."""

    def of_operator(function: Any, *args: Any, **kwargs: Any) -> Any:
        kind, attributes = kwargs.get("type", ""), kwargs.get("attrs") or {}
        is_in_memory = attributes.get("model_from_memory") or attributes.get("save_to_memory")
        if kind in _OPERATORS and (path := attributes.get("file_path")) and not is_in_memory:
            kwargs["attrs"] = {**attributes, "file_path": rename(path, kind.startswith("save"))}
        return function(*args, **kwargs)

    def of_model(function: Any, *args: Any) -> Any:
        return function(*(rename(each, False) if isinstance(each, str) else each for each in args))

    def wrap(owner: Any, name: str, act: Any) -> None:
        function = getattr(owner, name)
        setattr(
            owner, name, functools.wraps(function)(lambda *args, **kwargs: act(function, *args, **kwargs))
        )

    wrap(framework.Block, "append_op", of_operator)
    wrap(type(framework._dygraph_tracer()), "trace_op", of_operator)
    for name in ("__init__", "set_model", "set_prog_file", "set_params_file"):
        wrap(paddle.inference.Config, name, of_model)
