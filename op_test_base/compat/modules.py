"""Answer the imports of vendors' files, without installing packages called `tests` or `utils`."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable, Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

from op_test_base.core import settings

# Files reach Paddle's test helpers at the top level or under one of these.
_PACKAGES = ("tests", "legacy_test", "paddle.fluid.tests.unittests")
# These judge, so ours take the place of any on the path.
_CHECKS = {"op_test": "op_test", "eager_op_test": "op_test", "gradient_checker": "gradient_checker"}
_HELPERS = {"op": "operator", "testsuite": "testsuite", "utils": "guards", "decorator_helper": "decorators"}
_WHITE_LISTS = {
    "check_shape_white_list": ["NEED_TO_FIX_OP_LIST"],
    "compile_vs_runtime_white_list": ["COMPILE_RUN_OP_WHITE_LIST"],
    "no_check_set_white_list": ["no_check_set_white_list"],
    "no_grad_set_white_list": ["NOT_CHECK_OP_LIST", "NEED_TO_FIX_OP_LIST"],
    "op_accuracy_white_list": [
        "NO_FP64_CHECK_GRAD_OP_LIST",
        "NO_FP16_CHECK_GRAD_OP_LIST",
        "NO_FP16_COMPARED_WITH_FP32_OP_LIST",
        "NO_BF16_COMPARED_WITH_FP32_OP_LIST",
    ],
    "op_threshold_white_list": [
        "NEED_FIX_FP64_CHECK_GRAD_THRESHOLD_OP_LIST",
        "NEED_FIX_FP64_CHECK_OUTPUT_THRESHOLD_OP_LIST",
    ],
}
# Suites skip their newer tests on an old toolkit. The simulated NPU has none, and can run them all.
_TOOLKIT_VERSION = {"cann": "8.0.0"}

supplied: set[str] = set()  # the names in sys.modules that were answered here
folder: Path | None = None  # of the test file in hand


def install() -> None:
    """Called again, it goes back to the front: pytest's finder takes `op_test.py` for a test file."""
    others = [
        finder for finder in sys.meta_path if not isinstance(finder, (_BaseClassFinder, _LastResortFinder))
    ]
    sys.meta_path[:] = [_BaseClassFinder(), *others, _LastResortFinder()]


def make_module(name: str, /, **names: Any) -> ModuleType:
    module = ModuleType(name)
    vars(module).update(names)
    return module


class _Supply(Loader):
    def __init__(self, make: Callable[[], ModuleType]) -> None:
        self._make = make

    def exec_module(self, module: ModuleType) -> None:
        supplied.add(module.__name__)
        sys.modules[module.__name__] = self._make()


def _alias(name: str, target: str) -> ModuleSpec:
    return ModuleSpec(name, _Supply(lambda: importlib.import_module(target)))


def _stand_in(name: str, /, **names: Any) -> ModuleSpec:
    spec = ModuleSpec(name, _Supply(lambda: make_module(name, __path__=[], __spec__=spec, **names)))
    return spec


def _bare(name: str) -> str:
    return next((name[len(package) + 1 :] for package in _PACKAGES if name.startswith(package + ".")), name)


class _BaseClassFinder(MetaPathFinder):
    """Ahead of the path, where a link to Paddle's own op_test.py may still lie."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        ours = _CHECKS.get(_bare(name))
        return _alias(name, f"op_test_base.compat.{ours}") if ours else None


class _LastResortFinder(MetaPathFinder):
    """Behind the path, so that the user's own module of one of these names wins."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        bare = _bare(name)
        parent, _, last = bare.rpartition(".")
        if name in _PACKAGES:
            return _stand_in(name)
        if bare != name and not parent and (PathFinder.find_spec(bare) or _beside_the_file(bare)):
            return _alias(name, bare)
        if bare in _HELPERS:
            return _alias(name, f"op_test_base.compat.{_HELPERS[bare]}")
        if bare == "white_list":
            return _stand_in(name)
        if parent == "white_list" and last in _WHITE_LISTS:
            return _stand_in(name, **{key: [] for key in _WHITE_LISTS[last]})
        if name == "paddle_custom_device" and getattr(settings.device(), "name", None) == "sim":
            return _stand_in(name, npu=SimpleNamespace(version=_TOOLKIT_VERSION.copy))
        return None if path is not None else _beside_the_file(name)


def _beside_the_file(name: str) -> ModuleSpec | None:
    """`sys.path.append("..")` is meant from the file's own folder, where its author ran it."""
    relative = [entry for entry in sys.path if str(entry).startswith("..")]
    return (
        PathFinder.find_spec(name, [str((folder / entry).resolve()) for entry in relative])
        if folder
        else None
    )
