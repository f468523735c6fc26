"""Where another process finds a test class."""

from __future__ import annotations

import functools
import importlib.util
import inspect
import sys
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class ClassAddress:
    module: str
    file: str
    name: str
    search_path: list[str]

    @classmethod
    def of(cls, test_class: type) -> ClassAddress:
        return cls(
            test_class.__module__, inspect.getfile(test_class), test_class.__qualname__, list(sys.path)
        )

    def load(self) -> Any:
        sys.path[:] = self.search_path
        name = "test_script" if self.module == "__main__" else self.module  # lest its `unittest.main()` run
        if name not in sys.modules:
            # By its file: pytest can import a test under a name that no search would find.
            spec = importlib.util.spec_from_file_location(name, self.file)
            assert spec and spec.loader
            module = sys.modules[name] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
        return functools.reduce(getattr, self.name.split("."), sys.modules[name])
