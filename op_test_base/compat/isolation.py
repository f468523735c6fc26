"""Give each test file of a shared process what a process of its own would."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

from op_test_base.compat import main_block, modules
from op_test_base.compat.state import State
from op_test_base.sources.classic.methods import seed_everything
from op_test_base.supervisor.packages import package_root


@dataclass
class _File:
    state: State  # as its import left it
    modules: dict[str, ModuleType]  # the test modules that it imported
    path_entries: list[str]


class Isolation:
    def __init__(self) -> None:
        self._clean = State()
        self._files: dict[Path, _File] = {}
        self._current: Path | None = None

    @contextlib.contextmanager
    def importing(self, path: Path) -> Iterator[None]:
        self.leave()
        self._clean.emptied().restore()
        seed_everything(path.name)
        modules.folder = path.parent
        # A test module that imports another counts on that one's `paddle.enable_static()` running again.
        names = [*modules.supplied, *(name for file in self._files.values() for name in file.modules)]
        earlier = {name: sys.modules.pop(name) for name in names if name in sys.modules}
        known, entries = set(sys.modules), [*sys.path, str(path.parent), str(package_root(path))]
        try:
            yield
            with contextlib.suppress(SyntaxError):  # pytest has reported it
                main_block.apply_settings(path)
        finally:
            fresh = {name: sys.modules[name] for name in sys.modules.keys() - known}
            own = {name: module for name, module in fresh.items() if _belongs_to_suite(name, module, path)}
            self._files[path] = _File(State(), own, [entry for entry in sys.path if entry not in entries])
            self._current = path
            self.leave()
            for name in earlier.keys() - modules.supplied:
                sys.modules.setdefault(name, earlier[name])

    def enter(self, path: Path) -> None:
        """Within a file the state carries on from test to test, as its author saw it do."""
        if path == self._current or path not in self._files:
            return
        self.leave()
        file, self._current, modules.folder = self._files[path], path, path.parent
        file.state.restore()
        sys.modules.update(file.modules)
        sys.path += file.path_entries

    def leave(self) -> None:
        if self._current:
            added = self._files[self._current].path_entries
            sys.path[:] = [entry for entry in sys.path if entry not in added]
            self._clean.restore()
            self._current = None


def _belongs_to_suite(name: str, module: ModuleType, path: Path) -> bool:
    source = Path(getattr(module, "__dict__", {}).get("__file__") or "")
    if source.suffix != ".py" or name.startswith(("npu_tests", "op_test_base")):
        return False
    return source.parent == path.parent or source.name.startswith("test_")
