"""Import test files from many folders into one process, each seeing only its own siblings."""

from __future__ import annotations

import importlib
import importlib.util
import pkgutil
import sys
from pathlib import Path
from types import ModuleType

from op_test_base.supervisor.packages import package_root


class Importer:
    def __init__(self) -> None:
        self._folder: Path | None = None
        self._roots: list[str] = []
        self._homes: set[Path] = set()  # every folder that has been on the path
        self._shelved: dict[tuple[Path, str], dict[str, ModuleType]] = {}

    def enter(self, path: Path) -> None:
        """Make the file's folder, and no other test folder, importable."""
        if path.parent == self._folder:
            return
        self._folder = path.parent
        roots = list(dict.fromkeys([package_root(path), path.parent]))
        for entry in self._roots:
            if entry in sys.path:
                sys.path.remove(entry)
        self._roots = [str(root) for root in roots]
        sys.path[:0] = self._roots
        self._homes.update(roots)
        for root in reversed(roots):
            for module in pkgutil.iter_modules([str(root)]):
                self._claim(module.name, root)

    def load(self, path: Path) -> ModuleType:
        self.enter(path)
        name = ".".join(path.relative_to(package_root(path)).with_suffix("").parts)
        if not self._taken(name, path):
            return importlib.import_module(name)
        # The name is another's (a package called `tests`, say) or has a dot in it.
        spec = importlib.util.spec_from_file_location(path.stem.replace(".", "_"), path)
        assert spec and spec.loader
        module = importlib.util.module_from_spec(spec)
        sys.modules.setdefault(spec.name, module)
        spec.loader.exec_module(module)
        return module

    @staticmethod
    def _taken(name: str, path: Path) -> bool:
        try:
            spec = importlib.util.find_spec(name)
        except (ImportError, ValueError):
            return True
        return not (spec and spec.origin and Path(spec.origin).resolve() == path.resolve())

    def _claim(self, name: str, root: Path) -> None:
        """Shelve another test folder's module of this name, and bring back this folder's."""
        file = getattr(sys.modules.get(name), "__file__", None)
        if file and name != "op_test_base":
            home = Path(file).parents[Path(file).name == "__init__.py"]
            if home != root and home in self._homes:
                family = [key for key in sys.modules if key.partition(".")[0] == name]
                self._shelved[home, name] = {key: sys.modules.pop(key) for key in family}
        sys.modules.update(self._shelved.pop((root, name), {}))
