"""Where a running model is: in which step, in which layer, and on which line of its own code."""

from __future__ import annotations

import os
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from types import FrameType
from typing import Any

from op_test_base.core.problem import Origin

import paddle

_PACKAGE = Path(__file__).parents[1]


class _InThread(threading.local):
    def __init__(self) -> None:
        self.layers = list[Any]()
        self.is_static = False
        self.stated: tuple[str, str] | None = None  # the layer and line, where the model is no Python code


class Position:
    """A step ends with the optimizer's. Without one, it ends when the first layer is called again."""

    def __init__(self, on_step: Callable[[], None]) -> None:
        self.step, self.here = 1, _InThread()
        self.has_optimizer = self._has_parameters = False
        self._on_step, self._is_used, self._has_computed = on_step, False, False
        self._first_root: weakref.ref[Any] | None = None
        self._names: dict[int, tuple[weakref.ref[Any], str]] = {}

    @property
    def steps(self) -> int:
        """Clearing the gradients after the last step begins no new one."""
        return max(1, self.step - (not self._is_used))

    @property
    def has_stepped(self) -> bool:
        """A script that has only set its model up has not. One without a model need only compute."""
        return self._is_used or self.step > 1 or (self._has_computed and not self.has_optimizer)

    def add_parameter(self) -> None:
        self._has_parameters, self._has_computed = True, False

    def call(self, op: str, tensors: Sequence[Any]) -> None:
        if tensors and not self._has_computed and not op.endswith("_"):
            uses_model = any(isinstance(each, paddle.Tensor) and each.persistable for each in tensors)
            self._has_computed = not self._has_parameters or (uses_model and len(tensors) > 1)

    def enter(self, layer: Any) -> None:
        layers = self.here.layers
        if not layers:
            if not self._name(layer):
                self._learn(layer, type(layer).__name__)
            first = self._first_root and self._first_root()
            if layer is first and self._is_used and not self.has_optimizer:
                self.end_step()
            elif first is None and layer.parameters():
                self._first_root = weakref.ref(layer)
            self._is_used = True
        elif not self._name(layer):  # made after its parent's first call, or no sublayer of it
            self._learn(layer, f"{self._name(layers[-1])}.{type(layer).__name__}")
        layers.append(layer)

    def enter_program(self) -> None:
        """Outside any layer and any eager training, each run of a program is a step."""
        if self._is_used and not (self.here.layers or self.has_optimizer or self._first_root):
            self.end_step()
        self._is_used = True

    def after_backward(self) -> None:
        self._is_used = True
        if not self.has_optimizer and self._first_root is None:
            self.end_step()

    def end_step(self) -> None:
        self.step, self._is_used = self.step + 1, False
        self._on_step()

    def origin(self, tensors: Sequence[Any] = ()) -> Origin:
        """Outside any layer, a call belongs to the layer whose parameter it works on."""
        if self.here.stated:
            return Origin(self.step, *self.here.stated)
        owners = self.here.layers[-1:] or tensors
        return Origin(self.step, next(filter(None, map(self._name, owners)), ""), _line(sys._getframe()))

    def _name(self, member: Any) -> str:
        known = self._names.get(id(member))
        return known[1] if known and known[0]() is member else ""

    def _learn(self, root: Any, name: str) -> None:
        for path, layer in root.named_sublayers(name, include_self=True):
            for member in (layer, *layer.parameters(include_sublayers=False)):
                key = id(member)
                self._names[key] = weakref.ref(member, lambda _, key=key: self._names.pop(key, None)), path  # type: ignore[misc]


def _line(frame: FrameType | None) -> str:
    while frame and not (name := model_file(frame.f_code.co_filename)):
        frame = frame.f_back
    return f"{name}:{frame.f_lineno}" if frame else ""


@cache
def model_file(file: str) -> str:
    """The name of a file that holds the model's own code; nothing for Paddle's, Python's and ours."""
    path = Path(file)
    if path.parent == _PACKAGE / "capture" / "workloads":
        return path.name
    is_library = any(map(path.is_relative_to, (Path(paddle.__file__).parent, _PACKAGE)))
    if (
        is_library
        or file.startswith("<")
        or path.parent == Path(os.__file__).parent
        or path.name == "decorator.py"
    ):
        return ""
    here = Path.cwd()
    return str(path.relative_to(here)) if path.is_relative_to(here) else path.name
