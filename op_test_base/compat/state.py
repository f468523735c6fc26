"""All that a test file can leave behind in a process, so that the next file does not meet it."""

from __future__ import annotations

import os
import random
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import numpy as np

from op_test_base.compat.op_test import OpTest

import paddle
from paddle.base import core, executor, framework, unique_name

_PIR = "FLAGS_enable_pir_api"
# Files assign to these, as in `OpTest._get_places = ...`.
_PATCHED_CLASSES = (OpTest,)


def _programs() -> tuple[Any, ...]:
    pir = paddle.pir.core
    return framework._main_program_, framework._startup_program_, pir._main_program_, pir._startup_program_


@cache
def _flag_names() -> list[str]:
    flags = core.globals()
    return list(filter(flags.is_public, flags.keys()))


def _flags() -> dict[str, Any]:
    flags = core.globals()
    return {name: flags[name] for name in _flag_names()}


def use_pir(wanted: bool) -> None:
    if paddle.get_flags(_PIR)[_PIR] != wanted:
        paddle.set_flags({_PIR: wanted})
        (paddle.pir_utils._switch_to_pir_ if wanted else paddle.pir_utils._switch_to_old_ir_)()


@dataclass(frozen=True)
class State:
    """`State()` takes a snapshot."""

    is_dynamic: bool = field(default_factory=paddle.in_dynamic_mode)
    place: Any = field(default_factory=framework._current_expected_place_)
    dtype: str = field(default_factory=paddle.get_default_dtype)
    has_grad: bool = field(default_factory=paddle.is_grad_enabled)
    flags: dict[str, Any] = field(default_factory=_flags)
    programs: tuple[Any, ...] = field(default_factory=_programs)
    scope: Any = field(default_factory=executor.global_scope)
    names: Any = field(default_factory=lambda: unique_name.generator)
    environment: dict[str, str] = field(default_factory=os.environ.copy)
    folder: str = field(default_factory=os.getcwd)
    numpy_errors: Any = field(default_factory=np.geterr)
    generators: tuple[Any, Any] = field(default_factory=lambda: (np.random.get_state(), random.getstate()))
    classes: list[dict[str, Any]] = field(
        default_factory=lambda: [dict(vars(cls)) for cls in _PATCHED_CLASSES]
    )

    def emptied(self) -> State:
        """The same settings, with programs, variables and names of its own."""
        legacy = type(self.programs[0])
        return replace(
            self,
            programs=(legacy(), legacy(), paddle.pir.Program(), paddle.pir.Program()),
            scope=core.Scope(),
            names=unique_name.UniqueNameGenerator(),
        )

    def restore(self) -> None:
        use_pir(self.flags[_PIR])
        changed = {
            name: self.flags[name] for name, value in _flags().items() if self.flags.get(name, value) != value
        }
        for name, value in changed.items():
            core.globals()[name] = value
        (paddle.disable_static if self.is_dynamic else paddle.enable_static)()
        framework._set_expected_place(self.place)
        paddle.set_default_dtype(self.dtype)
        core._set_has_grad(self.has_grad)
        framework._main_program_, framework._startup_program_, main, startup = self.programs
        paddle.pir.core.switch_main_program(main)
        paddle.pir.core.switch_startup_program(startup)
        executor._switch_scope(self.scope)
        unique_name.switch(self.names)
        for name in os.environ.keys() - self.environment.keys():
            del os.environ[name]
        os.environ.update(
            {key: value for key, value in self.environment.items() if os.environ.get(key) != value}
        )
        os.chdir(self.folder)
        np.seterr(**self.numpy_errors)
        np.random.set_state(self.generators[0])
        random.setstate(self.generators[1])
        for cls, attributes in zip(_PATCHED_CLASSES, self.classes):
            for name in vars(cls).keys() - attributes.keys():
                delattr(cls, name)
            for name, value in attributes.items():
                if vars(cls).get(name) is not value:
                    setattr(cls, name, value)
