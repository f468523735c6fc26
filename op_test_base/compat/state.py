"""All that a test file can leave behind in a process, so that the next file does not meet it."""

from __future__ import annotations

import os
import random
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from op_test_base.backend import internals
from op_test_base.compat.op_test import OpTest

# Files assign to these, as in `OpTest._get_places = ...`.
_PATCHED_CLASSES = (OpTest,)


@dataclass(frozen=True)
class State:
    """`State()` takes a snapshot."""

    paddle: internals.state.Globals = field(default_factory=internals.state.Globals)
    environment: dict[str, str] = field(default_factory=os.environ.copy)
    folder: str = field(default_factory=os.getcwd)
    numpy_errors: Any = field(default_factory=np.geterr)
    generators: tuple[Any, Any] = field(default_factory=lambda: (np.random.get_state(), random.getstate()))
    classes: list[dict[str, Any]] = field(
        default_factory=lambda: [dict(vars(cls)) for cls in _PATCHED_CLASSES]
    )

    def emptied(self) -> State:
        """The same settings, with programs, variables and names of its own."""
        return replace(self, paddle=self.paddle.emptied())

    def restore(self) -> None:
        self.paddle.restore()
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
