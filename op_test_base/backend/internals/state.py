"""Paddle's modes, flags and defaults."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field, replace
from typing import Any

import paddle
from paddle.base import core, executor, framework, unique_name

_PIR = "FLAGS_enable_pir_api"


def flag(name: str) -> Any:
    return core.globals()[name]


def uses_pir() -> bool:
    return flag(_PIR)


def use_pir(wanted: bool) -> None:
    if uses_pir() != wanted:
        paddle.set_flags({_PIR: wanted})
        (paddle.pir_utils._switch_to_pir_ if wanted else paddle.pir_utils._switch_to_old_ir_)()


def seed_the_cpu(seed: int) -> None:
    """`paddle.seed` seeds every device."""
    core.default_cpu_generator().manual_seed(seed)


@functools.cache
def _flag_names() -> list[str]:
    flags = core.globals()
    return list(filter(flags.is_public, flags.keys()))


def _flags() -> dict[str, Any]:
    flags = core.globals()
    return {name: flags[name] for name in _flag_names()}


def _programs() -> tuple[Any, ...]:
    legacy = framework._main_program_, framework._startup_program_
    return *legacy, paddle.pir.core._main_program_, paddle.pir.core._startup_program_


@dataclass(frozen=True)
class Globals:
    """`Globals()` takes a snapshot of Paddle's modes, flags and defaults."""

    is_dynamic: bool = field(default_factory=paddle.in_dynamic_mode)
    place: Any = field(default_factory=lambda: framework._current_expected_place_())
    dtype: str = field(default_factory=paddle.get_default_dtype)
    has_grad: bool = field(default_factory=paddle.is_grad_enabled)
    flags: dict[str, Any] = field(default_factory=_flags)
    programs: tuple[Any, ...] = field(default_factory=_programs)
    scope: Any = field(default_factory=lambda: executor.global_scope())
    names: Any = field(default_factory=lambda: unique_name.generator)

    def emptied(self) -> Globals:
        """The same settings, with programs, variables and names of its own."""
        programs = framework.Program(), framework.Program(), paddle.pir.Program(), paddle.pir.Program()
        return replace(self, programs=programs, scope=core.Scope(), names=unique_name.UniqueNameGenerator())

    def restore(self) -> None:
        use_pir(self.flags[_PIR])
        for name, value in _flags().items():
            if self.flags[name] != value:
                core.globals()[name] = self.flags[name]
        (paddle.disable_static if self.is_dynamic else paddle.enable_static)()
        framework._set_expected_place(self.place)
        paddle.set_default_dtype(self.dtype)
        core._set_has_grad(self.has_grad)
        framework._main_program_, framework._startup_program_, main, startup = self.programs
        paddle.pir.core.switch_main_program(main)
        paddle.pir.core.switch_startup_program(startup)
        executor._switch_scope(self.scope)
        unique_name.switch(self.names)
