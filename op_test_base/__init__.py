"""Prove that a PaddlePaddle device plugin computes correctly.

The names are loaded on first use, so that commands which only read results never import Paddle.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from op_test_base import dtypes as dtypes
    from op_test_base.backend import CPUPlace as CPUPlace
    from op_test_base.backend import NPUPlace as NPUPlace
    from op_test_base.backend import buffers as buffers
    from op_test_base.backend import current as current_device  # noqa: F401
    from op_test_base.backend.modes.custom import custom_op as custom_op
    from op_test_base.backend.modes.legacy import legacy_op as legacy_op
    from op_test_base.backend.modes.sparse import sparse_op as sparse_op
    from op_test_base.core.sample import Sample as Sample
    from op_test_base.core.sample import Tolerance as Tolerance
    from op_test_base.core.sample import Unspecified as Unspecified
    from op_test_base.op_test import OpTest as OpTest
    from op_test_base.oracle import distribution as distributions  # noqa: F401
    from op_test_base.ranks.base import RankTest as RankTest
    from op_test_base.sampling import value_classes as value_classes
    from op_test_base.sources.declared.generate import device_test as device_test

_HOMES = {
    "CPUPlace": "backend:CPUPlace",
    "NPUPlace": "backend:NPUPlace",
    "OpTest": "op_test:OpTest",
    "RankTest": "ranks.base:RankTest",
    "Sample": "core.sample:Sample",
    "Tolerance": "core.sample:Tolerance",
    "Unspecified": "core.sample:Unspecified",
    "buffers": "backend.buffers:",
    "current_device": "backend:current",
    "custom_op": "backend.modes.custom:custom_op",
    "device_test": "sources.declared.generate:device_test",
    "distributions": "oracle.distribution:",
    "legacy_op": "backend.modes.legacy:legacy_op",
    "sparse_op": "backend.modes.sparse:sparse_op",
    "value_classes": "sampling.value_classes:",
}
__all__ = [*_HOMES, "dtypes"]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    importlib.import_module("op_test_base.bootstrap").load_paddle()
    module, _, member = _HOMES[name].partition(":")
    home = importlib.import_module(f"{__name__}.{module}")
    return getattr(home, member) if member else home
