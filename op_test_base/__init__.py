"""Prove that a PaddlePaddle device plugin computes correctly.

The names are loaded on first use, so that commands which only read results never import Paddle.
"""

import importlib
import warnings
from typing import TYPE_CHECKING, Any

from op_test_base.records import settings

if TYPE_CHECKING:
    from op_test_base.checks.tolerance import Tolerance as Tolerance
    from op_test_base.checks.tolerance import Unspecified as Unspecified
    from op_test_base.declared.generate import device_test as device_test
    from op_test_base.device import CPUPlace as CPUPlace
    from op_test_base.device import NPUPlace as NPUPlace
    from op_test_base.modes.legacy import legacy_op as legacy_op
    from op_test_base.op_test import OpTest as OpTest
    from op_test_base.ranks.base import RankTest as RankTest
    from op_test_base.records.sample import Sample as Sample

_HOMES = {
    "CPUPlace": "device",
    "NPUPlace": "device",
    "OpTest": "op_test",
    "RankTest": "ranks.base",
    "Sample": "records.sample",
    "Tolerance": "checks.tolerance",
    "Unspecified": "checks.tolerance",
    "device_test": "declared.generate",
    "legacy_op": "modes.legacy",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if settings.device():
        # Paddle looks for plugins once, as it is imported.
        importlib.import_module("op_test_base.bootstrap").prepare()
    # Paddle says so on every import, though nothing here compiles through it.
    warnings.filterwarnings("ignore", "No ccache found")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
